"""The GPU, or the training loop, waits for the next batch.

Not a loader whose time is hidden behind GPU work, nor one that is slow for its first batch alone.
"""

from __future__ import annotations

import math

import numpy as np

from leverbook.diagnosis.patterns.match import AdviceLimits, Match, Stake, a_step, without_host_time
from leverbook.traces import Intervals, ReplayedJob, ReplayedRank

_MOST_WORKERS = 16
# Workers that are waited for this much of the time set the pace: a quicker step only waits longer.
_PACING_SHARE = 0.2


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    waits = rank.loader & rank.host_window
    lengths = rank.loader.end - rank.loader.start
    if len(lengths) > 2 and lengths[0] > 10 * lengths[1:].max():
        waits -= Intervals(rank.loader.start[:1], rank.loader.end[:1])
    if not (waited_ns := rank.idle_during(waits).total):
        return None
    who = "The GPU sits idle" if rank.has_gpu else "The loop waits"
    pinned = ", pin_memory=True" if rank.has_gpu else ""
    # Workers keep up once together they make a batch in what is left of the step.
    rest_ns = max(rank.window.total - waited_ns, 1)
    workers = int(np.clip(2 * math.ceil(0.75 * waits.total / rest_ns), 4, _MOST_WORKERS))
    snippet = f"DataLoader(dataset, num_workers={workers}, persistent_workers=True{pinned})"
    ops = [name for name in rank.trace.annotations["name"].cat.categories if "(DataLoader)" in name]
    title, saved = "Load batches in parallel", (0.7, 0.95, 1.0)
    has_workers = bool(rank.notes("_MultiProcessing").total)
    longer = np.maximum(waits.end - waits.start - limits.handover_ms * 1e6, 0)
    is_starved = has_workers and longer.sum() > waits.total / 4
    if has_workers and not is_starved:
        title, saved = "Make handing over a batch cheaper", (0.1, 0.5, 0.9)
        cause, snippet = "its workers keep up, but receiving each batch takes time", ""
        change = "Use larger batches with fewer tensors, or keep a small data set in one tensor"
        change += " on the GPU. `pin_memory=True` receives them on a thread." if pinned else "."
        levers = ["loader_pinned"] * rank.has_gpu
    elif is_starved:
        title = "Load batches faster"
        factor = min(math.ceil(rank.window.total / rest_ns), 8)
        cause, snippet = "its workers do not keep up", ""
        change = (
            f"Multiply the DataLoader's `num_workers` by {factor} if cores are free. If not, "
            "decode and resize the samples ahead of time, or move them to local storage."
        )
        levers = ["loader_workers_8", "loader_prefetch_4", "loader_persistent"]
    elif rank.notes("_SingleProcess").total:
        cause = "the training process loads each batch itself"
        change = f"Load in the background: give the DataLoader `num_workers={workers}`."
        levers = ["loader_workers_4", "loader_workers_8"][:: 1 if workers <= 4 else -1]
    else:
        cause = "the batches come from an iterable that the loop waits on"
        change = f"Wrap the iterable in a DataLoader with `num_workers={workers}`, or prefetch it."
        levers = []
    return Match(
        title,
        f"{who} for {a_step(rank, waited_ns)} until a batch arrives: {cause}.",
        change,
        Stake(kinds=("dataloader",)),
        # Handing a batch over still costs something, and workers compete for the cores.
        without_host_time(rank, waits, *saved),
        snippet or None,
        levers,
        ops=ops,
        where=rank.place_during(rank.idle_during(waits)),
        explains_host=rank.loader,
        at_most_ns=waited_ns,
        sets_pace=is_starved and waited_ns > _PACING_SHARE * rank.window.total,
    )
