"""The readers of profilers other than PyTorch's. A new format is a file and a row of `FORMATS`."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leverbook.errors import InputError
from leverbook.traces.raw.formats import (
    database,
    nsight,
    rocpd,
    rocprof_csv,
    rocprof_json,
    rpd,
    xla_json,
    xplane,
)
from leverbook.traces.raw.formats.records import Records, Table
from leverbook.traces.raw.formats.unpack import cut_off, read_head
from leverbook.traces.raw.scan import NotATrace


@dataclass(frozen=True)
class Format:
    """`recognises` takes a file's first bytes, or its open database if `is_database`."""

    name: str
    profiler: str
    recognises: Callable[[Any], Any]
    read: Callable[..., None]
    is_database: bool = False


def _is_nsight_report(head: bytes) -> bool:
    return head.startswith(b"NVIDIA Tegra Profiler Report")


# Where one recording was saved in several forms, the earlier here is read.
FORMATS = (
    Format("rocpd database", "rocprofv3", rocpd.is_rocpd, rocpd.read, is_database=True),
    Format("rocprofv3 JSON", "rocprofv3", rocprof_json.SIGN.match, rocprof_json.read),
    Format("rocprofv3 CSV", "rocprofv3", rocprof_csv.kind_of, rocprof_csv.read),
    Format("RPD database", "RPD", rpd.is_rpd, rpd.read, is_database=True),
    Format("SQLite export", "Nsight Systems", nsight.is_export, nsight.read, is_database=True),
    NSIGHT_REPORT := Format("report", "Nsight Systems", _is_nsight_report, nsight.read_report),
    Format("xplane.pb", "XLA", xplane.SIGN.match, xplane.read),
    Format("trace.json", "XLA", xla_json.SIGN.search, xla_json.read),
)
# The statistics of rocprofv3 and nsys, the old rocprof's results, and tables with a changed header.
_KERNEL_TABLE = re.compile(rb"[^{\[]{0,2000}(?:Kernel[_ ]?Name|TotalDurationNs|Total Time \(ns\))")
# What the readers raise when a value is not of the type or size that the format gives it.
_MISREAD = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def format_of(path: Path) -> Format | None:
    """Recognise a file by its content. None means a PyTorch trace, or nothing that is known."""
    head = read_head(path)
    if head.startswith(database.MAGIC):
        with database.open_database(path) as opened:
            if found := _first(opened, is_database=True):
                return found
        raise NotATrace(
            f"{path}: is a SQLite database, but not one of rocprofv3, RPD or Nsight Systems; "
            "if the old rocprof or nvprof wrote it, record again with rocprofv3 or nsys."
        )
    found = _first(head.removeprefix(codecs.BOM_UTF8), is_database=False)
    if found or path.suffix in (".nsys-rep", ".qdrep"):
        return found or NSIGHT_REPORT
    if path.suffix in (".pftrace", ".otf2") or _KERNEL_TABLE.match(head):
        raise NotATrace(
            f"{path}: is a summary, an edited table or a viewer's file, and not one that is read; "
            "give rocprofv3's results.db, results.json or kernel_trace.csv as it wrote them, or "
            "the .sqlite file of `nsys export`."
        )
    return None


def _first(sample: Any, is_database: bool) -> Format | None:
    return next((f for f in FORMATS if f.is_database == is_database and f.recognises(sample)), None)


def files_of(path: Path) -> list[Path]:
    """Return the other files that are read with this one."""
    if rocprof_csv.kind_of(read_head(path)) in ("kernels", "counters"):
        return list(rocprof_csv.other_files(path))
    return database.unmerged_logs(path)


def read_records(path: Path, file_format: Format) -> tuple[Records, dict[str, Table]]:
    """Decode a file, and return what describes it and the table of each role."""
    records = Records(path)
    try:
        if file_format.is_database:
            with database.open_database(path) as opened:
                file_format.read(records, opened)
        else:
            file_format.read(records)
        return records, records.tables()
    except InputError:
        raise
    except _MISREAD as error:
        sign = f"a value is not as {file_format.profiler} writes it: {str(error)[:80]}"
        raise cut_off(path, sign) from None
