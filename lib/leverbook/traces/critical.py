"""The critical path through a step, and what removing a cause would really save.

A GPU event waits for its launch and for whatever was launched before it and ended before it
began, on any stream. The trace does not say which of those waits were needed, so all are kept,
and savings err on the low side. A blocking call waits for the GPU work launched before it.
The host is taken as one timeline.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd

from leverbook.traces.activity import blocking_calls, dispatch_time, loader_time
from leverbook.traces.intervals import Intervals, bounds
from leverbook.traces.link import CLOCK_SLACK_NS
from leverbook.traces.model import NS_PER_MS, WORK_KINDS, Trace, is_kind, pick
from leverbook.traces.steps import gpu_step_index, host_steps

REPLAYED_STEPS = 3
MAX_REPLAYED_EVENTS = 20_000
MAX_STREAMS = 16


class StepGraph:
    """A few consecutive steady steps as a graph of GPU events and blocking calls, in host order."""

    def __init__(self, trace: Trace, steps: pd.DataFrame) -> None:
        owner = gpu_step_index(trace)
        steady = np.flatnonzero(steps["role"].to_numpy() == "steady")
        per_step = max((owner >= 0).sum() // len(steady), 1)
        count = int(np.clip(MAX_REPLAYED_EVENTS // per_step, 1, min(REPLAYED_STEPS, len(steady))))
        first, last = steady[(len(steady) - count) // 2 :][[0, count - 1]]
        self.step_count = count
        self.step = int(steps["step"].iloc[last])
        window_start, window_end = bounds(steps)
        self.window = int(window_start[first]), int(window_end[last])
        self.last_window = int(window_start[last]), int(window_end[last])
        _, host_start, host_end = host_steps(trace)
        self.host_window = int(host_start[first]), int(host_end[last])

        self._find_host_time(trace)
        self._find_nodes(trace, np.flatnonzero((owner >= first) & (owner <= last)))

    def _find_host_time(self, trace: Trace) -> None:
        whole = Intervals.covering([0], [max(self.window[1], self.host_window[1])])
        self._blocking = blocking_calls(trace)
        loader = loader_time(trace)
        syncs = Intervals.of(trace.calls, self._blocking) - loader
        dispatch = dispatch_time(trace) - loader - syncs
        self.host_time = {
            "dataloader": loader,
            "host_sync": syncs,
            "host_dispatch": dispatch,
            "host_other": whole - loader - syncs - dispatch,
        }

    def _find_nodes(self, trace: Trace, events: np.ndarray) -> None:
        call_start, call_end = bounds(trace.calls)
        syncs = self._blocking[
            (call_start[self._blocking] >= self.host_window[0])
            & (call_end[self._blocking] <= self.host_window[1])
        ]
        issued = np.append(call_start[trace.gpu["launch"].to_numpy()[events]], call_start[syncs])
        order = np.argsort(issued, kind="stable")
        self.issued = issued[order]
        self.row = np.append(events, np.full(len(syncs), -1))[order]
        gpu_start, gpu_end = bounds(trace.gpu)
        # A blocking call is a node of no length at the moment it returns.
        self.start = np.append(gpu_start[events], call_end[syncs])[order]
        self.end = np.append(gpu_end[events], call_end[syncs])[order]
        self.kind = pick(trace.gpu["kind"].array.codes, self.row)

        track = pick(trace.gpu["track"], self.row)
        tracks, counts = np.unique(track[track >= 0], return_counts=True)
        waits = []
        for one in tracks[np.argsort(-counts)][:MAX_STREAMS]:
            nodes = np.flatnonzero(track == one)
            slack = np.where((track == one) | (self.row < 0), CLOCK_SLACK_NS, 0)
            ended = np.searchsorted(
                np.maximum.accumulate(self.end[nodes]), self.start + slack, side="right"
            )
            waits.append(
                pick(nodes, np.minimum(ended, np.searchsorted(nodes, np.arange(len(track)))) - 1)
            )
        self.waits = np.stack(waits, axis=1)
        # The previous step's work is a wait too, for nodes that began after it.
        self.floor = np.where(self.start >= self.window[0], self.window[0], 0)
        self.waited_until = np.maximum(pick(self.end, self.waits, 0).max(axis=1), self.floor)
        self.lag = self.start - np.maximum(self.waited_until, self.issued)

    def pace_ns(self, without: str = "", kept: np.ndarray | float = 1.0) -> float:
        """Replay with one kind of host time gone, or each node's length times `kept`."""
        gone = self.host_time.get(without) if without != "host_sync" else None
        times = np.append(self.issued, self.host_window)
        if gone:
            times = times - gone.within(
                np.full(len(times), min(self.window[0], self.host_window[0])), times
            )
        ends = [0.0] * (len(self.issued) + 1)
        host_shift = 0.0
        columns = (times[:-2], self.waits, self.floor, self.lag, (self.end - self.start) * kept)
        nodes = zip(
            *(c.tolist() for c in (*columns, self.row < 0, self.start - self.issued)), strict=True
        )
        for node, (issued, waits, floor, lag, length, is_sync, blocked) in enumerate(nodes):
            issued += host_shift
            ends[node] = max(issued, floor, *[ends[wait] for wait in waits]) + lag + length
            if is_sync:
                host_shift += (0 if without == "host_sync" else ends[node] - issued) - blocked
        gpu_ns = np.array(ends[:-1])[self.row >= 0].max() - self.window[0]
        # A host that starts ahead cannot stay ahead if its own step is the longer one.
        host_ns = min(times[-1] + host_shift - times[-2], self.window[1] - self.window[0])
        return max(gpu_ns, host_ns) / self.step_count

    def path_ns(self) -> dict[str, int]:
        """Walk back from the end of the last step, and total the path by kind."""
        begin = self.last_window[0]
        spans: dict[str, list[tuple[int, int]]] = {
            kind: [] for kind in (*WORK_KINDS, "launch", "host")
        }
        blocked = np.flatnonzero((self.row < 0) & (self.waited_until > self.issued))
        node = int(np.where(self.row >= 0, self.end, -1).argmax())
        now = int(self.end[node])

        def back_to(kind: str, time: int) -> None:
            nonlocal now
            spans[kind].append((earlier := min(max(int(time), begin), now), now))
            now = earlier

        while now > begin and node >= 0:
            if self.row[node] >= 0:
                back_to(WORK_KINDS[self.kind[node]], self.start[node])
            back_to("launch" if self.row[node] >= 0 else "host", self.start[node] - self.lag[node])
            if self.waited_until[node] > self.issued[node]:
                node = int(self.waits[node][pick(self.end, self.waits[node]).argmax()])
            else:
                node = int(pick(blocked, np.searchsorted(blocked, node) - 1))
                back_to("host", self.end[node] if node >= 0 else begin)
        back_to("launch", begin)
        on_host = Intervals.covering(*np.array(spans.pop("host"), np.int64).reshape(-1, 2).T)
        totals = {kind: sum(end - start for start, end in parts) for kind, parts in spans.items()}
        return totals | {kind: (time & on_host).total for kind, time in self.host_time.items()}


