"""Tell from the ranks' time-outs who kept them waiting."""

from __future__ import annotations

import re
from collections import defaultdict

from leverbook.runs.error_logs.scan import Event, is_default_group
from leverbook.runs.finding import Finding, Frame, minority, name_ranks, sentence, user_frame

RECORD_NEXT_TIME = (
    "Start the job with leverbook run, or set TORCH_FR_BUFFER_SIZE=2000 and "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1, to see where each rank was."
)
SAME_CALLS = "Make every rank call the same collectives in the same order, with equal sizes."
_UNEVEN = re.compile(r"ALLTOALL|SEND|RECV|COALESCED|^GATHER|^SCATTER")


def explain_timeouts(events: list[Event], world_size: int, is_size_stated: bool) -> Finding:
    """`events` holds at least one time-out."""
    timeouts = [event for event in events if event.kind in ("timeout", "absent")]
    # As it aborts, a rank repeats its time-out on a line that has no prefix.
    placed = {_call(event) for event in timeouts if event.rank is not None}
    timeouts = [e for e in timeouts if e.rank is not None or _call(e) not in placed - {None}]
    stacks = {e.rank: e.frames for e in events if e.kind in ("timeout", "status") and e.frames}
    statuses = {e.rank: e for e in reversed(events) if e.kind == "status" and e.rank is not None}
    groups: dict[str, dict[int, Event]] = defaultdict(dict)
    for event in timeouts:
        if event.rank is not None and "seq" in event.fields:
            groups[_group(event, statuses.get(event.rank))].setdefault(event.rank, event)
    for name, members in groups.items():
        if name and (finding := _mismatch(members, stacks)):
            return finding
    first = timeouts[0]
    waiting = {e.rank for e in events if e.kind in ("timeout", "echo", "absent")} - {None}
    call = "a collective"
    if "seq" in first.fields:
        call = f"{first.fields['op'].lower().strip('_')} number {first.fields['seq']}"
    where = user_frame(stacks.get(first.rank, []))
    call += f" at {where}" if where else ""
    ranks, reason = _late_ranks(timeouts, statuses, groups, waiting, world_size)
    if len(ranks) > 1 and any(e.kind == "stuck_watchdog" and e.rank in ranks for e in events):
        ranks, reason = [], "ranks whose watchdog got stuck could not say whether they waited too"
    if not reason:
        reason = "no rank in the log is missing, which points to the network or a GPU"
        if not is_size_stated:
            reason = f"the late rank is above {world_size - 1}, if the job had more ranks than that"
    if ranks:
        message = f"{name_ranks(ranks)} kept the others waiting in {call}: {reason}."
        remedy = f"Look for a branch, a slow read or a lock that only {name_ranks(ranks)} met. "
    else:
        who = name_ranks({event.rank for event in timeouts if event.rank is not None})
        message, remedy = f"{who} timed out in {call}, and {reason}.", ""
    excerpt = "\n".join(first.lines or [event.text for event in timeouts[:4]])
    remedy += RECORD_NEXT_TIME
    return Finding("hang", sentence(message), ranks, None, remedy, excerpt, basis="timeout")


def _call(event: Event) -> tuple[str, str | None] | None:
    return (event.fields["seq"], event.fields.get("group_rank")) if "seq" in event.fields else None


def _group(event: Event, status: Event | None) -> str:
    """Return a name that every member gives its group, or nothing if there is none."""
    label = event.fields.get("group") or (status.fields.get("group") if status else None)
    if label and not is_default_group(label):
        return label.partition("GUID ")[2]
    return "default" if event.fields.get("group_rank", str(event.rank)) == str(event.rank) else ""


def _mismatch(members: dict[int, Event], stacks: dict[int | None, list[Frame]]) -> Finding | None:
    calls: dict[str, dict[int, str]] = defaultdict(dict)
    for rank, event in members.items():
        op, size = event.fields["op"], event.fields.get("size")
        if op not in ("SEND", "RECV", "COALESCED"):
            sized = f" of {int(size):,} elements" if size and not _UNEVEN.search(op) else ""
            calls[event.fields["seq"]][rank] = op.lower().strip("_") + sized
    for number, by_rank in calls.items():
        if len(kinds := list(dict.fromkeys(by_rank.values()))) > 1:
            odd = minority(by_rank)
            sides = [[rank for rank in by_rank if by_rank[rank] == kind] for kind in kinds]
            sides = sorted(sides, key=len)[:4]
            told = "; ".join(f"{name_ranks(side)} called {by_rank[side[0]]}" for side in sides)
            excerpt = "\n".join(members[side[0]].text for side in sides)
            message = f"The ranks disagree in collective {number}: {told}."
            where = user_frame(stacks.get(odd[0], [])) if odd else None
            return Finding(
                "collective_mismatch", message, odd, where, SAME_CALLS, excerpt, basis="timeout"
            )
    return None


def _late_ranks(
    timeouts: list[Event],
    statuses: dict[int, Event],
    groups: dict[str, dict[int, Event]],
    waiting: set[int | None],
    world_size: int,
) -> tuple[list[int], str]:
    for event in timeouts:
        if event.kind == "absent":
            named = sorted({int(rank[:6]) for rank in re.findall(r"\d+", event.fields["ranks"])})
            return named, "the monitored barrier says so"
    behind, arrived = [], set(waiting)
    for rank, status in statuses.items():
        enqueued, completed = int(status.fields["enqueued"]), int(status.fields["completed"])
        members = groups.get(_group(status, status)) if _group(status, status) else None
        if rank in waiting or enqueued > completed >= 0:
            arrived.add(rank)
        elif members and enqueued < min(int(event.fields["seq"]) for event in members.values()):
            behind.append(rank)
    # A rank that is behind in one group may be waiting in another, where it has yet to time out.
    if behind and len(behind) <= max(1, len(arrived)):
        last = statuses[behind[0]].fields["enqueued"]
        return sorted(behind), f"the last that rank {behind[0]} issued was number {last}"
    silent = [rank for rank in range(world_size) if rank not in arrived]
    # The launcher may end a waiting rank before it reports, so only a few silent ones are evidence.
    is_placed = all(event.rank is not None for event in timeouts)
    if silent and is_placed and (len(silent) == 1 or 3 * len(silent) <= len(arrived)):
        return silent, "every other rank reported that it was waiting"
    if silent or not is_placed:
        return [], "too few ranks reported to tell which one was late"
    numbers = {rank: int(e.fields["seq"]) for rank, e in groups.get("default", {}).items()}
    odd = minority(numbers) if numbers and len(groups) == 1 else []
    if odd and max(numbers[rank] for rank in odd) < max(numbers.values()):
        return odd, f"rank {odd[0]} never finished number {numbers[odd[0]]}, which others did"
    return [], ""
