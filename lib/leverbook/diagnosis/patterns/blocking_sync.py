"""A blocking call drains the GPU's queue, and the GPU then waits for the host to refill it.

A sync costs the idle time that it causes, not the time that the host waits in it. Not the sync
that opens or ends a recording, nor `.item()` on a CPU tensor, which makes no call to the driver.
"""

from __future__ import annotations

import re

import numpy as np
import pandas as pd

from leverbook.diagnosis.patterns.match import AdviceLimits, Match, Stake, how_often, spent
from leverbook.traces import Change, ReplayedJob, ReplayedRank, Task, bounds, names_at

_READING_OPS = r"^aten::(item|is_nonzero|_local_scalar_dense|to|_to_copy|copy_)$"
_SIZED_BY_DATA = r"nonzero|masked_select|unique|index|repeat_interleave|bincount|where"
# A value that stays on the GPU still takes a launch to be used.
_LAUNCH_NS = 6_000


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    graph, trace = rank.graph, rank.trace
    launch = trace.gpu["launch"].to_numpy()
    if not (launch >= 0).any():
        return None
    launched = bounds(trace.calls)[0][launch[launch >= 0]]
    syncs = (graph.kind == Task.SYNC) & ~rank.explained & ~rank.called("Free")
    syncs &= (graph.end > launched.min()) & (graph.end < launched.max())
    if not syncs.any():
        return None
    reading = rank.outer_ops(syncs, _READING_OPS)
    in_ops = graph.host_time_in(reading)
    copies = (graph.kind == Task.TRANSFER) & rank.issued_in(reading) & ~rank.explained
    # Each sync answers for the idle time up to the next one.
    tasks = np.flatnonzero(syncs)
    until = np.append(graph.issue[tasks][1:], graph.window.edges_ns[-1])
    idle_ns = rank.time_in("host_sync").within(graph.issue[tasks], until)
    op = trace.calls["op"].to_numpy()[graph.call[tasks]]
    names = np.where(op >= 0, names_at(trace.ops, op), names_at(trace.calls, graph.call[tasks]))
    names[names == "aten::_local_scalar_dense"] = "aten::item"
    by_op = pd.Series(idle_ns).groupby(names).sum().sort_values(ascending=False)
    is_chief = names == by_op.index[0]
    worst = np.zeros(len(graph), bool)
    worst[tasks[is_chief & (idle_ns >= np.median(idle_ns[is_chief]))]] = True
    change, snippet = _remedy(rank, str(by_op.index[0]), worst, copies)
    calls = len(reading.start) + (syncs & ~rank.issued_in(reading)).sum()
    lost_ns = (rank.time_in("host_sync") | reading & rank.idle).total
    return Match(
        "Stop waiting for the GPU",
        f"The host waits for the GPU {how_often(rank, calls)}, chiefly in `{by_op.index[0]}`, "
        f"which leaves the GPU idle for {spent(rank, lost_ns)}.",
        change,
        Stake(kinds=("host_sync",), inside=_READING_OPS),
        [
            Change(
                np.where(copies, kept, 1.0),
                np.maximum(in_ops * part - copies * _LAUNCH_NS, 0),
                syncs,
            )
            for kept, part in ((1.0, 0.0), (1.0, 1.0), (0.0, 1.5))
        ],
        snippet,
        ops=by_op.index[:4].tolist(),
        where=rank.place_of(worst),
        at_most_ns=lost_ns,
    )


def _remedy(
    rank: ReplayedRank, op: str, syncs: np.ndarray, copies: np.ndarray
) -> tuple[str, str | None]:
    if not op.startswith("aten::"):
        return (
            "Remove `torch.cuda.synchronize()` and its like from the loop. To time GPU work, "
            "record `torch.cuda.Event` objects and read them later.",
            None,
        )
    inbound = copies & rank.matches("kernel", "HtoD")
    if (inbound & rank.issued_in(rank.outer_ops(syncs, "^aten::copy_$"))).any():
        return (
            "Create small tensors on the GPU once, outside the loop, and copy the rest from pinned "
            "memory with `non_blocking=True`.",
            "x = x.pin_memory().to(device, non_blocking=True)",
        )
    if not re.search(_SIZED_BY_DATA, op) and op not in ("aten::item", "aten::copy_"):
        return (
            f"`{op}` reads a value back from the GPU. Call it less often, or use a form that does "
            'not. `torch.cuda.set_sync_debug_mode("warn")` shows each such line.',
            None,
        )
    if op in ("aten::item", "aten::copy_"):
        return (
            "Keep the value on the GPU, and read it every N steps: `.item()`, `.cpu()`, printing "
            "a tensor and `if tensor:` all block.",
            "total += loss.detach()  # and total.item() every 50 steps",
        )
    return (
        f"Avoid results whose size depends on the data: `{op}` must wait to learn it. Use a mask "
        "or a fixed size in place of boolean indexing.",
        "y = torch.where(mask, x, 0)  # in place of x[mask]",
    )
