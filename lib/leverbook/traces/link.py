"""Tie each GPU event to the call that launched it, and that call to its op."""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.traces.intervals import bounds, enclosing
from leverbook.traces.model import NS_PER_MS, Trace, named, pick

KERNEL_LAUNCH = r"Launch(?!HostFunc)"
GRAPH_LAUNCH = r"GraphLaunch"
ENQUEUES_WORK = rf"{KERNEL_LAUNCH}|Memcpy|Memset"
# The GPU's clock and the host's can disagree by this much.
CLOCK_SLACK_NS = 20_000
# The same kernels on the same shapes differ in length by less than this share.
_ALIKE = 0.25


def link(trace: Trace) -> None:
    """Add the columns `launch` and `op` to the GPU events, and `op` to the calls."""
    calls = trace.calls
    calls["op"] = enclosing(trace.ops, calls["thread"].to_numpy(), *bounds(calls))
    launch = _launches(trace.gpu, calls)
    trace.gpu["launch"] = launch
    trace.gpu["op"] = pick(calls["op"], launch)


def _launches(gpu: pd.DataFrame, calls: pd.DataFrame) -> np.ndarray:
    ids, wanted = calls["correlation"].to_numpy(), gpu["correlation"].to_numpy()
    enqueues = named(calls, ENQUEUES_WORK)
    usable = np.flatnonzero((ids > 0) & (enqueues | ~np.isin(ids, ids[enqueues])))
    call_start, gpu_start = bounds(calls)[0], bounds(gpu)[0]
    usable = usable[np.lexsort((call_start[usable], ids[usable]))]
    low = np.searchsorted(ids[usable], wanted, side="left")
    high = np.searchsorted(ids[usable], wanted, side="right")
    launch = pick(usable, np.where(high > low, low, -1))
    # ROCm can repeat an id. Then the launch is the last with that id before the event.
    for row in np.flatnonzero(high - low > 1):
        rivals = usable[low[row] : high[row]]
        later = np.searchsorted(call_start[rivals], gpu_start[row] + CLOCK_SLACK_NS, side="right")
        launch[row] = rivals[max(later - 1, 0)]
    return launch


def launched_earlier(trace: Trace) -> np.ndarray:
    """Mark the GPU events that were launched before the recording began."""
    ids, launch = trace.gpu["correlation"].to_numpy(), trace.gpu["launch"].to_numpy()
    if not (launch >= 0).any():
        return np.zeros(len(ids), bool)
    return (launch < 0) & (ids > 0) & (ids < ids[launch >= 0].min())


def repeated_events(trace: Trace) -> np.ndarray:
    """Return, for each GPU event launched before the recording, the recorded one that repeats it.

    Such events end a step that was not recorded. If a stream later runs the same kernels in the
    same order, and about as long, they are the same work. The others get -1.
    """
    gpu, earlier = trace.gpu, launched_earlier(trace)
    tracks, launch = gpu["track"].to_numpy(), gpu["launch"].to_numpy()
    names, lengths = gpu["name"].array.codes.astype(np.int32), np.subtract(*bounds(gpu)[::-1])
    repeats = np.full(len(gpu), -1)
    for track in np.unique(tracks[earlier]):
        before, later = (np.flatnonzero(m & (tracks == track)) for m in (earlier, launch >= 0))
        at = names[later].tobytes().rfind(names[before].tobytes())
        if at >= 0 and at % names.itemsize == 0:
            same = later[at // names.itemsize :][: len(before)]
            if np.abs(lengths[same] - lengths[before]).sum() <= _ALIKE * lengths[before].sum():
                repeats[before] = same
    return repeats


def event_account(trace: Trace) -> pd.DataFrame:
    """Count every GPU event once, by how far it could be traced back."""
    launch, op = trace.gpu["launch"].to_numpy(), trace.gpu["op"].to_numpy()
    groups = {
        "Replayed by a graph, and traced to an op in its capture": (
            trace.replayed.site >= 0 if trace.replayed else np.zeros(len(op), bool)
        ),
        "Replayed by a graph": pick(named(trace.calls, GRAPH_LAUNCH), launch, 0) == 1,
        "Traced to an op": op >= 0,
        "Launched outside any op": launch >= 0,
        "Launched before the recording": launched_earlier(trace),
        "With no recorded launch": launch < 0,
    }
    group = np.select(list(groups.values()), list(range(len(groups))))
    start, end = bounds(trace.gpu)
    events = np.bincount(group, minlength=len(groups))
    gpu_ms = np.bincount(group, end - start, len(groups)) / NS_PER_MS
    return pd.DataFrame({"origin": list(groups), "events": events, "gpu_ms": gpu_ms})[events > 0]
