"""A rank's steps as a dependency graph that can be changed and timed again.

GPU work waits for its launch, for the work before it on its stream, and for other streams where
the trace shows that it may have. A blocking call waits for the work that ended before it
returned. Every delay is the recorded one, so the unchanged graph gives back the recorded times.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from leverbook.traces.dag import NOTHING, ORIGIN
from leverbook.traces.intervals import Intervals, bounds
from leverbook.traces.link import CLOCK_SLACK_NS
from leverbook.traces.model import Trace, named, pick
from leverbook.traces.step_tasks import POLLING_SLACK_NS, Task, Window, list_tasks

MAX_STREAMS = 16
# The delays from a launch, and from the kernel before, where a trace never shows its own.
_LAUNCH_DELAY_NS, _QUEUE_DELAY_NS = 10_000, 1_000


@dataclass(frozen=True)
class Change:
    """An edit of one rank's graph. Each field is one value, or an array with one for each task."""

    # The part of its length that a task keeps.
    kept: np.ndarray | float = 1.0
    # What is taken off the host's time before the task.
    host_saved_ns: np.ndarray | float = 0.0
    # Blocking calls that are no longer made.
    dropped: np.ndarray | bool = False
    # Kernels that a graph launches, so that each follows the last at once.
    graphed: np.ndarray | bool = False

    def __add__(self, other: Change) -> Change:
        return Change(
            self.kept * other.kept,
            self.host_saved_ns + other.host_saved_ns,
            self.dropped | other.dropped,
            self.graphed | other.graphed,
        )


