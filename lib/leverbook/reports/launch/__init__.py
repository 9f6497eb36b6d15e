"""Showing a run, and a workload's scaling."""

from leverbook.reports.launch.charts import (
    efficiency_chart,
    epoch_loss_chart,
    loss_chart,
    step_chart,
    throughput_chart,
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
    "describe_job",
    "efficiency_chart",
    "epoch_loss_chart",
    "explain_unknown",
    "figure_tiles",
    "loss_chart",
    "run_points",
    "run_summary",
    "scaling_summary",
    "step_chart",
    "throughput_chart",
]
