"""rocprofv3's JSON. The long lists of records are decoded a piece at a time, the rest at once."""

from __future__ import annotations

import codecs
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from leverbook.errors import InputError
from leverbook.traces.raw.formats.records import GpuInfo, Records, copy_name, distinct
from leverbook.traces.raw.formats.unpack import cut_off, whole_pieces

# The most that the text around the records, or one record, may take.
MAX_JSON_PART_BYTES = 512 * 2**20
SIGN = re.compile(rb'\s*\{\s*"rocprofiler-sdk-tool"\s*:')
_LIST = re.compile(
    rb'"(kernel_dispatch|memory_copy|counter_collection|memory_allocation|scratch_memory'
    rb'|(?:hip|hsa|marker|rccl)_api)"\s*:\s*\[\s*(?=\{\s*("\w+"))'
)
_GPU_AGENT = 2


class _Handle(Struct, gc=False, frozen=True):
    handle: int = 0


class _Ids(Struct, gc=False, frozen=True):
    internal: int = 0


class _Dispatch(Struct, gc=False, frozen=True):
    agent_id: _Handle = _Handle()
    queue_id: _Handle = _Handle()
    kernel_id: int = 0
    dispatch_id: int = 0


class _Value(Struct, gc=False):
    counter_id: _Handle
    value: float


class _Record(Struct, gc=False):
    """Any record, or an entry of a table of strings."""

    start_timestamp: int = 0
    end_timestamp: int = 0
    kind: int = 0
    operation: int = 0
    thread_id: int = 0
    correlation_id: _Ids = _Ids()
    stream_id: _Handle | None = None
    dispatch_info: _Dispatch = _Dispatch()
    src_agent_id: _Handle = _Handle()
    dst_agent_id: _Handle = _Handle()
    bytes: int = -1
    key: int = 0
    value: str | None = None
    dispatch_data: _Record | None = None
    records: tuple[_Value, ...] = ()


class _Symbol(Struct, gc=False):
    kernel_id: int
    formatted_kernel_name: str = ""
    kernel_name: str = ""


class _Process(Struct):
    """One process. Each long list has been replaced by its number."""

    agents: list[dict[str, Any]]
    kernel_symbols: list[_Symbol]
    strings: dict[str, Any]
    buffer_records: dict[str, Any]
    metadata: dict[str, Any] = {}
    counters: list[dict[str, Any]] = []
    callback_records: dict[str, Any] = {}


class _File(Struct):
    processes: list[_Process] | _Process = msgspec.field(name="rocprofiler-sdk-tool")


_DECODER = msgspec.json.Decoder(list[_Record])


def read(records: Records) -> None:
    lists: list[list[Any]] = []
    try:
        outline = _outline(records.path, lists)
        processes = msgspec.json.decode(outline.removeprefix(codecs.BOM_UTF8), type=_File).processes
    except msgspec.ValidationError as error:
        raise InputError(
            f"{records.path}: is of an unknown version of rocprofv3's JSON ({error}); "
            "record with --output-format rocpd or csv."
        ) from None
    except msgspec.DecodeError as error:
        raise cut_off(records.path, str(error).partition(" (byte")[0]) from None
    for number, process in enumerate(processes if isinstance(processes, list) else [processes]):
        _add_process(records, number, process, lists)


def _outline(path: Path, lists: list[list[Any]]) -> bytearray:
    """Return the file with each long list moved to `lists`, as batches of columns."""
    outline, text, pieces = bytearray(), b"", whole_pieces(path)
    while True:
        if found := _LIST.search(text):
            outline += text[: found.end()] + b"%d]" % len(lists)
            lists.append([])
            text = text[found.end() :]
            for batch, text in _batches(path, text, pieces, found[2]):  # noqa: B007, B020
                lists[-1].append(_columns(found[1].decode(), batch))
        elif more := next(filter(None, pieces), b""):
            outline += text[:-256]
            text = text[-256:] + more
            _check_size(path, outline)
        else:
            return outline + text


def _batches(
    path: Path, text: bytes, pieces: Iterator[bytes], first_key: bytes
) -> Iterator[tuple[list[_Record], bytes]]:
    """Yield a list's records, with the text after them. A piece is cut where a record starts."""
    boundary = re.compile(rb"\}\s*(,)\s*\{\s*" + first_key)
    for more in itertools.chain(filter(None, pieces), [b""]):
        text += more
        _check_size(path, text)
        cuts = [found.start(1) for found in boundary.finditer(text, max(len(text) - 2**14, 0))]
        cut = cuts[-1] if cuts and more else len(text)
        try:
            batch = _DECODER.decode(b"[" + text[:cut] + b"]")
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError as error:
            if ended := re.search(r"trailing characters \(byte (\d+)", str(error)):
                end = text.rindex(b"]", 0, int(ended[1]) - 1) + 1
                yield _DECODER.decode(b"[" + text[:end]), text[end:]
                return
            if not more or len(text) > 2**24:
                raise
            continue
        if cut < len(text):
            text = text[cut + 1 :]
            yield batch, text
    raise cut_off(path, "it ends inside a list of records")


def _check_size(path: Path, text: bytes | bytearray) -> None:
    if len(text) > MAX_JSON_PART_BYTES:
        raise InputError(
            f"{path}: has over {MAX_JSON_PART_BYTES >> 20} MiB that are not kernels, copies, calls "
            "or ranges; record with --runtime-trace alone, or with --output-format rocpd."
        )


