"""Read VictoriaMetrics' JSON lines and Prometheus's text format."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np

from leverbook.errors import InputError
from leverbook.telemetry.series import Floats, Series
from leverbook.telemetry.sources.names import look_up, named_series

EXPOSED_SAMPLE = re.compile(r"^([a-zA-Z_:][\w:]*)(?:\{(.*)\})? +(\S+)(?: +([\d.]+))? *$")
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
# Epoch seconds stay below this until the year 5138; epoch milliseconds passed it in 1973.
LARGEST_EPOCH_S = 1e11


class _Line(msgspec.Struct):
    metric: dict[str, str]
    # Left unparsed until we know that the series is wanted.
    values: msgspec.Raw
    timestamps: msgspec.Raw


_decode_line = msgspec.json.Decoder(_Line).decode
_decode_numbers = msgspec.json.Decoder(list[float]).decode


def read_json_lines(lines: Iterable[bytes], path: Path, warnings: list[str]) -> Iterator[Series]:
    """Read the output of /api/v1/export. A damaged line is skipped, with a warning."""
    # A node's series share their timestamps, which are half of the file.
    parse_times = lru_cache(maxsize=2048)(_seconds)
    damaged, sound = [], 0
    for number, text in enumerate(lines, 1):
        if text.isspace():
            continue
        try:
            line = _decode_line(text)
            if row := look_up(line.metric):
                times_s, values = parse_times(bytes(line.timestamps)), _numbers(line.values)
                if len(times_s) != len(values):
                    raise ValueError("values and timestamps differ in number")
                yield named_series(line.metric, row, times_s, values)
            sound += 1
        except (ValueError, TypeError, msgspec.DecodeError) as error:
            damaged.append(f"line {number}: {error}")
    if damaged and not sound:
        raise InputError(
            f"{path}: is not a VictoriaMetrics export ({damaged[0]}); save the output of "
            "/api/v1/export, which has one series a line."
        )
    if damaged:
        warnings.append(f"{path}: damaged lines were skipped ({len(damaged)}; {damaged[0]}).")


def _numbers(raw: bytes | msgspec.Raw) -> Floats:
    try:
        numbers = _decode_numbers(raw)
    except msgspec.ValidationError:
        # Stale markers are exported as null, and infinities as text.
        return np.array(msgspec.json.decode(raw, type=list[float | str | None]), dtype=float)
    return np.fromiter(numbers, float, len(numbers))


def _seconds(raw: bytes) -> Floats:
    times_s = _numbers(raw) / 1000
    if not ((times_s >= 0) & (times_s < LARGEST_EPOCH_S)).all():
        raise ValueError("timestamps are not milliseconds since 1970")
    return times_s


def read_exposition(text: str, path: Path) -> Iterator[Series]:
    """Read what an exporter serves at /metrics. Samples without a time take the file's."""
    saved_s = path.stat().st_mtime
    samples = defaultdict(list)
    for line in text.splitlines():
        if sample := EXPOSED_SAMPLE.match(line.strip()):
            name, labels, value, stamp = sample.groups()
            try:
                time = float(stamp or saved_s)
                samples[name, labels or ""].append(
                    (time if time < LARGEST_EPOCH_S else time / 1000, float(value))
                )
            except ValueError:
                continue
    for (name, label_text), pairs in samples.items():
        labels = {key: re.sub(r"\\(.)", r"\1", value) for key, value in _LABEL.findall(label_text)}
        labels["__name__"] = name
        if row := look_up(labels):
            yield named_series(labels, row, *np.array(pairs).T)
