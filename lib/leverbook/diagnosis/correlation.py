"""Lay a trace's kernels beside the telemetry of the GPU that ran them, window by window."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from leverbook.telemetry import (
    Counters,
    Device,
    Floats,
    Telemetry,
    Window,
    counter_rates,
    device_name,
    find_host,
    levels,
    listing,
    short_host,
)
from leverbook.telemetry.sources import UNNAMED_HOST
from leverbook.traces import Intervals, Summary, bounds, is_kind

FEWEST_WINDOWS = 3
MOST_WINDOWS = 200
_LARGEST_ZONE_S = 14 * 3600
_JOINED_BY_INDEX = (
    "Ranks were matched to GPUs by index, and AMD's tools can number GPUs differently from HIP, so "
    "a rank may be shown with another GPU's readings. `leverbook run` matches them by PCI address."
)


class _Unmatched(Exception):
    """Why a rank cannot be laid beside the telemetry."""


@dataclass(frozen=True)
class Correlation:
    """A row for each rank and window, and sentences on what was assumed or left out."""

    table: pd.DataFrame = field(repr=False)
    notes: list[str]


def correlate(
    telemetry: Telemetry,
    counters: Counters,
    ranks: Sequence[Summary],
    gpus: Mapping[int, int] | None = None,
    comm_kernels: Sequence[str] = (),
) -> Correlation:
    """Build the kernel correlation table. `gpus` gives ranks' GPUs on their hosts, if known."""
    ranks = [rank for rank in ranks if rank.timeline is not None and telemetry.gpus]
    window_s = counters.sets * telemetry.interval_s
    left_out: dict[str, list[str]] = {}
    kernels, places = {}, {}
    for rank in ranks:
        # Tested first, so that the usual short trace is not loaded again.
        if not rank.window_ms / 1e3 >= FEWEST_WINDOWS * window_s:
            left_out.setdefault(_too_short(window_s), []).append(str(rank.rank))
            continue
        events = rank.load(comm_kernels).gpu
        kernels[rank.rank] = events[~is_kind(events, "transfer")]
        gpu = (gpus or {}).get(rank.rank, events.device.mode()[0])
        host = find_host(rank.host or "", telemetry.hosts) or short_host(rank.host or "")
        places[rank.rank] = telemetry.rank_gpus.get(rank.rank, (host, str(int(gpu))))
    claimed, traced_hosts = Counter(places.values()), len({rank.host for rank in ranks})
    tables, notes = [], list[str]()
    for rank in (rank for rank in ranks if rank.rank in places):
        try:
            by_address = rank.rank in telemetry.rank_gpus
            if claimed[places[rank.rank]] > 1 and not (by_address or rank.rank in (gpus or {})):
                raise _Unmatched("ranks share one device index, so their GPUs are not known.")
            if kernels[rank.rank].empty:
                raise _Unmatched("the trace has no kernels.")
            device = _find_device(telemetry, places[rank.rank], traced_hosts)
            origin_s = _align(telemetry, device, kernels[rank.rank], rank.origin_ns / 1e9, notes)
            table = _windows(telemetry, counters, device, kernels[rank.rank], origin_s)
            table.insert(0, "rank", rank.rank)
            tables.append(table)
            if telemetry.identities[device].smi_order and not by_address:
                notes.append(_JOINED_BY_INDEX)
        except _Unmatched as reason:
            left_out.setdefault(str(reason), []).append(str(rank.rank))
    notes += [
        f"No correlation for rank{'s' * (len(numbers) > 1)} {listing(numbers)}: {reason}"
        for reason, numbers in left_out.items()
    ]
    table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
    return Correlation(table, list(dict.fromkeys(notes)))


def _too_short(window_s: float) -> str:
    if not window_s > 0:
        return "the telemetry is a single scrape."
    return (
        f"the trace is too short, with fewer than {FEWEST_WINDOWS} whole windows of "
        f"{window_s:.3g} s. Trace {(FEWEST_WINDOWS + 1) * window_s:.3g} s, or sample faster."
    )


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


