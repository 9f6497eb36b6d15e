"""Training steps, timed by the pace of finished work.

The host can run far ahead of the GPU. So a kernel belongs to the step that launched it, and a
step lasts from the end of the previous step's GPU work to the end of its own.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.traces.intervals import bounds
from leverbook.traces.link import launched_earlier
from leverbook.traces.model import NS_PER_MS, Trace, named, names_at, pick

# A leading step this much slower than the median of the later ones is warm-up.
WARM_UP_RATIO = 1.5
# A last step this much shorter than the others is the profiler stopping, not a step.
STUB_RATIO = 0.1


def host_steps(trace: Trace) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the number, start and end of each `ProfilerStep`, in order of time."""
    rows = np.flatnonzero(named(trace.annotations, r"^ProfilerStep#\d{1,18}$"))
    start, end = (times[rows] for times in bounds(trace.annotations))
    numbers = np.array(
        [int(name.partition("#")[2]) for name in names_at(trace.annotations, rows)], np.int64
    )
    order = np.argsort(start, kind="stable")
    return numbers[order], start[order], end[order]


def step_index(trace: Trace, host_times: np.ndarray) -> np.ndarray:
    """Return the position of the step that was open at each host time, or -1."""
    _, start, end = host_steps(trace)
    if not len(start):
        return np.full(len(host_times), -1)
    return np.where(host_times <= end[-1], np.searchsorted(start, host_times, side="right") - 1, -1)


def gpu_step_index(trace: Trace) -> np.ndarray:
    """Return the position of the step that launched each GPU event, or -1."""
    return pick(step_index(trace, bounds(trace.calls)[0]), trace.gpu["launch"].to_numpy())


def stale_events(trace: Trace) -> np.ndarray:
    """Mark GPU work that ended over a step's length before the first step: old ROCm keeps it."""
    _, start, end = host_steps(trace)
    gpu_end = bounds(trace.gpu)[1]
    stale = gpu_end < start[0] - (end - start).mean() if len(start) else gpu_end < 0
    return stale & ~stale.all()


def find_steps(trace: Trace) -> pd.DataFrame:
    """Return each step's window, and its `role`. Only `steady` steps set the step time.

    The first step is a `lead-in` when the end of the work before it was not recorded.
    """
    numbers, host_start, host_end = host_steps(trace)
    start, end = host_start, host_end
    role = np.full(len(numbers), "steady", object)
    owner = gpu_step_index(trace)
    if (owner >= 0).any():
        start, end, has_predecessor = _gpu_windows(trace, owner, host_start)
        role[np.bincount(owner[owner >= 0], minlength=len(numbers)) == 0] = "no GPU work"
        if not has_predecessor and (role == "steady").sum() > 1:
            role[np.argmax(role == "steady")] = "lead-in"
    elif len(numbers) and (bounds(trace.gpu)[1] - end[-1] > (end[-1] - start[0]) / 4).any():
        # With no links, the host's steps stand in only if the GPU kept up with them.
        role[:] = "not linked to GPU work"
    if trace.recorded_until_ns is not None:
        role[(host_end > trace.recorded_until_ns) & (role == "steady")] = "cut short"
    _mark_outliers(end - start, role)
    return pd.DataFrame(
        {
            "step": numbers,
            "role": role.astype(str),
            "step_ms": (end - start) / NS_PER_MS,
            "host_ms": (host_end - host_start) / NS_PER_MS,
            "start_ns": start,
            "end_ns": end,
        }
    )


def _gpu_windows(
    trace: Trace, owner: np.ndarray, host_start: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool]:
    gpu_start, gpu_end = bounds(trace.gpu)
    launch = trace.gpu["launch"].to_numpy()
    before_steps = (launch >= 0) & (pick(bounds(trace.calls)[0], launch) < host_start[0])
    earlier = (launched_earlier(trace) | before_steps) & ~stale_events(trace)
    finished = np.zeros(len(host_start), np.int64)
    np.maximum.at(finished, owner[owner >= 0], gpu_end[owner >= 0])
    first_step = owner[owner >= 0].min()
    has_predecessor = bool(earlier.any()) and gpu_end[earlier].max() < finished[first_step]
    if has_predecessor:
        begin = gpu_end[earlier].max()
    else:
        begin = min(host_start[first_step], gpu_start[owner >= 0].min())
    edges = np.maximum.accumulate(np.append(begin, finished))
    return edges[:-1], edges[1:], has_predecessor


def _mark_outliers(duration: np.ndarray, role: np.ndarray) -> None:
    steady = np.flatnonzero(role == "steady")
    if len(steady):
        role[(role == "lead-in") & (duration > WARM_UP_RATIO * np.median(duration[steady]))] = (
            "warm-up"
        )
    if len(steady) > 1 and duration[steady[-1]] < STUB_RATIO * duration[steady[:-1]].min():
        role[steady[-1]], steady = "cut short", steady[:-1]
    for position, row in enumerate(steady[: (len(steady) - 1) // 2]):
        if duration[row] <= WARM_UP_RATIO * np.median(duration[steady[position + 1 :]]):
            break
        role[row] = "warm-up"
