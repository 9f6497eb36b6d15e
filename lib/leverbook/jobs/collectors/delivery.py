"""After a run: see that its samples are in its folder, and say what is missing."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from leverbook.errors import InputError
from leverbook.files import read_stored
from leverbook.jobs.collectors.planning import COLLECTION
from leverbook.onnode.sampler_omnistat import DATABASE, EXPORT

if TYPE_CHECKING:
    from leverbook.runs import Run

# A run may end before the sampler's interpreter is up.
SAMPLER_START_S = 2.0


def collect(run: Run) -> list[str]:
    """Return a sentence for each node, counter or trace that delivered nothing."""
    folder = run.telemetry_folder
    if not (folder / COLLECTION).is_file():
        return []
    asked = read_stored(folder / COLLECTION)
    if asked["collector"] == "sampler":
        silent = [host for host in run.nodes if not (folder / f"{host}.proc.jsonl").is_file()]
        had_time = run.started and run.ended and run.ended - run.started > SAMPLER_START_S
        return [_nothing_from(silent, "logs/sampler-HOST.log")] if silent and had_time else []
    try:
        return _check_omnistat(folder, asked, run.nodes)
    except InputError as error:
        return [f"Omnistat delivered no samples; see logs/omnistat-HOST.log. {error}"]


def _check_omnistat(folder: Path, asked: dict[str, Any], nodes: list[str]) -> list[str]:
    from leverbook.telemetry import short_host
    from leverbook.telemetry.sources import export_database, read_series, write_export

    if not (folder / EXPORT).is_file() and (folder / DATABASE).is_dir():
        # The job was killed before it could export; the database has what was pushed until then.
        lines = export_database(folder / DATABASE, None, asked["victoria_metrics"])
        write_export(lines, folder / EXPORT, str(folder / DATABASE))
    warnings: list[str] = []
    series = read_series(folder / EXPORT, warnings)
    hosts = {s.host for s in series}
    if silent := [node for node in nodes if short_host(node) not in hosts]:
        warnings.append(_nothing_from(silent, "telemetry/exporter.log"))
    counting = {s.part for s in series if s.metric == "counter" and s.values.any()}
    if empty := [name for name in asked["counters"] if name not in counting]:
        warnings.append(
            f"These hardware counters delivered nothing, or only zeros: {', '.join(empty)}. Either "
            "the job does no such work, or counting failed; see telemetry/exporter.log."
        )
    if asked["kernel_trace"] and not any(s.metric == "kernel_time_s" for s in series):
        warnings.append(
            "Kernel tracing was on and delivered nothing; check that its library was built for "
            "the ROCm release that the workload runs on."
        )
    return warnings


def _nothing_from(hosts: list[str], log: str) -> str:
    return f"No telemetry came from {', '.join(hosts)}; see {log}."
