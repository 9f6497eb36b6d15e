"""Charts of time by kind: overall, by rank, by step and along the clock."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from leverbook.reports.charts import BAD, FULL_WIDTH, MUTED, PALETTE, alt
from leverbook.reports.findings import KIND_LABELS
from leverbook.traces import KINDS, Recording

# Cool colours for a working GPU, warm ones for an idle one.
COLOURS = {
    "compute": "#2f6db5",
    "communication": "#8661c1",
    "transfer": "#2a9d8f",
    "launch": MUTED,
    "dataloader": "#c8403c",
    "host_sync": "#d672a8",
    "host_dispatch": "#e8871e",
    "host_other": "#e3c567",
}
LABELS = KIND_LABELS | {"compute": "Compute", "host_other": "Outside any op"}
LABELS |= {"launch": "Between kernels"}
MAX_RANK_BARS = 32
MAX_STRIPS = 4
MAX_STEP_BARS = 400


def with_labels(table: pd.DataFrame) -> pd.DataFrame:
    """Add the `label` by which reports call each `kind`."""
    return table.assign(label=table["kind"].map(LABELS)) if len(table) else table


def kind_colour(kinds: Iterable[str]) -> Any:
    present = [kind for kind in COLOURS if kind in set(kinds)]
    scale = alt.Scale(domain=[LABELS[k] for k in present], range=[COLOURS[k] for k in present])
    return alt.Color("label:N", scale=scale, title=None)


def _by_kind(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    rows = table.melt(keys, list(KINDS), "kind", "value")
    rows = with_labels(rows[rows["value"] > 0])
    return rows.assign(order=rows["kind"].map(list(COLOURS).index), value=rows["value"].round(5))


def budget_chart(ranks: pd.DataFrame) -> Any:
    """One bar: the mean rank's time by kind."""
    rows = _by_kind(ranks[list(KINDS)].mean().to_frame().T, []).sort_values("order")
    if rows.empty:
        return None
    rows["to"] = rows["value"].cumsum()
    rows["from"], rows["middle"] = rows["to"] - rows["value"], rows["to"] - rows["value"] / 2
    scale = alt.Scale(domain=[0, 1])
    bars = (
        alt.Chart(rows)
        .mark_bar(stroke="white")
        .encode(
            x=alt.X("from:Q", axis=None, scale=scale),
            x2="to:Q",
            color=kind_colour(rows["kind"]),
            tooltip=[
                alt.Tooltip("label:N", title="Time in"),
                alt.Tooltip("value:Q", title="Share", format=".1%"),
            ],
        )
    )
    text = alt.Chart(rows[rows["value"] >= 0.04]).mark_text(
        color="white", fontWeight=600, fontSize=13
    )
    figures = text.encode(x="middle:Q", text=alt.Text("value:Q", format=".0%"))
    return (bars + figures).properties(width=FULL_WIDTH + 100, height=34)


def rank_chart(ranks: pd.DataFrame) -> Any:
    """Each rank's time by kind; with many ranks, as thin columns side by side."""
    if len(ranks) < 2:
        return None
    tooltip = [
        "rank:O",
        "host:N",
        alt.Tooltip("label:N", title="Time in"),
        alt.Tooltip("value:Q", title="Share", format=".1%"),
    ]
    share: dict[str, Any] = {
        "axis": alt.Axis(format="%"),
        "scale": alt.Scale(domain=[0, 1]),
        "title": "Share of time",
    }
    if len(ranks) <= MAX_RANK_BARS:
        rows = _by_kind(ranks, ["rank", "host"])
        place = {"x": alt.X("value:Q", **share), "y": alt.Y("rank:O", title="Rank")}
        height = 22 * len(ranks)
    else:
        # Each column shows its oddest rank, since a mean would hide a straggler.
        oddness = (ranks[list(KINDS)] - ranks[list(KINDS)].median()).abs().sum(axis=1)
        columns = np.arange(len(ranks)) * min(len(ranks), 256) // len(ranks)
        rows = _by_kind(ranks.loc[oddness.groupby(columns).idxmax()], ["rank", "host"])
        title = "Rank" if len(ranks) <= 256 else "Rank (the least typical among its neighbours)"
        axis = alt.Axis(values=sorted(set(rows["rank"].tolist()))[::16], labelAngle=0)
        place = {
            "y": alt.Y("value:Q", **share),
            "x": alt.X("rank:O", title=title, axis=axis, scale=alt.Scale(padding=0)),
        }
        height = 220
    chart = alt.Chart(rows).mark_bar(clip=True)
    chart = chart.encode(**place, color=kind_colour(rows["kind"]), order="order:Q", tooltip=tooltip)
    return chart.properties(width=FULL_WIDTH, height=height, title="Time by rank")


