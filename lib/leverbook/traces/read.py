"""Read a Kineto trace into tables."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.files import PathLike
from leverbook.traces.captures import (
    CAPTURE_FOLDER,
    MAX_CAPTURE_FILES,
    capture_files,
    join_captures,
    replay_rows,
)
from leverbook.traces.columns import Codes, Columns, Event, Frame
from leverbook.traces.health import check_health
from leverbook.traces.link import link
from leverbook.traces.model import WORK_KINDS, Device, Inputs, Trace, pick
from leverbook.traces.raw import NO_TIME, NotATrace, Scan, lost_times, overruns

# Parts of the names of communication kernels: NCCL, RCCL, vLLM's, PyTorch's, MSCCL, the libraries
# of symmetric memory, Transformer Engine's, and those that send tokens to experts.
COMM_KERNELS = (
    *("nccl", "rccl", "cross_device_reduce", "quickreduce", "multimem_all_", "msccl"),
    *("nvshmem", "rocshmem", "symmetric_memory::barrier", "userbuffers"),
    *(
        "deep_ep",
        "internode::",
        "internode_ll::",
        "intranode::",
        "hybrid_ep",
        "mori::",
    ),
)
# Any other kernel that is named after a collective, short of its template's arguments.
# Inductor's kernels are named after their neighbours too.
_NAMED_AS_COLLECTIVE = (
    r"^(?!triton_)(?:\(anonymous namespace\)|[^<(])*?"
    r"(?<!warp)(?<!block)(?<!sm)(?:all_?reduce|all_?gather|reduce_?scatter|all_?to_?all)"
)
# Before 2022, ops and annotations shared a category.
_LEGACY_OP = re.compile(r"::|Backward|^record_param_comms$")
_SHARED_ANNOTATION = re.compile(
    r"ProfilerStep#|enumerate\(DataLoader\)|Optimizer\.\w+#|nccl:|gloo:"
)
_HOST_DETAILS = ("inputs", "stack", "collective", "sequence")
_GPU_DETAILS = ("correlation", "collective", "bytes", "blocks")
_CALL_DETAILS = ("correlation", "kernel", "blocks")
_CODED = ("name", "track", "inputs", "stack", "collective", "kernel", "blocks")
_RANK_IN_NAME = r"rank[-_]?(\d+)"

_Table = dict[str, np.ndarray]


def read_trace(path: PathLike, comm_kernels: Sequence[str] = ()) -> Trace:
    """Read a plain or gzipped trace, mending what can be mended and saying so in `.warnings`.

    A kernel whose name holds one of `comm_kernels`, in any case, also counts as communication.
    Graph replays are joined to the captures in the folder `capture_traces` beside the file.
    """
    trace, scan, columns = _read(Path(path), comm_kernels)
    skipped: list[str] = []
    if len(replay_rows(trace)):
        join_captures(trace, _captures(trace, skipped))
    check_health(trace, scan.damage, columns.event_count, columns.other_categories)
    trace.warnings += [f"{trace.path.name}: {warning}" for warning in skipped]
    return trace


def comm_kernel_search(extra: Sequence[str]) -> Any:
    """Return a search that finds communication kernels, with the user's own, by their names."""
    names = [*COMM_KERNELS, *filter(str.strip, extra)]
    return re.compile("|".join([*map(re.escape, names), _NAMED_AS_COLLECTIVE]), re.I).search


def _captures(trace: Trace, skipped: list[str]) -> Iterator[Trace]:
    files = capture_files(trace.path)
    mine = [f for f in files if re.findall(_RANK_IN_NAME, f.name)[:1] in ([], [str(trace.rank)])]
    if len(files := mine or files) > MAX_CAPTURE_FILES:
        skipped.append(
            f"Only the first {MAX_CAPTURE_FILES} files in {CAPTURE_FOLDER} were read; "
            "keep only the captures of the batch sizes that ran."
        )
    for file in files[:MAX_CAPTURE_FILES]:
        try:
            yield _read(file, ())[0]
        except NotATrace:
            continue
        except InputError as refusal:
            skipped.append(f"A capture was skipped. {refusal}")


