"""Read a telemetry file, or a folder of them, telling each format by its content."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from isal import isal_zlib

from leverbook.errors import InputError
from leverbook.files import decode_text, read_text
from leverbook.hardware import AmdSmiError, parse_devices
from leverbook.telemetry.series import Series
from leverbook.telemetry.sources.csv_files import read_csv
from leverbook.telemetry.sources.exports import (
    EXPOSED_SAMPLE,
    read_exposition,
    read_json_lines,
    read_query_result,
)
from leverbook.telemetry.sources.hosts import name_hosts
from leverbook.telemetry.sources.names import UNNAMED_HOST
from leverbook.telemetry.sources.proc import read_proc
from leverbook.telemetry.sources.unpacking import unpacked, unpacked_bytes
from leverbook.text.gunzip import GZIP_MARK

# Both count a gzipped file unpacked. JSON lines are read one by one, and all else whole.
MAX_EXPORT_BYTES = 2 * 2**30
MAX_LOG_BYTES = 512 * 2**20

_DATA_FILE = re.compile(r"[^.].*\.(csv|tsv|jsonl|ndjson|prom)(\.gz)?", re.IGNORECASE)
# Read only in a folder that has none of the above, since most such files are something else.
_TEXT_FILE = re.compile(r"[^.].*\.(log|txt|out|dmon)(\.gz)?", re.IGNORECASE)
_HOST_IN_NAME = re.compile(r"(.+)\.(nvidia|amd)-smi\.csv")
_HEAD_BYTES = 65_536
_MAX_LIST_BYTES = 2**20


def read_series(path: Path, warnings: list[str]) -> list[Series]:
    """Read a file or a folder of files, adding to `warnings` what had to be skipped."""
    read = _read_folder if path.is_dir() else _read_file
    return name_hosts(read(path, warnings), warnings)


def _read_file(path: Path, warnings: list[str]) -> list[Series]:
    """Return the series in one file that hold at least a sample."""
    try:
        with io.BufferedReader(io.FileIO(path), 2**20) as file:
            is_gzip = file.peek(2)[:2] == GZIP_MARK
            size = unpacked_bytes(path, MAX_EXPORT_BYTES) if is_gzip else path.stat().st_size
            _check_size(path, size, MAX_EXPORT_BYTES)
            stream = unpacked(file, path, warnings) if is_gzip else file
            series = [s for s in _parse(stream, size, path, warnings) if len(s.values)]
    except (OSError, EOFError, isal_zlib.error) as error:  # type: ignore[misc]
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be read ({cause}); check or copy it again.") from None
    if not series:
        raise InputError(
            f"{path}: has no samples of any metric that Leverbook knows; export those of "
            "Omnistat, DCGM or AMD's device-metrics-exporter."
        )
    named = _HOST_IN_NAME.fullmatch(path.name)
    return _on_host(_with_addresses(series, path), named[1]) if named else series


def _with_addresses(series: list[Series], log: Path) -> list[Series]:
    """amd-smi's log has no PCI addresses, so our sampler saves `amd-smi list` beside it."""
    try:
        devices = parse_devices(read_text(log.with_suffix(".list.json"), _MAX_LIST_BYTES))
    except (InputError, AmdSmiError):
        return series
    cards = {str(device.index): device.card or "" for device in devices}
    return [replace(s, identity=s.identity._replace(pci=cards.get(s.gpu, ""))) for s in series]


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"{path}: holds over {limit / 2**20:,g} MiB, the limit for this kind of telemetry; "
            "export one job, fewer metrics or a shorter time."
        )


def _parse(stream: IO[bytes], size: int, path: Path, warnings: list[str]) -> Iterator[Series]:
    head = stream.read(_HEAD_BYTES)
    start = decode_text(head).lstrip()
    if not start:
        raise InputError(f"{path}: is empty; collect or export it again.")
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path}: is a workbook or an archive; save it as CSV, or unpack it.")
    if re.match(r"('CTRL'.*\s+)?\[\s*\{", start):
        raise InputError(
            f"{path}: is a JSON array; give an export with one series a line, or have the SMI "
            "tool write CSV."
        )
    is_answer = re.match(r'\{\s*"(status|data)"', start)
    if start.startswith("{") and not is_answer:
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            lines = iter(decode_text(head + stream.read()).encode().splitlines(keepends=True))
        else:
            lines = _lines(head.removeprefix(codecs.BOM_UTF8), stream)
        is_sampler = start.startswith('{"format"')
        return read_proc(lines, path) if is_sampler else read_json_lines(lines, path, warnings)
    _check_size(path, size, MAX_LOG_BYTES)
    text = decode_text(head + stream.read())
    if is_answer:
        return read_query_result(text, path)
    samples = [line.strip() for line in start.splitlines()[:200] if line[:1] not in ("", "#")]
    if samples and sum(bool(EXPOSED_SAMPLE.match(line)) for line in samples) > len(samples) / 2:
        return read_exposition(text, path, warnings)
    return iter(read_csv(text, path, warnings))


def _lines(head: bytes, stream: IO[bytes]) -> Iterator[bytes]:
    yield from (head + stream.readline()).splitlines(keepends=True)
    yield from stream


def _read_folder(folder: Path, warnings: list[str]) -> list[Series]:
    """Read the data files in a folder and one level down. A bad one among good ones is skipped."""
    found = sorted([*folder.glob("*"), *folder.glob("*/*")])
    found = [path for path in found if path.is_file()]
    paths = [path for path in found if _DATA_FILE.fullmatch(path.name)]
    by_file, refusals = {}, []
    for path in paths or [path for path in found if _TEXT_FILE.fullmatch(path.name)]:
        try:
            by_file[path] = _read_file(path, warnings)
        except InputError as error:
            refusals.append(error)
    if paths and not by_file:
        raise refusals[0]
    if not by_file:
        raise InputError(
            f"{folder}: holds no .jsonl, .csv or .prom files and is not a VictoriaMetrics "
            "database; check the path."
        )
    warnings += [f"Skipped {refusal}" for refusal in refusals]
    if not _logs_collide(by_file):
        return [series for of_file in by_file.values() for series in of_file]
    warnings.append(f"{folder}: its logs name no host, so each is named after its file or folder.")
    return [
        series
        for path, of_file in by_file.items()
        for series in _on_host(of_file, path.stem if path.parent == folder else path.parent.name)
    ]


def _logs_collide(by_file: dict[Path, list[Series]]) -> bool:
    """Tell if two logs without a host read one sensor at one time, so are of different hosts."""
    spans: dict[tuple[str, str], list[tuple[Path, float, float]]] = {}
    for path, of_file in by_file.items():
        for series in of_file:
            if series.host == UNNAMED_HOST:
                start, end = series.times_s.min(), series.times_s.max()
                others = spans.setdefault((series.metric, series.gpu), [])
                if any(file != path and start < b and a < end for file, a, b in others):
                    return True
                others.append((path, start, end))
    return False


def _on_host(series: list[Series], host: str) -> list[Series]:
    return [
        replace(s, host=s.host.replace(UNNAMED_HOST, host))
        if s.host.partition("#")[0] == UNNAMED_HOST
        else s
        for s in series
    ]
