"""Turn a workload and a site into the request that a job's holder serves."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from leverbook.errors import InputError
from leverbook.jobs.sidecars import Companion, RunPlan
from leverbook.jobs.site import Site, split_flags
from leverbook.jobs.workload import ProfilerSettings, Workload
from leverbook.onnode.records import public_command, public_values, secrets_of
from leverbook.runs import SETTLING_STEPS
from leverbook.text import placeholders
from leverbook.text.durations import seconds

PROFILED_RANKS = 8


def schedule(workload: Workload, profile: bool) -> dict[str, Any]:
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
        profiled = {"first": first, "last": last, "ranks": ranks, "stacks": wanted.stacks}
    timed_last = count and timed_after + count
    return {
        "timed_after": timed_after,
        "timed_last": timed_last,
        "stop_after": timed_last and max(timed_last, last),
        "profile": profiled,
    }


def placeholder_values(workload: Workload, site: Site, folder: Path) -> dict[str, str | None]:
    python = "python3" if site.container else sys.executable
    given = {**site.paths, **workload.sizes(), "python": python, "run_dir": str(folder / "work")}
    own = {
        name: text and placeholders.fill(text, given) for name, text in workload.settings.items()
    }
    return given | own


def run_request(plan: RunPlan, companions: Sequence[Companion]) -> dict[str, Any]:
    workload, site = plan.workload, plan.site
    values = placeholder_values(workload, site, plan.folder)
    nodes = workload.nodes if plan.uses_slurm else 1
    per_node = workload.ranks // nodes
    tasks_per_node = 1 if workload.uses_torchrun else per_node
    added = {name: value for one in companions for name, value in one.env.items()}
    # Under such a name, a secret setting is hidden wherever the job records what it was given.
    for number, secret in enumerate(secrets_of(values)):
        added[f"LEVERBOOK_SECRET_{number}"] = secret
    readable = [plan.code, *(hook.parent for hook in workload.hooks)]
    readable += [Path(path) for one in companions for path in one.binds]
    return {
        "kind": "run",
        "folder": str(plan.folder),
        "log": "logs/launcher.log",
        "cwd": str(workload.folder),
        "argv": _command(workload, values),
        "env": _without_empties(_site_variables(site, nodes) | added | _own(workload, values)),
        "defaults": _defaults(site, plan.uses_slurm, per_node),
        "nodes": nodes,
        "ranks_per_node": per_node,
        "tasks_per_node": tasks_per_node,
        "rank_flags": _rank_flags(site, per_node // tasks_per_node),
        "node_flags": _node_flags(None),
        "container": _container(site, workload.folder, [plan.folder], readable),
        "local_scratch": site.local_scratch,
        "companions": [asdict(companion) for companion in companions],
        "time_s": seconds(workload.time or site.time or ""),
        "stall_s": seconds(workload.stall_time),
    }


def errand_request(
    plan: RunPlan, argv: Sequence[str], hosts: list[str], container: bool, together: bool
) -> dict[str, Any]:
    site, cwd = plan.site, plan.workload.folder
    return {
        "kind": "errand",
        "folder": str(plan.folder),
        "log": "launcher.log",
        "argv": list(argv),
        "env": _without_empties(_site_variables(site, len(hosts))),
        "hosts": hosts,
        "nodes": len(hosts),
        "ranks_per_node": 1,
        "tasks_per_node": 1,
        "node_flags": _node_flags(site.mpi if together else None),
        "container": _container(site, cwd, [plan.code.parent], []) if container else None,
    }


def outline(request: Mapping[str, Any], uses_slurm: bool) -> list[str]:
    """Describe a run request in a few lines, without its secrets."""
    env, container = request["env"], request["container"]
    lines = [f"in: {request['cwd']}"]
    if uses_slurm:
        tasks = f"--nodes={request['nodes']} --ntasks-per-node={request['tasks_per_node']}"
        lines.append(f"srun: {tasks} {shlex.join(request['rank_flags'])}")
    if container:
        overlay = ["--overlay", f"{container['overlay']}:ro"] if container["overlay"] else []
        lines.append(f"container: {shlex.join([*container['argv'], *overlay, container['image']])}")
    lines += [f"env: {name}={shlex.quote(v)}" for name, v in public_values(env).items() if v]
    return [*lines, f"command: {shlex.join(public_command(request['argv'], env))}"]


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
    return {name: text and placeholders.fill(text, values) for name, text in workload.env.items()}


def _site_variables(site: Site, nodes: int) -> dict[str, str | None]:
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


def _node_flags(mpi: str | None) -> list[str]:
    # With no MPI, a helper cannot join the ranks' MPI_Init or leave them waiting for it.
    flags = ["--whole", "--cpu-bind=none", "--kill-on-bad-exit=0", "--wait=0"]
    return [*flags, f"--mpi={mpi or 'none'}"]


def _container(
    site: Site, cwd: Path, writable: Sequence[Path], readable: Sequence[Path]
) -> dict[str, Any] | None:
    if not (container := site.container):
        return None
    modes = dict.fromkeys([cwd, *writable, *map(Path, site.paths.values())], "")
    for path in readable:
        # Read-only on a parent would hide the writable folders below it.
        if not any(path.is_relative_to(other) or other.is_relative_to(path) for other in modes):
            modes[path] = ":ro"
        elif not any(path.is_relative_to(other) for other in modes):
            modes[path] = ""
    for path in modes:
        if re.search('[,:"]', str(path)):
            raise InputError(f'{path}: Apptainer cannot bind a path with , : or "; rename it.')
    binds = [f"{path}:{path}{mode}" for path, mode in sorted(modes.items())] + container.binds
    flags = split_flags(container.flags, site.source, "container.flags")
    return {
        # Without --no-eval, Apptainer runs the values of variables through a shell.
        "argv": [
            container.program,
            "exec",
            "--no-eval",
            *([f"--{container.gpu}"] if container.gpu else []),
            f"--pwd={cwd}",
            *(f"--bind={bind}" for bind in binds),
            *(word for flag in flags for word in flag),
        ],
        "prefix": "SINGULARITYENV_" if "singularity" in container.program else "APPTAINERENV_",
        "image": container.image,
        "overlay": container.overlay,
        "setup": container.setup,
    }