def _read(file: Path, comm_kernels: Sequence[str]) -> tuple[Trace, Scan[Event], Columns]:
    scan, columns = Scan(file, Event, frame_type=Frame), Columns()
    for events in scan:
        columns.add(events)
    tables = _Tables(columns, scan.damage)
    if not any(len(table["start"]) for table in tables.all):
        if scan.damage["truncated"] or scan.damage["unreadable"]:
            raise InputError(
                f"{file}: is cut off or damaged before any whole event; copy it again."
            )
        raise (InputError if scan.header else NotATrace)(
            f"{file}: holds no timed events from the PyTorch profiler; "
            "record again, and let the run reach the profiler's active steps."
        )
    extra = [comm_kernels] if isinstance(comm_kernels, str) else comm_kernels
    gpu = tables.gpu_frame(extra)
    distributed = _mapping(scan.header.get("distributedInfo"))
    trace = Trace(
        path=file,
        declared_rank=_count(distributed.get("rank")),
        world_size=_count(distributed.get("world_size")),
        host_name=_text(scan.header.get("host_name")),
        device=_device(scan.header.get("deviceProperties"), gpu),
        is_synthetic=scan.header.get("synthetic") is True,
        origin_ns=tables.origin + (_count(scan.header.get("baseTimeNanoseconds")) or 0),
        gpu=gpu,
        calls=tables.host_frame(tables.calls),
        ops=tables.host_frame(tables.ops),
        annotations=tables.host_frame(tables.annotations),
        frames=tables.host_frame(tables.frames),
        allocations=_allocations(columns, tables.origin),
        inputs=[Inputs(raw) for raw in columns.inputs],
        stacks=[_valid(stack) for stack in columns.stacks],
        collectives=list(columns.collectives),
    )
    launched = pd.Index(["" if name is None else name for name in columns.launched], dtype=object)
    codes, kernels = launched.factorize()
    trace.calls["kernel"] = pd.Categorical.from_codes(codes[trace.calls["kernel"]], kernels)
    link(trace)
    # Some versions of ROCm give the grid with the launch, and others with the kernel.
    gpu["blocks"] = np.maximum(gpu["blocks"], pick(trace.calls.pop("blocks"), gpu["launch"]))
    return trace, scan, columns


