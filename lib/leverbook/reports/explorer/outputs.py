"""The runs in a folder of outputs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pandas as pd

from leverbook.files import PathLike, outputs_folder

_FIRST_COLUMNS = ["run", "stage", "summary", "path"]


def find_outputs(folder: PathLike | None = None) -> Path:
    """Return `folder`, or `outputs/`: beside `notebooks/` if JupyterLab has started us there."""
    if folder:
        return Path(folder).expanduser()
    return outputs_folder()


def run_table(outputs: PathLike) -> pd.DataFrame:
    """Return a row of scraps for each stage's folder in `outputs`, the newest first."""
    import scrapbook

    results = sorted(Path(outputs).glob("*/result.json"), key=lambda path: -path.stat().st_mtime)
    rows = []
    for folder in (result.parent for result in results):
        row: dict[str, Any] = {"run": folder.name}
        # In the order in which they ran, so that verify has the last word after analyze.
        for notebook in sorted(folder.glob("[!.]*.ipynb"), key=lambda path: path.stat().st_mtime):
            try:
                row |= scrapbook.read_notebook(str(notebook)).scraps.data_dict
            except (OSError, ValueError, AttributeError):
                row.setdefault("summary", f"{notebook.name} cannot be read.")
        rows.append(row)
    table = pd.DataFrame(rows)
    return table.reindex(
        columns=[*_FIRST_COLUMNS, *table.columns.difference(_FIRST_COLUMNS, sort=False)]
    )
