"""rocprofv3's CSV files: one recording is a set of them that share a prefix."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.traces.raw.formats.records import GpuInfo, Records, copy_name
from leverbook.traces.raw.formats.unpack import cut_off, read_head, whole_pieces

# The columns that tell each kind of file. The first match wins.
_SIGNS = {
    "counters": {"kernel_name", "counter_name", "counter_value"},
    "kernels": {"kernel_name", "agent_id", "start_timestamp", "end_timestamp"},
    "copies": {"direction", "source_agent_id", "destination_agent_id", "start_timestamp"},
    "calls": {"domain", "function", "thread_id", "start_timestamp", "end_timestamp"},
    "agents": {"node_id", "agent_type", "product_name"},
}
_TEXT = re.compile(r"name$|agent_id$|agent_type|direction|domain|function|guid")
_SUFFIX = re.compile(
    r"(?:(?:kernel|hip_api|marker_api|rccl_api|memory_copy|regions?)_trace|agent_info"
    r"|counter_collection(?:_trace)?)\.csv(?:\.gz)?$",
    re.I,
)
_BLOCK_BYTES = 2**21


def kind_of(head: bytes) -> str | None:
    columns = set(_header(head)[0])
    return next((kind for kind, signs in _SIGNS.items() if signs <= columns), None)


def _header(head: bytes) -> tuple[list[str], str]:
    line = (head[:4096].decode("utf-8-sig", "replace").splitlines() or [""])[0].replace("\0", "")
    delimiter = max(",;\t", key=line.count)
    names = next(csv.reader([line], delimiter=delimiter), [])
    return [name.strip().lower() for name in names], delimiter


def other_files(path: Path) -> dict[Path, str]:
    """Return the rest of a recording's files, each with its kind."""
    prefix, is_renamed = _SUFFIX.sub("", path.name), not _SUFFIX.search(path.name)
    kinds = {}
    for file in sorted(path.parent.glob("*.[cC][sS][vV]*")):
        if file != path and (is_renamed or _SUFFIX.sub("", file.name) == prefix):
            with suppress(InputError):
                kinds[file] = kind_of(read_head(file))
    if is_renamed and "kernels" in kinds.values():
        return {}
    wanted = ["copies", "calls", "agents"]
    # Before ROCm 6.3 counters have no times, and the kernel trace of the same run has to give them.
    if "start_timestamp" not in _header(read_head(path))[0]:
        wanted.append("kernels")
    return {file: kind for file, kind in kinds.items() if kind and kind in wanted}


def read(records: Records) -> None:
    head = read_head(records.path)
    files = {records.path: kind_of(head), **other_files(records.path)}
    if files[records.path] not in ("kernels", "counters"):
        raise InputError(
            f"{records.path}: is one of rocprofv3's files, but not the one with the kernels; "
            "give its folder or the kernel_trace.csv, which --runtime-trace writes."
        )
    if "kernels" not in files.values() and "end_timestamp" not in _header(head)[0]:
        raise InputError(
            f"{records.path}: has counters but no times, as before ROCm 6.3; collect them with "
            "--kernel-trace as well, and keep both files in one folder."
        )
    reader = _Reader(records)
    for file, kind in files.items():
        for batch in _batches(file, _WANTED[str(kind)], records.warnings):
            getattr(reader, str(kind))(batch)
    reader.finish()


_TIMES = ("start_timestamp", "end_timestamp", "correlation_id", "guid")
_WANTED = {
    "kernels": (*_TIMES, "kernel_name", "agent_id", "queue_id", "stream_id"),
    "counters": (
        *_TIMES,
        "kernel_name",
        "agent_id",
        "queue_id",
        "dispatch_id",
        *_SIGNS["counters"],
    ),
    "copies": (
        *_TIMES,
        "direction",
        "source_agent_id",
        "destination_agent_id",
        "stream_id",
        "size",
    ),
    "calls": (*_TIMES, "domain", "function", "thread_id"),
    "agents": ("guid", "node_id", "logical_node_id", "agent_type", "product_name", "cu_count"),
}


