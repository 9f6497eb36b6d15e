"""Complete a run's manifest, however its job ended."""

from __future__ import annotations

import os
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from leverbook.files import parse_stored, read_bytes, write_json
from leverbook.hardware.nodes import write_exclude
from leverbook.jobs import collectors, platform_record
from leverbook.jobs.failures import judge
from leverbook.jobs.slurm import JobStatus
from leverbook.runs import MANIFEST, Failure, Run, find_script_traces

OUTCOME = "outcome.json"


def read_outcome(folder: Path) -> dict[str, Any]:
    """Return what the node agent has written about a request: nothing until it begins."""
    # Listed first, because NFS remembers for a while that a name was missing.
    if OUTCOME not in os.listdir(folder):
        return {}
    return parse_stored(read_bytes(folder / OUTCOME), folder / OUTCOME, "remove it")


def close_run(run: Run, status: JobStatus, failure: Failure | None = None, **known: Any) -> Run:
    """Complete the manifest, with the fields in `known` too.

    `failure` is given where the launcher knows better than the job.
    """
    folder, outcome = run.folder, read_outcome(run.folder)
    for dump in folder.glob("stacks/*.txt"):
        if not dump.stat().st_size:
            dump.unlink()
    state = status.state
    if failure is None:
        state, failure = judge(run, outcome, status)
    if state == "COMPLETED":
        for dump in [*folder.glob("dumps/collectives-*"), *folder.glob("dumps/process-*")]:
            dump.unlink()
    seen = run.journals[0].seen if run.journals else {}
    started, workload = outcome.get("started"), run.manifest.workload
    base = Path(workload.directory or Path(workload.path).parent)
    manifest = replace(
        run.manifest,
        state=state,
        job_id=outcome.get("job_id", status.job_id),
        nodes=outcome.get("nodes", status.nodes),
        started=started,
        ended=outcome.get("ended") or (started and _last_write(run)),
        exit_code=outcome.get("exit_code"),
        failure=failure,
        versions={"leverbook": version("leverbook"), **seen.get("versions", {})},
        environment=seen.get("env"),
        script_traces=find_script_traces(folder, base, workload.traces, started)
        if started and workload.traces
        else [],
        **known,
    )
    if manifest.bad_nodes:
        write_exclude(folder, manifest.bad_nodes)
    run = Run(folder, manifest)
    warnings = [said["warning"] for said in outcome.get("messages", []) if "warning" in said]
    if started:
        warnings += [
            *([] if failure else _shortfalls(run)),
            *platform_record.collect(run),
            *collectors.collect(run),
        ]
    manifest = replace(manifest, warnings=list(dict.fromkeys([*manifest.warnings, *warnings])))
    write_json(folder / MANIFEST, manifest)
    return Run(folder, manifest)


def _last_write(run: Run) -> float | None:
    files = [*run.logs, *run.folder.glob("ranks/*.jsonl")]
    return max((path.stat().st_mtime for path in files), default=None)


def _shortfalls(run: Run) -> list[str]:
    """Say where a run that completed gave less than was asked."""
    schedule, workload, warnings = run.manifest.schedule, run.manifest.workload, []
    trainers = run.stepping
    if workload.log_pattern and not run.from_log:
        warnings.append("`log_pattern` matched no line of the log.")
    if run.foms["step_time_s"] is None and run.foms["samples_per_s"] is None:
        warnings.append(f"Nothing was timed: {run.unknown['step_time_s']}.")
    if run.manifest.exit_code:
        code = run.manifest.exit_code
        warnings.append(f"The script ended with exit code {code} after it was told to stop.")
    if "finite" in run.unknown.get("final_loss", ""):
        warnings.append("The last loss is not finite: training diverged.")
    if workload.traces and run.manifest.is_profiled and not run.traces:
        warnings.append(f"There is no trace: the run wrote no {workload.traces}.")
    if not trainers:
        return warnings
    warnings += run.measurement_warnings
    # One start of a command may well become several ranks, which the workload need not say.
    if run.world_size != workload.ranks and (workload.once_per == "rank" or workload.ranks > 1):
        warnings.append(
            f"The job had {run.world_size} ranks where the workload says {workload.ranks}; "
            f"the figures count {run.world_size}. The command was started once for each "
            f"{workload.once_per}, which the workload's `once_per` can change."
        )
    if schedule.timed_last and run.steps_done < schedule.timed_last:
        warnings.append(f"The script ended after {run.steps_done} steps, short of its `steps`.")
    if (profile := schedule.profile) and not run.traces:
        reasons = [event["reason"] for j in trainers for event in j.events["no_trace"]]
        ended_early = f"the script ended before step {profile.last}, the last to be profiled"
        warnings.append(f"There is no trace: {reasons[0] if reasons else ended_early}.")
    has_gpu = any(os.path.exists(device) for device in ("/dev/kfd", "/dev/nvidia0"))
    if has_gpu and run.manifest.back_end == "local" and "gpu" not in trainers[0].seen:
        warnings.append("This machine has a GPU, and the script trained on the CPU.")
    return warnings
