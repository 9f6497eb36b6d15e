"""Name the op and the Python frame behind each idle piece of time."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd

from leverbook.traces.activity import IDLE_KINDS, LOADER, launching_threads, main_thread
from leverbook.traces.intervals import Intervals, bounds, enclosing, uncovered_starts
from leverbook.traces.model import NS_PER_MS, Trace, groups_of, is_kind, named, names_at, pick

# Frames of PyTorch, the standard library and built-ins say less than the caller's own line.
NOT_USERS = (
    r"^<|^nn\.Module: |(^|/)(torch|multiprocessing|leverbook\w*)/|torchinductor_"
    r"|(^|/)(threading|contextlib|typing|queue|selectors|runpy|sitecustomize)\.py"
)
_OURS = r"leverbook\w*/|sitecustomize\.py"
ROWS_KEPT = 200
_SLICE_NS, _MAX_SLICES = 500_000, 32


def find_idle_causes(trace: Trace, activity: pd.DataFrame) -> pd.DataFrame:
    """Return idle time by `kind`, `op` and `frame`, largest first."""
    parts = []
    for number, kind in enumerate(IDLE_KINDS):
        chosen = is_kind(activity, kind)
        start, end = (times[chosen] for times in bounds(activity))
        if kind == "host_dispatch":
            start, end, op, frame = _dispatchers(trace, start, end)
        elif kind == "host_sync":
            op, frame = _syncers(trace, activity["row"].to_numpy()[chosen])
        else:
            start, end = _sliced(start, end)
            op, frame = _bystanders(trace, kind, start, end)
        parts.append((np.full(len(start), number), op, end - start, *frame))
    kinds, ops, ns, *places = map(np.concatenate, zip(*parts, strict=True))
    frames = python_frames(trace, *(column.astype(np.int64) for column in places))
    group, first = groups_of(kinds, pd.factorize(ops)[0], pd.factorize(frames)[0])
    texts = {"kind": np.array(IDLE_KINDS)[kinds[first]], "op": ops[first], "frame": frames[first]}
    table = pd.DataFrame({key: pd.array(column, "str") for key, column in texts.items()})
    return table.assign(ms=np.bincount(group, ns) / NS_PER_MS).nlargest(ROWS_KEPT, "ms")


# Where to look for a frame: thread, from, to, and the op whose recorded stack may serve instead.
_Place = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def _syncers(trace: Trace, calls: np.ndarray) -> tuple[np.ndarray, _Place]:
    op = trace.calls["op"].to_numpy()[calls]
    names = np.where(op >= 0, names_at(trace.ops, op), names_at(trace.calls, calls))
    start, end = (times[calls] for times in bounds(trace.calls))
    return names, (
        trace.calls["thread"].to_numpy()[calls],
        start,
        end,
        pick(trace.ops["stack"], op),
    )


def _dispatchers(
    trace: Trace, start: np.ndarray, end: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, _Place]:
    """Split dispatch time among the outermost ops, and the calls made outside any op."""
    threads = launching_threads(trace)
    ops = np.flatnonzero(np.isin(trace.ops["thread"].to_numpy(), threads))
    is_bare = trace.calls["op"].to_numpy() < 0
    calls = np.flatnonzero(np.isin(trace.calls["thread"].to_numpy(), threads) & is_bare)
    begins, ends, thread = (
        np.append(trace.ops[column].to_numpy()[ops], trace.calls[column].to_numpy()[calls])
        for column in ("start_ns", "end_ns", "thread")
    )
    order = np.lexsort((-ends, begins))
    start, end, owner = Intervals(start, end).clip(
        uncovered_starts(begins[order], ends[order]), ends[order]
    )
    owner = order[owner]
    op = np.append(ops, np.full(len(calls), -1))[owner]
    call = np.append(np.full(len(ops), -1), calls)[owner]
    names = np.where(op >= 0, names_at(trace.ops, op), names_at(trace.calls, call))
    return start, end, names, (thread[owner], start, end, pick(trace.ops["stack"], op))


def _sliced(start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut long gaps up, since the host may do several things in one."""
    counts = np.clip((end - start) // _SLICE_NS, 1, _MAX_SLICES)
    owner = np.repeat(np.arange(len(start)), counts)
    place = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
    length = (end - start)[owner]
    return start[owner] + length * place // counts[owner], start[owner] + length * (
        place + 1
    ) // counts[owner]


def _bystanders(
    trace: Trace, kind: str, start: np.ndarray, end: np.ndarray
) -> tuple[np.ndarray, _Place]:
    """Find the annotation, and the place for a frame, that cover the middle half of each piece."""
    quarter = (end - start) // 4
    thread = np.full(len(start), main_thread(trace))
    wanted = LOADER if kind == "dataloader" else "^(?!ProfilerStep#|leverbook::)"
    notes = trace.annotations[named(trace.annotations, wanted)]
    rows = enclosing(notes, thread, start + quarter, end - quarter)
    return names_at(notes, rows), (
        thread,
        start + quarter,
        end - quarter,
        pick(notes["stack"], rows),
    )


def python_frames(
    trace: Trace, thread: np.ndarray, start: np.ndarray, end: np.ndarray, stack: np.ndarray
) -> np.ndarray:
    """Return the user's own frame around each stretch of a thread, else PyTorch's, else ""."""
    stacks = np.array([*map(_users_frame, trace.stacks), ""], object)
    found, middle, main = (
        stacks[stack],
        (start + end) // 2,
        np.full_like(thread, main_thread(trace)),
    )
    users = trace.frames[~named(trace.frames, NOT_USERS)]
    is_ours = named(trace.frames, _OURS)
    # The autograd thread has no frames of its own: the main thread's call of backward stands in.
    # Sampled lines do not nest, so a stretch that none encloses goes to the one at its middle.
    for frames, threads, begin, finish in (
        (users, thread, start, end),
        (users, main, start, end),
        (users, main, middle, middle),
        (trace.frames[~is_ours] if is_ours.any() else trace.frames, thread, start, end),
    ):
        open_ = np.flatnonzero(found == "")
        rows = enclosing(frames, threads[open_], begin[open_], finish[open_])
        found[open_] = names_at(frames, rows)
    return found


def _users_frame(stack: str) -> str:
    """Pick from a stack as traces before 2022 record it: innermost first, joined by semicolons."""
    frames = [frame for frame in stack.split(";") if frame]
    return next((f for f in frames if not re.search(NOT_USERS, f)), frames[0] if frames else "")