def critical_path(
    trace: Trace, steps: pd.DataFrame, excess: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    """Return, by kind, a step's `path_ms` and the `saving` as a fraction of the step time.

    `excess` gives, for `compute` and `memory_bandwidth`, each GPU event's part beyond its roofline.
    """
    totals: dict[str, int] = {}
    savings: dict[str, float] = {}
    if (steps["role"] == "steady").any() and (gpu_step_index(trace) >= 0).any():
        graph = StepGraph(trace, steps)
        totals, pace = graph.path_ns(), graph.pace_ns()
        paces = {kind: graph.pace_ns(without=kind) for kind in graph.host_time}
        for kind in ("communication", "transfer"):
            paces[kind] = graph.pace_ns(kept=pick(~is_kind(trace.gpu, kind), graph.row, 1))
        for kind, fraction in excess.items():
            if fraction.any():
                paces[kind] = graph.pace_ns(kept=1 - pick(fraction, graph.row, 0))
        savings = {kind: max(0.0, 1 - new / pace) for kind, new in paces.items() if pace > 0}
    kinds = list(totals | savings)
    return pd.DataFrame(
        {
            "kind": pd.array(kinds, "str"),
            "path_ms": np.array([totals.get(kind, np.nan) for kind in kinds]) / NS_PER_MS,
            "saving": np.array([savings.get(kind, np.nan) for kind in kinds], float),
        }
    )
