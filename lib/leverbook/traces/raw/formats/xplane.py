"""XLA's protobuf, `xplane.pb`. The numbers are those of the fields in XLA's xplane.proto."""

from __future__ import annotations

import functools
import mmap
import re
import struct
from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from leverbook.traces.raw.formats import xla
from leverbook.traces.raw.formats.hlo import Instruction, Program
from leverbook.traces.raw.formats.records import GpuInfo, Numbering, Records, distinct
from leverbook.traces.raw.formats.unpack import cut_off, unpacked
from leverbook.traces.raw.formats.wire import BYTES, Message, all_fields, fields, varint, varints

# A plane, its size, perhaps its id, and the start of its name.
SIGN = re.compile(
    rb"\n[\x80-\xff]{0,5}[\0-\x7f](?:\x08[\x80-\xff]{0,9}[\0-\x7f])?\x12."
    rb"(?:/host:|/device:|Task Env)",
    re.S,
)
_BATCH_EVENTS = 2**15
_DOUBLE, _TEXT, _RAW, _REFERENCE = 2, 5, 6, 7
# The file gives no product name. These have one set of peaks for their vendor's version, compute
# units and GiB; MI350X and MI355X differ only in clock.
_CARDS = {
    ((9, 0), 104, 64): "AMD Instinct MI210",
    ((9, 0), 110, 64): "AMD Instinct MI250X",
    ((9, 4), 304, 192): "AMD Instinct MI300X",
    ((9, 4), 304, 256): "AMD Instinct MI325X",
    ((9, 5), 256, 288, 2200): "AMD Instinct MI350X",
    ((9, 5), 256, 288, 2400): "AMD Instinct MI355X",
    ((7, 0), 80, 16): "Tesla V100",
    ((7, 0), 80, 32): "Tesla V100",
    ((8, 0), 108, 40): "NVIDIA A100-SXM4-40GB",
    ((8, 0), 108, 80): "NVIDIA A100-SXM4-80GB",
    ((9, 0), 132, 80): "NVIDIA H100 80GB HBM3",
    ((9, 0), 132, 136): "NVIDIA H200",
    ((9, 0), 132, 144): "NVIDIA H200",
}


def read(records: Records) -> None:
    events = xla.Events()
    with unpacked(records.path) as file, file.open("rb") as opened:
        data = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    programs: dict[str, bytes] = {}
    try:
        for number, start, end in fields(data, 0, len(data)):
            if number == 1 and end:
                _read_plane(records, events, _Plane(data, start, end), programs)
            elif number in (2, 3) and end:
                said = data[start:end].decode(errors="replace")[:300].rstrip(".")
                records.warnings.append(f"The profiler noted: {said}.")
            elif number == 4 and end:
                host = data[start:end].decode(errors="replace")
                records.processes[0].host = re.sub(r":\d+$", "", host)
    except (ValueError, IndexError, struct.error) as error:
        raise cut_off(records.path, str(error)) from None

    @functools.cache
    def program(number: str) -> Program:
        return Program(programs.get(number, b""))

    def instruction(number: Any, name: str) -> Instruction | None:
        # A program that cannot be read costs only its shapes.
        with suppress(ValueError, IndexError, RecursionError):
            return program(str(number)).instruction(name)
        return None

    events.instruction = instruction
    xla.add_events(records, events)


class _Plane:
    def __init__(self, data: mmap.mmap, start: int, end: int) -> None:
        self.data, self.name = data, ""
        self.lines: list[tuple[int, int]] = []
        parts: dict[int, list[Message]] = {4: [], 5: [], 6: []}
        for number, at, until in fields(data, start, end):
            if until and number == 2:
                self.name = data[at:until].decode(errors="replace")
            elif until and number == 3:
                self.lines.append((at, until))
            elif until and number in parts:
                parts[number].append(Message(data[at:until]))
        self.event_types = {entry.integer(1): entry.message(2) for entry in parts[4]}
        self.stat_names = {entry.integer(1): entry.message(2).text(2) for entry in parts[5]}
        self.stats = self.decode(parts[6])

    def decode(self, stats: list[Message]) -> dict[str, Any]:
        return {self.stat_names.get(stat.integer(1), ""): self._value(stat) for stat in stats}

    def _value(self, stat: Message) -> Any:
        if stat.has(_DOUBLE):
            return struct.unpack("<d", stat.raw(_DOUBLE))[0]
        if stat.has(_REFERENCE):
            return self.stat_names.get(stat.integer(_REFERENCE))
        if stat.has(_TEXT):
            return stat.text(_TEXT)
        return stat.raw(_RAW) if stat.has(_RAW) else stat.integer(3) or stat.integer(4)


def _read_plane(
    records: Records, events: xla.Events, plane: _Plane, programs: dict[str, bytes]
) -> None:
    records.epoch_ns = _integer(plane.stats, "profile_start_time") or records.epoch_ns
    events.has_tpu |= "TPU" in plane.name
    if plane.name == "/host:metadata":
        for number, event_type in plane.event_types.items():
            proto = plane.decode(event_type.messages(5)).get("Hlo Proto")
            named = re.search(r"\((\d+)\)$", event_type.text(2))
            if isinstance(proto, bytes):
                programs[named[1] if named else str(number)] = proto
    on_gpu = xla.GPU_PLANE.match(plane.name)
    if not (on_gpu or xla.HOST_PLANE.match(plane.name)):
        return
    gpu = int(on_gpu[1]) if on_gpu else -1
    if on_gpu:
        events.gpus[gpu] = _card(gpu, plane.stats)
    decoder = _EventDecoder(plane, events.kinds)
    for start, end in plane.lines:
        line, starts, ends = _split_line(plane.data, start, end)
        name = line.text(2)
        if on_gpu and not xla.is_work(name):
            continue
        lane = xla.stream_number(name) if on_gpu else len(events.thread_names)
        if not on_gpu:
            events.thread_names[lane] = name
        for batch in decoder.batches(starts, ends, line.integer(3)):
            batch["lane"] = np.full(len(batch["start"]), lane, np.int32)
            events.batches.setdefault(gpu, []).append(batch)


