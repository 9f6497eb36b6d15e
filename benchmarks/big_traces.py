"""The large inputs of the trace benchmarks, made once from a real trace."""

import subprocess
import sys
import tempfile
from pathlib import Path

from measure import ROOT, SHARED_DATA, Cost, measure

SOURCE = SHARED_DATA / "traces" / "mi300x_resnet_ddp.json.gz"
LEVERBOOK = [sys.executable, "-m", "leverbook"]
JSON_LOAD = "import gc, json, sys; gc.disable(); json.load(open(sys.argv[1]))"


def tiled(folder: Path, megabytes: int) -> Path:
    if not SOURCE.exists():
        sys.exit(f"{SOURCE} is missing; set LEVERBOOK_TEST_DATA to the folder of real captures.")
    path = folder / f"{megabytes}" / "rank-0.json"
    path.parent.mkdir()
    tool = ROOT / "benchmarks" / "tile_trace.py"
    command = [sys.executable, tool, SOURCE, path, "--megabytes", str(megabytes)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return path


def cold(command: list[object]) -> Cost:
    """Measure a command that starts with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        return measure(command, {"XDG_CACHE_HOME": cache})


def python(code: str, path: Path) -> list[object]:
    return [sys.executable, "-c", code, path]
