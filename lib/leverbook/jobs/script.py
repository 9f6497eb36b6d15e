"""What a job asks of SLURM, and the batch script that holds its nodes."""

from __future__ import annotations

import json
import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from leverbook import onnode
from leverbook.files import shipped
from leverbook.jobs.backends import Kind, own_allocation
from leverbook.jobs.site import Site, split_flags
from leverbook.jobs.workload import Workload
from leverbook.onnode.job_environment import BASH_STARTUP
from leverbook.text.durations import clock, seconds
from leverbook.text.hosts import collect_hosts, expand_hosts

IDLE_SECONDS = 600


@dataclass(frozen=True)
class JobSpec:
    """The nodes that an allocation asks for."""

    workload: Workload
    site: Site
    kind: Kind
    time_s: float | None = None
    exclude: list[str] = field(default_factory=list)
    probe: bool = True

    @property
    def nodelist(self) -> list[str]:
        return expand_hosts(self.site.nodelist, f"{self.site.source}: 'nodelist'")

    @property
    def cluster(self) -> str | None:
        for flag in split_flags(self.site.sbatch_flags, self.site.source, "sbatch_flags"):
            if found := re.fullmatch("(?:--clusters?=|-M)(.+)", "".join(flag)):
                return found[1]
        return None

    def own_hosts(self) -> list[str]:
        """Inside the user's salloc: the nodes to use."""
        held = [host for host in own_allocation() if host not in self.exclude]
        wanted = [host for host in held if host in self.nodelist or not self.nodelist]
        return wanted[: self.workload.nodes]


def sbatch_flags(spec: JobSpec, name: str) -> list[list[str]]:
    site, workload, gpus = spec.site, spec.workload, spec.site.gpus_per_node
    # A command's own srun starts as many tasks as the job asked for.
    tasks = workload.tasks_per_node if workload.started_per == "job" else workload.ranks_per_node
    ranks_per_task = workload.ranks_per_node // tasks
    values = {
        "job-name": name,
        "nodes": workload.nodes,
        "ntasks-per-node": tasks,
        "cpus-per-task": (site.cpus_per_rank or int(ranks_per_task > 1)) * ranks_per_task,
        # Never --gpus-per-task: RCCL must see every GPU of the node.
        "gpus-per-node": None if site.gpu_type else gpus,
        "gres": site.gpu_type and gpus and f"gpu:{site.gpu_type}:{gpus}",
        "time": spec.time_s and clock(spec.time_s),
        "partition": site.partition,
        "account": site.account,
        "qos": site.qos,
        "reservation": site.reservation,
        "constraint": site.constraint,
        "nodelist": collect_hosts(spec.nodelist),
        "exclude": collect_hosts(spec.exclude),
        "export": "ALL",
    }
    ours = [[f"--{flag}={value}"] for flag, value in values.items() if value]
    return [*ours, ["--no-requeue"], *split_flags(site.sbatch_flags, site.source, "sbatch_flags")]


def render_script(spec: JobSpec, name: str, folder: Path, outline: Sequence[str] = ()) -> str:
    """Return the script for the job whose own files go in `folder`. `outline` becomes comments."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quote"] = lambda value: shlex.quote(str(value))
    flags = sbatch_flags(spec, name) if spec.kind == "sbatch" else []
    return environment.get_template("batch.sh.j2").render(
        directives=[" ".join(map(_directive_word, flag)) for flag in flags],
        kind=spec.kind,
        folder=folder,
        code=folder.parent / "code",
        hosts=spec.own_hosts() if spec.kind == "salloc" else [],
        checks=_mount_checks(spec, folder) if spec.probe and spec.kind != "local" else [],
        probe_seconds=math.ceil(seconds(spec.site.probe_time) or 0),
        setup=spec.site.setup,
        site_folder=spec.site.path.parent if spec.site.path else folder,
        python=os.path.expanduser(spec.site.python or sys.executable),
        idle_seconds=IDLE_SECONDS,
        outline=["".join(c if c.isprintable() else repr(c)[1:-1] for c in s) for s in outline],
    )


def _directive_word(word: str) -> str:
    """sbatch reads double quotes and backslashes in a directive; no shell ever sees one."""
    name, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    needs_quotes = re.search(r"""[\s"'\\#]""", value)
    return name + equals + (json.dumps(value, ensure_ascii=False) if needs_quotes else value)


def _mount_checks(spec: JobSpec, folder: Path) -> list[tuple[str, str]]:
    site = spec.site
    readable = [str(spec.workload.folder), *site.paths.values()]
    if Path.home().is_dir():
        readable.append(str(Path.home()))
    if container := site.container:
        readable += [bind.partition(":")[0] for bind in container.binds]
        readable += [
            path for path in (container.image, container.overlay) if path and path[0] == "/"
        ]
    checks = [("write", str(folder)), *(("read", path) for path in dict.fromkeys(readable))]
    return checks + ([("make", site.local_scratch)] if site.local_scratch else [])


def stage_code(folder: Path) -> None:
    """Copy `onnode` to where the nodes and the container see it, so they need nothing installed."""
    for source, copy in _code_files(folder):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)


def is_staged(folder: Path) -> bool:
    """Whether `folder` holds this release's code."""
    pairs = _code_files(folder)
    return all(copy.exists() and copy.read_bytes() == ours.read_bytes() for ours, copy in pairs)


def _code_files(folder: Path) -> Iterator[tuple[Path, Path]]:
    top_level = {"entry.py": "__main__.py", "customize.py": "sitecustomize.py"}
    root = Path(onnode.__file__).parent
    for source in root.rglob("*.py"):
        relative = str(source.relative_to(root))
        yield source, folder / top_level.get(relative, f"leverbook_onnode/{relative}")
    yield shipped("templates", BASH_STARTUP), folder / BASH_STARTUP
