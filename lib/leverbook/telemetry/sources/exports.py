"""Read VictoriaMetrics' JSON lines, and Prometheus's query results and text format."""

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

# A series, its value and perhaps a time. OpenMetrics may add an exemplar.
EXPOSED_SAMPLE = re.compile(
    r"([a-zA-Z_:][\w:]*(?: *\{.*?\})?)[ \t]+([-+]?(?:[\d.][-+\d.eE]*|NaN|Inf))"
    r"(?:[ \t]+(\d+\.?\d*))?(?: # .*)?$"
)
# Epoch seconds stay below this until the year 5138; epoch milliseconds passed it in 1973.
LARGEST_EPOCH_S = 1e11


class _Line(msgspec.Struct):
    metric: dict[str, str]
    # Left unparsed until we know that the series is wanted.
    values: msgspec.Raw
    timestamps: msgspec.Raw


class _Result(msgspec.Struct):
    metric: dict[str, str]
    # A range gives `values` and an instant gives `value`.
    values: list[tuple[float, str]] = []
    value: tuple[float, str] | None = None


class _Results(msgspec.Struct):
    result: list[_Result]


class _Response(msgspec.Struct):
    data: _Results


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
            "/api/v1/export, which has one series a line. Have an SMI tool write CSV, not JSON."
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
    times = _numbers(raw)
    # An export has milliseconds, but a script that imitates one often writes seconds.
    return _checked(times if ((times >= 1e9) & (times < 1e10)).all() else times / 1000)


def _checked(times_s: Floats) -> Floats:
    if not ((times_s >= 0) & (times_s < LARGEST_EPOCH_S)).all():
        raise ValueError("its times are not counted from 1970")
    return times_s


def read_query_result(text: str, path: Path) -> Iterator[Series]:
    """Read a saved answer of /api/v1/query or /api/v1/query_range."""
    try:
        for result in msgspec.json.decode(text, type=_Response).data.result:
            pairs = [result.value] if result.value else result.values
            if pairs and (row := look_up(result.metric)):
                times_s, values = np.array(pairs, dtype=float).T
                yield named_series(result.metric, row, _checked(times_s), values)
    except (ValueError, msgspec.DecodeError) as error:
        raise InputError(
            f"{path}: is not the answer to a Prometheus query ({error}); save it again, or give "
            "the server's address."
        ) from None


def read_exposition(text: str, path: Path, warnings: list[str]) -> Iterator[Series]:
    """Read what an exporter serves at /metrics. Samples without a time take the file's."""
    from prometheus_client.parser import text_string_to_metric_families

    samples = defaultdict(list)
    for line in text.splitlines():
        if sample := EXPOSED_SAMPLE.match(line.strip()):
            samples[sample[1]].append((sample[3] or "nan", sample[2]))
    damaged, repeats = 0, False
    # The parser is slow, so it sees each series once and not each of its samples.
    for series, pairs in samples.items():
        try:
            [[parsed]] = [
                family.samples for family in text_string_to_metric_families(f"{series} 0")
            ]
            labels = parsed.labels | {"__name__": parsed.name}
            if row := look_up(labels):
                times, values = np.array(pairs, dtype=float).T
                repeats |= np.isnan(times).sum() > 1
                times = np.nan_to_num(times, nan=path.stat().st_mtime)
                # Prometheus counts milliseconds, and OpenMetrics seconds.
                times_s = _checked(np.where(times < LARGEST_EPOCH_S, times, times / 1000))
                yield named_series(labels, row, times_s, values)
        except (ValueError, IndexError):
            damaged += 1
    if damaged:
        warnings.append(f"{path}: damaged series were skipped ({damaged}).")
    if repeats:
        warnings.append(f"{path}: holds several scrapes without times; only the first was used.")