class _Pieces(io.RawIOBase):
    def __init__(self, path: Path) -> None:
        self._pieces, self._rest = whole_pieces(path), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(filter(None, self._pieces), b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _batches(path: Path, wanted: tuple[str, ...], warnings: list[str]) -> Iterator[pd.DataFrame]:
    import pyarrow as pa
    from pyarrow import csv as arrow_csv

    header, delimiter = _header(read_head(path))
    types = {
        name: pa.dictionary(pa.int32(), pa.string())
        if _TEXT.search(name)
        else (pa.float64() if name == "counter_value" else pa.int64())
        for name in header
        if name in wanted
    }
    reading = arrow_csv.ReadOptions(
        use_threads=False, block_size=_BLOCK_BYTES, column_names=header, skip_rows=1
    )
    converting = arrow_csv.ConvertOptions(
        column_types=types, include_columns=list(types), null_values=[]
    )
    file, parsing = io.BufferedReader(_Pieces(path)), arrow_csv.ParseOptions(delimiter=delimiter)
    try:
        # In parts of whole lines: Arrow's own streaming reads far ahead, on a thread of its own.
        while text := file.read(16 * _BLOCK_BYTES) + file.readline():
            table = arrow_csv.read_csv(pa.py_buffer(text), reading, parsing, converting)
            reading.skip_rows = 0
            if not text.endswith((b"\n", b"\r")):
                warnings.append(
                    f"The last row of {path.name} has no line end, so the file may be cut off; "
                    "if it is, copy it again."
                )
            yield table.to_pandas(use_threads=False)
    except pa.ArrowInvalid as error:
        if "conversion error" in str(error):
            raise InputError(
                f"{path}: has a cell that is not as rocprofv3 writes it ({str(error)[:160]}); "
                "a spreadsheet may have rounded it, so give the original file."
            ) from None
        raise cut_off(path, "a row has the wrong number of cells") from None


class _Reader:
    """Adds each kind of batch. Only `rocpd convert` joins recordings, each with its `guid`."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._processes: dict[str, int] = {}
        self._agents: dict[str, int] = {}
        self._cards: dict[str, dict[str, Any]] = {}
        self._counted: list[pd.DataFrame] = []

    def _numbers(self, texts: pd.Series, numbers: dict[str, int]) -> np.ndarray:
        known = [numbers.setdefault(text, len(numbers)) for text in texts.cat.categories]
        return np.array(known, np.int64)[texts.cat.codes]

    def _names(self, texts: pd.Series, rename: Any = str) -> np.ndarray:
        return self._records.names.encode(map(rename, texts.cat.categories))[texts.cat.codes]

    def _add(self, role: str, rows: pd.DataFrame, name: Any, lane: Any, **details: Any) -> None:
        process = self._numbers(rows["guid"], self._processes) if "guid" in rows else 0
        start, end = rows["start_timestamp"], rows["end_timestamp"]
        if role == "range":
            self._records.add_ranges(start.to_numpy(), end.to_numpy(), name, process, lane)
        else:
            ids = rows.get("correlation_id", 0)
            self._records.add(role, start, end, name, process, lane, correlation=ids, **details)

    def kernels(self, rows: pd.DataFrame) -> None:
        lane = rows.get("stream_id", rows.get("queue_id", 0))
        gpu = self._numbers(rows["agent_id"], self._agents)
        self._add("kernel", rows, self._names(rows["kernel_name"]), lane, gpu=gpu)

    def counters(self, rows: pd.DataFrame) -> None:
        if missing := {"dispatch_id", "agent_id"} - set(rows):
            raise InputError(
                f"{self._records.path}: has no column {min(missing).title()}; "
                "give the file as rocprofv3 wrote it."
            )
        # Each dispatch has a row for each counter, so its kernel is added once, at the end.
        self._counted.append(rows)

    def copies(self, rows: pd.DataFrame) -> None:
        source, target = (
            self._numbers(rows[f"{end}_agent_id"], self._agents)
            for end in ("source", "destination")
        )
        direction = rows["direction"].astype(str).map(copy_name)
        keep = (direction != "Memcpy HtoH").to_numpy()
        gpu = np.where(direction == "Memcpy HtoD", target, source)[keep]
        rows = rows[keep]
        name = self._names(rows["direction"], copy_name)
        self._add(
            "copy", rows, name, rows.get("stream_id", -1), gpu=gpu, bytes=rows.get("size", -1)
        )

    def calls(self, rows: pd.DataFrame) -> None:
        calls = rows[rows["domain"].str.startswith("HIP_RUNTIME_API")]
        names = self._names(calls["function"].cat.remove_unused_categories())
        self._add("call", calls, names, calls["thread_id"])
        ranges = rows[rows["domain"].str.startswith(("MARKER_CORE", "RCCL_API"))]
        self._add("range", ranges, ranges["function"].tolist(), ranges["thread_id"].to_numpy())

    def agents(self, rows: pd.DataFrame) -> None:
        for index, card in enumerate(rows[rows["agent_type"] == "GPU"].to_dict("records")):
            logical = card.get("logical_node_id", card["node_id"])
            self._cards |= {str(card["node_id"]): card, f"Agent {logical}": card}
            self._cards[f"GPU {index}"] = card

    def finish(self) -> None:
        if self._counted:
            self._add_counted(pd.concat(self._counted))
        agents = list(self._agents)
        for process, gpu in {track[:2] for track in self._records.tracks if track[1] >= 0}:
            card = self._cards.get(agents[gpu], {})
            label = agents[gpu].removeprefix("GPU ").lower()
            info = GpuInfo(label, card.get("product_name"), card.get("cu_count"))
            self._records.gpus[process, gpu] = info

    def _add_counted(self, rows: pd.DataFrame) -> None:
        rows = rows.astype({name: "category" for name in rows if _TEXT.search(str(name))})
        dispatch = [name for name in ("guid", "agent_id", "dispatch_id") if name in rows]
        if is_timed := "end_timestamp" in rows:
            self.kernels(rows.drop_duplicates(dispatch))
        rows["counter_value"] = rows.groupby([*dispatch, "counter_name"])[
            "counter_value"
        ].transform("sum")
        rows = rows.drop_duplicates([*dispatch, "counter_name"])
        self._records.add_counters(
            self._names(rows["kernel_name"]),
            rows["counter_name"].to_numpy(str),
            rows["counter_value"].to_numpy(),
            (rows["end_timestamp"] - rows["start_timestamp"]).to_numpy() if is_timed else 0,
        )
