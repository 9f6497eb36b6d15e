"""The critical path through a step, and what the step would take without each kind of time."""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.traces.activity import dispatch_time, loader_time
from leverbook.traces.intervals import Intervals
from leverbook.traces.model import NS_PER_MS, WORK_KINDS, Trace, pick
from leverbook.traces.ops import Work
from leverbook.traces.replay import Replay, steady_run
from leverbook.traces.step_graph import Change, StepGraph
from leverbook.traces.step_tasks import Task, window_of


def critical_path(trace: Trace, steps: pd.DataFrame, work: Work) -> pd.DataFrame:
    """Return, by kind, a step's `path_ms`, and the `saving` without it as a share of the step."""
    totals: dict[str, float] = {}
    savings: dict[str, float] = {}
    is_steady = steps["role"].to_numpy() == "steady"
    if is_steady.any() and (trace.gpu["launch"] >= 0).any():
        positions = steady_run(steps, is_steady, len(trace.gpu) / len(steps))
        graph = StepGraph(trace, window_of(trace, steps, positions))
        totals = path_by_kind(trace, graph)
        replay = Replay([graph])
        pace = replay.step_ms().mean()
        for kind, change in _removals(trace, graph, work).items() if pace > 0 else ():
            savings[kind] = max(0.0, 1 - replay.step_ms([change]).mean() / pace)
    kinds = list(totals | savings)
    return pd.DataFrame(
        {
            "kind": pd.array(kinds, "str"),
            "path_ms": np.array([totals.get(kind, np.nan) for kind in kinds], float),
            "saving": np.array([savings.get(kind, np.nan) for kind in kinds], float),
        }
    )


def _host_time(trace: Trace, graph: StepGraph) -> dict[str, Intervals]:
    whole = Intervals.covering([min(graph.origin, graph.issue.min())], [graph.end.max()])
    loader = loader_time(trace)
    is_sync = graph.kind == Task.SYNC
    syncs = Intervals.covering(graph.issue[is_sync], graph.end[is_sync]) - loader
    dispatch = dispatch_time(trace) - loader - syncs
    return {
        "dataloader": loader,
        "host_sync": syncs,
        "host_dispatch": dispatch,
        "host_other": whole - loader - syncs - dispatch,
    }


def _removals(trace: Trace, graph: StepGraph, work: Work) -> dict[str, Change]:
    changes = {
        kind: Change(host_saved_ns=graph.host_time_in(time))
        for kind, time in _host_time(trace, graph).items()
    }
    changes["host_sync"] = Change(dropped=graph.kind == Task.SYNC)
    changes["communication"] = Change(kept=graph.kind != Task.COMMUNICATION)
    changes["transfer"] = Change(kept=graph.kind != Task.TRANSFER)
    for side in ("compute", "memory_bandwidth"):
        if (excess := work.excess(side)).any():
            changes[side] = Change(kept=1 - pick(excess[work.group], graph.row, 0))
    return changes


def path_by_kind(trace: Trace, graph: StepGraph) -> dict[str, float]:
    """Walk back from the end of the last step, and total the path in milliseconds a step."""
    spans: dict[str, list[tuple[float, float]]] = {k: [] for k in (*WORK_KINDS, "launch", "host")}
    task = int(np.where(graph.stream >= 0, graph.end, -1).argmax())
    now = float(graph.end[task])
    ends = np.append(graph.end, [-np.inf, graph.origin])
    latest = graph.waits[np.arange(len(graph)), ends[graph.waits].argmax(axis=1)]
    before = np.where(graph.held_by_host, graph.issuer, latest).tolist()
    starts, issues, kinds, by_host, ended = (
        column.tolist()
        for column in (graph.start, graph.issue, graph.kind, graph.held_by_host, ends)
    )

    def back_to(kind: str, time: float) -> None:
        nonlocal now
        spans[kind].append((earlier := min(max(time, graph.origin), now), now))
        now = earlier

    while now > graph.origin and task >= 0:
        if is_work := kinds[task] < Task.SYNC:
            back_to(WORK_KINDS[kinds[task]], starts[task])
        if by_host[task]:
            back_to("launch" if is_work else "host", issues[task])
        back_to("launch" if is_work and not by_host[task] else "host", ended[before[task]])
        task = before[task]
    back_to("launch", graph.origin)
    on_host = Intervals.covering(*np.array(spans.pop("host"), np.int64).reshape(-1, 2).T)
    totals = {kind: sum(end - start for start, end in parts) for kind, parts in spans.items()}
    totals |= {kind: (time & on_host).total for kind, time in _host_time(trace, graph).items()}
    return {kind: ns / NS_PER_MS / (len(graph.window.edges_ns) - 1) for kind, ns in totals.items()}
