"""Read the CSV logs of nvidia-smi, amd-smi and rocm-smi: a row for each GPU and moment."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from leverbook.telemetry.series import Floats, Series, listing, short_host
from leverbook.telemetry.sources.hosts import numbered_host
from leverbook.telemetry.sources.names import Name, host_of, look_up, named_series
from leverbook.telemetry.sources.row_order import node_numbers, places_in_cycle
from leverbook.telemetry.sources.times import LogSheet
from leverbook.text.sheets import plain_cell

Columns = Mapping[str, Sequence[str]]
_Reading = tuple[str, tuple[int, Name], Floats]

# The columns that say whose a row is, by the label that an exporter would give the same fact.
_UUID = ("uuid", "gpu_uuid", "unique_id")
_PCI = ("pci.bus_id", "gpu_bus_id", "pci_bus", "pci_bus_id", "bdf", "gpu_bdf")
_SERIAL = ("serial", "gpu_serial", "serial_number")
_LABELS = {
    "gpu": ("index", "gpu_index", "gpu", "device", "card", "gpu_id", *_PCI, *_UUID, *_SERIAL),
    "instance": ("host", "hostname", "host_name", "node", "nodename", "node_name"),
    "gpu_partition_id": ("xcp", "partition_id"),
    "UUID": _UUID,
    "pci_bus_id": _PCI,
    "serial": _SERIAL,
}
_DESCRIPTIONS = {
    "modelName": ("name", "gpu_name", "card_series", "market_name"),
    "gpu_compute_partition_type": ("compute_partition", "accelerator_partition"),
}
# What a unit in a heading or a cell is worth, by the ending of our name for the metric. The SMI
# tools' MB and GB are binary.
_UNITS: dict[str, Mapping[str, float]] = {
    "_bytes": {"b": 1, "kb": 2**10, "kib": 2**10, "mb": 2**20, "mib": 2**20}
    | {"gb": 2**30, "gib": 2**30},
    "_w": {"uw": 1e-6, "mw": 1e-3, "w": 1, "kw": 1e3},
    "_j": {"uj": 1e-6, "mj": 1e-3, "j": 1, "kj": 1e3},
}
_UNIT_IN_HEADING = re.compile(r"_?[\[(]([^\[(]*)[\])]$")
# An unknown column with such a heading is pointed out, unless another one gave the figure.
_RESEMBLES = {
    "utilization_pct": "util(?!ization.(mem|enc|dec))|busy|load",
    "power_w": "(power|watt|pwr)(?!.*(limit|cap|manage))",
    "temperature_c": "temp(?!.*mem)",
}
# No GPU has this little memory in MiB, or this much in GiB.
_MEMORY_IN_GIB_BELOW = 1024


def plain_heading(cell: str) -> str:
    """Return a heading in lower case, without its unit, and with underscores for spaces."""
    return _UNIT_IN_HEADING.sub("", "_".join(cell.lower().split())).rstrip(":")


def is_log_header(row: Sequence[str]) -> bool:
    return any(look_up({"__name__": plain_heading(cell)}, column=True) for cell in row)


def read_log(
    sheet: LogSheet, header: list[str], rows: list[list[str]], time_column: int
) -> Iterator[Series]:
    """Read the rows under one header."""
    cells, times_s, zoneless = sheet.timed_columns(header, rows, time_column)
    columns = dict(zip(map(plain_heading, header), cells, strict=False))
    readings = _readings(sheet, dict(zip(header, cells, strict=False)))
    devices, descriptions = _labels(columns, _LABELS), _labels(columns, _DESCRIPTIONS)
    has_index = "gpu" in devices
    if has_index:
        indices = {cell: _index(cell) for cell in set(devices["gpu"])}
        devices["gpu"] = [indices[cell] for cell in devices["gpu"]]
    else:
        devices["gpu"] = places_in_cycle(times_s).astype(str).tolist()
        sheet.warnings.append(
            f"{sheet.path}: has no GPU column, so its rows were taken to cycle through "
            f"{len(set(devices['gpu']))} GPUs. Log 'index' too."
        )
    # nvidia-smi calls its column `index`.
    smi_order = not columns.keys().isdisjoint(("gpu", "device", "card"))
    telling = min(readings, key=lambda r: r[1][1].metric != "power_w", default=None)
    for places in pd.DataFrame(devices).groupby(list(devices), sort=False).indices.values():
        labels = {label: cells[places[0]] for label, cells in (devices | descriptions).items()}
        if not labels["gpu"] or not telling:
            continue
        sheet.refuse_rounded_times(times_s[places])
        nodes = np.zeros(len(places), int)
        if has_index and not labels.get("UUID"):
            levels = np.nan_to_num(telling[2][places], posinf=0, neginf=0)
            nodes = node_numbers(times_s[places], levels, sheet.path, sheet.warnings)
        for node in np.unique(nodes):
            own = places[nodes == node]
            host = numbered_host(short_host(host_of(labels)), node) if node else host_of(labels)
            for heading, name, values in readings:
                # rocm-smi's logs have an activity accumulator under amd-smi's name for utilization.
                if name[1].metric != "utilization_pct" or (values[own] > 101).mean() <= 0.5:
                    s = named_series(
                        labels | {"__name__": heading}, name, times_s[own], values[own]
                    )
                    identity = s.identity._replace(smi_order=smi_order)
                    yield replace(s, host=host, identity=identity, zoneless=zoneless)


def _index(cell: str) -> str:
    """Return `3` for `card3`, `GPU 3` or a spreadsheet's `3.0`. A UUID stays as it is."""
    number = re.fullmatch(r"(?:card|gpu)? ?(\d+)(?:[.,]0+)?", plain_cell(cell))
    return number[1] if number else cell


