"""Check a run, and work out its request and its manifest, before any job exists."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass, replace

from leverbook.jobs import collectors, platform_record, preflight, requests
from leverbook.jobs.interpreter import own_program
from leverbook.jobs.profilers import with_profiler
from leverbook.jobs.sidecars import RunPlan, Sidecar
from leverbook.jobs.workload import check_workload, stated_keys
from leverbook.onnode.records import public_command, public_values
from leverbook.onnode.request import Request
from leverbook.runs import Manifest, SiteRecord, WorkloadRecord
from leverbook.text import placeholders


@dataclass(frozen=True)
class Prepared:
    """A run that has passed its checks. Nothing of it is on disk yet."""

    request: Request
    manifest: Manifest


def prepare(plan: RunPlan, profile: bool) -> Prepared:
    workload, site = plan.workload, plan.site
    profile = profile and workload.profile is not False
    check_workload(workload)
    preflight.check_location(plan.folder)
    preflight.check_ranks(plan)
    sidecars = plan_sidecars(plan)
    request, warnings = _choose_program(plan, requests.run_request(plan, sidecars))
    preflight.check_files(plan, request)
    schedule = requests.schedule(workload, profile)
    request = with_profiler(plan, request, schedule.profile)
    asked = json.dumps([stated_keys(workload), stated_keys(site), profile], sort_keys=True)
    manifest = Manifest(
        digest=hashlib.sha256(asked.encode()).hexdigest()[:16],
        workload=_workload_record(plan, request),
        site=SiteRecord(
            path=str(site.path) if site.path else None,
            partition=site.partition,
            account=site.account,
            qos=site.qos,
            reservation=site.reservation,
            constraint=site.constraint,
            gpus_per_node=site.gpus_per_node,
            image=site.container.image if site.container else None,
        ),
        is_profiled=profile,
        schedule=schedule,
        notes=[note for sidecar in sidecars for note in sidecar.notes],
        warnings=[*warnings, *preflight.advice(plan, request)],
    )
    # For a script that runs its own profiler.
    env = request.env | {"LEVERBOOK_PROFILE": str(int(profile))}
    return Prepared(replace(request, env=env), manifest)


def plan_sidecars(plan: RunPlan) -> list[Sidecar]:
    return [*platform_record.sidecars(plan), *collectors.sidecars(plan)]


def _workload_record(plan: RunPlan, request: Request) -> WorkloadRecord:
    workload, site = plan.workload, plan.site
    values = requests.placeholder_values(workload, site, plan.folder)
    return WorkloadRecord(
        path=str(workload.path),
        name=workload.name,
        command=public_command(request.argv, {**os.environ, **request.env}),
        directory=request.cwd,
        once_per=request.once_per,
        settings=public_values(workload.settings),
        unused_settings=workload.unused_settings(),
        env=public_values(request.env),
        env_from={
            name: [k for k, v in workload.env.items() if name in placeholders.names_in(v)]
            for name in workload.settings
        },
        hooks=[os.path.abspath(hook) for hook in workload.hooks],
        nodes=workload.nodes,
        ranks=workload.ranks,
        samples_per_step=workload.amount("samples_per_step"),
        steps_per_epoch=workload.amount("steps_per_epoch"),
        warmup_steps=workload.warmup_steps,
        step=workload.step,
        log_pattern=workload.log_pattern,
        traces=workload.traces and placeholders.fill(workload.traces, values),
        time=workload.time or site.time,
        stall_time=workload.stall_time,
        needs_gpu=workload.device == "gpu"
        or (workload.device == "auto" and site.gpus_per_node > 0),
        partition_mode=workload.partition_mode,
        memory_history=workload.memory_history,
    )


def _choose_program(plan: RunPlan, request: Request) -> tuple[Request, list[str]]:
    # Either of these gives the job another PATH than ours.
    if plan.site.setup or plan.site.container:
        return request, []
    if not (own := own_program(request.argv, plan.workload.folder, request.env)):
        return request, []
    program, reason = own
    warning = f"{reason}, so Leverbook's own runs the script. Activate yours to use that instead."
    return replace(request, argv=[program, *request.argv[1:]]), [warning]