def _split_line(data: mmap.mmap, at: int, end: int) -> tuple[Message, np.ndarray, np.ndarray]:
    """Return a line's own fields, and where its events start and end."""
    own, starts, ends = b"", array("q"), array("q")
    while at < end:
        if data[at] == 4 << 3 | BYTES:
            size, at = (size, at + 2) if (size := data[at + 1]) < 128 else varint(data, at + 1)
            starts.append(at)
            ends.append(at := at + size)
        else:
            _, _, until = next(fields(data, at, end))
            until = until or varint(data, varint(data, at)[1])[1]
            own, at = own + data[at:until], until
    if at > end:
        raise ValueError("a message runs past its end")
    return Message(own), np.array(starts, np.int64), np.array(ends, np.int64)


class _EventDecoder:
    def __init__(self, plane: _Plane, kinds: Numbering) -> None:
        self._plane, self._kinds = plane, kinds
        self._bytes = np.frombuffer(plane.data, np.uint8)
        # Each wanted stat's row in a batch. The correlation id has the last.
        wanted = [*xla.STATS, "correlation_id"]
        self._rows = {i: wanted.index(n) for i, n in plane.stat_names.items() if n in wanted}
        self._stats = Numbering(b"")
        self._known: dict[tuple[int, ...], int] = {}

    def batches(self, starts: np.ndarray, ends: np.ndarray, base_ns: int) -> Iterator[Any]:
        for first in range(0, len(starts), _BATCH_EVENTS):
            rows = slice(first, first + _BATCH_EVENTS)
            yield self._decode(starts[rows], ends[rows], base_ns)
            # Pages that were read would otherwise count as memory in use.
            self._plane.data.madvise(mmap.MADV_DONTNEED)

    def _decode(self, starts: np.ndarray, ends: np.ndarray, base_ns: int) -> dict[str, np.ndarray]:
        own = np.zeros((4, len(starts)), np.int64)
        stats = np.zeros((len(xla.STATS) + 1, len(starts)), np.int64)
        for rows, key, value, end in all_fields(self._bytes, starts, ends):
            is_number = (key & 7 == 0) & (key >> 3 < 4)
            own[key[is_number] >> 3, rows[is_number]] = value[is_number]
            is_stat = (key == 4 << 3 | BYTES) & (end > value + 2)
            if is_stat.any():
                self._read_stats(stats, rows[is_stat], value[is_stat], end[is_stat])
        keys, group = distinct(own[1], *stats[:-1])
        if unknown := [key for key in keys if key not in self._known]:
            texts = list(self._stats)
            self._known |= {key: self._kind(key[0], [texts[i] for i in key[1:]]) for key in unknown}
        return {
            "start": base_ns + (own[2] + 500) // 1000,
            "end": base_ns + (own[2] + own[3] + 500) // 1000,
            "kind": np.array([self._known[key] for key in keys], np.int32)[group],
            "correlation": stats[-1].copy(),
        }

    def _read_stats(self, stats: np.ndarray, rows: np.ndarray, at: np.ndarray, end: Any) -> None:
        """A stat is its id, then one value. Like stats have like bytes, and are decoded once."""
        ids, after = varints(self._bytes, at + 1)
        for number, row in self._rows.items():
            if not len(here := np.flatnonzero((ids == number) & (after + 1 < end))):
                continue
            value, _ = varints(self._bytes, after[here] + 1)
            if row < len(xla.STATS):
                # A number is told by its value. Anything else is told by all its bytes.
                is_number = (self._bytes[after[here]] & 7 == 0).all()
                group = distinct(value)[1] if is_number else np.arange(len(here))
                example = np.zeros(group.max() + 1, np.int64)
                example[group] = here
                spans = map(slice, at[example].tolist(), end[example].tolist())
                value = self._stats.encode(map(self._plane.data.__getitem__, spans))[group]
            stats[row, rows[here]] = value

    def _kind(self, type_id: int, stats: list[bytes]) -> int:
        event_type = self._plane.event_types.get(type_id) or Message(b"")
        values = self._plane.decode(event_type.messages(5) + [Message(s) for s in stats if s])
        return self._kinds[event_type.text(2), tuple(values.get(name) for name in xla.STATS)]


def _integer(stats: dict[str, Any], name: str) -> int:
    return value if isinstance(value := stats.get(name), int) else 0


def _card(gpu: int, stats: dict[str, Any]) -> GpuInfo:
    units, memory = _integer(stats, "core_count"), _integer(stats, "memory_size")
    version = _integer(stats, "compute_cap_major"), _integer(stats, "compute_cap_minor")
    key = version, units, round(memory / 2**33) * 8
    by_clock = (*key, _integer(stats, "clock_rate") // 1000)
    name = stats.get("gpu_device_name") or _CARDS.get(key) or _CARDS.get(by_clock)
    return GpuInfo(str(gpu), name and str(name), units or None, memory or None)
