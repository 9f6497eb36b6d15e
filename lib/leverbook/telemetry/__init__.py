"""Telemetry, the second witness: what every GPU and host did over the whole job."""

from leverbook.telemetry.counters import Counters, counter_rates, measure_counters
from leverbook.telemetry.energy import Energy, measure_energy, start_up_note
from leverbook.telemetry.job import Telemetry, find_host
from leverbook.telemetry.kernels import dropped_kernels, top_kernels
from leverbook.telemetry.quality import data_warnings, find_gaps, find_outliers, missing_metrics
from leverbook.telemetry.reading import read_telemetry
from leverbook.telemetry.run_folder import TELEMETRY_FOMS, collected_in, run_foms
from leverbook.telemetry.series import Device, Floats, Window, device_name, listing, short_host
from leverbook.telemetry.synthetic import Exported, SyntheticJob, json_lines
from leverbook.telemetry.usage import gpu_usage, host_usage, levels, reported_figures, timeline

__all__ = [
    "TELEMETRY_FOMS",
    "Counters",
    "Device",
    "Energy",
    "Exported",
    "Floats",
    "SyntheticJob",
    "Telemetry",
    "Window",
    "collected_in",
    "counter_rates",
    "data_warnings",
    "device_name",
    "dropped_kernels",
    "find_gaps",
    "find_host",
    "find_outliers",
    "gpu_usage",
    "host_usage",
    "json_lines",
    "levels",
    "listing",
    "measure_counters",
    "measure_energy",
    "missing_metrics",
    "read_telemetry",
    "reported_figures",
    "run_foms",
    "short_host",
    "start_up_note",
    "timeline",
    "top_kernels",
]
