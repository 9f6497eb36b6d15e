"""Turn telemetry into claims, each with its evidence and a next step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from leverbook.diagnosis.claims import Claim
from leverbook.telemetry import Telemetry, listing
from leverbook.traces import Recording

EVIDENCE_ROWS = 4
# The recheck takes the worst devices; at a thousand GPUs the rest add nothing.
RECHECKED_DEVICES = 64


@dataclass(frozen=True)
class TelemetryLimits:
    """Where a reading becomes a claim."""

    idle_below_pct: float = 70
    # Of a GPU's busy time: at a low clock beyond what its peers spend there, or flagged.
    slow_share: float = 0.1
    hot_c: float = 90
    cpu_busy_pct: float = 90
    iowait_pct: float = 10
    io_mb_per_s: float = 200
    correctable_errors: float = 1000


def telemetry_claims(
    gpus: pd.DataFrame, hosts: pd.DataFrame, limits: TelemetryLimits, recording: Recording
) -> list[Claim]:
    """Return what the tables of `gpu_usage` and `host_usage` show, the gravest first.

    A trace accounts for all of the time, so only without one does idle time become a claim.
    """
    # A job that trains on the CPUs is meant to keep them busy.
    trains_on_cpus = len(recording) and not recording.has_gpu
    claims = [None if trains_on_cpus else _host_cpu(hosts, limits), _host_io(hosts, limits)]
    if len(gpus):
        idle = None if recording.judged else _idle(gpus, limits)
        claims = [idle, _hardware_errors(gpus, limits), _throttling(gpus, limits), *claims]
    return [claim for claim in claims if claim]


def telemetry_basis(telemetry: Telemetry, counter_mode: str | None) -> dict[str, Any]:
    """Return what the claims are about, for the recheck: files, job and window. No sums."""
    return {
        "path": telemetry.path,
        "job": telemetry.job,
        "span": list(telemetry.span),
        "window": list(telemetry.window),
        "clock_offset_s": telemetry.clock_offset_s,
        "counter_mode": counter_mode,
        "hosts": telemetry.hosts,
        # The stored name is older than partitions, which it lists too.
        "second_dies": sorted(telemetry.shares_sensor),
    }


def _claim(
    kind: str,
    rows: pd.DataFrame,
    figures: list[str],
    finding: str,
    next_step: str,
    evidence: list[str],
) -> Claim:
    checked = rows.head(RECHECKED_DEVICES).melt("name", figures, "figure").dropna()
    hosts = rows["host" if "host" in rows else "name"].unique()
    return Claim(
        kind,
        None,
        finding,
        next_step,
        evidence[:EVIDENCE_ROWS],
        source="telemetry",
        host=hosts[0] if len(hosts) == 1 else None,
        details={"devices": list(rows.name), "figures": checked.to_dict("records")},
    )


def _idle(gpus: pd.DataFrame, limits: TelemetryLimits) -> Claim | None:
    used = gpus[gpus.used].dropna(subset="utilization_pct").sort_values("utilization_pct")
    if not (mean_pct := used.utilization_pct.mean()) < limits.idle_below_pct:
        return None
    claim = _claim(
        "host_other",
        used,
        ["utilization_pct"],
        f"The GPUs in use run nothing for {100 - mean_pct:.0f}% of the time. Telemetry cannot "
        "tell what the host is doing then.",
        "Record a profiler trace of a few steps and analyze it with this telemetry. If the idle "
        "time is start-up, leave it out with the `window` parameter.",
        [f"{gpu.name} is busy {gpu.utilization_pct:.0f}% of the time" for gpu in used.itertuples()],
    )
    claim.share = 1 - mean_pct / 100
    return claim


def _throttling(gpus: pd.DataFrame, limits: TelemetryLimits) -> Claim | None:
    # Under a power cap every GPU's clock moves; where there are peers, that counts only beyond
    # theirs, or when hot.
    beyond_peers = gpus.slow_share - gpus.slow_share.quantile(0.5, interpolation="lower")
    has_no_excuse = (gpus.peak_temperature_c >= limits.hot_c) | (gpus.slow_share.count() == 1)
    is_slow = beyond_peers.where(~has_no_excuse, gpus.slow_share) >= limits.slow_share
    is_flagged = (gpus.throttle_events > 0) | (gpus.throttled_share >= limits.slow_share)
    rows = gpus[is_slow | is_flagged].sort_values(
        ["slow_share", "throttle_events"], ascending=False
    )
    if rows.empty:
        return None
    worst = rows.iloc[0]
    finding = f"{listing(list(rows.name))} {'is' if len(rows) == 1 else 'are'} throttled."
    if worst.slow_share > 0:
        finding += (
            f" For {worst.slow_share:.0%} of its busy time {worst['name']} runs "
            f"{1 - worst.slow_clock_mhz / worst.usual_clock_mhz:.0%} below the usual clock"
            + (", and ranks that step together wait for the slowest." if len(gpus) > 1 else ".")
        )
    return _claim(
        "throttling",
        rows,
        ["slow_share", "throttle_events", "throttled_share"],
        finding,
        "Have the cooling and the power cap checked, and until then exclude the node.",
        [f"{gpu.name}: {', '.join(_throttling_signs(gpu))}" for gpu in rows.itertuples()],
    )


def _throttling_signs(gpu: Any) -> Iterator[str]:
    if gpu.slow_share > 0:
        yield f"{gpu.slow_clock_mhz:,.0f} MHz against the usual {gpu.usual_clock_mhz:,.0f}"
    if gpu.throttle_events > 0:
        yield f"{gpu.throttle_events:,.0f} throttle events"
    if gpu.throttled_share > 0:
        yield f"flagged for {gpu.throttled_share:.0%} of its busy time"
    if gpu.peak_temperature_c > 0:
        yield f"up to {gpu.peak_temperature_c:.0f} °C"


def _hardware_errors(gpus: pd.DataFrame, limits: TelemetryLimits) -> Claim | None:
    figures = ["uncorrectable_errors", "xid_errors", "correctable_errors"]
    failing = (gpus.uncorrectable_errors > 0) | (gpus.xid_errors > 0)
    failing |= gpus.correctable_errors > limits.correctable_errors
    rows = gpus[failing].sort_values(figures, ascending=False)
    if rows.empty:
        return None
    finding = f"{listing(list(rows.name))} logged hardware errors during the job."
    if (rows.uncorrectable_errors > 0).any():
        finding += " Some were not corrected, so its results may be wrong."
    counts = rows.melt("name", ["uncorrectable_errors", "correctable_errors"]).query("value > 0")
    return _claim(
        "hardware_errors",
        rows,
        figures,
        finding,
        "Report the GPU, exclude its node, and check the loss curve before trusting this run.",
        [f"{gpu.name}: {gpu.xids}" for gpu in rows.itertuples() if gpu.xids]
        + [f"{name}: {count:,.0f} {kind.replace('_', ' ')}" for name, kind, count in counts.values],
    )


def _host_cpu(hosts: pd.DataFrame, limits: TelemetryLimits) -> Claim | None:
    rows = hosts[hosts.cpu_busy_pct >= limits.cpu_busy_pct].sort_values(
        "cpu_busy_pct", ascending=False
    )
    if rows.empty:
        return None
    return _claim(
        "host_cpu",
        rows,
        ["cpu_busy_pct"],
        f"The CPUs of {listing(list(rows.name))} are saturated.",
        "Keep loader workers and OMP_NUM_THREADS, over all ranks, within the node's cores; look "
        "for other processes there; or prepare the data ahead of training.",
        [
            f"{host.name}: {host.cpu_busy_cores:.1f} of {host.cpu_cores:.0f} cores busy"
            + _gpus_of(host)
            for host in rows.itertuples()
        ],
    )


def _host_io(hosts: pd.DataFrame, limits: TelemetryLimits) -> Claim | None:
    figures = ["io_read_mb_per_s", "io_write_mb_per_s"]
    hosts = hosts.assign(io=hosts[figures].sum(axis=1))
    starves = (hosts.io >= limits.io_mb_per_s) & (hosts.gpu_utilization_pct < limits.idle_below_pct)
    rows = hosts[starves | (hosts.iowait_pct >= limits.iowait_pct)].sort_values(
        "io", ascending=False
    )
    if rows.empty:
        return None
    return _claim(
        "host_io",
        rows,
        [*figures, "iowait_pct"],
        f"Storage may be holding back {listing(list(rows.name))}.",
        "Stage the data on fast local storage, read it in larger pieces, or checkpoint less often.",
        [
            f"{host.name}: {host.io:,.0f} MB/s of I/O"
            + (
                f", CPUs waiting for it {host.iowait_pct:.0f}% of the time"
                if host.iowait_pct > 0
                else ""
            )
            + _gpus_of(host)
            for host in rows.itertuples()
        ],
    )


def _gpus_of(host: Any) -> str:
    known = host.gpu_utilization_pct >= 0
    return f", with its GPUs {host.gpu_utilization_pct:.0f}% busy" if known else ""
