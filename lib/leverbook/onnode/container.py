"""Wrap a command so that it runs in the site's container: Apptainer, enroot or Pyxis."""

from __future__ import annotations

import os
import re
from typing import Mapping

from .request import ContainerCall
from .tasks import CODE

CONTAINER_SETUP_FAILED = "leverbook: the container's setup lines failed"
# enroot starts from the image's variables, and a rank needs these of the host's.
_FOR_ENROOT = re.compile(r"SLURM|PMIX?_|OMPI_|NCCL_|RCCL_|UCX_|FI_|HF_|WANDB_|.*_VISIBLE_DEVICES$")


def in_container(
    container: ContainerCall, scratch: str | None, argv: list[str], ours: Mapping[str, str | None]
) -> tuple[list[str], dict[str, str]]:
    """Return the command and environment that run `argv` in the container with `ours` set."""
    script = [
        f'trap "echo \\"{CONTAINER_SETUP_FAILED}\\" >&2" EXIT; set -e',
        *container.setup,
        'export PYTHONPATH="$0${PYTHONPATH:+:$PYTHONPATH}"; trap - EXIT; exec "$@"',
    ]
    inside = ["bash" if container.setup else "/bin/sh", "-c", "\n".join(script), CODE, *argv]
    given = {name: value for name, value in ours.items() if value is not None}
    env = {name: value for name, value in os.environ.items() if name not in ours}
    if container.runtime == "pyxis":
        # srun has put this process in the container already.
        return inside, {**env, **given}
    # The host's packages were built for another Python.
    env.pop("PYTHONPATH", None)
    if container.runtime == "enroot":
        # By name alone, which keeps the values out of the process list.
        names = [*given, *filter(_FOR_ENROOT.match, env)]
        flags = [word for name in names for word in ("--env", name)]
        flags += ["--mount", f"{scratch}:{scratch}:none:x-create=dir,rbind"] if scratch else []
        # It has no flag for the working folder.
        move = ["/bin/sh", "-c", 'cd "$0" && exec "$@"', os.getcwd()]
        return [*container.argv, *flags, "--", container.image, *move, *inside], {**env, **given}
    flags = ["--bind", scratch] if scratch else []
    if overlay := container.overlay:
        if scratch and os.path.isfile(overlay):
            overlay = os.path.join(scratch, "overlay.img")
        # Only one process can hold an overlay that is writable.
        flags += ["--overlay", f"{overlay}:ro"]
    # Not --env, which cuts a value at its first comma.
    env.update({container.prefix + name: value for name, value in given.items()})
    return [*container.argv, *flags, container.image, *inside], env
