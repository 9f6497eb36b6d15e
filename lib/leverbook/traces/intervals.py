"""Arithmetic on sets of time, in integer nanoseconds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Intervals:
    """Sorted half-open intervals that do not overlap."""

    start: np.ndarray
    end: np.ndarray

    @classmethod
    def covering(cls, start: ArrayLike, end: ArrayLike) -> Intervals:
        """Return the union of any intervals."""
        starts, ends = np.asarray(start, np.int64), np.asarray(end, np.int64)
        real = ends > starts
        starts, ends = starts[real], ends[real]
        if not len(starts):
            return cls(starts, ends)
        # Events come in a few sorted runs, which a stable sort merges in linear time.
        order = np.argsort(starts, kind="stable")
        starts, ends = starts[order], np.maximum.accumulate(ends[order])
        apart = starts[1:] > ends[:-1]
        return cls(starts[np.append(True, apart)], ends[np.append(apart, True)])

    @classmethod
    def of(cls, events: pd.DataFrame, where: np.ndarray | slice = slice(None)) -> Intervals:
        """Return the time that a table's events cover, or those marked by `where`."""
        start, end = bounds(events)
        return cls.covering(start[where], end[where])

    @property
    def total(self) -> int:
        return int((self.end - self.start).sum())

    def __or__(self, other: Intervals) -> Intervals:
        return self.covering(np.append(self.start, other.start), np.append(self.end, other.end))

    def __and__(self, other: Intervals) -> Intervals:
        return Intervals(*other.clip(self.start, self.end)[:2])

    def __sub__(self, other: Intervals) -> Intervals:
        limits = np.iinfo(np.int64)
        return self & Intervals(
            np.append(limits.min, other.end), np.append(other.start, limits.max)
        )

    def clip(self, start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the parts of the given intervals inside this set, and whose part each is."""
        first = np.searchsorted(self.end, start, side="right")
        counts = np.maximum(np.searchsorted(self.start, end, side="left") - first, 0)
        owner = np.repeat(np.arange(len(start)), counts)
        mine = np.arange(len(owner)) - np.repeat(np.cumsum(counts) - counts - first, counts)
        starts = np.maximum(start[owner], self.start[mine])
        ends = np.minimum(end[owner], self.end[mine])
        real = ends > starts
        return starts[real], ends[real], owner[real]

    def before(self, times: np.ndarray) -> np.ndarray:
        """Return how much of this set lies before each time."""
        if not len(self.start):
            return np.zeros(len(times), np.int64)
        begun = np.searchsorted(self.start, times, side="right")
        totals = np.append(0, np.cumsum(self.end - self.start))
        return totals[begun] - np.where(begun > 0, np.maximum(self.end[begun - 1] - times, 0), 0)

    def within(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Return how much of this set lies in each of the given intervals."""
        return self.before(end) - self.before(start)


def bounds(events: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return events["start_ns"].to_numpy(), events["end_ns"].to_numpy()


def uncovered_starts(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """For intervals sorted by start, return where each begins to cover time of its own."""
    if not len(start):
        return start
    covered_until = np.append(start[0], np.maximum.accumulate(end)[:-1])
    return np.minimum(np.maximum(start, covered_until), end)


def shared_clock(start: np.ndarray, end: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a clock that runs at 1/n while n of the intervals are open.

    Read at the two ends of one of them, it gives that one's even share of the time.
    """
    edges = np.concatenate([[0], start, end])
    order = np.argsort(edges, kind="stable")
    running = np.cumsum(np.repeat([0, 1, -1], [1, len(start), len(end)])[order])
    edges = edges[order]
    readings = np.append(0, np.cumsum(np.diff(edges) / np.maximum(running[:-1], 1)))
    return lambda times: np.interp(times, edges, readings)


def innermost(
    start: np.ndarray, end: np.ndarray, query_start: np.ndarray, query_end: np.ndarray
) -> np.ndarray:
    """For each query, return the last interval that holds it, or -1.

    The intervals are sorted by start, longer first, so the last is the innermost. The search
    climbs a tree of block maxima of `end`, then descends into the block that reaches far enough.
    """
    count = np.searchsorted(start, query_start, side="right")
    levels = [end]
    while len(top := levels[-1]) > 1:
        levels.append(np.maximum(top[0:-1:2], top[1::2]))
    node = np.full(len(count), -1)
    height = np.full(len(count), -1)
    for level, maxima in enumerate(levels):
        asking = np.flatnonzero((height < 0) & ((count >> level) & 1 == 1))
        block = (count[asking] >> level) - 1
        reaches = maxima[block] >= query_end[asking]
        node[asking[reaches]], height[asking[reaches]] = block[reaches], level
    for level in range(len(levels) - 1, 0, -1):
        here = np.flatnonzero(height >= level)
        right = 2 * node[here] + 1
        node[here] = right - (levels[level - 1][right] < query_end[here])
    return node


def enclosing(
    events: pd.DataFrame, thread: np.ndarray, start: np.ndarray, end: np.ndarray
) -> np.ndarray:
    """Return the row of the innermost event around each query on its thread, or -1.

    `events` is sorted by thread, then start, longer first.
    """
    found = np.full(len(start), -1)
    if events.empty:
        return found
    threads = events["thread"].to_numpy()
    starts, ends = bounds(events)
    for one in np.unique(thread):
        low, high = np.searchsorted(threads, np.array([one, one + 1], threads.dtype))
        asking = np.flatnonzero(thread == one)
        rows = innermost(starts[low:high], ends[low:high], start[asking], end[asking])
        found[asking] = np.where(rows >= 0, rows + low, -1)
    return found
