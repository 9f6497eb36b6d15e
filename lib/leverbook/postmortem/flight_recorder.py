"""Read one rank's flight-recorder dump, and keep the calls that can explain a hang."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from leverbook.files import check_format
from leverbook.postmortem.loading import StackCache, damaged, read_frames
from leverbook.runs import MAX_RANKS, Frame, user_frame

# Of each rank, this many of the last calls are kept, and as many of the oldest unfinished ones.
MAX_CALLS_KEPT = 200
Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]
_Count = Annotated[int, msgspec.Meta(ge=-1, le=2**63 - 1)]
_Shape = Annotated[list[_Count], msgspec.Meta(max_length=64)]
_PEERS = re.compile(r"(?:send|recv) \d+(?:->|<-)(\d{1,6})")
# Their inputs must be equally large on every rank. In all-to-all, for one, they need not be.
_EVEN = re.compile(
    r"(all_?reduce|broadcast|reduce|all_?gather_base|reduce_scatter_base|all_gather_into_tensor)$"
)


class Group(NamedTuple):
    backend: str
    name: str


class Op(NamedTuple):
    name: str
    # The inputs, where every rank must pass the same.
    inputs: str
    where: Frame | None

    @property
    def signature(self) -> str:
        return f"{self.name} of {self.inputs}" if self.inputs else self.name


class Call(NamedTuple):
    group: Group
    # Counts the group's collectives. None for a send or a receive.
    number: int | None
    op: Op
    is_finished: bool
    time_ns: int

    @property
    def peer(self) -> int | None:
        """The other end of a send or a receive, counted within the group."""
        return int(found[1]) if (found := _PEERS.match(self.op.name)) else None


class Process(msgspec.Struct):
    """What Leverbook adds to the dumps that it takes."""

    format: int = 1
    rank: Rank | None = None
    world_size: Rank = 0
    host: str | None = None
    pid: int | None = None
    # "asked", "terminated", "raised" or "exited".
    reason: str | None = None
    time_ns: int | None = None
    stack: Any = None


@dataclass
class Dump:
    path: Path
    process: Process
    stack: tuple[Frame, ...]
    calls: list[Call]
    # By group: the last collective that the rank issued, and the last that it is known to be past.
    issued: dict[Group, int] = field(default_factory=dict)
    passed: dict[Group, int] = field(default_factory=dict)
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    # A group's id differs from rank to rank, and the counts of issued and completed work go by it.
    ids: dict[Group, str] = field(default_factory=dict)
    counts: dict[str, tuple[int, int]] = field(default_factory=dict)

    def with_groups_renamed(self, names: dict[str, str]) -> Dump:
        def renamed(group: Group) -> Group:
            return Group(group.backend, names.get(group.name, group.name))

        return replace(
            self,
            calls=[call._replace(group=renamed(call.group)) for call in self.calls],
            issued={renamed(group): number for group, number in self.issued.items()},
            passed={renamed(group): number for group, number in self.passed.items()},
            ids={renamed(group): key for group, key in self.ids.items()},
            members={names.get(name, name): ranks for name, ranks in self.members.items()},
            descriptions={names.get(name, name): text for name, text in self.descriptions.items()},
        )

    @property
    def has_unrecorded_calls(self) -> bool:
        """gloo counts sends and receives, and writes no entry for them."""
        return any(
            group.backend == "gloo" and self.counts.get(self.ids[group], (0, 0))[0] > number
            for group, number in self.issued.items()
        )


class _Entry(msgspec.Struct, gc=False):
    profiling_name: str
    process_group: tuple[str, str] | None = None
    pg_id: _Count = 0
    collective_seq_id: _Count | None = None
    seq_id: _Count = 0
    p2p_seq_id: _Count = 0
    is_p2p: bool = False
    retired: bool = False
    state: str = ""
    time_created_ns: _Count = 0
    input_sizes: Any = None
    input_dtypes: Any = None
    frames: Any = None


class _Config(msgspec.Struct):
    desc: str = ""
    ranks: str = ""


class _Status(msgspec.Struct):
    last_enqueued_collective: int = -1
    last_completed_collective: int = -1


class _Stored(msgspec.Struct):
    entries: list[_Entry] = []
    pg_config: dict[str, _Config] = {}
    pg_status: dict[str, _Status] = {}
    leverbook: Process = msgspec.field(default_factory=Process)


def is_dump(value: Any) -> bool:
    return isinstance(value, dict) and (
        "pg_config" in value or ("entries" in value and "version" in value)
    )


def read_dump(path: Path, value: Any) -> Dump:
    """`value` is what the file at `path` holds."""
    try:
        stored = msgspec.convert(value, _Stored, strict=False)
        check_format(stored.leverbook.format, 1, path)
        dump = Dump(path, stored.leverbook, read_frames(stored.leverbook.stack), [])
        _retire_batches(stored)
        _read_entries(dump, stored.entries)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise damaged(path, error) from None
    for name, config in stored.pg_config.items():
        dump.members[name] = _members(config.ranks)
        dump.descriptions.setdefault(name, config.desc)
    for key, status in stored.pg_status.items():
        dump.counts[key] = status.last_enqueued_collective, status.last_completed_collective
    return dump


@functools.lru_cache(maxsize=4096)
def _members(text: str) -> tuple[int, ...]:
    return tuple(rank for rank in map(int, re.findall(r"\d{1,9}", text)) if rank < MAX_RANKS)


@functools.lru_cache(maxsize=1 << 14)
def _identify(profiling_name: str, group_name: str) -> tuple[Group, str, bool]:
    backend, _, name = profiling_name.rpartition(":")
    is_pairwise = name.startswith(("send", "recv")) or name == "coalesced"
    return Group(backend, group_name), name.strip("_"), is_pairwise


def _retire_batches(stored: _Stored) -> None:
    """NCCL never retires the calls of a batch, only the `coalesced` entry that follows them."""
    idle = {
        key
        for key, status in stored.pg_status.items()
        if status.last_enqueued_collective == status.last_completed_collective > 0
    }
    finished = set()
    for entry in reversed(stored.entries):
        is_batch = entry.profiling_name.endswith(":coalesced")
        if entry.retired and not is_batch:
            continue
        key = entry.pg_id, entry.collective_seq_id, entry.seq_id, entry.p2p_seq_id
        if is_batch and (entry.retired or entry.state == "completed"):
            finished.add(key)
        # A dump of unfinished calls leaves that entry out, and then only the counts tell.
        entry.retired |= key in finished or (entry.is_p2p and str(entry.pg_id) in idle)


def _read_entries(dump: Dump, entries: list[_Entry]) -> None:
    stacks, unfinished, blocked = StackCache(), 0, set()
    for index, entry in enumerate(entries, MAX_CALLS_KEPT - len(entries)):
        group_name, description = entry.process_group or (str(entry.pg_id), "")
        group, name, is_pairwise = _identify(entry.profiling_name, group_name)
        if group not in dump.ids:
            dump.ids[group], dump.descriptions[group_name] = str(entry.pg_id), description
        is_finished = entry.retired or entry.state == "completed"
        number, is_kept = None, index >= 0
        if not (entry.is_p2p or is_pairwise):
            number = entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id
            dump.issued[group] = number
            if group not in blocked:
                dump.passed[group] = number - (not is_finished)
                if not is_finished:
                    blocked.add(group)
                    is_kept = True
        unfinished += not is_finished
        if is_kept or (not is_finished and unfinished <= MAX_CALLS_KEPT):
            op = _op(name, _inputs(group, name, entry), stacks.read(entry.frames))
            dump.calls.append(Call(group, number, op, is_finished, entry.time_created_ns))


@functools.lru_cache(maxsize=1 << 14)
def _op(name: str, inputs: str, frames: tuple[Frame, ...]) -> Op:
    return Op(name, inputs, user_frame(frames))


def _inputs(group: Group, name: str, entry: _Entry) -> str:
    if not (_EVEN.match(name) or (group.backend, name) == ("gloo", "all_gather")):
        return ""
    shapes = msgspec.convert(entry.input_sizes or [], list[_Shape])
    types = msgspec.convert(entry.input_dtypes or [], list[str])
    return f"{sum(map(math.prod, shapes)):,} {types[0] if types else 'elements'}" if shapes else ""
