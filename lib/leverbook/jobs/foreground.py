"""Run a command as a child of this process, as if it had been typed, and measure it."""

from __future__ import annotations

import json
import math
import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from leverbook.environment import users_environment
from leverbook.errors import InputError
from leverbook.files import PathLike, write_json
from leverbook.jobs import hang_watch, slurm
from leverbook.jobs.allocation import Tell, quiet
from leverbook.jobs.bare_command import save_workload, workload_from_command
from leverbook.jobs.child import Child
from leverbook.jobs.failures import tail
from leverbook.jobs.launching import clear_folder
from leverbook.jobs.run_outcome import OUTCOME, close_run
from leverbook.jobs.run_setup import prepare
from leverbook.jobs.script import stage_code
from leverbook.jobs.sidecars import RunPlan
from leverbook.jobs.site import Site
from leverbook.jobs.slurm import JobStatus
from leverbook.jobs.supervisors import Supervisors, nodes_to_watch
from leverbook.jobs.workload import ProfilerSettings, Workload
from leverbook.onnode.dumps import TERMINATION_SECONDS
from leverbook.onnode.job_environment import run_variables, share_variables, with_code
from leverbook.onnode.rank import OUTPUT_LOG, command_line
from leverbook.onnode.records import note, public_values
from leverbook.onnode.request import Request
from leverbook.onnode.stalls import ProgressWatch
from leverbook.runs import Failure, Run, create_run, read_run
from leverbook.schema import convert
from leverbook.text.durations import seconds

WORKLOAD_FILE = "workload.yaml"
# How much of a long job the workload file that it leaves will time.
MEASURED_SECONDS, MEASURED_STEPS = 30, 20
_HEADING = """Written by `leverbook run`. Try changes to this job with: leverbook optimize FILE
To tune a flag, write {name} for its value in the command, and give it under `settings`."""


def command_workload(
    command: str | Sequence[str],
    directory: PathLike | None = None,
    *,
    profiler: str | None = None,
    **keys: Any,
) -> Workload:
    """Return the workload for `run_command`, once it is known that the command can run from here.

    `profiler` is torch, rocprofv3, nsys or none. `keys` that are not None are a workload file's.
    """
    tools = Literal["torch", "rocprofv3", "nsys", "none"]
    tool = convert(profiler or "torch", tools, "leverbook run", "profiler")
    given = {name: value for name, value in keys.items() if value is not None}
    if isinstance(samples := given.get("samples_per_step"), int | float):
        given["samples_per_step"] = f"{samples:.15g}"
    profile = tool != "none" and ProfilerSettings(tool=tool)
    workload = workload_from_command(command, directory, profile=profile, **given)
    _check_command(workload)
    return workload


def _check_command(workload: Workload) -> None:
    env = os.environ
    is_task = "SLURM_STEP_ID" in env and "SLURM_PTY_PORT" not in env
    counts = {
        "srun": is_task and env.get("SLURM_STEP_NUM_TASKS"),
        "mpirun": env.get("OMPI_COMM_WORLD_SIZE"),
        "torchrun": "TORCHELASTIC_RUN_ID" in env and env.get("WORLD_SIZE"),
    }
    for launcher, count in counts.items():
        if count and count != "1":
            raise InputError(
                f"{launcher} started {count} copies of `leverbook run`; put it first, as in "
                f"`leverbook run -- {launcher} ...`."
            )
    program = workload.words[0]
    located = str(workload.folder / program) if "/" in program else program
    is_ours = program in ("python", "python3", "torchrun")
    if not is_ours and not shutil.which(located, path=workload.env.get("PATH")):
        remedy = "check its name, or activate its environment"
        if (workload.folder / program).is_file():
            remedy = f"write `{'python' if program.endswith('.py') else 'bash'} {program}`"
        elif " " in program:
            remedy = "leave out the quotes around the command, or write `bash -c` before it"
        raise InputError(f"{program!r:.80} is no program here; {remedy}.")
    prepare(_plan(replace(workload, path=Path("leverbook run")), Path.cwd() / "outputs"), True)


def run_command(
    workload: Workload, folder: PathLike, *, has_terminal: bool = False, tell: Tell = quiet
) -> Run:
    """Run the workload's command once, here, and return its run. A failure is not raised.

    With `has_terminal` it shares this process's input and output; otherwise its output goes to
    `sys.stderr`. The folder gets a workload file for the ranks that were found.
    """
    folder = Path(os.path.abspath(folder))
    workload = replace(workload, directory=str(workload.folder), path=folder / WORKLOAD_FILE)
    prepared = prepare(_plan(workload, folder), True)
    clear_folder(folder, tell, [WORKLOAD_FILE])
    create_run(folder, prepared.manifest)
    save_workload(workload, folder / WORKLOAD_FILE, _HEADING)
    request, code = prepared.request, folder / "job" / "code"
    stage_code(code)
    hosts = nodes_to_watch(workload)
    own_id = os.environ.get("SLURM_JOB_ID") or f"local-{os.getpid()}"
    with Supervisors(request, code, hosts, own_id) as supervisors:
        started = time.time()
        with _start(request, code, has_terminal) as child:
            ending, quiet_s = _follow(child, request, supervisors, tell)
        ended = time.time()
    run = read_run(folder)
    nodes = supervisors.keep_only([j.last("training").get("host") for j in run.journals])
    back_end, job_id = _where_it_ran(run, workload, own_id)
    where = {"job_id": job_id, "nodes": nodes, "attempt": str(folder / "job")}
    how = {"started": started, "ended": ended, "ending": ending, "exit_code": child.exit_code}
    write_json(folder / OUTCOME, {**where, **how, "messages": supervisors.warnings})

    found = replace(run.manifest.workload, nodes=len(nodes), ranks=run.world_size)
    if ending == "stalled":
        found = replace(found, stall_time=f"{max(1, round(quiet_s))}s")
    failure = None
    if ending == "cancelled":
        failure = Failure("scheduler", "interrupted", "You interrupted it.")
    state = _state_after_signal(run) if ending in ("signalled", "cancelled") else "RUNNING"
    run = close_run(
        Run(folder, replace(run.manifest, workload=found)),
        JobStatus(state, job_id, nodes),
        failure,
        back_end=back_end,
    )
    save_workload(_as_found(workload, run), folder / WORKLOAD_FILE, _HEADING)
    return run


