"""Open a run folder before its job exists, and close it however the job ended."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from leverbook.errors import InputError
from leverbook.files import plain, write_json
from leverbook.jobs import collectors, platform_record, preflight, requests
from leverbook.jobs.failures import judge
from leverbook.jobs.interpreter import own_program
from leverbook.jobs.sidecars import Companion, RunPlan
from leverbook.jobs.slurm import JobStatus
from leverbook.jobs.workload import check_workload
from leverbook.onnode.records import public_command, public_values
from leverbook.runs import MANIFEST, Failure, Run, find_script_traces
from leverbook.text import placeholders

FORMAT = 1
UNFINISHED = "UNFINISHED"
FOLDERS = ("logs", "ranks", "stacks", "telemetry", "traces", "work")
_SITE_KEYS = ("path", "partition", "account", "qos", "reservation", "constraint", "gpus_per_node")


@dataclass(frozen=True)
class Prepared:
    """A run that has passed its checks. Nothing of it is on disk yet."""

    request: dict[str, Any]
    manifest: dict[str, Any]


def prepare(plan: RunPlan, profile: bool) -> Prepared:
    workload, site = plan.workload, plan.site
    profile = profile and workload.profile is not False
    check_workload(workload)
    preflight.check_location(plan.folder)
    preflight.check_ranks(plan)
    escorts = plan_companions(plan)
    request = requests.run_request(plan, escorts)
    warnings = [*_choose_program(plan, request), *preflight.advice(plan, request)]
    preflight.check_files(plan, request)
    values = requests.placeholder_values(workload, site, plan.folder)
    hidden = {**os.environ, **request["env"]}
    traces = workload.traces and placeholders.fill(workload.traces, values)
    needs_gpu = workload.device == "gpu" or (workload.device == "auto" and site.gpus_per_node > 0)
    asked = json.dumps(plain([workload, site, profile]), sort_keys=True)
    manifest = {
        "format": FORMAT,
        "id": secrets.token_hex(4),
        "digest": hashlib.sha256(asked.encode()).hexdigest()[:16],
        "state": UNFINISHED,
        "submitted": time.time(),
        "workload": {
            "path": workload.path,
            "name": workload.name,
            "command": public_command(request["argv"], hidden),
            "settings": public_values(workload.settings),
            "unused_settings": workload.unused_settings(),
            "env": public_values(request["env"]),
            "env_from": {
                name: [k for k, v in workload.env.items() if name in placeholders.names_in(v)]
                for name in workload.settings
            },
            "hooks": [os.path.abspath(hook) for hook in workload.hooks],
            "nodes": workload.nodes,
            "ranks": workload.ranks,
            "samples_per_step": workload.amount("samples_per_step"),
            "steps_per_epoch": workload.amount("steps_per_epoch"),
            "warmup_steps": workload.warmup_steps,
            "log_pattern": workload.log_pattern,
            "traces": traces,
            "time": workload.time or site.time,
            "stall_time": workload.stall_time,
            "needs_gpu": needs_gpu,
            "partition_mode": workload.partition_mode,
        },
        "site": {key: getattr(site, key) for key in _SITE_KEYS}
        | {"image": site.container and site.container.image},
        "is_profiled": profile,
        "schedule": requests.schedule(workload, profile),
        "notes": [note for escort in escorts for note in escort.notes],
        "warnings": warnings,
    }
    # For a script that runs its own profiler.
    request["env"]["LEVERBOOK_PROFILE"] = str(int(profile))
    return Prepared(request, plain(manifest))


def _choose_program(plan: RunPlan, request: dict[str, Any]) -> list[str]:
    # Either of these gives the job another PATH than ours.
    if plan.site.setup or plan.site.container:
        return []
    if not (own := own_program(request["argv"], plan.workload.folder, request["env"])):
        return []
    request["argv"][0], reason = own
    return [f"{reason}, so Leverbook's own runs the script. Activate yours to use that instead."]


def open_run(folder: Path, manifest: Mapping[str, Any]) -> None:
    workload = manifest["workload"]
    try:
        for name in FOLDERS:
            (folder / name).mkdir(parents=True, exist_ok=True)
        for_ranks = {"hooks": workload["hooks"], "needs_gpu": workload["needs_gpu"]}
        write_json(folder / "ranks" / "plan.json", manifest["schedule"] | for_ranks)
        write_json(folder / MANIFEST, manifest)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be written ({error.strerror}); choose another."
        ) from None


def read_outcome(folder: Path) -> dict[str, Any]:
    """Return what the holder has written about a request: nothing until it begins."""
    # Listed first, because NFS remembers for a while that a name was missing.
    if "outcome.json" not in os.listdir(folder):
        return {}
    return json.loads((folder / "outcome.json").read_text())


def close_run(
    run: Run, status: JobStatus, job: dict[str, Any], failure: Failure | None = None
) -> Run:
    """Complete the manifest. `failure` is given where the launcher knows better than the job."""
    folder, manifest, outcome = run.folder, run.manifest, read_outcome(run.folder)
    for dump in folder.glob("stacks/*.txt"):
        if not dump.stat().st_size:
            dump.unlink()
    state = status.state
    if failure is None:
        state, failure = judge(run, outcome, status)
    seen = run.journals[0].seen if run.journals else {}
    started = outcome.get("started")
    manifest |= job | {
        "state": state,
        "job_id": outcome.get("job_id", status.job_id),
        "nodes": outcome.get("nodes", status.nodes),
        "started": started,
        "ended": outcome.get("ended") or (started and _last_write(run)),
        "exit_code": outcome.get("exit_code"),
        "failure": failure and asdict(failure),
        "versions": {"leverbook": version("leverbook"), **seen.get("versions", {})},
        "environment": seen.get("env"),
    }
    if started and (pattern := manifest["workload"]["traces"]):
        base = Path(manifest["workload"]["path"]).parent
        manifest["script_traces"] = find_script_traces(folder, base, pattern, started)
    run = Run(folder, manifest)
    warnings = [
        message["warning"] for message in outcome.get("messages", []) if "warning" in message
    ]
    if started:
        warnings += [
            *([] if failure else _shortfalls(run)),
            *platform_record.collect(run),
            *collectors.collect(run),
        ]
    manifest["warnings"] = list(dict.fromkeys([*manifest["warnings"], *warnings]))
    write_json(folder / MANIFEST, manifest)
    return Run(folder, manifest)


def _last_write(run: Run) -> float | None:
    files = [*run.logs, *run.folder.glob("ranks/*.jsonl")]
    return max((path.stat().st_mtime for path in files), default=None)


def _shortfalls(run: Run) -> list[str]:
    """Say where a run that completed gave less than was asked."""
    schedule, workload, warnings = run.manifest["schedule"], run.manifest["workload"], []
    trainers = [journal for journal in run.journals if journal.ends]
    if workload["log_pattern"] and not run.from_log:
        warnings.append("`log_pattern` matched no line of the log.")
    if run.foms["step_time_s"] is None and run.foms["samples_per_s"] is None:
        warnings.append(f"Nothing was timed: {run.unknown['step_time_s']}.")
    if run.manifest["exit_code"]:
        code = run.manifest["exit_code"]
        warnings.append(f"The script ended with exit code {code} after it was told to stop.")
    if "finite" in run.unknown.get("final_loss", ""):
        warnings.append("The last loss is not finite: training diverged.")
    if workload["traces"] and run.manifest["is_profiled"] and not run.traces:
        warnings.append(f"There is no trace: the run wrote no {workload['traces']}.")
    if not trainers:
        return warnings
    if len(trainers) < run.world_size:
        warnings.append(f"Only {len(trainers)} of {run.world_size} ranks took optimizer steps.")
    if run.world_size != workload["ranks"]:
        warnings.append(
            f"The job had {run.world_size} ranks where the workload says {workload['ranks']}; "
            f"the figures count {run.world_size}."
        )
    seen = run.observed
    taken = (seen.get("loader_batch_size") or 0) * seen.get("loader_first_batches", 0)
    if run.world_size > 1 and workload["samples_per_step"] == taken * run.world_size:
        warnings.append(
            f"Each rank's loader gave {taken} samples for a step, and `samples_per_step` says "
            f"{workload['samples_per_step']}. If that is all the ranks' sum, the throughput is "
            f"{run.world_size} times too high: give one rank's."
        )
    if schedule["timed_last"] and run.steps_done < schedule["timed_last"]:
        warnings.append(f"The script ended after {run.steps_done} steps, short of its `steps`.")
    if (profile := schedule["profile"]) and not run.traces:
        reasons = [event["reason"] for j in trainers for event in j.events["no_trace"]]
        ended_early = f"the script ended before step {profile['last']}, the last to be profiled"
        warnings.append(f"There is no trace: {reasons[0] if reasons else ended_early}.")
    has_gpu = any(os.path.exists(device) for device in ("/dev/kfd", "/dev/nvidia0"))
    if has_gpu and run.manifest["back_end"] == "local" and "gpu" not in trainers[0].seen:
        warnings.append("This machine has a GPU, and the script trained on the CPU.")
    return warnings


def plan_companions(plan: RunPlan) -> list[Companion]:
    return [*platform_record.companions(plan), *collectors.companions(plan)]
