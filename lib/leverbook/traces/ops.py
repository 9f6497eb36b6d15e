"""GPU time by op, shape, kernel and place in the program, with each op's model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from leverbook.hardware import Gpu
from leverbook.traces.activity import analysis_window, divide_time
from leverbook.traces.call_sites import NO_LAUNCH, UNKNOWN_SITE, Site, launch_sites, op_sites
from leverbook.traces.categories import category_of
from leverbook.traces.costs import (
    FAMILIES,
    MATRIX_FAMILIES,
    Call,
    OwnModel,
    context_needed,
    models_of,
    stated_cost,
)
from leverbook.traces.intervals import Intervals, bounds, enclosing, shared_clock, uncovered_starts
from leverbook.traces.link import repeated_events
from leverbook.traces.model import NS_PER_MS, Trace, groups_of, is_kind, names_at, pick
from leverbook.traces.roofline import roofline
from leverbook.traces.steps import find_steps


@dataclass
class Work:
    """A trace's GPU events in groups of like work. Without a GPU, the same of its ops."""

    # A row for each group. `gpu_ms` counts a call's overlapping kernels once, `kernel_ms` counts
    # every kernel whole, and `shared_ms` divides time among the kernels that run at once.
    # `own_ms` is the shared time of compute within the window, and `step_ms` within a steady step.
    table: pd.DataFrame
    # For each event: its row of `table`, a number for its op's call, and what it adds to that.
    group: np.ndarray
    call: np.ndarray
    call_ns: np.ndarray
    opens_call: np.ndarray
    # A row for each modelled op and shape.
    roofline: pd.DataFrame
    modelled_share: float | None

    def excess(self, side: str) -> np.ndarray:
        """Return each row's fraction beyond the roofline, if that side bounds it."""
        beyond = np.clip(1 - self.table["efficiency"].to_numpy(), 0, 1)
        return np.where(self.table["bound"].to_numpy() == side, beyond, 0)


def op_summary(trace: Trace) -> pd.DataFrame:
    """Return `name`, `gpu_ms` and `calls` for each op, largest first, without communication.

    GPU work outside any op goes under the name of its launch; without a launch it is left out.
    """
    table = _gpu_work(trace)[0]
    return by_op(table)


def by_op(work: pd.DataFrame) -> pd.DataFrame:
    totals = (
        work[(work["kind"] != "communication") & (work["op"] != NO_LAUNCH)]
        .groupby("op")[["gpu_ms", "calls"]]
        .sum()
    )
    ordered = totals.sort_values("gpu_ms", ascending=False, kind="stable")
    return ordered.rename_axis("name").reset_index()


def find_work(trace: Trace, peak: Gpu | None = None, op_models: Sequence[OwnModel] = ()) -> Work:
    """Group a trace's work, and hold each op that has a model against the `peak`."""
    steps, window = find_steps(trace), analysis_window(trace)
    is_steady = steps["role"].to_numpy() == "steady"
    steady = Intervals.of(steps, is_steady) if is_steady.any() else window
    if trace.gpu.empty:
        pieces = divide_time(trace, window | Intervals.of(steps))
        pieces = pieces[is_kind(pieces, "compute")]
        rows, (start, end) = pieces["row"].to_numpy(), bounds(pieces)
        table, sites, events = _host_work(trace, rows, window.within(start, end))
    else:
        table, sites, events = _gpu_work(trace)
        rows = np.flatnonzero(is_kind(trace.gpu, "compute"))
        start, end = (times[rows] for times in bounds(trace.gpu))
    group, clock = events[0], shared_clock(start, end)

    def compute_ms(within: Intervals) -> np.ndarray:
        begins, ends, owner = within.clip(start, end)
        return np.bincount(group[rows[owner]], clock(ends) - clock(begins), len(table)) / NS_PER_MS

    shared_ms = np.bincount(group[rows], clock(end) - clock(start), len(table)) / NS_PER_MS
    is_compute = table["kind"].to_numpy() == "compute"
    table["shared_ms"] = np.where(is_compute, shared_ms, table["gpu_ms"].to_numpy())
    table["own_ms"] = compute_ms(window)
    table["step_ms"] = compute_ms(steady) / max(is_steady.sum(), 1)
    modelled, columns = roofline(trace, table, [site.call for site in sites], peak, op_models)
    table = pd.concat([table.drop(columns="blocks"), columns], axis=1)
    if op_models:
        is_product = (table["family"] == "custom_matrix") & (table["category"] == "Other")
        table.loc[is_product, "category"] = "GEMM"
    return Work(table, *events, modelled, _modelled_share(trace, table, group))


_Events = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def _gpu_work(trace: Trace) -> tuple[pd.DataFrame, list[Site], _Events]:
    gpu = trace.gpu
    site, sites, call = _gpu_sites(trace)
    start, end = bounds(gpu)
    order = np.argsort(call, kind="stable")
    is_first = np.diff(call[order], prepend=-1) != 0
    # Lay the calls end to end, so that one running maximum serves them all.
    heads = np.flatnonzero(is_first)
    extent = np.maximum.reduceat(end[order], heads) - start[order][heads] if len(gpu) else heads
    shift = (np.cumsum(extent) - extent - start[order][heads])[np.cumsum(is_first) - 1]
    call_ns, first = np.empty(len(gpu), np.int64), np.empty(len(gpu), bool)
    call_ns[order] = end[order] + shift - uncovered_starts(start[order] + shift, end[order] + shift)
    first[order] = is_first

    group, example = groups_of(site, gpu["name"].array.codes, gpu["kind"].array.codes)
    sites = [sites[at] for at in site[example].tolist()]
    table = _table(
        sites,
        gpu["kind"].array[example].tolist(),
        names_at(gpu, example).tolist(),
        gpu_ms=np.bincount(group, call_ns) / NS_PER_MS,
        kernel_ms=np.bincount(group, end - start) / NS_PER_MS,
        calls=np.bincount(group, first).astype(int),
        launches=np.bincount(group),
        blocks=np.bincount(group, gpu["blocks"]) if "blocks" in gpu else 0,
    )
    return table, sites, (group, call, call_ns, first)


