"""A trace of 350 MB, plain and gzipped: Leverbook beside bare `json.load`."""

import contextlib
import io
import os
import tempfile
import time
from pathlib import Path

from big_traces import (
    GZIP_LOAD,
    GZIPPED_SOURCE,
    HEADER,
    JSON_LOAD,
    SUMMARIZE,
    analyze,
    cold,
    gzipped,
    python,
    row,
    tiled,
)
from measure import measure, print_table

REPEATS = 3


def slowest_interaction_s(trace: Path) -> tuple[float, float]:
    """Time the kernel's side of opening a cached trace, and of the slowest change of a control."""
    from leverbook.reports.charts import chart_spec
    from leverbook.reports.explorer import Explorer
    from leverbook.traces import read_recording

    read_recording(trace)
    started = time.perf_counter()
    explorer = Explorer([trace], read_recording)
    chart_spec(explorer.chart())
    opening_s, slowest_s = time.perf_counter() - started, 0.0
    changes = [(explorer.step, "index", 30), (explorer.zoom, "value", (40, 45))]
    changes += [
        (explorer.step, "index", 0),
        *((box, "index", 1) for box in explorer.drill.values()),
    ]
    for control, name, value in changes:
        started = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            setattr(control, name, value)
        slowest_s = max(slowest_s, time.perf_counter() - started)
    return opening_s, slowest_s


def compared(trace: Path, load_code: str, form: str) -> list[list[str]]:
    """Take turns, so that a busy spell hits all alike, and keep each one's median."""
    commands = [python(load_code, trace), python(SUMMARIZE, trace), analyze(trace)]
    rounds = [[cold(command) for command in commands] for _ in range(REPEATS)]
    load, summarized, analyzed = (
        sorted(costs, key=lambda cost: cost.cpu_s)[REPEATS // 2]
        for costs in zip(*rounds, strict=True)
    )
    cached = [measure(commands[1]) for _ in range(2)][1]
    return [
        row(f"json.load, {form}", load, load),
        row("summarize", summarized, load, "0.6, 400 MiB"),
        row("summarize again, cached", cached, load),
        row("leverbook analyze", analyzed, load, "2.0"),
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        plain, packed = tiled(folder, 350), gzipped(tiled(folder, 350, GZIPPED_SOURCE))
        rows = compared(plain, JSON_LOAD, "plain") + compared(packed, GZIP_LOAD, "gzipped")
        print_table(HEADER, rows)
        # Last, because a child's peak memory starts from this process's.
        opening_s, slowest_s = slowest_interaction_s(plain)
    print(f"Explore: {opening_s:.2f} s to open, {slowest_s:.2f} s at most a change (target 1 s).")


if __name__ == "__main__":
    main()
