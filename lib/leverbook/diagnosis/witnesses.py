"""Do the trace and the telemetry tell the same story?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from leverbook.diagnosis.claims import HEALTHY_BELOW, Claim
from leverbook.telemetry import short_host
from leverbook.traces import Recording

# A trace's busy share and telemetry's utilization agree when they are this close.
SAME_SHARE = 0.10
_HOST_WORK = ("dataloader", "host_dispatch", "host_other")


class Statement(NamedTuple):
    # None where the second witness only adds to the first.
    agrees: bool | None
    sentence: str


def compare_witnesses(
    recording: Recording,
    claims: Sequence[Claim],
    gpus: pd.DataFrame,
    hosts: pd.DataFrame,
    windows: pd.DataFrame,
) -> list[Statement]:
    """State where the two agree and differ. `windows` is the kernel correlation table."""
    if not recording.judged:
        return []
    traced_hosts = {short_host(summary.host) for summary in recording.judged if summary.host}
    if traced_hosts and len(hosts) > 1 and not traced_hosts & set(hosts.name):
        sentence = "The traces and the telemetry name different hosts; are they of one job?"
        return [Statement(False, sentence)]
    serious = {c.kind: c for c in claims if c.share is None or c.share >= HEALTHY_BELOW}
    return [
        *_busy_time(recording, gpus, windows),
        *_late_rank(serious, gpus),
        *_host_work(serious, hosts),
    ]


def _busy_time(
    recording: Recording, gpus: pd.DataFrame, windows: pd.DataFrame
) -> Iterator[Statement]:
    timelines = [s.timeline for s in recording.judged if s.timeline is not None]
    if not timelines or gpus.empty or gpus.utilization_pct.isna().all():
        return
    # Utilization counts kernels, and not copies.
    traced = np.mean([(t["compute"] + t["exposed_comm"]) / t["span"] for t in timelines])
    sampled = (gpus[gpus.used] if gpus.used.any() else gpus).utilization_pct.mean() / 100
    both = f"the GPUs are busy {traced:.0%} of the time in the trace and {sampled:.0%} in telemetry"
    if abs(traced - sampled) <= SAME_SHARE:
        yield Statement(True, f"The witnesses agree: {both}, so the traced steps are typical.")
        return
    cause = (
        "The profiler may have slowed the traced steps, or they caught a warm-up."
        if traced < sampled
        else "Time is lost outside the traced steps, as in start-up, evaluation or checkpoints."
    )
    if len(windows):
        apart = windows.utilization_pct.mean() / 100 - windows.busy_share.mean()
        if abs(apart) > SAME_SHARE:
            cause = "They differ even while both were recording; check the clocks and GPU numbers."
    yield Statement(False, f"The witnesses disagree: {both}. {cause}")


def _late_rank(serious: dict[str, Claim], gpus: pd.DataFrame) -> Iterator[Statement]:
    late, throttling = serious.get("straggler"), serious.get("throttling")
    throttled = (
        set(gpus.host[gpus.name.isin(throttling.details["devices"])]) if throttling else set()
    )
    if not (late and late.host):
        if throttling:
            yield Statement(
                False, "Telemetry shows throttling, but the trace blames no late rank on a host."
            )
    elif (host := short_host(late.host)) in throttled:
        yield Statement(
            True,
            f"The witnesses agree on {host}: rank {late.rank} is late, and a GPU is throttled.",
        )
    elif len(gpus) and gpus.slow_share[gpus.host == host].notna().any():
        # A rank that is late in its loader needs no slow GPU to explain it.
        agrees = False if throttling or late.details.get("doing") == "compute" else None
        yield Statement(
            agrees,
            f"Rank {late.rank} is late, but no GPU of {host} is throttled: look at its work, not "
            "its clocks.",
        )


def _host_work(serious: dict[str, Claim], hosts: pd.DataFrame) -> Iterator[Statement]:
    waits_for_host = any(kind in serious for kind in _HOST_WORK)
    for kind, what in {"host_cpu": "saturated CPUs", "host_io": "heavy I/O"}.items():
        if kind in serious and waits_for_host:
            yield Statement(
                True,
                f"The witnesses agree: the trace waits for a host with {what}.",
            )
        elif kind in serious:
            yield Statement(
                False, f"Telemetry shows {what}, but the traced steps hardly wait for host work."
            )
    if "dataloader" in serious and "host_cpu" not in serious and hosts.cpu_busy_pct.notna().any():
        yield Statement(
            None,
            f"The trace waits for its data loader while the busiest host's CPUs are "
            f"{hosts.cpu_busy_pct.max():.0f}% busy, so there are cores for more workers.",
        )
