"""What a reader gives: a file's timed records as columns, named as PyTorch's profiler does."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.traces.raw.times import lost_times

MAX_RECORDS = 200_000_000
GPU_ROLES = ("kernel", "copy", "fill")
HOST_ROLES = ("call", "op", "note", "frame")
COUNTER_COLUMNS = ["kernel", "counter", "calls", "total", "kernel_ns"]

Table = dict[str, np.ndarray]

_DETAILS: dict[str, dict[str, type]] = {
    **{role: {"correlation": np.int64, "bytes": np.int64} for role in GPU_ROLES},
    "call": {"correlation": np.int64},
    **{role: {"inputs": np.int32, "stack": np.int32} for role in ("op", "note")},
    "frame": {},
}
# Correlation ids repeat between processes, so the process goes into the bits above these.
_ID_BITS = 44
_PYTORCH_SUFFIX = re.compile(r", (?:seq|op_id|sizes|stashed seq|input_op_ids) = ")
_SEQUENCE = re.compile(r", (?:stashed )?seq = \d")
_SIZES = re.compile(r", sizes = (\[(?:\[[\d, \[\]]*\])?\])")
_OP_NAME = re.compile(r"\w+::\w+|autograd::engine::.*|\w+Backward\d+|record_param_comms|triton_\w+")
_PYTORCH_NOTE = re.compile(r"ProfilerStep#|enumerate\(|Optimizer\.|nccl:|gloo:|FSDP|Distributed")
_LOADER = re.compile(
    r"data[ _-]?load|(?:get|next|load|fetch)[ _-]?(?:batch|data)|IteratorGetNext", re.I
)
# RCCL's kernels do not say which collective they run, but the calls around their launches do.
_COLLECTIVE_CALL = re.compile(r"nccl(All(?:Reduce|Gather|[Tt]oAllv?)|Reduce(?:Scatter)?|Broadcast)")
_LOADER_NOTE = "enumerate(DataLoader)"
_RANK_MARK = re.compile(r"leverbook rank (\d{1,7})")


class Numbering(defaultdict[Any, int]):
    """Numbers each value as it is first seen; iterating gives the values in that order."""

    def __init__(self, *first: Any) -> None:
        super().__init__(itertools.count().__next__)
        self.encode(first)

    def encode(self, values: Iterable[Any]) -> np.ndarray:
        return np.fromiter(map(self.__getitem__, values), np.int32)


@dataclass(frozen=True)
class GpuInfo:
    """One GPU of a file. Processes that share a GPU give it the same `id`."""

    id: str
    name: str | None = None
    compute_units: int | None = None
    memory_bytes: int | None = None


@dataclass
class ProcessInfo:
    host: str | None = None
    rank: int | None = None
    world_size: int | None = None


class Records:
    """A reader calls `add` for each batch of records; `of_gpu` then gives one GPU's tables.

    Processes, GPUs, threads and streams go by whatever integers the file gives them.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.names = Numbering()
        self.inputs = Numbering(b"null\0null\0null")
        self.stacks = Numbering("")
        # Each is a process, a GPU (-1 on the host), and a stream or thread.
        self.tracks = Numbering()
        self.gpus: dict[tuple[int, int], GpuInfo] = {}
        self.processes: defaultdict[int, ProcessInfo] = defaultdict(ProcessInfo)
        # When the file's clock read zero, if it says.
        self.epoch_ns = 0
        # Hardware counters, summed over each kernel's calls.
        self.counters: list[pd.DataFrame] = []
        self.warnings: list[str] = []
        self.withheld: str | None = None
        self.damage: Counter[str] = Counter()
        self._process_numbers = Numbering()
        self._parts: defaultdict[str, list[Table]] = defaultdict(list)
        self._count = 0

    def add(
        self, role: str, start: Any, end: Any, name: Any, process: Any, lane: Any, **details: Any
    ) -> None:
        """Add records of one role. `name` holds numbers from `names`; one value may serve all.

        `details` are `gpu`, `correlation` and `bytes`, or `inputs` and `stack` for a range.
        """
        count = len(start)
        self._count += count
        if self._count > MAX_RECORDS:
            raise InputError(f"{self.path}: has over {MAX_RECORDS:,} records; record fewer steps.")
        if not count:
            return

        def column(values: Any, dtype: type) -> np.ndarray:
            return np.array(np.broadcast_to(values, count), dtype)

        place = (process, details.pop("gpu", -1), lane)
        keys, group = distinct(*(column(values, np.int64) for values in place))
        table = {
            "start": column(start, np.int64),
            "end": column(end, np.int64),
            "name": column(name, np.int32),
            "track": self.tracks.encode(keys)[group],
        }
        for detail, dtype in _DETAILS[role].items():
            table[detail] = column(details.get(detail, -1 if detail == "bytes" else 0), dtype)
        if (ids := table.get("correlation")) is not None:
            owner = self._process_numbers.encode(key[0] for key in keys).astype(np.int64)[group]
            table["correlation"] = np.where(ids > 0, (owner << _ID_BITS) + ids % 2**_ID_BITS, 0)
        self._parts[role].append(table)

    def add_ranges(self, start: Any, end: Any, texts: Any, process: Any, thread: Any) -> None:
        """Add NVTX or ROCTx ranges. Those that PyTorch emits for its ops become ops."""
        start, end, process, thread = np.broadcast_arrays(start, end, process, thread)
        kinds = Numbering()
        kind = kinds.encode(map(_without_ids, texts))
        is_op, name, inputs = np.zeros((3, len(kinds)), np.int32)
        for number, (text, sizes, in_autograd) in enumerate(kinds):
            is_op[number] = not _PYTORCH_NOTE.match(text) and bool(
                in_autograd or _OP_NAME.fullmatch(text)
            )
            if mark := _RANK_MARK.fullmatch(text):
                for owner in np.unique(process[kind == number]).tolist():
                    self.processes[owner].rank = int(mark[1])
            name[number] = self.names[text if is_op[number] else note_name(text)]
            inputs[number] = self.inputs[f"{sizes}\0null\0null".encode()]
        for role, wanted in (("op", 1), ("note", 0)):
            rows = (is_op[kind] == wanted) & (end > start)
            columns = (start, end, name[kind], process, thread)
            self.add(role, *(values[rows] for values in columns), inputs=inputs[kind[rows]])

    def add_counters(self, kernel: Any, counter: Any, value: Any, duration_ns: Any) -> None:
        """Add one row for each dispatch and counter. `kernel` holds numbers from `names`.

        Before ROCm 6.3 counters have no times, and `duration_ns` is 0.
        """
        rows = pd.DataFrame(
            {"kernel": kernel, "counter": counter, "total": value, "kernel_ns": duration_ns}
        )
        totals = rows.assign(calls=1).groupby(["kernel", "counter"], as_index=False).sum()
        names = np.array(list(self.names), object)
        self.counters.append(totals.assign(kernel=names[totals["kernel"]])[COUNTER_COLUMNS])

    def named(self, ids: np.ndarray, texts: Mapping[Any, Any], what: str = "unnamed") -> np.ndarray:
        """Turn a file's own string ids into numbers from `names`."""
        group, keys = pd.factorize(ids)
        return self.names.encode(str(texts.get(k) or f"{what} {k}") for k in keys.tolist())[group]

    def has(self, role: str) -> bool:
        return bool(self._parts.get(role))

    def table(self, role: str) -> Table:
        """Return all records of a role, less those whose times cannot be true."""
        parts = self._parts[role]
        types = {"start": np.int64, "end": np.int64, "name": np.int32, "track": np.int32}
        table = {
            column: np.concatenate([np.empty(0, dtype), *(part.pop(column) for part in parts)])
            for column, dtype in (types | _DETAILS[role]).items()
        }
        lost = lost_times(table["start"], table["end"] - table["start"])
        lost |= (table["end"] - table["start"]) > 7 * 86_400 * 10**9
        if lost.any():
            self.damage["gpu_time" if role in GPU_ROLES else "host_time"] += int(lost.sum())
            table = select(table, ~lost)
        parts[:] = [dict(table)] if len(table["start"]) else []
        return table

    def gpu_on(self, track: tuple[int, int, int]) -> GpuInfo:
        return self.gpus.get(track[:2]) or GpuInfo(str(track[1]))

    def tables(self) -> dict[str, Table]:
        """Hand over every role's table, and keep none."""
        tables = {role: self.table(role) for role in (*GPU_ROLES, *HOST_ROLES)}
        self._parts.clear()
        return tables

    def working_gpus(self, tables: Mapping[str, Table]) -> list[GpuInfo]:
        """Return the GPUs that did work, in the order of their numbers."""
        tracks = list(self.tracks)
        used = np.unique(np.concatenate([np.unique(tables[r]["track"]) for r in GPU_ROLES]))
        gpus = {gpu.id: gpu for gpu in (self.gpu_on(tracks[track]) for track in used)}
        return sorted(gpus.values(), key=lambda gpu: (len(gpu.id), gpu.id))

    def of_gpu(self, tables: Mapping[str, Table], gpu_id: str) -> dict[str, Table]:
        """Return one GPU's records and its processes', less their launches to other GPUs."""
        tracks = list(self.tracks)
        is_here = np.array([t[1] >= 0 and self.gpu_on(t).id == gpu_id for t in tracks], bool)
        processes = {track[0] for track in itertools.compress(tracks, is_here)}
        is_here |= np.array([t[1] < 0 and t[0] in processes for t in tracks], bool)
        keep = {role: is_here[table["track"]] for role, table in tables.items()}
        elsewhere = np.concatenate([tables[r]["correlation"][~keep[r]] for r in GPU_ROLES])
        if len(elsewhere):
            here = np.concatenate([tables[r]["correlation"][keep[r]] for r in GPU_ROLES])
            ids = tables["call"]["correlation"]
            keep["call"] &= ~np.isin(ids, elsewhere[elsewhere > 0]) | np.isin(ids, here)
        return {role: select(table, keep[role]) for role, table in tables.items()}


