"""Name the ranks that hold up a job, from the waits among them and their stacks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from leverbook.postmortem.flight_recorder import Call, Group
from leverbook.postmortem.stacks import Stack, is_communicating
from leverbook.postmortem.waits import Waits
from leverbook.runs import (
    RECORD_NEXT_TIME,
    SAME_CALLS,
    Finding,
    minority,
    name_ranks,
    sentence,
    user_frame,
)

# A mismatch further back than this, which every rank got past, did not stop the job.
RECENT_CALLS = 16
# One call that peers finished can be cut short by a third rank. Two cannot.
STALE_CALLS = 2


@dataclass(frozen=True)
class Hang:
    """A finding, with the call that it is about."""

    finding: Finding
    call: Call | None = None
    # Ranks that may be to blame, where the evidence cannot tell.
    suspects: list[int] = field(default_factory=list)


def find_hang(waits: Waits, stacks: Mapping[int, Stack]) -> Hang:
    """Return what the dumps and stacks show: a mismatch, a hang, nothing, or too little."""
    return (
        _mismatch(waits)
        or _follow_waits(waits, stacks)
        or _from_stacks(waits, stacks)
        or _nobody_waits(waits)
    )


def ranks_off_pattern(waits: Waits, calls: Mapping[int, Call]) -> list[int]:
    """Return the ranks that broke their pattern of calls, if all the others kept theirs."""
    departs = {rank: waits.departs_from_habit(rank, call) for rank, call in calls.items()}
    is_clear = set(departs.values()) == {True, False}
    return sorted(rank for rank in departs if departs[rank]) if is_clear else []


def describe(call: Call, waits: Waits) -> str:
    number = "" if call.number is None else f" number {call.number:,}"
    at = f" at {call.op.where}" if call.op.where else ""
    return f"{call.op.name}{number} of {waits.label(call.group)}{at}"


def _mismatch(waits: Waits) -> Hang | None:
    recent = {
        (call.group, call.number)
        for dump in waits.dumps.values()
        for index, call in enumerate(reversed(dump.calls))
        if call.number is not None and (index < RECENT_CALLS or not call.is_finished)
    }
    matched: dict[tuple[Group, int | None], dict[int, Call]] = defaultdict(dict)
    for rank, dump in waits.dumps.items():
        for call in dump.calls:
            if (call.group, call.number) in recent:
                matched[call.group, call.number].setdefault(rank, call)
    differing = [c for c in matched.values() if len({call.op[:2] for call in c.values()}) > 1]
    if not differing:
        return None
    calls = min(differing, key=lambda found: min((c.time_ns, c.number) for c in found.values()))
    signatures = {rank: call.op.signature for rank, call in calls.items()}
    odd = minority(signatures) or ranks_off_pattern(waits, calls)
    sides = defaultdict(list)
    for rank, signature in signatures.items():
        sides[signature].append(rank)
    ordered = sorted(sides.values(), key=lambda ranks: (ranks[0] not in odd, len(ranks)))
    told = []
    for ranks in [*ordered[:-1][:3], ordered[-1]]:
        op = calls[ranks[0]].op
        at = f" at {op.where}" if op.where else ""
        told.append(f"{name_ranks(ranks)} called {op.signature}{at}")
    call = calls[ordered[0][0]]
    message = (
        f"{sentence(', '.join(told[:-1]))}, but {told[-1]}, as collective {call.number:,} of "
        f"{waits.label(call.group)}." + ("" if odd else " The dumps do not show which is right.")
    )
    finding = Finding("collective_mismatch", message, odd, call.op.where, SAME_CALLS, basis="dumps")
    return Hang(finding, call, [] if odd else sorted(calls))


def _follow_waits(waits: Waits, stacks: Mapping[int, Stack]) -> Hang | None:
    if not waits.pending:
        return None
    # The earliest call of each kind for which each rank is awaited.
    needs: dict[int, Call] = {}
    distinct = {
        (call.group, call.number, call.peer): call
        for calls in waits.pending.values()
        for call in {(call.group, call.peer): call for call in reversed(calls)}.values()
    }
    calls = sorted(distinct.values(), key=lambda call: (call.number is None, call.time_ns))
    for call in calls:
        for rank in waits.awaited(call):
            needs.setdefault(rank, call)
    failed = [rank for rank, stale in waits.stale.items() if len(stale) >= STALE_CALLS]
    failed = failed if 2 * len(failed) <= len(waits.dumps) else []
    is_unlisted = not all(waits.knows_members(call.group) for call in calls)
    free = [
        rank
        for rank in waits.dumps
        if rank not in waits.pending and not is_communicating(stacks.get(rank, ()))
    ]
    absent = [rank for rank in free if rank in needs]
    # A rank that left a stack and no dump holds the GIL, or it would have written one.
    dumpless = [rank for rank in waits.missing if rank in needs]
    dumpless = [rank for rank in dumpless if not is_communicating(stacks.get(rank, ()))]
    clear = [rank for rank in absent if rank not in waits.stale]
    clear += [rank for rank in dumpless if rank in stacks]
    ranks = sorted({*failed, *clear}) or absent
    unsure = [r for r in ranks if r not in stacks and waits.dumps[r].has_unrecorded_calls]
    if unsure and len(ranks) > 1:
        return _undecided(waits, calls[0], ranks, "may be waiting in a send or a receive")
    if not ranks and (stuck := _entered_by_all(waits)):
        return _never_ended(waits, *stuck)
    if not ranks and dumpless:
        if not _is_scattered(waits.missing, waits.world_size):
            return _undecided(waits, calls[0], dumpless, "left no dump, and may be waiting too")
        # A rank whose log shows that it waited too is not dead: its dump was lost.
        if not (ranks := [rank for rank in dumpless if rank not in waits.gave_up]):
            return _lost_trail(waits, calls[0], dumpless)
    if not ranks and is_unlisted and len(free) == 1:
        ranks = free
    if not ranks:
        return _deadlock(waits, stacks, calls[0])
    call = next((needs[rank] for rank in ranks if rank in needs), calls[0])
    return _blame(waits, stacks, ranks, call, failed)


def _entered_by_all(waits: Waits) -> tuple[Call, list[int]] | None:
    """Return a call that is the next for all its ranks, and so waits for none; and those ranks."""
    heads = {rank: calls[0] for rank, calls in waits.pending.items()}
    counts = Counter(call[:2] for call in heads.values())
    for rank, call in heads.items():
        if not waits.knows_members(call.group) or waits.stale:
            continue
        if call.number is not None and counts[call[:2]] == len(waits.members(call.group)):
            return call, list(waits.members(call.group))
        for peer in waits.awaited(call) if call.number is None else []:
            other = heads.get(peer)
            is_paired = other and other[:2] == call[:2] and waits.awaited(other) == [rank]
            if other and is_paired and other.op.name[:4] != call.op.name[:4]:
                return call, [rank, peer]
    return None


def _never_ended(waits: Waits, call: Call, ranks: list[int]) -> Hang:
    message = (
        f"{sentence(name_ranks(ranks))} entered {describe(call, waits)}, and it never ended. "
        "No rank was late for it, which points to one of their GPUs or the network between them."
    )
    remedy = "Run again with NCCL_DEBUG=WARN, and test the nodes: leverbook fingerprint --health."
    if call.number is None:
        remedy = f"Check that the send and the receive have one size. {remedy}"
    return Hang(Finding("hang", message, [], None, remedy, basis="dumps"), call)


def _is_scattered(missing: list[int], world_size: int) -> bool:
    """Many missing dumps, or a row of them, more likely lie on a node's own disk."""
    has_row = any(rank + 1 in missing for rank in missing[:64])
    return len(missing) == 1 or (8 * len(missing) <= world_size and not has_row)


