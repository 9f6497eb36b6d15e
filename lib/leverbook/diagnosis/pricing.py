"""Turn a pattern's three edits into a saving and its range.

The profiler slows the host, which inflates the host's savings and hides the GPU's. So the host's
are taken as recorded, with the low end allowing for the profiler; the others may do without it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leverbook.diagnosis.patterns.profiler_overhead import metadata_ns
from leverbook.diagnosis.what_if import Edit, WhatIf
from leverbook.traces import ReplayedJob

_HIDDEN = "Most of the gain shows only without the profiler, which slows the host here."
_INFLATED = "The profiler slows the host here; without it, the gain may be far smaller."


class Price(NamedTuple):
    saving_ms: float
    low_ms: float
    high_ms: float
    # What the profiler does to the estimate, where it does much.
    caveat: str = ""


def price_of(edits: Sequence[Edit], side: str, is_steady: bool, what_if: WhatIf) -> Price:
    """Price a change to the job. `side` is its pattern's."""
    least, expected, most = edits
    savings = what_if.savings_ms(expected)
    means = [float(by_step.mean()) for by_step in savings]
    worse, better = int(np.argmin(means)), int(np.argmax(means))
    by_step = savings[better]
    if side == "host":
        slowest_us = max(map(metadata_ns, what_if.job.ranks)) / 1e3
        by_step = savings[-1 if slowest_us >= what_if.limits.slow_metadata_us else 0]
    saving = float(min(by_step.mean(), np.median(by_step) if is_steady else np.inf))
    if saving < what_if.limits.min_saving_share * (what_if.step_ms or 0):
        return Price(0, 0, 0)
    error = by_step.std() / np.sqrt(len(by_step))
    low, high = what_if.savings_ms(least, worse)[0], what_if.savings_ms(most, better)[0]
    caveat = ""
    if means[worse] < saving / 2 and side != "host":
        caveat = _HIDDEN if better else _INFLATED
    return Price(saving, min(low.mean(), saving - error), max(high.mean(), saving + error), caveat)


def price_as_recorded(edits: Sequence[Edit], job: ReplayedJob) -> Price:
    """Price a fault of the recording, which is no part of the job."""
    before = job.step_ms().mean()
    low, saving, high = (float(before - job.step_ms(edit).mean()) for edit in edits)
    return Price(saving, low, high)
