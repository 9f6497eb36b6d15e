"""Waiting for other ranks, derived again by queueing each rank's collectives side by side."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from leverbook.recheck.events import Events
from leverbook.recheck.links import owners_of
from leverbook.recheck.sweep import Spans

_NAMES_A_COLLECTIVE = re.compile(
    "reduce|gather|scatter|all_?to_?all|broadcast|barrier|send|recv", re.I
)


class Collective(NamedTuple):
    group: tuple[str, ...]
    # Equal on every rank for the same sequence of collectives; None if there can be no match.
    queue: tuple[object, ...] | None
    start: int
    end: int
    # For a send or a receive, its recorded size.
    sent: str | None = None


def list_collectives(
    events: Events, rows: np.ndarray, launch: np.ndarray, op: np.ndarray, steps: np.ndarray
) -> list[Collective]:
    calls = launch[rows]
    note = owners_of(events, events.where("note", "^nccl:"), np.unique(calls[calls >= 0]))
    step_starts = events.start[steps].tolist()
    collectives = []
    for row in rows[np.argsort(events.start[rows], kind="stable")].tolist():
        call = launch[row]
        labels = [events.of(source) for source in (note[call], row, op[call]) if source >= 0]
        account = next((label.collective for label in labels if label.collective), None)
        names = [*(account or ())[:1], *(label.name for label in labels if label.role != "op")]
        bare = (
            name.replace("(anonymous namespace)", "").partition("(")[0].partition("<")[0]
            for name in names
        )
        name = next(filter(_NAMES_A_COLLECTIVE.search, bare), "").lower().replace("_", "")
        begun = bisect_right(step_starts, events.start[call]) if call >= 0 else 0
        in_step = begun and events.start[call] <= events.end[steps[-1]]
        size = account[1] if account else labels[0].arguments
        queue: tuple[object, ...] | None = (
            events.of(steps[begun - 1]).name if in_step else None,
            name,
            size if "allreduce" in name or "broadcast" in name else None,
        )
        if "send" in name or "recv" in name or not (in_step if len(steps) else name):
            queue = None
        sent = None
        if "send" in name or "recv" in name:
            sent = _size_sent(account, labels[0].arguments)
        times = int(events.start[row]), int(events.end[row])
        collectives.append(Collective((account or ())[2:], queue, *times, sent))
    return collectives


def _size_sent(account: tuple[str, ...] | None, arguments: bytes | None) -> str | None:
    if account and account[1].isdecimal():
        return account[1]
    sizes = re.match(rb"\[\s*\[\s*\[\s*\d[\d,\s]*", arguments or b"")
    return sizes[0].decode() if sizes else None


def _pipeline_waits(collectives: list[Collective]) -> list[tuple[int, int]]:
    """A send or a receive waits until it has only the shortest time of its size left."""
    messages = [c for c in collectives if c.sent]
    shortest = {c.sent: c.end - c.start for c in sorted(messages, key=lambda c: c.start - c.end)}
    return [(c.start, c.end - shortest[c.sent]) for c in messages]


def find_waiting(by_rank: Mapping[int, list[Collective]]) -> tuple[dict[int, Spans], Counter[int]]:
    """Return when each rank waited, and how much waiting each caused by being among the last."""
    members: defaultdict[object, set[int]] = defaultdict(set)
    queues: defaultdict[tuple[object, object], dict[int, list[Collective]]] = defaultdict(dict)
    for rank, collectives in by_rank.items():
        for collective in collectives:
            members[collective.group].add(rank)
            if collective.queue:
                queues[collective.group, collective.queue].setdefault(rank, []).append(collective)
    waits: dict[int, list[tuple[int, int]]] = {rank: [] for rank in by_rank}
    caused: Counter[int] = Counter()
    for (group, _), queue in queues.items():
        if queue.keys() != members[group] or len({len(line) for line in queue.values()}) > 1:
            continue
        for together in zip(*queue.values(), strict=True):
            # Counting back from the common end, the last to arrive starts the transfer.
            arrivals = {rank: c.start - c.end for rank, c in zip(queue, together, strict=True)}
            first, last = min(arrivals.values()), max(arrivals.values())
            for rank, collective in zip(queue, together, strict=True):
                waits[rank].append((collective.start, collective.end + last))
            late = [rank for rank, at in arrivals.items() if 10 * (last - at) <= last - first]
            waited = last * len(arrivals) - sum(arrivals.values())
            caused.update(dict.fromkeys(late, waited // len(late)))
    bubbles = {rank: _pipeline_waits(collectives) for rank, collectives in by_rank.items()}
    if sum(map(bool, bubbles.values())) > 1:
        waits = {rank: spans + bubbles[rank] for rank, spans in waits.items()}
    tables = {rank: np.array(pairs, np.int64).reshape(-1, 2) for rank, pairs in waits.items()}
    return {rank: (table[:, 0], table[:, 1]) for rank, table in tables.items()}, caused