def _undecided(waits: Waits, call: Call, suspects: list[int], why: str) -> Hang:
    message = (
        f"{sentence(name_ranks(_waiting_in(waits, call)))} waited in {describe(call, waits)}. "
        f"The late rank is among {name_ranks(suspects)}, each of which {why}."
    )
    remedy = f"Gather the dumps of every node. {RECORD_NEXT_TIME}"
    return Hang(Finding("hang", message, [], None, remedy, basis="dumps"), call, suspects)


def _lost_trail(waits: Waits, call: Call, lost: list[int]) -> Hang:
    message = (
        f"{sentence(name_ranks(_waiting_in(waits, call)))} waited in {describe(call, waits)}. "
        f"The log shows {name_ranks(lost)} waiting too, but no dump says for whom."
    )
    remedy = f"Find the dump of {name_ranks(lost)}, which may lie on its node's own disk."
    return Hang(Finding("hang", message, [], None, remedy, basis="dumps"), call)


def _waiting_in(waits: Waits, call: Call) -> list[int]:
    key = (call.group, call.number, call.peer)
    return [
        rank
        for rank, calls in waits.pending.items()
        if any((c.group, c.number, c.peer) == key for c in calls)
    ]


def _blame(
    waits: Waits, stacks: Mapping[int, Stack], ranks: list[int], call: Call, failed: list[int]
) -> Hang:
    first = next((rank for rank in ranks if rank in waits.awaited(call)), ranks[0])
    dump, waiting = waits.dumps.get(first), _waiting_in(waits, call)
    waiting = sorted(set(waiting) - set(ranks)) or waiting
    where = user_frame(stacks.get(first, ()))
    # A dead rank and a lost dump leave the same files.
    is_inferred = not dump and first not in stacks
    probably = "probably " if is_inferred else ""
    who = (
        name_ranks(ranks)
        if len(ranks) == 1
        else f"{name_ranks(ranks)} {probably}held up the job. Rank {first}"
    )
    message = f"{sentence(who)} {probably}never reached {describe(call, waits)}, "
    message += f"where {name_ranks(waiting)} waited."
    remedy = f"Look for a branch, a slow read or a lock that only {name_ranks(ranks)} met."
    if first in failed:
        message += " Its GPU stopped: calls that its peers finished never ended there."
        remedy = (
            f"Look for a GPU error in the log of {name_ranks(failed)}, and in the node's dmesg."
        )
    elif dump and dump.process.reason == "exited" and first not in stacks:
        message += " It had already ended, having made fewer calls than the others."
        remedy = (
            "Give every rank the same number of batches, and put no collective or backward pass "
            "behind a condition that differs between ranks."
        )
    elif where:
        message += f" It was at {where}."
    elif not dump:
        message += (
            " It left no dump, as a rank that is dead, stopped or stuck does. If its dump was "
            "only lost, the fault may lie with another rank, its GPU or the network."
        )
        remedy = (
            f"Look for the dump of {name_ranks(ranks)} on its node's own disk. If there is none, "
            "read the end of its log, and its node's dmesg."
        )
    elif dump.calls and dump.calls[-1].op.where:
        message += f" Its last call was {describe(dump.calls[-1], waits)}."
    if (
        dump
        and waiting
        and (skipped := _first_divergence(dump.calls, waits.dumps[waiting[0]].calls))
    ):
        message += f" It fell out of step at {describe(skipped, waits)}, which it did not call."
        where = where or skipped.op.where
    if others := len(set(waits.pending) - {*waiting, *ranks}):
        message += f" As a result, {others:,} more waited in other calls."
    where = where or call.op.where
    basis = "missing_dump" if is_inferred else "dumps"
    return Hang(Finding("hang", message, ranks, where, remedy, basis=basis), call)


