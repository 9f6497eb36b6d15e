"""One step on a timeline that can be zoomed: annotations, host ops, streams and idle causes."""

from __future__ import annotations

from typing import Any

import pandas as pd

from leverbook.diagnosis import WhatIf
from leverbook.reports.analysis.time_charts import COLOURS, LABELS, zoom
from leverbook.reports.charts import FULL_WIDTH, MUTED, alt
from leverbook.reports.display import say, show_chart
from leverbook.traces import TraceViews

_COLOURS = COLOURS | {"op": "#566270", "annotation": MUTED}
_LABELS = LABELS | {"op": "Host op", "annotation": "Annotation"}


def timeline_chart(bars: pd.DataFrame, title: str, width: int = FULL_WIDTH) -> Any:
    """Draw the bars that `TraceViews.timeline` gives, a lane to a row."""
    kinds = [kind for kind in _COLOURS if kind in set(bars["kind"])]
    scale = alt.Scale(domain=[_LABELS[k] for k in kinds], range=[_COLOURS[k] for k in kinds])
    length = bars["end_ms"] - bars["start_ms"]
    return (
        alt.Chart(bars.assign(kind=bars["kind"].map(_LABELS), ms=length).round(6))
        .mark_bar(clip=True)
        .encode(
            x=alt.X(
                "start_ms:Q",
                title="ms (drag to pan, shift and scroll to zoom)",
                scale=alt.Scale(zero=False, nice=False),
                axis=alt.Axis(tickCount=8),
            ),
            x2="end_ms:Q",
            y=alt.Y("lane:N", title=None, sort=None),
            color=alt.Color("kind:N", scale=scale, title=None, legend=alt.Legend(columns=6)),
            tooltip=["name:N", "ms:Q", "events:Q"],
        )
        .add_params(zoom())
        .properties(width=width, height=30 * max(bars["lane"].nunique(), 1), title=title)
    )


def show_step_timeline(what_if: WhatIf) -> None:
    """Show the last replayed step of the late rank, or of a typical one."""
    job = what_if.job
    if not job:
        return
    late = job.straggler and job.straggler.rank
    rank = next((one for one in job.ranks if one.summary.rank == late), job.ranks[0])
    positions = rank.graph.window.steps
    step = int(rank.summary.steps["step"].iloc[positions[-1]]) if len(positions) else None
    views = TraceViews(rank.trace)
    start_ms, end_ms = views.window_ms(step)
    bars = views.timeline(start_ms, end_ms)
    if bars.empty:
        return
    bars[["start_ms", "end_ms"]] -= start_ms
    which = "the whole trace" if step is None else f"step {step}"
    show_chart(timeline_chart(bars, f"Rank {rank.summary.rank}, {which}", FULL_WIDTH - 100))
    if (events := int(bars["events"].sum())) > len(bars):
        say(
            f"To keep this page small, {events:,} events are drawn as {len(bars):,} bars, each "
            "named after its longest. `leverbook export` writes all of them for Perfetto."
        )
