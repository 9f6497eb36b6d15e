"""Read the built-in sampler's copies of /proc: a JSON line for each moment."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from leverbook.errors import InputError
from leverbook.files import check_format
from leverbook.telemetry.series import Series, short_host

NEWEST_FORMAT = 1
_SECTOR_BYTES = 512
_WHOLE_DISK = re.compile(r"(sd|vd|xvd|hd)[a-z]+|nvme\d+n\d+|mmcblk\d+")
_MEMORY = {"MemTotal": "host_memory_total_bytes", "MemAvailable": "host_memory_available_bytes"}
# Traffic on these never leaves the host, or is counted again on a real interface.
_VIRTUAL_INTERFACE = re.compile(r"lo|(veth|docker|br-|virbr|bond|ifb).*")


def read_proc(lines: Iterable[bytes], path: Path) -> Iterator[Series]:
    moments = []
    for line in lines:
        try:
            moments.append(json.loads(line))
        except ValueError:
            continue  # The sampler was killed in the middle of a line.
    try:
        header = moments.pop(0)
        check_format(header["format"], NEWEST_FORMAT, path)
        host, samples = short_host(header["host"]), defaultdict(list)
        for moment in moments:
            for metric, part, value in _readings(moment):
                samples[metric, part].append((moment["time"], value))
        for (metric, part), pairs in samples.items():
            times_s, values = np.array(pairs, dtype=float).T
            if metric.endswith("_ticks"):
                cores = np.diff(values) / np.diff(times_s).clip(1e-3) / header["ticks_per_s"]
                # The first sample stands for the first interval too.
                metric, values = metric.replace("_ticks", "_cores"), np.r_[cores[:1], cores]
            yield Series(metric, host, "", part, times_s[: len(values)], values)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{path}: is not as the sampler wrote it ({error!r}); remove it."
        ) from None


def _readings(moment: dict[str, Any]) -> Iterator[tuple[str, str, float]]:
    if stat := moment.get("stat"):
        user, nice, system, _, iowait, irq, softirq = map(int, stat.split()[1:8])
        yield "cpu_busy_ticks", "", user + nice + system + irq + softirq
        yield "cpu_iowait_ticks", "", iowait
        yield "cpu_cores", "", moment["cores"]
    for key, kib in re.findall(r"(\w+): +(\d+) kB", moment.get("meminfo", "")):
        if key in _MEMORY:
            yield _MEMORY[key], "", int(kib) * 1024
    for interface, counts in re.findall(r"(\S+): *(\d.*)", moment.get("net/dev", "")):
        if not _VIRTUAL_INTERFACE.fullmatch(interface):
            yield "network_rx_bytes", interface, int(counts.split()[0])
            yield "network_tx_bytes", interface, int(counts.split()[8])
    for fields in map(str.split, moment.get("diskstats", "").splitlines()):
        if _WHOLE_DISK.fullmatch(fields[2]):
            yield "io_read_bytes", fields[2], int(fields[5]) * _SECTOR_BYTES
            yield "io_write_bytes", fields[2], int(fields[9]) * _SECTOR_BYTES
