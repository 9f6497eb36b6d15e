"""Read one partition's figures from the JSON that its benchmark wrote, or from its log."""

from __future__ import annotations

import io
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leverbook.files import decode_text
from leverbook.hardware.partitions.commands import ModeError

LOG = "benchmark.log"
# By preference, with their units: those of vLLM's and SGLang's benchmarks, then a plain one.
THROUGHPUT_UNITS = {
    "output_throughput": "output tokens/s",
    "total_token_throughput": "tokens/s",
    "total_throughput": "tokens/s",
    "tokens_per_second": "tokens/s",
    "request_throughput": "requests/s",
    "throughput": "per second",
}
_LATENCY_FIELDS = ("mean_e2el_ms", "mean_e2e_latency_ms", "e2el_mean_ms", "latency_ms")
# The table that both of them print.
_PRINTED = {
    "output_throughput": r"Output token throughput \(tok/s\):\s*(\S+)",
    "total_token_throughput": r"Total [Tt]oken throughput \(tok/s\):\s*(\S+)",
    "request_throughput": r"Request throughput \(req/s\):\s*(\S+)",
    "latency_ms": r"Mean (?:E2EL|E2E Latency) \(ms\):\s*(\S+)",
    "failed": r"Failed requests:\s*(\d+)",
}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
# A larger JSON file is something else, such as a trace. Of a longer log, the end is read.
MAX_RESULT_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Reading:
    throughputs: dict[str, float]
    latency_ms: float | None


def read_partition(
    folder: Path, throughput_pattern: str | None = None, latency_pattern: str | None = None
) -> Reading:
    """Return the figures in a partition's folder. A pattern outranks every other source."""
    documents = {} if throughput_pattern else _documents(folder)
    if throughput_pattern:
        fields = _search_log(folder, {"throughput": throughput_pattern})
    else:
        fields = _from_json(documents) or _search_log(folder, _PRINTED)
    if latency_pattern:
        fields = {name: value for name, value in fields.items() if name not in _LATENCY_FIELDS}
        fields |= _search_log(folder, {"latency_ms": latency_pattern})
    # A figure that we can do without, such as a latency of NaN, is unknown and costs no mode.
    needed = {"failed", next((name for name in THROUGHPUT_UNITS if name in fields), None)}
    figures = {}
    for name, value in fields.items():
        if (number := _number(name, value)) is not None:
            figures[name] = number
        elif name in needed or (latency_pattern and name == "latency_ms"):
            raise ModeError(f"reported {value!r:.40} as its {name}, which is not a usable number")
    if figures.get("failed"):
        raise ModeError(f"reported {figures['failed']:g} failed requests")
    if throughputs := {name: figures[name] for name in THROUGHPUT_UNITS if figures.get(name)}:
        return Reading(throughputs, next(filter(None, map(figures.get, _LATENCY_FIELDS)), None))
    if figures.keys() & THROUGHPUT_UNITS.keys():
        raise ModeError("reported a throughput of zero")
    if throughput_pattern:
        raise ModeError("printed nothing that matches --throughput-pattern")
    if broken := [name for name, document in documents.items() if document is None]:
        raise ModeError(f"left {broken[0]}, which is not valid JSON")
    raise ModeError(
        'left no result; write JSON with a "throughput" into {output_dir}, or give '
        "--throughput-pattern"
    )


def _documents(folder: Path) -> dict[str, Any]:
    """Return the JSON files under a folder by name: None for one that does not parse."""
    return {
        str(path.relative_to(folder)): _last_document(decode_text(path.read_bytes()))
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in (".json", ".jsonl") and path.is_file()
        if path.stat().st_size <= MAX_RESULT_BYTES
    }


def _from_json(documents: dict[str, Any]) -> dict[str, Any]:
    results = {name: found for name, d in documents.items() if (found := _known_fields(d))}
    first = next(iter(results.values()), {})
    if any(fields != first for fields in results.values()):
        raise ModeError(f"left results that differ ({', '.join(results)}); write only one")
    return first


def _last_document(text: str) -> Any:
    """SGLang appends a line for each run."""
    for candidate in (text, text.strip().rpartition("\n")[2]):
        with suppress(ValueError, RecursionError):
            document = json.loads(candidate)
            return document[0] if isinstance(document, list) and len(document) == 1 else document
    return None


def _known_fields(document: Any) -> dict[str, Any]:
    """Take the fields that we know from the top, or from the one section that has a throughput."""
    if not isinstance(document, dict):
        return {}
    fields = _scalars(document)
    if fields.keys() & THROUGHPUT_UNITS.keys():
        return fields
    sections = [_scalars(value) for value in document.values() if isinstance(value, dict)]
    results = [section for section in sections if section.keys() & THROUGHPUT_UNITS.keys()]
    return fields | results[0] if len(results) == 1 else {}


def _scalars(section: dict[str, Any]) -> dict[str, Any]:
    names = (*THROUGHPUT_UNITS, *_LATENCY_FIELDS, "failed")
    return {n: section[n] for n in names if not isinstance(section.get(n), dict | list | None)}


def _search_log(folder: Path, patterns: dict[str, str]) -> dict[str, Any]:
    """Return the last match of each pattern."""
    compiled = {name: re.compile(pattern) for name, pattern in patterns.items()}
    found = {}
    with (folder / LOG).open("rb") as file:
        file.seek(max(0, file.seek(0, io.SEEK_END) - MAX_RESULT_BYTES))
        log = io.TextIOWrapper(file, encoding="utf-8", errors="replace")
        for line in log:
            plain = _COLOUR.sub("", line)
            for name, pattern in compiled.items():
                if numbers := list(filter(None, pattern.findall(plain))):
                    found[name] = numbers[-1]
    return found


def _number(name: str, value: Any) -> float | None:
    if name == "failed" and isinstance(value, bool):
        return float(value)
    text = str(value).strip()
    with suppress(ValueError):
        number = float(text.replace(",", "") if _GROUPED.fullmatch(text) else text)
        if math.isfinite(number) and number >= 0:
            return number
    return None
