"""Everything that the reports show of one rank: the unit of parallel work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from leverbook.files import PathLike
from leverbook.hardware import Gpu
from leverbook.traces import cache
from leverbook.traces.activity import KINDS, analysis_window, divide_time, time_by_kind
from leverbook.traces.collectives import find_collectives
from leverbook.traces.critical import critical_path
from leverbook.traces.idle_causes import find_idle_causes
from leverbook.traces.intervals import Intervals, bounds
from leverbook.traces.link import ENQUEUES_WORK, event_account
from leverbook.traces.memory import memory_timeline
from leverbook.traces.model import NS_PER_MS, Device, Source, Trace, is_kind, named
from leverbook.traces.ops import by_op, group_work, host_work_table, work_table
from leverbook.traces.profilers import read_trace
from leverbook.traces.roofline import peak_of, roofline
from leverbook.traces.steps import find_steps
from leverbook.traces.timeline import gpu_timeline

SHORT_KERNEL_NS = 10_000
STRIP_BINS = 180
_NOTABLE_SYNC_SHARE = 0.05
# Smaller traces are read again about as fast as a stored copy is.
_CACHE_TRACE_FROM_BYTES = 2**21


@dataclass
class Summary:
    """One rank's figures and tables. Without a GPU, `gpu_ms` columns hold the host's own time."""

    path: Path
    rank: int
    rank_is_declared: bool
    world_size: int | None
    host: str | None
    device: Device
    peak: Gpu | None = field(repr=False)
    is_synthetic: bool
    has_host_ops: bool
    warnings: list[str]
    withheld: str | None
    origin_ns: int
    # What shares are fractions of: the GPU's span, or the host's steps.
    window_ms: float
    # The mean of the steady steps; None without steps.
    step_ms: float | None
    timeline: pd.Series | None = field(repr=False)
    # Milliseconds of the window by kind, and beyond the roofline on either side.
    time_ms: dict[str, float] = field(repr=False)
    excess_ms: dict[str, float] = field(repr=False)
    launches: dict[str, float] = field(repr=False)
    steps: pd.DataFrame = field(repr=False)
    strip: pd.DataFrame = field(repr=False)
    idle: pd.DataFrame = field(repr=False)
    # As `idle`: what the host did in the gaps that syncs answer for. None if those are slight.
    behind_syncs: pd.DataFrame | None = field(repr=False)
    work: pd.DataFrame = field(repr=False)
    roofline: pd.DataFrame = field(repr=False)
    collectives: pd.DataFrame = field(repr=False)
    exposed_comm: Intervals = field(repr=False)
    critical_path: pd.DataFrame = field(repr=False)
    memory: pd.DataFrame = field(repr=False)
    events: pd.DataFrame = field(repr=False)
    source: Source = field(default_factory=Source)
    measured: pd.DataFrame | None = field(default=None, repr=False)

    def load(self, comm_kernels: Sequence[str] = ()) -> Trace:
        """Return the trace that this summarizes, which may be one of several in its file."""
        return load_trace(self.path, comm_kernels, self.source.gpu_id)

    @property
    def ops(self) -> pd.DataFrame:
        return by_op(self.work)


def summarize(path: PathLike, comm_kernels: Sequence[str] = (), gpu: Gpu | None = None) -> Summary:
    """Return every table of one trace, from the cache if the file has not changed.

    `gpu` gives the peaks to use in place of those of the device that the trace names.
    """
    file = Path(path)
    identity = cache.identity(file)
    return cache.cached(
        identity,
        f"summary {(comm_kernels and list(comm_kernels)) or ''} {gpu}",
        lambda: summarize_trace(_load(file, identity, comm_kernels), gpu),
    )


def load_trace(
    path: PathLike, comm_kernels: Sequence[str] = (), gpu_id: str | None = None
) -> Trace:
    """As `read_trace`, through the cache."""
    return _load(Path(path), cache.identity(Path(path)), comm_kernels, gpu_id)


def _load(
    file: Path, identity: str | None, comm_kernels: Sequence[str], gpu_id: str | None = None
) -> Trace:
    if identity and file.stat().st_size < _CACHE_TRACE_FROM_BYTES:
        identity = None
    return cache.cached(
        identity,
        f"trace {list(comm_kernels)} {gpu_id}",
        lambda: read_trace(file, comm_kernels, gpu_id),
    )


def summarize_trace(trace: Trace, gpu: Gpu | None = None) -> Summary:
    steps = find_steps(trace)
    window = analysis_window(trace)
    begin, end = int(window.start[0]), int(window.end[-1])
    step_start, step_end = bounds(steps)
    # A first step can start before the GPU's span does.
    everything = divide_time(trace, window | Intervals.of(steps))
    activity = _clipped(everything, window)
    is_steady = steps["role"].to_numpy() == "steady"
    steady = _clipped(everything, Intervals.of(steps, is_steady)) if is_steady.any() else activity

    if trace.gpu.empty:
        work, group = host_work_table(trace, activity)
    else:
        grouped = group_work(trace)
        work, group = work_table(trace, grouped), grouped["group"].to_numpy()
    work["own_ms"] = _compute_ms(activity, group, len(work))
    work["step_ms"] = _compute_ms(steady, group, len(work)) / max(is_steady.sum(), 1)
    peak = None if trace.gpu.empty else gpu or peak_of(trace.device)
    modelled, excess = roofline(trace, work, peak)

    per_step = time_by_kind(everything, step_start, step_end)
    totals = time_by_kind(activity, np.array([begin]), np.array([end]))
    return Summary(
        path=trace.path,
        rank=trace.rank,
        rank_is_declared=trace.declared_rank is not None,
        world_size=trace.world_size,
        host=trace.host_name,
        device=trace.device,
        peak=peak,
        is_synthetic=trace.is_synthetic,
        has_host_ops=not (trace.ops.empty and trace.annotations.empty),
        warnings=trace.warnings,
        withheld=trace.withheld,
        origin_ns=trace.origin_ns,
        window_ms=window.total / NS_PER_MS,
        step_ms=float(steps["step_ms"][is_steady].mean()) if is_steady.any() else None,
        timeline=gpu_timeline(trace),
        time_ms={kind: float(ns[0]) / NS_PER_MS for kind, ns in totals.items()},
        excess_ms={side: float(part @ work["own_ms"].to_numpy()) for side, part in excess.items()},
        launches=_launch_figures(trace),
        steps=pd.concat([steps, pd.DataFrame({k: per_step[k] / NS_PER_MS for k in KINDS})], axis=1),
        strip=_strip(activity, begin, end),
        idle=find_idle_causes(trace, activity),
        behind_syncs=_behind_syncs(trace, activity, window),
        work=work.drop(columns="inputs")[
            work["gpu_ms"].to_numpy() + work["launches"].to_numpy() > 0
        ],
        roofline=modelled,
        collectives=find_collectives(trace, activity),
        exposed_comm=Intervals.of(activity, is_kind(activity, "communication")),
        critical_path=critical_path(
            trace, steps, {side: part[group] for side, part in excess.items()}
        ),
        memory=memory_timeline(trace),
        events=event_account(trace),
        source=trace.source,
        measured=trace.measured,
    )


def _behind_syncs(trace: Trace, activity: pd.DataFrame, window: Intervals) -> pd.DataFrame | None:
    gaps = Intervals.of(activity, is_kind(activity, "host_sync"))
    if gaps.total < _NOTABLE_SYNC_SHARE * window.total:
        return None
    return find_idle_causes(trace, divide_time(trace, gaps, syncs=False))


def _clipped(activity: pd.DataFrame, window: Intervals) -> pd.DataFrame:
    start, end, rows = window.clip(*bounds(activity))
    kind, row = activity["kind"].array[rows], activity["row"].to_numpy()[rows]
    return pd.DataFrame({"start_ns": start, "end_ns": end, "kind": kind, "row": row})


def _compute_ms(activity: pd.DataFrame, group: np.ndarray, groups: int) -> np.ndarray:
    computing = is_kind(activity, "compute")
    start, end = bounds(activity)
    rows = activity["row"].to_numpy()[computing]
    return np.bincount(group[rows], (end - start)[computing], groups) / NS_PER_MS


def _strip(activity: pd.DataFrame, begin: int, end: int) -> pd.DataFrame:
    """Return each kind's share of equal stretches of the window, for drawing."""
    edges = np.linspace(begin, end, STRIP_BINS + 1).astype(np.int64)
    width = np.maximum(np.diff(edges), 1)
    shares = {k: ns / width for k, ns in time_by_kind(activity, edges[:-1], edges[1:]).items()}
    times = (edges - begin) / NS_PER_MS
    return pd.DataFrame({"from_ms": times[:-1], "to_ms": times[1:], **shares})


def _launch_figures(trace: Trace) -> dict[str, float]:
    start, end = bounds(trace.gpu)
    lengths = (end - start)[is_kind(trace.gpu, "compute")]
    call_start, call_end = (
        times[named(trace.calls, ENQUEUES_WORK)] for times in bounds(trace.calls)
    )
    if not len(lengths):
        return {}
    short = lengths < SHORT_KERNEL_NS
    figures = {
        "kernels": len(lengths),
        "short_share": short.mean(),
        "short_time_share": lengths[short].sum() / max(lengths.sum(), 1),
        "median_kernel_us": np.median(lengths) / 1e3,
    }
    if len(call_start) > 1:
        figures["launches_per_s"] = (
            len(call_start) / max(call_end.max() - call_start.min(), 1) * 1e9
        )
        figures["median_launch_us"] = np.median(call_end - call_start) / 1e3
    return {name: float(value) for name, value in figures.items()}
