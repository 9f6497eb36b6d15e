"""Lay a trace's kernels beside the telemetry of the GPU that ran them, window by window."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from leverbook.telemetry.counters import Counters, counter_rates
from leverbook.telemetry.job import Device, Telemetry
from leverbook.telemetry.series import Floats, Window, device_name, listing, short_host
from leverbook.telemetry.sources.names import UNNAMED_HOST
from leverbook.telemetry.usage import levels

if TYPE_CHECKING:
    from leverbook.traces import Trace

FEWEST_WINDOWS = 3
MOST_WINDOWS = 200
_LARGEST_ZONE_S = 14 * 3600


class _Unmatched(Exception):
    """A rank cannot be laid beside the telemetry. The message completes "Rank N ..."."""


@dataclass(frozen=True)
class Correlation:
    """A row for each rank and window, and sentences on what was assumed or left out."""

    table: pd.DataFrame = field(repr=False)
    notes: list[str]


def correlate(
    telemetry: Telemetry,
    counters: Counters,
    traces: Sequence[Trace],
    gpus: Mapping[int, int] | None = None,
) -> Correlation:
    """Build the kernel correlation table. `gpus` gives each rank's GPU on its host, if known."""
    places = [_place(trace, (gpus or {}).get(trace.rank)) for trace in traces]
    claimed, hosts = Counter(places), {host for host, _ in places}
    tables, notes = [], []
    left_out: dict[str, list[str]] = {}
    for trace, place in zip(traces, places, strict=True):
        try:
            if not place[1]:
                raise _Unmatched("the trace has no kernels.")
            if claimed[place] > 1 and not gpus:
                raise _Unmatched(
                    "several ranks call their GPU by one index, so it is not known which is whose."
                )
            device = _find_device(telemetry, place, len(hosts))
            origin_s = _align(telemetry, device, trace, notes)
            tables.append(_windows(telemetry, counters, device, trace, origin_s))
        except _Unmatched as reason:
            left_out.setdefault(str(reason), []).append(str(trace.rank))
    notes += [
        f"No correlation for rank{'s' * (len(ranks) > 1)} {listing(ranks)}: {reason}"
        for reason, ranks in left_out.items()
    ]
    table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
    return Correlation(table, list(dict.fromkeys(notes)))


def _place(trace: Trace, gpu: int | None) -> Device:
    host = short_host(trace.host_name or "")
    if trace.gpu.empty:
        return host, ""
    return host, str(int(trace.gpu.device.mode()[0] if gpu is None else gpu))


def _find_device(telemetry: Telemetry, place: Device, traced_hosts: int) -> Device:
    host, gpu = place
    hosts = telemetry.hosts
    if len(hosts) == traced_hosts == 1 and (not host or hosts[0] == UNNAMED_HOST):
        host = hosts[0]
    if (host, gpu) not in telemetry.heartbeats:
        raise _Unmatched(
            "the telemetry has no samples of that GPU." if host else "the trace names no host."
        )
    return host, gpu


def _span(trace: Trace, origin_s: float) -> Window:
    return Window(
        origin_s + trace.gpu.start_ns.min() / 1e9, origin_s + trace.gpu.end_ns.max() / 1e9
    )


def _align(telemetry: Telemetry, device: Device, trace: Trace, notes: list[str]) -> float:
    """Return the trace's time 0 on the telemetry's clock."""
    series, origin_s = telemetry.heartbeats[device], trace.origin_ns / 1e9
    traced, sampled = _span(trace, origin_s), Window(series.times_s[0], series.times_s[-1])
    zone_unknown = series.zoneless and not telemetry.clock_offset_s
    if traced.start_s < sampled.end_s and traced.end_s > sampled.start_s:
        if zone_unknown:
            notes.append("The log's times name no zone and were read as UTC.")
        return origin_s
    for zone_step_s in (3600, 900) if zone_unknown else ():
        zones_s = np.arange(-_LARGEST_ZONE_S, _LARGEST_ZONE_S + 1, zone_step_s)
        fits = (traced.start_s + zones_s >= sampled.start_s) & (
            traced.end_s + zones_s <= sampled.end_s
        )
        if fits.sum() == 1:
            notes.append(
                f"The log's times name no zone. Only UTC{zones_s[fits][0] / 3600:+g} puts the "
                "trace inside it, so that was taken."
            )
            return origin_s + zones_s[fits][0]
    raise _Unmatched(
        f"the trace does not lie within the telemetry, which is from {sampled}. If they are of "
        "one job and a clock is off, set clock_offset_s."
    )


