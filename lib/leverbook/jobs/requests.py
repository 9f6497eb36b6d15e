"""Turn a workload and a site into the request that a job's node agent serves."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from leverbook.errors import InputError
from leverbook.jobs.containers import container_call
from leverbook.jobs.sidecars import RunPlan, Sidecar
from leverbook.jobs.site import Site
from leverbook.jobs.workload import ProfilerSettings, Workload
from leverbook.onnode.records import public_command, public_values, secrets_of
from leverbook.onnode.request import Request
from leverbook.redaction import is_secret_name
from leverbook.runs import SETTLING_STEPS, ProfiledSteps, Schedule
from leverbook.text import placeholders
from leverbook.text.durations import seconds

PROFILED_RANKS = 8


def schedule(workload: Workload, profile: bool) -> Schedule:
    """Say which steps are timed and which are profiled. Steps count from 1, and none is both."""
    timed_after, count = max(1, workload.warmup_steps), workload.steps
    profiled, last = None, 0
    if profile and not workload.traces:
        wanted = (
            workload.profile
            if isinstance(workload.profile, ProfilerSettings)
            else ProfilerSettings()
        )
        # Last where the run's length is known, so that nothing of it is left in the timed steps.
        first = wanted.first_step or max(3, timed_after + (count + 2 if count else 1))
        last = first + wanted.steps - 1
        if not count or timed_after + count > first - 2:
            timed_after = max(timed_after, last + SETTLING_STEPS)
        limit = max(workload.ranks, 1024) if wanted.ranks == "all" else PROFILED_RANKS
        ranks = wanted.ranks if isinstance(wanted.ranks, list) else list(range(limit))
        profiled = ProfiledSteps(first, last, ranks, wanted.stacks, wanted.tool)
    timed_last = count and timed_after + count
    return Schedule(timed_after, timed_last, timed_last and max(timed_last, last), profiled)


def placeholder_values(workload: Workload, site: Site, folder: Path) -> dict[str, str | None]:
    """Return what each `{name}` comes to in the run that fills `folder`."""
    python = "python3" if site.container else sys.executable
    given = {**site.paths, **workload.sizes(), "python": python, "run_dir": str(folder / "work")}
    own = {
        name: _secret(workload, text) or (text and placeholders.fill(text, given))
        for name, text in workload.settings.items()
    }
    return given | own


def run_request(plan: RunPlan, sidecars: Sequence[Sidecar]) -> Request:
    workload, site, once_per = plan.workload, plan.site, plan.workload.started_per
    if once_per == "job" and site.container:
        # It is on one node, and only a task of ours can be put in the container.
        once_per = "process"
    values = placeholder_values(workload, site, plan.folder)
    nodes = workload.nodes if plan.uses_slurm else 1
    per_node = workload.ranks // nodes
    tasks_per_node = per_node if once_per == "rank" else 1
    added = {name: value for one in sidecars for name, value in one.env.items()}
    # Under such a name, a secret setting is hidden wherever the job records what it was given.
    for number, secret in enumerate(secrets_of(values)):
        added[f"LEVERBOOK_SECRET_{number}"] = secret
    readable = [plan.code.parent, *(hook.parent for hook in workload.hooks)]
    readable += [Path(path) for one in sidecars for path in one.binds]
    return Request(
        kind="run",
        folder=str(plan.folder),
        log="logs/launcher.log",
        cwd=str(workload.folder),
        argv=_command(workload, values),
        env=_without_empties(site_variables(site, nodes) | added | _own(workload, values)),
        defaults={} if once_per == "job" else _defaults(site, plan.uses_slurm, per_node),
        once_per=once_per,
        runs_shell=workload.runs_shell,
        nodes=nodes,
        ranks_per_node=per_node,
        tasks_per_node=tasks_per_node,
        rank_flags=_rank_flags(site, per_node // tasks_per_node),
        node_flags=node_flags(None),
        container=container_call(site, workload.folder, [plan.folder], readable),
        local_scratch=site.local_scratch,
        sidecars=list(sidecars),
        time_s=seconds(workload.time or site.time or ""),
        stall_s=seconds(workload.stall_time),
    )


def command_request(
    plan: RunPlan, argv: Sequence[str], hosts: list[str], container: bool, together: bool
) -> Request:
    site, cwd = plan.site, plan.workload.folder
    return Request(
        kind="command",
        folder=str(plan.folder),
        log="launcher.log",
        argv=list(argv),
        env=_without_empties(site_variables(site, len(hosts))),
        hosts=hosts,
        nodes=len(hosts),
        node_flags=node_flags(site.mpi if together else None),
        container=container_call(site, cwd, [plan.code.parent], []) if container else None,
    )


def outline(request: Request, uses_slurm: bool) -> list[str]:
    """Describe a run request in a few lines, without its secrets."""
    env, container = request.env, request.container
    lines = [f"in: {request.cwd}"]
    if uses_slurm and request.once_per != "job":
        tasks = f"--nodes={request.nodes} --ntasks-per-node={request.tasks_per_node}"
        lines.append(f"srun: {tasks} {shlex.join(request.rank_flags)}")
    if container:
        overlay = ["--overlay", f"{container.overlay}:ro"] if container.overlay else []
        image = [] if container.runtime == "pyxis" else [container.image]
        lines.append(f"container: {shlex.join([*container.argv, *overlay, *image])}")
    lines += [f"env: {name}={shlex.quote(v)}" for name, v in public_values(env).items() if v]
    argv = public_command([*request.profiler, *request.argv], env)
    return [*lines, f"command: {shlex.join(argv)}"]


def _command(workload: Workload, values: Mapping[str, str | None]) -> list[str]:
    argv = []
    for word in workload.words:
        placeholders.check_names(word, values, f"{workload.path}: 'command'")
        # A setting with no value makes an optional flag.
        if word[:1] + word[-1:] != "{}" or values.get(word[1:-1], "") is not None:
            argv.append(placeholders.fill(word, values, is_strict=True))
    if not argv or not argv[0]:
        raise InputError(f"{workload.path}: 'command' comes to nothing; give its settings values.")
    return argv


def _own(workload: Workload, values: Mapping[str, str | None]) -> dict[str, str | None]:
    for name, text in workload.env.items():
        where = f"{workload.path}: 'env.{name}'"
        placeholders.check_names(text or "", values, where, only_typos=True)
    return {
        name: _secret(workload, text) or (text and placeholders.fill(text, values))
        for name, text in workload.env.items()
    }


def _secret(workload: Workload, text: str | None) -> str | None:
    """A file holds a secret as `${HF_TOKEN}`, and the launcher's environment gives its value."""
    found = re.fullmatch(r"\$\{(\w+)\}", text or "")
    if not found or not is_secret_name(found[1]):
        return None
    if not (value := os.environ.get(found[1])):
        raise InputError(f"{workload.path}: uses {text}, which is not set; export {found[1]}.")
    return value


