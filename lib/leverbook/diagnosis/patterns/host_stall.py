"""The host does something long between two launches, such as logging or preparing inputs.

Not the loader, a blocking call or start-up, which have patterns of their own, nor a short hiccup
that does not come back. What the code does is not in the trace, so the estimate assumes that most
of it can be moved off the step.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.diagnosis.patterns.match import AdviceLimits, Match, Stake, a_step, without_host_time
from leverbook.traces import Intervals, ReplayedJob, ReplayedRank, Task, bounds

# A stall of this many times the limit, or a fifth of all, counts even once, as a checkpoint does.
_LONG_RATIO = 10


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    graph, trace = rank.graph, rank.trace
    if not (graph.call >= 0 if rank.has_gpu else rank.is_compute).any():
        return None
    stalls = _stalls(rank, limits.stall_ms * 1e6)
    kinds = ("host_other", "host_dispatch", "host_sync") if rank.has_gpu else ("host_other",)
    idle = rank.idle_during(stalls) if rank.has_gpu else stalls & rank.time_in(*kinds)
    if not idle.total:
        return None
    op = _longest_op(rank, idle)
    doing = f"`{op}` on the CPU" if op else "code outside any op"
    subject = "The GPU sits idle" if rank.has_gpu else "The loop stops"
    finding = f"{subject} for {a_step(rank, idle.total)} while the host runs {doing}"
    longest_ns = idle.within(stalls.start, stalls.end).max()
    if longest_ns > 0.75 * idle.total:
        finding += ". Most of that is one stretch, so check that it recurs."
    else:
        finding += f", in stretches of up to {longest_ns / 1e6:,.1f} ms."
    change = (
        "Move that work to the GPU, or into the DataLoader's workers."
        if op
        else "Take that code off the step: log and save every N steps or from a thread, and "
        "prepare inputs in the DataLoader's workers."
    )
    if not len(trace.ops) or "loader" in trace.source.lacks:
        change += " This recording does not mark the data loader, so it may be that."
    elif rank.lacks_stacks:
        change += " To see its line, record once with `with_stack=True`."
    return Match(
        "Take host work off the step",
        finding,
        change,
        Stake(kinds),
        without_host_time(rank, stalls, 0.3, 0.8, 1.0),
        levers=[] if op else ["gc_less_often"],
        ops=[op] if op else [],
        where=rank.place_during(idle),
        explains_host=stalls,
        at_most_ns=idle.total,
    )


def _stalls(rank: ReplayedRank, least_ns: float) -> Intervals:
    graph, trace = rank.graph, rank.trace
    launching = np.unique(trace.gpu["op"].to_numpy())
    known = rank.explained_host | rank.loader | Intervals.of(trace.calls)
    known |= Intervals.of(trace.ops, launching[launching >= 0])
    unknown_ns = graph.gap - graph.host_time_in(known)
    is_stall = unknown_ns >= least_ns
    if not graph.window.repeats and rank.has_gpu:
        is_stall &= graph.kind != Task.STEP_END
    # Code that stalls does so before the same work in most steps.
    tasks = np.flatnonzero(is_stall)
    in_steps = pd.Series(graph.step[tasks]).groupby(rank.group[tasks]).transform("nunique")
    is_stall[tasks] = in_steps > rank.steps / 2
    is_stall &= ~rank.issued_in(rank.notes(r"^Optimizer\.")) | ~rank.is_compute
    is_stall[tasks] |= unknown_ns[tasks] >= min(_LONG_RATIO * least_ns, rank.window.total / 5)
    return rank.gaps(is_stall) - known


def _longest_op(rank: ReplayedRank, idle: Intervals) -> str | None:
    """Name the op in which most of some time is spent, if it is spent in ops."""
    ops = rank.trace.ops
    if (idle & Intervals.of(ops)).total <= idle.total / 2:
        return None
    start, end = bounds(ops)
    inside_ns = idle.within(start, end)
    # An op that lies mostly outside the stall only encloses it.
    totals = pd.Series(inside_ns * (2 * inside_ns >= end - start)).groupby(ops["name"].to_numpy())
    return str(totals.sum().idxmax()) if totals.sum().max() > idle.total / 4 else None
