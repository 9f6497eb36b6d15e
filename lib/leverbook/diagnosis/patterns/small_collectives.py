"""Gradients are reduced one parameter at a time, so each collective is mostly latency.

Not a handful of buckets, nor tensor-parallel sums or synchronized batch norms, each of which
feeds the next layer and cannot wait for a bucket.
"""

from __future__ import annotations

import numpy as np

from leverbook.diagnosis.patterns.match import AdviceLimits, Match, Stake, counted, spent
from leverbook.traces import Change, ReplayedJob, ReplayedRank

_ISSUING = r"^(nccl|gloo):|c10d|^record_param_comms"
_SHORT_NS = 100_000


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    graph = rank.graph
    sums = rank.collectives[rank.collectives["collective"].isin(["all_reduce", "reduce_scatter"])]
    sums = sums[~rank.issued_in(rank.ops("SyncBatchNorm"))[sums.index]]
    is_small = sums["bytes"] < limits.small_collective_mib * 2**20
    small = sums[is_small | sums["bytes"].isna() & (sums["transfer_ns"] < _SHORT_NS)]
    if rank.serves or len(small) < limits.many_collectives * rank.steps:
        return None
    products_before = np.cumsum(rank.matches("category", "GEMM|Convolution|Attention"))
    back_to_back = (np.diff(products_before[np.sort(small.index)]) == 0).mean() > 0.4
    # Parameters come in many sizes. A layer's activations come in one or two.
    if not back_to_back and not (rank.trains and small["bytes"].nunique() > 2):
        return None
    tasks = np.zeros(len(graph), bool)
    tasks[small.index] = True
    sizes = sums["bytes"].fillna(0)
    best_ns_a_byte = (sums["transfer_ns"] / sizes)[sizes > 0].min() if sizes.any() else 0
    kept = np.ones(len(graph))
    bucketed = small["bytes"].fillna(0) * best_ns_a_byte / np.maximum(graph.length[small.index], 1)
    kept[small.index] = np.clip(bucketed, 0.05, 1)
    issuing = rank.notes("^nccl:") | rank.ops(_ISSUING)
    host_ns = np.maximum(graph.host_time_in(issuing), np.where(tasks, graph.gap, 0) * back_to_back)
    in_ddp = rank.notes("^DistributedDataParallel").total > 0
    size = f", half of them under {small['bytes'].median() / 1024:,.0f} KiB," * bool(is_small.any())
    exposed = rank.time_in("communication") & rank.spans(tasks)
    held_ns = (exposed | rank.gaps(host_ns > 0) & rank.idle).total
    return Match(
        "Reduce gradients in buckets",
        f"{counted(rank, len(small), 'small all-reduce')}{size} hold up the step for "
        f"{spent(rank, held_ns)} with their launches.",
        "Raise DDP's `bucket_cap_mb` to 25 or more."
        if in_ddp
        else "Wrap the model in `DistributedDataParallel`, or flatten the gradients into one "
        "tensor and reduce that.",
        Stake(("communication", "host_dispatch", "host_other", "host_sync")),
        [Change(1 - (1 - kept) * part, host_ns * part) for part in (0.6, 0.9, 1.0)],
        f"model = DistributedDataParallel(model{', bucket_cap_mb=100' * in_ddp})",
        ["ddp_buckets_100"] if in_ddp else [],
        tasks=tasks,
        ops=[
            f"{'nccl' if rank.has_gpu else 'gloo'}:{name}" for name in small["collective"].unique()
        ],
        explains=tasks,
        at_most_ns=held_ns,
    )
