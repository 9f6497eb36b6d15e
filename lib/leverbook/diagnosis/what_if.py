"""Ask what a change would save, by replaying the recorded steps with it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from leverbook.diagnosis.patterns import profiler_overhead
from leverbook.diagnosis.patterns.match import AdviceLimits, faster_network, shortened
from leverbook.errors import InputError
from leverbook.traces import Change, Recording, ReplayedJob, ReplayedRank

# A change for each replayed rank.
Edit = Sequence[Change]
# A profiled step that is this many times a timed one is worth correcting.
_NOTABLE_OVERHEAD = 1.05


class WhatIf:
    """A job's steady steps, which can be timed again with kernels, host or network made faster.

    Savings allow for the profiler's own cost on the host. `timed_step_s` is the step time with the
    profiler off, where a run has measured it.
    """

    def __init__(
        self,
        recording: Recording,
        matched: pd.DataFrame,
        timed_step_s: float | None = None,
        limits: AdviceLimits | None = None,
    ) -> None:
        self.job = job = ReplayedJob(recording, matched)
        self.limits = limits or AdviceLimits()
        self.is_timed = bool(timed_step_s and job.has_steps)
        # What savings are taken off: a step, or the whole trace where it has none.
        self.step_ms: float | None = None
        self.unchanged_ms = job.step_ms()
        # A sentence for each pattern that `advise` could not look for.
        self.warnings: list[str] = []
        self._overhead = [profiler_overhead.overhead_ns(rank) for rank in job.ranks]
        # The steps without a change, by how many times the profiler's estimated cost is taken off.
        self._before_ms = {0.0: self.unchanged_ms}
        self._scale = 1.0
        if not job:
            return
        step_s = timed_step_s if self.is_timed else recording.step_time_s if job.has_steps else None
        self.step_ms = step_s * 1e3 if step_s else job.recorded_ms
        if not self.is_timed:
            self._before_ms[1.0] = job.step_ms(self._unprofiled(1))
        elif self.unchanged_ms.mean() > _NOTABLE_OVERHEAD * self.step_ms:
            factors = [0.0, 1.0, 2.0, 4.0]
            paces = [job.step_ms(self._unprofiled(factor)).mean() for factor in factors]
            factor = float(np.interp(-self.step_ms, -np.array(paces), factors))
            self._before_ms = {factor: job.step_ms(self._unprofiled(factor))}
            self._scale = min(self.step_ms / self._before_ms[factor].mean(), 1)

    def _unprofiled(self, factor: float) -> Edit:
        return [Change(host_saved_ns=factor * ns) for ns in self._overhead]

    def savings_ms(self, edit: Edit, only: int | None = None) -> list[np.ndarray]:
        """Return what an edit takes off each step: as recorded, and without the profiler's cost.

        `only` picks one of the two. A timed run has just one, which gives the timed step.
        """
        bases = list(self._before_ms.items())
        return [
            (before - self.job.step_ms(self._unprofiled(factor), edit)) * self._scale
            for factor, before in (bases if only is None else [bases[only]])
        ]

    def kernels_faster(self, names: str, times: float) -> Edit | None:
        """Speed up the compute kernels whose name, op, category or module matches a regex."""
        try:
            re.compile(pattern := f"(?i){names}")
        except re.error as error:
            raise InputError(f"'{names}' is no regular expression ({error}); correct it.") from None
        kept = _kept(times)

        def chosen(rank: ReplayedRank) -> np.ndarray:
            columns = ("op", "kernel", "category", "module")
            found = np.any([rank.matches(column, pattern) for column in columns], axis=0)
            return found & rank.is_compute

        return self._each(lambda rank: shortened(chosen(rank), kept)[0], chosen)

    def network_faster(self, times: float) -> Edit | None:
        """Speed up the transfers of all collectives. Waiting for other ranks is replayed."""
        kept = _kept(times)
        return self._each(
            lambda rank: faster_network(rank, rank.is_communication, kept),
            lambda rank: rank.is_communication,
        )

    def no_host_cost(self) -> Edit | None:
        """Take away all of the host's time: the loader, Python, launches and blocking calls."""
        return self._each(
            lambda rank: Change(
                host_saved_ns=rank.graph.gap, dropped=rank.has_gpu, graphed=rank.is_compute
            ),
            lambda rank: rank.graph.call >= 0 if rank.has_gpu else rank.is_compute,
        )

    def even_ranks(self) -> Edit | None:
        """Share the compute evenly among the ranks, the steps and the micro-batches."""
        return [Change(kept) for kept in self.job.even_work] if len(self.job.ranks) > 1 else None

    def together(self, edits: Iterable[Edit | None]) -> Edit | None:
        """Apply several edits at once. Their savings seldom add up."""
        given = [edit for edit in edits if edit]
        return [sum(own, Change()) for own in zip(*given, strict=True)] or None

    def table(self, questions: Mapping[str, Edit | None]) -> pd.DataFrame:
        """Return each question's `saving_ms`, `share` and new `step_ms`.

        A question about something that the job does not have is left out.
        """
        savings = {
            question: max(0.0, *(float(steps.mean()) for steps in self.savings_ms(edit)))
            for question, edit in questions.items()
            if edit
        }
        table = pd.DataFrame({"question": list(savings), "saving_ms": list(savings.values())})
        before = self.step_ms or np.nan
        return table.assign(share=table["saving_ms"] / before, step_ms=before - table["saving_ms"])

    def _each(
        self, edit: Callable[[ReplayedRank], Change], applies: Callable[[ReplayedRank], np.ndarray]
    ) -> Edit | None:
        ranks = self.job.ranks
        return list(map(edit, ranks)) if any(applies(rank).any() for rank in ranks) else None


def _kept(times: float) -> float:
    if not times >= 1:
        raise InputError(f"A speed-up of {times} is none; give 1 or more, such as 2 for twice.")
    return 1 / times
