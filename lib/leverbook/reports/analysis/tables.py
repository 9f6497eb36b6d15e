"""Small tables and notices of an analysis. Each shows nothing where it has nothing to say."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import pandas as pd

from leverbook.hardware.nodes import read_platform
from leverbook.reports.display import alert
from leverbook.runs import Run
from leverbook.traces import Recording

T = TypeVar("T")

_WARNINGS_SHOWN = 20


def filled_columns(table: pd.DataFrame, columns: Mapping[str, T]) -> dict[str, T]:
    """Return those of the `columns` for `show_table` that hold anything."""
    return {
        name: look
        for name, look in columns.items()
        if name in table and (table[name].notna() & (table[name] != "")).any()
    }


def show_warnings(recording: Recording) -> None:
    """Show what was damaged or missing in the traces, or that nothing was."""
    alert(*recording.warnings[:_WARNINGS_SHOWN])
    if (more := len(recording.warnings) - _WARNINGS_SHOWN) > 0:
        alert(f"{more:,} more warnings are in result.json.")
    if len(recording) and not recording.warnings:
        alert("Nothing was damaged, dropped or missing.", tone="good")


def show_run_platform(run: Run | None) -> list[str]:
    """Show the settings of a run's machines, and return the warnings about them."""
    if run is None:
        return []
    from leverbook.reports.fingerprint import show_platform

    return list(show_platform(read_platform(run.folder), f"job {run.job_id}"))
