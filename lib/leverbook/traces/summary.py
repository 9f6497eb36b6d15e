"""Everything that the reports show of one rank: the unit of parallel work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.files import PathLike
from leverbook.hardware import Gpu
from leverbook.traces import cache
from leverbook.traces.activity import KINDS, analysis_window, divide_time, time_by_kind
from leverbook.traces.captures import capture_files
from leverbook.traces.collectives import find_collectives
from leverbook.traces.costs import MATRIX_FAMILIES, OwnModel
from leverbook.traces.critical import critical_path
from leverbook.traces.devices import split_by_gpu
from leverbook.traces.idle_causes import find_idle_causes
from leverbook.traces.intervals import Intervals, bounds
from leverbook.traces.link import ENQUEUES_WORK, event_account
from leverbook.traces.memory import memory_timeline
from leverbook.traces.model import NS_PER_MS, Device, Source, Trace, is_kind, named
from leverbook.traces.ops import Work, by_op, find_work
from leverbook.traces.profilers import first_working, read_traces, recording_identity
from leverbook.traces.roofline import peak_of, unused_models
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
    memory: pd.DataFrame = field(repr=False)
    events: pd.DataFrame = field(repr=False)
    source: Source = field(default_factory=Source)
    measured: pd.DataFrame | None = field(default=None, repr=False)

    # The fraction of the compute kernels' time that has a model; None without a GPU.
    modelled_share: float | None = None
    # What the summary was made with.
    comm_kernels: tuple[str, ...] = field(default=(), repr=False)
    op_models: tuple[OwnModel, ...] = field(default=(), repr=False)

    def load(self, comm_kernels: Sequence[str] = ()) -> Trace:
        """Return the trace that this summarizes, which may be one of several in its file."""
        return load_trace(self.path, comm_kernels or self.comm_kernels, self.source.gpu_id)

    def load_work(self) -> tuple[Trace, Work]:
        """Return the trace, and its work event by event, exactly as they were summarized."""
        trace = self.load()
        return trace, _work_of(trace, self.peak, self.op_models)

    @cached_property
    def critical_path(self) -> pd.DataFrame:
        """A step's `path_ms` by kind, and the replayed `saving` without each. Found when asked."""
        trace, work = self.load_work()
        return critical_path(trace, self.steps, work)

    def matrix_flops(self) -> pd.Series | None:
        """Return a steady step's matrix FLOPs by type; None unless nearly all have a model.

        Without steps, they are those of the whole trace.
        """
        # Work launched before the recording has no shapes, but it is not in the steps either.
        work = self.work[self.work["step_ms"] > 0]
        has_model = work["family"].isin(MATRIX_FAMILIES)
        unknown = work["category"].isin(["GEMM", "Convolution", "Attention"]) & ~has_model
        known_ms, unknown_ms = (work["step_ms"][rows].sum() for rows in (has_model, unknown))
        if not known_ms or (self.timeline is not None and unknown_ms > known_ms / 19):
            return None
        known = work[has_model]
        flops = known["flops"] * known["step_ms"] / known["shared_ms"]
        return flops.groupby(known["dtype"]).sum().sort_values(ascending=False)

    @property
    def ops(self) -> pd.DataFrame:
        return by_op(self.work)


def summarize(
    path: PathLike,
    comm_kernels: Sequence[str] = (),
    gpu: Gpu | None = None,
    op_models: Sequence[OwnModel] = (),
) -> Summary:
    """Return every table of one trace, from the cache if the file has not changed.

    `gpu` gives the peaks to use in place of those of the device that the trace names, and
    `op_models` are the user's own, from `read_op_models`.
    """
    return _summaries(Path(path), _names(comm_kernels), gpu, tuple(op_models), by_gpu=False)[0]


def summarize_gpus(
    path: PathLike,
    comm_kernels: Sequence[str] = (),
    gpu: Gpu | None = None,
    op_models: Sequence[OwnModel] = (),
) -> list[Summary]:
    """As `summarize`, with a summary for each GPU that did work."""
    return _summaries(Path(path), _names(comm_kernels), gpu, tuple(op_models), by_gpu=True)


def load_trace(
    path: PathLike, comm_kernels: Sequence[str] = (), gpu_id: str | None = None
) -> Trace:
    """As `read_trace`, through the cache. The trace may be shared, so do not change it."""
    traces = _load(Path(path), _identity(Path(path)), _names(comm_kernels))
    if gpu_id is None:
        return first_working(traces)
    for trace in (part for whole in traces for part in split_by_gpu(whole)):
        if trace.source.gpu_id == gpu_id:
            return trace
    raise InputError(f"{path}: has no work on GPU {gpu_id} any more; analyze it again.")


