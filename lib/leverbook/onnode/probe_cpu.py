"""Measure the CPUs: memory bandwidth for each NUMA node, and clocks under load."""

from __future__ import annotations

import bisect
import glob
import mmap
import os
import re
import time
from collections import Counter
from functools import partial
from typing import Any, Iterator

from .platform_capture import system_root
from .probe_children import reading, run_children

MIB = 1 << 20
WINDOWS = 8
# For each NUMA node, and for all of them where every L3 cache is one.
COPY_S, ALL_COPIES_S = 1.2, 12
# STREAM's rule: an array is four times the cache that it could otherwise sit in.
CACHES_PER_ARRAY = 4
ARRAY_LIMITS = (32 * MIB, 512 * MIB)
MEMORY_TIMEOUT_S = 60
CLOCK_SETTLE_S = 1.5
CLOCK_SAMPLES = 4
CLOCK_GAP_S = 0.4
SPREAD_CORES = 4


def _read(path: str) -> str:
    try:
        with open(os.path.join(system_root(), path)) as file:
            return file.read().strip()
    except OSError:
        return ""


def _of_cpu(cpu: int, name: str) -> str:
    return _read(f"sys/devices/system/cpu/cpu{cpu}/{name}")


def usable_cores() -> list[int]:
    """Return one CPU for each physical core that this process may use."""
    cores: dict[object, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        cores.setdefault(_of_cpu(cpu, "topology/thread_siblings_list") or cpu, cpu)
    return list(cores.values())


def cores_by_numa_node() -> dict[int, list[int]]:
    usable, found = usable_cores(), {}
    nodes = os.path.join(glob.escape(system_root()), "sys/devices/system/node/node[0-9]*")
    for name in map(os.path.basename, glob.glob(nodes)):
        mask = int(_read(f"sys/devices/system/node/{name}/cpumap").replace(",", "") or "0", 16)
        found[int(name[4:])] = [cpu for cpu in usable if mask >> cpu & 1]
    return {node: found[node] for node in sorted(found) if found[node]} or {0: usable}


def _array_bytes(cpus: list[int]) -> int:
    cache = int(_of_cpu(cpus[0], "cache/index3/size").rstrip("K") or 32768) * 1024
    sharers = min(Counter(_of_cpu(cpu, "cache/index3/shared_cpu_list") for cpu in cpus).values())
    return min(max(CACHES_PER_ARRAY * cache // sharers, ARRAY_LIMITS[0]), ARRAY_LIMITS[1])


def _copy(cpu: int, size: int, copy_s: float, ready: mmap.mmap, seat: int) -> Iterator[list[float]]:
    """Copy an array over and over, and yield the times at which each copy ended."""
    try:
        os.sched_setaffinity(0, {cpu})
        # Touching the pages after pinning puts them in this core's NUMA node.
        source, target = (memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE)) for _ in range(2))
        source[:: mmap.PAGESIZE] = b"\1" * len(range(0, size, mmap.PAGESIZE))
        target[:] = source
    finally:
        ready[seat] = 1
    give_up = time.monotonic() + MEMORY_TIMEOUT_S
    while ready.find(b"\0", 0) >= 0 and time.monotonic() < give_up:
        time.sleep(0.002)
    ends = [time.monotonic()]
    while ends[-1] - ends[0] < copy_s:
        target[:] = source
        ends.append(time.monotonic())
    yield ends


def _copies_by(ends: list[float], moment: float) -> float:
    last = min(bisect.bisect_right(ends, moment), len(ends) - 1)
    return last - (ends[last] - moment) / (ends[last] - ends[last - 1])


def bandwidths(timelines: list[list[float]], size: int) -> list[float]:
    """Return the GB/s of all cores together, in equal windows of the time when all were copying.

    As in STREAM's Copy, a byte counts once read and once written.
    """
    start, end = max(ends[0] for ends in timelines), min(ends[-1] for ends in timelines)
    width_s = (end - start) / WINDOWS
    if width_s <= 0:
        return []
    edges = [start + width_s * n for n in range(WINDOWS + 1)]
    copies = [sum(_copies_by(ends, edge) for ends in timelines) for edge in edges]
    return [
        (after - before) * 2 * size / width_s / 1e9 for before, after in zip(copies, copies[1:])
    ]


def probe_memory() -> Iterator[dict[str, Any]]:
    model = re.search(r"model name\s*: *(.*)", _read("proc/cpuinfo"))
    layout = cores_by_numa_node()
    copy_s = min(COPY_S, ALL_COPIES_S / len(layout))
    for node, cpus in layout.items():
        size, ready = _array_bytes(cpus), mmap.mmap(-1, len(cpus))
        tasks: list[Any] = [
            partial(_copy, cpu, size, copy_s, ready, n) for n, cpu in enumerate(cpus)
        ]
        outcomes = run_children(tasks, MEMORY_TIMEOUT_S)
        error = next((outcome.error for outcome in outcomes if outcome.error), None)
        samples = [] if error else bandwidths([outcome.values[0] for outcome in outcomes], size)
        # A memory limit or a refused affinity belongs to the job, and is no fault of the node.
        yield reading(
            "memory",
            f"NUMA {node}",
            samples=samples,
            hardware=f"{len(cpus)} cores of {model[1] if model else os.uname().machine}",
            skipped=None if samples else error or "the cores never ran at the same time",
        )


def _spin(cpu: int) -> Iterator[dict[str, Any]]:
    """Keep one core busy, and read that core's own clock."""
    os.sched_setaffinity(0, {cpu})
    started, used = time.monotonic(), time.process_time()
    khz = []
    for sample in range(CLOCK_SAMPLES):
        while time.monotonic() - started < CLOCK_SETTLE_S + sample * CLOCK_GAP_S:
            pass
        khz.append(_of_cpu(cpu, "cpufreq/scaling_cur_freq"))
    busy = (time.process_time() - used) / (time.monotonic() - started)
    yield {"cpu": cpu, "khz": khz, "busy": busy}


def probe_clocks() -> dict[str, Any]:
    """Return raw clock readings: of one core alone, then of several spread over the package."""
    cores = usable_cores()
    if not _of_cpu(cores[0], "cpufreq/scaling_cur_freq"):
        return {"error": "the kernel does not report the cores' clocks"}
    names = "scaling_driver", "cpuinfo_max_freq", "base_frequency"
    found: dict[str, Any] = {name: _of_cpu(cores[0], f"cpufreq/{name}") for name in names}
    found["nominal_freq"] = _of_cpu(cores[0], "acpi_cppc/nominal_freq")
    spread = sorted({cores[n * len(cores) // SPREAD_CORES] for n in range(SPREAD_CORES)})
    for name, cpus in (("alone", spread[-1:]), ("together", spread)):
        outcomes = run_children([partial(_spin, cpu) for cpu in cpus], 30)
        for outcome in outcomes:
            if outcome.error:
                return {"error": f"a core could not be loaded ({outcome.error})"}
        found[name] = [outcome.values[0] for outcome in outcomes]
    return found
