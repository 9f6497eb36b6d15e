"""Read Omnistat's CSV exports, and the CSV logs of nvidia-smi, amd-smi and rocm-smi."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from leverbook.errors import InputError
from leverbook.telemetry.series import Floats, Series
from leverbook.telemetry.sources.cells import TIME_HEADING, LogSheet
from leverbook.telemetry.sources.names import look_up, named_series

_GPU_HEADINGS = ("index", "gpu", "device", "card", "gpu_id", "pci.bus_id", "uuid", "serial")
_HOST_HEADINGS = ("host", "hostname", "node")
_MODEL_HEADINGS = ("name", "gpu_name")
_ROWS_ABOVE_HEADER = 200


def read_sheet(text: str, path: Path, warnings: list[str]) -> list[Series]:
    """Read either kind of CSV; the rows around the time column's heading tell which it is."""
    sheet = LogSheet(text, path)
    for number, row in enumerate(sheet.rows[:_ROWS_ABOVE_HEADER]):
        column = next((i for i, cell in enumerate(row) if TIME_HEADING.fullmatch(cell)), None)
        if column is None:
            continue
        if any(look_up({"__name__": _heading(cell)}, column=True) for cell in row):
            series = list(_read_log(sheet, number, column))
        elif labels := _label_rows(sheet.rows[:number], column):
            series = list(_read_omnistat(sheet, labels, number, column))
        else:
            continue
        warnings += sheet.warnings
        return series
    raise InputError(
        f"{path}: has no header row with a 'timestamp' column and a known metric. Give a "
        "VictoriaMetrics export, the files of `omnistat-query --export`, or a log of "
        "`nvidia-smi --query-gpu=timestamp,index,... --format=csv` or `amd-smi metric --csv -w 1`."
    )


def _label_rows(rows: list[list[str]], column: int) -> dict[str, list[str]]:
    """Return Omnistat's header rows, from `metric` down, by the label that each holds."""
    labels: dict[str, list[str]] = {}
    for row in rows:
        label = _heading(row[column]) if column < len(row) else ""
        if labels or label == "metric":
            labels["__name__" if label == "metric" else label] = row
    return labels


def _read_omnistat(
    sheet: LogSheet, label_rows: dict[str, list[str]], header: int, time_column: int
) -> Iterator[Series]:
    columns, times_s, _ = _body(sheet, header, time_column)
    sheet.refuse_rounded_times(times_s)
    for index, cells in enumerate(columns):
        labels = {label: row[index] for label, row in label_rows.items() if index < len(row)}
        if name := look_up(labels):
            yield named_series(labels, name, times_s, sheet.numbers(cells, labels["__name__"]))


def _read_log(sheet: LogSheet, header: int, time_column: int) -> Iterator[Series]:
    cells, times_s, zoneless = _body(sheet, header, time_column)
    columns = dict(zip(map(_heading, sheet.rows[header]), cells, strict=False))

    def first_of(headings: Sequence[str]) -> Sequence[str]:
        return next((columns[heading] for heading in headings if heading in columns), ())

    if not (gpus := first_of(_GPU_HEADINGS)):
        gpus = _places_in_cycle(times_s).astype(str).tolist()
        sheet.warnings.append(
            f"{sheet.path}: has no GPU column, so its rows were taken to cycle through "
            f"{len(set(gpus))} GPUs. Log 'index' too."
        )
    devices = pd.DataFrame({"gpu": gpus, "host": first_of(_HOST_HEADINGS) or ""})
    models = first_of(_MODEL_HEADINGS)
    readings = [
        (heading, name, sheet.numbers(column, heading))
        for heading, column in columns.items()
        if (name := look_up({"__name__": heading}, column=True))
    ]
    for (host, gpu), rows in devices.groupby(["host", "gpu"]).indices.items():
        if not gpu:
            continue
        device_times_s = times_s[rows]
        sheet.refuse_rounded_times(device_times_s)
        labels = {"instance": host, "gpu": re.sub(r"^(?i:card|gpu) ?(?=\d+$)", "", gpu)}
        labels["modelName"] = models[rows[0]] if models else ""
        for heading, name, values in readings:
            named = named_series(labels | {"__name__": heading}, name, device_times_s, values[rows])
            # rocm-smi's logs have an activity accumulator under amd-smi's name for utilization.
            if not (named.metric == "utilization_pct" and (values[rows] > 101).mean() > 0.5):
                yield replace(named, zoneless=zoneless)


def _body(
    sheet: LogSheet, header: int, time_column: int
) -> tuple[list[Sequence[str]], Floats, bool]:
    """Return the columns of the rows that have a time, those times, and if they lack a zone."""
    # amd-smi repeats its header at every tick.
    rows = [
        row
        for row in sheet.rows[header + 1 :]
        if len(row) > time_column and sum(map(bool, row)) > 1 and row != sheet.rows[header]
    ]
    if len(rows) > 1 and len(rows[-1]) < min(map(len, rows[-50:-1])):
        rows.pop()  # The logger was stopped in the middle of a line.
    if not rows:
        raise InputError(f"{sheet.path}: has a header and no samples; let the logger run longer.")
    times_s, zoneless = sheet.times([row[time_column] for row in rows])
    timed = ~np.isnan(times_s)
    if not timed.all():
        example = rows[int(timed.argmin())][time_column]
        sheet.warnings.append(
            f"{sheet.path}: rows without a time were skipped ({(~timed).sum()}; {example!r:.40})."
        )
        rows = [row for row, has_time in zip(rows, timed, strict=True) if has_time]
    width = max(map(len, sheet.rows[: header + 1]))
    if sum(any(row[width:]) for row in rows) > len(rows) / 2:
        raise InputError(
            f"{sheet.path}: has more cells in a row than headings, as when commas are also the "
            "decimal mark; save it with semicolons or decimal points."
        )
    return list(zip_longest(*rows, fillvalue="")), times_s[timed], zoneless


def _places_in_cycle(times_s: Floats) -> NDArray[np.int_]:
    """Number the GPUs of a log whose rows come in bursts, one for each GPU, then a pause."""
    rows = np.arange(len(times_s))
    steps = np.sort(np.abs(np.diff(times_s)))
    if not steps.any():
        return rows
    # The pause is the step in which the log spends most of its time, outages aside.
    usual = steps[: len(steps) - len(steps) // 100]
    pause_s = usual[np.searchsorted(usual.cumsum(), usual.sum() / 2)]
    starts = np.flatnonzero(np.abs(np.diff(times_s, prepend=-np.inf)) > pause_s / 2)
    gpus = np.bincount(np.diff(starts, append=len(rows))).argmax()
    if (starts % gpus == 0).mean() > 0.95:
        return rows % gpus
    return (rows - starts[np.searchsorted(starts, rows, side="right") - 1]) % gpus


def _heading(cell: str) -> str:
    return re.sub(r"_?[\[(][^\[(]*[\])]$", "", "_".join(cell.lower().split()))