def select(table: Table, rows: np.ndarray) -> Table:
    if rows.dtype == bool and rows.all():
        return dict(table)
    return {column: values[rows] for column, values in table.items()}


def distinct(*columns: np.ndarray) -> tuple[list[tuple[int, ...]], np.ndarray]:
    """Return the distinct rows of some columns, and which of them each row is."""
    group = np.zeros(len(columns[0]), np.int64)
    for values in columns:
        if (values != values[:1]).any():
            group = pd.factorize(group * 2**32 + pd.factorize(values)[0])[0]
    first = np.zeros(group.max(initial=-1) + 1, np.int64)
    first[group] = np.arange(len(group))
    return list(zip(*(values[first].tolist() for values in columns), strict=True)), group


def copy_name(direction: str, source: str = "", target: str = "") -> str:
    """Name a copy from `HtoD`, `MemcpyH2D`, `CopyHostToDevice`, `..._HOST_TO_DEVICE` and such."""
    found = re.search(r"(?i)(host|device|peer|[hdpa])_?(?:to|2)_?([hdpa])", direction)
    short = f"{found[1][0].upper()}to{found[2].upper()}" if found else "(direction unknown)"
    return f"Memcpy {short}" + (f" ({source} -> {target})" if source and target else "")


def note_name(text: str) -> str:
    """Give a wait for a batch, or a collective, the name by which the analysis knows it."""
    if collective := _COLLECTIVE_CALL.fullmatch(text):
        return f"nccl:{collective[1]}"
    is_loader = _LOADER.search(text) and not text.startswith(_LOADER_NOTE)
    return f"{_LOADER_NOTE} {text}" if is_loader else text


def inputs_text(dims: Any, types: Any, values: Any = None) -> bytes:
    return "\0".join(json.dumps(part) for part in (dims, types, values)).encode()


def _without_ids(text: Any) -> tuple[str, str, bool]:
    """`aten::mm, seq = 7, op_id = 9, sizes = [[2, 3], [3, 4]]` is a name and its sizes.

    Also say whether it has a sequence number: ops and autograd functions do, and ranges do not.
    """
    text = str(text)
    if not (suffix := _PYTORCH_SUFFIX.search(text)):
        return text, "null", False
    sizes = _SIZES.search(text, suffix.start())
    in_autograd = bool(_SEQUENCE.match(text, suffix.start()))
    return text[: suffix.start()], sizes[1] if sizes else "null", in_autograd
