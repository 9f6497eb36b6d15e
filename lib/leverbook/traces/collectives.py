"""One rank's collectives: what each was, how large, and how much of it was hidden."""

from __future__ import annotations

import re
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from leverbook.traces.activity import GLOO
from leverbook.traces.costs import element_type
from leverbook.traces.intervals import Intervals, bounds, enclosing
from leverbook.traces.model import Inputs, Trace, is_kind, named, names_at, pick
from leverbook.traces.steps import gpu_step_index, host_steps, step_index

UNKNOWN = "unknown"
# Matched against names with their underscores removed; the first match wins.
_NAMES = {
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "crossdevicereduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "ep::": "all_to_all",
    "broadcast": "broadcast",
    "barrier": "barrier",
    "send": "send_recv",
    "recv": "send_recv",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}
_COLUMNS = ["collective", "bytes", "group", "group_size"]


def find_collectives(trace: Trace, activity: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each communication kernel, or each gloo call where there is no GPU.

    `bytes` is the larger of a rank's input and output, as the NCCL benchmarks count it.
    """
    if trace.gpu.empty:
        notes = trace.annotations[named(trace.annotations, GLOO)].sort_values("start_ns")
        start, end = bounds(notes)
        step = step_index(trace, start)
        names = names_at(notes, np.arange(len(notes)))
        keys = zip(names, [0] * len(notes), notes["inputs"].tolist(), strict=True)
        working = Intervals.of(activity, is_kind(activity, "compute"))
    else:
        rows = np.flatnonzero(is_kind(trace.gpu, "communication"))
        start, end = (times[rows] for times in bounds(trace.gpu))
        step = gpu_step_index(trace)[rows]
        keys = _kernel_keys(trace, rows)
        working = Intervals.of(trace.gpu, is_kind(trace.gpu, "compute"))
    listed = list(keys)
    described = {key: _describe(trace, *key) for key in set(listed)}
    table = pd.DataFrame([described[key] for key in listed], columns=_COLUMNS)
    return table.astype(
        {"collective": "str", "bytes": float, "group": "str", "group_size": float}
    ).assign(
        step=pick(host_steps(trace)[0], step),
        start_ns=start,
        end_ns=end,
        hidden_ns=working.within(start, end),
    )


def _kernel_keys(trace: Trace, rows: np.ndarray) -> Any:
    """For each kernel: the names that may say what it is, its details, and its inputs."""
    gpu, calls = trace.gpu, trace.calls
    launch, op = gpu["launch"].to_numpy()[rows], gpu["op"].to_numpy()[rows]
    notes = trace.annotations[named(trace.annotations, "^nccl:")]
    note = enclosing(
        notes, pick(calls["thread"], launch), *(pick(t, launch) for t in bounds(calls))
    )
    own = gpu["collective"].to_numpy()[rows]
    details = np.where(own > 0, own, pick(trace.ops["collective"], op, 0))
    inputs = np.where(note >= 0, pick(notes["inputs"], note), pick(trace.ops["inputs"], op))
    names = names_at(notes, note) + "\n" + names_at(gpu, rows)
    return zip(names, details.tolist(), inputs.tolist(), strict=True)


def _describe(trace: Trace, names: str, details: int, inputs: int) -> tuple[Any, ...]:
    name, count_in, count_out, dtype, size, group, members = (
        trace.collectives[details] or [None] * 7
    )
    collective = next(filter(None, map(_canonical, [str(name), *names.split("\n")])), UNKNOWN)
    size = size if isinstance(size, int) and size > 0 else None
    counts = [count for count in (count_in, count_out) if isinstance(count, int)]
    if counts and (element := element_type(dtype)):
        moved: float | None = max(counts) * element[1]
    else:
        moved = _input_bytes(trace.inputs[inputs]) if inputs >= 0 else None
        if moved and collective == "all_gather":
            moved = moved * size if size else None
    return (
        collective,
        moved,
        f"{group} {members}" if group is not None else "",
        size or trace.world_size,
    )


def _canonical(name: str) -> str | None:
    bare = re.split(r"[(<]", name.replace("(anonymous namespace)", ""))[0].lower().replace("_", "")
    return next((canonical for part, canonical in _NAMES.items() if part in bare), None)


def _input_bytes(inputs: Inputs) -> float | None:
    try:
        element = element_type(inputs.types[0])
        return float(prod(map(int, inputs.dims[0])) * element[1]) if element else None
    except (LookupError, TypeError, ValueError, OverflowError):
        return None
