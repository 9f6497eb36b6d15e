"""What XLA's events mean, whether they came from the protobuf or from the JSON."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from leverbook.errors import InputError
from leverbook.traces.raw.formats.hlo import Instruction
from leverbook.traces.raw.formats.records import (
    GpuInfo,
    Numbering,
    Records,
    Table,
    copy_name,
    inputs_text,
    note_name,
    select,
)

# The stats that say what an event is. Events alike in these and in name are of one kind.
STATS = (
    *("hlo_op", "hlo_module", "program_id", "name", "tf_op", "annotation", "step_num"),
    *("memcpy_details", "memset_details", "flops", "bytes_accessed"),
)
GPU_PLANE = re.compile(r"/device:GPU:(\d{1,9})")
HOST_PLANE = re.compile(r"/host:(?!metadata)")
_DISPATCH = re.compile(r"PjitFunction|Execute|ExecutorState::Process|FunctionRun")
_PYTHON_CALL = re.compile(r"\$(\S+):(\d+) (.*)")
_TF_OP = re.compile(r"([^#]+):(\w+)(?:#.*)?", re.S)
_COPY_END = re.compile(r"kind_(src|dst):(pageable|pinned|device)")
_COLLECTIVE = re.compile(r"all-(?:reduce|gather|to-all)|reduce-scatter|collective-permute")
_NUMBER = re.compile(r"\.\d+|(?:_\d+)+$")
_FUSION = re.compile(r"(\w*(?:fusion|wrapped_)\w*)(?:\.kd)?")
_GRAPH_NODE = "GraphNodeLaunch"
_CALL = re.compile(rf"(?:(?:hip|cu|cuda)[A-Z]\w+|{_GRAPH_NODE})(?=$| \()")

Kind = tuple[str, tuple[Any, ...]]


@dataclass
class Events:
    """A file's events. `kind` is a number from `kinds`: a name, and the values of `STATS`."""

    kinds: Numbering = field(default_factory=Numbering)
    # Batches of `start`, `end`, `kind`, `correlation` and `lane`, by GPU; -1 is the host.
    batches: dict[int, list[Table]] = field(default_factory=dict)
    thread_names: dict[int, str] = field(default_factory=dict)
    gpus: dict[int, GpuInfo] = field(default_factory=dict)
    has_tpu: bool = False
    instruction: Callable[[Any, str], Instruction | None] = lambda program, name: None

    def take(self, gpu: int) -> Table:
        parts = self.batches.pop(gpu, [])
        return {
            column: np.concatenate([np.empty(0, np.int32), *(part.pop(column) for part in parts)])
            for column in ("start", "end", "kind", "correlation", "lane")
        }


def is_work(line: str) -> bool:
    """A GPU's other lines are derived from its streams, and repeat their time."""
    return line.startswith("Stream #")


def stream_number(line: str) -> int:
    return int(found[1]) if (found := re.match(r"Stream #(\d{1,9})", line)) else 0


def add_events(records: Records, events: Events) -> None:
    kinds = [(name, dict(zip(STATS, values, strict=True))) for name, values in events.kinds]
    if not any(gpu >= 0 for gpu in events.batches):
        cause = (
            "was made on TPUs, and only GPUs are read" if events.has_tpu else "has no GPU events"
        )
        raise InputError(
            f"{records.path}: is an XLA profile that {cause}; record on a GPU, and call "
            "block_until_ready() on a result before the trace stops."
        )
    host = events.take(-1)
    works = {gpu: events.take(gpu) for gpu in sorted(events.batches)}
    host = _split_graph_launches(host, list(works.values()), kinds)
    calls = _add_host(records, host, kinds, events.thread_names)
    for gpu in list(works):
        work = works.pop(gpu)
        records.gpus[0, gpu] = events.gpus.get(gpu, GpuInfo(str(gpu)))
        _add_work(records, work, gpu, kinds)
        _add_ops(records, work, gpu, calls, kinds, events.instruction)


def _by_kind(table: Table, kinds: list[Any], describe: Callable[..., Any], width: int) -> Any:
    """Return `width` integer columns, worked out once for each kind that the table holds."""
    values = np.zeros((width, len(kinds)), np.int64)
    for number in np.flatnonzero(np.bincount(table["kind"], minlength=1)):
        values[:, number] = describe(*kinds[number])
    return [column[table["kind"]] for column in values]


