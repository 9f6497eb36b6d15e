"""Which devices stand out, and what is missing from the data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from leverbook.telemetry.job import Telemetry
from leverbook.telemetry.series import Window, device_name, listing, utc
from leverbook.telemetry.totals import GAP_INTERVALS, gap_limit_s
from leverbook.telemetry.xid import APPLICATION_XIDS, describe_xids, new_xids

# Iglewicz and Hoaglin's cut-off for the z-score from the median absolute deviation.
OUTLIER_SCORE = 3.5
_MAD_PER_SIGMA = 0.6745
# Exporters on different nodes start and stop a few seconds apart.
STAGGER_S = 5.0
# The part of a GPU's busy time at low power that is worth a warning.
NOTED_WAITING = 0.25
# A GPU with less than this part of their utilization may be the one that they wait for.
AWAITED_SHARE = 0.75
# Omnistat calls this temperature critical.
CRITICAL_C = 100

_TOPICS = {
    "utilization_pct": "GPU utilization",
    "power_w": "power",
    "clock_mhz": "clocks",
    "temperature_c": "temperatures",
    "throttle_events throttled": "throttling flags",
    "correctable_errors uncorrectable_errors xid": "RAS errors",
    "xgmi_read_bytes": "xGMI traffic",
    "network_rx_bytes": "network traffic",
    "cpu_busy_cores": "host CPU and I/O",
}


def find_outliers(
    usage: pd.DataFrame, figures: Mapping[str, float], difference: float = 0.1
) -> pd.DataFrame:
    """Return the devices that lie far from the median, and by `difference` of it at least.

    `figures` gives, for each column to look at, the smallest distance in its unit that matters.
    """
    rows = []
    for column, smallest in figures.items():
        if column not in usage or usage[column].count() < 3:
            continue
        values = usage.set_index("name")[column].dropna()
        median = values.median()
        distance = (values - median).abs()
        limit = max(
            OUTLIER_SCORE * distance.median() / _MAD_PER_SIGMA, difference * median, smallest
        )
        rows += [
            (name, column, value, median, value / median - 1 if median else np.nan)
            for name, value in values[distance > limit].items()
        ]
    table = pd.DataFrame(rows, columns=["name", "figure", "value", "median", "difference"])
    return table.sort_values("difference", key=abs, ascending=False, ignore_index=True)


def find_gaps(telemetry: Telemetry) -> pd.DataFrame:
    """Return the stretches of the job without samples, longest first. A silent host is one row."""
    silent: dict[tuple[str, int, int], list[str]] = {}
    for (host, gpu), series in telemetry.heartbeats.items():
        for start_s, end_s in _gaps(series.times_s, telemetry.span):
            silent.setdefault((host, round(start_s), round(end_s)), []).append(gpu)
    devices = pd.Series([host for host, _ in telemetry.heartbeats]).value_counts()
    rows = []
    for (host, start_s, end_s), gpus in silent.items():
        names = [device_name(host, gpu) for gpu in gpus] if len(gpus) < devices[host] else [host]
        stopped = end_s == round(telemetry.span.end_s)
        rows += [(name, utc(start_s), end_s - start_s, stopped) for name in names]
    table = pd.DataFrame(rows, columns=["name", "start", "seconds", "never_resumed"])
    return table.sort_values("seconds", ascending=False, kind="stable", ignore_index=True)


def _gaps(times_s: np.ndarray, span: Window) -> Iterator[tuple[float, float]]:
    bounded = np.r_[span.start_s, times_s, span.end_s]
    limits = np.full(len(bounded) - 1, gap_limit_s(times_s))
    limits[[0, -1]] = max(limits[0], STAGGER_S)
    for row in np.flatnonzero(np.diff(bounded) > limits):
        yield bounded[row], bounded[row + 1]


def data_warnings(telemetry: Telemetry, gpus: pd.DataFrame, gaps: pd.DataFrame) -> list[str]:
    """Say in sentences what weakens the figures, given `gpu_usage` and `find_gaps`."""
    warnings = list(dict.fromkeys(telemetry.warnings))
    if len(stopped := gaps[gaps.never_resumed]):
        warnings.append(
            f"Samples from {listing(list(stopped.name))} stop up to {stopped.seconds.max():,} s "
            "before the job's end. The exporter or the node died, and the gap is left out."
        )
    if len(resumed := gaps[~gaps.never_resumed]):
        warnings.append(
            f"Samples from {listing(list(resumed.name.unique()))} have gaps of up to "
            f"{resumed.seconds.max():,} s, which means leave out."
        )
    if len(telemetry.hosts) < telemetry.nodes:
        warnings.append(
            f"The job had {telemetry.nodes} nodes and only {len(telemetry.hosts)} delivered "
            "samples, so totals are too low."
        )
    with_gpus = {host for host, _ in telemetry.gpus}
    if with_gpus and (without := [host for host in telemetry.hosts if host not in with_gpus]):
        warnings.append(f"{listing(without)} delivered no GPU samples, so totals are too low.")
    if not telemetry.span.seconds:
        warnings.append("The telemetry is a single scrape, so it gives no energy and no rates.")
    elif with_gpus and telemetry.window.seconds < GAP_INTERVALS * telemetry.interval_s:
        warnings.append(
            f"The window lasts {telemetry.window.seconds:.2g} s and samples are "
            f"{telemetry.interval_s:.2g} s apart, so the telemetry's figures are rough."
        )
    if len(gpus) and len(hot := gpus[gpus.peak_temperature_c >= CRITICAL_C]):
        warnings.append(
            f"{listing(list(hot.name))} reached {hot.peak_temperature_c.max():.0f} °C; "
            "have the cooling checked."
        )
    raised = {gpu: set(new_xids(telemetry, gpu)) & APPLICATION_XIDS for gpu in telemetry.gpus}
    if faulting := [device_name(*gpu) for gpu, codes in raised.items() if codes]:
        warnings.append(
            f"{listing(faulting)} raised {describe_xids(sorted(set().union(*raised.values())))}. "
            "That is usually a fault in the program; look for a CUDA error in the job's log."
        )
    if len(gpus) and len(waiting := gpus[gpus.low_power_share > NOTED_WAITING]):
        others = gpus[gpus.used].drop(waiting.index, errors="ignore")
        awaited = others[others.utilization_pct < AWAITED_SHARE * waiting.utilization_pct.median()]
        warnings.append(
            f"Utilization overstates the work of {len(waiting):,} of {len(gpus):,} GPUs: for "
            f"{waiting.low_power_share.mean():.0%} of their busy time they draw little power, as "
            "kernels do that wait for another rank or are very small."
            + (
                f" They may be waiting for {listing(list(awaited.name))}, which is busy only "
                f"{awaited.utilization_pct.mean():.0f}% of the time. Look for work that only its "
                "rank does, such as saving checkpoints or evaluating."
                if 0 < len(awaited) < len(waiting)
                else ""
            )
        )
    return warnings


def missing_metrics(telemetry: Telemetry) -> str:
    """Say in a sentence which figures are unknown because nothing measured them."""
    absent = [text for names, text in _TOPICS.items() if not any(map(telemetry.of, names.split()))]
    if not telemetry.gpus:
        return "The telemetry has no GPU samples, so every GPU figure is unknown."
    return (
        f"Not in this telemetry, and so unknown: {listing(absent, len(absent))}." if absent else ""
    )
