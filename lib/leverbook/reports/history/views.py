"""Show a history: its table, its trend, and a way to pick two results."""

from __future__ import annotations

import os
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from leverbook.errors import InputError
from leverbook.files import PathLike
from leverbook.reports.display import Link, format_number, show_table

MAX_TREND_LINES = 10
_FIGURES: dict[str, str | tuple[str, str]] = {
    "step_ms": "Step (ms)",
    "samples_per_s": "Samples/s",
    "tokens_per_s": "Tokens/s",
    "mfu": ("MFU", ".1%"),
    "speedup": ("Speed-up", ".2f"),
}


def history_summary(table: pd.DataFrame, folder: PathLike) -> tuple[str, list[str]]:
    """Return the headline, and how the step time of each job that ran more than once has moved."""
    if table.empty:
        return f"There are no results in {folder} yet.", ["Start with `leverbook analyze`."]
    points = []
    for name, runs in _timed(table).groupby("job", sort=False):
        if len(runs) > 1:
            latest, earlier = runs.iloc[0], runs.iloc[1]
            points.append(
                f"{name}: a step took {format_number(latest.step_ms)} ms in {latest.folder}, and "
                f"{format_number(earlier.step_ms)} ms the time before "
                f"({latest.step_ms / earlier.step_ms - 1:+.1%})."
            )
    count = f"{len(table):,} result{'s' * (len(table) > 1)}"
    newest = table.iloc[0]
    points = [f"The newest is {newest.folder}: {newest.summary}", *points[:MAX_TREND_LINES]]
    return f"{count} in {folder}.", points


def show_history(table: pd.DataFrame, folder: PathLike, report_folder: Path) -> None:
    """Show the table, with a link from each row to its report."""
    reports = [
        os.path.relpath(Path(folder, name, "report.html"), report_folder)
        for name in table["folder"]
    ]
    shown = table.assign(
        folder=[Link(name, quote(to)) for name, to in zip(table["folder"], reports, strict=True)],
        when=[f"{when:%Y-%m-%d %H:%M}" for when in table["when"]],
        step_ms=table["step_time_s"] * 1e3,
    )
    columns = {"number": "No.", "folder": "Result", "stage": "Stage", "when": "When"}
    known = {"commit": "Commit", **_FIGURES}
    known = {name: look for name, look in known.items() if shown[name].notna().any()}
    show_table(shown, {**columns, "command": "Command", **known, "summary": "Answer"}, limit=25)


def terminal_table(rows: list[dict[str, Any]], limit: int = 20) -> str:
    """Lay out the newest rows of a history's `result.json`."""
    lines = [["No.", "When", "Stage", "Result", "Commit", "Step (ms)", "Samples/s", "Command"]]
    for row in rows[:limit]:
        figures = [row["step_time_s"] and row["step_time_s"] * 1e3, row["samples_per_s"]]
        start = [
            str(row["number"]),
            row["when"][:16].replace("T", " "),
            row["stage"],
            row["folder"],
        ]
        numbers = [format_number(value) if value else "-" for value in figures]
        lines.append([*start, row["commit"] or "-", *numbers, row["command"][:60]])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def trend_chart(table: pd.DataFrame) -> Any:
    """Draw step time against date, with a line for each job; None with under two timed results."""
    from leverbook.reports.charts import alt

    timed = _timed(table)
    timed = timed[timed["job"].isin(timed["job"].unique()[:MAX_TREND_LINES])]
    if len(timed) < 2:
        return None
    data = timed[["job", "when", "step_ms", "folder", "commit", "number"]]
    is_wide = data["step_ms"].max() > 20 * data["step_ms"].min()
    return (
        alt.Chart(data.assign(when=[when.isoformat() for when in data["when"]]))
        .mark_line(point=alt.OverlayMarkDef(size=70))
        .encode(
            x=alt.X("when:T", title=None, scale=alt.Scale(padding=12), axis=alt.Axis(tickCount=6)),
            y=alt.Y(
                "step_ms:Q", title="Step (ms)", scale=alt.Scale(type="log" if is_wide else "linear")
            ),
            color=alt.Color("job:N", title=None, legend=alt.Legend(columns=2, labelLimit=340)),
            tooltip=[
                alt.Tooltip("number:Q", title="No."),
                alt.Tooltip("folder:N", title="Result"),
                alt.Tooltip("commit:N", title="Commit"),
                alt.Tooltip("step_ms:Q", title="Step (ms)", format=".4~r"),
            ],
        )
    )


def pair_picker(table: pd.DataFrame, compare: Callable[[str, str], str]) -> Any:
    """Return two lists of results and a button that shows what `compare` says of the pair."""
    import ipywidgets as widgets

    usable = table[table["stage"].isin(["run", "launch", "analyze"])]
    options = [(f"{row.number}. {row.folder}", str(row.number)) for row in usable.itertuples()]
    if len(options) < 2:
        return None
    before = widgets.Dropdown(options=options, description="Before", index=1)
    after = widgets.Dropdown(options=options, description="After")
    button, answer = widgets.Button(description="Compare"), widgets.HTML()

    def show_answer(_: Any) -> None:
        answer.value = "Comparing…"
        try:
            answer.value = escape(compare(before.value, after.value))
        except InputError as error:
            answer.value = escape(str(error))

    button.on_click(show_answer)
    return widgets.VBox([widgets.HBox([before, after, button]), answer])


def _timed(table: pd.DataFrame) -> pd.DataFrame:
    timed = table[table["step_time_s"] > 0]
    job = timed["subject"].where(timed["subject"].notna(), timed["command"])
    return timed.assign(job=job, step_ms=timed["step_time_s"] * 1e3)
