"""Record and probe nodes: around every run, and in a job of their own."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from leverbook.errors import InputError
from leverbook.files import write_json
from leverbook.hardware.health import Limits, Reading, isolate
from leverbook.hardware.nodes import Platform, read_exclude, read_platform
from leverbook.jobs import slurm
from leverbook.jobs.allocation import Allocation, NodeOutput, allocate, quiet
from leverbook.jobs.backends import choose_kind, own_allocation
from leverbook.jobs.job_monitor import AllocationError
from leverbook.jobs.site import Site
from leverbook.jobs.workload import Workload
from leverbook.onnode.probe import MARK
from leverbook.onnode.probe_torch import GPU_TIMEOUT_S, IMPORT_TIMEOUT_S
from leverbook.schema import convert
from leverbook.text.hosts import collect_hosts, expand_hosts

# Enough for a start-up fault to be isolated; a healthy job ends in about a minute.
JOB_SECONDS = 1800
STEP_TIMEOUT_S = IMPORT_TIMEOUT_S + GPU_TIMEOUT_S + 30
QUICK_STEP_TIMEOUT_S = 60
MAX_DEFAULT_NODES = 16


def site_limits(site: Site) -> Limits:
    """Read the site's `health` section, and add the paths that its jobs depend on."""
    limits = convert(site.health, Limits, site.source, "health")
    if limits.startup_timeout_s < 1:
        raise InputError(f"{site.source}: 'health.startup_timeout_s' must be 1 or more; raise it.")
    for path in [*limits.readable, *limits.writable]:
        if not path.startswith(("/", "~", "$")):
            raise InputError(f"{site.source}: 'health' has the path '{path}'; write it in full.")
    images = [site.container.image, site.container.overlay] if site.container else []
    needed = [*site.paths.values(), *(path for path in images if path and path[0] == "/")]
    return replace(limits, readable=[*needed, *limits.readable])


