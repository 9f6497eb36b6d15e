"""The host does something long between two launches, such as logging or preparing inputs.

Not the loader, a blocking call or start-up, which have patterns of their own. What the code does
is not in the trace, so the estimate assumes that most of it can be moved off the step.
"""

from __future__ import annotations

import numpy as np

from leverbook.diagnosis.patterns.match import AdviceLimits, Match, Stake, a_step, without_host_time
from leverbook.traces import Intervals, ReplayedJob, ReplayedRank, Task


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    graph, trace = rank.graph, rank.trace
    if rank.has_gpu and not ((graph.call >= 0).any() and len(trace.ops)):
        return None
    launching = np.unique(trace.gpu["op"].to_numpy())
    known = rank.explained_host | rank.loader | Intervals.of(trace.calls)
    known |= Intervals.of(trace.ops, launching[launching >= 0])
    is_stall = graph.gap - graph.host_time_in(known) >= limits.stall_ms * 1e6
    if not graph.window.repeats and rank.has_gpu:
        is_stall &= graph.kind != Task.STEP_END
    stalls = rank.gaps(is_stall) - known
    if not (idle := stalls & rank.idle).total:
        return None
    where = rank.place_during(idle)
    in_ops = (idle & Intervals.of(trace.ops)).total > idle.total / 2
    doing = "ops that launch nothing" if in_ops else "Python code outside any op"
    subject = "The GPU sits idle" if rank.has_gpu else "The loop stops"
    change = (
        "Move that work to the GPU, or into the DataLoader's workers."
        if in_ops
        else "Take that code off the step: log and save every N steps or from a thread, and "
        "prepare inputs in the DataLoader's workers."
    )
    if not len(trace.frames) and len(trace.stacks) < 2:
        change += " To see its line, record once with `with_stack=True`."
    if "loader" in trace.source.lacks:
        change += " This profiler does not mark the data loader, so it may be that."
    return Match(
        "Take host work off the step",
        f"{subject} for {a_step(rank, idle.total)} while the host runs {doing}, in stretches of up "
        f"to {(idle.end - idle.start).max() / 1e6:,.1f} ms.",
        change,
        Stake(("host_other", "host_dispatch", "host_sync") if rank.has_gpu else ("host_other",)),
        without_host_time(rank, stalls, 0.3, 0.8, 1.0),
        where=where,
        explains_host=stalls,
        at_most_ns=idle.total,
    )
