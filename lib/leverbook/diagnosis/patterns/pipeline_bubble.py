"""Pipeline stages wait while the pipeline fills and drains. That is not the network's doing.

Twice as many micro-batches of half the size, or two interleaved chunks a stage, fill and drain
twice as fast. So the replay shortens each stage's first and last piece of work, and the saving
is less than half of what the busiest stage waits, as smaller pieces run less efficiently.
"""

from __future__ import annotations

import numpy as np

from leverbook.diagnosis.patterns.match import AdviceLimits, Match, Stake, a_step, shortened
from leverbook.traces import ReplayedJob, ReplayedRank

_MOST_SAVED = 0.4


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    if not job.is_pipeline or len(job.ranks) < 2:
        return None
    graph = rank.graph
    is_message = np.zeros(len(graph), bool)
    is_message[rank.collectives.index[rank.collectives["in_pipeline"]]] = True
    piece = np.cumsum(is_message)
    outer = np.zeros(len(graph), bool)
    for step in range(rank.steps):
        work = rank.is_compute & (graph.step == step)
        lengths = np.bincount(piece[work], graph.length[work], 1)
        if len(pieces := np.flatnonzero(lengths > lengths.max() / 10)):
            outer |= work & np.isin(piece, pieces[[0, -1]])
    bubble_ns = min(stage.time_in("straggler").total for stage in job.ranks)
    return Match(
        "Shrink the pipeline's bubbles",
        f"Even the busiest stage waits {a_step(rank, bubble_ns)} while the "
        "pipeline fills and drains. A faster network would not help.",
        "Use twice as many micro-batches, or an interleaved schedule with two chunks a stage "
        "(`--num-layers-per-virtual-pipeline-stage` in Megatron-LM).",
        Stake(kinds=("straggler",)),
        shortened(outer, 0.8, 0.5, 0.5),
        ops=["nccl:send", "nccl:recv"],
        at_most_ns=bubble_ns * _MOST_SAVED,
    )
