"""The command line that starts the site's container, for each runtime."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from leverbook.errors import InputError
from leverbook.jobs.site import Container, Site, split_flags
from leverbook.onnode.request import ContainerCall

# What each runtime takes for a separator in a mount. enroot's mounts become lines of an fstab.
_SEPARATORS = {"apptainer": '[,:"]', "pyxis": r"[,:\s]", "enroot": r"[:\s]"}


def container_call(
    site: Site, cwd: Path, writable: Sequence[Path], readable: Sequence[Path]
) -> ContainerCall | None:
    """Return how to start the container in `cwd`, with these folders at their own paths."""
    if not (container := site.container):
        return None
    runtime = container.runtime
    writable = [cwd, *writable, *map(Path, site.paths.values())]
    if runtime == "pyxis" and site.local_scratch:
        # The others bind each run's own folder there, from the node.
        writable.append(Path(site.local_scratch))
    mounts = _mounts(runtime, writable, readable) + container.binds
    flags = [
        w for flag in split_flags(container.flags, site.source, "container.flags") for w in flag
    ]
    argv = {"apptainer": _apptainer, "pyxis": _pyxis, "enroot": _enroot}[runtime]
    return ContainerCall(
        argv=[*argv(container, cwd, mounts), *flags],
        image=container.image,
        runtime=runtime,
        prefix="SINGULARITYENV_" if "singularity" in container.program else "APPTAINERENV_",
        overlay=container.overlay,
        setup=container.setup,
    )


def _mounts(runtime: str, writable: Sequence[Path], readable: Sequence[Path]) -> list[str]:
    modes = dict.fromkeys(writable, "")
    for path in readable:
        # Read-only on a parent would hide the writable folders below it.
        if not any(path.is_relative_to(other) or other.is_relative_to(path) for other in modes):
            modes[path] = ":ro"
        elif not any(path.is_relative_to(other) for other in modes):
            modes[path] = ""
    for path in modes:
        if found := re.search(_SEPARATORS[runtime], str(path)):
            name = runtime if runtime == "enroot" else runtime.capitalize()
            raise InputError(f"{path}: {name} cannot bind a path with {found[0]!r}; rename it.")
    return [f"{path}:{path}{mode}" for path, mode in sorted(modes.items())]


def _apptainer(container: Container, cwd: Path, mounts: list[str]) -> list[str]:
    # Without --no-eval, Apptainer runs the values of variables through a shell.
    words = [
        container.program,
        "exec",
        "--no-eval",
        *([f"--{container.gpu}"] if container.gpu else []),
    ]
    return [*words, f"--pwd={cwd}", *(f"--bind={mount}" for mount in mounts)]


def _pyxis(container: Container, cwd: Path, mounts: list[str]) -> list[str]:
    pairs = (mount if ":" in mount else f"{mount}:{mount}" for mount in mounts)
    return [
        f"--container-image={container.image.removeprefix('docker://')}",
        f"--container-mounts={','.join(pairs)}",
        f"--container-workdir={cwd}",
    ]


def _enroot(container: Container, cwd: Path, mounts: list[str]) -> list[str]:
    words = ["enroot" if container.program == "apptainer" else container.program, "start"]
    for mount in mounts:
        source, target, *mode = (mount if ":" in mount else f"{mount}:{mount}").split(":")
        options = ",".join(["x-create=auto", "rbind", *mode])
        words += ["--mount", f"{source}:{target or source}:none:{options}"]
    return words
