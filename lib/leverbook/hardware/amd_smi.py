"""Read what `amd-smi` prints, from ROCm 6.x or 7.x, as JSON or as text.

Its exit status proves nothing, so every function here judges the output itself. A row's index
holds only until some card is repartitioned, and means nothing to any other tool.
"""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]

MODES = ("SPX", "DPX", "TPX", "QPX", "CPX")
_IDLE = "No running processes detected"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_JSON_START = re.compile(r'^[ \t]*(\[\s*[{\]]|\{\s*["}])', re.MULTILINE)
_ADDRESS = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.[0-9a-f])?")
_SECTIONS = ("gpu_data", "current_partition", "memory_partition", "partition_profiles")
# amd-smi's MB and GB are binary.
_GIB = {"B": 2**-30, "KB": 2**-20, "MB": 2**-10, "GB": 1.0}


class AmdSmiError(ValueError):
    """amd-smi reported an error, or printed something that is not understood."""

    @property
    def status(self) -> str | None:
        return error_status(str(self))


@dataclass(frozen=True)
class Device:
    """A whole card or one partition. What the output does not say is None."""

    index: int
    card: str | None  # domain:bus:device, which the partitions of a card share
    name: str | None
    arch: str | None
    pci_id: str | None
    compute_units: int | None
    vram_gib: float | None  # the whole card's, even for a partition, in ROCm 6.3 to 6.4.0
    driver: str | None
    mode: str | None  # only partition 0 has it from ROCm 6.4.1
    memory_mode: str | None
    partition_id: int | None
    kfd_node: int | None


@dataclass(frozen=True)
class PartitionProfile:
    """A compute-partition mode that a card offers."""

    mode: str
    partitions: int | None
    memory_modes: tuple[str, ...]


def card_address(bdf: object) -> str | None:
    """Return `0000:c5:00` for `0000:C5:00.1` or `c5:00`; None for anything else."""
    match = _ADDRESS.fullmatch(str(bdf).strip().lower())
    return f"{int(match[1] or '0', 16):04x}:{match[2]}" if match else None


def error_status(text: str) -> str | None:
    """Return the failure that `text` names, such as `BUSY` or `NO_PERM`."""
    match = re.search(r"AMDSMI_STATUS_(?!SUCCESS)([A-Z_]+)", text)
    return match[1] if match else None


def output_tail(text: str) -> str:
    """Return the end of some output as one line, for a message."""
    return " ".join(_COLOUR.sub("", text).split())[-200:] or "no output"


def lookup(row: Any, *paths: str) -> Any:
    """Return the value at the first dotted path that has one. `N/A` at any level is None."""
    for path in paths:
        value = row
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value not in (None, "", "N/A"):
            return value
    return None


def quantity(value: Any) -> float | None:
    """Return the number in `{"value": 10, "unit": "W"}`, `"10 W"` or `10`; None for `N/A`."""
    value = value.get("value") if isinstance(value, dict) else value
    try:
        number = float(str(value).split()[0])
    except (ValueError, IndexError):
        return None
    return number if math.isfinite(number) else None


def parse_rows(text: str) -> list[Row]:
    """Return the rows of any reading command, with lower-case keys."""
    text = _COLOUR.sub("", text)
    if _JSON_START.search(text):
        return _json_rows(text)
    if rows := _indented_rows(text) or _table_rows(text):
        return rows
    raise AmdSmiError(output_tail(text))


def parse_devices(*texts: str) -> list[Device]:
    """Join outputs of `list`, `static` and `partition -c` that were taken together."""
    joined: dict[int, Row] = {}
    for text in texts:
        for row in parse_rows(text):
            if (index := _index(row)) is not None:
                known = {key: value for key, value in row.items() if value != "N/A"}
                joined[index] = known | joined.get(index, {})
    return [_device(index, row) for index, row in sorted(joined.items())]


def card_modes(devices: list[Device]) -> dict[str, str | None]:
    """Return each card's mode by its address: None if it reports none, or its rows disagree."""
    seen: dict[str, set[str]] = {}
    for device in devices:
        if device.card:
            seen.setdefault(device.card, set()).update(filter(None, [device.mode]))
    return {card: modes.pop() if len(modes) == 1 else None for card, modes in seen.items()}


def parse_version(text: str) -> dict[str, str | None]:
    """Return the versions of `tool`, `library`, `rocm` and `driver` from `version`."""
    if _JSON_START.search(text):
        row = next(iter(_json_rows(text)), {})
    else:
        pairs = re.findall(r"(\w[\w ]*): ([^|\n]*)", _COLOUR.sub("", text))
        row = {name.lower().replace(" ", "_"): value.strip() for name, value in pairs}
    return {
        "tool": lookup(row, "amdsmi_tool", "version"),
        "library": lookup(row, "amdsmi_library_version"),
        "rocm": lookup(row, "rocm_version"),
        "driver": lookup(row, "amdgpu_version"),
    }


def parse_power_w(text: str) -> dict[int, float | None]:
    """Return board power by index from `metric`. Only a card's first partition has it."""
    paths = ("power.socket_power", "power.current_socket_power", "power.average_socket_power")
    rows = {_index(row): row for row in parse_rows(text)}
    return {i: quantity(lookup(row, *paths)) for i, row in rows.items() if i is not None}


