from __future__ import annotations

from typing import Any

import pandas as pd

from leverbook.diagnosis import UNPROFILED, Comparison
from leverbook.reports.charts import BAD, GOOD, MUTED, WIDTH, alt
from leverbook.reports.display import Tone, format_number, headline
from leverbook.reports.findings import KIND_LABELS

_LABELS = KIND_LABELS | {UNPROFILED: "Not in the profiled steps"}
# Smaller changes are said to be none, and smaller bars are drawn as one.
NOTABLE = 0.01
DRAWN = 0.003


def labelled(changes: pd.DataFrame) -> pd.DataFrame:
    """Name each change by its op category, or else by its kind."""
    by_category = changes["category"] + " ops"
    return changes.assign(
        label=by_category.where(changes["category"] != "", changes["kind"].map(_LABELS))
    )


def show_change(comparison: Comparison) -> str:
    """Show the change and its largest parts, and return it as a sentence."""
    if comparison.withheld:
        headline(sentence := f"No verdict: {comparison.withheld}.", [], "warn")
        return sentence
    before, after = comparison.before_ms, comparison.after_ms
    subject = "A step" if comparison.per_step else "The trace"
    tone: Tone = "neutral"
    verdict = "is about as long"
    if abs(after - before) >= NOTABLE * before:
        tone = "good" if after < before else "warn"
        verdict = f"is {abs(after / before - 1):.0%} {'shorter' if after < before else 'longer'}"
        if after > 2 * before or before > 10 * after:
            factor = max(after / before, before / after)
            verdict = f"is {factor:,.1f} times {'shorter' if after < before else 'as long'}"
    sentence = (
        f"{subject} {verdict}: {format_number(before)} ms before, {format_number(after)} ms after."
    )
    changes = labelled(comparison.by("kind", "category"))
    points = [
        (
            f"{row.label}: {row.delta_ms:+,.2f} ms,",
            f"from {row.before_ms:,.2f} to {row.after_ms:,.2f}.",
        )
        for row in changes[changes["delta_ms"].abs() >= NOTABLE * before].head(4).itertuples()
    ]
    headline(sentence, points, tone)
    return sentence


def waterfall_chart(comparison: Comparison) -> Any:
    steps = labelled(comparison.waterfall())
    is_small = steps["delta_ms"].abs() < DRAWN * comparison.before_ms
    deltas = dict(zip(steps["label"][~is_small], steps["delta_ms"][~is_small], strict=True))
    if is_small.any():
        deltas["All the rest"] = steps["delta_ms"][is_small].sum()
    level = comparison.before_ms
    bars = [("Before", 0.0, level, "total", format_number(level))]
    for label, delta in deltas.items():
        bars.append(
            (label, level, level + delta, "slower" if delta > 0 else "faster", f"{delta:+,.2f}")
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