def _names(comm_kernels: Sequence[str]) -> tuple[str, ...]:
    return (comm_kernels,) if isinstance(comm_kernels, str) else tuple(comm_kernels)


def _identity(file: Path) -> str | None:
    captures = [
        (path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in capture_files(file)
    ]
    return (identity := recording_identity(file)) and f"{identity} {captures}"


def _summaries(
    file: Path,
    comm_kernels: tuple[str, ...],
    gpu: Gpu | None,
    op_models: tuple[OwnModel, ...],
    by_gpu: bool,
) -> list[Summary]:
    def compute() -> list[Summary]:
        traces = _load(file, identity, comm_kernels)
        parts = (
            [p for whole in traces for p in split_by_gpu(whole)]
            if by_gpu
            else [first_working(traces)]
        )
        summaries = [summarize_trace(trace, gpu, op_models) for trace in parts]
        for summary in summaries:
            summary.comm_kernels = comm_kernels
        return summaries

    identity = _identity(file)
    return cache.cached(identity, f"summary {comm_kernels} {gpu} {op_models} {by_gpu}", compute)


# The last file that was read, and the last work that was found: the patterns ask for both again.
_last_traces: dict[tuple[str | None, tuple[str, ...]], list[Trace]] = {}
_last_work: list[tuple[Trace, str, Work]] = []


def _load(file: Path, identity: str | None, comm_kernels: tuple[str, ...]) -> list[Trace]:
    if identity is None or (identity, comm_kernels) not in _last_traces:
        _last_traces.clear()
        _last_work.clear()
        is_small = identity and file.stat().st_size < _CACHE_TRACE_FROM_BYTES
        _last_traces[identity, comm_kernels] = cache.cached(
            None if is_small else identity,
            f"traces {comm_kernels}",
            lambda: read_traces(file, comm_kernels),
        )
    return _last_traces[identity, comm_kernels]


def _work_of(trace: Trace, peak: Gpu | None, op_models: Sequence[OwnModel]) -> Work:
    key = f"{peak} {op_models}"
    if not (_last_work and _last_work[0][0] is trace and _last_work[0][1] == key):
        _last_work[:] = [(trace, key, find_work(trace, peak, op_models))]
    return _last_work[0][2]


def summarize_trace(
    trace: Trace, gpu: Gpu | None = None, op_models: tuple[OwnModel, ...] = ()
) -> Summary:
    steps = find_steps(trace)
    window = analysis_window(trace)
    begin, end = int(window.start[0]), int(window.end[-1])
    step_start, step_end = bounds(steps)
    # A first step can start before the GPU's span does.
    everything = divide_time(trace, window | Intervals.of(steps))
    activity = _clipped(everything, window)
    is_steady = steps["role"].to_numpy() == "steady"
    peak = None if trace.gpu.empty else gpu or peak_of(trace.device)
    work = _work_of(trace, peak, op_models)
    table = work.table
    excess = {side: work.excess(side) for side in ("compute", "memory_bandwidth")}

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
        warnings=trace.warnings + unused_models(trace, table, op_models),
        withheld=trace.withheld,
        origin_ns=trace.origin_ns,
        window_ms=window.total / NS_PER_MS,
        step_ms=float(steps["step_ms"][is_steady].mean()) if is_steady.any() else None,
        timeline=gpu_timeline(trace),
        time_ms={kind: float(ns[0]) / NS_PER_MS for kind, ns in totals.items()},
        excess_ms={side: float(part @ table["own_ms"].to_numpy()) for side, part in excess.items()},
        launches=_launch_figures(trace),
        steps=pd.concat([steps, pd.DataFrame({k: per_step[k] / NS_PER_MS for k in KINDS})], axis=1),
        strip=_strip(activity, begin, end),
        idle=find_idle_causes(trace, activity),
        behind_syncs=_behind_syncs(trace, activity, window),
        work=table.drop(columns="inputs")[
            table["gpu_ms"].to_numpy() + table["launches"].to_numpy() > 0
        ],
        roofline=work.roofline,
        collectives=find_collectives(trace, activity),
        exposed_comm=Intervals.of(activity, is_kind(activity, "communication")),
        memory=memory_timeline(trace),
        events=event_account(trace),
        source=trace.source,
        measured=trace.measured,
        modelled_share=work.modelled_share,
        op_models=op_models,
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
