"""Charts of layouts: speed against memory, where time and memory go, and pipelines."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from leverbook.reports.charts import BAD, MUTED, PALETTE, WIDTH, alt

# Computing in blues, traffic in warm colours, waiting in greys.
_PART_COLOURS = {
    "matmul": "#2f6db5",
    "attention": "#5bb5e0",
    "elementwise": "#2a9d8f",
    "recompute": "#8661c1",
    "tensor traffic": "#e8871e",
    "context traffic": "#c9a227",
    "expert traffic": "#d672a8",
    "pipeline traffic": "#8c6d52",
    "data traffic": "#c8403c",
    "host": "#3d4854",
    "uneven stages": "#a3adb8",
    "bubble": "#d5dbe1",
    "optimizer": "#7f8a96",
}
_GRID_CELLS = 45
_FEW_TICKS = alt.Axis(tickCount=8)
_MAX_DRAWN_BARS = 5000
_TOKENS = "Tokens/s per GPU"


def frontier_chart(layouts: pd.DataFrame, winner: pd.Series, limit_gb: float) -> Any:
    """Draw the fastest layout in each cell of a grid, since there can be far too many to draw."""
    widest = max(2 * limit_gb, 1.5 * layouts.memory_high_gb.min())
    near = layouts[layouts.memory_high_gb <= widest]
    kind = np.select([near.pp > 1, near.zero == 3], ["pipeline", "FSDP"], "no FSDP or pipeline")
    cells = [
        near.memory_high_gb * _GRID_CELLS // widest,
        near.tokens_per_s_per_gpu * _GRID_CELLS // near.tokens_per_s_per_gpu.max() // 1.5,
        kind,
    ]
    axes = ["tp", "cp", "pp", "ep", "dp", "schedule", "vpp", "zero", "mbs", "recompute"]
    figures = ["memory_high_gb", "tokens_per_s_per_gpu"]
    shown = near.assign(kind=kind).groupby(cells).head(1)[[*axes, *figures, "kind", "fits"]]
    x = alt.X(
        "memory_high_gb:Q", title="Upper bound on the fullest GPU's memory (GiB)", axis=_FEW_TICKS
    )
    y = alt.Y("tokens_per_s_per_gpu:Q", title=_TOKENS)
    points = (
        alt.Chart(shown.round(1))
        .mark_circle(size=26)
        .encode(
            x=x,
            y=y,
            color=alt.Color("kind:N", title=None),
            opacity=alt.condition("datum.fits", alt.value(0.8), alt.value(0.18)),
            tooltip=[*(f"{axis}:N" for axis in axes), *(f"{name}:Q" for name in figures)],
        )
    )
    best = alt.Chart(pd.DataFrame([winner[[*figures, "layout"]].to_dict()]))
    best = best.encode(x=x, y=y, tooltip="layout:N")
    label = "best" if winner.fits else "smallest"
    marks = [
        best.mark_point(size=170, color="black", strokeWidth=2, opacity=1),
        best.mark_text(text=label, dy=-16, fontWeight=600),
    ]
    return alt.layer(points, _limit(limit_gb), *marks).properties(width=WIDTH, height=320)


def breakdown_chart(breakdown: pd.DataFrame) -> Any:
    """Stack the seconds of each layout's step by their cause; None without layouts."""
    if breakdown.empty:
        return None
    shown = breakdown[breakdown.seconds > 0]
    parts = [part for part in _PART_COLOURS if part in set(shown.part)]
    colours = alt.Scale(domain=parts, range=[_PART_COLOURS[part] for part in parts])
    labels = alt.Axis(
        labelLimit=700, labelAlign="left", labelPadding=-4, labelOffset=-19, ticks=False
    )
    return (
        alt.Chart(shown.assign(order=shown.part.map(parts.index)))
        .mark_bar(size=18)
        .encode(
            x=alt.X("seconds:Q", title="Seconds of a step"),
            y=alt.Y("layout:N", sort=list(shown.layout.unique()), title=None, axis=labels),
            color=alt.Color("part:N", scale=colours, legend=alt.Legend(title=None, columns=7)),
            order="order:Q",
            tooltip=["layout:N", "part:N", alt.Tooltip("seconds:Q", format=".3f")],
        )
        .properties(width=WIDTH, height=alt.Step(48))
    )


