"""List what a rank did in a few steps as tasks, in the order in which the host issued them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pandas as pd

from leverbook.traces.activity import (
    GLOO,
    analysis_window,
    blocking_calls,
    divide_time,
    loader_time,
)
from leverbook.traces.intervals import Intervals, bounds
from leverbook.traces.link import GRAPH_LAUNCH
from leverbook.traces.model import Trace, is_kind, named, pick
from leverbook.traces.steps import gpu_step_index, host_steps

# CUDA blocks a launch at about 1,024 pending events a stream.
FULL_QUEUE_EVENTS = 900
_SLOW_LAUNCH_NS = 20_000
# Large arguments, or another driver, fill the queue sooner. Launches then keep taking this long.
_DEEP_QUEUE_EVENTS, _BLOCKED_LAUNCH_NS = 100, 200_000
# A host that keeps resuming this close to the end of the GPU's work was polling for it.
POLLING_SLACK_NS, _MIN_POLLING_NS, _MIN_POLLS = 200_000, 500_000, 3
# Without a GPU, shorter pieces of an op count as the host's overhead.
_MIN_OP_NS = 2_000
_NEVER = np.iinfo(np.int64).min


class Task(IntEnum):
    COMPUTE = 0
    COMMUNICATION = 1
    TRANSFER = 2
    # The host waits: in a blocking call, for room in the launch queue, or in a way not recorded.
    SYNC = 3
    FULL_QUEUE = 4
    POLLING = 5
    STEP_END = 6


@dataclass(frozen=True)
class Window:
    """Consecutive steps of one rank, or its whole trace where it has no steady step."""

    # Positions in the table of steps; empty for a whole trace.
    steps: np.ndarray
    # When the first step starts and each one ends: by finished work, and on the host.
    edges_ns: np.ndarray
    host_edges_ns: np.ndarray
    # Whether the trace shows one step following another.
    repeats: bool


def window_of(trace: Trace, steps: pd.DataFrame, positions: np.ndarray) -> Window:
    """Return the window of some consecutive rows of `steps`, or with none, of the whole trace."""
    if not len(positions):
        whole = analysis_window(trace)
        edges = np.array([whole.start[0], whole.end[-1]])
        launch = trace.gpu["launch"].to_numpy()
        issued = bounds(trace.calls)[0][launch[launch >= 0]]
        host = [min(issued.min(), edges[0]), issued.max() + 1] if len(issued) else edges
        return Window(positions, edges, np.array(host), repeats=False)
    (start, end), (_, host_start, host_end) = bounds(steps), host_steps(trace)
    edges = np.append(start[positions[0]], end[positions])
    repeats = len(steps) > 1 and not trace.gpu.empty
    begin = host_start[positions[0]] if repeats else min(host_start[positions[0]], edges[0])
    return Window(positions, edges, np.append(begin, host_end[positions]), repeats)


def list_tasks(trace: Trace, window: Window) -> pd.DataFrame:
    """Return each task's `kind`, `issue_ns`, `start_ns`, `end_ns`, `stream`, `step` and rows.

    `row` is its GPU event, or without a GPU its op. `call` is its launch or blocking call.
    The host goes on only when a task that `blocks` has ended.
    """
    parts = _host_tasks(trace, window) if trace.gpu.empty else _gpu_tasks(trace, window)
    ends = window.host_edges_ns[1:]
    parts.append(_part(Task.STEP_END, ends, ends, ends, blocks=False))
    tasks = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    host_ns = np.where(tasks["blocks"], tasks["end_ns"], tasks["issue_ns"])
    order = np.lexsort((tasks["start_ns"], ~tasks["blocks"], host_ns))
    tasks = {name: column[order] for name, column in tasks.items()}
    # The host is one timeline, though another thread may launch while this one waits.
    resumed = np.append(window.host_edges_ns[0], host_ns[order][:-1])
    tasks["issue_ns"] = np.where(
        tasks["blocks"], np.clip(resumed, tasks["issue_ns"], tasks["end_ns"]), tasks["issue_ns"]
    )
    tasks["gap_ns"] = tasks["issue_ns"] - resumed
    unlinked = (tasks["row"] >= 0) & (tasks["call"] < 0) & ~tasks["blocks"]
    step = np.where(
        unlinked,
        np.searchsorted(window.edges_ns[1:], tasks["end_ns"]),
        np.searchsorted(ends, tasks["issue_ns"]),
    )
    return pd.DataFrame(tasks | {"unlinked": unlinked, "step": np.minimum(step, len(ends) - 1)})


def _part(
    kind: Task | np.ndarray,
    issue: np.ndarray,
    start: np.ndarray,
    end: np.ndarray,
    blocks: bool,
    **rows: np.ndarray,
) -> dict[str, np.ndarray]:
    columns = {"kind": kind, "issue_ns": issue, "start_ns": start, "end_ns": end, "blocks": blocks}
    links = {name: rows.get(name, -1) for name in ("stream", "row", "call")}
    named = [*columns.items(), *links.items()]
    return {name: np.broadcast_to(np.asarray(values), len(issue)) for name, values in named}


def _gpu_tasks(trace: Trace, window: Window) -> list[dict[str, np.ndarray]]:
    start, end = bounds(trace.gpu)
    chosen = (start >= window.edges_ns[0]) & (end <= window.edges_ns[-1])
    if len(window.steps):
        owner = gpu_step_index(trace)
        chosen = np.isin(owner, window.steps) | chosen & (owner < 0)
    rows = np.flatnonzero(chosen)
    launch, stream = (trace.gpu[column].to_numpy()[rows] for column in ("launch", "track"))
    call_start, call_end = bounds(trace.calls)
    host_begin, host_end = window.host_edges_ns[[0, -1]]
    issue = np.maximum(pick(call_start, launch, _NEVER), host_begin)
    # A slow launch, such as one that loads a module, issues its kernel only as it ends.
    is_kernel = ~is_kind(trace.gpu, "transfer")[rows] & (launch >= 0)
    is_kernel &= pick(named(trace.calls, GRAPH_LAUNCH), launch, 0) == 0
    held = _held_launches(trace, rows)
    is_kernel &= ~np.isin(launch, held)
    handed_over = np.minimum(pick(call_end, launch), start[rows]) - _SLOW_LAUNCH_NS
    issue = np.where(is_kernel, np.maximum(issue, handed_over), issue)
    # A stream runs its work in the order of issue, whatever the clocks say.
    issue = pd.Series(issue).groupby(stream).cummax().to_numpy()
    kind = trace.gpu["kind"].array.codes[rows].astype(np.int64)
    parts = [
        _part(kind, issue, start[rows], end[rows], False, stream=stream, row=rows, call=launch)
    ]

    syncs = blocking_calls(trace)
    held = np.setdiff1d(held, syncs)
    for task, calls in ((Task.SYNC, syncs), (Task.FULL_QUEUE, held)):
        calls = calls[(call_start[calls] >= host_begin) & (call_end[calls] <= host_end)]
        returned = np.maximum(call_end[calls], call_start[calls] + 1)
        parts.append(_part(task, call_start[calls], returned, returned, True, call=calls))
    explained = Intervals.of(trace.calls, np.append(syncs, held)) | loader_time(trace)
    began, resumed = _polling(trace, issue[launch >= 0], start[rows][launch >= 0], explained)
    return [*parts, _part(Task.POLLING, began, resumed, resumed, True)]


def _held_launches(trace: Trace, rows: np.ndarray) -> np.ndarray:
    """Return the launch calls that were slow because their stream's queue was full."""
    start, track = bounds(trace.gpu)[0], trace.gpu["track"].to_numpy()
    launch = trace.gpu["launch"].to_numpy()
    call_start, call_end = bounds(trace.calls)
    rows = rows[launch[rows] >= 0]
    rows = rows[(call_end - call_start)[launch[rows]] > _SLOW_LAUNCH_NS]
    rows = rows[np.unique(launch[rows], return_index=True)[1]]
    pending = np.zeros(len(rows), np.int64)
    for one in np.unique(track[rows]):
        mine, starts = track[rows] == one, start[track == one]
        pending[mine] = np.searchsorted(starts, start[rows[mine]]) - np.searchsorted(
            starts, call_start[launch[rows[mine]]]
        )
    is_long = (call_end - call_start)[launch[rows]] > _BLOCKED_LAUNCH_NS
    is_held = is_long & (pending >= _DEEP_QUEUE_EVENTS)
    is_held &= is_held.sum() >= _MIN_POLLS
    return launch[rows[is_held | (pending >= FULL_QUEUE_EVENTS)]]


