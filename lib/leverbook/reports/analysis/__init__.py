"""Charts and sentences about traces."""

from leverbook.diagnosis import describe_coverage
from leverbook.reports.analysis.breakdowns import show_breakdowns, show_kernels
from leverbook.reports.analysis.counters import describe_measured, show_measured
from leverbook.reports.analysis.sections import show_idle, show_ops, show_steps, show_timeline
from leverbook.reports.analysis.sensors import (
    show_agreement,
    show_gpu_sensors,
    show_host_sensors,
    show_sensor_counters,
    show_sensor_energy,
    show_sensor_totals,
)
from leverbook.reports.analysis.sentences import (
    describe_launches,
    describe_peak,
    describe_steps,
    show_overview,
)
from leverbook.reports.analysis.step_timeline import show_step_timeline, timeline_chart
from leverbook.reports.analysis.tables import (
    filled_columns,
    show_run_platform,
    show_warnings,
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
    "describe_measured",
    "describe_peak",
    "describe_steps",
    "filled_columns",
    "lateness_chart",
    "memory_chart",
    "rank_chart",
    "roofline_chart",
    "show_agreement",
    "show_breakdowns",
    "show_gpu_sensors",
    "show_host_sensors",
    "show_idle",
    "show_kernels",
    "show_measured",
    "show_ops",
    "show_overview",
    "show_run_platform",
    "show_sensor_counters",
    "show_sensor_energy",
    "show_sensor_totals",
    "show_step_timeline",
    "show_steps",
    "show_timeline",
    "show_warnings",
    "step_chart",
    "strip_chart",
    "timeline_chart",
    "with_labels",
]
