"""Charts of a run's steps and losses, and of throughput against nodes."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from leverbook.reports.charts import BAD, MUTED, PALETTE, WARN, WIDTH, alt
from leverbook.reports.launch.summary import PHASE_NAMES

MAX_POINTS = 1000
MAX_BARS = 32
_PHASES = {"warm-up": MUTED, "timed": PALETTE[0], "profiled": PALETTE[1], "not timed": PALETTE[8]}
_STEP_AXIS = alt.Axis(format="d", tickMinStep=1)


def step_chart(steps: pd.DataFrame, step_time_s: float | None) -> Any:
    """The slowest rank's time for each step, coloured by whether it counts."""
    if steps.empty:
        return None
    slowest = steps.groupby(["step", "phase"], as_index=False)["seconds"].max()
    table = _thinned(slowest.assign(ms=slowest["seconds"] * 1000), "ms", ["phase"])
    is_spiky = table["ms"].min() > 0 and table["ms"].max() > 10 * table["ms"].median()
    phases = [phase for phase in _PHASES if phase in set(table["phase"])]
    colours = alt.Scale(domain=phases, range=[_PHASES[phase] for phase in phases])
    y = alt.Y("ms:Q", title="Step time (ms)", scale=alt.Scale(type="log" if is_spiky else "linear"))
    points = (
        alt.Chart(table)
        .mark_circle(size=45 if len(table) < 200 else 14, opacity=0.9)
        .encode(
            x=alt.X("step:Q", title="Step", axis=_STEP_AXIS),
            y=y,
            color=alt.Color("phase:N", title=None, scale=colours),
            tooltip=["step:Q", alt.Tooltip("ms:Q", format=",.2f"), "phase:N"],
        )
    )
    if step_time_s:
        mean = alt.Chart(pd.DataFrame({"ms": [step_time_s * 1000]}))
        tooltip = alt.Tooltip("ms:Q", title="Mean of the timed steps (ms)", format=",.2f")
        points += mean.mark_rule(strokeDash=[4, 4], color=PALETTE[0]).encode(y=y, tooltip=tooltip)
    return points.properties(width=WIDTH)


def phase_chart(by_rank: pd.DataFrame) -> Any:
    """A bar for each profiled rank: its step, split by phase."""
    ranks = sorted(set(by_rank["rank"]))[:MAX_BARS]
    table = by_rank[by_rank["rank"].isin(ranks)]
    colours = dict(zip(PHASE_NAMES.values(), [PALETTE[1], *PALETTE[:5:2], BAD, MUTED], strict=True))
    table = table.assign(
        phase=table["phase"].map(PHASE_NAMES),
        order=table["phase"].map({phase: n for n, phase in enumerate(PHASE_NAMES)}),
    )
    shown = [name for name in colours if name in set(table["phase"])]
    scale = alt.Scale(domain=shown, range=[colours[name] for name in shown])
    return (
        alt.Chart(table, width=WIDTH, height=alt.Step(30 if len(ranks) <= 8 else 14))
        .mark_bar()
        .encode(
            x=alt.X("ms:Q", title="Time in a profiled step (ms)"),
            y=alt.Y("rank:O", title="Rank"),
            color=alt.Color("phase:N", title=None, scale=scale),
            order="order:Q",
            tooltip=["rank:O", "phase:N", alt.Tooltip("ms:Q", format=",.2f")],
        )
    )


def loss_chart(losses: pd.DataFrame) -> Any:
    table = _thinned(losses[np.isfinite(losses["loss"].astype(float))], "loss", [])
    if len(table) < 2:
        return None
    return (
        alt.Chart(table, width=WIDTH)
        .mark_line(point=len(table) < 80)
        .encode(
            x=alt.X("step:Q", title="Step", axis=_STEP_AXIS),
            y=alt.Y("loss:Q", title="Training loss", scale=_loss_scale(table["loss"])),
            tooltip=["step:Q", alt.Tooltip("loss:Q", format=".5~g")],
        )
    )


def epoch_loss_chart(epochs: pd.DataFrame) -> Any:
    thinned = epochs.iloc[:: 1 + len(epochs) // MAX_POINTS]
    table = thinned.melt("epoch", var_name="data", value_name="loss").dropna()
    if table.empty:
        return None
    return (
        alt.Chart(table, width=WIDTH)
        .mark_line(point=len(epochs) < 80)
        .encode(
            x=alt.X("epoch:Q", title="Epochs done", axis=_STEP_AXIS),
            y=alt.Y("loss:Q", title="Loss in the log", scale=_loss_scale(table["loss"])),
            color=alt.Color("data:N", title=None),
            tooltip=["epoch:Q", "data:N", alt.Tooltip("loss:Q", format=".5~g")],
        )
    )


def throughput_chart(points: pd.DataFrame) -> Any:
    names = {"samples_per_s": "measured", "ideal_samples_per_s": "ideal"}
    table = points.rename(columns=names).melt("nodes", [*names.values()], "line", "rate").dropna()
    if table.empty:
        return None
    lines = list(names.values())
    ticks = alt.Axis(values=points["nodes"].tolist(), format="d")
    return (
        alt.Chart(table, width=WIDTH)
        .mark_line(point=True)
        .encode(
            x=alt.X("nodes:Q", title="Nodes", axis=ticks, scale=alt.Scale(zero=False)),
            y=alt.Y("rate:Q", title="Samples a second, all ranks"),
            color=alt.Color(
                "line:N", title=None, scale=alt.Scale(domain=lines, range=[PALETTE[0], MUTED])
            ),
            tooltip=["nodes:Q", "line:N", alt.Tooltip("rate:Q", title="samples/s", format=",.1f")],
        )
    )


def efficiency_chart(points: pd.DataFrame, good: float) -> Any:
    table = points[["nodes", "efficiency"]].dropna()
    if table.empty:
        return None
    colours = np.select(
        [table["efficiency"] >= good, table["efficiency"] >= 0.5], [PALETTE[0], WARN], BAD
    )
    base = alt.Chart(table.assign(colour=colours), width=WIDTH, height=200).encode(
        x=alt.X("nodes:O", title="Nodes", axis=alt.Axis(labelAngle=0)),
        y=alt.Y("efficiency:Q", title="Efficiency", axis=alt.Axis(format="%", tickCount=5)),
        tooltip=["nodes:O", alt.Tooltip("efficiency:Q", format=".1%")],
    )
    bars = base.mark_bar(size=min(60, WIDTH // (2 * len(table))))
    labels = base.mark_text(dy=-8).encode(text=alt.Text("efficiency:Q", format=".0%"))
    return bars.encode(color=alt.Color("colour:N", scale=None)) + labels


def _thinned(table: pd.DataFrame, value: str, keys: list[str]) -> pd.DataFrame:
    """Average neighbouring steps where there are too many to draw."""
    if len(table) <= MAX_POINTS:
        return table[["step", value, *keys]]
    groups = table.assign(group=np.arange(len(table)) * MAX_POINTS // len(table))
    means = groups.groupby(["group", *keys], as_index=False).agg({"step": "max", value: "mean"})
    return means[["step", value, *keys]]


def _loss_scale(losses: pd.Series) -> Any:
    is_wide = losses.min() > 0 and losses.max() > 20 * losses.min()
    return alt.Scale(type="log") if is_wide else alt.Scale(zero=False)
