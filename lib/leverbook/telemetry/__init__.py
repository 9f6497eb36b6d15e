"""Telemetry, the second witness: what every GPU and host did over the whole job."""

from leverbook.telemetry.counters import measure_counters
from leverbook.telemetry.energy import measure_energy, start_up_note
from leverbook.telemetry.job import Telemetry
from leverbook.telemetry.kernels import dropped_kernels, top_kernels
from leverbook.telemetry.quality import data_warnings, find_gaps, find_outliers, missing_metrics
from leverbook.telemetry.reading import read_telemetry
from leverbook.telemetry.runs import TELEMETRY_FOMS, collected_in, run_foms
from leverbook.telemetry.usage import gpu_usage, host_usage, reported_figures, timeline

__all__ = [
    "TELEMETRY_FOMS",
    "Telemetry",
    "collected_in",
    "data_warnings",
    "dropped_kernels",
    "find_gaps",
    "find_outliers",
    "gpu_usage",
    "host_usage",
    "measure_counters",
    "measure_energy",
    "missing_metrics",
    "read_telemetry",
    "reported_figures",
    "run_foms",
    "start_up_note",
    "timeline",
    "top_kernels",
]
