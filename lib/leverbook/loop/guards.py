"""Checks that a faster run did the same job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal

import numpy as np
from scipy.special import stdtrit

from leverbook.loop.measurement import Measurement, Metric

# Loss is averaged over this last part of what both runs saw, since one batch's loss is noisy.
_LOSS_WINDOW = 0.25
# How often one look may blame a lever for the loss's own noise.
_LOSS_LEVEL = 0.01
_BLOWN_UP = 10
# How far one pair's gain may exceed the second witness's before it is no measurement.
_WITNESS_SLACK = 1.25
# Counts have no clock's noise, so a stated count may outgrow the real one by far less.
_COUNT_SLACK = 1.02


@dataclass(frozen=True)
class LossCheck:
    status: Literal["not checked", "held", "unclear", "worse"] = "not checked"
    # The candidate's loss over the control's, less one. None if unknown or not finite.
    excess: float | None = None

    def __str__(self) -> str:
        if self.status == "not checked":
            return "Loss was not checked: the runs have none to compare."
        if self.excess is None:
            return "Loss stopped being a finite number."
        if abs(self.excess) < 0.0005:
            return "Loss at equal samples seen is the same."
        ending = {
            "held": ".",
            "unclear": ", which is over the tolerance but within its noise.",
            "worse": ", which is over the tolerance.",
        }
        return f"Loss at equal samples seen changed by {self.excess:+.1%}{ending[self.status]}"


def miscounted(control: Measurement, candidate: Measurement) -> str | None:
    """Say if the workload's count of samples and what its loader gave have parted."""
    before, after = control.samples_drawn, candidate.samples_drawn
    was, counted = control.samples_per_step, candidate.samples_per_step
    if not (before and after and was and counted and control.samples_formula):
        return None
    if control.samples_formula == candidate.samples_formula:
        # More batches of the same size may only be a script that fetches ahead.
        if after < before or (after > before and control.loader_batch != candidate.loader_batch):
            return (
                f"A step's samples from the loader went from {before:,} to {after:,}, and "
                "samples_per_step did not follow; write it in terms of the lever's settings, as "
                'in "{batch} * {accumulate}".'
            )
    # A control that counts more than its loader gave is counting something else, such as tokens.
    elif was <= before and counted > (was if after == before else after):
        return (
            f"samples_per_step went to {counted:,.0f}, and the loader gave {after:,} for a step; "
            "check that the script uses the lever's settings."
        )
    return None


def pair_not_in_samples(control: Measurement, candidate: Measurement, metric: Metric) -> str | None:
    """Say if a pair's figures claim a gain that the samples really consumed do not show."""
    if not (gains := _both_gains(control, candidate, metric)):
        return _counted_otherwise(control, candidate)
    claimed, witnessed = gains
    return _disagreement(claimed, witnessed) if claimed > witnessed * _WITNESS_SLACK else None


def gain_not_in_samples(
    pairs: Sequence[tuple[Measurement, Measurement]], metric: Metric
) -> str | None:
    """Say if the second witness shows less than half of a gain that is about to be accepted."""
    if not (gains := [found for pair in pairs if (found := _both_gains(*pair, metric))]):
        return None
    claimed, witnessed = map(geometric_mean, zip(*gains, strict=True))
    # A gain in energy may come with none in speed, and needs only a count that holds.
    least = claimed / 1.05 if metric == "energy_per_sample_j" else claimed**0.5
    return _disagreement(claimed, witnessed) if witnessed < least else None


def overstated(pairs: Sequence[tuple[Measurement, Measurement]]) -> str | None:
    """Say if part of a gain comes from a stated count that outgrew the samples consumed."""
    excesses = [found for pair in pairs if (found := _stated_over_consumed(*pair))]
    if not excesses or (excess := geometric_mean(excesses)) <= _COUNT_SLACK:
        return None
    return (
        f"With it, samples_per_step overstates the samples consumed by {excess - 1:.0%} more than "
        "without it; remove samples_per_step, or write it so that it follows the lever's settings."
    )


def _stated_over_consumed(control: Measurement, candidate: Measurement) -> float | None:
    was, now = control.samples_per_step, candidate.samples_per_step
    if not (was and now and control.consumed_per_step and candidate.consumed_per_step):
        return None
    growth = candidate.consumed_per_step / control.consumed_per_step
    before, after = (
        (run.tokens_per_s or 0) * (run.foms.get("step_time_s") or 0) for run in (control, candidate)
    )
    if control.counts_own_unit and before:
        growth = max(growth, after / before)
    return now / was / growth


