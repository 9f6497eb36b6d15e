"""Turn what the SMI tools print for a terminal, or in a shell loop, into CSV with a time column."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from leverbook.errors import InputError
from leverbook.telemetry.sources.times import TIME_HEADING

_HEAD_CHARACTERS = 20_000
_DMON_HEADER = re.compile(r"^# ?(Date[ ,]+)?(Time[ ,]+)?gpu[ ,]+\w", re.MULTILINE)
_MONITOR_HEADER = re.compile(r"^ *(TIMESTAMP +)?GPU +(XCP|POWER|GPU_T\w*|GFX\S*) ", re.MULTILINE)
_MONITOR_UNIT = re.compile(r" (W|°?C|MHz|%|[MG]B|Mb/s)(?!\S)")
_ROCM_SMI_ROW = re.compile(r"(.*?)[,\s]*\b((?:device|card\d+),.*)")
# `srun --label`, pdsh and clush put the task or the host before each line.
_LABELLED_HEADER = re.compile(r"^ *[\w.-]+: timestamp,", re.MULTILINE)
_TIME = re.compile(r"\d:\d\d:\d\d|^\d{10}")
# dmon's headings, under the names that `nvidia-smi --query-gpu` has for them.
_DMON_HEADINGS = {
    "gpu": "index",
    "pwr": "power.draw",
    "temp": "temperature.gpu",
    "gtemp": "temperature.gpu",
    "mtemp": "temperature.memory",
    "sm": "utilization.gpu",
    "mem": "utilization.memory",
    "mclk": "clocks.mem",
    "pclk": "clocks.gr",
    "fb": "memory.used",
    "tviol": "clocks_throttle_reasons.sw_thermal_slowdown",
    "sbecc": "ecc.errors.corrected.volatile.total",
    "dbecc": "ecc.errors.uncorrected.volatile.total",
}


def as_csv(text: str, path: Path, warnings: list[str]) -> str:
    """Return a log as CSV. Text in none of these forms is returned as it is."""
    text = text.replace("\xa0", " ")
    head = text[:_HEAD_CHARACTERS]
    if _LABELLED_HEADER.search(head):
        return "\n".join(_with_host_column(text))
    if _DMON_HEADER.search(head):
        return "\n".join(_dmon(text, path, warnings))
    if header := _MONITOR_HEADER.search(head):
        if not header[1]:
            raise InputError(
                f"{path}: is the output of `amd-smi monitor` without times; record it with "
                "`amd-smi monitor --csv --watch 1`."
            )
        return "\n".join(_amd_smi_monitor(text))
    cells = (cell.strip(' "') for cell in re.split("[,\r\n]", head))
    if re.search(r"\bdevice,", head) and not any(map(TIME_HEADING.fullmatch, cells)):
        return "\n".join(_rocm_smi_loop(text))
    return text


def _with_host_column(text: str) -> Iterator[str]:
    for label, row in re.findall(r"^ *([\w.-]+): (.*,.*)", text, re.MULTILINE):
        host = f"task{label}" if label.isdecimal() else label
        yield f"{'hostname' if row.startswith('timestamp,') else host},{row}"


def _dmon(text: str, path: Path, warnings: list[str]) -> Iterator[str]:
    headings: list[str] = []
    day, clock = datetime.fromtimestamp(path.stat().st_mtime, UTC).date(), ""
    for line in text.splitlines():
        cells = line.replace(",", " ").replace("#", " ").split()
        if _DMON_HEADER.match(line):
            headings = cells
            if "Time" not in headings:
                raise InputError(
                    f"{path}: is a log of `nvidia-smi dmon` without times; record it with "
                    "`nvidia-smi dmon -o DT`."
                )
            named = (_DMON_HEADINGS.get(cell, cell) for cell in cells[cells.index("gpu") :])
            yield ",".join(["timestamp", *named])
        elif headings and len(cells) == len(headings) and not line.startswith("#"):
            if "Date" in headings:
                date = re.sub(r"^(\d{4})(\d\d)", r"\1-\2-", cells.pop(0))
            else:
                day += timedelta(days=cells[0][:2] < clock[:2])
                date, clock = str(day), cells[0]
            yield f"{date} {','.join(cells)}"
    if clock:
        warnings.append(
            f"{path}: has no dates, so the file's own was used. To match the log with a trace, "
            "record it with `nvidia-smi dmon -o DT`."
        )


def _amd_smi_monitor(text: str) -> Iterator[str]:
    width = 0
    for line in text.splitlines():
        if _MONITOR_HEADER.match(line):
            cells = line.replace("VRAM_USAGE", "VRAM_USED(GB) VRAM_TOTAL(GB)").split()
            width = len(cells)
        else:
            cells = re.sub(r"(?<=\d)/ *(?=\d)", " ", _MONITOR_UNIT.sub("", line)).split()
        # The list of processes that can follow each table has other columns.
        if len(cells) == width:
            yield ",".join(cells)


def _rocm_smi_loop(text: str) -> Iterator[str]:
    """rocm-smi prints no time, so a script puts one before each line or above each table."""
    time = ""
    for line in text.splitlines():
        if row := _ROCM_SMI_ROW.match(line):
            time = row[1].strip("[]") or time
            if time:
                yield f"timestamp,{row[2]}" if row[2].startswith("device") else f'"{time}",{row[2]}'
        elif _TIME.search(line):
            time = line.strip("#=- \t")