def _columns(kind: str, batch: list[_Record]) -> Any:
    if kind == "counter_collection":
        return [(r.dispatch_data, _sums(r.records)) for r in batch if r.dispatch_data]
    if batch and batch[0].value is not None:
        return {entry.key: entry.value for entry in batch}
    more: list[tuple[int, ...]]
    if kind == "kernel_dispatch":
        more = [
            (d.kernel_id, d.agent_id.handle, (r.stream_id or d.queue_id).handle)
            for r in batch
            for d in (r.dispatch_info,)
        ]
    elif kind == "memory_copy":
        more = [
            (r.kind, r.operation, stream.handle, r.bytes, source.handle, target.handle)
            for r in batch
            for stream, source, target in [
                (r.stream_id or _Handle(-1), r.src_agent_id, r.dst_agent_id)
            ]
        ]
    elif kind in ("hip_api", "marker_api", "rccl_api"):
        more = [(r.kind, r.operation, r.thread_id) for r in batch]
    else:
        return None
    times = [(r.start_timestamp, r.end_timestamp, r.correlation_id.internal) for r in batch]
    flat = itertools.chain.from_iterable
    parts = (np.fromiter(flat(rows), np.int64).reshape(len(batch), -1) for rows in (times, more))
    return np.hstack(list(parts)).T


def _sums(values: tuple[_Value, ...]) -> Counter[int]:
    """A counter has a value for each block of the chip that counts."""
    sums: Any = Counter()
    for value in values:
        sums[value.counter_id.handle] += value.value
    return sums


def _add_process(records: Records, number: int, process: _Process, lists: list[list[Any]]) -> None:
    def take(table: dict[str, Any], key: str) -> list[Any]:
        return [batch for place in table.get(key, []) for batch in _emptied(lists[place])]

    def columns(key: str) -> list[np.ndarray]:
        batches = take(process.buffer_records, key)
        return [np.hstack(batches)] if batches else []

    def operations(kind: np.ndarray, operation: np.ndarray) -> tuple[np.ndarray, list[Any]]:
        keys, group = distinct(kind, operation)
        table = process.strings["buffer_records"]
        return group, [(table[k]["kind"], str(table[k]["operations"][o])) for k, o in keys]

    gpus = _describe(records, number, process)
    symbols = {
        s.kernel_id: s.formatted_kernel_name or s.kernel_name for s in process.kernel_symbols
    }
    counted = list(itertools.chain(*take(process.callback_records, "counter_collection")))
    dispatches = columns("kernel_dispatch")
    if counted:
        names = {counter["id"]["handle"]: counter["name"] for counter in process.counters}
        _add_counters(records, counted, symbols, names)
        dispatches = dispatches or [_columns("kernel_dispatch", [data for data, _ in counted])]
    for start, end, ids, kernel, gpu, lane in dispatches:
        name = records.named(kernel, symbols, "kernel")
        records.add("kernel", start, end, name, number, lane, gpu=gpu, correlation=ids)
    for batch in columns("memory_copy"):
        batch = batch[:, np.isin(batch[7], gpus) | np.isin(batch[8], gpus)]
        start, end, ids, kind, operation, lane, size, source, target = batch
        group, kinds = operations(kind, operation)
        name = records.names.encode(copy_name(text) for _, text in kinds)[group]
        gpu = np.where(np.isin(source, gpus), source, target)
        records.add("copy", start, end, name, number, lane, gpu=gpu, correlation=ids, bytes=size)
    for start, end, ids, kind, operation, thread in columns("hip_api"):
        group, kinds = operations(kind, operation)
        name = records.names.encode(text for _, text in kinds)[group]
        rows = np.array([domain.startswith("HIP_RUNTIME") for domain, _ in kinds], bool)[group]
        records.add(
            "call", start[rows], end[rows], name[rows], number, thread[rows], correlation=ids[rows]
        )
    messages = {k: v for part in take(process.strings, "marker_api") for k, v in part.items()}
    for start, end, ids, kind, operation, thread in columns("marker_api") + columns("rccl_api"):
        group, kinds = operations(kind, operation)
        pairs = zip(ids.tolist(), group.tolist(), strict=True)
        texts = [messages.get(key) or kinds[which][1] for key, which in pairs]
        records.add_ranges(start, end, texts, number, thread)


def _emptied(batches: list[Any]) -> Iterator[Any]:
    while batches:
        yield batches.pop(0)


def _describe(records: Records, number: int, process: _Process) -> list[int]:
    host = process.metadata.get("node", {}).get("hostname")
    records.processes[number].host = host and str(host)
    gpus = [agent for agent in process.agents if agent.get("type") == _GPU_AGENT]
    for index, agent in enumerate(gpus):
        name, units = agent.get("product_name"), agent.get("cu_count")
        records.gpus[number, agent["id"]["handle"]] = GpuInfo(
            str(agent.get("gpu_index", index)), name and str(name), units and int(units)
        )
    return [agent["id"]["handle"] for agent in gpus]


def _add_counters(
    records: Records, counted: list[Any], symbols: dict[int, str], names: dict[int, str]
) -> None:
    rows = [
        (data.dispatch_info.kernel_id, names[key], value, data.end_timestamp - data.start_timestamp)
        for data, sums in counted
        for key, value in sums.items()
    ]
    if rows:
        kernel, counter, value, duration = map(np.array, zip(*rows, strict=True))
        records.add_counters(records.named(kernel, symbols, "kernel"), counter, value, duration)
