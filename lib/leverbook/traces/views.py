"""Plain tables of one trace, or one of its steps, for exploring by hand."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.traces.activity import IDLE_KINDS, KINDS, analysis_window, divide_time
from leverbook.traces.intervals import Intervals, bounds, uncovered_starts
from leverbook.traces.model import NS_PER_MS, Trace, groups_of, named, names_at
from leverbook.traces.ops import find_work
from leverbook.traces.steps import find_steps

MAX_BARS = 3000
MAX_LANES = 12
_NAME_CHARS = 200
_WORK_KEYS = ["category", "op", "shape", "kernel"]
_BAR_COLUMNS = ["lane", "kind", "name", "start_ms", "end_ms", "events"]


class TraceViews:
    """Answers questions about one trace quickly, by doing the work on the whole of it once."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.steps = find_steps(trace)
        self._whole = analysis_window(trace) | Intervals.of(self.steps)
        self._activity = divide_time(trace, self._whole)

    def window_ms(self, step: int | None = None) -> tuple[float, float]:
        """Return when a step, or the whole trace, starts and ends."""
        start, end = self._window(step)
        return start / NS_PER_MS, end / NS_PER_MS

    def _window(self, step: int | None) -> tuple[int, int]:
        if step is None:
            return int(self._whole.start[0]), int(self._whole.end[-1])
        rows = self.steps[self.steps["step"] == step]
        if rows.empty:
            raise InputError(f"{self._trace.path}: has no step {step}; see its `steps` table.")
        return int(rows["start_ns"].iloc[0]), int(rows["end_ns"].iloc[0])

    @cached_property
    def _work(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The groups of like work, and a row for each event with what it adds to its group."""
        trace, work = self._trace, find_work(self._trace)
        start, end = bounds(trace.ops if trace.gpu.empty else trace.gpu)
        figures = {"gpu_ms": work.call_ns / NS_PER_MS, "calls": work.opens_call}
        if trace.gpu.empty:
            figures |= {"kernel_ms": figures["gpu_ms"], "launches": 0}
        else:
            figures |= {"kernel_ms": (end - start) / NS_PER_MS, "launches": 1}
        group, example = groups_of(*(pd.factorize(work.table[key])[0] for key in _WORK_KEYS))
        groups = work.table[_WORK_KEYS].iloc[example].reset_index(drop=True)
        return groups, pd.DataFrame({"group": group[work.group], "at": start, **figures})

    def work(self, step: int | None = None) -> pd.DataFrame:
        """Return time by category, op, shape and kernel, for the work that starts in a step."""
        groups, events = self._work
        if step is not None:
            events = events[events["at"].between(*self._window(step), inclusive="left")]
        totals = events.drop(columns="at").groupby("group").sum()
        return groups.join(totals, how="inner")

    def timeline(self, start_ms: float, end_ms: float) -> pd.DataFrame:
        """Return bars for the host, each stream and the idle causes between two times.

        A crowded lane is thinned: each short stretch is one bar, named after its longest event,
        and `events` says how many it stands for.
        """
        window = round(start_ms * NS_PER_MS), round(end_ms * NS_PER_MS)
        lanes = {name: lane for name, lane in self._lanes.items() if len(lane[1])}
        bars = [_bars(name, *lane, window, MAX_BARS // len(lanes)) for name, lane in lanes.items()]
        return pd.concat(bars, ignore_index=True) if bars else pd.DataFrame(columns=_BAR_COLUMNS)

    @cached_property
    def _lanes(self) -> dict[str, tuple[pd.DataFrame, np.ndarray]]:
        trace, activity = self._trace, self._activity
        notes = trace.annotations.assign(kind="annotation")
        lanes = {
            "Annotations": (
                notes,
                _outermost(notes, np.flatnonzero(~named(notes, "^ProfilerStep#"))),
            )
        }
        ops = trace.ops.assign(kind="op")
        for number, thread in enumerate(ops["thread"].value_counts().index[:3], 1):
            lanes[f"Host thread {number}"] = (
                ops,
                _outermost(ops, np.flatnonzero(ops["thread"] == thread)),
            )
        streams = trace.gpu.groupby(["device", "stream"], observed=True).indices
        for (device, stream), rows in sorted(streams.items(), key=lambda s: -len(s[1]))[:MAX_LANES]:
            lanes[f"GPU {device} stream {stream}"] = trace.gpu, rows
        is_idle = np.isin(activity["kind"].array.codes, [KINDS.index(kind) for kind in IDLE_KINDS])
        lanes["Idle"] = activity.assign(name=activity["kind"]), np.flatnonzero(is_idle)
        return lanes


def _outermost(events: pd.DataFrame, rows: np.ndarray) -> np.ndarray:
    start, end = (times[rows] for times in bounds(events))
    order = np.lexsort((-end, start))
    return rows[order][uncovered_starts(start[order], end[order]) < end[order]]


def _bars(
    lane: str, events: pd.DataFrame, rows: np.ndarray, window: tuple[int, int], limit: int
) -> pd.DataFrame:
    start, end = (times[rows] for times in bounds(events))
    inside = (end >= window[0]) & (start < window[1])
    rows, start, end = (
        rows[inside],
        np.maximum(start[inside], window[0]),
        np.minimum(end[inside], window[1]),
    )
    stretch = np.arange(len(rows))
    if len(rows) > limit:
        stretch = (start - window[0]) * limit // max(window[1] - window[0], 1)
    heads = np.flatnonzero(np.diff(stretch, prepend=-1))
    longest = rows[np.lexsort((start - end, stretch))[heads]]
    # A bar is as long as its events together, so that thinning does not hide idle time.
    length = np.minimum(
        np.add.reduceat(end - start, heads), np.maximum.reduceat(end, heads) - start[heads]
    )
    return pd.DataFrame(
        {
            "lane": lane,
            "kind": events["kind"].iloc[longest].astype(str).to_numpy(),
            "name": [name[:_NAME_CHARS] for name in names_at(events, longest)],
            "start_ms": start[heads] / NS_PER_MS,
            "end_ms": (start[heads] + length) / NS_PER_MS,
            "events": np.diff(heads, append=len(rows)),
        }
    )
