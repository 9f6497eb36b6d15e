"""Record and probe the nodes of a job."""

from __future__ import annotations

from typing import TYPE_CHECKING

from leverbook.hardware.nodes import read_platform

if TYPE_CHECKING:
    from leverbook.jobs.companions import Companion, RunPlan
    from leverbook.jobs.runs import Run


def companions(plan: RunPlan) -> list[Companion]:
    """Capture each node around the run, and refuse a run in the wrong partition mode."""
    from leverbook.jobs.companions import Companion

    folder = str(plan.folder / "platform")
    # Inside the container, since its libraries are the ones that the job uses.
    start, end = (
        plan.onnode("platform_capture", folder, moment, container=True)
        for moment in ("start", "end")
    )
    found = [Companion("platform", before=[start], after=[end])]
    if mode := plan.workload.partition_mode:
        check = plan.onnode("platform_mode", folder, mode)
        found.append(Companion("partition-mode", before=[check], required=True))
    return found


def collect(run: Run) -> list[str]:
    """Return the alerts about a finished run's nodes."""
    return read_platform(run.folder).alerts()