class _Tables:
    """The columns as tables, less the events whose times cannot be true."""

    def __init__(self, columns: Columns, damage: Counter[str]) -> None:
        self._columns = columns
        self._names = Codes()
        # One file can give the same thread as 7 and as "7".
        tracks = Codes()
        self._track_of = tracks.encode((str(pid), str(tid)) for pid, tid in columns.tracks)
        self._tracks = list(tracks)

        parts = [self._take(name, _GPU_DETAILS) for name in ("kernels", "copies", "fills")]
        for number, part in enumerate(parts):
            part["category"] = np.full(len(part["start"]), number)
        self.gpu = self._timed(_joined(parts), damage, "gpu_time")
        recording = self._timed(self._take("recording", ()), Counter(), "")
        self._drop_overruns(recording, damage)

        self.calls = self._timed(self._take("calls", _CALL_DETAILS), damage, "host_time")
        self.frames = self._timed(self._take("frames", ()), damage, "host_time")
        ops, legacy, notes = (
            self._timed(self._take(name, _HOST_DETAILS), damage, "host_time")
            for name in ("ops", "legacy_ops", "annotations")
        )
        is_note = self._matching(ops, _SHARED_ANNOTATION.match)
        is_op = self._matching(legacy, _LEGACY_OP.search)
        self.ops = _joined([_rows(ops, ~is_note), _rows(legacy, is_op)])
        self.annotations = _joined([notes, _rows(ops, is_note), _rows(legacy, ~is_op)])

        self.all = [self.gpu, self.calls, self.ops, self.annotations, self.frames]
        self.origin = min((int(t["start"].min()) for t in self.all if len(t["start"])), default=0)

    def _take(self, name: str, details: Sequence[str]) -> _Table:
        table = {
            column: self._columns.take(name, column, np.int32 if column in _CODED else np.int64)
            for column in ("start", "duration", "name", "track", *details)
        }
        names = ("" if text is None else str(text) for text in self._columns.names[name])
        table["name"] = self._names.encode(names)[table["name"]]
        table["track"] = self._track_of[table["track"]]
        return table

    @staticmethod
    def _timed(table: _Table, damage: Counter[str], fault: str) -> _Table:
        lost = lost_times(table["start"], table["duration"])
        damage[fault] += int(lost.sum())
        table["end"] = table["start"] + table.pop("duration")
        return _rows(table, ~lost) if lost.any() else table

    def _drop_overruns(self, recording: _Table, damage: Counter[str]) -> None:
        gpu = self.gpu
        recording_end = int(recording["end"].max()) if len(recording["end"]) else None
        bad = overruns(gpu["start"], gpu["end"], gpu["track"], gpu["correlation"], recording_end)
        damage["overrun"] += int(bad.sum())
        self.gpu = _rows(gpu, ~bad)

    def _matching(self, table: _Table, test: Any) -> np.ndarray:
        names = self._categorical(table["name"])
        return np.array([bool(test(name)) for name in names.categories], bool)[names.codes]

    def _categorical(self, codes: np.ndarray) -> pd.Categorical:
        is_used = np.bincount(codes, minlength=len(self._names)) > 0
        used = pd.Index(list(compress(self._names, is_used.tolist())), dtype=object)
        renumbered = (np.cumsum(is_used, dtype=np.int32) - 1)[codes]
        return pd.Categorical.from_codes(renumbered, used, validate=False)

    def _frame(self, table: _Table, order: np.ndarray, **more: Any) -> pd.DataFrame:
        """Empty `table` into a frame, a column at a time to keep the peak of memory low."""
        times = {f"{end}_ns": table.pop(end)[order] - self.origin for end in ("start", "end")}
        names = self._categorical(table.pop("name")[order])
        rest = {column: table.pop(column)[order] for column in list(table)}
        return pd.DataFrame({**times, "name": names, **more, **rest}, copy=False)

    def host_frame(self, table: _Table) -> pd.DataFrame:
        table["thread"] = table.pop("track")
        return self._frame(table, np.lexsort((-table["end"], table["start"], table["thread"])))

    def gpu_frame(self, comm_kernels: Sequence[str]) -> pd.DataFrame:
        table = self.gpu
        order = np.lexsort((table["end"], table["start"]))
        is_comm = self._matching(table, comm_kernel_search(comm_kernels))
        category = table.pop("category")
        kind = np.select([(category == 0) & is_comm, category == 1], [1, 2], 0)
        devices = np.array([pid for pid, _ in self._tracks], object)
        streams = np.array([tid.removeprefix("stream ") for _, tid in self._tracks], object)
        track = table["track"][order]
        return self._frame(
            table,
            order,
            kind=pd.Categorical.from_codes(kind[order], WORK_KINDS),
            device=pd.Categorical(devices)[track].remove_unused_categories(),
            stream=pd.Categorical(streams)[track].remove_unused_categories(),
        )


def _rows(table: _Table, rows: np.ndarray) -> _Table:
    return {column: values[rows] for column, values in table.items()}


def _joined(tables: list[_Table]) -> _Table:
    return {column: np.concatenate([table[column] for table in tables]) for column in tables[0]}


def _allocations(columns: Columns, origin: int) -> pd.DataFrame:
    time = columns.take("allocations", "time")
    order = np.argsort(time, kind="stable")
    order = order[(time[order] != NO_TIME) & (time[order] >= origin)]
    names = ("allocated_bytes", "total_allocated", "total_reserved", "device_type")
    values = {name: columns.take("allocations", name)[order] for name in names}
    return pd.DataFrame({"time_ns": time[order] - origin, **values})


def _device(properties: Any, gpu: pd.DataFrame) -> Device:
    if not isinstance(properties, list) or not properties:
        return Device()
    used = set(gpu["device"].cat.categories)
    entries = [_mapping(entry) for entry in properties]
    entry = next((entry for entry in entries if str(entry.get("id")) in used), entries[0])
    return Device(
        _text(entry.get("name")), _count(entry.get("numSms")), _count(entry.get("totalGlobalMem"))
    )


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _count(value: Any) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return int(value) if re.fullmatch(r"[0-9]{1,19}", str(value)) else None


def _text(value: Any) -> str | None:
    return _valid(value).strip() or None if isinstance(value, str) else None


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()
