"""The byte-level readers and their repairs: all that the analysis shares with its recheck."""

from leverbook.traces.raw.formats import FORMATS, Format, files_of, format_of, read_records
from leverbook.traces.raw.formats.records import GPU_ROLES, GpuInfo, Records, Table
from leverbook.traces.raw.scan import NotATrace, Scan
from leverbook.traces.raw.times import NO_TIME, durations_to_ns, lost_times, overruns, to_ns

__all__ = [
    "FORMATS",
    "GPU_ROLES",
    "NO_TIME",
    "Format",
    "GpuInfo",
    "NotATrace",
    "Records",
    "Scan",
    "Table",
    "durations_to_ns",
    "files_of",
    "format_of",
    "lost_times",
    "overruns",
    "read_records",
    "to_ns",
]
