"""Wrap a command so that it runs in the site's Apptainer container."""

from __future__ import annotations

import os
from typing import Any

from .tasks import CODE, node_scratch

CONTAINER_SETUP_FAILED = "leverbook: the container's setup lines failed"


def in_container(
    request: dict[str, Any], argv: list[str], ours: dict[str, Any]
) -> tuple[list[str], dict[str, str]]:
    """Return the command and environment that run `argv` in the container with `ours` set."""
    container, scratch = request["container"], node_scratch(request)
    flags = ["--bind", scratch] if scratch else []
    if overlay := container["overlay"]:
        if scratch and os.path.isfile(overlay):
            overlay = os.path.join(scratch, "overlay.img")
        # Only one process can hold an overlay that is writable.
        flags += ["--overlay", f"{overlay}:ro"]
    # The host's packages were built for another Python.
    env = {k: v for k, v in os.environ.items() if k not in ours and k != "PYTHONPATH"}
    # Not --env, which cuts a value at its first comma.
    prefix = container["prefix"]
    env.update({prefix + k: v for k, v in ours.items() if v is not None})
    script = [
        f'trap "echo \\"{CONTAINER_SETUP_FAILED}\\" >&2" EXIT; set -e',
        *container["setup"],
        'export PYTHONPATH="$0${PYTHONPATH:+:$PYTHONPATH}"; trap - EXIT; exec "$@"',
    ]
    shell = ["bash" if container["setup"] else "/bin/sh", "-c", "\n".join(script), CODE]
    return [*container["argv"], *flags, container["image"], *shell, *argv], env
