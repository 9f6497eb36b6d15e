"""The profiler slows the host enough to starve the GPU.

Ops that only touch metadata take under a microsecond, so their recorded time measures what the
recorder adds to every op. Python stacks are a milder cost. Not when the GPU is busy anyway.
"""

from __future__ import annotations

import numpy as np

from leverbook.diagnosis.patterns.match import AdviceLimits, Match, Stake, count, per_step
from leverbook.traces import Change, ReplayedJob, ReplayedRank, bounds, named

_METADATA_OPS = r"^aten::(as_strided|view|result_type|_reshape_alias|resolve_conj)$"
_HOST_KINDS = ("host_dispatch", "host_other", "host_sync")
_FEWEST_SAMPLES = 20
# What a light recording adds to each op, each Python call and each runtime call. Judgement.
_OP_NS, _FRAME_NS, _CALL_NS = 1_000, 600, 1_000
# About as much of the recorder's work lies outside an op's own span as inside it: a transpose
# takes this many times its one view longer than that view does.
_WHOLE_COST_RATIO = 1.8
_NOTABLE_STACKS_SHARE = 0.25


def metadata_ns(rank: ReplayedRank) -> float:
    start, end = (t[named(rank.trace.ops, _METADATA_OPS)] for t in bounds(rank.trace.ops))
    return float(np.median(end - start)) if len(start) >= _FEWEST_SAMPLES else 0


def overhead_ns(rank: ReplayedRank) -> np.ndarray:
    """Estimate the profiler's part of the host's time before each task."""
    trace = rank.trace
    costs = [(trace.ops, max(_WHOLE_COST_RATIO * (metadata_ns(rank) - 500), _OP_NS))]
    costs += [(trace.frames, _FRAME_NS), (trace.calls, _CALL_NS)]
    total = sum(rank.graph.count_before(bounds(events)[0]) * ns for events, ns in costs)
    # Loader workers are not profiled, and `slow_loader` answers for the wait on them.
    return np.minimum(total, 0.9 * (rank.graph.gap - rank.graph.host_time_in(rank.loader)))


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    graph, slowest_us = rank.graph, metadata_ns(rank) / 1e3
    frames = graph.count_before(bounds(rank.trace.frames)[0]).sum()
    if slowest_us >= limits.slow_metadata_us:
        ops = graph.count_before(bounds(rank.trace.ops)[0]).sum()
        finding = (
            f"The profiler slows each of {count(rank, ops)} ops{per_step(rank)}: even a view takes "
            f"{slowest_us:.0f} µs, where it should take under 1."
        )
    elif frames * _FRAME_NS >= _NOTABLE_STACKS_SHARE * rank.window.total:
        finding = f"The profiler records {count(rank, frames)} Python calls{per_step(rank)}."
    else:
        return None
    overhead = overhead_ns(rank)
    return Match(
        "Record again, with a lighter profile",
        f"{finding} Host time is overstated.",
        "Record without Python stacks, memory or an execution trace. The job needs no change.",
        Stake(_HOST_KINDS if rank.has_gpu else ("host_other", "compute")),
        [Change(host_saved_ns=overhead * part) for part in (0.6, 1.0, 1.5)],
        "torch.profiler.profile(record_shapes=True, with_stack=False, profile_memory=False)",
        ops=["aten::as_strided", "aten::view"] if slowest_us >= limits.slow_metadata_us else [],
    )
