"""Charts and sentences about traces."""

from leverbook.reports.analysis.breakdowns import describe_coverage, show_breakdowns, show_kernels
from leverbook.reports.analysis.sentences import (
    describe_launches,
    describe_peak,
    describe_steps,
    show_overview,
)
from leverbook.reports.analysis.time_charts import (
    critical_path_chart,
    lateness_chart,
    memory_chart,
    rank_chart,
    step_chart,
    strip_chart,
    with_labels,
)
from leverbook.reports.analysis.work_charts import bar_chart, roofline_chart

__all__ = [
    "bar_chart",
    "critical_path_chart",
    "describe_coverage",
    "describe_launches",
    "describe_peak",
    "describe_steps",
    "lateness_chart",
    "memory_chart",
    "rank_chart",
    "roofline_chart",
    "show_breakdowns",
    "show_kernels",
    "show_overview",
    "step_chart",
    "strip_chart",
    "with_labels",
]
