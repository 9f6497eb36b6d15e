"""Gather a stream of Kineto events into columns, keeping only the fields that are used.

This is the hot loop: work is done with `map` over whole lists, and text is kept as codes.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from operator import attrgetter
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Raw, Struct, field

from leverbook.traces.raw import durations_to_ns, to_ns

_NULL = Raw(b"null")
_FIRST_SIZE = re.compile(rb"\[\s*(\d{1,9})\s*,")


class Args(Struct, gc=False):
    correlation: Any = None
    dims: Raw = field(name="Input Dims", default=_NULL)
    types: Raw = field(name="Input type", default=_NULL)
    values: Raw = field(name="Concrete Inputs", default=_NULL)
    stack: Any = field(name="Call stack", default="")
    sequence: Any = field(name="Sequence number", default=-1)
    # ROCm's launches name their kernel.
    kernel: str | None = None
    grid: Raw = _NULL
    copied_bytes: Any = field(name="bytes", default=None)
    collective: Any = field(name="Collective name", default=None)
    elements_in: Any = field(name="In msg nelems", default=None)
    elements_out: Any = field(name="Out msg nelems", default=None)
    dtype: Any = None
    group_size: Any = field(name="Group size", default=None)
    group_name: Any = field(name="Process Group Name", default=None)
    group_ranks: Any = field(name="Process Group Ranks", default=None)
    allocated_bytes: Any = field(name="Bytes", default=None)
    total_allocated: Any = field(name="Total Allocated", default=None)
    total_reserved: Any = field(name="Total Reserved", default=None)
    device_type: Any = field(name="Device Type", default=None)


_NO_ARGS = Args()


class Event(Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str | int | float | None = None
    pid: int | str | float | None = None
    tid: int | str | float | None = None
    ts: Raw = _NULL
    dur: Any = None
    args: Args | None = None


class Frame(Struct, gc=False):
    ph: Literal["X"]
    cat: Literal["python_function"]
    name: str
    pid: int
    tid: int
    # Below this, a float holds microseconds to the nanosecond.
    ts: Annotated[float, Meta(ge=0, lt=2**43)]
    dur: float


# Kineto's categories in lower case, with their 2021 spellings. "" is a build without Kineto.
_TABLES = {
    "kernel": "kernels",
    "gpu_memcpy": "copies",
    "memcpy": "copies",
    "gpu_memset": "fills",
    "memset": "fills",
    "cuda_runtime": "calls",
    "cuda_driver": "calls",
    "runtime": "calls",
    "cpu_op": "ops",
    "operator": "legacy_ops",
    "": "legacy_ops",
    "user_annotation": "annotations",
    "python_function": "frames",
    "trace": "recording",
}
_FLOWS = ("ac2g", "fwdbwd")
_COLLECTIVE = attrgetter(
    "collective", "elements_in", "elements_out", "dtype", "group_size", "group_name", "group_ranks"
)


class Codes(defaultdict[Any, int]):
    """Numbers each value as it is first seen; iterating gives the values in that order."""

    def __init__(self, *first: Any) -> None:
        super().__init__(itertools.count().__next__)
        self.encode(first)

    def encode(self, values: Iterable[Any]) -> np.ndarray:
        return np.fromiter(map(self.__getitem__, values), np.int32)

    def encode_rare(self, values: list[Any], key: Callable[[Any], Any], absent: Any) -> np.ndarray:
        """The same for the `key` of a field that most events lack."""
        codes = np.full(len(values), self[absent], np.int32)
        if any(values):
            rows = list(itertools.compress(range(len(values)), values))
            codes[rows] = self.encode(key(values[row]) for row in rows)
        return codes


class Columns:
    def __init__(self) -> None:
        self.names: defaultdict[str, Codes] = defaultdict(Codes)
        self.tracks = Codes()
        self.inputs = Codes()
        self.stacks = Codes()
        self.collectives = Codes(None)
        self.launched = Codes(None)
        self.event_count = 0
        self.other_categories: Counter[str] = Counter()
        self._parts: defaultdict[tuple[str, str], list[np.ndarray]] = defaultdict(list)

    def take(self, table: str, column: str, dtype: type = np.int64) -> np.ndarray:
        """Return a finished column, and let go of its parts."""
        return np.concatenate([np.empty(0, dtype), *self._parts.pop((table, column), [])])

    def add(self, events: list[Event]) -> None:
        self.event_count += len(events)
        if events and isinstance(events[0], Frame):
            self._add_spans("frames", events)
            return
        by_category: defaultdict[str | None, list[Event]] = defaultdict(list)
        for event in events:
            by_category[event.cat].append(event)
        for category, group in by_category.items():
            if category in _FLOWS:
                continue
            spans = [event for event in group if event.ph == "X"]
            if len(spans) < len(group):
                self._add_allocations([event for event in group if event.name == "[memory]"])
            if spans and (table := _TABLES.get((category or "").lower())):
                self._add_spans(table, spans)
            elif spans:
                self.other_categories[category or ""] += len(spans)

    def _add_spans(self, table: str, spans: list[Event]) -> None:
        def keep(column: str, values: np.ndarray) -> None:
            self._parts[table, column].append(values)

        times = [span.ts for span in spans]
        keep("start", _exact_ns(times) if isinstance(spans[0], Frame) else to_ns(times))
        keep("duration", durations_to_ns([span.dur for span in spans]))
        keep("name", self.names[table].encode([span.name for span in spans]))
        keep("track", self._tracks(spans))
        if table in ("frames", "recording"):
            return
        args = [span.args or _NO_ARGS for span in spans]
        if table in ("ops", "legacy_ops", "annotations"):
            join = b"\0".join
            keep("inputs", self.inputs.encode([join((a.dims, a.types, a.values)) for a in args]))
            keep("stack", self.stacks.encode_rare([a.stack for a in args], str, ""))
            keep("sequence", _integers([a.sequence for a in args], _size))
        else:
            keep("correlation", _integers([a.correlation for a in args], _identifier))
            kernels = [a.kernel for a in args] if table == "calls" else [s.name for s in spans]
            keep("blocks", _blocks(kernels, args))
        if table == "calls":
            keep("kernel", self.launched.encode(kernels))
        else:
            named = [a.collective and a for a in args]
            keep("collective", self.collectives.encode_rare(named, _details, None))
        if table in ("kernels", "copies", "fills"):
            keep("bytes", _integers([a.copied_bytes or -1 for a in args], _size))

    def _tracks(self, spans: list[Event]) -> np.ndarray:
        pids, tids = [span.pid for span in spans], [span.tid for span in spans]
        if pids.count(pids[0]) == tids.count(tids[0]) == len(spans):
            return np.full(len(spans), self.tracks[pids[0], tids[0]], np.int32)
        return self.tracks.encode(zip(pids, tids, strict=True))

    def _add_allocations(self, events: list[Event]) -> None:
        args = [event.args or _NO_ARGS for event in events]
        self._parts["allocations", "time"].append(to_ns([event.ts for event in events]))
        for column in ("allocated_bytes", "total_allocated", "total_reserved", "device_type"):
            values = _integers(list(map(attrgetter(column), args)), _size)
            self._parts["allocations", column].append(values)


def _exact_ns(microseconds: list[Any]) -> np.ndarray:
    fraction, whole = np.modf(np.fromiter(microseconds, np.float64, len(microseconds)))
    return whole.astype(np.int64) * 1000 + np.rint(fraction * 1000).astype(np.int64)


def _blocks(kernels: list[Any], args: list[Args]) -> np.ndarray:
    """Return the thread blocks of the kernels over lists of tensors, whose size only they show."""
    blocks = np.zeros(len(args), np.int32)
    if wanted := set(filter(_is_over_lists, set(kernels))):
        for row, name in enumerate(kernels):
            if name in wanted and (found := _FIRST_SIZE.match(bytes(args[row].grid))):
                blocks[row] = int(found[1])
    return blocks


@lru_cache(maxsize=2**12)
def _is_over_lists(kernel: Any) -> bool:
    return "multi_tensor_apply" in str(kernel)


def _details(args: Args) -> tuple[Any, ...]:
    return tuple(v if isinstance(v, int | None) else str(v) for v in _COLLECTIVE(args))


def _integers(values: list[Any], rescue: Callable[[Any], int]) -> np.ndarray:
    try:
        return np.fromiter(values, np.int64, len(values))
    except (TypeError, ValueError, OverflowError):
        return np.fromiter(map(rescue, values), np.int64, len(values))


def _identifier(value: Any) -> int:
    """Fold an id of any size into 63 bits. Zero means none."""
    try:
        return int(value) % 2**63
    except (TypeError, ValueError):
        return 0


def _size(value: Any) -> int:
    return value if isinstance(value, int) and abs(value) < 2**63 else -1
