"""The runs in a folder of outputs."""

from __future__ import annotations

from pathlib import Path

import pandas as pd

from leverbook.files import PathLike, outputs_folder
from leverbook.reports.history import read_history

_FIRST_COLUMNS = ["run", "stage", "when", "subject", "summary", "path"]


def find_outputs(folder: PathLike | None = None) -> Path:
    """Return `folder`, or `outputs/`: beside `notebooks/` if JupyterLab has started us there."""
    if folder:
        return Path(folder).expanduser()
    return outputs_folder()


def run_table(outputs: PathLike) -> pd.DataFrame:
    """Return a row of figures for each result under `outputs`, the newest first."""
    table = read_history(outputs).drop(columns="number").rename(columns={"folder": "run"})
    others = table.drop(columns=_FIRST_COLUMNS).dropna(axis="columns", how="all")
    return table[[*_FIRST_COLUMNS, *others.columns]]