def _gpu_sites(trace: Trace) -> tuple[np.ndarray, list[Site], np.ndarray]:
    """Return each GPU event's site, the sites, and a number for the call that it is part of."""
    launch, op = trace.gpu["launch"].to_numpy(), trace.gpu["op"].to_numpy()
    linked = np.flatnonzero(launch >= 0)
    site = np.full(len(launch), -1)
    site[linked], sites = launch_sites(trace, launch[linked])
    beyond_ops, beyond_calls = len(trace.ops), len(trace.ops) + len(trace.calls)
    call = np.where(op < 0, beyond_ops + launch, op)
    if replayed := trace.replayed:
        rows = np.flatnonzero(replayed.site >= 0)
        pair, example = groups_of(replayed.site[rows], site[rows])
        joined = [
            _replayed(replayed.sites[replayed.site[r]], sites[site[r]]) for r in rows[example]
        ]
        site[rows], sites = len(sites) + pair, sites + joined
        call[rows] = beyond_calls + len(launch) + replayed.call[rows]
    is_alone = is_kind(trace.gpu, "communication") | (launch < 0)
    call = np.where(is_alone, beyond_calls + np.arange(len(launch)), call)
    return site, [*sites, UNKNOWN_SITE], call


def _replayed(captured: Site, replay: Site) -> Site:
    """The shapes are the capture's, but the requests' lengths are those of the replay."""
    call = captured.call
    if "requests" in context_needed(call.name, call.inputs):
        call = replace(call, requests=replay.call.requests)
    return captured._replace(call=call, annotation=replay.annotation or captured.annotation)


def _host_work(
    trace: Trace, rows: np.ndarray, own_ns: np.ndarray
) -> tuple[pd.DataFrame, list[Site], _Events]:
    """`rows` and `own_ns` give the pieces of time in which each op was the innermost."""
    ops = trace.ops
    site, sites = op_sites(trace)
    # A product inside another, as in a convolution, is counted by the outer one.
    families = [{family for family, _ in models_of(name)} for name in ops["name"].array.categories]
    is_matrix = np.array([not f.isdisjoint(MATRIX_FAMILIES) for f in families], bool)
    matrix = np.flatnonzero(is_matrix[ops["name"].array.codes])
    products, is_nested = ops.iloc[matrix], np.zeros(len(ops), bool)
    start, end = bounds(products)
    is_nested[matrix] = enclosing(products, products["thread"].to_numpy(), start - 1, end) >= 0
    group, example = groups_of(site, is_nested)
    sites = [sites[at] for at in site[example].tolist()]
    call_ns = np.bincount(rows, own_ns, len(ops)).astype(np.int64)
    own_ms = np.bincount(group, call_ns) / NS_PER_MS
    figures = {"gpu_ms": own_ms, "kernel_ms": own_ms, "calls": np.bincount(group)}
    table = _table(
        sites, ["compute"] * len(sites), [""] * len(sites), **figures, launches=0, blocks=0
    )
    sites = [
        UNKNOWN_SITE if nested else s for s, nested in zip(sites, is_nested[example], strict=True)
    ]
    return table, sites, (group, np.arange(len(ops)), call_ns, np.ones(len(ops), bool))


def _table(
    sites: list[Site], kinds: Sequence[str], kernels: Sequence[str], **figures: np.ndarray | int
) -> pd.DataFrame:
    texts = {
        "kind": kinds,
        "category": [
            "Communication" if kind == "communication" else _category(site.call, kernel)
            for site, kind, kernel in zip(sites, kinds, kernels, strict=True)
        ],
        "op": [site.op for site in sites],
        "shape": [site.call.inputs.shape for site in sites],
        "kernel": kernels,
        "phase": [site.phase for site in sites],
        "annotation": [site.annotation for site in sites],
        "module": [site.module for site in sites],
    }
    inputs = np.array([site.inputs for site in sites], np.int64)
    return pd.DataFrame(
        {k: pd.array(v, "str") for k, v in texts.items()} | {"inputs": inputs} | figures
    )


def _category(call: Call, kernel: str) -> str:
    category = category_of(call.name, kernel)
    if (stated := stated_cost(call.inputs)) and (
        category == "Other" or stated.family in MATRIX_FAMILIES
    ):
        return FAMILIES[stated.family].category
    return category


def _modelled_share(trace: Trace, table: pd.DataFrame, group: np.ndarray) -> float | None:
    start, end = bounds(trace.gpu)
    lengths = (end - start) * is_kind(trace.gpu, "compute")
    if not lengths.sum():
        return None
    has_model = (table["family"] != "").to_numpy()[group]
    has_model |= pick(has_model, repeated_events(trace), 0) == 1
    return float(lengths[has_model].sum() / lengths.sum())
