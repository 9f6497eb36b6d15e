from __future__ import annotations

from typing import Any

import pandas as pd

from leverbook.diagnosis import IDLE, UNPROFILED, Comparison
from leverbook.reports.charts import BAD, GOOD, MUTED, WIDTH, alt
from leverbook.reports.display import format_number
from leverbook.reports.findings import KIND_LABELS

_LABELS = KIND_LABELS | {UNPROFILED: "Not in the profiled steps", IDLE: "GPU idle, all causes"}
# Bars smaller than this share of the step are drawn as one.
DRAWN = 0.003
MAX_DRAWN_STEPS = 2000


def labelled(changes: pd.DataFrame) -> pd.DataFrame:
    """Name each change by its op category, or else by its kind."""
    by_category = changes["category"] + " ops"
    return changes.assign(
        label=by_category.where(changes["category"] != "", changes["kind"].map(_LABELS))
    )


def signed(value: float) -> str:
    return ("+" if value > 0 else "") + format_number(value)


def waterfall_chart(comparison: Comparison) -> Any:
    """Draw the way from one step time to the other, a bar for each cause."""
    steps = labelled(comparison.waterfall())
    is_small = steps["delta_ms"].abs() < DRAWN * comparison.before_ms
    deltas = dict(zip(steps["label"][~is_small], steps["delta_ms"][~is_small], strict=True))
    if abs(steps["delta_ms"][is_small].sum()) >= DRAWN / 10 * comparison.before_ms:
        deltas["All the rest"] = steps["delta_ms"][is_small].sum()
    level = comparison.before_ms
    bars = [("Before", 0.0, level, "total", format_number(level))]
    for label, delta in deltas.items():
        bars.append(
            (label, level, level + delta, "slower" if delta > 0 else "faster", signed(delta))
        )
        level += delta
    bars.append(("After", 0.0, level, "total", format_number(level)))
    rows = pd.DataFrame(bars, columns=["label", "from", "to", "effect", "ms"])
    base = alt.Chart(rows.assign(edge=rows[["from", "to"]].max(axis=1))).encode(
        y=alt.Y("label:N", sort=None, title=None), tooltip=["label:N", "ms:N"]
    )
    colours = alt.Scale(domain=["total", "faster", "slower"], range=[MUTED, GOOD, BAD])
    drawn = base.mark_bar().encode(
        x=alt.X(
            "from:Q", title="ms a step" if comparison.per_step else "ms", axis=alt.Axis(tickCount=8)
        ),
        x2="to:Q",
        color=alt.Color("effect:N", scale=colours, legend=None),
    )
    figures = base.mark_text(align="left", dx=5).encode(
        x="edge:Q", text="ms:N", color=alt.value("#566270")
    )
    return (drawn + figures).properties(width=WIDTH + 60, height=25 * len(rows))


def steps_chart(comparison: Comparison) -> Any:
    """Draw every step of both runs, so that the change can be held against their scatter."""
    points = [
        (name.title(), number, ms)
        for name, steps in comparison.steps_ms.items()
        for number, ms in enumerate(steps[:MAX_DRAWN_STEPS], 1)
    ]
    if comparison.ratio is None or len(points) < 3:
        return None
    return (
        alt.Chart(pd.DataFrame(points, columns=["run", "step", "ms"]))
        .mark_circle(size=90, opacity=0.6)
        .encode(
            x=alt.X("ms:Q", title="Length of each step (ms)", scale=alt.Scale(zero=False)),
            y=alt.Y("run:N", sort=None, title=None),
            tooltip=["step:Q", alt.Tooltip("ms:Q", format=",.3f")],
        )
        .properties(width=WIDTH + 60, height=80)
    )
