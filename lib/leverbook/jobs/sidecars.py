"""Things that run around the workload on each node: the platform record and telemetry."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from leverbook.jobs.site import Site
from leverbook.jobs.workload import Workload
from leverbook.onnode.request import Sidecar

__all__ = ["RunPlan", "Sidecar"]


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