def _span(kernels: pd.DataFrame, origin_s: float) -> Window:
    return Window(origin_s + kernels.start_ns.min() / 1e9, origin_s + kernels.end_ns.max() / 1e9)


def _align(
    telemetry: Telemetry, device: Device, kernels: pd.DataFrame, origin_s: float, notes: list[str]
) -> float:
    """Return the trace's time 0 on the telemetry's clock."""
    series = telemetry.heartbeats[device]
    traced, sampled = _span(kernels, origin_s), Window(series.times_s[0], series.times_s[-1])
    zone_unknown = series.zoneless and not telemetry.clock_offset_s
    if traced.start_s < sampled.end_s and traced.end_s > sampled.start_s:
        if zone_unknown:
            notes.append("The log's times name no zone and were read as UTC.")
        return origin_s
    for zone_step_s in (3600, 900) if zone_unknown else ():
        zones_s = np.arange(-_LARGEST_ZONE_S, _LARGEST_ZONE_S + 1, zone_step_s)
        fitting = zones_s[
            (traced.start_s + zones_s < sampled.end_s) & (traced.end_s + zones_s > sampled.start_s)
        ]
        if len(fitting) == 1:
            notes.append(
                f"The log's times name no zone. Only UTC{fitting[0] / 3600:+g} puts the trace "
                "inside it, so that was taken."
            )
            return origin_s + fitting[0]
    raise _Unmatched(
        f"the trace does not lie within the telemetry, which is from {telemetry.span}. If they are "
        "of one job and a clock is off, set clock_offset_s."
    )


def _windows(
    telemetry: Telemetry, counters: Counters, device: Device, kernels: pd.DataFrame, origin_s: float
) -> pd.DataFrame:
    # Edges are the GPU's own samples, so that a window's counter rate is that window's alone.
    traced, times_s = _span(kernels, origin_s), telemetry.heartbeats[device].times_s
    inside = times_s[(times_s >= traced.start_s - 1e-3) & (times_s <= traced.end_s + 1e-3)]
    edges = inside[:: counters.sets * max(1, math.ceil(len(inside) / counters.sets / MOST_WINDOWS))]
    if len(edges) <= FEWEST_WINDOWS:
        raise _Unmatched(_too_short(counters.sets * telemetry.interval_s))
    edges_ns = np.rint((edges - origin_s) * 1e9).astype(np.int64)
    starts_ms = np.rint(edges[:-1] * 1000).astype(np.int64)
    return pd.DataFrame(
        {
            "name": device_name(*device),
            "start": pd.to_datetime(starts_ms, unit="ms", utc=True),
            "seconds": np.diff(edges),
            "busy_share": _filled(*bounds(kernels), edges_ns),
            **_dominant(kernels, edges_ns),
            "utilization_pct": levels(telemetry, "utilization_pct", device, edges),
            "power_w": levels(telemetry, "power_w", device, edges),
            **counter_rates(telemetry, counters, device, edges),
        }
    )


def _filled(starts_ns: np.ndarray, ends_ns: np.ndarray, edges_ns: np.ndarray) -> Floats:
    return np.diff(Intervals.covering(starts_ns, ends_ns).before(edges_ns)) / np.diff(edges_ns)


def _dominant(kernels: pd.DataFrame, edges_ns: np.ndarray) -> dict[str, np.ndarray]:
    """Return the two kernels that fill most of each window, and how much of it they fill."""
    starts, ends = bounds(kernels)
    rows_of = kernels.groupby("name", observed=True).indices
    shares = [_filled(starts[rows], ends[rows], edges_ns) for rows in rows_of.values()]
    # An empty column, so that a second kernel can always be picked.
    by_kernel = np.column_stack([*shares, np.zeros(len(edges_ns) - 1)])
    names = np.array([*rows_of, None], dtype=object)
    columns = {}
    for place, picks in zip(("top", "second"), (-by_kernel).argsort(axis=1).T, strict=False):
        share = by_kernel[np.arange(len(picks)), picks]
        columns[f"{place}_kernel"] = np.where(share > 0, names[picks], names[-1])
        columns[f"{place}_share"] = np.where(share > 0, share, np.nan)
    return columns