def memory_chart(stages: pd.DataFrame, limit_gb: float) -> Any:
    """Stack the memory of each pipeline stage by what it holds."""
    components = list(stages.columns.drop(["stage", "total", "bound"]))
    long = stages.melt("stage", components, "component", "gib")
    y = alt.Y("stage:O", title="Stage")
    bars = (
        alt.Chart(long.assign(order=long.component.map(components.index)))
        .mark_bar()
        .encode(
            x=alt.X("gib:Q", title="GiB on one GPU; the tick is the upper bound", axis=_FEW_TICKS),
            y=y,
            color=alt.Color("component:N", sort=components, title=None),
            order="order:Q",
            tooltip=["stage:O", "component:N", alt.Tooltip("gib:Q", format=".1f")],
        )
    )
    bounds = alt.Chart(stages).mark_tick(color="black", thickness=2, opacity=1)
    bounds = bounds.encode(x="bound:Q", y=y, tooltip=alt.Tooltip("bound:Q", format=".1f"))
    layers = alt.layer(bars, bounds, _limit(limit_gb))
    return layers.properties(width=WIDTH, height=alt.Step(_row_height(len(stages))))


def schedule_chart(schedules: pd.DataFrame) -> Any:
    """Compare the step time, idle share and memory of one layout under each schedule."""
    chunks = (" ×" + schedules.vpp.astype(str)).where(schedules.schedule == "interleaved", "")
    shown = schedules[["step_time_s", "memory_high_gb", "bubble", "fits"]]
    shown = shown.assign(schedule=schedules.schedule + chunks)
    shown = shown.assign(fits=shown.fits.map({True: "fits", False: "does not fit"}))
    colours = alt.Scale(domain=["fits", "does not fit"], range=[PALETTE[0], MUTED])
    panels = {
        "step_time_s": ("Step time (s)", ".3~r"),
        "bubble": ("Idle share", ".1~%"),
        "memory_high_gb": ("Upper bound on memory (GiB)", ".0f"),
    }
    charts: list[Any] = []
    for name, (title, spec) in panels.items():
        axis = None if charts else alt.Axis(title=None)
        base = alt.Chart(shown).encode(
            x=alt.X(f"{name}:Q", title=title, axis=alt.Axis(format=spec, tickCount=4)),
            y=alt.Y("schedule:N", sort=list(shown.schedule), axis=axis),
            tooltip=["schedule:N", alt.Tooltip(f"{name}:Q", format=spec)],
        )
        bars = base.mark_bar().encode(color=alt.Color("fits:N", scale=colours, title=None))
        text = base.mark_text(align="left", dx=4).encode(text=alt.Text(f"{name}:Q", format=spec))
        charts.append((bars + text).properties(width=WIDTH // 3 - 55, height=alt.Step(24)))
    return alt.hconcat(*charts)


def timeline_chart(timeline: pd.DataFrame) -> Any:
    """Draw each stage's passes. The title says if the step was shortened to be drawn."""
    stages = timeline.stage.nunique()
    # A stage's chunks take turns at the darker shade.
    shown = timeline.assign(dark=timeline.chunk // stages % 2 == 0).round(5)
    # A field named "pass" would be hidden as a password.
    shown = shown.rename(columns={"pass": "work"})
    passes = ["forward", "backward", "weight gradient"][: timeline["pass"].nunique()]
    drawn = timeline.microbatch.nunique()
    whole = timeline.step_microbatches.max() if "step_microbatches" in timeline else drawn
    title = f"One step of {drawn} micro-batches"
    if drawn < whole:
        title = f"One step, shortened from {whole:,} micro-batches to {drawn}: its gaps look larger"
    if len(shown) > _MAX_DRAWN_BARS:
        title += f" (the first {_MAX_DRAWN_BARS:,} passes)"
    return (
        alt.Chart(shown.nsmallest(_MAX_DRAWN_BARS, "start_s"), title=title)
        .mark_bar(stroke="white", strokeWidth=0.4)
        .encode(
            x=alt.X("start_s:Q", title="Seconds", axis=alt.Axis(grid=False)),
            x2="end_s:Q",
            y=alt.Y("stage:O", title="Stage"),
            color=alt.Color("work:N", scale=alt.Scale(domain=passes), title=None),
            opacity=alt.condition("datum.dark", alt.value(1), alt.value(0.55)),
            tooltip=["work:N", "microbatch:O", "chunk:O", "start_s:Q", "end_s:Q"],
        )
        .properties(width=WIDTH, height=alt.Step(_row_height(stages)))
    )


def _limit(limit_gb: float) -> Any:
    base = alt.Chart(pd.DataFrame({"limit": [limit_gb]})).encode(x="limit:Q")
    text = base.mark_text(text="limit", color=BAD, dy=-6).encode(y=alt.value(0))
    return base.mark_rule(color=BAD, strokeDash=[5, 3]) + text


def _row_height(rows: int) -> int:
    return int(np.clip(300 // rows, 12, 30))
