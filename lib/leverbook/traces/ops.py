"""GPU time by op, shape and kernel."""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.traces.categories import category_of
from leverbook.traces.intervals import bounds, first_claim
from leverbook.traces.model import NS_PER_MS, Trace, is_kind, names_at, pick

NO_LAUNCH = "(no recorded launch)"


def op_summary(trace: Trace) -> pd.DataFrame:
    """Return `name`, `gpu_ms` and `calls` for each op, largest first, without communication.

    GPU work outside any op goes under the name of its launch; without a launch it is left out.
    """
    return by_op(work_table(trace, group_work(trace)))


def group_work(trace: Trace) -> pd.DataFrame:
    """For each GPU event, return its `group` of like events and what it adds to its op's call.

    A call's time is the union of its events, so `call_ns` leaves out what overlaps an earlier one.
    """
    gpu = trace.gpu
    op, launch = gpu["op"].to_numpy(), gpu["launch"].to_numpy()
    start, end = bounds(gpu)
    is_comm = is_kind(gpu, "communication")
    beyond_ops, beyond_calls = len(trace.ops), len(trace.ops) + len(trace.calls)
    call = np.select(
        [is_comm | (launch < 0), op < 0],
        [beyond_calls + np.arange(len(gpu)), beyond_ops + launch],
        op,
    )
    order = np.argsort(call, kind="stable")
    is_first = np.diff(call[order], prepend=-1) != 0
    # Lay the calls end to end, so that one running maximum serves them all.
    heads = np.flatnonzero(is_first)
    extent = np.maximum.reduceat(end[order], heads) - start[order][heads] if len(gpu) else heads
    shift = (np.cumsum(extent) - extent - start[order][heads])[np.cumsum(is_first) - 1]
    call_ns, first = np.empty(len(gpu), np.int64), np.empty(len(gpu), bool)
    call_ns[order] = end[order] + shift - first_claim(start[order] + shift, end[order] + shift)
    first[order] = is_first

    group = np.zeros(len(gpu), np.int64)
    for key in (
        pick(trace.ops["name"].array.codes, op),
        np.where(op < 0, pick(trace.calls["name"].array.codes, launch), -1),
        pick(trace.ops["inputs"], op),
        gpu["name"].array.codes,
        gpu["kind"].array.codes,
    ):
        group = pd.factorize(group * 2**32 + key + 1)[0]
    return pd.DataFrame({"group": group, "call_ns": call_ns, "opens_call": first})


def work_table(trace: Trace, work: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each group: its category, op, shape and kernel, and its totals."""
    gpu, group = trace.gpu, work["group"].to_numpy()
    example = np.unique(group, return_index=True)[1]
    op, launch = gpu["op"].to_numpy()[example], gpu["launch"].to_numpy()[example]
    op_names, kernels = names_at(trace.ops, op), names_at(gpu, example)
    kinds = gpu["kind"].to_numpy()[example]
    inputs = pick(trace.ops["inputs"], op)
    start, end = bounds(gpu)
    categories = [
        "Communication" if kind == "communication" else category_of(name, kernel)
        for kind, name, kernel in zip(kinds, op_names, kernels, strict=True)
    ]
    return pd.DataFrame(
        {
            "kind": kinds.astype(str),
            "category": pd.array(categories, "str"),
            "op": pd.array(
                np.where(op >= 0, op_names, names_at(trace.calls, launch, NO_LAUNCH)), "str"
            ),
            "shape": pd.array([trace.inputs[i].shape if i >= 0 else "" for i in inputs], "str"),
            "kernel": pd.array(kernels, "str"),
            "inputs": inputs,
            "gpu_ms": np.bincount(group, work["call_ns"]) / NS_PER_MS,
            "kernel_ms": np.bincount(group, end - start) / NS_PER_MS,
            "calls": np.bincount(group, work["opens_call"]).astype(int),
            "launches": np.bincount(group),
        }
    )


def host_work_table(trace: Trace, activity: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the same table without a GPU, by the ops' own time, and each op's row in it."""
    ops = trace.ops
    inputs = ops["inputs"].to_numpy()
    group = pd.factorize(ops["name"].array.codes.astype(np.int64) * 2**32 + inputs)[0]
    example = np.unique(group, return_index=True)[1]
    pieces = activity[is_kind(activity, "compute")]
    start, end = bounds(pieces)
    own_ms = np.bincount(group[pieces["row"]], end - start, len(example)) / NS_PER_MS
    names = names_at(ops, example)
    table = {
        "kind": "compute",
        "category": pd.array([category_of(name) for name in names], "str"),
        "op": pd.array(names, "str"),
        "shape": pd.array([trace.inputs[i].shape for i in inputs[example]], "str"),
        "kernel": "",
        "inputs": inputs[example],
        "gpu_ms": own_ms,
        "kernel_ms": own_ms,
        "calls": np.bincount(group),
        "launches": 0,
    }
    return pd.DataFrame(table), group


def by_op(work: pd.DataFrame) -> pd.DataFrame:
    totals = (
        work[(work["kind"] != "communication") & (work["op"] != NO_LAUNCH)]
        .groupby("op")[["gpu_ms", "calls"]]
        .sum()
    )
    ordered = totals.sort_values("gpu_ms", ascending=False, kind="stable")
    return ordered.rename_axis("name").reset_index()