class StepGraph:
    """The tasks of a window, as arrays in the order of issue. Times are on the trace's clock."""

    def __init__(self, trace: Trace, window: Window) -> None:
        self.window, self.has_gpu = window, not trace.gpu.empty
        tasks = list_tasks(trace, window)
        self.kind, self.step, self.stream, self.row, self.call, self.blocks = (
            tasks[name].to_numpy() for name in ("kind", "step", "stream", "row", "call", "blocks")
        )
        self.issue, self.gap = tasks["issue_ns"].to_numpy(), tasks["gap_ns"].to_numpy()
        self.start, self.end = bounds(tasks)
        self.length = (self.end - self.start).astype(float)
        self.origin = int(window.edges_ns[0])
        self.is_wait = (self.kind >= Task.SYNC) & self.blocks
        self._unlinked = tasks["unlinked"].to_numpy()
        blocking = np.where(self.blocks, np.arange(len(tasks)), ORIGIN)
        self._last_blocking = np.append(ORIGIN, np.maximum.accumulate(blocking)[:-1])
        self.issuer = np.where(self._unlinked, NOTHING, self._last_blocking)
        self.waits = self._find_waits(trace)
        self._find_delays(trace)

    def __len__(self) -> int:
        return len(self.kind)

    def _ends(self, tasks: np.ndarray) -> np.ndarray:
        return np.append(self.end, [-np.inf, self.origin])[tasks]

    def _find_waits(self, trace: Trace) -> np.ndarray:
        """Return a row of tasks for each task: first its own stream's, then one for each stream."""
        everyone = np.arange(len(self))
        is_queued = self.stream >= 0
        own = np.where((is_queued | self.is_wait) & (self.start >= self.origin), ORIGIN, NOTHING)
        slack = np.select(
            [self.kind == Task.POLLING, self.is_wait], [POLLING_SLACK_NS, CLOCK_SLACK_NS], 0
        )
        streams, counts = np.unique(self.stream[is_queued], return_counts=True)
        others = [np.full(len(self), NOTHING)]
        for number, stream in enumerate(streams[np.argsort(-counts)]):
            mine = np.flatnonzero(self.stream == stream)
            own[mine[1:]] = mine[:-1]
            if number < MAX_STREAMS:
                finished = np.maximum.accumulate(self.end[mine])
                ended = np.searchsorted(finished, self.start + slack, side="right")
                last = np.minimum(ended, np.searchsorted(mine, everyone)) - 1
                others.append(np.where(self.stream == stream, NOTHING, pick(mine, last, NOTHING)))
        across = np.stack(others, axis=1)

        may_wait = self.is_wait.copy()
        if self.has_gpu:
            ready = np.maximum(self._ends(own), np.where(self._unlinked, -np.inf, self.issue))
            was_held = self._ends(across).max(axis=1) > ready
            events = bounds(trace.calls)[0][named(trace.calls, "StreamWaitEvent")]
            # A trace that records no waits between streams leaves all of them possible.
            was_told = self.count_before(events) > 0 if len(events) else True
            may_wait |= is_queued & (was_held | was_told | (self.kind == Task.COMMUNICATION))
        across[~may_wait] = NOTHING
        return np.column_stack([own, across])

    def _find_delays(self, trace: Trace) -> None:
        """Of a task's two delays, the one that held it up is recorded. The other is typical."""
        self.ready = self._ends(self.waits).max(axis=1)
        since_issue, since_ready = self.start - self.issue, self.start - self.ready
        is_launched = (self.stream >= 0) & ~self._unlinked
        on_idle = since_issue[is_launched & (self.ready < self.issue)]
        queued = since_ready[is_launched & (self.ready > self.issue + 5 * _LAUNCH_DELAY_NS)]
        launch_ns = np.median(on_idle) if len(on_idle) else _LAUNCH_DELAY_NS
        queue_ns = np.median(queued) if len(queued) else _QUEUE_DELAY_NS
        self.held_by_host = ~self._unlinked & np.where(
            self.stream >= 0,
            self.issue + launch_ns > self.ready + queue_ns,
            self.issue >= self.ready,
        )
        self.held_by_host |= np.isinf(self.ready)
        self.issuer[self._unlinked & self.held_by_host] = self._last_blocking[
            self._unlinked & self.held_by_host
        ]
        # What a blocking call takes after the GPU has caught up is its own cost.
        typical = np.where(self.is_wait, np.maximum(since_ready, 0), launch_ns)
        self.issue_delay = np.where(
            self.held_by_host, since_issue, np.minimum(typical, since_issue)
        )
        self.wait_delay = np.where(
            self.held_by_host, np.minimum(queue_ns, since_ready), since_ready
        )
        unexplained = since_issue - Intervals.of(trace.gpu).within(self.issue, self.start)
        self._call_cost = np.where(self.is_wait, np.minimum(self.issue_delay, unexplained), 0)

    def host_time_in(self, intervals: Intervals) -> np.ndarray:
        """Return how much of the host's time before each task lies in `intervals`."""
        return intervals.within(self.issue - np.maximum(self.gap, 0), self.issue)

    def count_before(self, times: np.ndarray) -> np.ndarray:
        """Return how many of `times` fall in the host's time before each task."""
        ordered = np.sort(times)
        return np.searchsorted(ordered, self.issue) - np.searchsorted(
            ordered, self.issue - np.maximum(self.gap, 0)
        )

    def delays(self, change: Change) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """Return what `Dag.run` takes, from the window's start, and then the host's own work."""
        gap = self.gap - np.clip(change.host_saved_ns, 0, np.maximum(self.gap, 0))
        elapsed = np.cumsum(gap)
        begin = self.window.host_edges_ns[0] - self.origin
        since_issuer = elapsed - np.append(elapsed, -begin)[self._last_blocking]
        dropped = self.is_wait & change.dropped
        issue_delay = since_issuer + np.where(dropped, 0, self.issue_delay)
        wait_delay = np.where(dropped, -np.inf, self.wait_delay)
        wait_delay = np.where(change.graphed, np.minimum(wait_delay, _QUEUE_DELAY_NS), wait_delay)
        length = self.length * change.kept
        host_ns = elapsed[-1] + self._call_cost[~dropped].sum() + length[self.blocks].sum()
        # Without its calls, nothing is known of the host's own work.
        is_known = not self.has_gpu or (self.call >= 0).any()
        return issue_delay, wait_delay, length, float(host_ns) if is_known else 0.0

    def step_ends(self, ends: np.ndarray) -> np.ndarray:
        """Return when each step's work is finished, given when each task ends."""
        counts = self.stream >= 0 if self.has_gpu else self.kind == Task.STEP_END
        finished = np.zeros(len(self.window.edges_ns) - 1)
        np.maximum.at(finished, self.step[counts], ends[counts])
        return np.maximum.accumulate(finished)

    def host_lead(self, ends: np.ndarray) -> float:
        """Return how far ahead of the GPU the host is when it ends the last step."""
        return float(self.step_ends(ends)[-1] - ends[self.kind == Task.STEP_END][-1])
