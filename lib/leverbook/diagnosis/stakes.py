"""Measure the time in a pattern, and describe it for the recheck to measure again."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import pandas as pd

from leverbook.diagnosis.patterns.match import Stake
from leverbook.traces import Intervals, ReplayedRank, bounds, named, names_at, pick


def measure_stake(rank: ReplayedRank, stake: Stake) -> tuple[int, dict[str, Any]]:
    """Return the nanoseconds at stake in the window, and their description. It holds no sums."""
    trace, time = rank.trace, rank.time_in(*stake.kinds)
    if stake.inside:
        for events in (trace.ops, trace.calls, trace.annotations):
            time |= Intervals.of(events, named(events, stake.inside)) & rank.idle
    kernels: dict[str, list[Any]] = {}
    if stake.kernels is not None and stake.kernels.any():
        alike, kernels = _alike(rank, rank.graph.row[stake.kernels])
        time |= alike & rank.window
    first = [trace.gpu] if rank.has_gpu else [trace.ops, trace.annotations]
    zero = min(int(bounds(events)[0].min()) for events in first if len(events))
    return time.total, {
        "rank": rank.summary.rank,
        # From the first GPU event, or without a GPU from the first op or annotation.
        "window_ns": [int(edge) - zero for edge in rank.graph.window.edges_ns[[0, -1]]],
        "steps": rank.steps,
        "kinds": list(stake.kinds),
        "inside": stake.inside,
        "kernels": kernels,
    }


def _alike(rank: ReplayedRank, rows: np.ndarray) -> tuple[Intervals, dict[str, list[Any]]]:
    """Return the time of all work with the same kernel, op and sizes as some rows, and those."""
    trace = rank.trace
    events = trace.gpu if rank.has_gpu else trace.ops
    start, end = bounds(events)
    edges = rank.graph.window.edges_ns
    near = np.union1d(np.flatnonzero((end > edges[0]) & (start < edges[-1])), rows)
    op = trace.gpu["op"].to_numpy()[near] if rank.has_gpu else near
    # Other profilers' ops are rebuilt by their readers, so there a kernel's name must do.
    by_op = trace.source.profiler == "PyTorch"
    keys = pd.DataFrame(
        {
            "kernel": events["name"].array.codes[near] * rank.has_gpu,
            "op": pick(trace.ops["name"].array.codes, op) * by_op,
            "inputs": pick(trace.ops["inputs"], op) * by_op,
        }
    )
    group = keys.groupby(list(keys), sort=False).ngroup().to_numpy()
    example = np.unique(group, return_index=True)[1]
    sizes = [trace.inputs[i].dims if i >= 0 else [] for i in pick(trace.ops["inputs"], op[example])]
    kernels = names_at(events, near[example]) if rank.has_gpu else [""] * len(example)
    labels = [
        (kernel, name, json.dumps(dims)) if by_op else (kernel, None, "null")
        for kernel, name, dims in zip(kernels, names_at(trace.ops, op[example]), sizes, strict=True)
    ]
    wanted = {labels[number] for number in np.unique(group[np.searchsorted(near, rows)])}
    listed: dict[str, list[Any]] = {}
    for kernel, name, dims in sorted(wanted, key=str):
        listed.setdefault(kernel, []).append([name, dims])
    chosen = near[np.array([label in wanted for label in labels])[group]]
    return Intervals.covering(start[chosen], end[chosen]), listed
