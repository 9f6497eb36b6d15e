"""Is the candidate faster? A t-test on log ratios of paired runs, valid under repeated looks.

Every look uses one nominal level (Pocock's design), set so that the errors of all the looks in
the budget add up to the stated rate. The bounds therefore hold whenever the test stops.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from scipy.special import stdtr, stdtrit

from leverbook.errors import InputError

Verdict = Literal["accept", "reject", "continue", "inconclusive"]

MIN_GAIN = 0.02
MAX_PAIRS = 8
# Two pairs say too little about the noise to stop on.
FIRST_LOOK = 3
LONGEST_BUDGET = 100
# Over all looks: how often the lower bound is too high, and the upper bound too low.
FALSE_GAIN_RATE = 0.02
MISSED_GAIN_RATE = 0.08
# Equal ratios mean a coarse clock, not a machine without noise.
_NOISE_FLOOR = 0.001
_CALIBRATION_PATHS = 100_000
_Z_80, _Z_99 = 0.8416, 2.3263


@dataclass(frozen=True)
class Decision:
    """A verdict, and the speed-up behind it as a ratio. Too few pairs leave figures None."""

    verdict: Verdict
    pairs: int
    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    # The standard deviation of one run, as a fraction.
    spread: float | None = None
    # The smallest speed-up that this many pairs, with this noise, show four times in five.
    detectable: float | None = None

    @property
    def ratios(self) -> dict[str, float | None]:
        return {"estimate": self.estimate, "low": self.low, "high": self.high}

    @property
    def is_slower(self) -> bool:
        """Whether a loss is as certain as a gain has to be. `high` alone is a laxer bound."""
        return bool(self.estimate and self.low and self.estimate < math.sqrt(self.low))


def decide(
    baseline: Iterable[float],
    candidate: Iterable[float],
    *,
    min_gain: float = MIN_GAIN,
    max_pairs: int = MAX_PAIRS,
) -> Decision:
    """Judge the paired throughputs so far. Call it again after each pair until it stops.

    It accepts a gain that is beyond noise and estimated at `min_gain` or more, and rejects once
    `min_gain` is ruled out. `low` to `high` is a 90% interval.
    """
    check_rule(min_gain, max_pairs)
    gains = _log_ratios(baseline, candidate)
    pairs = len(gains)
    if pairs < FIRST_LOOK:
        return Decision("continue", pairs, math.exp(sum(gains) / pairs) if gains else None)
    below, above = _critical_values(pairs, max(max_pairs, pairs))
    mean, error = _mean_and_error(gains)
    wanted = math.log1p(min_gain)
    verdict: Verdict = "continue" if pairs < max_pairs else "inconclusive"
    if mean - below * error > 0 and mean >= wanted:
        verdict = "accept"
    elif mean + above * error < wanted:
        verdict = "reject"
    return _decision(verdict, gains, below, above)


def confirm(
    baseline: Iterable[float], candidate: Iterable[float], planned: int, max_pairs: int
) -> Decision:
    """Judge a number of pairs that was planned beforehand, with a 95% interval.

    It cannot stop early on a lucky streak. If the machine has grown noisier than the plan allowed
    for, there is one more look, at `max_pairs`; the two share the error rate.
    """
    gains = _log_ratios(baseline, candidate)
    looks = {planned: 0.02, max_pairs: 0.005} if planned < max_pairs else {max_pairs: 0.025}
    if len(gains) not in looks:
        return Decision("continue", len(gains))
    critical = -float(stdtrit(len(gains) - 1, looks[len(gains)]))
    mean, error = _mean_and_error(gains)
    verdict: Verdict = "continue" if len(gains) < max_pairs else "inconclusive"
    if abs(mean) > critical * error:
        verdict = "accept" if mean > 0 else "reject"
    return _decision(verdict, gains, critical, critical)


def pairs_to_confirm(speedup: float, spread: float, max_pairs: int) -> int:
    """Return how many pairs `confirm` needs to show `speedup` 99 times in 100."""
    for pairs in range(FIRST_LOOK + 1, max_pairs):
        error = spread * math.sqrt(2 / pairs)
        if math.log(speedup) >= (stdtrit(pairs - 1, 0.98) + _Z_99) * error:
            return pairs
    return max_pairs


def check_rule(min_gain: float, max_pairs: int) -> None:
    """Refuse thresholds that the rule cannot work with."""
    if not 0 <= min_gain < 1:
        raise InputError(f"min_gain is {min_gain}; give a fraction below 1, such as 0.02 for 2%.")
    if not FIRST_LOOK <= max_pairs <= LONGEST_BUDGET:
        raise InputError(f"max_pairs is {max_pairs}; give {FIRST_LOOK} to {LONGEST_BUDGET}.")


def _log_ratios(baseline: Iterable[float], candidate: Iterable[float]) -> list[float]:
    before, after = _logs(baseline, "baseline"), _logs(candidate, "candidate")
    if len(before) != len(after):
        raise InputError(
            f"There are {len(before)} baseline runs and {len(after)} candidate runs; "
            "give one of each for every pair."
        )
    return [new - old for old, new in zip(before, after, strict=True)]


def _logs(throughputs: Iterable[float], side: str) -> list[float]:
    try:
        logs = [math.log(value) for value in throughputs]
    except (TypeError, ValueError):
        logs = [math.nan]
    if not all(map(math.isfinite, logs)):
        raise InputError(
            f"The {side} throughputs are not a list of positive numbers; "
            "leave out the pairs in which a run failed."
        )
    return logs


def _mean_and_error(gains: list[float]) -> tuple[float, float]:
    mean = sum(gains) / len(gains)
    deviation = math.sqrt(sum((gain - mean) ** 2 for gain in gains) / (len(gains) - 1))
    return mean, max(deviation, _NOISE_FLOOR) / math.sqrt(len(gains))


def _decision(verdict: Verdict, gains: list[float], below: float, above: float) -> Decision:
    mean, error = _mean_and_error(gains)
    estimate, low, high, detectable = (
        math.exp(min(log, 700))
        for log in (mean, mean - below * error, mean + above * error, (below + _Z_80) * error)
    )
    spread = error * math.sqrt(len(gains) / 2)
    return Decision(verdict, len(gains), estimate, low, high, spread, detectable)


@cache
def _critical_values(pairs: int, budget: int) -> tuple[float, float]:
    below, above = (-float(stdtrit(pairs - 1, level)) for level in _nominal_levels(budget))
    return below, above


@cache
def _nominal_levels(budget: int) -> tuple[float, float]:
    """Find each look's level from the smallest p-value along seeded paths of pure noise."""
    random = np.random.default_rng(0)
    total, squares = np.zeros((2, _CALIBRATION_PATHS))
    smallest = np.ones(_CALIBRATION_PATHS)
    for pairs in range(1, budget + 1):
        noise = random.standard_normal(_CALIBRATION_PATHS)
        total += noise
        squares += noise**2
        if pairs >= FIRST_LOOK:
            t = total / np.sqrt((pairs * squares - total**2) / (pairs - 1))
            # Only the tail can reach either quantile, and the distribution function is slow.
            tail = t > 1.25
            smallest[tail] = np.minimum(smallest[tail], stdtr(pairs - 1, -t[tail]))
    false_gain, missed_gain = np.quantile(smallest, [FALSE_GAIN_RATE, MISSED_GAIN_RATE])
    return float(false_gain), float(missed_gain)
