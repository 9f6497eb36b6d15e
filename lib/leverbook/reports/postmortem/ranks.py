"""Where each rank was: in the collectives, and in the code."""

from __future__ import annotations

from typing import Any

import pandas as pd

from leverbook.postmortem import STATES, Evidence, group_stacks
from leverbook.reports.display import show_code, show_table
from leverbook.runs import name_ranks, sentence, user_frame

MAX_STACKS_SHOWN = 12
MAX_GRID_ROWS = 40


def call_chart(grid: pd.DataFrame) -> Any:
    """Draw ranks against collectives; None if no collective is stuck."""
    if grid.empty:
        return None
    from leverbook.reports.charts import BAD, MUTED, PALETTE, alt

    shades = [MUTED, PALETTE[0], PALETTE[1], "#eba39e", BAD, "#1c2530", "#eef1f4"]
    colours = dict(zip(STATES, shades, strict=True))
    shown = [state for state in STATES if state in set(grid["state"])]
    rows = list(dict.fromkeys(grid["ranks"]))[:MAX_GRID_ROWS]
    scale = alt.Scale(domain=shown, range=[colours[state] for state in shown])
    return (
        alt.Chart(grid[grid["ranks"].isin(rows)], height=alt.Step(26))
        .mark_rect(stroke="white", strokeWidth=2, cornerRadius=3)
        .encode(
            x=alt.X("collective:O", title="Number of the collective in its group").axis(
                labelAngle=0
            ),
            y=alt.Y("ranks:N", title="Ranks", sort=rows),
            color=alt.Color("state:N", title=None, scale=scale),
            tooltip=["ranks:N", "collective:O", "state:N", "op:N"],
        )
        .properties(width=640)
    )


def show_ranks(table: pd.DataFrame) -> None:
    """Show `rank_table`, without the columns of which nothing is known."""
    labels = {"rank": "Rank", "is_culprit": "To blame", "host": "Node", "state": "State"}
    labels |= {"where": "In your code"}
    known = {name: label for name, label in labels.items() if name == "rank" or table[name].any()}
    show_table(table, known, limit=16)


def show_stacks(evidence: Evidence) -> None:
    """Show each distinct stack once, with the ranks that share it, the rarest first."""
    for ranks, stack in group_stacks(evidence.stacks)[:MAX_STACKS_SHOWN]:
        lines = [f'File "{f.file}", line {f.line}, in {f.function}' for f in reversed(stack)]
        where = user_frame(stack) or stack[0]
        show_code("\n".join(lines), f"{sentence(name_ranks(ranks))} at {where}")
