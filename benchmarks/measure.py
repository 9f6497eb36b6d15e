"""Measure whole processes, and print the figures beside their targets."""

import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
SHARED_DATA = Path(os.environ.get("LEVERBOOK_TEST_DATA") or ROOT.parent / "shared" / "data")


@dataclass(frozen=True)
class Cost:
    cpu_s: float
    wall_s: float
    largest_process_mib: float
    together_mib: float


def measure(command: Sequence[object], env: dict[str, str] | None = None) -> Cost:
    """Run a command. CPU time is user plus system, of it and all its descendants."""
    started = time.perf_counter()
    child = subprocess.Popen(
        [str(part) for part in command],
        env=os.environ | (env or {}),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    root, together = psutil.Process(child.pid), 0
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        with suppress(psutil.Error):
            family = [root, *root.children(recursive=True)]
            together = max(together, sum(member.memory_info().rss for member in family))
        time.sleep(0.05)
    _, status, usage = ended
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    wall_s = time.perf_counter() - started
    return Cost(usage.ru_utime + usage.ru_stime, wall_s, usage.ru_maxrss / 1024, together / 2**20)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a Markdown table."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in [header, ["-" * width for width in widths], *rows]:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |", flush=True)