def strip_chart(recording: Recording, first_rank: int | None = None) -> Any:
    """What a few ranks were doing from the first moment to the last."""
    chosen = sorted(recording.shown, key=lambda summary: summary.rank != first_rank)[:MAX_STRIPS]
    if not chosen:
        return None
    strips = pd.concat([summary.strip.assign(rank=f"Rank {summary.rank}") for summary in chosen])
    rows = _by_kind(strips.round(4), ["rank", "from_ms", "to_ms"]).sort_values("order")
    rows = rows[rows["value"] >= 0.01]
    if rows.empty:
        return None
    rows["top"] = rows.groupby(["rank", "from_ms"])["value"].cumsum().round(3)
    rows["bottom"] = (rows["top"] - rows["value"]).round(3)
    colour = kind_colour(rows["kind"])
    return (
        alt.Chart(rows.drop(columns=["kind", "order"]).head(5000))
        .mark_rect(clip=True, strokeWidth=0.6)
        .encode(
            x=alt.X(
                "from_ms:Q",
                title="ms from each rank's start (drag to pan, shift and scroll to zoom)",
                scale=alt.Scale(nice=False),
                axis=alt.Axis(grid=False, tickCount=10),
            ),
            x2="to_ms:Q",
            y=alt.Y("bottom:Q", axis=None, scale=alt.Scale(domain=[0, 1])),
            y2="top:Q",
            color=colour,
            # An outline in the same colour closes the hairlines between neighbours.
            stroke=alt.Stroke("label:N", scale=colour["scale"], title=None),
            row=alt.Row(
                "rank:N", title=None, spacing=6, header=alt.Header(labelAngle=0, labelAlign="left")
            ),
            tooltip=[
                alt.Tooltip("label:N", title="Time in"),
                alt.Tooltip("value:Q", title="Share", format=".0%"),
                alt.Tooltip("from_ms:Q", title="From ms"),
            ],
        )
        .add_params(zoom())
        .properties(
            width=FULL_WIDTH, height=90 if len(chosen) == 1 else 46, title="Along the clock"
        )
    )


def zoom() -> Any:
    """Zooming needs the shift key, so that the wheel still scrolls the page."""
    return alt.selection_interval(bind="scales", encodings=["x"], zoom="wheel![event.shiftKey]")


def step_chart(steps: pd.DataFrame) -> Any:
    """Each step's time by kind; steps that are not steady are pale."""
    if len(steps) < 2:
        return None
    rows = _by_kind(steps.head(MAX_STEP_BARS), ["step", "role"])
    if rows.empty:
        return None
    return (
        alt.Chart(rows)
        .mark_bar()
        .encode(
            x=alt.X("step:O", title="Step", axis=alt.Axis(labelAngle=0, labelOverlap=True)),
            y=alt.Y("value:Q", title="ms"),
            color=kind_colour(rows["kind"]),
            opacity=alt.condition("datum.role == 'steady'", alt.value(1), alt.value(0.45)),
            order="order:Q",
            tooltip=[
                "step:O",
                "role:N",
                alt.Tooltip("label:N", title="Time in"),
                alt.Tooltip("value:Q", title="ms", format=",.2f"),
            ],
        )
        .properties(width=min(FULL_WIDTH, max(420, 90 * len(steps))), height=200)
    )


