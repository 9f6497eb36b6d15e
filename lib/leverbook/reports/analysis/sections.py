"""Sections of an analysis. Each shows nothing where the recording has nothing for it."""

from __future__ import annotations

import pandas as pd

from leverbook.reports.analysis.sentences import describe_launches, describe_steps
from leverbook.reports.analysis.tables import filled_columns
from leverbook.reports.analysis.time_charts import rank_chart, step_chart, strip_chart, with_labels
from leverbook.reports.display import say, show_chart, show_table
from leverbook.traces import Recording, launch_figures

_Columns = dict[str, str | tuple[str, str]]

_NOTABLE_SHARE = 0.0005
_SHARE = {"share": ("Share", ".1%")}
_GPU_TIMES = {"rank": "Rank", "span_ms": "Span (ms)", "busy_ms": "Busy", "compute_ms": "Compute"}
_GPU_TIMES |= {"exposed_comm_ms": "Exposed communication", "exposed_memcpy_ms": "Exposed copies"}


def _has_timeline(recording: Recording) -> bool:
    """A profiler that collects counters runs the kernels one by one, so its gaps mean nothing."""
    return bool(recording.judged or (len(recording) and not recording.counter_runs))


def show_timeline(recording: Recording, ranks: pd.DataFrame, straggler: int | None) -> None:
    """Show what the ranks did over time, and each rank's totals."""
    if not _has_timeline(recording):
        return
    show_chart(strip_chart(recording, straggler))
    show_chart(rank_chart(ranks))
    if "span_ms" in ranks:
        show_table(ranks, _GPU_TIMES | {"idle_ms": "Idle"}, limit=8)


def show_steps(recording: Recording, steps: pd.DataFrame) -> None:
    """Show each step's time by cause."""
    if _has_timeline(recording):
        say(describe_steps(steps))
        show_chart(step_chart(steps))


def show_idle(recording: Recording, idle: pd.DataFrame) -> None:
    """Show the idle time by cause, op and Python line."""
    if not _has_timeline(recording):
        return
    notable = with_labels(idle[idle["share"] >= _NOTABLE_SHARE])
    notable = notable.replace({"op": {"leverbook::loader": "(the loader)"}})
    columns = {"label": "Cause", "op": "Op or annotation", "frame": "Python line"}
    show_table(notable, {**filled_columns(notable, columns), "ms": "ms", **_SHARE}, limit=10)
    say(describe_launches(launch_figures(recording)))


def show_ops(
    recording: Recording, ops: pd.DataFrame, shapes: pd.DataFrame, kernels: pd.DataFrame
) -> None:
    """Show the time by op, and folded by shape and kernel; without ops, by kernel alone."""
    times: _Columns = {"ms": "ms", **_SHARE, "calls": ("Calls", ",.0f"), "mean_us": "Mean µs"}
    by_kernel: _Columns = {"kernel": "Kernel", "category": "Category", **times}
    if not any(one.has_host_ops and "ops" not in one.source.lacks for one in recording.shown):
        show_table(kernels, by_kernel, limit=10)
        return
    show_table(ops, {"op": "Op", **times}, limit=10)
    if len(shapes) and shapes["shape"].any():
        show_table(shapes, {"op": "Op", "shape": "Inputs", **times}, title="By op and shape")
    if recording.has_gpu:
        show_table(kernels, by_kernel, title="By kernel")
