"""Explain the difference between two runs' step times, in parts that add up."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

import pandas as pd

from leverbook.errors import InputError
from leverbook.traces import (
    IDLE_KINDS,
    KINDS,
    Recording,
    match_collectives,
    portable_name,
    roofline_table,
    stacked,
    waiting_shares,
)

# The part of a timed step that its profiled steps do not show.
UNPROFILED = "unprofiled"
SAME_WORK_WITHIN = 0.05
_ORDER = [*IDLE_KINDS, "communication", "straggler", "transfer", "compute", UNPROFILED]
_KEYS = ["kind", "category", "op", "shape"]


@dataclass
class Side:
    """One of the two runs. A run folder also has a step time measured with the profiler off."""

    recording: Recording
    timed_step_s: float | None = None
    samples_per_step: float | None = None


@dataclass
class Comparison:
    """`parts` has `before_ms`, `after_ms` and `delta_ms` by kind, category, op and shape."""

    parts: pd.DataFrame
    # False when a side marks no steps, and whole traces are compared.
    per_step: bool
    # Why the times mean nothing, if a trace that gave one cannot carry a verdict.
    withheld: str | None = None

    @property
    def before_ms(self) -> float:
        return float(self.parts["before_ms"].sum())

    @property
    def after_ms(self) -> float:
        return float(self.parts["after_ms"].sum())

    def by(self, *keys: str) -> pd.DataFrame:
        """Total the parts by some of their keys, the largest change first."""
        rows = self.parts[self.parts["op"] != ""] if "op" in keys else self.parts
        table = rows.groupby(list(keys), sort=False)[["before_ms", "after_ms", "delta_ms"]].sum()
        return table.sort_values("delta_ms", key=abs, ascending=False, kind="stable").reset_index()

    def waterfall(self) -> pd.DataFrame:
        """Return idle causes, communication and op categories, with the running total."""
        table = self.by("kind", "category")
        table = table.sort_values("kind", key=lambda kinds: kinds.map(_ORDER.index), kind="stable")
        table["to_ms"] = self.before_ms + table["delta_ms"].cumsum()
        return table.assign(from_ms=table["to_ms"] - table["delta_ms"])


def compare_runs(before: Side, after: Side) -> Comparison:
    """Divide each side's step among the same parts, and subtract."""
    sides = {"before_ms": before, "after_ms": after}
    is_timed = all(side.timed_step_s for side in sides.values())
    is_traced = all(len(side.recording) for side in sides.values())
    if not (is_timed or is_traced):
        lacking = "before" if not len(before.recording) else "after"
        raise InputError(
            f"The '{lacking}' run has no trace, and the two have no timed steps in common; "
            "launch it again with profiling on."
        )
    has_steps = all(side.recording.step_time_s for side in sides.values())
    explains = is_traced and (has_steps or not is_timed)
    rows = []
    for column, side in sides.items():
        parts = _parts(side.recording, has_steps) if explains else []
        if side.timed_step_s and is_timed:
            parts.append(
                (UNPROFILED, "", "", "", side.timed_step_s * 1e3 - sum(p[-1] for p in parts))
            )
        rows += [(*part, column) for part in parts]
    table = pd.DataFrame(rows, columns=[*_KEYS, "ms", "side"])
    table = table.pivot_table("ms", _KEYS, "side", "sum", fill_value=0.0).reindex(
        columns=list(sides)
    )
    table = table[(table != 0).any(axis=1)].rename_axis(columns=None).reset_index()
    doubts = (
        f"in the '{column.removesuffix('_ms')}' trace, {side.recording.withheld}"
        for column, side in sides.items()
        if side.recording.withheld and not is_timed
    )
    table["delta_ms"] = table["after_ms"] - table["before_ms"]
    return Comparison(table, has_steps or is_timed, next(doubts, None))


def _parts(recording: Recording, per_step: bool) -> list[tuple[str, str, str, str, float]]:
    ranks = [summary for summary in recording.shown if summary.step_ms or not per_step]
    waiting = waiting_shares(recording, match_collectives(recording))
    by_rank = []
    for summary in ranks:
        steady = summary.steps[summary.steps["role"] == "steady"]
        times = steady[list(KINDS)].mean().to_dict() if per_step else dict(summary.time_ms)
        waited = waiting[summary.rank] * summary.window_ms / (summary.time_ms["communication"] or 1)
        times["straggler"] = times["communication"] * waited
        times["communication"] -= times["straggler"]
        by_rank.append(times)
    parts = [
        (kind, "", "", "", fmean(t[kind] for t in by_rank))
        for kind in by_rank[0]
        if kind != "compute"
    ]
    time = "step_ms" if per_step else "own_ms"
    work = stacked(ranks, "work").groupby(["category", "op", "shape"])[time].sum() / len(ranks)
    return parts + [
        ("compute", c, portable_name(op), shape, ms) for (c, op, shape), ms in work.items()
    ]


def unlike_sides(before: Side, after: Side) -> list[str]:
    """Say where the two differ in work or platform, or cannot carry a comparison."""
    warnings = []
    for name, side in (("before", before), ("after", after)):
        if side.recording.withheld:
            warnings.append(f"The '{name}' trace is unreliable: {side.recording.withheld}.")
        if not len(side.recording):
            warnings.append(f"The '{name}' run has no trace, so the change cannot be explained.")
        elif not side.recording.step_time_s and not (before.timed_step_s and after.timed_step_s):
            warnings.append(f"The '{name}' trace has no whole steps, so whole traces are compared.")
    old, new = _facts(before), _facts(after)
    for (what, aspect), was in old.items():
        now = new[what, aspect]
        if was and now and was != now:
            if not isinstance(was, float):
                warnings.append(f"The {what} differs: {aspect} {was} before and {now} after.")
            elif abs(float(now) / was - 1) > SAME_WORK_WITHIN:
                warnings.append(
                    f"The {what} differs: {aspect} changed by a factor of {float(now) / was:.2f}."
                )
    return warnings


def _facts(side: Side) -> dict[tuple[str, str], str | int | float | None]:
    recording = side.recording
    devices = sorted({s.device.name or "an unnamed GPU" for s in recording.shown})
    return {
        ("platform", "it ran on"): (", ".join(devices) if recording.has_gpu else "the host alone")
        if devices
        else None,
        ("work", "the number of ranks was"): recording.world_size if devices else None,
        ("work", "samples a step were"): side.samples_per_step and round(side.samples_per_step),
        ("work", "the matrix FLOPs of a step"): _matrix_flops(recording),
    }


def _matrix_flops(recording: Recording) -> float | None:
    steps = [
        len(summary.steps[summary.steps["role"] != "no GPU work"]) for summary in recording.shown
    ]
    if not steps or not all(steps):
        return None
    modelled = roofline_table(recording)
    matrix = modelled[modelled["family"].isin(["gemm", "convolution", "attention"])]
    return float((matrix["flops_per_call"] * matrix["calls"]).sum() / fmean(steps))
