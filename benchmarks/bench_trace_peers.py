"""HolisticTraceAnalysis on the same trace as `bench_traces.py`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from big_traces import HEADER, JSON_LOAD, cold, python, row, tiled
from measure import ROOT, measure, print_table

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


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        trace = tiled(Path(scratch), 350)
        load, hta = cold(python(JSON_LOAD, trace)), measure([hta_python(), "-c", HTA, trace])
    rows = [row("json.load", load, load), row("HolisticTraceAnalysis, two breakdowns", hta, load)]
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
