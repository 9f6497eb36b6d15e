"""One large trace: Leverbook beside bare `json.load` and HolisticTraceAnalysis."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from big_traces import JSON_LOAD, LEVERBOOK, cold, python, tiled
from measure import ROOT, Cost, measure, print_table

REPEATS = 3
SUMMARIZE = "import sys, leverbook; leverbook.summarize(sys.argv[1])"
HTA = """import os, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=os.path.dirname(sys.argv[1]))
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)"""


def hta_python() -> Path:
    """HTA needs pandas 2, so it has an environment of its own."""
    home = ROOT / ".tools" / "hta"
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        install = ["-m", "pip", "install", "-q", "HolisticTraceAnalysis==0.5.0", "pandas<3"]
        subprocess.run([home / "bin" / "python", *install], check=True)
        (home / "ready").touch()
    return home / "bin" / "python"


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


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        trace = tiled(folder, 350)
        commands = {
            "load": python(JSON_LOAD, trace),
            "summarize": python(SUMMARIZE, trace),
            "analyze": [*LEVERBOOK, "analyze", trace, "--out", folder / "out"],
        }
        rounds = [
            {name: cold(command) for name, command in commands.items()} for _ in range(REPEATS)
        ]
        load, summarize, analyze = (
            sorted((costs[name] for costs in rounds), key=lambda cost: cost.cpu_s)[REPEATS // 2]
            for name in commands
        )
        again = [measure(commands["summarize"]) for _ in range(2)][1]
        hta = measure([hta_python(), "-c", HTA, trace])
        huge = tiled(folder, 3500)
        huge_summarize = cold(python(SUMMARIZE, huge))
        huge_analyze = cold([*LEVERBOOK, "analyze", huge, "--out", folder / "out"])
        # Last, because a child's peak memory starts from this process's.
        opening_s, slowest_s = slowest_interaction_s(trace)

    def row(work: str, cost: Cost, against: Cost, target: str) -> list[str]:
        ratio = f"{cost.cpu_s / against.cpu_s:.2f}"
        return [work, f"{cost.cpu_s:.1f}", ratio, f"{cost.largest_process_mib:,.0f}", target]

    print_table(
        ["Work", "CPU s", "Ratio", "Peak MiB", "Target"],
        [
            row("json.load, 350 MB", load, load, ""),
            row("HolisticTraceAnalysis, two breakdowns", hta, load, ""),
            row("summarize", summarize, load, "1.0 x json.load, 600 MiB"),
            row("summarize again, cached", again, load, "about 1 s"),
            row("leverbook analyze", analyze, load, "3.0 x json.load, 1 GiB"),
            row("summarize, 3.5 GB", huge_summarize, summarize, "11 x 350 MB, 2.5 GiB"),
            row("leverbook analyze, 3.5 GB", huge_analyze, analyze, "11 x 350 MB, 2.5 GiB"),
        ],
    )
    print(f"Explore: {opening_s:.2f} s to open, {slowest_s:.2f} s at most a change (target 1 s).")


if __name__ == "__main__":
    main()