def _windows(
    telemetry: Telemetry, counters: Counters, device: Device, trace: Trace, origin_s: float
) -> pd.DataFrame:
    # Edges are the GPU's own samples, so that a window's counter rate is that window's alone.
    traced, times_s = _span(trace, origin_s), telemetry.heartbeats[device].times_s
    inside = times_s[(times_s >= traced.start_s - 1e-3) & (times_s <= traced.end_s + 1e-3)]
    edges = inside[:: counters.sets * max(1, math.ceil(len(inside) / counters.sets / MOST_WINDOWS))]
    if len(edges) <= FEWEST_WINDOWS:
        needed_s = (FEWEST_WINDOWS + 1) * counters.sets * telemetry.interval_s
        raise _Unmatched(
            f"the trace is too short: it holds fewer than {FEWEST_WINDOWS} whole sampling windows."
            + (f" Trace {needed_s:.2g} s or more, or sample faster." if needed_s > 0 else "")
        )
    kernels = trace.gpu[trace.gpu.kind != "transfer"]
    starts, ends = kernels.start_ns.to_numpy() / 1e9, kernels.end_ns.to_numpy() / 1e9
    since_origin = edges - origin_s
    return pd.DataFrame(
        {
            "rank": trace.rank,
            "name": device_name(*device),
            "start": pd.to_datetime(
                np.rint(edges[:-1] * 1000).astype("int64"), unit="ms", utc=True
            ),
            "seconds": np.diff(edges),
            "busy_share": _covered(starts, ends, since_origin) / np.diff(edges),
            **_dominant(kernels.name, starts, ends, since_origin),
            "utilization_pct": levels(telemetry, "utilization_pct", device, edges),
            "power_w": levels(telemetry, "power_w", device, edges),
            **counter_rates(telemetry, counters, device, edges),
        }
    )


def _covered(starts: Floats, ends: Floats, edges: Floats) -> Floats:
    """Return how much of each window the union of the intervals covers."""
    if not len(starts):
        return np.zeros(len(edges) - 1)
    order = starts.argsort()
    reach = np.maximum.accumulate(ends[order])
    fresh_from = np.maximum(starts[order], np.r_[-np.inf, reach[:-1]])
    total = np.cumsum(reach - fresh_from)
    corners = np.column_stack([fresh_from, reach]).ravel()
    return np.diff(
        np.interp(edges, corners, np.column_stack([np.r_[0, total[:-1]], total]).ravel())
    )


def _dominant(names: pd.Series, starts: Floats, ends: Floats, edges: Floats) -> dict[str, object]:
    """Return the two kernels that fill most of each window, and how much of it they fill."""
    codes, kernels = pd.factorize(names)
    # Two more columns, so that there are always two to pick.
    seconds = np.zeros((len(edges) - 1, len(kernels) + 2))
    for code, rows in pd.Series(codes).groupby(codes).indices.items():
        seconds[:, code] = _covered(starts[rows], ends[rows], edges)
    labels = np.array([*kernels, None, None], dtype=object)
    largest = np.argsort(-seconds, axis=1, kind="stable")
    columns: dict[str, object] = {}
    for place, best in zip(("top", "second"), largest.T, strict=False):
        share = seconds[np.arange(len(best)), best] / np.diff(edges)
        columns[f"{place}_kernel"] = np.where(share > 1e-6, labels[best], None)
        columns[f"{place}_share"] = np.where(share > 1e-6, share, np.nan)
    return columns
