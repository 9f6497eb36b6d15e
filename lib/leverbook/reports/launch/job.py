"""What the reports of `run` and `launch` say about the job itself, and how they end."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from leverbook.errors import Exit
from leverbook.reports.display import (
    alert,
    headline,
    say,
    show_chart,
    show_code,
    show_links,
    show_list,
    show_table,
    tiles,
)
from leverbook.reports.launch.charts import epoch_loss_chart, loss_chart
from leverbook.reports.launch.figures import measurement_fields
from leverbook.reports.launch.summary import (
    describe_job,
    explain_unknown,
    figure_tiles,
    run_points,
    run_summary,
    still_unknown,
)

if TYPE_CHECKING:
    from leverbook.runs import Run

# These say all there is to say, so a post-mortem would add nothing.
_EXPLAINED = ("interrupted", "cancelled", "hook", "no_gpu", "setup", "refused", "fault")


def pace_warnings(run: Run, few_steps: int, drift: float) -> list[str]:
    """Say if too few steps were timed, or if their two halves differ by more than `drift`."""
    if 0 < run.timed_steps < few_steps:
        return [f"Only {run.timed_steps} steps were timed; run longer for a steady figure."]
    steps = run.steps
    timed = steps[steps["phase"] == "timed"].groupby("step")["seconds"].max()
    if len(timed) < 2 * few_steps:
        return []
    ratio = timed.iloc[len(timed) // 2 :].mean() / timed.iloc[: len(timed) // 2].mean()
    if abs(ratio - 1) <= drift:
        return []
    return [
        f"The pace was not steady: the later timed steps took {ratio:.2f}× as long as the earlier "
        "ones. Time more steps, or allow more warm-up steps."
    ]


def show_failure(run: Run) -> None:
    """Show the end of the log that explains a failure, unless a post-mortem is to do that."""
    if run.failure and run.failure.excerpt and not needs_postmortem(run):
        show_code(run.failure.excerpt)


def show_losses(run: Run) -> None:
    """Draw the loss of each step, and of each epoch where the log gives that."""
    if run.source == "step timer" or run.epoch_losses.empty:
        show_chart(loss_chart(run.losses))
    show_chart(epoch_loss_chart(run.epoch_losses))


def show_ranks(run: Run) -> None:
    """Show each rank's node, GPU and pace, as far as they are known."""
    ranks = run.ranks
    columns: dict[str, Any] = {"rank": "Rank", "host": "Node", "gpu": "GPU", "gpu_name": "Model"}
    if run.source == "step timer":
        columns |= {"steps": "Steps", "step_time_s": ("Step time (s)", ".4g")}
    known = {name: look for name, look in columns.items() if ranks[name].notna().any()}
    if len(known) > 1 and (len(ranks) > 1 or "gpu_name" in known):
        show_table(ranks, known)


def show_job(run: Run) -> None:
    """Show the command, where and when it ran, its environment, and links to its files."""
    show_code(shlex.join(run.manifest.workload.command))
    show_table(describe_job(run), {"what": "", "value": ""})
    say(*run.manifest.notes)
    if environment := run.manifest.environment:
        lines = (f"{name}={value}" for name, value in environment.items())
        show_code("\n".join(lines), "The environment that the first rank saw")
    files = [*run.logs[:4], *run.folder.glob("job/*/batch.sh"), *run.folder.glob("workload.yaml")]
    names = ["manifest.json", *(str(path.relative_to(run.folder)) for path in files)]
    show_links({name: name for name in names})


def show_headline(
    run: Run, foms: Mapping[str, Any], warnings: Sequence[str], is_analyzed: bool = False
) -> None:
    """Show the run's figures or its failure, unless a post-mortem is to say that."""
    if needs_postmortem(run):
        return
    points = run_points(run)
    if is_analyzed:
        points = [point for point in points if "leverbook analyze" not in point[1]]
    if (workload := run.folder / "workload.yaml").exists() and is_measured(run):
        command = f"leverbook optimize {shlex.quote(str(workload))}"
        points.append(("To try changes and measure them:", f"`{command}`"))
    points.insert(0, ("Command:", f"`{shorten(shlex.join(run.manifest.workload.command), 300)}`"))
    headline(run_summary(run), points, "good" if is_measured(run) and not run.failure else "bad")
    if is_measured(run):
        tiles(figure_tiles(foms, run.ran_on_gpu))
    alert(*warnings)
    if is_measured(run):
        show_list("What could not be measured", explain_unknown(run, foms))


def with_analysis(
    summary: str, result: Mapping[str, Any], analysis: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Join a run's summary and result with its analysis. The timer's figures come first."""
    from leverbook.reports.findings import answer_sentence

    timed = {name: value for name, value in result["foms"].items() if value is not None}
    foms = {**result["foms"], **analysis["foms"], **timed}
    scraps = {**result["scraps"], "diagnosis": analysis["diagnosis"], **foms}
    joined = {**analysis, **result, "foms": foms, "scraps": scraps}
    return f"{summary}\n{answer_sentence(dict(analysis))}", joined


def is_measured(run: Run) -> bool:
    """Whether the run gave a step time or a throughput."""
    return bool(run.foms["step_time_s"] or run.foms["samples_per_s"])


def needs_postmortem(run: Run) -> bool:
    """Whether the ranks began, and then failed for a reason that their own records may show."""
    return bool(run.started and run.failure and run.failure.cause not in _EXPLAINED)


def run_result(run: Run, foms: Mapping[str, Any]) -> dict[str, Any]:
    """Return the exit code, the scraps and the fields that `Stage.finish` takes for a run."""
    code = Exit.DONE if is_measured(run) and not run.failure else Exit.BAD_ANSWER
    is_refused = run.failure and run.failure.cause in ("refused", "rejected")
    return {
        "exit_code": Exit.REFUSED if is_refused else code,
        "scraps": {"state": run.state, "job_id": run.job_id, **foms},
        "state": run.state,
        "job_id": run.job_id,
        "foms": dict(foms),
        "unknown": still_unknown(run, foms),
        **measurement_fields(run),
        "failure": run.failure,
        "nodes": run.nodes,
        "bad_nodes": run.manifest.bad_nodes,
    }
