"""Record each node's platform before and after a run."""

from leverbook.hardware.nodes import read_platform
from leverbook.jobs.sidecars import RunPlan, Sidecar
from leverbook.runs import Run


def sidecars(plan: RunPlan) -> list[Sidecar]:
    """Capture each node around the run, and refuse a run in the wrong partition mode."""
    folder = plan.folder / "platform"
    start, end = (plan.onnode("platform_capture", folder, moment) for moment in ("start", "end"))
    found = [Sidecar("platform", before=[start], after=[end])]
    if mode := plan.workload.partition_mode:
        check = plan.onnode("platform_mode", folder, mode)
        found.append(Sidecar("partition-mode", before=[check], required=True))
    return found


def collect(run: Run) -> list[str]:
    """Return the alerts about a finished run's nodes."""
    return read_platform(run.folder).alerts()