class NodeProbe:
    """Holds some nodes, and asks each of them. Leaving the `with` block gives them back.

    `nodes` is a count or a host list. A node that gives no answer is left out of later steps,
    and becomes a failed reading in `silent`.
    """

    def __init__(
        self,
        site: Site,
        nodes: int | str | list[str] | None,
        folder: Path,
        *,
        exclusive: bool,
        tell: Callable[[str], object] = quiet,
    ) -> None:
        self.limits = site_limits(site)
        self.is_local = site.scheduler == "local"
        self.warnings: list[str] = []
        self.silent: list[Reading] = []
        if exclusive and not any("--exclusive" in flag for flag in site.sbatch_flags):
            site = replace(site, sbatch_flags=[*site.sbatch_flags, "--exclusive"])
        self._site, self._folder, self._tell = site, folder, tell
        self._chosen = self._choose(",".join(map(str, convert(nodes, list, "nodes"))).strip())
        self._allocation: Allocation | None = None
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        # A job inherits our environment, and SLURM keeps a copy of it on disk.
        if password := os.environ.pop("BMC_PASSWORD", None):
            self._exits.callback(os.environ.update, BMC_PASSWORD=password)
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @property
    def hosts(self) -> list[str]:
        """The nodes that still answer. Given only a count, this waits for the job."""
        held = self._chosen if isinstance(self._chosen, list) else self._held().nodes
        return [host for host in held if all(host != reading.host for reading in self.silent)]

    def record(self) -> Platform:
        """Capture every node into the folder's `platform/`."""
        target = self._folder / "platform"
        for stale in target.glob("*.json"):
            stale.unlink()
        found = {"start": self._ask("start")}
        if self._site.container:
            found["software"] = self._ask("software", container=True)
        for moment, captures in found.items():
            for host, capture in captures.items():
                write_json(target / f"{host}.{moment}.json", capture)
        return read_platform(self._folder)

    def check_mounts(self) -> list[Reading]:
        """Try the home folder, the results' folder and the site's paths, outside any container."""
        home = [f"--readable={Path.home()}"] if Path.home().is_dir() else []
        return self._read("mounts", *home, f"--writable={self._folder}", *self.limits.arguments())

    def measure(self) -> list[Reading]:
        """Measure each NUMA node's memory, then each GPU."""
        self._tell("Measuring memory and GPUs.")
        memory = self._read("memory", timeout_s=STEP_TIMEOUT_S)
        return memory + self._read("gpus", container=True, timeout_s=STEP_TIMEOUT_S)

    def measure_clocks(self) -> dict[str, Any]:
        return self._ask("clocks")

    def check_startup(self) -> list[Reading]:
        """Start all nodes as one job. If that fails, find the nodes at fault."""
        hosts = self.hosts
        if len(hosts) < 2:
            return [Reading(host, "startup", skipped="it needs two nodes") for host in hosts]
        readings = self._start(hosts)
        errors = {r.host: error for r in readings if (error := r.error or r.skipped)}
        if not errors or all(reading.skipped for reading in readings):
            return readings
        self._tell("The start-up failed; looking for the nodes at fault.")
        faulty = isolate(hosts, self._starts)
        if faulty == [] and self._starts(hosts):
            self.warnings.append("The start-up across nodes failed once, and then worked.")
        elif not faulty:
            cause = f"{next(iter(errors.values()))}, and no one node is the cause"
            return [Reading(host, "startup", error=cause, blames_node=False) for host in hosts]
        return [
            Reading(
                host,
                "startup",
                error=f"{errors.get(host, 'it failed')}; the others start without it",
            )
            if host in faulty
            else Reading(host, "startup")
            for host in hosts
        ]

    def _starts(self, hosts: list[str]) -> bool:
        return not any(reading.error or reading.skipped for reading in self._start(hosts))

    def _start(self, hosts: list[str]) -> list[Reading]:
        timeout_s = self.limits.startup_timeout_s
        self._tell(f"Starting {collect_hosts(hosts)} together.")
        flags = [f"--timeout={timeout_s}", *(["--mpi"] if self._site.mpi else [])]
        options = {"hosts": hosts, "together": True, "container": True}
        outputs = self._run("startup", flags, timeout_s=IMPORT_TIMEOUT_S + 2 * timeout_s, **options)
        return [
            Reading(output.host, **answer[0])
            if (answer := _answer(output))
            else Reading(output.host, "startup", error=_complaint(output))
            for output in outputs
        ]

    def _read(self, step: str, *flags: str, **options: Any) -> list[Reading]:
        answers = self._ask(step, *flags, **options)
        return [Reading(host, **found) for host, answer in answers.items() for found in answer]

    def _ask(self, step: str, *flags: str, **options: Any) -> dict[str, Any]:
        self._held()
        answers = {}
        options = {"hosts": self.hosts, "timeout_s": QUICK_STEP_TIMEOUT_S} | options
        for output in self._run(step, flags, **options) if self.hosts else []:
            if (answer := _answer(output)) is None:
                self.silent.append(Reading(output.host, "answer", error=_complaint(output)))
            else:
                answers[output.host] = answer
        return answers

    def _run(self, step: str, flags: Sequence[str], **options: Any) -> list[NodeOutput]:
        job, inside = self._held(), options.get("container", False)
        argv = job.onnode("probe", f"--step={step}", *flags, container=inside)
        try:
            return job.on_each_node(argv, **options)
        except AllocationError as error:
            raise InputError(f"{self._site.source}: {error}") from None

    def _held(self) -> Allocation:
        while self._allocation is None:
            named = self.hosts if isinstance(self._chosen, list) else []
            count = self._chosen if isinstance(self._chosen, int) else len(named)
            site = replace(self._site, nodelist=named, exclude=[] if named else self._site.exclude)
            # An earlier probe's job folder would be taken for one to resume.
            shutil.rmtree(self._folder / "probe-job", ignore_errors=True)
            job = allocate(
                Workload(command="true", nodes=count),
                site,
                self._folder / "probe-job",
                time_s=JOB_SECONDS,
                probe=False,
                tell=self._tell,
            )
            try:
                self._chosen = self._exits.enter_context(job).wait()
                self._allocation = job
            except AllocationError as error:
                if not job.bad_nodes or not set(named) - job.bad_nodes.keys():
                    raise InputError(f"{self._site.source}: {error}") from None
            self.silent += [Reading(h, "answer", error=why) for h, why in job.bad_nodes.items()]
        return self._allocation

    def _choose(self, text: str) -> list[str] | int:
        site = self._site
        if self.is_local:
            if text not in ("", "1"):
                raise InputError(f"--nodes {text}: needs a cluster; give its file with --site.")
            return 1
        if text.isdecimal():
            if int(text) < 1:
                raise InputError("--nodes 0: is no node at all; give a count or a host list.")
            return int(text)
        named = expand_hosts(text or ",".join(site.nodelist), "--nodes" if text else site.source)
        if choose_kind(site, 1) == "salloc":
            return named or own_allocation()
        known = slurm.nodes()
        if not named:
            return self._idle(known)
        out = {node.name: node for node in known if node.name in named and not node.is_usable}
        self.warnings += [
            f"{name} was left out, since SLURM has it {node.state} ({node.reason})."
            for name, node in out.items()
        ]
        # With none left, the job's own check says why.
        return [name for name in named if name not in out] or named

    def _idle(self, known: list[slurm.Node]) -> list[str] | int:
        site = self._site
        avoided = {host for entry in site.exclude for host in read_exclude(entry)}
        partitions = site.partition.split(",") if site.partition else []
        ours = [n for n in known if (n.partition in partitions if partitions else n.is_default)]
        idle = list({n.name: None for n in ours if n.state == "idle" and n.name not in avoided})
        # sinfo does not say which nodes a constraint or a reservation admits.
        chosen = [] if site.constraint or site.reservation else idle[:MAX_DEFAULT_NODES]
        if (total := len({node.name for node in ours} - avoided)) > max(1, len(chosen)):
            self.warnings.append(
                f"This covers {len(chosen) or 1} of the partition's {total} nodes; "
                "choose others with --nodes."
            )
        return chosen or 1


def _answer(output: NodeOutput) -> Any:
    for line in output.stdout.splitlines():
        if line.startswith(MARK) and output.exit_code == 0:
            # A line that was cut short costs its node, not the others.
            with suppress(ValueError):
                return json.loads(line.removeprefix(MARK))
    return None


def _complaint(output: NodeOutput) -> str:
    ending = "no answer" if output.exit_code is None else f"exit code {output.exit_code}"
    said = output.stderr.strip().splitlines()
    return f"{ending} ({said[-1]:.200})" if said else ending
