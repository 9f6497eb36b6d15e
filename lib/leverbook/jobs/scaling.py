"""One workload at several node counts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

from leverbook.errors import InputError
from leverbook.jobs import preflight
from leverbook.jobs.site import Site
from leverbook.jobs.workload import Workload
from leverbook.runs import Run
from leverbook.schema import convert, suggest

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ["nodes", "ranks", "state", "samples_per_step", "step_time_s", "samples_per_s"]


def scaled_workloads(
    workload: Workload,
    site: Site,
    nodes: Iterable[int],
    divide: str | None = None,
    exclude: str | None = None,
) -> list[Workload]:
    """Return the workload at each count, smallest first, once all are known to be possible.

    The setting `divide` has its written value at the smallest count, and shrinks from there.
    """
    counts = sorted(set(nodes))
    if not counts or counts[0] < 1:
        raise InputError(f"--nodes is {counts}; give counts of 1 or more, as in 1,2,4.")
    counts_nothing = workload.log_pattern and "<samples_per_s>" not in workload.log_pattern
    if counts_nothing and not workload.samples_per_step:
        raise InputError(
            f"{workload.path}: has no 'samples_per_step', so node counts cannot be compared; "
            "add how many samples each rank takes in a step."
        )
    may_spread = "job" in workload.launcher_scopes or "{nodes}" in str(workload.command)
    if workload.started_per == "job" and not may_spread and len(counts) > 1:
        raise InputError(
            f"{workload.path}: `once_per: job` starts the command on one node, however many there "
            "are; remove that line, and any count of nodes or ranks from the command."
        )
    if workload.changed(nodes=counts[-1]).started_per == "rank":
        # The smallest run must take the same path through the script as the others.
        workload = workload.changed(once_per="rank")
    preflight.check_nodes(preflight.job_spec(workload.changed(nodes=counts[-1]), site, exclude))
    if divide is None:
        return [workload.changed(nodes=count) for count in counts]
    if divide not in workload.settings:
        remedy = suggest(divide, workload.settings) if workload.settings else "add it."
        raise InputError(f"{workload.path}: has no setting '{divide}' to divide; {remedy}")
    key = f"settings.{divide}"
    total = convert(workload.settings[divide], int, str(workload.path), key) * counts[0]
    for count in counts:
        if total % count:
            raise InputError(
                f"{workload.path}: '{key}' does not divide evenly over {count} nodes; "
                "change it or --nodes."
            )
    return [workload.changed({divide: total // count}, nodes=count) for count in counts]


def scaling_table(runs: Sequence[Run]) -> pd.DataFrame:
    """Return a row for each run. Efficiency is throughput per node, over the smallest run's.

    A run whose ranks did not grow in step with its nodes has none.
    """
    import pandas as pd

    rows = []
    for run in runs:
        foms = {} if run.failure else run.foms
        sizes = run.manifest.workload.nodes, run.world_size
        figures = foms.get("step_time_s"), foms.get("samples_per_s")
        rows.append((*sizes, run.state, run.samples_per_step, *figures))
    table = pd.DataFrame(rows, columns=_COLUMNS).sort_values("nodes", ignore_index=True)
    table = table.astype(dict.fromkeys(_COLUMNS[3:], float))
    ranks_per_node = (table["ranks"] / table["nodes"]).where(table["samples_per_s"].notna())
    is_alike = ranks_per_node == ranks_per_node.bfill().iloc[0]
    per_node = (table["samples_per_s"] / table["nodes"]).where(is_alike)
    base = per_node.bfill().iloc[0]
    return table.assign(ideal_samples_per_s=base * table["nodes"], efficiency=per_node / base)


def scaling_kind(table: pd.DataFrame) -> Literal["weak", "strong", "mixed"] | None:
    """Weak keeps each rank's work in a step, strong keeps the whole job's. None if unknown."""
    known = table.dropna(subset="samples_per_step")
    if known["ranks"].nunique() < 2:
        return None

    def is_steady(counts: pd.Series) -> bool:
        # Counted samples differ a little, with the short batch that ends an epoch.
        return bool(counts.max() <= 1.1 * counts.min())

    if is_steady(known["samples_per_step"] / known["ranks"]):
        return "weak"
    return "strong" if is_steady(known["samples_per_step"]) else "mixed"
