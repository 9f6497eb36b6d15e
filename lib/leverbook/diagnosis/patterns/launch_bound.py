"""The GPU finishes kernels faster than the host launches them.

A graph removes the host's time between the first and the last kernel of each stretch that has no
blocking call. The loader, stalls and syncs stay outside it. Not a step that is a graph already,
nor idle time that a few long gaps hold.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.diagnosis.patterns.match import AdviceLimits, Match, Stake, count, counted, spent
from leverbook.traces import Change, ReplayedJob, ReplayedRank, Task

_KINDS = ("host_dispatch", "host_other")
_FEWEST_LAUNCHES = 8
# What launching a graph costs the host for each of its kernels.
_GRAPH_NS_A_KERNEL = 1_000


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    graph = rank.graph
    kernels = rank.is_compute & (graph.call >= 0)
    if not rank.has_gpu or not kernels.any():
        return None
    outside = rank.explained_host | rank.loader
    outside |= rank.gaps(graph.gap - graph.host_time_in(outside) >= limits.stall_ms * 1e6)
    ends_stretch = (graph.kind == Task.SYNC) | (graph.host_time_in(rank.loader) > 0)
    # Steps that were only inferred may be turns of a loop that one graph could hold.
    if not rank.trace.source.inferred_steps:
        ends_stretch |= graph.kind == Task.STEP_END
    # The kernels of one graph share a launch.
    is_launch = np.zeros(len(graph), bool)
    is_launch[np.flatnonzero(kernels)[np.unique(graph.call[kernels], return_index=True)[1]]] = True
    launches = pd.Series(is_launch).groupby(np.cumsum(ends_stretch))
    before, total = launches.cumsum().to_numpy(), launches.transform("sum").to_numpy()
    graphed = (
        (before - is_launch > 0) & ((before < total) | is_launch) & (total >= _FEWEST_LAUNCHES)
    )
    late = graphed & kernels & graph.held_by_host
    if not late.any():
        return None
    host_ns = np.where(graphed, graph.gap - graph.host_time_in(outside), 0)
    waits = rank.time_in(*_KINDS) - outside
    median_us = np.median(graph.length[kernels]) / 1e3
    launch_us = host_ns.sum() / (graphed & is_launch).sum() / 1e3
    replayed = graph.length[kernels & rank.called("Graph")].sum() / graph.length[kernels].sum()
    title, change, snippet = _remedy(rank, replayed > 0.5)
    return Match(
        title,
        f"The GPU waits for {count(rank, (late & is_launch).sum())} of its "
        f"{counted(rank, is_launch.sum(), 'launch', 'launches')}, and idles for "
        f"{spent(rank, waits.total)}. The median kernel takes {median_us:,.0f} µs, and the host "
        f"{launch_us:,.0f} µs a launch.",
        change,
        Stake(kinds=_KINDS),
        [
            # Capturing only the model leaves the loss and the optimizer to the host.
            Change(host_saved_ns=0.6 * host_ns),
            Change(host_saved_ns=host_ns - _GRAPH_NS_A_KERNEL, graphed=late),
            Change(host_saved_ns=host_ns, graphed=graphed & kernels),
        ],
        snippet,
        ["compile_graphs", "compile"] if snippet else [],
        tasks=late,
        where=rank.place_of(late, host_ns),
        at_most_ns=waits.total,
        is_steady=True,
    )


def _remedy(rank: ReplayedRank, has_graphs: bool) -> tuple[str, str, str | None]:
    title = f"Capture the step as a {'HIP' if rank.is_amd else 'CUDA'} graph"
    if rank.serves:
        change = (
            "Turn the server's graph capture on for this batch size: drop `--enforce-eager` (vLLM) "
            "or `--disable-cuda-graph` (SGLang), and raise the largest captured size."
        )
        return title, change, None
    if has_graphs:
        change = "Move the ops that still run one by one into the captured graph."
        return "Capture the rest of the step", change, None
    change = (
        'Compile with `mode="reduce-overhead"`, or capture the whole step with `torch.cuda.graph`. '
        "Both need fixed shapes; if yours vary, use a larger batch."
    )
    return title, change, 'model = torch.compile(model, mode="reduce-overhead")'
