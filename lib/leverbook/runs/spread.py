"""How the timed steps vary, and why the slow ones were slow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, quantiles

from leverbook.runs.journals import Journal

# A step is an outlier beyond both: this multiple of the median, and this many deviations above it.
OUTLIER_RATIO = 1.5
OUTLIER_DEVIATIONS = 5
# The share of a step's extra time that a cause must account for.
EXPLAINED_SHARE = 0.3
UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Outlier:
    step: int
    seconds: float
    extra_seconds: float
    causes: list[str]


@dataclass(frozen=True)
class StepSpread:
    """Over each step's slowest rank, by the host's clock."""

    p50_s: float
    p90_s: float
    p99_s: float
    max_s: float
    outliers: list[Outlier]


def step_spread(journals: Sequence[Journal], steps: Sequence[int]) -> StepSpread | None:
    if len(steps) < 2:
        return None
    # From when the last rank ended one step to when the last ended the next, so that a pause of
    # one rank, which the others feel a step later, is one slow step.
    ends = {n: max(journal.ends[n - 1] for journal in journals) for n in [steps[0] - 1, *steps]}
    seconds = {step: ends[step] - ends[step - 1] for step in steps}
    cuts = quantiles(seconds.values(), n=100, method="inclusive")
    usual = cuts[49]
    deviation = median(abs(took - usual) for took in seconds.values())
    limit = max(OUTLIER_RATIO * usual, usual + OUTLIER_DEVIATIONS * deviation)
    slow = {step: took for step, took in seconds.items() if took > limit}
    extra = _extra_by_cause(journals, steps, list(slow))
    outliers = []
    for step, took in slow.items():
        causes = sorted(extra[step], key=lambda cause: -extra[step][cause])
        causes = [c for c in causes if extra[step][c] >= EXPLAINED_SHARE * (took - usual)]
        outliers.append(Outlier(step, took, took - usual, causes or [UNEXPLAINED]))
    return StepSpread(usual, cuts[89], cuts[98], max(seconds.values()), outliers)


def _extra_by_cause(
    journals: Sequence[Journal], steps: Sequence[int], slow: list[int]
) -> dict[int, dict[str, float]]:
    """Return what each cause took in the slow steps, beyond what it takes in every step."""
    extra: dict[int, dict[str, float]] = {step: {} for step in slow}
    for journal in journals if slow else ():
        for cause, by_step in journal.pauses.items():
            usual = median(by_step.get(step, 0.0) for step in steps)
            for step in slow:
                took = by_step.get(step, 0.0) - usual
                extra[step][cause] = max(took, extra[step].get(cause, 0.0))
    return extra
