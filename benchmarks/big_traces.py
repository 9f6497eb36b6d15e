"""The large inputs of the trace benchmarks, made once from a real trace."""

import gzip
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import ROOT, SHARED_DATA, Cost, measure

SOURCE = SHARED_DATA / "traces" / "mi300x_resnet_ddp.json.gz"
# Like the other, it has Python stacks. It is from another vendor, and of inference.
GZIPPED_SOURCE = SHARED_DATA / "traces" / "b200_eager.json.gz"
LEVERBOOK = [sys.executable, "-m", "leverbook"]
JSON_LOAD = "import gc, json, sys; gc.disable(); json.load(open(sys.argv[1]))"
GZIP_LOAD = "import gc, gzip, json, sys; gc.disable(); json.load(gzip.open(sys.argv[1], 'rt'))"
SUMMARIZE = "import sys, leverbook; leverbook.summarize(sys.argv[1])"
HEADER = ["Work", "CPU s", "Ratio", "Peak MiB", "Target"]


def tiled(folder: Path, megabytes: int, source: Path = SOURCE) -> Path:
    if not source.exists():
        sys.exit(f"{source} is missing; set LEVERBOOK_TEST_DATA to the folder of real captures.")
    path = folder / f"{source.stem}-{megabytes}" / "rank-0.json"
    path.parent.mkdir()
    tool = ROOT / "benchmarks" / "tile_trace.py"
    command = [sys.executable, tool, source, path, "--megabytes", str(megabytes)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return path


def gzipped(path: Path) -> Path:
    packed = path.with_suffix(".json.gz")
    with path.open("rb") as text, gzip.open(packed, "wb", compresslevel=6) as file:
        shutil.copyfileobj(text, file)
    path.unlink()
    return packed


def analyze(trace: Path) -> list[object]:
    return [*LEVERBOOK, "analyze", trace, "--out", trace.parent / "out"]


def row(work: str, cost: Cost, against: Cost, target: str = "") -> list[str]:
    ratio = f"{cost.cpu_s / against.cpu_s:.2f}"
    return [work, f"{cost.cpu_s:.1f}", ratio, f"{cost.largest_process_mib:,.0f}", target]


def cold(command: list[object]) -> Cost:
    """Measure a command that starts with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        return measure(command, {"XDG_CACHE_HOME": cache})


def python(code: str, path: Path) -> list[object]:
    return [sys.executable, "-c", code, path]
