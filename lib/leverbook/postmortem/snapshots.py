"""Read a CUDA or HIP memory snapshot into each GPU's blocks and their lifetimes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from leverbook.errors import InputError
from leverbook.postmortem.loading import StackCache, damaged
from leverbook.runs import Frame

MAX_HISTORY_ENTRIES = 5_000_000
BEFORE, NEVER = -1, 2**62
_Bytes = Annotated[int, msgspec.Meta(ge=0, le=2**50)]
_RESERVES = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


@dataclass(slots=True)
class Block:
    size: int
    frames: tuple[Frame, ...]
    # The entries of the history that allocated and freed it.
    born: int = BEFORE
    freed: int = NEVER
    kind: str = ""


@dataclass(frozen=True)
class OutOfMemory:
    entry: int
    requested_bytes: int
    device_free_bytes: int | None
    frames: tuple[Frame, ...]


@dataclass
class GpuHistory:
    device: int
    blocks: list[Block]
    # Bytes before the first entry, and then after each; the last is the state at the dump.
    allocated: list[int]
    reserved: list[int]
    times_us: list[int | None]
    is_expandable: bool
    failures: list[OutOfMemory] = field(default_factory=list)

    @property
    def has_history(self) -> bool:
        return any(block.born != BEFORE or block.freed != NEVER for block in self.blocks)

    @property
    def peak_entry(self) -> int:
        return self.allocated.index(max(self.allocated)) - 1

    def level_of(self, blocks: list[Block]) -> np.ndarray:
        """Return the bytes that some blocks hold, at the same moments as `allocated`."""
        changes = np.zeros(len(self.allocated) + 1)
        for block in blocks:
            changes[block.born + 1] += block.size
            changes[min(block.freed + 1, len(self.allocated))] -= block.size
        return changes.cumsum()[:-1]

    def alive(self, entry: int) -> list[Block]:
        """Return the blocks in use just after an entry."""
        return [block for block in self.blocks if block.born <= entry < block.freed]


class _OldRecord(msgspec.Struct):
    real_size: _Bytes | None = None
    frames: Any = None


class _Block(msgspec.Struct):
    size: _Bytes
    state: str
    address: int | None = None
    requested_size: _Bytes | None = None
    frames: Any = None
    history: list[_OldRecord] = []


class _Segment(msgspec.Struct):
    total_size: _Bytes
    blocks: list[_Block]
    device: int = 0
    address: int = 0
    is_expandable: bool = False


class _Entry(msgspec.Struct, gc=False):
    action: str
    size: _Bytes = 0
    addr: int = 0
    device_free: _Bytes | None = None
    time_us: Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)] | None = None
    frames: Any = None


class _Snapshot(msgspec.Struct):
    segments: list[_Segment]
    device_traces: list[list[_Entry]] = []


def is_snapshot(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict) and "blocks" in value[0]
    return isinstance(value, dict) and "segments" in value


def read_snapshot(path: Path, value: Any) -> list[GpuHistory]:
    """`value` is what the file at `path` holds."""
    value = {"segments": value} if isinstance(value, list) else value
    traces = value.get("device_traces")
    lengths = [len(t) for t in traces if isinstance(t, list)] if isinstance(traces, list) else []
    if sum(lengths) > MAX_HISTORY_ENTRIES:
        raise InputError(
            f"{path}: has over {MAX_HISTORY_ENTRIES:,} entries; record it with a lower max_entries."
        )
    try:
        stored, stacks = msgspec.convert(value, _Snapshot), StackCache()
        segments, histories = defaultdict(list), dict(enumerate(stored.device_traces))
        for segment in stored.segments:
            segments[segment.device].append(segment)
        devices = sorted({*segments, *(device for device in histories if histories[device])})
        gpus = [_read_gpu(d, segments[d], histories.get(d, []), stacks) for d in devices]
    except (msgspec.ValidationError, UnicodeError) as error:
        raise damaged(path, error) from None
    if not gpus:
        raise InputError(f"{path}: is a snapshot of no memory; take it after the job used the GPU.")
    return gpus


def _read_gpu(
    device: int, segments: list[_Segment], entries: list[_Entry], stacks: StackCache
) -> GpuHistory:
    # Each free has two entries, and counts once.
    actions = {entry.action for entry in entries}
    free = "free_requested" if "free_requested" in actions else "free_completed"
    blocks, live, changes, failures = [], {}, [], []
    for index, entry in enumerate(entries):
        changes.append(entry.size * ((entry.action == "alloc") - (entry.action == free)))
        if entry.action == "alloc":
            live[entry.addr] = block = Block(entry.size, stacks.read(entry.frames), index)
            blocks.append(block)
        elif entry.action == free and entry.addr in live:
            live.pop(entry.addr).freed = index
        elif entry.action == free:
            blocks.append(Block(entry.size, (), BEFORE, index))
        elif entry.action == "oom":
            frames = stacks.read(entry.frames)
            failures.append(OutOfMemory(index, entry.size, entry.device_free, frames))
    at_dump = _blocks_in_use(segments, stacks)
    blocks += [block for address, block in at_dump if address not in live]
    reserves = [entry.size * _RESERVES.get(entry.action, 0) for entry in entries]
    return GpuHistory(
        device,
        blocks,
        _levels(changes, sum(block.size for _, block in at_dump)),
        _levels(reserves, sum(segment.total_size for segment in segments)),
        [entry.time_us for entry in entries],
        any(segment.is_expandable for segment in segments) or "segment_map" in actions,
        failures,
    )


def _blocks_in_use(segments: list[_Segment], stacks: StackCache) -> list[tuple[int, Block]]:
    found = []
    for segment in segments:
        address = segment.address
        for block in segment.blocks:
            if block.state == "active_allocated":
                old = block.history[0] if block.history else _OldRecord()
                size = block.requested_size or old.real_size or block.size
                frames = stacks.read(block.frames or old.frames)
                found.append((block.address or address, Block(size, frames)))
            address += block.size
    return found


def _levels(changes: list[int], at_dump: int) -> list[int]:
    """The history is a ring buffer and often starts late, so it is anchored at its end."""
    return list(accumulate(changes, initial=at_dump - sum(changes)))
