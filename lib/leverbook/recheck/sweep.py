"""A sweep line: cut time at every edge, count what is open on each slice, and label the slices."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

Spans = tuple[np.ndarray, np.ndarray]


class Sweep:
    def __init__(self, layers: Mapping[str, Spans]) -> None:
        times = np.concatenate([edge for spans in layers.values() for edge in spans])
        order = np.argsort(times, kind="stable")
        self.edges = times[order]
        self.lengths = np.diff(self.edges)
        self.open: dict[str, np.ndarray] = {}
        position = 0
        for name, (start, _) in layers.items():
            change = np.zeros(len(times), np.int8)
            change[position : position + len(start)] = 1
            change[position + len(start) : position + 2 * len(start)] = -1
            self.open[name] = np.cumsum(change[order], dtype=np.int32)[:-1] > 0
            position += 2 * len(start)

    def first_fit(self, names: list[str], within: str) -> dict[str, np.ndarray]:
        """Give each slice inside `within` to the first layer that is open, or else to `rest`."""
        free = self.open[within] & (self.lengths > 0)
        owned = {}
        for name in names:
            owned[name] = free & self.open[name]
            free = free & ~self.open[name]
        return owned | {"rest": free}

    def total(self, slices: np.ndarray) -> int:
        return int(self.lengths[slices].sum())

    def spans(self, slices: np.ndarray) -> Spans:
        return self.edges[:-1][slices], self.edges[1:][slices]
