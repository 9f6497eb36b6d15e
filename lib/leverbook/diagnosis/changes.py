"""Explain the difference between two runs' step times, in parts that add up."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, variance

import pandas as pd

from leverbook.errors import InputError
from leverbook.runs import Run
from leverbook.traces import (
    IDLE_KINDS,
    KINDS,
    Recording,
    category_of,
    match_collectives,
    portable_name,
    stacked,
    waiting_shares,
)

# The part of a timed step that its profiled steps do not show.
UNPROFILED = "unprofiled"
# Idle time whose causes one side cannot show, or cannot show as the other does.
IDLE = "idle"
SAME_WORK_WITHIN = 0.05
_ORDER = [IDLE, *IDLE_KINDS, "communication", "straggler", "transfer", "compute", UNPROFILED]
_KEYS = ["kind", "category", "op", "shape", "kernel"]
_CLONE = re.compile(r"( \[clone \.kd\]|\.kd)$")

_Part = tuple[str, str, str, str, str, float]


@dataclass
class Side:
    """One of the two runs. A run folder also has steps that were timed with the profiler off."""

    recording: Recording
    timed_step_s: float | None = None
    samples_per_step: float | None = None
    timed_steps_s: Sequence[float] = ()

    @classmethod
    def of(cls, recording: Recording, run: Run | None) -> Side:
        """Return a recording as a side, with the timing of its run folder if it has one."""
        if run is None:
            return cls(recording)
        timed = run.steps[run.steps["phase"] == "timed"].groupby("step")["seconds"].mean()
        return cls(recording, run.foms["step_time_s"], run.samples_per_step, timed.tolist())

    def steps_ms(self, is_timed: bool) -> list[float]:
        """Return the length of each timed or steady profiled step, as the mean of the ranks."""
        if is_timed:
            return [seconds * 1e3 for seconds in self.timed_steps_s]
        steady = [s.steps[s.steps["role"] == "steady"] for s in self.recording.shown]
        return pd.concat(steady).groupby("step")["step_ms"].mean().tolist() if steady else []


@dataclass(frozen=True)
class Gate:
    """Whether a change passes `--fail-above`, and why."""

    passed: bool
    reason: str


@dataclass
class Comparison:
    """`parts` has `before_ms`, `after_ms` and `delta_ms` by kind, family, op, shape and kernel."""

    parts: pd.DataFrame
    # False when a side marks no steps, and whole traces are compared.
    per_step: bool
    # Why the times mean nothing, if a trace that gave one cannot carry a verdict.
    withheld: str | None = None
    # The length of each step, `before` and `after`.
    steps_ms: dict[str, list[float]] = field(default_factory=dict)

    @property
    def before_ms(self) -> float:
        return float(self.parts["before_ms"].sum())

    @property
    def after_ms(self) -> float:
        return float(self.parts["after_ms"].sum())

    @property
    def ratio(self) -> float | None:
        """The step time after over the step time before; None unless both are known."""
        is_known = self.per_step and not self.withheld and self.before_ms > 0
        return self.after_ms / self.before_ms if is_known else None

    def interval(self, confidence: float = 0.95) -> tuple[float, float] | None:
        """Return the range of `ratio` that the steps' own scatter allows, by Welch's method.

        A side with one step is taken to scatter as the other does. None if both have one.
        """
        from scipy.special import stdtrit

        if not 0.5 <= confidence < 1:
            raise InputError(f"confidence is {confidence}; give a fraction such as 0.95.")
        samples = [[ms for ms in steps if math.isfinite(ms)] for steps in self.steps_ms.values()]
        spreads = [variance(s) / fmean(s) ** 2 if len(s) > 1 and any(s) else None for s in samples]
        known = [spread for spread in spreads if spread is not None]
        if not self.ratio or not known:
            return None
        errors = [
            (known[0] if spread is None else spread) / max(len(steps), 1)
            for spread, steps in zip(spreads, samples, strict=True)
        ]
        freedom: float = max(map(len, samples)) - 1
        if len(known) == 2 and all(errors):
            pairs = zip(errors, samples, strict=True)
            freedom = sum(errors) ** 2 / sum(error**2 / (len(s) - 1) for error, s in pairs)
        factor = math.exp(stdtrit(freedom, (1 + confidence) / 2) * math.sqrt(sum(errors)))
        return self.ratio / factor, self.ratio * factor

    def gate(self, percent: float, confidence: float = 0.95) -> Gate:
        """Fail if the step is slower by more than `percent` beyond its noise, or is unknown."""
        if not 0 <= percent < math.inf:
            raise InputError(
                f"--fail-above is {percent:g}; give a percentage of 0 or more, such as 5."
            )
        if self.ratio is None:
            why = self.withheld or "a side has no whole steps; record several steps of each"
            return Gate(False, f"The check fails, because the step time is unknown: {why}.")
        interval, limit = self.interval(confidence), 1 + percent / 100
        least = interval[0] if interval else self.ratio
        if least > limit * (1 + 1e-9):
            how = "at least " if interval else ""
            return Gate(
                False,
                f"The check fails: a step is {how}{least - 1:.1%} slower, "
                f"and the limit is {percent:g}%.",
            )
        if self.ratio > limit * (1 + 1e-9):
            return Gate(
                True,
                f"The check passes, but only for noise: {self.ratio - 1:.1%} slower cannot be told "
                f"from the limit of {percent:g}%. Record more steps to decide it.",
            )
        return Gate(True, f"The check passes: a step is not more than {percent:g}% slower.")

    def by(self, *keys: str) -> pd.DataFrame:
        """Total the parts by some of their keys, the largest change first."""
        rows = self.parts
        for key in {"op", "kernel"} & set(keys):
            rows = rows[rows[key] != ""]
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
    lacks = [{w for s in side.recording.shown for w in s.source.lacks} for side in sides.values()]
    unshared = lacks[0] ^ lacks[1]
    has_causes = "launches" not in lacks[0] and not unshared & {"launches", "ops", "loader"}
    rows = []
    for column, side in sides.items():
        parts = (
            _parts(side.recording, has_steps, has_causes, _share_ops(before, after))
            if explains
            else []
        )
        if side.timed_step_s and is_timed:
            parts.append(
                (UNPROFILED, "", "", "", "", side.timed_step_s * 1e3 - sum(p[-1] for p in parts))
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
    steps = {"before": before.steps_ms(is_timed), "after": after.steps_ms(is_timed)}
    return Comparison(table, has_steps or is_timed, next(doubts, None), steps)


def _share_ops(*sides: Side) -> bool:
    """Whether both name their ops, and in the same words: XLA's are not PyTorch's."""
    sources = [summary.source for side in sides for summary in side.recording.shown]
    is_xla = {source.profiler == "XLA" for source in sources}
    return len(is_xla) == 1 and not any("ops" in source.lacks for source in sources)


def _parts(recording: Recording, per_step: bool, has_causes: bool, by_op: bool) -> list[_Part]:
    ranks = [summary for summary in recording.shown if summary.step_ms or not per_step]
    waiting = waiting_shares(recording, match_collectives(recording))
    by_rank = []
    for summary in ranks:
        steady = summary.steps[summary.steps["role"] == "steady"]
        times = steady[list(KINDS)].mean().to_dict() if per_step else dict(summary.time_ms)
        waited = waiting[summary.rank] * summary.window_ms / (summary.time_ms["communication"] or 1)
        times["straggler"] = times["communication"] * waited
        times["communication"] -= times["straggler"]
        if not has_causes:
            times[IDLE] = sum(times.pop(kind) for kind in IDLE_KINDS)
        by_rank.append(times)
    parts = [
        (kind, "", "", "", "", fmean(t[kind] for t in by_rank))
        for kind in by_rank[0]
        if kind != "compute"
    ]
    time = "step_ms" if per_step else "own_ms"
    work = stacked(ranks, "work").groupby(_KEYS[1:])[time].sum() / len(ranks)
    # Sorted by their kernels' names alone, both sides are sorted by one rule.
    return parts + [
        ("compute", category, portable_name(op), shape, _CLONE.sub("", kernel), ms)
        if by_op or not kernel
        else ("compute", category_of("", kernel), "", "", _CLONE.sub("", kernel), ms)
        for (category, op, shape, kernel), ms in work.items()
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
        elif any(summary.source.inferred_steps for summary in side.recording.shown):
            warnings.append(f"The '{name}' trace marks no steps, so they were inferred.")
    profilers = [{s.source.profiler for s in side.recording.shown} for side in (before, after)]
    if all(profilers) and profilers[0] != profilers[1]:
        first, second = (" and ".join(sorted(names)) for names in profilers)
        warnings.append(
            f"The profiler differs: {first} before and {second} after. Each slows the host by its "
            "own amount, so trust the change in kernel time more than the change in idle time."
        )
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
    devices = ", ".join(sorted({s.device.name or "" for s in recording.shown} - {""}))
    return {
        ("platform", "it ran on"): devices
        if recording.has_gpu
        else len(recording) and "the host alone",
        ("work", "the number of ranks was"): recording.world_size,
        ("work", "samples a step were"): side.samples_per_step and round(side.samples_per_step),
        ("work", "the matrix FLOPs of a step"): _matrix_flops(recording),
    }


def _matrix_flops(recording: Recording) -> float | None:
    flops = [summary.matrix_flops() for summary in recording.shown if summary.step_ms]
    totals = [float(by_type.sum()) for by_type in flops if by_type is not None]
    return fmean(totals) if totals and len(totals) == len(flops) else None
