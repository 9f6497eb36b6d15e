"""Refuse, before anything is submitted, what would fail late or wait for ever."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from leverbook.errors import InputError
from leverbook.hardware.nodes import read_exclude
from leverbook.jobs import slurm
from leverbook.jobs.backends import choose_kind, own_allocation
from leverbook.jobs.script import JobSpec
from leverbook.jobs.sidecars import RunPlan
from leverbook.jobs.site import Site
from leverbook.jobs.workload import ProfilerSettings, Workload
from leverbook.onnode.request import Request
from leverbook.schema import suggest
from leverbook.text import placeholders
from leverbook.text.durations import clock, seconds


def job_spec(
    workload: Workload,
    site: Site,
    exclude: Iterable[str] | str | None = None,
    time_s: float | None = None,
    probe: bool = True,
) -> JobSpec:
    entries = [exclude] if isinstance(exclude, str) else list(exclude or ())
    hosts = [host for entry in [*site.exclude, *entries] for host in read_exclude(entry)]
    time_s = time_s or seconds(workload.time or site.time or "")
    kind = choose_kind(site, workload.nodes)
    return JobSpec(workload, site, kind, time_s, list(dict.fromkeys(hosts)), probe)


def check_files(plan: RunPlan, request: Request) -> None:
    workload, site, argv = plan.workload, plan.site, request.argv
    if "\\" in str(plan.code) and plan.uses_slurm:
        raise InputError(
            f"{plan.folder}: SLURM drops a backslash from a path; choose another --out."
        )
    if os.pathsep in str(plan.code):
        raise InputError(f"{plan.folder}: PYTHONPATH cannot hold a colon; choose another --out.")
    for hook in workload.hooks:
        if not hook.is_file():
            raise InputError(f"{workload.path}: the hook {hook} does not exist; correct 'hook'.")
    if site.container:
        return
    script = argv[1] if len(argv) > 1 and "python" in os.path.basename(argv[0]) else ""
    is_relative_script = script.endswith(".py") and not os.path.isabs(script)
    if is_relative_script and not os.path.exists(workload.folder / script):
        raise InputError(
            f"{workload.path}: 'command' runs {script}, which is not in {workload.folder}; "
            "give its path from that folder."
        )
    program = str(workload.folder / argv[0]) if "/" in argv[0] else argv[0]
    if not (plan.uses_slurm or site.setup or shutil.which(program, path=request.env.get("PATH"))):
        raise InputError(
            f"{workload.path}: 'command' starts with {argv[0]!r}, which is no program here; "
            "activate its environment, or write {python} for the Python that runs Leverbook."
        )


def advice(plan: RunPlan, request: Request) -> list[str]:
    """Return warnings about what is allowed and probably not meant."""
    workload, site, warnings = plan.workload, plan.site, []
    if workload.nodes > 1 and not plan.uses_slurm and request.once_per != "job":
        warnings.append(
            "With no cluster, the ranks of every node share this machine, "
            "so the figures say nothing about a network."
        )
    if request.env.get("LD_LIBRARY_PATH"):
        warnings.append(
            "`env` replaces LD_LIBRARY_PATH, which can hide the GPU's libraries; "
            "extend it in the site's `setup` lines instead."
        )
    if any(re.fullmatch(r"(--[\w-]+=)?\$\{?[A-Z_]{2,}\}?(:\S+)?", w) for w in workload.words):
        warnings.append("No shell runs the command, so a $NAME in it reaches the program as it is.")
    if 0 < site.gpus_per_node < workload.ranks_per_node and workload.device != "cpu":
        warnings.append(
            f"{workload.ranks_per_node} ranks share the {site.gpus_per_node} GPUs of each node."
        )
    return warnings


def check_ranks(plan: RunPlan) -> None:
    workload = plan.workload
    is_spread = workload.uses_torchrun and workload.nodes > 1 and plan.uses_slurm
    if is_spread and "--standalone" in workload.words:
        raise InputError(
            f"{workload.path}: torchrun's --standalone keeps each of the {workload.nodes} nodes "
            "to itself; remove it."
        )
    container = plan.site.container
    if container and workload.started_per == "job" and workload.nodes > 1:
        raise InputError(
            f"{workload.path}: the command starts its own tasks, which would be outside the "
            f"container of {plan.site.source}; give one node's command, without srun or mpirun."
        )
    if workload.uses_torchrun and workload.started_per == "node":
        _check_torchrun_nodes(plan)
    ranks = workload.profile.ranks if isinstance(workload.profile, ProfilerSettings) else None
    if isinstance(ranks, list) and workload.started_per == "rank":
        for rank in ranks:
            if not 0 <= rank < workload.ranks:
                raise InputError(
                    f"{workload.path}: 'profile.ranks' has {rank}, and the job's ranks are "
                    f"0 to {workload.ranks - 1}; correct it."
                )


def _check_torchrun_nodes(plan: RunPlan) -> None:
    """A torchrun that expects more nodes than there are waits for them."""
    workload = plan.workload
    started = workload.nodes if plan.uses_slurm else 1
    line = placeholders.fill(" ".join(workload.words), workload.sizes() | workload.settings)
    found = re.search(r" --nnodes[ =](\d+)(?::(\d+))? ", line.partition(".py ")[0])
    if found and not int(found[1]) <= started <= int(found[2] or found[1]):
        where = "`nodes` says" if plan.uses_slurm else "with no --site there is"
        raise InputError(
            f"{workload.path}: torchrun has{found[0].rstrip()}, and {where} {started}; "
            "remove that flag, since Leverbook gives torchrun its counts."
        )


def check_nodes(spec: JobSpec) -> None:
    """SLURM accepts a job that can never start, and keeps it in the queue."""
    workload, site = spec.workload, spec.site
    for key in ("image", "overlay"):
        path = getattr(site.container, key, None)
        if path and os.path.isabs(path) and not os.path.exists(path):
            raise InputError(f"{site.source}: {path} does not exist; correct 'container.{key}'.")
    if spec.kind == "salloc" and len(spec.own_hosts()) < workload.nodes:
        raise InputError(
            f"{workload.path}: needs {workload.nodes} nodes, and the allocation that you are in "
            f"has {len(spec.own_hosts())} to use; leave it, or ask salloc for more."
        )
    if spec.kind == "salloc" and spec.probe:
        _check_own_cpus(spec)
    if spec.kind != "sbatch":
        return
    everything = slurm.nodes(spec.cluster)
    names = {node.name for node in everything}
    for host in [*spec.exclude, *spec.nodelist]:
        if host not in names:
            raise InputError(f"{site.source}: the cluster has no node '{host}'; check the name.")
    nodes = _partition_nodes(site, everything)
    where = f"{site.source}: partition {site.partition or nodes[0].partition}"
    if not (nodes := [node for node in nodes if node.partition_is_up]):
        raise InputError(f"{where} is not up; choose another, or see `sinfo`.")
    longest = max(node.limit_s or float("inf") for node in nodes)
    # A QOS or a reservation can lift the limit.
    if spec.time_s and spec.time_s > longest and not (site.qos or site.reservation):
        raise InputError(
            f"{where} allows {clock(longest)}, and the job asks for {clock(spec.time_s)}; "
            "lower `time`."
        )
    _check_enough(spec, nodes, where)


def _check_own_cpus(spec: JobSpec) -> None:
    """A plain `salloc -N2` holds one CPU of each node."""
    workload, per_rank = spec.workload, spec.site.cpus_per_rank
    if workload.started_per == "job" or os.environ.get("SLURM_OVERCOMMIT"):
        return
    needed = per_rank * workload.ranks_per_node if per_rank else workload.tasks_per_node
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    counts = [int(cpus) for cpus, repeats in groups for _ in range(int(repeats or 1))]
    held = dict(zip(own_allocation(), counts, strict=False))
    for host in spec.own_hosts():
        if held.get(host, needed) < needed:
            ask = f"--ntasks-per-node={workload.ranks_per_node} --cpus-per-task={per_rank or 1}"
            raise InputError(
                f"{workload.path}: needs {needed} CPUs on each node, and the allocation that you "
                f"are in has {held[host]} on {host}; leave it, or ask salloc for {ask}."
            )


def longest_time_s(site: Site, cluster: str | None) -> float | None:
    """Return the partition's time limit, if it has one."""
    limits = [node.limit_s for node in _partition_nodes(site, slurm.nodes(cluster))]
    return max(filter(None, limits)) if all(limits) else None


