"""After a run: see that its samples are in its folder, and say what is missing."""

from __future__ import annotations

import glob
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leverbook.errors import InputError
from leverbook.files import read_stored, read_text
from leverbook.jobs.collectors.planning import BACKUP, COLLECTION
from leverbook.onnode.sampler_omnistat import DATABASE, EXPORT
from leverbook.text.hosts import collect_hosts

if TYPE_CHECKING:
    from leverbook.runs import Run
    from leverbook.telemetry.sources import Series

# A run may end before the sampler's interpreter is up.
SAMPLER_START_S = 2.0
MAX_EXPORTER_LOG_BYTES = 16 * 2**20


def collect(run: Run) -> list[str]:
    """Fill in what Omnistat missed, and name each node, counter or trace that delivered nothing."""
    folder = run.telemetry_folder
    if not (folder / COLLECTION).is_file():
        return []
    asked = read_stored(folder / COLLECTION)
    if asked["collector"] == "sampler":
        return _check_sampler(run, run.nodes)
    warnings: list[str] = []
    try:
        series = _read_omnistat(folder, asked["victoria_metrics"], warnings)
    except InputError:
        series = []
    silent = _missing(run.nodes, {s.host for s in series})
    without_gpus = _missing(run.nodes, {s.host for s in series if s.gpu})
    if sampled := _keep_backup(run, silent, without_gpus):
        warnings.append(
            f"Omnistat delivered no GPU samples from {collect_hosts(sampled)}, so the built-in "
            f"sampler's were used. {_omnistat_trouble(folder)}"
        )
    warnings += _check_sampler(run, silent)
    return warnings + _check_counters(series, asked)


def _check_sampler(run: Run, nodes: list[str]) -> list[str]:
    silent = [host for host in nodes if not (run.telemetry_folder / f"{host}.proc.jsonl").is_file()]
    if silent and run.started and run.ended and run.ended - run.started > SAMPLER_START_S:
        return [f"No telemetry came from {collect_hosts(silent)}; see logs/sampler-HOST.log."]
    return []


def _read_omnistat(folder: Path, program: str | None, warnings: list[str]) -> list[Series]:
    from leverbook.telemetry.sources import export_database, read_series

    if not (folder / EXPORT).is_file() and (folder / DATABASE).is_dir():
        # The job was killed before it could export; the database has what was pushed until then.
        export_database(folder / DATABASE, folder / EXPORT, program=program)
    return read_series(folder / EXPORT, warnings)


def _missing(nodes: list[str], hosts: set[str]) -> list[str]:
    from leverbook.telemetry import find_host

    found = [node for node in nodes if find_host(node, hosts)]
    # SLURM's names for the nodes need not be their host names, which Omnistat uses.
    if not found and len(hosts) >= len(nodes):
        return []
    return [node for node in nodes if node not in found]


def _keep_backup(run: Run, silent: list[str], without_gpus: list[str]) -> list[str]:
    """Move in the sampler's files for what Omnistat lacks. Return the nodes that have any."""
    backup, sampled = run.folder / BACKUP, []
    for host in without_gpus:
        pattern = f"{glob.escape(host)}.{'*' if host in silent else '*-smi.*'}"
        for path in backup.glob(pattern):
            path.replace(run.telemetry_folder / path.name)
        sampled += [host] * any(run.telemetry_folder.glob(pattern))
    shutil.rmtree(backup, ignore_errors=True)
    return sampled


def _omnistat_trouble(folder: Path) -> str:
    """Quote the exporters' last error, or else name the usual causes."""
    with suppress(InputError):
        lines = read_text(folder / "exporter.log", MAX_EXPORTER_LOG_BYTES).splitlines()
        if errors := [line.strip() for line in lines if "error" in line.lower()]:
            return f"telemetry/exporter.log says: {errors[-1]:.300}"
    return (
        "Its exporters need AMD GPUs, ROCm 6.3 or later, ROCM_PATH and ssh to the nodes; see "
        "logs/omnistat-HOST.log."
    )


def _check_counters(series: list[Series], asked: dict[str, Any]) -> list[str]:
    warnings = []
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
