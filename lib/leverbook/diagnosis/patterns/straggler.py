"""Ranks wait in collectives for one that is late, or for whichever has most work in a step.

The replay gives the late rank the others' time for compute, for its loader and for its host, step
by step. A pipeline's slow stage shares its work out instead. A rank that only entered the
recording late has no such excess, and so gets no saving.
"""

from __future__ import annotations

import numpy as np

from leverbook.diagnosis import wording
from leverbook.diagnosis.patterns.match import AdviceLimits, Match, Stake
from leverbook.traces import Change, ReplayedJob, ReplayedRank


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    late = job.straggler
    if len(job.ranks) < 2:
        return None
    blamed = {late.rank, *late.late_with} if late else set()
    if late and late.whole_host:
        blamed |= {peer.summary.rank for peer in job.ranks if peer.summary.host == late.host}
    peers = [peer for peer in job.ranks if peer.summary.rank not in blamed] or job.ranks
    if late and late.twins:
        peers = [peer for peer in peers if peer.summary.rank in late.twins] or peers
    usual = np.median([peer.own_ns_by_step for peer in peers], axis=0)
    if late and not late.is_stage:
        is_late = rank.summary.rank in blamed
        edits = [_towards(rank, usual, part * is_late) for part in (0.6, 1.0, 1.0)]
    elif job.is_pipeline:
        kept = job.even_work[job.ranks.index(rank)]
        edits = [Change(1 + (kept - 1) * part) for part in (0.4, 0.9, 1.0)]
    else:
        shared_out = usual.copy()
        shared_out[0] = np.mean([peer.own_ns_by_step[0] for peer in job.ranks], axis=0)
        edits = [_towards(rank, *aim) for aim in ((shared_out, 0.4), (shared_out, 0.9), (usual, 1))]
    title, finding, change = wording.straggler(job.recording, job.matched, late)
    return Match(
        title,
        finding,
        change,
        Stake(kinds=("straggler",)),
        edits,
        ops=[late.place.partition(" at ")[0]] if late and late.place else [],
        where=f"rank {late.rank}{f', {late.place}' if late.place else ''}" if late else None,
        at_most_ns=rank.time_in("straggler").total,
        rank=late.rank if late else None,
    )


def _towards(rank: ReplayedRank, target: np.ndarray, how_far: float) -> Change:
    step, parts, own = rank.graph.step, rank.own_ns, np.maximum(rank.own_ns_by_step, 1)
    excess = how_far * (own - target)
    shares = excess / own
    saved = parts[1] * np.maximum(shares[1], 0)[step]
    # One long pause that holds a step's excess is its cause; otherwise all of the host is slow.
    for number in np.flatnonzero(excess[2] > 0):
        gaps = parts[2] * (step == number)
        if gaps.max() >= 0.8 * excess[2, number]:
            saved[gaps.argmax()] += excess[2, number]
        else:
            saved += gaps * shares[2, number]
    return Change(np.where(rank.is_communication, 1, 1 - shares[0][step]), saved)
