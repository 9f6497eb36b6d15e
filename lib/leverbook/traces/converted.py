"""Turn the records of another profiler into the tables that the PyTorch reader gives."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.traces.health import check_health
from leverbook.traces.inferred_steps import Steps, find_marked_steps, infer_steps
from leverbook.traces.link import link
from leverbook.traces.model import WORK_KINDS, Device, Inputs, Source, Trace, is_kind, named
from leverbook.traces.raw import GPU_ROLES, Format, GpuInfo, Records, Table, read_records
from leverbook.traces.read import comm_kernel_search

# A GPU with less than this share of the busiest one's kernel time was only touched.
MIN_KERNEL_SHARE = 0.01
COUNTER_RUN = "a run with hardware counters has no true timeline, as its kernels run one at a time"

_FRAMEWORKS = {
    "JAX": re.compile(r"^PjitFunction|^p?jit[(_]|^(?:loop|input)_\w*fusion|^gemm_fusion_dot"),
    "PyTorch": re.compile(r"at::native|^aten::|c10::|^triton_(?:poi|red|per)_|^_ZN2at6native"),
}
_EMIT = "run the steps inside torch.autograd.profiler.emit_nvtx(record_shapes=True)"
_RANGE = "put a range (torch.cuda.nvtx.range) named"
_PYTORCH = "PyTorch's profiler records them"
_HOW_TO_RECORD = {
    "rocprofv3": {"launches": "record with rocprofv3 --runtime-trace"},
    "RPD": {"launches": "record with runTracer.sh, which traces HIP calls"},
    "Nsight Systems": {
        "launches": "record with nsys profile --trace=cuda,nvtx",
        "ops": "record with nsys profile --pytorch=autograd-shapes-nvtx",
    },
    "XLA": {
        "launches": "record with jax.profiler.trace and the host tracer on",
        "ops": "record with XLA_FLAGS=--xla_gpu_enable_command_buffer= to launch them one by one",
        "shapes": "give the .xplane.pb file of a job that XLA compiled",
        "loader": "put a jax.profiler.TraceAnnotation named get_batch around each fetch",
        "stacks": "record with the Python tracer on",
        "steps": "put a jax.profiler.StepTraceAnnotation around each step",
    },
}
_HOW_OTHERWISE = {
    "ops": _EMIT,
    "shapes": _PYTORCH,
    "loader": f"{_RANGE} get_batch around each fetch",
    "stacks": _PYTORCH,
    "steps": f"{_RANGE} step around each",
}
_HOW_WITHOUT_PYTORCH = {
    "ops": "on an AMD GPU, a pass of rocprofv3 --pmc in the same folder measures them",
    "loader": "put an NVTX or ROCTx range named get_batch around each fetch",
    "steps": "put an NVTX or ROCTx range named step around each",
}
_LACKING = {
    "launches": "The recording has no host calls, so the cause of idle time is unknown",
    "ops": "The recording has no ops, so kernels are sorted by name and their FLOPs are unknown",
    "shapes": "The ops lack shapes or data types, so their FLOPs are unknown",
    "loader": "Waits for the data loader are not marked, so they would count as other host work",
    "stacks": "The recording has no Python stacks, so findings cannot name a line",
    "steps": "No steps are marked and none could be inferred, so the step time is unknown",
}
_NO_ALLOCATIONS = ("time_ns", "allocated_bytes", "total_allocated", "total_reserved", "device_type")


def convert(path: Path, file_format: Format, comm_kernels: Sequence[str]) -> list[Trace]:
    """Return a trace for each GPU that did work."""
    records, tables = read_records(path, file_format)
    gpus = records.working_gpus(tables)
    how = _HOW_OTHERWISE | _HOW_TO_RECORD[file_format.profiler]
    if not gpus:
        raise InputError(f"{path}: has no kernels or copies with usable times; {how['launches']}.")
    is_comm = comm_kernel_search(comm_kernels)
    framework = next(
        (name for name, sign in _FRAMEWORKS.items() if any(map(sign.search, records.names))), None
    )
    if framework != "PyTorch" and file_format.profiler != "XLA":
        how |= _HOW_WITHOUT_PYTORCH
    traces, processes = [], []
    for gpu in gpus:
        own = records.of_gpu(tables, gpu.id)
        if gpu is gpus[-1]:
            tables.clear()
        trace, process = _Builder(records, own).trace(gpu, is_comm)
        trace.source = Source(
            file_format.profiler,
            gpu.id,
            framework=framework,
            file_format=file_format.name,
            record_again=f"Let the job end normally, and {how['launches']}.",
        )
        link(trace)
        traces.append(trace)
        processes.append(process)
    kernel_ns = [_kernel_ns(trace) for trace in traces]
    is_used = [ns > MIN_KERNEL_SHARE * max(kernel_ns) for ns in kernel_ns]
    used_by = Counter(process for process, used in zip(processes, is_used, strict=True) if used)
    for trace, process, used in zip(traces, processes, is_used, strict=True):
        info = records.processes[process]
        trace.host_name = info.host
        if used and used_by[process] == 1:
            trace.declared_rank, trace.world_size = info.rank, info.world_size
        _finish(trace, records, how, is_idle=not used and any(is_used))
    return traces


def _kernel_ns(trace: Trace) -> int:
    work = trace.gpu[["start_ns", "end_ns"]][~is_kind(trace.gpu, "transfer")]
    return int((work["end_ns"] - work["start_ns"]).sum())


class _Builder:
    def __init__(self, records: Records, tables: dict[str, Table]) -> None:
        self._records, self._tables = records, tables
        self._names = np.array(list(records.names), object)
        self._origin = min(int(t["start"].min()) for t in tables.values() if len(t["start"]))

    def trace(self, gpu: GpuInfo, is_comm: Any) -> tuple[Trace, int]:
        """Return the trace, and the process that gave the GPU most of its work."""
        records, work = self._records, self._gpu_frame(gpu, is_comm)
        trace = Trace(
            path=records.path,
            declared_rank=None,
            world_size=None,
            host_name=None,
            device=Device(gpu.name, gpu.compute_units, gpu.memory_bytes),
            is_synthetic=False,
            origin_ns=records.epoch_ns + self._origin,
            gpu=work,
            calls=self._host_frame("call"),
            ops=self._host_frame("op"),
            annotations=self._host_frame("note"),
            frames=self._host_frame("frame"),
            allocations=pd.DataFrame(dict.fromkeys(_NO_ALLOCATIONS, np.empty(0, np.int64))),
            inputs=[Inputs(raw) for raw in records.inputs],
            stacks=list(records.stacks),
            collectives=[None],
        )
        return trace, list(records.tracks)[np.bincount(work["track"]).argmax()][0]

    def _frame(self, table: Table, order: np.ndarray, **more: Any) -> pd.DataFrame:
        times = {f"{end}_ns": table.pop(end)[order] - self._origin for end in ("start", "end")}
        codes, used = pd.factorize(table.pop("name")[order])
        names = pd.Categorical.from_codes(codes, pd.Index(self._names[used], dtype=object))
        rest = {column: table.pop(column)[order] for column in list(table)}
        return pd.DataFrame({**times, "name": names, **more, **rest}, copy=False)

    def _host_frame(self, role: str) -> pd.DataFrame:
        table = self._tables.pop(role)
        table["thread"] = table.pop("track")
        if "inputs" in table:
            table["collective"] = np.zeros(len(table["start"]), np.int32)
        return self._frame(table, np.lexsort((-table["end"], table["start"], table["thread"])))

    def _gpu_frame(self, gpu: GpuInfo, is_comm: Any) -> pd.DataFrame:
        parts = [self._tables.pop(role) for role in GPU_ROLES]
        role = np.repeat(np.arange(3, dtype=np.int8), [len(part["start"]) for part in parts])
        table = {key: np.concatenate([part.pop(key) for part in parts]) for key in list(parts[0])}
        table["collective"] = np.zeros(len(role), np.int32)
        order = np.lexsort((table["end"], table["start"]))
        communicates = np.zeros(len(self._names), bool)
        used = np.unique(table["name"])
        communicates[used] = [bool(is_comm(name)) for name in self._names[used]]
        kind = np.select([role == 1, (role == 0) & communicates[table["name"]]], [2, 1], 0)
        streams = pd.Categorical([str(track[2]) for track in self._records.tracks])
        return self._frame(
            table,
            order,
            kind=pd.Categorical.from_codes(kind[order], WORK_KINDS),
            device=pd.Categorical.from_codes(np.zeros(len(role), np.int8), [gpu.id]),
            stream=streams[table["track"][order]].remove_unused_categories(),
        )


def _finish(trace: Trace, records: Records, how: dict[str, str], is_idle: bool) -> None:
    notes, steps = list(records.warnings), None
    if not (records.counters or is_idle):
        steps = find_marked_steps(trace) or infer_steps(trace)
    if steps and not steps.marker and len(trace.frames):
        # JAX launches from a thread for each GPU, but its loop runs where the Python calls are.
        steps.thread = int(np.bincount(trace.frames["thread"]).argmax())
    _mark(trace, steps)
    lacks = {what: f"{_LACKING[what]}; {how[what]}." for what in _lacking(trace, steps)}
    shift = trace.origin_ns - records.epoch_ns
    spans = zip(steps.start.tolist(), steps.end.tolist(), strict=True) if steps else ()
    trace.source = replace(
        trace.source,
        inferred_steps=bool(steps and not steps.marker),
        lacks=lacks,
        steps=[[start + shift, end + shift, steps.thread] for start, end in spans] if steps else [],
    )
    if records.counters:
        trace.measured = _with_times(pd.concat(records.counters, ignore_index=True), trace)
        trace.withheld = COUNTER_RUN
        notes.append(
            f"The verdict is withheld, because {COUNTER_RUN}. For idle time and steps, put a "
            "recording made without --pmc in the same folder."
        )
    elif is_idle:
        trace.withheld = "this GPU ran next to no kernels"
        notes.append(f"GPU {trace.source.gpu_id} ran next to no kernels, and is left out of means.")
    else:
        check_health(trace, records.damage, len(trace.gpu) + len(trace.calls), Counter())
        if steps and steps.remark:
            notes.append(steps.remark + ("" if steps.marker else f" To be sure, {how['steps']}."))
        # Without launches, it goes without saying that the loader cannot be seen.
        unsaid = {"stacks", "loader"} if "launches" in lacks else {"stacks"}
        notes += [text for what, text in lacks.items() if what not in unsaid]
    trace.warnings += [f"{trace.path.name}: {note}" for note in notes]


def _with_times(counters: pd.DataFrame, trace: Trace) -> pd.DataFrame:
    """Give counters that came without times the mean length of their kernel in the same run."""
    mean_ns = (trace.gpu["end_ns"] - trace.gpu["start_ns"]).groupby(trace.gpu["name"]).mean()
    traced_ns = counters["kernel"].map(mean_ns.to_dict()).astype(float) * counters["calls"]
    return counters.assign(kernel_ns=counters["kernel_ns"].where(lambda ns: ns > 0, traced_ns))


def _lacking(trace: Trace, steps: Steps | None) -> list[str]:
    op = trace.gpu["op"].to_numpy()
    inputs = np.unique(trace.ops["inputs"].to_numpy()[op[op >= 0]])
    has = {
        "launches": (trace.gpu["launch"].to_numpy() >= 0).any(),
        "ops": len(inputs),
        "shapes": not len(inputs)
        or any(trace.inputs[at].types or trace.inputs[at].values for at in inputs),
        "loader": named(trace.annotations, r"^enumerate\(DataLoader\)").any(),
        "stacks": len(trace.frames),
        "steps": steps,
    }
    return [what for what, present in has.items() if not present]


def _mark(trace: Trace, steps: Steps | None) -> None:
    """Leave exactly the given steps among the annotations, named as PyTorch's profiler does."""
    notes = trace.annotations[~named(trace.annotations, "^ProfilerStep#")]
    if steps:
        marks = {"start_ns": steps.start, "end_ns": steps.end, "thread": steps.thread}
        names = [f"ProfilerStep#{number}" for number in steps.number.tolist()]
        added = pd.DataFrame(dict.fromkeys(notes, 0) | marks | {"name": names})
        all_names = pd.Index([*notes["name"].cat.categories, *names], dtype=object).unique()
        types = notes.dtypes.to_dict() | {"name": pd.CategoricalDtype(all_names)}
        notes = notes.assign(name=notes["name"].cat.set_categories(all_names))
        notes = pd.concat([added.astype(types), notes])
    order = np.lexsort((-notes["end_ns"], notes["start_ns"], notes["thread"]))
    trace.annotations = notes.iloc[order].reset_index(drop=True)
