"""Signs of life in a job that neither steps nor prints, read from outside its processes."""

from __future__ import annotations

import contextlib
import glob
import os
import pickle
import zlib
from typing import Sequence

from .dumps import DUMPS, ask_for_dumps
from .records import host_name, read_json


def counters(pids: Sequence[int]) -> dict[str, int]:
    """Return counts that grow while the processes read, write or touch new memory."""
    totals = {"bytes": 0, "page_faults": 0, "waiting_for_disk": 0}
    for pid in pids:
        with contextlib.suppress(OSError):
            with open(f"/proc/{pid}/stat") as file:
                stat = file.read().rpartition(") ")[2].split()
            totals["waiting_for_disk"] += stat[0] == "D"
            totals["page_faults"] += sum(map(int, stat[7:11]))
            with open(f"/proc/{pid}/io") as file:
                totals["bytes"] += sum(int(line.split()[1]) for line in file if "char" in line)
    return totals


def positions(folder: str, pids: Sequence[int]) -> dict[str, int]:
    """Count this node's ranks and those that wait, and sum up where each is in its code.

    Work on a GPU moves none of the counters, but it does change that checksum.
    """
    totals = {"ranks": 0, "waiting_ranks": 0, "checksum": 0}
    with contextlib.suppress(OSError):
        ask_for_dumps(folder, pids)
    for path in glob.glob(os.path.join(glob.escape(folder), DUMPS, "process-rank-*.json")):
        with contextlib.suppress(OSError):
            process = read_json(path)
            if process["host"].partition(".")[0] == host_name().partition(".")[0]:
                totals["ranks"] += 1
                name = f"collectives-rank-{process['rank']}.pickle"
                checksum, waits = _position(os.path.join(folder, DUMPS, name))
                totals["checksum"] += checksum
                totals["waiting_ranks"] += waits
    return totals


def _position(path: str) -> tuple[int, bool]:
    with open(path, "rb") as file:
        dump = pickle.load(file)
    about, last = dump["leverbook"], dump["entries"][-1:]
    if about["reason"] != "asked":
        return 0, False
    # A post-mortem would take it for the rank's last word.
    os.remove(path)
    calls = [(frame["filename"], frame["name"]) for frame in about["stack"]]
    state = about["rank"], calls, [entry["time_created_ns"] for entry in last]
    is_pending = any(not entry.get("retired", True) for entry in last)
    is_inside = any(file.endswith("distributed_c10d.py") for file, _ in calls)
    return zlib.crc32(ascii(state).encode()), is_pending or is_inside