def critical_path_chart(path: pd.DataFrame) -> Any:
    rows = with_labels(path.loc[path["path_ms"] > 0, ["kind", "path_ms"]]) if len(path) else path
    if rows.empty:
        return None
    return (
        alt.Chart(rows.assign(order=rows["kind"].map(list(COLOURS).index)))
        .mark_bar()
        .encode(
            x=alt.X(
                "path_ms:Q",
                title="ms on one step's critical path",
                scale=alt.Scale(nice=False),
                axis=alt.Axis(tickCount=10),
            ),
            color=kind_colour(rows["kind"]),
            order="order:Q",
            tooltip=[
                alt.Tooltip("label:N", title="Time in"),
                alt.Tooltip("path_ms:Q", title="ms", format=",.2f"),
            ],
        )
        .properties(width=FULL_WIDTH, height=34)
    )


def lateness_chart(lateness: pd.DataFrame, straggler: int | None = None) -> Any:
    """How long each rank waits. The late one waits least."""
    if lateness.empty:
        return None
    rows = lateness.head(4000).assign(late=lambda table: table["rank"] == straggler)
    many = len(rows) > MAX_RANK_BARS
    chart = (
        alt.Chart(rows)
        .mark_circle(opacity=1)
        .encode(
            x=alt.X("rank:Q", title="Rank", scale=alt.Scale(nice=False, padding=10))
            if many
            else alt.X("rank:O", title="Rank", axis=alt.Axis(labelAngle=0)),
            y=alt.Y(
                "waiting_share:Q",
                title="Time spent waiting",
                axis=alt.Axis(format=".1~%", tickCount=5),
            ),
            color=alt.condition("datum.late", alt.value(BAD), alt.value(PALETTE[0])),
            size=alt.condition("datum.late", alt.value(180), alt.value(20 if many else 110)),
            tooltip=[
                "rank:O",
                "host:N",
                alt.Tooltip("waiting_share:Q", title="Waiting", format=".1%"),
                alt.Tooltip("blame:Q", title="Waiting caused", format=".0%"),
            ],
        )
    )
    return chart.properties(
        width=min(FULL_WIDTH, max(420, 50 * len(rows))),
        height=150,
        title="A late rank is the one that waits least",
    )


def memory_chart(recording: Recording) -> Any:
    """Memory over time, for the rank with the highest peak."""
    recorded = [summary for summary in recording.summaries if len(summary.memory)]
    if not recorded:
        return None
    fullest = max(recorded, key=lambda summary: summary.memory["allocated_mib"].max())
    memory = fullest.memory.rename(
        columns={"allocated_mib": "Allocated", "reserved_mib": "Reserved"}
    )
    rows = memory.melt("time_ms", ["Allocated", "Reserved"], "memory", "mib").dropna().round(2)
    what = "above its level at the start" if memory["relative"].iloc[0] else "at most"
    device, peak_mib = memory["device"].iloc[0], memory["Allocated"].max()
    title = f"Rank {fullest.rank}, {device} memory: {peak_mib:,.0f} MiB {what}"
    return (
        alt.Chart(rows)
        .mark_line(interpolate="step-after")
        .encode(
            x=alt.X(
                "time_ms:Q",
                title="ms from the start",
                scale=alt.Scale(nice=False),
                axis=alt.Axis(tickCount=10),
            ),
            y=alt.Y("mib:Q", title="MiB"),
            color=alt.Color("memory:N", title=None),
            tooltip=[
                "memory:N",
                alt.Tooltip("mib:Q", title="MiB", format=",.0f"),
                alt.Tooltip("time_ms:Q", title="ms"),
            ],
        )
        .properties(width=FULL_WIDTH, height=180, title=title)
    )
