"""Read again, from the raw file, the few fields that the recheck needs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from msgspec import Raw, Struct, field

from leverbook.recheck.profilers import read_columns
from leverbook.traces.raw import Scan, durations_to_ns, format_of, lost_times, overruns, to_ns

_ABSENT = Raw(b"null")
_ROLES = {
    "kernel": "kernel",
    "gpu_memset": "fill",
    "memset": "fill",
    "gpu_memcpy": "copy",
    "memcpy": "copy",
    "cuda_runtime": "call",
    "cuda_driver": "call",
    "runtime": "call",
    "cpu_op": "op",
    "user_annotation": "note",
    "operator": "op or note",
    "": "op or note",
    "trace": "recording",
}
_NOTE_PREFIXES = ("ProfilerStep#", "enumerate(DataLoader)", "Optimizer.", "nccl:", "gloo:")
_HAS_DETAILS = re.compile("param_comms|nccl|rccl|^gloo:|multi_tensor_apply|lookup", re.I)


class _Args(Struct, gc=False):
    correlation: Any = None
    dims: Raw = field(name="Input Dims", default=_ABSENT)
    types: Raw = field(name="Input type", default=_ABSENT)
    values: Raw = field(name="Concrete Inputs", default=_ABSENT)
    grid: Raw = _ABSENT
    collective: Any = field(name="Collective name", default=None)
    elements: Any = field(name="In msg nelems", default=None)
    group: Any = field(name="Process Group Name", default=None)
    members: Any = field(name="Process Group Ranks", default=None)


class _Event(Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str | int | float | None = None
    pid: int | str | float | None = None
    tid: int | str | float | None = None
    ts: Raw = _ABSENT
    dur: Any = None
    args: _Args | None = None


class _Frame(Struct, gc=False):
    cat: Literal["python_function"]


@dataclass(frozen=True)
class Label:
    """What a set of like events have in common."""

    role: str
    name: str
    track: tuple[str, str]
    # An op's arguments as a JSON list of sizes, types and values; and a collective's own account.
    arguments: bytes | None
    collective: tuple[str, ...] | None
    # The thread blocks of a kernel over lists of tensors.
    blocks: int = 0


@dataclass
class Events:
    """Every span but the Python frames, in the order of the file."""

    start: np.ndarray
    end: np.ndarray
    correlation: np.ndarray
    label: np.ndarray
    labels: list[Label]

    def __post_init__(self) -> None:
        tracks: dict[tuple[str, str], int] = {}
        numbers = [tracks.setdefault(label.track, len(tracks)) for label in self.labels]
        self.track = np.array(numbers, np.int32)[self.label]

    def where(self, roles: str, name: str = "") -> np.ndarray:
        """Return the events with one of `roles`, and a name that holds a match of `name`."""
        wanted, search = roles.split(), re.compile(name).search
        fits = [label.role in wanted and search(label.name) is not None for label in self.labels]
        return np.flatnonzero(np.array(fits, bool)[self.label])

    def spans(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.start[rows], self.end[rows]

    def of(self, row: int) -> Label:
        return self.labels[self.label[row]]


def read_events(
    path: Path,
    modelled_ops: Collection[str],
    gpu_id: str | None = None,
    steps: Sequence[Sequence[int]] = (),
) -> Events:
    if file_format := format_of(path):
        (start, end, ids, label), keys = read_columns(path, file_format, str(gpu_id), steps)
        return Events(start, end, ids, label, [Label(*key, None) for key in keys])
    numbers: defaultdict[tuple[Any, ...], int] = defaultdict(lambda: len(numbers))
    detailed: dict[Any, bool] = {}
    columns: list[list[np.ndarray]] = [[np.empty(0, np.int64)] for _ in range(4)]
    no_args = _Args()
    for batch in Scan(path, _Event, frame_type=_Frame):
        if batch and isinstance(batch[0], _Frame):
            continue
        spans = [e for e in batch if e.cat != "python_function" and e.ph == "X"]
        if not spans:
            continue
        for name in {span.name for span in spans} - detailed.keys():
            detailed[name] = name in modelled_ops or bool(_HAS_DETAILS.search(str(name)))
        labels = [
            numbers[
                s.cat,
                s.name,
                s.pid,
                s.tid,
                _details(s.args or no_args) if detailed[s.name] else None,
            ]
            for s in spans
        ]
        columns[0].append(to_ns([span.ts for span in spans]))
        columns[1].append(durations_to_ns([span.dur for span in spans]))
        columns[2].append(_ids([(span.args or no_args).correlation or 0 for span in spans]))
        columns[3].append(np.array(labels, np.int64))
    start, duration, correlation, label = (np.concatenate(columns.pop(0)) for _ in range(4))
    events = Events(start, start + duration, correlation, label, [_label(*key) for key in numbers])
    return _without_impossible(events, duration, gpu_id)


def _details(args: _Args) -> tuple[bytes, tuple[str, ...] | None, int]:
    arguments = b"".join((b"[", args.dims, b",", args.types, b",", args.values, b"]"))
    if args.collective is None:
        grid = re.match(rb"\[\s*(\d{1,9})\s*,", args.grid)
        return arguments, None, int(grid[1]) if grid else 0
    account = args.collective, args.elements, args.group, args.members
    return arguments, tuple(map(str, account)), 0


def _ids(values: list[Any]) -> np.ndarray:
    try:
        return np.array(values, np.int64).reshape(len(values))
    except (TypeError, ValueError, OverflowError):
        return np.array([int(v) % 2**63 if str(v).isdecimal() else 0 for v in values], np.int64)


def _label(category: str | None, raw_name: Any, pid: Any, tid: Any, details: Any) -> Label:
    role, name = _ROLES.get((category or "").lower(), ""), str(raw_name or "")
    if role == "op or note":
        is_op = "::" in name or "Backward" in name or name == "record_param_comms"
        role = "op" if is_op else "note"
    if role == "op" and name.startswith(_NOTE_PREFIXES):
        role = "note"
    return Label(role, name, (str(pid), str(tid)), *(details or (None, None)))


def _without_impossible(events: Events, duration: np.ndarray, gpu_id: str | None) -> Events:
    keep = np.zeros(len(duration), bool)
    for roles in ("kernel fill copy", "call", "op", "note", "recording"):
        rows = events.where(roles)
        keep[rows] = ~lost_times(events.start[rows], duration[rows])
    gpu, recording = (
        rows[keep[rows]] for rows in map(events.where, ("kernel fill copy", "recording"))
    )
    recording_end = int(events.end[recording].max()) if len(recording) else None
    keep[gpu] = ~overruns(
        *events.spans(gpu), events.track[gpu], events.correlation[gpu], recording_end
    )
    if gpu_id is not None:
        is_chosen = np.array([label.track[0] == gpu_id for label in events.labels])
        keep[gpu] &= is_chosen[events.label[gpu]]
    return Events(
        events.start[keep],
        events.end[keep],
        events.correlation[keep],
        events.label[keep],
        events.labels,
    )
