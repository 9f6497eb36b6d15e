"""Large copies between pageable host memory and the GPU block the host and leave the GPU bare.

Not weights that are loaded once, nor a few bytes behind a long queue: those are a blocking sync.
"""

from __future__ import annotations

import numpy as np

from leverbook.diagnosis.patterns.match import (
    AdviceLimits,
    Match,
    Stake,
    a_step,
    counted,
    shortened,
)
from leverbook.traces import Change, ReplayedJob, ReplayedRank, Task

_INBOUND = "HtoD|HostToDevice"
_LARGE_COPY_NS = 20_000
# More copies than this before the first kernel are a model's weights.
_MOST_INPUTS = 16


def host_copies(rank: ReplayedRank) -> np.ndarray:
    """Mark the large copies to or from the host that are part of the running job."""
    graph = rank.graph
    copies = (graph.kind == Task.TRANSFER) & ~rank.explained
    copies &= rank.matches("kernel", f"{_INBOUND}|DtoH|DeviceToHost")
    leading = copies & (np.cumsum(rank.is_compute) == 0)
    if not len(graph.window.steps) and leading.sum() > _MOST_INPUTS and rank.is_compute.any():
        copies &= ~leading
    return copies & (graph.length >= _LARGE_COPY_NS)


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    graph = rank.graph
    # ROCm does not say whether host memory is pinned, but there the blocking call shows.
    unnamed = ~rank.matches("kernel", "Pinned|Pageable") & rank.called("Memcpy(?!.*Async)")
    copies = host_copies(rank) & (rank.matches("kernel", "Pageable") | unnamed)
    if not copies.any():
        return None
    syncs = (graph.kind == Task.SYNC) & (
        np.isin(graph.call, graph.call[copies])
        | rank.issued_in(rank.outer_ops(copies, "^aten::copy_$"))
    )
    exposed_ns = (rank.time_in("transfer") & rank.spans(copies)).total
    inbound = copies & rank.matches("kernel", _INBOUND)
    inbound_share = graph.length[inbound].sum() / graph.length[copies].sum()
    if inbound_share >= 0.5:
        direction, levers = "to the GPU", ["loader_pinned"]
        change = "Give the DataLoader `pin_memory=True`, and copy with `non_blocking=True`."
        snippet = "batch = batch.to(device, non_blocking=True)"
    else:
        direction, levers = "from the GPU", []
        change = "Copy into a pinned buffer with `non_blocking=True`, and sync only before reading."
        snippet = (
            "host = torch.empty_like(x, device='cpu', pin_memory=True).copy_(x, non_blocking=True)"
        )
    if 0.2 < inbound_share < 0.8:
        direction = "to and from the GPU"
    return Match(
        "Pin host memory and copy asynchronously",
        f"Blocking copies {direction} take {a_step(rank, exposed_ns)} with no kernel beside them "
        f"({counted(rank, copies.sum(), 'copy', 'copies')}).",
        f"{change} On a second stream, the copies are hidden altogether.",
        Stake(kinds=("transfer",)),
        # Pinned memory about doubles the rate.
        [edit + Change(dropped=syncs) for edit in shortened(copies, 0.8, 0.5, 0)],
        snippet,
        levers,
        tasks=copies,
        explains=copies | syncs,
        at_most_ns=exposed_ns,
    )
