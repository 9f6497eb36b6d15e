"""What each GPU and host did during the window. A figure that cannot be had is NaN."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from leverbook.hardware import identify_gpu
from leverbook.telemetry.job import Telemetry
from leverbook.telemetry.series import Device, Floats, Series, Window, device_name
from leverbook.telemetry.totals import Edges, increase, integral
from leverbook.telemetry.xid import APPLICATION_XIDS, describe_xids, new_xids

# An idle GPU lowers its clock by itself, so clocks are judged only above this utilization.
BUSY_PCT = 50
# A GPU whose mean utilization is below this is not part of the job.
USED_PCT = 1
# A busy GPU is slow while its clock is below this part of the usual one.
SLOW_CLOCK = 0.85
# Utilization counts a kernel that only waits. Power tells: it stays below this part of the cap.
WAITING_POWER = 0.35
TIMELINE_POINTS = 120

_CUMULATIVE = ("_read_bytes", "_write_bytes", "_rx_bytes", "_tx_bytes")


def levels(telemetry: Telemetry, metric: str, device: Device, edges: Edges) -> Floats:
    """Return a gauge's mean in each window, or a byte counter's rate."""
    parts = telemetry.of(metric).get(device)
    if not parts:
        return np.full(len(edges) - 1, np.nan)
    if metric.endswith(_CUMULATIVE):
        totals = [increase(part, edges) for part in parts]
        seconds = np.max([total.seconds for total in totals], axis=0)
        return sum(total.amount for total in totals) / np.where(seconds > 0, seconds, np.nan)
    if len(parts[0].values) == 1 and len(edges) == 2:
        return parts[0].values
    return np.mean([integral(part, edges).per_second for part in parts], axis=0)


def timeline(telemetry: Telemetry, metric: str) -> pd.DataFrame:
    """Return a metric over the job: a row for each device, a column for each moment.

    Columns are seconds since the job's first sample.
    """
    devices = [device for device in telemetry.heartbeats if device in telemetry.of(metric)]
    if not devices or not telemetry.interval_s > 0:
        return pd.DataFrame()
    points = int(np.clip(telemetry.span.seconds / telemetry.interval_s, 1, TIMELINE_POINTS))
    edges = np.linspace(*telemetry.span, points + 1)
    return pd.DataFrame(
        [levels(telemetry, metric, device, edges) for device in devices],
        index=[device_name(*device) for device in devices],
        columns=(edges[1:] + edges[:-1]) / 2 - edges[0],
    )


def gpu_usage(telemetry: Telemetry) -> pd.DataFrame:
    """Return a row for each GPU. Errors and throttle events are counted over the whole job."""
    clocks = {gpu: _while_busy(telemetry, "clock_mhz", gpu) for gpu in telemetry.gpus}
    usual_mhz = _usual_clock_mhz([values for values in clocks.values() if len(values)])
    rows = []
    for gpu, busy_clocks in clocks.items():
        device = _Figures(telemetry, gpu)
        used_bytes, total_bytes = _memory_bytes(device)
        utilization_pct = device.mean("utilization_pct")
        peak_w = device.peak("power_w")
        cap_w = _power_cap_w(device, telemetry.models.get(gpu))
        waits = _while_busy(telemetry, "power_w", gpu) < WAITING_POWER * np.fmax(cap_w, peak_w)
        xids = [code for code in new_xids(telemetry, gpu) if code not in APPLICATION_XIDS]
        slow = busy_clocks < SLOW_CLOCK * usual_mhz
        rows.append(
            {
                "name": device_name(*gpu),
                "host": gpu[0],
                "gpu": gpu[1],
                "model": telemetry.models.get(gpu),
                "pci_address": telemetry.identities[gpu].pci or None,
                "used": not utilization_pct < USED_PCT,
                "utilization_pct": utilization_pct,
                "power_w": device.mean("power_w"),
                "peak_power_w": peak_w,
                "power_cap_w": cap_w,
                "low_power_share": _mean(waits),
                "peak_memory_gib": used_bytes / 2**30,
                "peak_memory_pct": np.fmax(
                    device.peak("memory_used_pct"), 100 * used_bytes / (total_bytes or np.nan)
                ),
                "memory_busy_pct": device.mean("memory_busy_pct"),
                "clock_mhz": device.mean("clock_mhz"),
                "busy_clock_mhz": _mean(busy_clocks),
                "usual_clock_mhz": usual_mhz,
                "slow_share": _mean(slow),
                "slow_clock_mhz": _mean(busy_clocks[slow]),
                "memory_clock_mhz": device.mean("memory_clock_mhz"),
                "peak_temperature_c": device.peak("temperature_c"),
                "peak_memory_temperature_c": device.peak("memory_temperature_c"),
                "throttled_share": _mean(_while_busy(telemetry, "throttled", gpu)),
                "throttle_events": device.count("throttle_events"),
                "correctable_errors": device.count("correctable_errors"),
                "uncorrectable_errors": device.count("uncorrectable_errors"),
                "xid_errors": len(xids) if telemetry.one("xid", gpu) else np.nan,
                "xids": describe_xids(xids),
                "xgmi_read_gb_per_s": device.mean("xgmi_read_bytes") / 1e9,
                "xgmi_write_gb_per_s": device.mean("xgmi_write_bytes") / 1e9,
            }
        )
    return pd.DataFrame(rows)


def host_usage(telemetry: Telemetry, gpus: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each host; `gpus` is the table of `gpu_usage`."""
    utilization = gpus[gpus.used].groupby("host").utilization_pct.mean() if len(gpus) else {}
    rows = []
    for host in telemetry.hosts:
        device = _Figures(telemetry, (host, ""))
        cores, busy_cores = device.peak("cpu_cores") or np.nan, device.mean("cpu_busy_cores")
        memory_bytes = device.peak("host_memory_total_bytes") or np.nan
        least_free_bytes = device.least("host_memory_available_bytes")
        rows.append(
            {
                "name": host,
                "gpu_utilization_pct": utilization.get(host, np.nan),
                "cpu_cores": cores,
                "cpu_busy_cores": busy_cores,
                "cpu_busy_pct": 100 * busy_cores / cores,
                "iowait_pct": 100 * device.mean("cpu_iowait_cores") / cores,
                "peak_memory_pct": 100 * (1 - least_free_bytes / memory_bytes),
                "io_read_mb_per_s": device.mean("io_read_bytes") / 1e6,
                "io_write_mb_per_s": device.mean("io_write_bytes") / 1e6,
                "network_rx_mb_per_s": device.mean("network_rx_bytes") / 1e6,
                "network_tx_mb_per_s": device.mean("network_tx_bytes") / 1e6,
                "node_energy_j": device.count("node_energy_j", telemetry.window),
            }
        )
    return pd.DataFrame(rows)


