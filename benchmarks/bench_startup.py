"""What a small trace costs, as a ratio to papermill running a notebook that does nothing."""

import sys
import tempfile
from pathlib import Path

import nbformat
from measure import measure, print_table

from leverbook.traces import sample_folder

REPEATS = 3
TARGET = 1.2


def main() -> None:
    trace = sorted(sample_folder().glob("rank-*"))[0]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        kernel = {"name": "python3", "language": "python", "display_name": "Python"}
        cells = [nbformat.v4.new_code_cell("pass")]
        empty = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
        nbformat.write(empty, folder / "empty.ipynb")
        papermill = [sys.executable, "-m", "papermill", folder / "empty.ipynb", folder / "x.ipynb"]
        analyze = [sys.executable, "-m", "leverbook", "analyze", trace, "--out", folder / "out"]
        pairs = [
            (measure(papermill), measure(analyze, {"XDG_CACHE_HOME": str(folder / f"cache{n}")}))
            for n in range(REPEATS)
        ]
    empty_s, ours_s = (min(cost.cpu_s for cost in side) for side in zip(*pairs, strict=True))
    row = [f"{empty_s:.2f}", f"{ours_s:.2f}", f"{ours_s / empty_s:.2f}", f"{TARGET}"]
    print_table(["Empty papermill (CPU s)", "analyze (CPU s)", "Ratio", "Target"], [row])


if __name__ == "__main__":
    main()
