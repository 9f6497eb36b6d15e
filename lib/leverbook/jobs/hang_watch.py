"""Tell ranks that hang from ranks that evaluate, compile or save without a word.

A wrong answer ends a healthy job, so every sign of life counts, and so does every doubt.
"""

from __future__ import annotations

from itertools import pairwise
from pathlib import Path

from leverbook.jobs.supervisors import Supervisors
from leverbook.runs import read_run

# A hang lasts at least this long, and at least as long as this many steps.
HANG_SECONDS, HANG_STEPS = 90.0, 30
LOOKS = 8
# What launchers and loggers do in the background of a job that hangs, between two looks.
_BACKGROUND = {"bytes": 1 << 20, "page_faults": 500}


class HangWatch:
    """A job hangs if no rank does anything: soon where one waits for others, else at `stall_s`."""

    def __init__(self, folder: Path, supervisors: Supervisors, stall_s: float) -> None:
        self._folder, self._supervisors, self._stall_s = folder, supervisors, stall_s
        self._counts: dict[str, int] = {}
        self._positions: dict[str, int] = {}
        self._looked_at = self._active_at = 0.0

    def hangs(self, quiet_s: float) -> bool:
        """`quiet_s` is the time since any rank last stepped or printed."""
        if quiet_s < self._looked_at:
            self._counts, self._looked_at = {}, 0.0
        if quiet_s - self._looked_at < HANG_SECONDS / LOOKS:
            return False
        self._looked_at = quiet_s
        if self._has_worked() or self._has_moved():
            self._active_at = quiet_s
        # Only now, since telling their positions made the ranks write.
        self._counts = self._supervisors.sum_of("counters")
        still_s = quiet_s - self._active_at
        return still_s >= self._stall_s or (still_s >= HANG_SECONDS and self._is_stuck(still_s))

    def _has_worked(self) -> bool:
        before, now = self._counts, self._supervisors.sum_of("counters")
        if not before or not now or now["waiting_for_disk"]:
            return True
        return any(abs(now[name] - before[name]) > most for name, most in _BACKGROUND.items())

    def _has_moved(self) -> bool:
        before, self._positions = self._positions, self._supervisors.sum_of("positions")
        return self._positions != before

    def _is_stuck(self, still_s: float) -> bool:
        ranks = len(list(self._folder.glob("dumps/process-rank-*.json")))
        # Ranks that were started over ssh may be at work on nodes that nobody watches.
        is_in_sight = self._positions.get("ranks") == ranks > 1
        is_waiting = is_in_sight and self._positions["waiting_ranks"] > 0
        return is_waiting and still_s >= HANG_STEPS * longest_step_s(self._folder)


def longest_step_s(folder: Path) -> float:
    """Of the later half of the steps, since the first ones compile and profile."""
    later = (journal.ends[len(journal.ends) // 2 :] for journal in read_run(folder).journals)
    return max((end - start for ends in later for start, end in pairwise(ends)), default=0.0)
