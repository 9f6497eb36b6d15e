"""A comparison in words and tables."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from leverbook.diagnosis import Comparison, Gate, Side
from leverbook.files import PathLike
from leverbook.reports.comparison.waterfall import labelled, signed
from leverbook.reports.display import Tone, alert, format_number, headline, say, show_table

# Changes below this share of the step are said to be none.
NOTABLE = 0.01
# Below this share of their time under names that both have, a table sets nothing side by side.
_MIN_SHARED = 0.05
_LABELS = {"label": "Cause", "op": "Op", "shape": "Inputs", "kernel": "Kernel"}


def show_change(
    comparison: Comparison,
    notable: float = NOTABLE,
    confidence: float = 0.95,
    gate: Gate | None = None,
) -> str:
    """Show the change, its noise and its largest parts, and return it as a sentence or two."""
    verdict = f" {gate.reason}" if gate else ""
    if comparison.withheld:
        headline(sentence := f"No verdict: {comparison.withheld}.", [verdict] * bool(gate), "warn")
        return sentence + verdict
    before, after = comparison.before_ms, comparison.after_ms
    interval = comparison.interval(confidence)
    is_noise = interval is not None and interval[0] < 1 < interval[1]
    tone: Tone = "neutral"
    change = "is about as long"
    if abs(after - before) >= notable * before and min(before, after) > 0:
        tone = "neutral" if is_noise else "good" if after < before else "warn"
        change = _change(before, after) + (", which is within the noise" if is_noise else "")
    sentence = (
        f"{'A step' if comparison.per_step else 'The trace'} {change}: "
        f"{format_number(before)} ms before, {format_number(after)} ms after."
    )
    changes = labelled(comparison.by("kind", "category"))
    points: list[str | tuple[str, str]] = [
        (
            f"{row.label}: {signed(row.delta_ms)} ms,",
            f"from {format_number(row.before_ms)} to {format_number(row.after_ms)}.",
        )
        for row in changes[changes["delta_ms"].abs() >= notable * before].head(4).itertuples()
    ]
    if gate:
        points.insert(0, (gate.reason, ""))
    headline(sentence, points, "bad" if gate and not gate.passed else tone)
    return sentence + verdict


def _change(before: float, after: float) -> str:
    if after > 2 * before or before > 10 * after:
        factor = max(after / before, before / after)
        return f"is {factor:,.1f} times {'shorter' if after < before else 'as long'}"
    return f"is {abs(after / before - 1):.0%} {'shorter' if after < before else 'longer'}"


def describe_noise(comparison: Comparison, confidence: float = 0.95) -> str:
    """Say how far the steps' own scatter leaves the change open."""
    if comparison.ratio is None:
        return "Without a step time for both runs, the noise is unknown."
    if not (interval := comparison.interval(confidence)):
        return "Neither run has two steps to compare, so the noise is unknown; record more steps."
    before, after = map(len, comparison.steps_ms.values())
    low, high = (f"{round(ratio - 1, 3) + 0:+.1%}" for ratio in interval)
    return (
        f"From {before:,} step{'s' * (before != 1)} before and {after:,} after, the step time "
        f"changed by {low} to {high} ({confidence:.0%} interval)."
    )


def show_sides(sides: Mapping[str, Side], paths: Mapping[str, PathLike]) -> None:
    """Name what is compared, and say so if it is a simulation."""
    if any(s.is_synthetic for side in sides.values() for s in side.recording.summaries):
        alert(
            "Synthetic traces are compared here: a simulated job, not a measurement.",
            tone="neutral",
        )
    names = [Path(path).absolute().parts for path in paths.values()]
    depth = next((n for n in range(1, 5) if names[0][-n:] != names[1][-n:]), 1)
    for (side_name, side), parts in zip(sides.items(), names, strict=True):
        say(f"{side_name.title()}: `{Path(*parts[-depth:])}`, {_describe(side)}.")


def _describe(side: Side) -> str:
    recording = side.recording
    if not (ranks := recording.shown):
        return "a run without a trace"
    devices = " and ".join(sorted({s.device.name or "GPU" for s in ranks}))
    device = devices if recording.has_gpu else "CPU process"
    profiler = " and ".join(sorted({s.source.profiler for s in ranks}))
    return f"{len(ranks):,} × {device}, recorded by {profiler}"


def show_changes(table: pd.DataFrame, limit: int = 15, title: str | None = None) -> None:
    """Show one of a comparison's tables, or say why it has nothing to set side by side."""
    keys = {key: label for key, label in _LABELS.items() if key in table}
    in_both = table[(table["before_ms"] > 0) & (table["after_ms"] > 0)]
    if "op" in keys and not in_both["before_ms"].sum() > _MIN_SHARED * table["before_ms"].sum():
        if not title:
            say("The two runs have next to no op names in common, so look at their kernels.")
        return
    if "kernel" in keys and "category" in table:
        keys["category"] = "Family"
    times = {
        "before_ms": ("Before (ms)", ",.3f"),
        "after_ms": ("After (ms)", ",.3f"),
        "delta_ms": ("Change (ms)", "+,.3f"),
    }
    is_visible = table[["before_ms", "after_ms"]].abs().max(axis=1) >= 0.0005
    show_table(table[is_visible], {**keys, **times}, limit=limit, title=title)