def active_window(telemetry: Telemetry) -> Window | None:
    """Return the time from the first busy sample of any GPU to the last."""
    utilization = (parts[0] for parts in telemetry.of("utilization_pct").values())
    busy = [times_s for s in utilization if len(times_s := s.times_s[s.values >= BUSY_PCT]) > 1]
    return Window(min(t[0] for t in busy), max(t[-1] for t in busy)) if busy else None


def reported_figures(telemetry: Telemetry) -> pd.DataFrame:
    """Return the figures of merit that the job posted to Omnistat during the window."""
    posted: dict[str, list[float]] = {}
    for parts in telemetry.of("figure_of_merit").values():
        for part in parts:
            posted.setdefault(part.part, []).extend(part.values[_rows(part, telemetry.window)])
    rows = [(name, len(values), np.median(values)) for name, values in posted.items() if values]
    return pd.DataFrame(rows, columns=["name", "values", "median"])


class _Figures:
    """Single figures of one device."""

    def __init__(self, telemetry: Telemetry, device: Device) -> None:
        self._telemetry, self._device = telemetry, device

    def mean(self, metric: str) -> float:
        return levels(self._telemetry, metric, self._device, self._telemetry.window)[0]

    def peak(self, metric: str) -> float:
        return max((values.max() for values in self._values(metric)), default=np.nan)

    def least(self, metric: str) -> float:
        return min((values.min() for values in self._values(metric)), default=np.nan)

    def count(self, metric: str, window: Window | None = None) -> float:
        totals = [increase(part, window or self._telemetry.span) for part in self._parts(metric)]
        known = [total.amount[0] for total in totals if total.seconds[0]]
        return sum(known) if known else np.nan

    def _parts(self, metric: str) -> Sequence[Series]:
        return self._telemetry.of(metric).get(self._device, ())

    def _values(self, metric: str) -> list[Floats]:
        inside = (part.values[_rows(part, self._telemetry.window)] for part in self._parts(metric))
        return [values for values in inside if len(values)]


def _usual_clock_mhz(busy_clocks: list[Floats]) -> float:
    """Of two GPUs the faster sets the standard, and of one alone its better times do."""
    if len(busy_clocks) == 1:
        return float(np.quantile(busy_clocks[0], 0.75))
    medians = sorted(float(np.median(values)) for values in busy_clocks)
    return medians[len(medians) // 2] if medians else np.nan


def _power_cap_w(device: _Figures, model: str | None) -> float:
    """Return the cap that was measured, or else the model's rating."""
    if (cap_w := device.peak("power_cap_w")) > 0:
        return cap_w
    return rated.power_w if (rated := identify_gpu(model)) else np.nan


def _memory_bytes(device: _Figures) -> tuple[float, float]:
    """Return the most memory used and the total, from whichever two figures the source has."""
    used, total = device.peak("memory_used_bytes"), device.peak("memory_total_bytes")
    if np.isnan(used):
        used = device.peak("memory_used_pct") / 100 * total
    return used, used + device.least("memory_free_bytes") if np.isnan(total) else total


def _while_busy(telemetry: Telemetry, metric: str, gpu: Device) -> Floats:
    """Return the samples of a metric, the highest of its parts, taken while the GPU worked."""
    parts, utilization = telemetry.of(metric).get(gpu), telemetry.one("utilization_pct", gpu)
    if not parts or not utilization:
        return np.empty(0)
    times_s = parts[0].times_s[_rows(parts[0], telemetry.window)]
    busy_s = times_s[np.interp(times_s, utilization.times_s, utilization.values) >= BUSY_PCT]
    return np.max([np.interp(busy_s, part.times_s, part.values) for part in parts], axis=0)


def _rows(series: Series, window: Window) -> slice:
    """Return the samples in a window; if it falls between two samples, those two."""
    first = series.times_s.searchsorted(window.start_s)
    last = series.times_s.searchsorted(window.end_s, "right")
    return (
        slice(first - 1, last + 1) if 0 < first == last < len(series.values) else slice(first, last)
    )


def _mean(values: np.ndarray) -> float:
    return values.mean() if len(values) else np.nan
