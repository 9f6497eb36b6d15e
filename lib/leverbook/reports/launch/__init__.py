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
    show_headline,
    show_job,
    show_ranks,
    with_analysis,
)
from leverbook.reports.launch.summary import (
    describe_job,
    explain_unknown,
    figure_tiles,
    run_points,
    run_summary,
    scaling_summary,
)

__all__ = [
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
    "show_breakdown",
    "show_counting",
    "show_headline",
    "show_job",
    "show_ranks",
    "show_spread",
    "step_chart",
    "throughput_chart",
    "with_analysis",
]
