"""Things that run around the workload on each node: the platform record and telemetry."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from leverbook.jobs.site import Site
from leverbook.jobs.workload import Workload

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class Companion:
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
class RunPlan:
    workload: Workload
    site: Site
    folder: Path
    code: Path
    uses_slurm: bool = False

    def onnode(self, module: str, *args: object, container: bool = False) -> list[str]:
        """Return the command for a module of `leverbook.onnode`."""
        python = "python3" if container and self.site.container else "@PYTHON@"
        return [python, str(self.code), module, *map(str, args)]