def _partition_nodes(site: Site, nodes: list[slurm.Node]) -> list[slurm.Node]:
    known = {node.partition for node in nodes}
    wanted = site.partition or os.environ.get("SBATCH_PARTITION")
    if not wanted:
        if not nodes:
            raise InputError(f"{site.source}: the cluster shows no nodes; see `sinfo`.")
        return [node for node in nodes if node.is_default] or nodes
    for name in wanted.split(","):
        if name not in known:
            raise InputError(
                f"{site.source}: there is no partition '{name}'; {suggest(name, known)}"
            )
    return [node for node in nodes if node.partition in wanted.split(",")]


def _check_enough(spec: JobSpec, nodes: list[slurm.Node], where: str) -> None:
    by_name = {node.name: node for node in nodes if node.name in spec.nodelist or not spec.nodelist}
    out = {
        name: "excluded" if name in spec.exclude else f"{node.state}: {node.reason}".rstrip(": ")
        for name, node in by_name.items()
        if name in spec.exclude or not node.is_usable
    }
    if (usable := len(by_name) - len(out)) < spec.workload.nodes:
        listed = "; ".join(f"{name} is {why}" for name, why in list(out.items())[:6])
        raise InputError(
            f"{where} has {usable} usable nodes, and the job needs {spec.workload.nodes}"
            + (f" ({listed}); see `sinfo -R`, or" if out else ";")
            + " lower `nodes` or choose another partition."
        )


def check_location(folder: Path) -> None:
    if not str(folder).isprintable():
        raise InputError(f"{str(folder)!r}: has a control character; choose another --out.")
