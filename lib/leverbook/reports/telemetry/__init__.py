"""Charts, tables and sentences about telemetry."""

from leverbook.reports.telemetry.charts import correlation_chart, fleet_chart, gpu_map
from leverbook.reports.telemetry.tables import (
    describe_source,
    show_counters,
    show_devices,
    show_energy,
    show_outliers,
    show_statements,
    show_totals,
    show_windows,
)

__all__ = [
    "correlation_chart",
    "describe_source",
    "fleet_chart",
    "gpu_map",
    "show_counters",
    "show_devices",
    "show_energy",
    "show_outliers",
    "show_statements",
    "show_totals",
    "show_windows",
]