def parse_profiles(text: str) -> list[PartitionProfile]:
    """Return the modes in `partition -a` for one card: none without root."""
    profiles: dict[str, PartitionProfile] = {}
    for row in parse_rows(text):
        if mode := _mode(row.get("accelerator_type")):
            caps = tuple(re.findall(r"NPS\d+", str(row.get("memory_partition_caps"))))
            profiles.setdefault(
                mode, PartitionProfile(mode, _whole(row.get("num_partitions")), caps)
            )
    return list(profiles.values())


def parse_processes(text: str, indices: list[int]) -> dict[int, str]:
    """Return the names by pid of what `process --json` shows on the rows `indices`.

    Anything that is not plainly idle or a process is an error: it must not pass for idle.
    """
    if error_status(text) or not _JSON_START.search(text):
        raise AmdSmiError(output_tail(text))
    rows = _json_rows(text)
    if any(_index(row) is None for row in rows):
        raise AmdSmiError("a row has no GPU index")
    if absent := set(indices) - {_index(row) for row in rows}:
        raise AmdSmiError(f"it has no row for GPU {min(absent)}")
    processes = {}
    for row in (row for row in rows if _index(row) in indices):
        listed = row.get("process_list", row.get("process_info"))
        for entry in listed if isinstance(listed, list) else [listed]:
            info = entry.get("process_info", entry) if isinstance(entry, dict) else entry
            if info == _IDLE:
                continue
            if (pid := _whole(lookup(info, "pid"))) is None:
                raise AmdSmiError(f"GPU {_index(row)} lists {info!r:.80}, which is not a process")
            processes[pid] = str(lookup(info, "name") or "unnamed")
    return processes


def _json_rows(text: str) -> list[Row]:
    """Gather every JSON document, since warnings come before them and legends after."""
    rows, end = [], 0
    while start := _JSON_START.search(text, end):
        try:
            document, end = json.JSONDecoder().raw_decode(text, start.start(1))
        except (json.JSONDecodeError, RecursionError):
            raise AmdSmiError("its JSON is damaged or cut short") from None
        if isinstance(document, dict):
            sections = (document[key] for key in _SECTIONS if isinstance(document.get(key), list))
            document = next(sections, [document])
        rows += document
    for row in rows:
        if not isinstance(row, dict):
            raise AmdSmiError(f"{row!r:.80} is not a row")
        if "error" in row:
            raise AmdSmiError(" ".join(str(row["error"]).split()))
    return rows


def _indented_rows(text: str) -> list[Row]:
    rows: list[Row] = []
    parents: list[tuple[int, Row]] = []
    for indent, key, value in re.findall(r"^([ \t]*)(\w+):[ \t]*(.*?)\s*$", text, re.MULTILINE):
        if key == "GPU" and not indent:
            rows.append({"gpu": value})
            parents = [(0, rows[-1])]
        elif parents and indent:
            while parents[-1][0] >= len(indent):
                parents.pop()
            section: Row = {}
            parents[-1][1][key.lower()] = value or section
            parents.append((len(indent), section))
    return rows


def _table_rows(text: str) -> list[Row]:
    """Cut the first table at its header's columns, as continuation rows leave cells blank."""
    table = re.search(r"^(GPU_ID .*)\n((?:.*\S.*\n?)*)", text, re.MULTILINE)
    if not table:
        return []
    starts = {word[0].lower(): word.start() for word in re.finditer(r"\S+", table[1])}
    spans = list(zip(starts, starts.values(), [*list(starts.values())[1:], None], strict=True))
    lines = table[2].splitlines()
    return [{name: line[start:end].strip() for name, start, end in spans} for line in lines]


def _device(index: int, row: Row) -> Device:
    mode_keys = ("partition.accelerator_partition", "partition.compute_partition")
    return Device(
        index=index,
        card=card_address(lookup(row, "bdf", "bus.bdf")),
        name=lookup(row, "asic.market_name"),
        arch=lookup(row, "asic.target_graphics_version"),
        pci_id=lookup(row, "asic.device_id"),
        compute_units=_whole(lookup(row, "asic.num_compute_units")),
        vram_gib=_gib(lookup(row, "vram.size", "vram.vram_size_mb")),
        driver=lookup(row, "driver.version", "driver.driver_version"),
        mode=_mode(lookup(row, "accelerator_type", *mode_keys)),
        memory_mode=lookup(row, "memory", "partition.memory_partition", "current_memory_partition"),
        partition_id=_whole(
            str(lookup(row, "partition_id", "partition.partition_id")).split(",")[0]
        ),
        kfd_node=_whole(lookup(row, "node_id")),
    )


def _index(row: Row) -> int | None:
    return _whole(lookup(row, "gpu", "gpu_id"))


def _whole(value: Any) -> int | None:
    return int(str(value)) if str(value).strip().isdecimal() else None


def _mode(value: Any) -> str | None:
    mode = str(value).strip(" *").upper()
    return mode if mode in MODES else None


def _gib(size: Any) -> float | None:
    number = quantity(size)
    unit = size.get("unit") if isinstance(size, dict) else [*str(size).split(), "MB"][1]
    return number * _GIB[unit] if number and unit in _GIB else None
