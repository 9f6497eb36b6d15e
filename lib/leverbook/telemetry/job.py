"""One job's telemetry: each sensor once, cut to the job, with the window that figures cover."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.telemetry.series import Device, Identity, Series, Window, listing, natural_order
from leverbook.telemetry.shared_sensors import drop_repeated_power
from leverbook.telemetry.totals import gap_limit_s, interval_s

# Written only when something happens, so they say nothing about the pace or extent of sampling.
SPARSE_METRICS = ("kernel_calls", "kernel_time_s", "kernels_dropped", "figure_of_merit", "marker")


@dataclass(frozen=True)
class Telemetry:
    """The samples of one job."""

    # The files that hold the samples, and the job that was picked from them.
    path: Path
    job: str | None
    series: dict[str, dict[Device, list[Series]]] = field(repr=False)
    identities: dict[Device, Identity] = field(repr=False)
    # Partitions and second dies, whose power and energy another GPU of their card reports.
    shares_sensor: frozenset[Device]
    span: Window
    window: Window
    # What `window` is, in words.
    window_name: str
    warnings: list[str]
    # How many nodes the job had, by the scheduler's word; 0 if nothing says.
    nodes: int = 0
    # The samples trained on inside `window`.
    samples: float | None = None
    clock_offset_s: float = 0.0
    counter_mode: str | None = None
    # The GPU of each rank whose PCI address both the run and the telemetry have.
    rank_gpus: dict[int, Device] = field(default_factory=dict, repr=False)

    @cached_property
    def models(self) -> dict[Device, str]:
        return {device: known.model for device, known in self.identities.items() if known.model}

    @property
    def second_dies(self) -> frozenset[Device]:
        """The first release's name for `shares_sensor`."""
        return self.shares_sensor

    def of(self, metric: str) -> dict[Device, list[Series]]:
        """Return a metric's series by device."""
        return self.series.get(metric, {})

    def one(self, metric: str, device: Device) -> Series | None:
        return next(iter(self.of(metric).get(device, ())), None)

    @cached_property
    def heartbeats(self) -> dict[Device, Series]:
        """For each device, in order, the series that shows when it was sampled."""
        first_choices = ["utilization_pct", "power_w", "cpu_busy_cores"]
        found: dict[Device, Series] = {}
        for metric in [*first_choices, *sorted(self.series.keys() - set(SPARSE_METRICS))]:
            for device, parts in self.of(metric).items():
                found.setdefault(device, parts[0])
        order = sorted(found, key=lambda device: tuple(map(natural_order, device)))
        return {device: found[device] for device in order}

    @property
    def gpus(self) -> list[Device]:
        return [device for device in self.heartbeats if device[1]]

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(host for host, _ in self.heartbeats))

    @cached_property
    def interval_s(self) -> float:
        """The usual time between samples; NaN for a single scrape."""
        return pd.Series([interval_s(s.times_s) for s in self.heartbeats.values()]).median()

    def table(self) -> pd.DataFrame:
        """Return every sample as a row of `time`, `host`, `gpu`, `metric`, `part` and `value`."""
        every = [s for devices in self.series.values() for parts in devices.values() for s in parts]
        lengths = [len(s.values) for s in every]
        times_ms = np.concatenate([s.times_s for s in every]) * 1000
        columns = {"time": pd.to_datetime(times_ms.round().astype("int64"), unit="ms", utc=True)}
        for name in ("host", "gpu", "metric", "part"):
            columns[name] = pd.Categorical([getattr(s, name) for s in every]).repeat(lengths)
        return pd.DataFrame(columns | {"value": np.concatenate([s.values for s in every])})


def assemble(
    raw: list[Series],
    path: Path,
    job: str | None,
    warnings: list[str],
    source: str,
    nodes: Sequence[str] = (),
) -> Telemetry:
    """Pick one job out of what a reader gave. The window is the whole job.

    `nodes` are those that ran it, if known: an allocation can hold more.
    """
    identities, hosts = _identities(raw), {s.host for s in raw}
    used = {host for node in nodes if (host := find_host(node, hosts))}
    if used and (unused := sorted(hosts - used, key=natural_order)):
        warnings.append(f"The job did not run on {listing(unused)}; those samples were left out.")
        raw = [s for s in raw if s.host in used]
    if job := _choose_job(raw, job, source, warnings):
        raw = _of_job(raw, job, used, warnings)
    series = _each_sensor_once(s for s in raw if s.metric != "identity" and len(s.values))
    shares_sensor = drop_repeated_power(series, identities, warnings)
    regular = [
        part
        for metric, devices in series.items()
        if metric not in SPARSE_METRICS
        for parts in devices.values()
        for part in parts
    ]
    if not regular:
        raise InputError(f"{source}: has no GPU or host samples; export those too.")
    span = Window(min(s.times_s[0] for s in regular), max(s.times_s[-1] for s in regular))
    name = "the whole job" if job else "all samples"
    stated = [int(s.part) for s in raw if s.metric == "job" and s.part.isdecimal()]
    count = len(nodes) or max(stated, default=0)
    return Telemetry(
        path, job, series, identities, shares_sensor, span, span, name, warnings, count
    )


