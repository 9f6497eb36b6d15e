"""Run a dependency graph of tasks: each starts as soon as all that it waits for has ended."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

# Tasks that every graph has: one ends at time zero, and the other holds nothing up.
ORIGIN, NOTHING = -1, -2
_UNLINK_ROUNDS = 8


class Dag:
    """Tasks that wait for an `issuer` and, with a delay of their own, for the tasks in `waits`.

    A task waits only for earlier tasks of its own rank. The tasks in each of `collectives` join
    the ranks: none can transfer until all have started. They ended together in the recording, so
    their `recorded_end` ties the ranks' clocks, which need not agree.
    """

    def __init__(
        self,
        issuer: np.ndarray,
        waits: Sequence[tuple[int, ...]],
        collectives: Sequence[Sequence[int]] = (),
        recorded_end: np.ndarray | None = None,
    ) -> None:
        self._size = len(issuer)
        self._recorded_end = np.zeros(self._size) if recorded_end is None else recorded_end
        self.collectives = list(collectives)
        for attempt in range(_UNLINK_ROUNDS + 2):
            self._link(issuer.tolist(), list(waits))
            self._order = self._sorted()
            if len(self._order) == len(self._issuer):
                break
            self._unlink_deadlocked(everything=attempt >= _UNLINK_ROUNDS)
        order = self._order
        self._edges = [self._issuer[i] for i in order], [self._waits[i] for i in order]

    def _link(self, issuer: list[int], waits: list[tuple[int, ...]]) -> None:
        """Split each member into its arrival and its transfer, with one task between them all."""
        self._members = [member for members in self.collectives for member in members]
        issuer += [issuer[member] for member in self._members]
        waits += [waits[member] for member in self._members]
        arrival = self._size
        for members in self.collectives:
            for member in members:
                issuer[member], waits[member] = len(issuer), ()
            issuer.append(NOTHING)
            waits.append(tuple(range(arrival, arrival := arrival + len(members))))
        self._issuer, self._waits = issuer, waits

    def _sorted(self) -> list[int]:
        """Return the tasks so that each follows what it waits for, without any that deadlock."""
        if not self.collectives:
            return list(range(self._size))
        followers: list[list[int]] = [[] for _ in self._issuer]
        missing = [0] * len(self._issuer)
        for task, (issuer, waits) in enumerate(zip(self._issuer, self._waits, strict=True)):
            for earlier in (issuer, *waits):
                if earlier >= 0:
                    followers[earlier].append(task)
                    missing[task] += 1
        order = [task for task, count in enumerate(missing) if not count]
        for task in order:
            for follower in followers[task]:
                missing[follower] -= 1
                if not missing[follower]:
                    order.append(follower)
        return order

    def _unlink_deadlocked(self, everything: bool) -> None:
        """The job did run, so a deadlock means that collectives were matched wrongly."""
        done = set(self._order)
        joins = range(self._size + len(self._members), len(self._issuer))
        self.collectives = [
            members
            for members, join in zip(self.collectives, joins, strict=True)
            if join in done or not (everything or done.intersection(self._waits[join]))
        ]

    def run(
        self, issue_delay: np.ndarray, wait_delay: np.ndarray, length: np.ndarray
    ) -> np.ndarray:
        """Return when each task ends. A collective's `length` is its transfer alone."""
        members, joins = self._members, np.zeros(len(self.collectives))
        ended = self._recorded_end[members]
        columns = [
            np.concatenate([issue_delay, issue_delay[members], joins]),
            np.concatenate([wait_delay, wait_delay[members], joins]),
            np.concatenate([length, -ended, joins]),
        ]
        columns[0][members] = ended
        if members:
            columns = [column[self._order] for column in columns]
        never = -np.inf
        ends = [0.0] * len(self._order) + [never, 0.0]
        for task, issuer, waits, after_issue, after_waits, lasts in zip(
            self._order, *self._edges, *(column.tolist() for column in columns), strict=True
        ):
            ready = never
            for wait in waits:
                if ends[wait] > ready:
                    ready = ends[wait]
            ready += after_waits
            issued = ends[issuer] + after_issue
            ends[task] = (issued if issued > ready else ready) + lasts
        return np.array(ends[: self._size])