def _polling(
    trace: Trace, issue: np.ndarray, start: np.ndarray, explained: Intervals
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pauses between launches that end just as the GPU runs out of work."""
    order = np.argsort(issue, kind="stable")
    began, resumed, next_start = issue[order][:-1], issue[order][1:], start[order][1:]
    pause = resumed - began
    fits = (pause >= _MIN_POLLING_NS) & (next_start - resumed <= POLLING_SLACK_NS)
    if fits.sum() >= _MIN_POLLS:
        fits &= pause - Intervals.of(trace.gpu).within(began, resumed) <= POLLING_SLACK_NS
        fits &= (explained | Intervals.of(trace.ops)).within(began, resumed) < pause / 5
    fits &= fits.sum() >= _MIN_POLLS
    return began[fits], resumed[fits]


def _host_tasks(trace: Trace, window: Window) -> list[dict[str, np.ndarray]]:
    """Without a GPU the ops themselves are the work, and gloo's threads are the streams."""
    begin, finish = window.edges_ns[[0, -1]]
    activity = divide_time(trace, Intervals.covering([begin], [finish]))
    start, end = bounds(activity)
    ops = is_kind(activity, "compute") & (end - start >= _MIN_OP_NS)
    row = activity["row"].to_numpy()[ops]
    parts = [_part(Task.COMPUTE, start[ops], start[ops], end[ops], True, row=row)]

    notes = trace.annotations[named(trace.annotations, GLOO)].sort_values("start_ns")
    notes = notes[(notes["start_ns"] >= begin) & (notes["end_ns"] <= finish)]
    sent, done = bounds(notes)
    stream = notes["thread"].to_numpy()
    parts.append(_part(Task.COMMUNICATION, sent, sent, done, False, stream=stream))
    done = np.sort(done)
    waits = is_kind(activity, "communication")
    waits &= np.searchsorted(done, end, "right") > np.searchsorted(done, start, "right")
    return [*parts, _part(Task.SYNC, start[waits], end[waits], end[waits], True)]
