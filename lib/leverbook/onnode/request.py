"""What the launcher asks a job's nodes to do. It reaches them as a JSON file."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from .records import read_json

TORCHRUN = {"torchrun", "torch.distributed.run", "torch.distributed.launch"}


@dataclass(frozen=True)
class Sidecar:
    """Commands for each node, run outside the container in the run folder.

    `before` run to their end and `beside` start; after the workload, however it ended, `after`
    run and `beside` get SIGTERM. @HOST@, @JOB_ID@, @FIRST_NODE@ and @NODES@ are filled in on the
    node. If `required`, a failure of `before` fails the run, and exit 2 refuses it.
    """

    name: str
    first_node_only: bool = False
    before: list[list[str]] = field(default_factory=list)
    beside: list[list[str]] = field(default_factory=list)
    after: list[list[str]] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    binds: list[str] = field(default_factory=list)
    required: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ContainerCall:
    # The words before the image. For Pyxis they are flags of srun, and the image is among them.
    argv: list[str]
    image: str
    runtime: str = "apptainer"
    # Apptainer passes on the variables that begin with this.
    prefix: str = ""
    overlay: str | None = None
    setup: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    # "run" for a workload, "command" for a plain command on each node.
    kind: str
    folder: str
    log: str
    argv: list[str]
    # None unsets a variable.
    env: dict[str, str | None]
    nodes: int
    ranks_per_node: int = 1
    tasks_per_node: int = 1
    id: str = ""
    is_last: bool = False
    hosts: list[str] = field(default_factory=list)
    cwd: str = "/"
    # Variables that the user's own environment may override.
    defaults: dict[str, str] = field(default_factory=dict)
    # What one start of the command is: a "rank", a "node", the whole "job", or a lone "process".
    once_per: str = "rank"
    runs_shell: bool = False
    # The words that go before the command on the ranks that an outside profiler records.
    profiler: list[str] = field(default_factory=list)
    # After the words of an srun or mpirun that the command starts with.
    profiler_at: int = 0
    profiled_ranks: list[int] = field(default_factory=list)
    rank_flags: list[str] = field(default_factory=list)
    node_flags: list[str] = field(default_factory=list)
    container: ContainerCall | None = None
    local_scratch: str | None = None
    sidecars: list[Sidecar] = field(default_factory=list)
    time_s: float | None = None
    stall_s: float | None = None

    @property
    def scratch(self) -> str | None:
        """This request's folder on the node's own disk, if the site has one."""
        return self.local_scratch and os.path.join(self.local_scratch, f"leverbook-{self.id}")


def read_request(path: str) -> Request:
    stored: dict[str, Any] = read_json(path)
    if "companions" in stored:
        # The first release queued it. That started ranks, or else one torchrun on each node.
        stored["sidecars"] = stored.pop("companions")
        names = {os.path.basename(word) for word in stored["argv"][:4]}
        stored["once_per"] = "node" if names & TORCHRUN else "rank"
    stored["sidecars"] = [Sidecar(**sidecar) for sidecar in stored.get("sidecars", [])]
    stored["container"] = stored["container"] and ContainerCall(**stored["container"])
    return Request(**stored)
