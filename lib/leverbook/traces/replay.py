"""Time the steps of one or more ranks again, with a change applied."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from leverbook.traces.dag import NOTHING, ORIGIN, Dag
from leverbook.traces.intervals import bounds
from leverbook.traces.model import NS_PER_MS
from leverbook.traces.step_graph import Change, StepGraph

MAX_REPLAYED_STEPS = 256
# Further steps are replayed only while the graph stays this small.
MAX_REPLAYED_EVENTS = 24_000
# A smaller shift in the host's lead, as a share of the window, is not worth a second lap.
_NOTABLE_LEAD = 0.003


def steady_run(steps: pd.DataFrame, usable: np.ndarray, events_a_step: float) -> np.ndarray:
    """Return the steps to replay: the most typical stretch of the longest unbroken run."""
    start, end = bounds(steps)
    follows = np.append(False, usable[:-1] & (start[1:] - end[:-1] <= (end - start)[1:] / 10))
    run = np.cumsum(~follows)
    if not usable.any():
        return np.flatnonzero(usable)
    positions = np.flatnonzero(usable & (run == np.bincount(run[usable]).argmax()))
    count = int(np.clip(MAX_REPLAYED_EVENTS // max(events_a_step, 1), 1, MAX_REPLAYED_STEPS))
    lengths = (end - start)[positions]
    means = np.lib.stride_tricks.sliding_window_view(lengths, min(count, len(lengths))).mean(axis=1)
    return positions[np.abs(means - (end - start)[usable].mean()).argmin() :][:count]


class Replay:
    """The graphs of some ranks, joined by `collectives`: lists of a graph's number and a task."""

    def __init__(
        self, graphs: Sequence[StepGraph], collectives: Sequence[Sequence[tuple[int, int]]] = ()
    ) -> None:
        self.graphs = list(graphs)
        offsets = np.cumsum([0, *map(len, graphs)])
        self._cuts = offsets[1:-1]
        issuers, waits = [], []
        for graph, offset in zip(graphs, offsets, strict=False):
            issuers.append(graph.issuer + offset * (graph.issuer >= 0))
            shifted = graph.waits + offset * (graph.waits >= 0)
            own = [(task,) for task in shifted[:, 0].tolist()]
            several = np.flatnonzero((shifted[:, 1:] >= 0).any(axis=1))
            for task, row in zip(several.tolist(), shifted[several].tolist(), strict=True):
                own[task] = tuple(wait for wait in row if wait != NOTHING)
            waits += own
        self._issuer = np.concatenate(issuers)
        recorded = [(graph.end - graph.origin).astype(float) for graph in graphs]
        members = [[int(offsets[number]) + task for number, task in c] for c in collectives]
        self._dag = Dag(self._issuer, waits, members, np.concatenate(recorded))
        # The member that came last shows the transfer. The others' waiting is replayed.
        length = np.concatenate([graph.length for graph in graphs])
        self._joined = np.zeros(len(length), bool)
        for tasks in self._dag.collectives:
            length[tasks], self._joined[tasks] = length[tasks].min(), True
        for graph, own_length in zip(graphs, np.split(length, self._cuts), strict=True):
            graph.length = own_length
        self._leads = [g.host_lead(ends) for g, ends in zip(graphs, recorded, strict=True)]
        self._spans = [g.step_ends(ends)[-1] for g, ends in zip(graphs, recorded, strict=True)]

    def joined(self, number: int) -> np.ndarray:
        """Mark the tasks of one graph that wait for another graph's."""
        return np.split(self._joined, self._cuts)[number]

    def step_ms(self, changes: Sequence[Change] | None = None) -> np.ndarray:
        """Return the time of each step as the mean of the ranks, given a change for each graph."""
        edits = zip(self.graphs, changes or [Change()] * len(self.graphs), strict=True)
        *columns, host_ns = zip(*(graph.delays(change) for graph, change in edits), strict=True)
        issue_delay, wait_delay, length = map(np.concatenate, columns)
        ends = np.split(self._dag.run(issue_delay, wait_delay, length), self._cuts)

        # In a steady state the host starts a step with the lead that it ended the last one with.
        gained = np.array(list(map(_lead_gained, self.graphs, ends, self._leads)))
        if np.abs(gained).max() > _NOTABLE_LEAD * max(self._spans):
            earlier = np.repeat(gained, list(map(len, self.graphs))) * (self._issuer == ORIGIN)
            ends = np.split(self._dag.run(issue_delay - earlier, wait_delay, length), self._cuts)

        paces = []
        for graph, own, work_ns, span_ns in zip(
            self.graphs, ends, host_ns, self._spans, strict=True
        ):
            steps = np.diff(graph.step_ends(own), prepend=0)
            # A host that starts ahead cannot stay ahead if its own work takes longer.
            paces.append(steps + max(min(work_ns, span_ns) - steps.sum(), 0) / len(steps))
        return np.mean(paces, axis=0) / NS_PER_MS


def _lead_gained(graph: StepGraph, ends: np.ndarray, recorded_lead: float) -> float:
    if not graph.window.repeats:
        return 0
    lead, first_lead = graph.host_lead(ends), graph.origin - graph.window.host_edges_ns[0]
    # A host that still draws ahead, only more slowly than it did, loses nothing.
    return max(lead - recorded_lead, min(lead - first_lead, 0))
