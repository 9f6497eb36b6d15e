"""Check this node's mounts, memory and GPUs.

Exits 0 when nothing is wrong, 1 when a check fails or misses its limit, and 2 for bad arguments.
A check that cannot run here is no failure, since SLURM drains a node whose prolog fails.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from typing import Any, Iterator, NamedTuple

from .platform_capture import capture, host_name, software
from .probe_children import reading, run_children
from .probe_cpu import probe_clocks, probe_memory
from .probe_torch import probe_gpus, probe_startup

MOUNT_TIMEOUT_S = 15
# Starts the line of results, which the site's own set-up may surround with other output.
MARK = "LEVERBOOK_PROBE "


class Measure(NamedTuple):
    label: str
    unit: str = ""
    # The site's key and this program's flag for the limit.
    limit: str = ""

    @property
    def lower_is_better(self) -> bool:
        return self.limit.startswith("max_")

    def best(self, samples: list[float]) -> float:
        return min(samples) if self.lower_is_better else max(samples)

    def is_worse(self, value: float, than: float) -> bool:
        return value > than if self.lower_is_better else value < than


MEASURES = {
    "answer": Measure("Answers"),
    "mount": Measure("Mount"),
    "startup": Measure("Start-up across nodes"),
    "memory": Measure("Memory bandwidth", "GB/s", "min_memory_gb_per_s"),
    "gpus": Measure("GPUs that PyTorch sees", "GPUs", "min_gpus"),
    "launch": Measure("Launch latency", "µs", "max_launch_us"),
    "gemm": Measure("GEMM rate", "TFLOP/s", "min_gemm_tflops"),
    "collective": Measure("All-reduce bandwidth", "GB/s", "min_collective_gb_per_s"),
}


def _touch(path: str, write: bool) -> Iterator[None]:
    path = os.path.expanduser(os.path.expandvars(path))
    if write:
        with tempfile.NamedTemporaryFile(dir=path, prefix=".leverbook-") as file:
            file.write(b"probe")
            file.flush()
            os.fsync(file.fileno())
    elif os.path.isdir(path):
        with os.scandir(path) as entries:
            next(entries, None)
    else:
        with open(path, "rb") as source:
            source.read(1)
    yield None


def probe_mounts(writable: list[str], readable: list[str]) -> list[dict[str, Any]]:
    paths = {**dict.fromkeys(readable, False), **dict.fromkeys(writable, True)}
    outcomes = run_children([partial(_touch, *item) for item in paths.items()], MOUNT_TIMEOUT_S)
    return [reading("mount", path, error=found.error) for path, found in zip(paths, outcomes)]


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="probe", description=__doc__)
    add = parser.add_argument
    add("--writable", action="append", default=[], metavar="DIR", help="must take a new file")
    add("--readable", action="append", default=[], metavar="PATH", help="must be readable")
    for measure in MEASURES.values():
        if measure.limit:
            add("--" + measure.limit.replace("_", "-"), type=float, metavar="LIMIT")
    # How the fingerprint stage asks for one step's raw results.
    add("--step", help=argparse.SUPPRESS)
    add("--timeout", type=int, help=argparse.SUPPRESS)
    add("--mpi", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args(argv)


def _judge(found: dict[str, Any], arguments: argparse.Namespace) -> tuple[str, str]:
    if found["error"]:
        return "FAIL", found["error"]
    measure = MEASURES[found["check"]]
    limit = getattr(arguments, measure.limit, None)
    if found["skipped"] and (limit is None or not found["samples"]):
        return "skipped", found["skipped"]
    if not found["samples"]:
        return "ok", "usable"
    best = measure.best(found["samples"])
    if limit is not None and measure.is_worse(best, limit):
        return "FAIL", f"{best:.4g} {measure.unit}, against a limit of {limit:g}"
    return "ok", f"{best:.4g} {measure.unit}"


def main(argv: list[str]) -> int:
    arguments = _arguments(argv)
    steps: dict[str, Any] = {
        "start": capture,
        "software": software,
        "clocks": probe_clocks,
        "mounts": lambda: probe_mounts(arguments.writable, arguments.readable),
        "memory": lambda: list(probe_memory()),
        "gpus": probe_gpus,
        "startup": lambda: [probe_startup(arguments.timeout, arguments.mpi)],
    }
    if arguments.step:
        print("\n" + MARK + json.dumps(steps[arguments.step]()))
        return 0
    failed = False
    for step in ("mounts", "memory", "gpus"):
        readings = steps[step]()
        if any(_judge(found, arguments)[0] == "FAIL" and found["samples"] for found in readings):
            # One slow moment must not drain a node.
            again = {(found["check"], found["part"]): found["samples"] for found in steps[step]()}
            for found in readings:
                found["samples"] += again.get((found["check"], found["part"]), [])
        for found in readings:
            verdict, detail = _judge(found, arguments)
            failed |= verdict == "FAIL"
            subject = f"{found['check']} {found['part']}".strip()
            print(f"{host_name()} {verdict} {subject}: {detail}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
