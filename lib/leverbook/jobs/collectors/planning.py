"""Decide what collects a run's telemetry, and how it is started and stopped."""

from __future__ import annotations

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import jinja2

from leverbook.errors import InputError
from leverbook.files import shipped
from leverbook.jobs.collectors.settings import TelemetrySettings, is_plain_path
from leverbook.jobs.sidecars import RunPlan, Sidecar
from leverbook.onnode.sampler_omnistat import CONFIG, DATABASE_ADDRESS
from leverbook.schema import convert

FOLDER = "telemetry"
BACKUP = "telemetry-backup"
COLLECTION = "collection.json"
# Lets a lever, which can only change a workload, turn tracing on. AMD's recipes use this name.
TRACE_SWITCH = "OMNISTAT_KERNEL_TRACE"


def sidecars(plan: RunPlan) -> list[Sidecar]:
    """Return what runs around the workload to collect its telemetry."""
    settings = _settings(plan)
    if settings.collector == "none":
        return []
    folder = plan.folder / FOLDER
    if _uses_omnistat(settings, folder):
        # Omnistat exits 0 when its exporters do not start, and they deliver only once a minute.
        # So our sampler runs too, and `collect` keeps its files for the nodes that need them.
        return [*_omnistat(plan, settings, folder), _sampler(plan, settings, plan.folder / BACKUP)]
    note = (
        f"Telemetry: the built-in sampler, every {settings.interval_s:g} s. Hardware counters and "
        "kernel tracing are off."
    )
    sampler = _sampler(plan, settings, folder)
    return [replace(sampler, files=_record(folder, "sampler", settings), notes=[note])]


def _sampler(plan: RunPlan, settings: TelemetrySettings, folder: Path) -> Sidecar:
    command = plan.onnode("sampler", str(folder), "@HOST@", str(settings.interval_s))
    return Sidecar("sampler", beside=[command])


def _settings(plan: RunPlan) -> TelemetrySettings:
    source = plan.site.source
    settings = convert(plan.site.telemetry or {}, TelemetrySettings, source, "telemetry")
    if (switch := plan.workload.env.get(TRACE_SWITCH)) is not None:
        traces = convert(switch, bool, str(plan.workload.path), f"env.{TRACE_SWITCH}")
        settings = replace(settings, kernel_trace=traces)

    def located(path: str | None, is_program: bool = True) -> str | None:
        # A bare program name is left for the nodes' PATH, which the site's `setup` may change.
        if not path or (is_program and "/" not in path):
            return path
        expanded = os.path.expanduser(os.path.expandvars(path))
        return os.path.abspath(Path(plan.site.path or ".").parent / expanded)

    settings = replace(
        settings,
        omnistat=located(settings.omnistat),
        victoria_metrics=located(settings.victoria_metrics),
        kernel_trace_library=located(settings.kernel_trace_library, is_program=False),
    )
    settings.check(source)
    for key in ("omnistat", "victoria_metrics"):
        if (program := getattr(settings, key)) and "/" in program and not shutil.which(program):
            raise InputError(
                f"{source}: telemetry.{key} is {program}, which is not a program; correct it."
            )
    return settings


def _uses_omnistat(settings: TelemetrySettings, folder: Path) -> bool:
    if settings.collector == "sampler":
        return False
    if not settings.asks_for_omnistat:
        found = shutil.which("omnistat-usermode") and shutil.which(_database_program(settings))
        return bool(found) and is_plain_path(str(folder))
    if not is_plain_path(str(folder)):
        raise InputError(
            f"{folder.parent}: has spaces or signs, and Omnistat puts this path into shell "
            "commands unquoted; choose a plain --out."
        )
    return True


def _database_program(settings: TelemetrySettings) -> str:
    # The makers' own downloads have the longer name.
    return settings.victoria_metrics or shutil.which("victoria-metrics-prod") or "victoria-metrics"


def _omnistat(plan: RunPlan, settings: TelemetrySettings, folder: Path) -> list[Sidecar]:
    def step(verb: str, *arguments: str) -> list[str]:
        return plan.onnode("sampler_omnistat", verb, str(folder), *arguments)

    usermode = [settings.omnistat or "omnistat-usermode"]
    if not plan.uses_slurm:
        usermode += ["--localjob", "@JOB_ID@"]
    # Pushed as often as Omnistat allows, since a killed job loses what was not pushed.
    pace = ["--interval", f"{settings.interval_s:g}", "--pushinterval", "1"]
    database = Sidecar(
        "database",
        first_node_only=True,
        beside=[step("serve", _database_program(settings), "@NODES@")],
    )
    exporters = Sidecar(
        "omnistat",
        first_node_only=True,
        before=[step("start", *usermode, *pace)],
        after=[step("stop", *usermode)],
        files=_record(folder, "omnistat", settings)
        | {str(folder / CONFIG): _config(settings, folder)},
        env=_workload_env(settings),
        binds=[str(settings.kernel_trace_library)] if settings.kernel_trace else [],
        required=settings.asks_for_omnistat,
        notes=_notes(settings),
    )
    return [database, exporters]


def _config(settings: TelemetrySettings, folder: Path) -> str:
    text = shipped("templates", "omnistat.config.j2").read_text(encoding="utf-8")
    template = jinja2.Template(text, trim_blocks=True, keep_trailing_newline=True)
    return template.render(settings=settings, folder=folder, database=DATABASE_ADDRESS)


def _workload_env(settings: TelemetrySettings) -> dict[str, str]:
    env = {}
    if settings.counter_sets:
        env["HSA_TOOLS_LIB"] = f"{settings.rocm_path}/lib/librocprofiler64.so"
        env["HSA_TOOLS_ROCPROFILER_V1_TOOLS"] = "1"
    if settings.kernel_trace:
        env["ROCP_TOOL_LIBRARIES"] = str(settings.kernel_trace_library)
        env["OMNISTAT_TRACE_ENDPOINT_PORT"] = str(settings.port)
    return env


def _notes(settings: TelemetrySettings) -> list[str]:
    sets = "; ".join(", ".join(counters) for counters in settings.counter_sets)
    notes = [
        f"Telemetry: Omnistat, every {settings.interval_s:g} s, on port {settings.port}.",
        f"Hardware counters are on ({settings.mode}): {sets}."
        if sets
        else "Hardware counters are off.",
        f"Kernel tracing is {'on' if settings.kernel_trace else 'off'}.",
    ]
    if sets and settings.mode == "periodic":
        notes.append("Omnistat 1.12 has been seen to collect only the first set in periodic mode.")
    return notes


def _record(folder: Path, collector: str, settings: TelemetrySettings) -> dict[str, str]:
    """Keep what was asked for, which no sample says, beside the samples."""
    record = {
        "format": 1,
        "collector": collector,
        "nodes": "@NODES@",
        "victoria_metrics": settings.victoria_metrics,
        "counters": sorted({name for counters in settings.counter_sets for name in counters}),
        "counter_mode": settings.mode if settings.counter_sets else None,
        "kernel_trace": settings.kernel_trace,
    }
    return {str(folder / COLLECTION): json.dumps(record, indent=1) + "\n"}