def _where_it_ran(run: Run, workload: Workload, own_id: str) -> tuple[str, str | None]:
    """Return the back end and the job's id. From a login node, srun makes a job of its own."""
    if "SLURM_JOB_ID" in os.environ:
        return "salloc", own_id
    ids = (journal.seen.get("env", {}).get("SLURM_JOB_ID") for journal in run.journals)
    job_id = next(filter(None, ids), None)
    is_srun = job_id or os.path.basename(workload.words[0]) == "srun"
    return ("srun", job_id) if is_srun else ("local", own_id)


def _plan(workload: Workload, folder: Path) -> RunPlan:
    # Not Omnistat, which the user's own batch script may be running already.
    site = Site(scheduler="local", telemetry={"collector": "sampler"})
    return RunPlan(workload, site, folder, folder / "job" / "code")


def _start(request: Request, code: Path, has_terminal: bool) -> Child:
    given = users_environment() | request.env | run_variables(request.folder, str(code))
    env = {name: value for name, value in given.items() if value is not None}
    if os.getcwd() != request.cwd:
        env["PWD"] = request.cwd
    note(request.folder, 0, "launched", env=public_values(env))
    share_variables(request.folder, str(code))
    argv, log = command_line(request, 0, str(code)), Path(request.folder, "logs", OUTPUT_LOG)
    try:
        env = with_code(env, str(code), request.runs_shell)
        return Child(argv, request.cwd, env, log, has_terminal)
    except OSError as error:
        raise InputError(
            f"{argv[0]}: cannot be started ({error.strerror}); if it is a script, check its "
            "first line, or write `bash` before it."
        ) from None


def _follow(
    child: Child, request: Request, supervisors: Supervisors, tell: Tell
) -> tuple[str, float]:
    """Wait for the command. Return why the wait ended, and for how long the job had been quiet."""
    folder, stall_s = Path(request.folder), request.stall_s or math.inf
    interval_s = min(hang_watch.HANG_SECONDS, stall_s) / hang_watch.LOOKS
    progress = ProgressWatch(request.folder, interval_s)
    # A stall time that the user chose is kept to the letter.
    is_default = stall_s == seconds(Workload.stall_time)
    watch = hang_watch.HangWatch(folder, supervisors, stall_s) if is_default else None
    ending, quiet_s, has_dumped = "exited", 0.0, False
    while child.is_running():
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(0.25)
        if child.signals and not has_dumped:
            has_dumped = True
            supervisors.ask("dump")
        elif not child.signals:
            quiet_s = progress.quiet_seconds()
        if child.is_running() and (watch.hangs(quiet_s) if watch else quiet_s > stall_s):
            tell(
                f"leverbook: no rank has stepped or printed for {quiet_s:.0f} s, so the job is "
                "being ended. If it was at work, allow for that with --stall-time."
            )
            ending = "stalled"
            supervisors.ask("dump")
            _terminate_remote_ranks(child, folder)
            child.end()
        elif len(child.signals) > 1:
            child.end()
    if child.signals and child.exit_code:
        ending = "cancelled" if child.was_interrupted else "signalled"
        # Most who interrupt a job that has long been quiet want to know what it waits for.
        usual_s = hang_watch.HANG_STEPS * hang_watch.longest_step_s(folder)
        if child.was_interrupted and quiet_s > max(20.0, usual_s):
            ending = "stalled"
    if ending != "exited":
        supervisors.ask("kill")
    return ending, quiet_s


def _terminate_remote_ranks(child: Child, folder: Path) -> None:
    """An srun that made its own job has no supervisors, but its ranks also dump at a SIGTERM."""
    if "SLURM_JOB_ID" in os.environ:
        return
    ranks = (json.loads(path.read_bytes()) for path in folder.glob("dumps/process-rank-*.json"))
    steps = {rank["slurm_step"] for rank in ranks if "slurm_step" in rank}
    if [step for step in steps if slurm.terminate_step(step)]:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(2 * TERMINATION_SECONDS)


def _state_after_signal(run: Run) -> str:
    """SLURM ends a job with SIGTERM, and srun says why."""
    said = "".join(tail(log) for log in run.logs)
    limit = os.environ.get("SLURM_JOB_END_TIME", "")
    if "DUE TO TIME LIMIT" in said or (limit.isdigit() and time.time() > int(limit)):
        return "TIMEOUT"
    return "PREEMPTED" if "DUE TO PREEMPTION" in said else "CANCELLED"


def _as_found(workload: Workload, run: Run) -> Workload:
    """Return the workload with the ranks that it had, and cut short if it ran for long."""
    nodes, steps, step_s = len(run.nodes), workload.steps, run.foms["step_time_s"]
    enough = max(MEASURED_STEPS, math.ceil(MEASURED_SECONDS / step_s)) if step_s else math.inf
    if not steps and run.timed_steps > 2 * enough:
        steps = int(enough)
    per_node = math.ceil(run.world_size / nodes)
    return replace(workload, nodes=nodes, ranks_per_node=per_node, steps=steps)
