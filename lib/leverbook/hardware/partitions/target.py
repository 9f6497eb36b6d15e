"""What a sweep is aimed at: a card of this machine, or the simulated node."""

from __future__ import annotations

import atexit
import shlex
import shutil
import sys
import tempfile

from leverbook.errors import InputError
from leverbook.hardware.partitions import stand_in
from leverbook.hardware.partitions.commands import Node, real_node


def find_target(gpu: int | None, command: str | None, sudo: bool) -> tuple[Node, int, str]:
    """Return the node, the GPU and the benchmark command: simulated if neither was given."""
    if gpu is None and command is None:
        return _simulation()
    node = real_node(sudo)
    if gpu is None:
        raise InputError("--gpu is missing; give the card's number from `amd-smi list`.")
    if command is None:
        raise InputError("--benchmark-command is missing; give the command for one partition.")
    return node, gpu, command


def _simulation() -> tuple[Node, int, str]:
    """Its commands are full paths to the stand-in, so it cannot reach a real tool on PATH."""
    folder = tempfile.mkdtemp(prefix="leverbook-simulated-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    stand_in.save(stand_in.MI355X_NODE, f"{folder}/node.json")
    script = (sys.executable, "-IS", stand_in.__file__, f"{folder}/node.json")
    node = Node(
        (*script, "amd-smi"), (*script, "rocminfo"), folder, f"{folder}/cards", simulated=True
    )
    return node, 0, shlex.join([*script, "benchmark", "{output_dir}"])
