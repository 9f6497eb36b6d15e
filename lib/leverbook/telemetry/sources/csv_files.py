"""Read a CSV file: an export of Omnistat's, or the log of an SMI tool."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from leverbook.errors import InputError
from leverbook.telemetry.series import Series
from leverbook.telemetry.sources.names import look_up, named_series
from leverbook.telemetry.sources.smi_logs import is_log_header, plain_heading, read_log
from leverbook.telemetry.sources.terminal_logs import as_csv
from leverbook.telemetry.sources.times import TIME_HEADING, LogSheet

_ROWS_ABOVE_HEADER = 200
_Rows = list[list[str]]


def read_csv(text: str, path: Path, warnings: list[str]) -> list[Series]:
    """Read either kind of CSV; the rows around the time column's heading tell which it is."""
    sheet = LogSheet(as_csv(text, path, warnings), path)
    for number, row in enumerate(sheet.rows[:_ROWS_ABOVE_HEADER]):
        column = next((i for i, cell in enumerate(row) if TIME_HEADING.fullmatch(cell)), None)
        if column is None:
            continue
        if is_log_header(row):
            tables = _by_header(sheet.rows[number:], column).items()
            series = [s for top, rows in tables for s in read_log(sheet, list(top), rows, column)]
        elif labels := _label_rows(sheet.rows[:number], column):
            series = list(_read_omnistat(sheet, labels, number, column))
        else:
            continue
        warnings += dict.fromkeys(sheet.warnings)
        return series
    raise InputError(
        f"{path}: has no header row with a 'timestamp' column and a known metric. Give a "
        "VictoriaMetrics export, the files of `omnistat-query --export`, or a log of "
        "`nvidia-smi --query-gpu=timestamp,index,... --format=csv` or `amd-smi metric --csv -w 1`."
    )


def _by_header(rows: _Rows, time_column: int) -> dict[tuple[str, ...], _Rows]:
    """amd-smi repeats its header at every tick, with other columns when a reading fails."""
    header = tuple(rows[0])
    tables: dict[tuple[str, ...], _Rows] = {header: []}
    for row in rows[1:]:
        if row[time_column : time_column + 1] == [header[time_column]]:
            header = tuple(row)
        else:
            tables.setdefault(header, []).append(row)
    return {header: rows for header, rows in tables.items() if rows} or tables


def _label_rows(rows: _Rows, column: int) -> dict[str, list[str]]:
    """Return Omnistat's header rows, from `metric` down, by the label that each holds."""
    labels: dict[str, list[str]] = {}
    for row in rows:
        label = plain_heading(row[column]) if column < len(row) else ""
        if labels or label == "metric":
            labels["__name__" if label == "metric" else label] = row
    return labels


def _read_omnistat(
    sheet: LogSheet, label_rows: dict[str, list[str]], header: int, time_column: int
) -> Iterator[Series]:
    widest = max(sheet.rows[: header + 1], key=len)
    columns, times_s, _ = sheet.timed_columns(widest, sheet.rows[header + 1 :], time_column)
    sheet.refuse_rounded_times(times_s)
    for index, cells in enumerate(columns):
        labels = {label: row[index] for label, row in label_rows.items() if index < len(row)}
        if name := look_up(labels):
            yield named_series(labels, name, times_s, sheet.numbers(cells, labels["__name__"]))