def _labels(columns: Columns, headings: Mapping[str, Sequence[str]]) -> dict[str, Sequence[str]]:
    found = {label: [h for h in names if h in columns] for label, names in headings.items()}
    return {label: columns[names[0]] for label, names in found.items() if names}


def _readings(sheet: LogSheet, columns: Columns) -> list[_Reading]:
    """Return each column that holds a known metric, with the scale that its unit calls for."""
    headings = set(map(plain_heading, columns))
    readings, unknown = [], []
    for written, cells in columns.items():
        heading = plain_heading(written)
        # `mem` is a temperature in `amd-smi metric`, and a percentage in `amd-smi monitor`.
        if heading == "mem" and not headings & {"edge", "hotspot"}:
            heading = "umc_activity"
        if not (row := look_up({"__name__": heading}, column=True)):
            unknown.append(written)
            continue
        preference, name = row
        if heading.endswith("clock_speed"):
            cells = [cell.strip("()") for cell in cells]
        name = name._replace(scale=_scale(name, written, cells))
        readings.append((heading, (preference, name), sheet.numbers(cells, heading)))
    missing = _RESEMBLES.keys() - {name.metric for _, (_, name), _ in readings}
    if unread := [h for h in unknown if any(re.search(_RESEMBLES[m], h.lower()) for m in missing)]:
        sheet.warnings.append(
            f"{sheet.path}: these columns are not known, and were left out: {listing(unread)}. "
            "Use the headings of nvidia-smi, amd-smi or rocm-smi."
        )
    return _memory_in_gib(readings)


def _scale(name: Name, heading: str, cells: Sequence[str]) -> float:
    units = next((units for end, units in _UNITS.items() if name.metric.endswith(end)), {})
    stated = [*_UNIT_IN_HEADING.findall(heading), *re.findall(r"\d ?([a-zA-Z]+)$", cells[0])]
    return next((units[unit.lower()] for unit in stated if unit.lower() in units), name.scale)


def _memory_in_gib(readings: list[_Reading]) -> list[_Reading]:
    """`amd-smi monitor` writes GB when it picks the columns itself, else MB, and says neither."""
    totals = (values[values > 0] for heading, _, values in readings if heading == "vram_total")
    if not any(len(total) and total.max() < _MEMORY_IN_GIB_BELOW for total in totals):
        return readings
    return [
        (
            h,
            (rank, name._replace(scale=2**30) if h in ("vram_used", "vram_total") else name),
            values,
        )
        for h, (rank, name), values in readings
    ]
