"""Collectives move data while no compute runs beside them.

Not hidden time, nor waiting for a late rank where the other ranks' traces show it. The estimate
is half of the transfer, as 16-bit gradients or a better overlap give.
"""

from __future__ import annotations

from leverbook.diagnosis.patterns.match import AdviceLimits, Match, Stake, a_step, faster_network
from leverbook.traces import Intervals, ReplayedJob, ReplayedRank

_LARGE_BYTES = 4 * 2**20
# Any GPU link, and any network that is fit for training, is faster than this.
_SUSPECT_GB_PER_S = 8
_REMEDIES = {
    "all_gather": "Prefetch the next layer's parameters (`forward_prefetch=True`), keep them after "
    "the forward pass (`reshard_after_forward=False`), or shard within a node only.",
    "reduce_scatter": "Reduce in bf16 (`reduce_dtype=torch.bfloat16`), accumulate gradients over "
    "more micro-batches, or shard within a node only.",
    "all_to_all": "Start the exchange with `async_op=True` and compute meanwhile, send it in 16 "
    "bits, or keep its group within a node.",
    "broadcast": "Give DDP `broadcast_buffers=False` if the buffers need not agree.",
    "send_recv": "Overlap the sends and receives with compute, or keep the peers on one node.",
}
_TENSOR_PARALLEL = (
    "Each of these feeds the next layer, so use fewer tensor-parallel ranks and keep them "
    "within a node, or overlap them with sequence parallelism."
)
_UNNAMED = (
    "Run them beside compute (`async_op=True`), send 16-bit values, or do more work between them "
    "with a larger batch. `NCCL_DEBUG=INFO` shows whether the fast links are used."
)
_ACCUMULATE = (
    "accumulate gradients over several batches under `no_sync()`. A smaller `bucket_cap_mb` "
    "starts the overlap earlier."
)


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    tasks = rank.is_communication & ~rank.explained
    table = rank.collectives[tasks[rank.collectives.index]]
    if table.empty:
        return None
    moving = table["end_ns"] - table["transfer_ns"], table["end_ns"]
    exposed_ns = rank.time_in("communication").within(*(times.to_numpy() for times in moving))
    if not exposed_ns.any():
        return None
    by_name = table.assign(ns=exposed_ns).groupby("collective")["ns"].sum().nlargest(3)
    main = str(by_name.index[0])
    rows = table[table["collective"] == main]
    change, snippet, levers = _remedy(rank, main, len(rows))
    held_ns = (rank.time_in("communication") & Intervals.covering(*moving)).total
    name = "Collectives" if main == "unknown" else f"Collectives, chiefly {main},"
    finding = f"{name} run for {a_step(rank, held_ns)} with no compute beside them."
    large = rows[rows["bytes"] >= _LARGE_BYTES]
    if len(large) and rank.has_gpu:
        fastest = large.loc[(large["bytes"] / large["transfer_ns"]).idxmax()]
        rate = fastest["bytes"] / fastest["transfer_ns"]
        finding += f" At best, {fastest['bytes'] / 2**20:,.0f} MiB move at {rate:,.1f} GB/s."
        if rate < _SUSPECT_GB_PER_S:
            links = "xGMI" if rank.is_amd else "NVLink"
            change = (
                f"That rate is far below {links} or InfiniBand, so first see which transport "
                f"`NCCL_DEBUG=INFO` reports. Then: {change[0].lower()}{change[1:]}"
            )
    if not ((table["match"] >= 0) | table["in_pipeline"]).any():
        finding += " Part of it may be waiting for a late rank, which only all ranks' traces show."
    library = "nccl" if rank.has_gpu else "gloo"
    return Match(
        "Shrink or overlap communication",
        finding,
        change,
        Stake(kinds=("communication",)),
        [faster_network(rank, tasks, kept) for kept in (0.8, 0.5, 0.1)],
        snippet,
        levers,
        tasks=tasks,
        ops=[f"{library}:{name}" for name in by_name.index if name != "unknown"],
        at_most_ns=held_ns,
    )


def _remedy(rank: ReplayedRank, collective: str, calls: int) -> tuple[str, str | None, list[str]]:
    infers = rank.ops("^aten::").total and not (rank.trains or rank.notes("FSDP|Sharded").total)
    if collective in ("all_gather", "reduce_scatter") and infers:
        return _TENSOR_PARALLEL, None, []
    if collective != "all_reduce":
        return _REMEDIES.get(collective, _UNNAMED), None, []
    in_ddp = rank.notes("^DistributedDataParallel").total or rank.ops("reducer::").total
    if not (in_ddp or infers or rank.trains):
        return _UNNAMED, None, []
    if not in_ddp and (not rank.trains or calls > 16 * rank.steps):
        return _TENSOR_PARALLEL, None, []
    if not in_ddp:
        change = "Wrap the model in `DistributedDataParallel`, which overlaps them with backward."
        return change, "model = DistributedDataParallel(model)", []
    if not rank.has_gpu:
        change = "Accumulate gradients under `no_sync()`, and leave each rank a core for gloo."
        return change, None, ["ddp_buckets_10", "one_thread"]
    if (rank.is_communication & rank.matches("kernel", "_b?f16|half|bfloat16")).any():
        return f"The gradients are 16 bits wide already, so {_ACCUMULATE}", None, ["ddp_buckets_10"]
    hook = "model.register_comm_hook(None, default_hooks.bf16_compress_hook)"
    return f"Reduce in bf16, or {_ACCUMULATE}", hook, ["ddp_bf16_compress", "ddp_buckets_10"]
