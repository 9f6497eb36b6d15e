"""Allocated memory over time, where the profiler recorded it (`profile_memory=True`)."""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.traces.model import NS_PER_MS, Trace

POINTS = 300
_HOST = 0


def memory_timeline(trace: Trace) -> pd.DataFrame:
    """Return the peak of each short stretch: the GPU's memory, or the host's if that is all.

    Old traces record changes without totals. Their figures are then `relative` to the start.
    """
    events = trace.allocations
    on_gpu = events["device_type"].to_numpy() > _HOST
    chosen = on_gpu if on_gpu.any() else ~on_gpu
    time, change, allocated, reserved = (
        events[column].to_numpy()[chosen]
        for column in ("time_ns", "allocated_bytes", "total_allocated", "total_reserved")
    )
    relative = bool((allocated < 0).all())
    if relative:
        allocated = np.cumsum(change)
    stretch = time * POINTS // (time.max(initial=0) + 1)
    heads = np.flatnonzero(np.diff(stretch, prepend=-1))
    reserved_mib = np.maximum.reduceat(reserved, heads) / 2**20
    return pd.DataFrame(
        {
            "time_ms": time[heads] / NS_PER_MS,
            "allocated_mib": np.maximum.reduceat(allocated, heads) / 2**20,
            "reserved_mib": np.where(reserved_mib > 0, reserved_mib, np.nan),
            "device": "GPU" if on_gpu.any() else "host",
            "relative": relative,
        }
    )
