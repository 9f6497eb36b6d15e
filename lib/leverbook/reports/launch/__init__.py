"""Showing a run, and a workload's scaling."""

from leverbook.reports.launch.charts import (
    efficiency_chart,
    epoch_loss_chart,
    loss_chart,
    step_chart,
    throughput_chart,
)
from leverbook.reports.launch.figures import (
    breakdown_tables,
    run_figures,
    show_breakdown,
    show_counting,
    show_spread,
)
from leverbook.reports.launch.job import (
    needs_postmortem,
    pace_warnings,
    run_result,
    show_failure,
    show_headline,
    show_job,
    show_losses,
    show_ranks,
    with_analysis,
)
from leverbook.reports.launch.summary import (
    SAMPLE,
    describe_job,
    explain_unknown,
    figure_tiles,
    run_points,
    run_summary,
    scaling_summary,
    scaling_warnings,
)

__all__ = [
    "SAMPLE",
    "breakdown_tables",
    "describe_job",
    "efficiency_chart",
    "epoch_loss_chart",
    "explain_unknown",
    "figure_tiles",
    "loss_chart",
    "needs_postmortem",
    "pace_warnings",
    "run_figures",
    "run_points",
    "run_result",
    "run_summary",
    "scaling_summary",
    "scaling_warnings",
    "show_breakdown",
    "show_counting",
    "show_failure",
    "show_headline",
    "show_job",
    "show_losses",
    "show_ranks",
    "show_spread",
    "step_chart",
    "throughput_chart",
    "with_analysis",
]