def _both_gains(
    control: Measurement, candidate: Measurement, metric: Metric
) -> tuple[float, float] | None:
    rate: Metric = "step_time_s" if metric == "step_time_s" else "samples_per_s"
    before, after = control.speed(rate), candidate.speed(rate)
    if not (before and after and control.consumed_per_s and candidate.consumed_per_s):
        return None
    witnessed = candidate.consumed_per_s / control.consumed_per_s
    if control.counts_own_unit and control.tokens_per_s and candidate.tokens_per_s:
        witnessed = max(witnessed, candidate.tokens_per_s / control.tokens_per_s)
    return after / before, witnessed


def _disagreement(claimed: float, witnessed: float) -> str:
    return (
        f"Its steps make it {claimed:.2f} times as fast, but by the wall clock it consumed samples "
        f"{witnessed:.2f} times as fast, so the two runs do not count the same thing."
    )


def _counted_otherwise(control: Measurement, candidate: Measurement) -> str | None:
    for what, before, after in [
        ("what counts as a step", control.step_rule, candidate.step_rule),
        ("the optimizer's calls in a step", control.optimizer_calls, candidate.optimizer_calls),
        ("the number of data-parallel replicas", control.replicas, candidate.replicas),
    ]:
        if before and after and before != after:
            return (
                f"It changed {what} from {before} to {after}, and no count of the samples "
                "consumed shows whether the job is faster for it."
            )
    if control.consumed_per_s and not candidate.consumed_per_s:
        return (
            "The samples that it consumed could not be counted, as those of the run beside it were."
        )
    return None


def less_work(control: Measurement, candidate: Measurement, metric: Metric) -> str | None:
    """Say how the candidate did less work than the control, if it did."""
    before, after = control.samples_per_step, candidate.samples_per_step
    if metric == "step_time_s" and before and after and after < 0.99 * before:
        return f"Its steps hold {after:,.0f} samples against {before:,.0f}."
    if not control.steps or candidate.steps is None or candidate.cut_short:
        return None
    unit = "samples" if before and after else "steps"
    if not (before and after):
        before = after = 1
    owed, done = control.steps * before, candidate.steps * after
    # Another batch size drops or pads another remainder in each epoch.
    slack = 0 if before == after else max(before, after, 0.02 * owed)
    if done < owed - slack:
        return f"It ended after {done:,.0f} {unit} against {owed:,.0f}."
    return None


def loss_is_missing(control: Measurement, candidate: Measurement) -> str | None:
    """Say if the candidate alone shows no loss: it may have stopped training."""
    if control.losses and not candidate.losses:
        return (
            "It showed no loss, where the run beside it did, so it may not have trained. If it "
            "prints its loss, give the workload a log_pattern that reads it."
        )
    return None


def has_diverged(control: Measurement, candidate: Measurement) -> bool:
    """Tell whether the candidate alone ended with a loss that is not finite."""
    ends = [run.losses[-1][1] for run in (control, candidate) if run.losses]
    return len(ends) == 2 and ends[0] is not None and ends[1] is None


def check_loss(pairs: Sequence[tuple[Measurement, Measurement]], tolerance: float) -> LossCheck:
    """Compare the losses of (control, candidate) pairs at equal samples seen.

    "unclear" calls for more pairs. The test is strict enough to be repeated after each.
    """
    compared = [found for pair in pairs if (found := _losses_at_equal_samples(*pair))]
    if not compared:
        return LossCheck()
    before, after = np.array(compared).T
    if not np.isfinite(after).all():
        return LossCheck("worse")
    excesses = (after - before) / max(np.abs(before).mean(), np.finfo(np.float32).tiny)
    excess, count = float(excesses.mean()), len(excesses)
    if excess <= tolerance:
        return LossCheck("held", excess)
    # Unseeded runs differ in loss by themselves, which is no fault of the lever.
    beyond_noise = count > 2 and (
        excess > stdtrit(count - 1, 1 - _LOSS_LEVEL) * excesses.std(ddof=1) / np.sqrt(count)
        # Losses that blow up are too far apart for a t-test, but all on one side.
        or ((excesses > tolerance).all() and (0.5**count < _LOSS_LEVEL or excess > _BLOWN_UP))
    )
    return LossCheck("worse" if beyond_noise else "unclear", excess)


def _losses_at_equal_samples(*runs: Measurement) -> tuple[float, float] | None:
    if not all(run.losses for run in runs):
        return None
    curves = [np.array(run.losses, dtype=float).T for run in runs]
    end = min(seen[-1] for seen, _ in curves)
    start = max(end * (1 - _LOSS_WINDOW), *(seen[0] for seen, _ in curves))
    if start > end:
        return None
    points = np.linspace(start, end, 200)
    before, after = (float(np.interp(points, seen, loss).mean()) for seen, loss in curves)
    return (before, after) if np.isfinite(before) else None