def _first_divergence(own: list[Call], peers: list[Call]) -> Call | None:
    """Return the peer's first call whose number this rank used on another line."""
    sites = {call[:2]: call.op.where for call in own if call.number is not None}
    shared = [call for call in peers if call.op.where and sites.get(call[:2])]
    agreed = set()
    for call in shared:
        if sites[call[:2]] == call.op.where:
            agreed.add(call.op.where)
        elif call.op.where in agreed:
            return call
    return None


def _deadlock(waits: Waits, stacks: Mapping[int, Stack], call: Call) -> Hang:
    heads = {rank: calls[0] for rank, calls in waits.pending.items()}
    places = Counter((head.group, head.number) for head in heads.values())
    if not any(map(waits.awaited, heads.values())):
        if lagging := [rank for rank in waits.stale if rank not in waits.pending]:
            return _blame(waits, stacks, lagging, call, lagging)
        return _never_ended(waits, call, _waiting_in(waits, call))
    odd = ranks_off_pattern(waits, heads)
    told = []
    for place, _ in places.most_common(4):
        ranks = [rank for rank, head in heads.items() if (head.group, head.number) == place]
        told.append(f"{name_ranks(ranks)} in {describe(heads[ranks[0]], waits)}")
    message = f"The ranks wait for each other: {'; '.join(told)}."
    if odd:
        message += f" {sentence(name_ranks(odd))} left the order of the earlier steps."
    where = heads[odd[0]].op.where if odd else None
    return Hang(Finding("hang", message, odd, where, SAME_CALLS, basis="dumps"), call)


def _from_stacks(waits: Waits, stacks: Mapping[int, Stack]) -> Hang | None:
    """For calls that leave no entry, such as gloo's sends and receives."""
    inside = [rank for rank, stack in stacks.items() if is_communicating(stack)]
    if not inside:
        return None
    world_size = max(waits.world_size, max(stacks) + 1)
    outside = sorted(set(range(world_size)) - set(inside))
    outside = [rank for rank in outside if rank in stacks] or outside
    at = user_frame(stacks[inside[0]])
    message = f"{sentence(name_ranks(inside))} waited inside torch.distributed"
    message += f", rank {inside[0]} at {at}." if at else "."
    if not outside or (len(outside) > 1 and len(outside) >= len(inside)):
        message += " The stacks do not show for whom."
        return Hang(Finding("hang", message, [], None, RECORD_NEXT_TIME, basis="stacks"))
    where = user_frame(stacks.get(outside[0], ()))
    message += f" {sentence(name_ranks(outside))} never joined"
    message += f": rank {outside[0]} was at {where}." if where else "."
    remedy = f"Look for a branch, a slow read or a lock that only {name_ranks(outside)} met."
    return Hang(Finding("hang", message, outside, where or at, remedy, basis="stacks"))


def _nobody_waits(waits: Waits) -> Hang:
    dumps, remedy = waits.dumps.values(), RECORD_NEXT_TIME
    if not any(dump.calls or dump.counts for dump in dumps):
        reason = "no collective was recorded"
    elif waits.missing:
        reason = f"there is no dump of {name_ranks(waits.missing)}"
        remedy = "Gather the dumps of every node, and give the job's log too."
    elif any(dump.has_unrecorded_calls for dump in dumps):
        reason = "gloo does not record the job's sends and receives"
    elif len({frozenset(dump.counts.values()) for dump in dumps}) > 1 and not any(
        dump.calls for dump in dumps
    ):
        reason = "they hold no calls to compare"
    else:
        message = (
            f"Nothing is stuck: all {len(dumps):,} ranks finished every collective they began."
        )
        return Hang(Finding("none", message, basis="dumps"))
    message = f"The dumps show no rank waiting, but {reason}."
    return Hang(Finding("unknown", message, remedy=remedy, basis="dumps"), None, waits.missing)