def site_variables(site: Site, nodes: int) -> dict[str, str | None]:
    """Return the variables that a site gives to a job on this many nodes."""
    env = site.env | (site.network.variables() if nodes > 1 else {})
    env |= site.container.env if site.container else {}
    return {name: text and placeholders.fill(text, site.paths) for name, text in env.items()}


def _without_empties(env: Mapping[str, str | None]) -> dict[str, str | None]:
    """Programs take an empty variable for a set one, and crash on int(""). None unsets."""
    return {k: v if v or k.endswith("_VISIBLE_DEVICES") else None for k, v in env.items()}


def _defaults(site: Site, uses_slurm: bool, ranks_here: int) -> dict[str, str]:
    """Return variables that the user's own environment may override."""
    defaults = {"PYTHONUNBUFFERED": "1"}
    if site.cpus_per_rank:
        defaults["OMP_NUM_THREADS"] = str(site.cpus_per_rank)
    elif not uses_slurm and ranks_here > 1:
        defaults["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // ranks_here))
    if not uses_slurm:
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    if site.container:
        defaults["PYTHONNOUSERSITE"] = "1"
    return defaults


def _rank_flags(site: Site, ranks_per_task: int) -> list[str]:
    values = {
        "kill-on-bad-exit": 1,
        # Since SLURM 22.05, srun does not take this from the job.
        "cpus-per-task": site.cpus_per_rank and site.cpus_per_rank * ranks_per_task,
        "cpu-bind": site.cpu_bind,
        "mem-bind": site.mem_bind,
        "mpi": site.mpi,
    }
    return [f"--{flag}={value}" for flag, value in values.items() if value]


def node_flags(mpi: str | None) -> list[str]:
    # With no MPI, a helper cannot join the ranks' MPI_Init or leave them waiting for it.
    flags = ["--whole", "--cpu-bind=none", "--kill-on-bad-exit=0", "--wait=0"]
    return [*flags, f"--mpi={mpi or 'none'}"]
