"""Copies from or to pinned memory run on their own, where a second stream could hide them."""

from __future__ import annotations

from leverbook.diagnosis.patterns.match import AdviceLimits, Match, Stake, a_step, shortened
from leverbook.diagnosis.patterns.pageable_copy import host_copies
from leverbook.traces import ReplayedJob, ReplayedRank


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    copies = host_copies(rank)
    if not copies.any() or not rank.is_compute.any():
        return None
    exposed_ns = (rank.time_in("transfer") & rank.spans(copies)).total
    return Match(
        "Overlap host copies with compute",
        f"Copies between host and GPU take {a_step(rank, exposed_ns)} with no kernel beside them.",
        "Copy the next batch on a stream of its own while this one computes, with "
        "`non_blocking=True`, and send it in its smallest type.",
        Stake(kinds=("transfer",)),
        shortened(copies, 0.5, 0.1, 0),
        "with torch.cuda.stream(copy_stream): upcoming = upcoming.to(device, non_blocking=True)",
        tasks=copies,
        explains=copies,
        at_most_ns=exposed_ns,
    )