def _split_graph_launches(host: Table, works: list[Table], kinds: list[Any]) -> Table:
    """Give each kernel of a graph its own part of the graph's launch, so that it can have an op.

    XLA launches most of a program as graphs, and its kernels still name their instructions.
    """
    is_graph = np.array(["GraphLaunch" in name for name, _ in kinds], bool)[host["kind"]]
    if not len(launches := np.flatnonzero(is_graph & (host["correlation"] > 0))):
        return host
    launches = launches[np.argsort(host["correlation"][launches])]
    # This leaves room for a graph's nodes between the ids, which stay in the order of launch.
    for table in (host, *works):
        table["correlation"] = table["correlation"].astype(np.int64) << 20
    kinds.append((_GRAPH_NODE, dict.fromkeys(STATS)))
    ids, parts, is_whole = host["correlation"][launches], [], np.ones(len(is_graph), bool)
    for work in works:
        rows = np.flatnonzero(np.isin(work["correlation"], ids))
        rows = rows[np.lexsort((work["start"][rows], work["correlation"][rows]))]
        graph = np.searchsorted(ids, work["correlation"][rows])
        turn, count = np.arange(len(rows)) - np.searchsorted(graph, graph), np.bincount(graph)
        work["correlation"][rows] += turn
        part = select(host, launches[graph])
        start, length = part["start"], part["end"] - part["start"]
        part["start"], part["end"] = (start + length * (turn + n) // count[graph] for n in (0, 1))
        part["kind"][:], part["correlation"] = len(kinds) - 1, work["correlation"][rows]
        parts.append(part)
        is_whole[launches[graph]] = False
    parts.append(select(host, is_whole))
    return {column: np.concatenate([part[column] for part in parts]) for column in host}


def _add_work(records: Records, work: Table, gpu: int, kinds: list[Any]) -> None:
    def describe(name: str, stats: Mapping[str, Any]) -> tuple[int, int, int]:
        details = str(stats["memcpy_details"] or stats["memset_details"] or "")
        size = (
            int(found[1]) if (found := re.search(r"(?:size|num_bytes):(\d{1,18})", details)) else -1
        )
        if stats["memcpy_details"] or name.startswith("Memcpy"):
            ends = {end: memory.title() for end, memory in _COPY_END.findall(details)}
            return 1, records.names[copy_name(name, ends.get("src", ""), ends.get("dst", ""))], size
        if stats["memset_details"] or name.startswith("Memset"):
            return 2, records.names["Memset (Device)"], size
        return 0, records.names[name], -1

    role, work["name"], work["bytes"] = _by_kind(work, kinds, describe, 3)
    for number, name in enumerate(("kernel", "copy", "fill")):
        rows = select(work, role == number)
        del rows["kind"]
        records.add(name, process=0, gpu=gpu, **rows)


def _add_host(records: Records, host: Table, kinds: list[Any], threads: dict[int, str]) -> Table:
    """Add the host's events, and return its calls in the order of their correlation ids."""

    def call_name(name: str, stats: Mapping[str, Any]) -> int:
        if call := _CALL.match(name):
            return records.names[call[0]]
        # Older files name a launch after its work.
        details = str(stats["memcpy_details"] or stats["memset_details"] or "")
        if verb := re.match(r"Mem(?:cpy|set)\w*", name):
            return records.names[verb[0] + ("" if "async:0" in details else "Async")]
        return records.names["LaunchKernel"]

    def describe(name: str, stats: Mapping[str, Any]) -> tuple[int, int]:
        if str(stats["step_num"]).isdecimal():
            return 1, records.names[f"ProfilerStep#{stats['step_num']}"]
        if name.startswith("$"):
            return 2, records.names[_PYTHON_CALL.sub(r"\1(\2): \3", name).removeprefix("$")]
        if _DISPATCH.search(name):
            return 0, records.names[name]
        return 1, records.names[note_name(name)]

    is_call = host["correlation"] > 0
    calls, rest = select(host, is_call), select(host, ~is_call & (host["end"] > host["start"]))
    host.clear()
    role, rest["name"] = _by_kind(rest, kinds, describe, 2)
    _join_threads(calls, select(rest, role == 0), threads)
    for number, name in enumerate(("op", "note", "frame")):
        rows = select(rest, role == number)
        records.add(name, rows["start"], rows["end"], rows["name"], 0, rows["lane"])
    (calls["name"],) = _by_kind(calls, kinds, call_name, 1)
    del calls["kind"]
    records.add("call", process=0, **calls)
    del calls["name"]
    return select(calls, np.argsort(calls["correlation"], kind="stable"))


def _join_threads(calls: Table, dispatch: Table, threads: dict[int, str]) -> None:
    """ROCm lists a thread's launches apart from its other events. Put them back by their times."""
    lanes = {
        lane: select(dispatch, dispatch["lane"] == lane) for lane in np.unique(dispatch["lane"])
    }
    spans = {lane: (np.sort(t["start"]), np.sort(t["end"])) for lane, t in lanes.items()}
    for lane in np.unique(calls["lane"]).tolist():
        if not threads.get(lane, "").startswith("Host Threads/") or not spans:
            continue
        times = calls["start"][calls["lane"] == lane][:1000]
        # The deepest in dispatch at each launch is the thread that made it.
        depth = {
            other: np.searchsorted(begun, times) - np.searchsorted(ended, times)
            for other, (begun, ended) in spans.items()
        }
        best = max(depth, key=lambda other: ((depth[other] > 0).sum(), depth[other].sum()))
        if (depth[best] > 0).mean() > 0.9:
            calls["lane"][calls["lane"] == lane] = best
            del spans[best]


def _add_ops(
    records: Records, work: Table, gpu: int, calls: Table, kinds: list[Any], find: Any
) -> None:
    """Put an op, and a range for its scope, around the launches of each HLO instruction."""
    instructions, programs = Numbering(None), Numbering()

    def describe(name: str, stats: Mapping[str, Any]) -> tuple[int, ...]:
        op, scope = stats["hlo_op"], stats["name"] or ""
        # Some versions name only the graph, but a fusion's kernel is named after the fusion.
        if str(op).startswith("command_buffer"):
            op = fusion[1] if (fusion := _FUSION.fullmatch(name)) else None
        elif not op:
            found = _TF_OP.fullmatch(str(stats["annotation"] or stats["tf_op"] or ""))
            op, scope = (found[2], found[1]) if found else (None, "")
        if not op:
            return 0, 0, 0, 0, 0, 0
        program = stats["program_id"] or stats["hlo_module"]
        inputs = _inputs(find(stats["program_id"], op), stats)
        scope = str(scope or stats["hlo_module"] or "")
        note = scope.rpartition("/")[0] or scope or "(no scope)"
        if collective := _COLLECTIVE.match(str(op)):
            note = "nccl:" + collective[0].replace("collective-permute", "send").replace("-", "_")
        return (
            instructions[program, op, scope],
            programs[program],
            records.names[_NUMBER.sub("", str(op))],
            records.inputs[inputs],
            records.stacks[scope],
            records.names[note],
        )

    place = np.searchsorted(calls["correlation"], work["correlation"])
    is_linked = np.append(calls["correlation"], -1)[place] == work["correlation"]
    # A call with several GPU events may stand for several instructions.
    rows = np.flatnonzero(is_linked & (np.bincount(place)[place] == 1))
    rows = rows[np.lexsort((calls["start"][place[rows]], calls["lane"][place[rows]]))]
    start, end, lane = (calls[column][place[rows]] for column in ("start", "end", "lane"))
    (instruction, program, name, inputs, stack, scope) = (
        values.astype(np.int32)
        for values in _by_kind({"kind": work["kind"][rows]}, kinds, describe, 6)
    )
    opens = (np.diff(instruction, prepend=-1) != 0) | (np.diff(lane, prepend=-1) != 0)
    # A program of one instruction runs it back to back: its first kernel opens each call.
    is_alone = np.bincount([programs[key[0]] for key in instructions if key] or [0]) == 1
    first_kernel = work["name"][rows][np.flatnonzero(opens)[np.cumsum(opens) - 1]]
    opens |= is_alone[program] & (work["name"][rows] == first_kernel)
    first = np.flatnonzero(opens)
    last = np.append(first[1:], len(opens)) - 1
    is_op = instruction[first] > 0
    first, last = first[is_op], last[: len(is_op)][is_op]
    span = {"start": start[first], "end": end[last], "process": 0, "lane": lane[first]}
    records.add("op", name=name[first], inputs=inputs[first], stack=stack[first], **span)
    records.add("note", name=scope[first], inputs=inputs[first], **span)


def _inputs(instruction: Instruction | None, stats: Mapping[str, Any]) -> bytes:
    operands = instruction.operands if instruction else []
    cost = instruction.cost if instruction else None
    flops, moved = (_count(stats[key]) for key in ("flops", "bytes_accessed"))
    if moved:
        # XLA's own counts come before ours.
        cost = (cost or {"family": "custom", "dtype": ""}) | {"flops": flops, "bytes": moved}
    dims, types = [t.dims for t in operands], [t.dtype for t in operands]
    return inputs_text(dims, types, cost and [cost])


def _count(value: Any) -> int:
    return int(found[0]) if (found := re.match(r"\d{1,18}", str(value))) else 0
