"""Divide a trace's time into pieces with exactly one kind each.

Shares, steps, comparisons and pictures are all sums over this one table, so no time counts twice.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.traces.intervals import Intervals, bounds, innermost, uncovered_starts
from leverbook.traces.link import CLOCK_SLACK_NS
from leverbook.traces.model import WORK_KINDS, Trace, is_kind, named
from leverbook.traces.steps import stale_events, step_marks, unrecorded_time

IDLE_KINDS = ("dataloader", "host_sync", "host_dispatch", "host_other")
KINDS = (*WORK_KINDS, *IDLE_KINDS)

# PyTorch's DataLoader, Lightning's fetch from any iterable, Leverbook's own mark, and the usual
# names for a mark of the user's.
LOADER = (
    r"^enumerate\(DataLoader\)|_dataloader(_idx_\d+)?_next$"
    r"|\]\.(val|test|predict)_next$|^leverbook::loader$|^batch-generator$"
    r"|^(?i:data[-_ ]?load(?:er|ing)?|(?:get|load|next|fetch)[-_ ]?(?:batch|data))$"
)
GLOO = r"^gloo:"
_ALWAYS_BLOCKS = r"Synchronize|Memcpy(?!.*Async)"
_COLLECTIVE_OPS = r"c10d|^record_param_comms"

# Start, end, and the row that accounts for each piece.
_Pieces = tuple[np.ndarray, np.ndarray, np.ndarray]


def divide_time(trace: Trace, whole: Intervals, syncs: bool = True) -> pd.DataFrame:
    """Return `start_ns`, `end_ns`, `kind` and `row` for pieces that tile `whole`, by start.

    `row` is the GPU event for work, the call for a sync, and the op for host compute; else -1.
    Without `syncs`, their time goes to whatever the host did meanwhile.
    """
    pieces = _host_pieces(trace, whole) if trace.gpu.empty else _gpu_pieces(trace, whole, syncs)
    starts, ends, rows = (np.concatenate(column) for column in zip(*pieces.values(), strict=True))
    kinds = np.repeat([KINDS.index(kind) for kind in pieces], [len(p[0]) for p in pieces.values()])
    order = np.argsort(starts, kind="stable")
    kind = pd.Categorical.from_codes(kinds[order], KINDS)
    return pd.DataFrame(
        {"start_ns": starts[order], "end_ns": ends[order], "kind": kind, "row": rows[order]}
    )


def analysis_window(trace: Trace) -> Intervals:
    """Return the time that shares are fractions of: the GPU's span, or else the host's steps."""
    if not trace.gpu.empty:
        start, end = (times[~stale_events(trace)] for times in bounds(trace.gpu))
    elif (steps := Intervals.covering(*step_marks(trace)[1:])).total:
        return steps
    else:
        tables = [table for table in (trace.ops, trace.annotations, trace.calls) if len(table)]
        start, end = map(np.concatenate, zip(*map(bounds, tables or [trace.frames]), strict=True))
    span = Intervals.covering([start.min()], [max(end.max(), start.min() + 1)])
    return span - unrecorded_time(trace)


def _plain(intervals: Intervals) -> _Pieces:
    return intervals.start, intervals.end, np.full(len(intervals.start), -1)


def _claim(free: Intervals, start: np.ndarray, end: np.ndarray, rows: np.ndarray) -> _Pieces:
    """Give the free time to the events that cover it; the earliest takes an overlap."""
    order = np.argsort(start, kind="stable")
    start, end = start[order], end[order]
    starts, ends, owner = free.clip(uncovered_starts(start, end), end)
    return starts, ends, rows[order][owner]


def _gpu_pieces(trace: Trace, free: Intervals, syncs: bool) -> dict[str, _Pieces]:
    start, end = bounds(trace.gpu)
    pieces = {}
    for kind in WORK_KINDS:
        rows = np.flatnonzero(is_kind(trace.gpu, kind))
        pieces[kind] = _claim(free, start[rows], end[rows], rows)
        free -= Intervals.covering(start[rows], end[rows])

    loader = loader_time(trace)
    pieces["dataloader"] = _plain(free & loader)
    free -= loader
    if syncs:
        drains = _drains(trace)
        pieces["host_sync"] = _claim(free, *drains)
        free -= Intervals.covering(*drains[:2])
    dispatching = dispatch_time(trace)
    pieces["host_dispatch"] = _plain(free & dispatching)
    pieces["host_other"] = _plain(free - dispatching)
    return pieces


def loader_time(trace: Trace) -> Intervals:
    """Return when the host waits for a batch: not while it runs ops and another thread loads."""
    notes, main = trace.annotations, main_thread(trace)
    is_loader = named(notes, LOADER)
    in_background = is_loader & (notes["thread"].to_numpy() != main)
    waiting = Intervals.of(notes, is_loader & ~in_background)
    if not in_background.any():
        return waiting
    working = Intervals.of(trace.ops, trace.ops["thread"].to_numpy() == main)
    return waiting | (Intervals.of(notes, in_background) - working)


def launching_threads(trace: Trace) -> np.ndarray:
    """Return the threads that feed the GPU, busiest first; all with ops if none is known to."""
    launch = trace.gpu["launch"].to_numpy()
    threads = trace.calls["thread"].to_numpy()[launch[launch >= 0]]
    found, counts = np.unique(threads if len(threads) else trace.ops["thread"], return_counts=True)
    return found[np.argsort(-counts, kind="stable")]


def dispatch_time(trace: Trace) -> Intervals:
    threads = launching_threads(trace)
    in_ops, in_calls = (
        Intervals.of(table, np.isin(table["thread"].to_numpy(), threads))
        for table in (trace.ops, trace.calls)
    )
    return in_ops | in_calls


def blocking_calls(trace: Trace) -> np.ndarray:
    """Return the rows of the calls that hold the host until the GPU has caught up."""
    calls, gpu = trace.calls, trace.gpu
    start, end = bounds(calls)
    blocks = named(calls, _ALWAYS_BLOCKS)
    frees = np.flatnonzero(named(calls, r"(cuda|hip)Free$"))
    blocks[frees] = Intervals.of(gpu).within(start[frees], end[frees]) > 0
    # An "async" copy blocks when its host memory is pageable. ROCm does not name the memory,
    # but a copy to the host that ends before its call returns has blocked.
    launch = gpu["launch"].to_numpy()
    copies = np.flatnonzero(is_kind(gpu, "transfer") & (launch >= 0))
    waited = named(gpu, "DtoH")[copies] & (bounds(gpu)[1][copies] <= end[launch[copies]])
    blocks[launch[copies[waited | named(gpu, "Pageable")[copies]]]] = True
    return np.flatnonzero(blocks & np.isin(calls["thread"].to_numpy(), launching_threads(trace)))


def _drains(trace: Trace) -> _Pieces:
    """Return the time that each blocking call answers for.

    That is the call, then the gap it leaves, for at most as long as it waited on the GPU:
    without the call, the host would have been that far ahead, and no further.
    """
    rows = blocking_calls(trace)
    start, end = (times[rows] for times in bounds(trace.calls))
    busy = Intervals.of(trace.gpu)
    next_work = np.append(busy.start, np.iinfo(np.int64).max)[np.searchsorted(busy.start, end)]
    last_work = np.append(0, busy.end)[np.searchsorted(busy.start, end)]
    drained = last_work <= end + CLOCK_SLACK_NS
    until = np.minimum(next_work, end + busy.within(start, end))
    return start, np.where(drained, until, end), rows


def main_thread(trace: Trace) -> int:
    """Return the thread that marks the steps, or else the one with most ops."""
    marks = trace.annotations["thread"].to_numpy()[named(trace.annotations, "^ProfilerStep#")]
    for threads in (marks, trace.ops["thread"].to_numpy(), trace.calls["thread"].to_numpy()):
        if len(threads):
            return int(np.bincount(threads).argmax())
    return 0


def _host_pieces(trace: Trace, free: Intervals) -> dict[str, _Pieces]:
    notes = trace.annotations
    loader = loader_time(trace)
    pieces = {"dataloader": _plain(free & loader)}
    free -= loader

    on_main = trace.ops["thread"].to_numpy() == main_thread(trace)
    rows = np.flatnonzero(on_main & ~named(trace.ops, _COLLECTIVE_OPS))
    start, end = (times[rows] for times in bounds(trace.ops))
    edges = np.unique(np.append(start, end))
    inner = innermost(start, end, edges[:-1], edges[1:])
    in_op = inner >= 0
    pieces["compute"] = _claim(free, edges[:-1][in_op], edges[1:][in_op], rows[inner[in_op]])
    free -= Intervals.covering(start, end)

    gloo = Intervals.of(notes, named(notes, GLOO))
    pieces["communication"] = _plain(free & gloo)
    pieces["host_other"] = _plain(free - gloo)
    return pieces


def time_by_kind(
    activity: pd.DataFrame, start: np.ndarray, end: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the nanoseconds of each kind within each of the given windows."""
    starts, ends = bounds(activity)
    masks = {kind: is_kind(activity, kind) for kind in KINDS}
    return {kind: Intervals(starts[m], ends[m]).within(start, end) for kind, m in masks.items()}
