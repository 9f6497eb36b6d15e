"""The site file: all that differs between clusters."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from leverbook.errors import InputError
from leverbook.files import PathLike
from leverbook.jobs.workload import FORMAT, read_keys
from leverbook.schema import convert
from leverbook.text import placeholders
from leverbook.text.durations import check_duration

_NAME = r"[\w.,:+@/=-]+"
_GRAMMARS = {
    **dict.fromkeys(["partition", "account", "qos", "reservation", "gpu_type", "mpi"], _NAME),
    **dict.fromkeys(["cpu_bind", "mem_bind"], r"[\w,:*]+"),
    "constraint": r"[\w.,:+@/=&|*()\[\]-]+",
}
_PER_NODE = "RCCL cannot reach a GPU that is hidden from its rank, so use `gpus_per_node`"
_OURS = "Leverbook needs its own value to follow the job, so remove it"
# What to do in place of each flag that `sbatch_flags` must not hold.
_RESERVED_FLAGS = {
    ("--gpus-per-task", "--ntasks-per-gpu", "--gpu-bind"): _PER_NODE,
    ("--nodes", "-N"): "use the workload's `nodes`",
    ("--ntasks", "-n", "--ntasks-per-node"): "use the workload's `ranks_per_node`",
    ("--cpus-per-task", "-c"): "use `cpus_per_rank`",
    ("--time", "-t"): "use `time`",
    ("--partition", "-p"): "use `partition`",
    ("--exclude", "-x"): "use `exclude`",
    ("--job-name", "-J", "--output", "-o", "--error", "-e", "--chdir", "-D"): _OURS,
    ("--array", "-a", "--wrap", "--wait", "-W", "--export", "--requeue", "--test-only"): _OURS,
}


@dataclass(frozen=True)
class Network:
    """Used only by jobs of several nodes."""

    interface: str | None = None
    hcas: list[str] = field(default_factory=list)
    env: dict[str, str | None] = field(default_factory=dict)

    def variables(self) -> dict[str, str | None]:
        sockets = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "OMPI_MCA_btl_tcp_if_include")
        named = {**dict.fromkeys(sockets, self.interface), "NCCL_IB_HCA": ",".join(self.hcas)}
        return {name: value for name, value in named.items() if value} | self.env


@dataclass(frozen=True)
class Container:
    image: str
    overlay: str | None = None
    binds: list[str] = field(default_factory=list)
    gpu: Literal["rocm", "nv"] | None = None
    env: dict[str, str | None] = field(default_factory=dict)
    setup: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    program: str = "apptainer"
    runtime: Literal["apptainer", "pyxis", "enroot"] = "apptainer"


@dataclass(frozen=True)
class Site:
    scheduler: Literal["slurm", "local"] = "slurm"
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    reservation: str | None = None
    constraint: str | None = None
    exclude: list[str] = field(default_factory=list)
    nodelist: list[str] = field(default_factory=list)
    time: str | None = None
    sbatch_flags: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)
    python: str | None = None
    paths: dict[str, str] = field(default_factory=dict)
    local_scratch: str | None = None
    gpus_per_node: int = 0
    gpu_type: str | None = None
    cpus_per_rank: int | None = None
    cpu_bind: str | None = None
    mem_bind: str | None = None
    mpi: str | None = None
    env: dict[str, str | None] = field(default_factory=dict)
    network: Network = field(default_factory=Network)
    container: Container | None = None
    resubmits: int = 2
    probe_time: str = "60s"
    telemetry: Any = None
    health: Any = None
    format: int = FORMAT
    # Not a key of the file; `load_site` sets it.
    path: Path | None = None

    @property
    def source(self) -> str:
        return str(self.path or "the site")


def load_site(path: PathLike | None) -> Site:
    """Read and check a site file. None is this machine."""
    if not path:
        return Site(scheduler="local")
    path = Path(os.path.abspath(Path(path).expanduser()))
    site = replace(convert(read_keys(path, Site), Site, str(path)), path=path)
    _check(site)
    return _with_absolute_paths(site, path.parent)


def split_flags(entries: list[str], source: str, key: str) -> list[list[str]]:
    """Return each flag with its values, however they were spread over the entries."""
    flags: list[list[str]] = []
    for entry in entries:
        try:
            words = shlex.split(entry)
        except ValueError:
            raise InputError(
                f"{source}: '{key}' has an open quote in {entry!r}; close it."
            ) from None
        for word in words:
            if not word.isprintable() or not (flags or word.startswith("-")):
                raise InputError(
                    f"{source}: '{key}' has {word!r:.80}, which is not a flag; write --name=value."
                )
            if word.startswith("-"):
                flags.append([word])
            elif flags[-1][0].startswith("--") and "=" not in flags[-1][0]:
                flags[-1][0] += f"={word}"
            elif len(flags[-1]) == 1 and len(flags[-1][0]) == 2:
                flags[-1].append(word)
            else:
                raise InputError(
                    f"{source}: '{key}' has the stray word {word!r:.80}; "
                    'quote a value that has spaces, as in --comment="two words".'
                )
    return flags


def _check(site: Site) -> None:
    source = site.source
    for key, grammar in _GRAMMARS.items():
        if (value := getattr(site, key)) and not re.fullmatch(grammar, value):
            raise InputError(
                f"{source}: '{key}' is {value!r:.80}, which SLURM cannot take; "
                "give the bare name, with no spaces, quotes or $."
            )
    for key, least in (("gpus_per_node", 0), ("cpus_per_rank", 1), ("resubmits", 0)):
        if (value := getattr(site, key)) is not None and value < least:
            raise InputError(f"{source}: '{key}' must be at least {least}, not {value}; raise it.")
    check_duration(site.time, source, "time")
    check_duration(site.probe_time, source, "probe_time")
    placeholders.check_variables(site.env, source, "env")
    placeholders.check_variables(site.network.variables(), source, "network.env")
    for flag, *_ in split_flags(site.sbatch_flags, source, "sbatch_flags"):
        name = flag.partition("=")[0] if flag.startswith("--") else flag[:2]
        for names, remedy in _RESERVED_FLAGS.items():
            if name in names:
                raise InputError(f"{source}: 'sbatch_flags' has {name}; {remedy}.")
    if site.container:
        placeholders.check_variables(site.container.env, source, "container.env")
        split_flags(site.container.flags, source, "container.flags")
        runtime = site.container.runtime
        if site.container.overlay and runtime != "apptainer":
            raise InputError(
                f"{source}: {runtime} has no overlays; remove 'container.overlay', and build "
                "its packages into the image or add them under 'container.binds'."
            )
        if runtime == "pyxis" and site.scheduler != "slurm":
            raise InputError(f"{source}: Pyxis is part of SLURM; write `runtime: enroot` here.")
        if runtime == "enroot" and "://" in site.container.image:
            raise InputError(
                f"{source}: enroot starts only what it has imported; run `enroot import` on "
                "'container.image', and give the .sqsh file."
            )


def _with_absolute_paths(site: Site, base: Path) -> Site:
    """The batch script runs from SLURM's spool, where a relative path means nothing."""

    def absolute(text: str, key: str) -> str:
        expanded = os.path.expanduser(os.path.expandvars(text))
        if not expanded.isprintable() or not expanded:
            raise InputError(f"{site.source}: '{key}' is not a path; correct it.")
        return os.path.normpath(base / expanded)

    def bind(entry: str) -> str:
        source, colon, rest = entry.partition(":")
        return absolute(source, "container.binds") + colon + rest

    container = site.container
    if container:
        is_remote = "://" in container.image
        if container.runtime != "apptainer":
            # Anything but a file is a registry's image, or for enroot a container's name.
            is_remote = not re.search(r"^[/.~$]|\.(sqsh|sqfs|squashfs)$", container.image)
        overlay = container.overlay and container.overlay.removesuffix(":ro")
        container = replace(
            container,
            image=container.image if is_remote else absolute(container.image, "container.image"),
            overlay=overlay and absolute(overlay, "container.overlay"),
            binds=[bind(entry) for entry in container.binds],
        )
    return replace(
        site,
        paths={name: absolute(text, f"paths.{name}") for name, text in site.paths.items()},
        local_scratch=site.local_scratch and absolute(site.local_scratch, "local_scratch"),
        container=container,
    )