def find_host(name: str, hosts: Container[str]) -> str | None:
    """Return what the telemetry calls a node that a trace or a scheduler names."""
    parts = name.split(".")
    prefixes = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
    return next((prefix for prefix in prefixes if prefix in hosts), None)


def _choose_job(raw: list[Series], job: str | None, source: str, warnings: list[str]) -> str | None:
    jobs = sorted({s.job for s in raw if s.job}, key=natural_order, reverse=True)
    if job and not jobs:
        warnings.append(f"The telemetry names no jobs, so all of it was taken as job {job}.")
    elif job and job not in jobs:
        raise InputError(
            f"{source}: has no job '{job}'; its jobs are {listing(jobs)}. Check --job."
        )
    elif not job and len(jobs) > 1:
        raise InputError(f"{source}: has the jobs {listing(jobs)}; choose one with --job.")
    return (job or jobs[0]) if jobs else None


def _of_job(raw: list[Series], job: str, used: set[str], warnings: list[str]) -> list[Series]:
    """Omnistat marks a job's nodes in a series of its own; other exporters label each GPU."""
    marks = defaultdict(list)
    for series in raw:
        if series.metric == "job":
            marks[series.host].append(series)
    spans = {
        host: _last_attempt(of_host, job, warnings)
        for host, of_host in marks.items()
        if any(series.job == job for series in of_host)
    }
    if not spans:
        return [series for series in raw if series.job == job]
    # On a node where Omnistat failed, our own sampler marked nothing.
    spans |= dict.fromkeys(used - marks.keys(), Window(-np.inf, np.inf))
    kept = []
    for series in raw:
        if (span := spans.get(series.host)) and series.job in ("", job):
            # A kernel's totals are differenced from their first value, wherever that lies.
            start_s = -np.inf if series.metric.startswith("kernel") else span.start_s
            inside = (series.times_s >= start_s) & (series.times_s <= span.end_s)
            kept.append(series if inside.all() else series.take(inside))
    return kept


def _last_attempt(marks: list[Series], job: str, warnings: list[str]) -> Window:
    """Return a job's first and last sample on a node, after any other job that interrupted it."""
    own = np.unique(np.concatenate([s.times_s for s in marks if s.job == job]))
    others = np.concatenate([[], *(s.times_s for s in marks if s.job != job)])
    for before in np.flatnonzero(np.diff(own) > gap_limit_s(own))[::-1]:
        if ((others > own[before]) & (others < own[before + 1])).any():
            warnings.append(f"Job {job} ran more than once; only its last attempt was used.")
            return Window(own[before + 1], own[-1])
    return Window(own[0], own[-1])


def _each_sensor_once(raw: Iterable[Series]) -> dict[str, dict[Device, list[Series]]]:
    """Join a sensor's pieces in time order, and keep the best of its names that reads anything."""
    grouped: dict[tuple[str, Device], dict[int, dict[str, list[Series]]]] = {}
    for s in raw:
        by_name = grouped.setdefault((s.metric, (s.host, s.gpu)), {})
        by_name.setdefault(s.preference, {}).setdefault(s.part, []).append(s)
    series: dict[str, dict[Device, list[Series]]] = {}
    for (metric, device), by_name in grouped.items():
        choices = [[_joined(pieces) for pieces in by_name[n].values()] for n in sorted(by_name)]
        alive = (parts for parts in choices if any(part.values.any() for part in parts))
        series.setdefault(metric, {})[device] = next(alive, choices[0])
    return series


def _joined(pieces: Sequence[Series]) -> Series:
    first = pieces[0]
    if len(pieces) == 1 and (first.times_s[1:] > first.times_s[:-1]).all():
        return first
    times_s, rows = np.unique(np.concatenate([s.times_s for s in pieces]), return_index=True)
    return replace(first, times_s=times_s, values=np.concatenate([s.values for s in pieces])[rows])


def _identities(raw: Iterable[Series]) -> dict[Device, Identity]:
    """Gather what the series say of each GPU. Omnistat says it in one series only."""
    found: dict[Device, Identity] = {}
    for s in raw:
        known = found.setdefault((s.host, s.gpu), s.identity)
        if known != s.identity:
            found[s.host, s.gpu] = Identity._make(
                a or b for a, b in zip(known, s.identity, strict=True)
            )
    return found
