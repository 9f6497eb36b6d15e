"""Training steps, timed by the pace of finished work.

The host can run far ahead of the GPU. So a kernel belongs to the step that launched it, and a
step lasts from the end of the previous step's GPU work to the end of its own.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.traces.intervals import Intervals, bounds
from leverbook.traces.link import launched_earlier
from leverbook.traces.model import NS_PER_MS, Trace, named, names_at, pick

# A leading step this much slower than the median of the later ones is warm-up.
WARM_UP_RATIO = 1.5
# A last step this much shorter than the others is the profiler stopping, not a step.
STUB_RATIO = 0.1
OPTIMIZER_STEP = r"^Optimizer\.step#|^leverbook::optimizer"


def step_marks(trace: Trace) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the number, start and end of each `ProfilerStep`, in order of time."""
    rows = np.flatnonzero(named(trace.annotations, r"^ProfilerStep#\d{1,18}$"))
    start, end = (times[rows] for times in bounds(trace.annotations))
    numbers = np.array(
        [int(name.partition("#")[2]) for name in names_at(trace.annotations, rows)], np.int64
    )
    order = np.argsort(start, kind="stable")
    return numbers[order], start[order], end[order]


def host_steps(trace: Trace) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same for each update of the model: micro-batches with marks of their own are joined."""
    numbers, start, end = step_marks(trace)
    updates = _updating_marks(trace, start, end)
    if (count := _micro_batches(numbers, updates)) == 1:
        return numbers, start, end
    last = updates[updates >= count - 1]
    last = last[numbers[last] - numbers[last - count + 1] == count - 1]
    return numbers[last], start[last - count + 1], end[last]


def _updating_marks(trace: Trace, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    times = np.sort(bounds(trace.annotations)[0][named(trace.annotations, OPTIMIZER_STEP)])
    return np.flatnonzero(np.searchsorted(times, end) > np.searchsorted(times, start))


def _micro_batches(numbers: np.ndarray, updates: np.ndarray) -> int:
    """Return how many marks each update takes, if that is the same throughout."""
    apart = np.diff(updates)[np.diff(numbers[updates]) == np.diff(updates)]
    return int(apart[0]) if len(apart) and (apart == apart[0]).all() else 1


def _cycle_starts(numbers: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the marks before which steps went unrecorded, as between a schedule's cycles."""
    is_apart = start[1:] - end[:-1] > (end - start)[:-1] / 100
    return np.flatnonzero((np.diff(numbers) != 1) & is_apart) + 1


def unrecorded_time(trace: Trace) -> Intervals:
    """Return the GPU's gaps between the cycles of a file that holds several."""
    numbers, start, end = step_marks(trace)
    resumed = start[_cycle_starts(numbers, start, end)]
    if not len(resumed):
        return Intervals.covering([], [])
    busy = Intervals.of(trace.gpu)
    after = np.searchsorted(busy.end, resumed)
    after = after[(after > 0) & (after < len(busy.start))]
    return Intervals.covering(busy.end[after - 1], busy.start[after])


def step_warnings(trace: Trace) -> list[str]:
    """Say where the profiler's steps are not the model's."""
    numbers, start, end = step_marks(trace)
    updates, warnings = _updating_marks(trace, start, end), []
    if (count := _micro_batches(numbers, updates)) > 1:
        warnings.append(
            f"The optimizer steps once in {count} profiler steps, as with gradient accumulation, "
            f"so {count} micro-batches count as one step."
        )
    # The last mark may be the profiler's stop, and no step.
    elif 0 < len(updates) < len(numbers) - (updates[-1:] != len(numbers) - 1).sum():
        warnings.append(
            f"The optimizer steps in only {len(updates)} of {len(numbers)} profiler steps. With "
            "gradient accumulation, the step time is that of a micro-batch: call profiler.step() "
            "once for each update."
        )
    if cycles := len(_cycle_starts(numbers, start, end)):
        warnings.append(
            f"The file holds {cycles + 1} profiler cycles. The time between them was not recorded, "
            "and counts only in the overall timeline."
        )
    return warnings


def step_index(trace: Trace, host_times: np.ndarray) -> np.ndarray:
    """Return the position of the step that was open at each host time, or -1."""
    _, start, end = host_steps(trace)
    if not len(start):
        return np.full(len(host_times), -1)
    return np.where(host_times <= end[-1], np.searchsorted(start, host_times, side="right") - 1, -1)


def gpu_step_index(trace: Trace) -> np.ndarray:
    """Return the position of the step that launched each GPU event, or -1."""
    if trace.source.inferred_steps and "launches" in trace.source.lacks:
        # Such steps are marked in the GPU's own time.
        return step_index(trace, bounds(trace.gpu)[0])
    return pick(step_index(trace, bounds(trace.calls)[0]), trace.gpu["launch"].to_numpy())


def stale_events(trace: Trace) -> np.ndarray:
    """Mark GPU work that ended over a step's length before the first step: old ROCm keeps it."""
    _, start, end = step_marks(trace)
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
        start = _after_breaks(trace, start, end, role)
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


def _after_breaks(trace: Trace, start: np.ndarray, end: np.ndarray, role: np.ndarray) -> np.ndarray:
    """Return the steps' starts, where the first of each later cycle starts with its own work."""
    start, resumed = start.copy(), unrecorded_time(trace).end
    for time, step in zip(resumed, np.searchsorted(end, resumed, side="right"), strict=True):
        if step < len(start):
            start[step] = max(start[step], time)
            if role[step] == "steady" and (role == "steady").sum() > 1:
                role[step] = "lead-in"
    return start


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
