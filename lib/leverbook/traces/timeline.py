"""The GPU timeline: interval unions over all GPU events."""

from __future__ import annotations

import pandas as pd

from leverbook.traces.intervals import Intervals, bounds
from leverbook.traces.model import NS_PER_MS, Trace, is_kind


def gpu_timeline(trace: Trace) -> pd.Series | None:
    """Return span, busy, compute, exposed_comm, exposed_memcpy and idle in ms, or None."""
    if trace.gpu.empty:
        return None
    start, end = bounds(trace.gpu)
    span = int(end.max() - start.min())
    busy = Intervals.of(trace.gpu).total
    compute = Intervals.of(trace.gpu, is_kind(trace.gpu, "compute")).total
    kernels = Intervals.of(trace.gpu, ~is_kind(trace.gpu, "transfer")).total
    figures = {
        "span": span,
        "busy": busy,
        "compute": compute,
        "exposed_comm": kernels - compute,
        "exposed_memcpy": busy - kernels,
        "idle": span - busy,
    }
    return pd.Series({name: ns / NS_PER_MS for name, ns in figures.items()}, name="ms")
