"""Device memory is freed and allocated again all the time, and each free waits for the GPU.

Not the few slow calls with which libraries start up, nor a cache that only grows.
"""

from __future__ import annotations

import numpy as np

from leverbook.diagnosis.patterns.match import (
    AdviceLimits,
    Match,
    Stake,
    counted,
    spent,
    without_host_time,
)
from leverbook.traces import Change, Intervals, ReplayedJob, ReplayedRank, bounds, named

CALLS = r"^(cuda|hip)(Malloc|Free)$"
# With this many frees for each kernel, no tensor comes from the cache.
_UNCACHED_FREES_A_KERNEL = 0.2


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    calls = rank.trace.calls
    start, end = bounds(calls)
    chosen = named(calls, CALLS) & (rank.host_window.within(start, start + 1) > 0)
    frees = int((chosen & named(calls, "Free")).sum())
    if frees < 2 or not rank.is_compute.any() or not _recurs(rank, start[chosen], end[chosen]):
        return None
    time = Intervals.of(calls, chosen)
    api = "hip" if rank.is_amd else "cuda"
    if frees >= _UNCACHED_FREES_A_KERNEL * rank.is_compute.sum():
        variables = (
            "PYTORCH_NO_HIP_MEMORY_CACHING " * rank.is_amd + "PYTORCH_NO_CUDA_MEMORY_CACHING"
        )
        title, cause = "Turn the caching allocator back on", "every tensor goes to the driver"
        change = f"Unset `{variables.replace(' ', '` and `')}`, and use no custom allocator."
        snippet, levers = f"unset {variables}", ["caching_allocator"]
    else:
        title, cause = "Stop freeing device memory", "the allocator's cache is emptied and refilled"
        change = (
            "Remove `torch.cuda.empty_cache()` from the loop. If there is none, memory is full: "
            "use `expandable_segments`, or a smaller batch."
        )
        snippet = f"export PYTORCH_{api.upper()}_ALLOC_CONF=expandable_segments:True"
        levers = ["no_empty_cache", "expandable_segments"]
    dropped = Change(dropped=rank.called(CALLS))
    return Match(
        title,
        f"The GPU sits idle for {spent(rank, (time & rank.idle).total)} in `{api}Free` and "
        f"`{api}Malloc`, with {counted(rank, frees, 'free')}: {cause}.",
        change,
        Stake(inside=CALLS),
        [edit + dropped for edit in without_host_time(rank, time, 0.8, 1.0, 1.0)],
        snippet,
        levers,
        ops=[f"{api}Free", f"{api}Malloc"],
        where=rank.place_during(time & rank.idle),
        explains=rank.called(CALLS),
        explains_host=time,
    )


def _recurs(rank: ReplayedRank, start: np.ndarray, end: np.ndarray) -> bool:
    if rank.steps > 2:
        return bool((rank.steps_with(start) >= rank.steps / 2).any())
    is_late = start > np.quantile(rank.graph.issue[rank.is_compute], 0.6)
    return bool((end - start)[is_late].sum() >= 0.1 * (end - start).sum() and is_late.sum() > 3)
