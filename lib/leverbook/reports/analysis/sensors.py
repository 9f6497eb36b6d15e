"""The telemetry sections of an analysis. Each shows nothing where there is no telemetry."""

from __future__ import annotations

from collections.abc import Sequence

from leverbook.diagnosis import Sensors
from leverbook.reports import telemetry as report
from leverbook.reports.display import alert, say, show_chart, show_table
from leverbook.telemetry import missing_metrics, reported_figures, timeline

_WARNINGS_ON_TOP, _WARNINGS_SHOWN = 3, 20


def show_sensor_totals(sensors: Sensors) -> None:
    """Show telemetry's headline figures, and its first warnings."""
    if sensors.telemetry:
        report.show_totals(sensors.telemetry, sensors.gpus, sensors.energy, sensors.counters)
    alert(*sensors.warnings[:_WARNINGS_ON_TOP])


def show_gpu_sensors(sensors: Sensors, panels: Sequence[str]) -> None:
    """Show the source and its gaps, then a panel for each of the GPUs' metrics."""
    if not (sampled := sensors.telemetry):
        return
    say(report.describe_source(sampled, sensors.gpus), missing_metrics(sampled))
    alert(*sensors.warnings[_WARNINGS_ON_TOP:_WARNINGS_SHOWN])
    columns = {"name": "No samples from", "start": "From (UTC)", "seconds": "Seconds"}
    show_table(sensors.gaps, columns | {"never_resumed": "To the end"}, limit=8)
    outliers = sensors.tables["gpu_outliers"]
    timelines = {metric: timeline(sampled, metric) for metric in panels}
    show_chart(report.fleet_chart(sampled, timelines, outliers["name"]))
    report.show_outliers(outliers)
    show_chart(report.gpu_map(sensors.gpus, outliers))
    report.show_devices(sensors.gpus, "GPU")


def show_host_sensors(sensors: Sensors, panels: Sequence[str]) -> None:
    """Show a panel for each of the hosts' metrics, and the figures that the job posted."""
    if not (sampled := sensors.telemetry):
        return
    outliers = sensors.tables["host_outliers"]
    timelines = {metric: timeline(sampled, metric) for metric in panels}
    show_chart(report.fleet_chart(sampled, timelines, outliers["name"]))
    report.show_outliers(outliers)
    report.show_devices(sensors.hosts, "host")
    columns = {"name": "Posted by the job", "values": "Values", "median": "Median"}
    show_table(reported_figures(sampled), columns)


def show_sensor_energy(sensors: Sensors) -> None:
    """Show the energy that the GPUs used."""
    if sensors.telemetry:
        report.show_energy(sensors.telemetry, sensors.energy)


def show_sensor_counters(sensors: Sensors) -> None:
    """Show the hardware counters, and the kernels that Omnistat traced."""
    if not sensors.telemetry:
        return
    report.show_counters(sensors.counters)
    columns: dict[str, str | tuple[str, str]] = {"kernel": "Kernel, from Omnistat's trace"}
    columns |= {"gpu_s": "Seconds, all GPUs", "share": ("Share", ".1%")}
    columns |= {"calls": ("Calls", ",.0f"), "mean_us": "Mean µs"}
    show_table(sensors.kernels, columns, limit=10)


def show_agreement(sensors: Sensors) -> None:
    """Show where the traces and the telemetry agree, window by window."""
    if correlation := sensors.correlation:
        report.show_statements(sensors.statements)
        say(*correlation.notes)
        show_chart(report.correlation_chart(correlation.table))
        report.show_windows(correlation.table)
