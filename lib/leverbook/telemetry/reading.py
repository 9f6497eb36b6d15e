"""Open a source, pick the job, and settle the window that the figures cover."""

from __future__ import annotations

import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leverbook.errors import InputError
from leverbook.files import PathLike, read_stored
from leverbook.telemetry.job import Telemetry, assemble, find_host
from leverbook.telemetry.series import Device, Window, listing
from leverbook.telemetry.sources import read_series, save_source
from leverbook.text.hosts import expand_hosts

if TYPE_CHECKING:
    from leverbook.runs import Run

EXPORT_NAME = "telemetry.jsonl.gz"
# What `launch` collected, in a run's telemetry folder.
COLLECTION_NAME = "collection.json"
COUNTER_MODES = ("constant", "gpu-id", "periodic")
# No job lasts this many seconds, and no clock reads fewer.
_EPOCH_FROM_S = 1e9


def read_telemetry(
    source: PathLike,
    job: str | None = None,
    *,
    window: Sequence[Any] | None = None,
    run: Run | None = None,
    keep_in: PathLike | None = None,
    clock_offset_s: float = 0.0,
    counter_mode: str | None = None,
) -> Telemetry:
    """Read a job's telemetry from a server's address, a database, a file or a folder of files.

    Figures cover `window` (two times, or the name of a marker), else the timed steps of `run`,
    else the whole job. What a server or database gave is saved in the folder `keep_in`.
    """
    if counter_mode not in (None, *COUNTER_MODES):
        raise InputError(f"counter_mode: is '{counter_mode}'; write {', '.join(COUNTER_MODES)}.")
    if not abs(clock_offset_s) < _EPOCH_FROM_S:
        raise InputError(f"clock_offset_s: {clock_offset_s:g} is over 30 years; give seconds.")
    edges = _parse_edges(window) if window and len(window) != 1 else None
    dated = Window(*edges) if edges and edges[0] >= _EPOCH_FROM_S else None
    if os.path.isfile(os.path.join(source, "telemetry", COLLECTION_NAME)):
        source = os.path.join(source, "telemetry")
    warnings: list[str] = []
    # A run on this machine has an id that no scheduler knows.
    run_job = run.job_id if run and (run.job_id or "").isdecimal() else None
    if run and run.started and run.ended:
        dated = dated or Window(run.started, run.ended)
    with tempfile.TemporaryDirectory(prefix="leverbook-") as scratch:
        target = Path(keep_in or scratch, EXPORT_NAME)
        path = save_source(str(source), target, job or run_job, dated, warnings)
        raw = read_series(path, warnings)
    if not job and any(series.job == run_job for series in raw):
        job = run_job
    if clock_offset_s:
        raw = [replace(series, times_s=series.times_s + clock_offset_s) for series in raw]
    nodes = run.nodes if run else []
    if (path / COLLECTION_NAME).is_file():
        collection = read_stored(path / COLLECTION_NAME)
        counter_mode = counter_mode or collection.get("counter_mode")
        nodes = nodes or expand_hosts(str(collection.get("nodes", "")), str(path / COLLECTION_NAME))
        # The sampler has the SMI tools write UTC.
        raw = [replace(series, zoneless=False) for series in raw]
    telemetry = replace(
        assemble(raw, path, job, warnings, str(source), nodes),
        clock_offset_s=clock_offset_s,
        counter_mode=counter_mode,
    )
    if run:
        telemetry = replace(telemetry, rank_gpus=_rank_gpus(telemetry, run))
    if window:
        return _within(telemetry, edges) if edges else _within_marker(telemetry, str(window[0]))
    return _within_run(telemetry, run) if run else telemetry


def _rank_gpus(telemetry: Telemetry, run: Run) -> dict[int, Device]:
    """Join ranks to GPUs by PCI address, since HIP and amd-smi number them differently."""
    cards = defaultdict(list)
    for gpu in telemetry.gpus:
        cards[gpu[0], telemetry.identities[gpu].pci].append(gpu)
    ranks, hosts = run.ranks, set(telemetry.hosts)
    joined: dict[int, Device] = {}
    for (host, address), on_card in ranks.groupby(["host", "gpu_pci"]):
        if address and (gpus := cards.get((find_host(host, hosts) or "", address))):
            # Both number a card's partitions in order. If only some are in use, the first one,
            # which has the card's sensors, stands for them.
            order = on_card.gpu.rank(method="dense").fillna(1).astype(int) - 1
            uses_all = order.nunique() == len(gpus)
            joined |= {r: gpus[i * uses_all] for r, i in zip(on_card["rank"], order, strict=True)}
    return joined


def _parse_edges(window: Sequence[Any]) -> list[float]:
    def seconds(edge: Any) -> float:
        try:
            return float(edge)
        except (TypeError, ValueError):
            moment = datetime.fromisoformat(str(edge))
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    try:
        start_s, end_s = map(seconds, window)
        if 0 <= start_s < end_s < 1e11 and (start_s < _EPOCH_FROM_S) == (end_s < _EPOCH_FROM_S):
            return [start_s, end_s]
    except ValueError:
        pass
    raise InputError(
        f"window: {list(window)} is not a start and a later end; give two dates with times, two "
        "counts of seconds since the job began, or one marker's name."
    )


def _within(telemetry: Telemetry, edges: Sequence[float]) -> Telemetry:
    origin_s = telemetry.span.start_s if edges[0] < _EPOCH_FROM_S else 0.0
    start_s = max(origin_s + edges[0], telemetry.span.start_s)
    end_s = min(origin_s + edges[1], telemetry.span.end_s)
    if end_s <= start_s:
        raise InputError(f"window: lies outside the samples, which are from {telemetry.span}.")
    return replace(telemetry, window=Window(start_s, end_s), window_name="the chosen window")


def _within_marker(telemetry: Telemetry, name: str) -> Telemetry:
    markers = [series for parts in telemetry.of("marker").values() for series in parts]
    if not (named := [series for series in markers if series.part == name]):
        known = listing(sorted({series.part for series in markers})) or "none"
        raise InputError(f"window: the job has no marker '{name}'; its markers are: {known}.")
    edges = [min(s.times_s[0] for s in named), max(s.times_s[-1] for s in named)]
    return replace(_within(telemetry, edges), window_name=f"the marker {name}")


def _within_run(telemetry: Telemetry, run: Run) -> Telemetry:
    if not run.window:
        return telemetry
    timed = Window(*run.window)
    if timed.end_s <= telemetry.span.start_s or timed.start_s >= telemetry.span.end_s:
        telemetry.warnings.append(
            f"The telemetry is from {telemetry.span} and the timed steps from {timed}, so its "
            "figures are not theirs. If a clock or time zone is off, set clock_offset_s."
        )
        return telemetry
    samples = run.samples_per_step * run.timed_steps if run.samples_per_step else None
    return replace(telemetry, window=timed, window_name="the timed steps", samples=samples)
