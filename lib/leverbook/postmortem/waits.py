"""Match the ranks' calls by group and number, and work out who waits for whom."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import pairwise

from leverbook.postmortem.flight_recorder import Call, Dump, Group

# A rank can finish one of these before the others have begun it.
_ROOTED = re.compile(r"(broadcast|reduce|gather|scatter)(_oop)?$")


def _tell_groups_apart(dumps: dict[int, Dump]) -> dict[int, Dump]:
    """`split_group` gives all its parts one name, so add each part's first rank to it."""
    firsts: dict[str, set[int]] = defaultdict(set)
    for dump in dumps.values():
        for name, ranks in dump.members.items():
            firsts[name].update(ranks[:1])
    if not (shared := {name for name, found in firsts.items() if len(found) > 1}):
        return dumps
    return {
        rank: dump.with_groups_renamed(
            {n: f"{n}/{ranks[0]}" for n, ranks in dump.members.items() if n in shared and ranks}
        )
        for rank, dump in dumps.items()
    }


class Waits:
    """The state of every group at the time of the dumps.

    `gave_up` holds the ranks that are known to have raised an error inside a collective.
    """

    def __init__(
        self, dumps: Mapping[int, Dump], world_size: int = 0, gave_up: Collection[int] = ()
    ) -> None:
        self.dumps = _tell_groups_apart(dict(sorted(dumps.items())))
        self.gave_up = set(gave_up)
        self.descriptions: dict[str, str] = {}
        self._listed: dict[str, tuple[int, ...]] = {}
        self._seen: dict[Group, list[int]] = defaultdict(list)
        self._passed: dict[Group, int] = defaultdict(int)
        self._slowest: dict[Group, int] = {}
        for rank, dump in self.dumps.items():
            self.descriptions |= {name: text for name, text in dump.descriptions.items() if text}
            self._listed |= {name: ranks for name, ranks in dump.members.items() if ranks}
            for group in dump.ids:
                self._seen[group].append(rank)
            for group, number in dump.issued.items():
                self._passed[group] = max(self._passed[group], dump.passed[group])
                self._slowest[group] = min(self._slowest.get(group, number), number)
        self.world_size = self._count_ranks(world_size)
        self.missing = [rank for rank in range(self.world_size) if rank not in self.dumps]
        self._take_counts_of_idle_members()
        # The calls that each rank cannot get past, and those that only it has not seen end.
        self.pending: dict[int, list[Call]] = {}
        self.stale: dict[int, list[Call]] = {}
        for rank, dump in self.dumps.items():
            self._sort_calls(rank, dump, rank in gave_up)

    def is_default(self, group: Group) -> bool:
        return group.name == "0" or self.descriptions.get(group.name) == "default_pg"

    def knows_members(self, group: Group) -> bool:
        return self.is_default(group) or group.name in self._listed

    def members(self, group: Group) -> Collection[int]:
        if self.is_default(group):
            return range(self.world_size)
        return self._listed.get(group.name) or self._seen[group]

    def label(self, group: Group) -> str:
        if self.is_default(group):
            return "the default group"
        description = self.descriptions.get(group.name, "undefined")
        return f"group {group.name:.12}" + (
            "" if description == "undefined" else f" ({description})"
        )

    def awaited(self, call: Call) -> list[int]:
        """Return the ranks that a call still needs, or may."""
        members = self.members(call.group)
        if call.number is None:
            if call.peer is None or not self.knows_members(call.group):
                return []
            return list(members)[call.peer : call.peer + 1]
        unplaced = [] if self.knows_members(call.group) else self.missing
        absent = [rank for rank in members if not self.has_issued(rank, call)]
        return sorted({*absent, *unplaced})

    def has_issued(self, rank: int, call: Call) -> bool:
        dump = self.dumps.get(rank)
        return dump is not None and dump.issued.get(call.group, -1) >= (call.number or 0)

    def departs_from_habit(self, rank: int, call: Call) -> bool | None:
        """Whether the rank made another call at this point of earlier steps. None if unknown."""
        calls = self.dumps[rank].calls
        steps = [(earlier.group, earlier.op) for earlier in calls[: calls.index(call) + 1]]
        if len(steps) < 4:
            return None
        followers = [after for before, after in pairwise(steps[:-1]) if before == steps[-2]]
        if steps[-1] in followers:
            return False
        return True if len(followers) >= 2 and len(set(followers)) < len(followers) else None

    def _count_ranks(self, stated: int) -> int:
        stated = max(
            stated,
            *(dump.process.world_size for dump in self.dumps.values()),
            *(max(ranks) + 1 for ranks in self._listed.values()),
            0,
        )
        seen = max(self.dumps, default=-1) + 1
        if stated or seen > len(self.dumps):
            return max(stated, seen)
        # gloo does not list its groups. One that is smaller than its like has lost the last ranks.
        sizes = defaultdict(list)
        for group, ranks in self._seen.items():
            if not self.is_default(group):
                sizes[self.descriptions.get(group.name)].append(len(ranks))
        return seen + any(found.count(1) == 1 and set(found) == {1, 2} for found in sizes.values())

    def _take_counts_of_idle_members(self) -> None:
        """A dump of unfinished calls only shows in its counts that the rank finished the rest."""
        for group, ranks in self._seen.items():
            active = self.dumps[ranks[0]]
            key, issued = active.ids[group], active.issued.get(group)
            if issued is None or active.counts.get(key, (None,))[0] != issued:
                continue
            for rank in self.members(group):
                idle = self.dumps.get(rank)
                if idle and key not in idle.ids.values() and set(idle.counts) == set(active.counts):
                    enqueued, completed = idle.counts[key]
                    if enqueued == completed == issued:
                        self._passed[group] = max(self._passed[group], completed)

    def _sort_calls(self, rank: int, dump: Dump, gave_up: bool) -> None:
        pending, stale = [], []
        for call in dump.calls:
            is_short = call.number is not None and call.number > self._slowest[call.group]
            if call.is_finished:
                # gloo also retires a collective that timed out or lost a peer.
                if call is dump.calls[-1] and (is_short or gave_up):
                    pending.append(call)
            elif call.number is None or is_short or call.number > self._passed[call.group]:
                pending.append(call)
            elif call.group.backend == "gloo":
                if self.missing or gave_up:
                    pending.append(call)
            elif not _ROOTED.match(call.op.name):
                stale.append(call)
        if pending:
            self.pending[rank] = pending
        if stale:
            self.stale[rank] = stale
