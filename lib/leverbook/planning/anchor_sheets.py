"""Read a CSV table of measured runs, under the headings that people give its columns."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

import pandas as pd

from leverbook.errors import InputError
from leverbook.files import read_text
from leverbook.planning.job import Job
from leverbook.planning.tables import COLUMNS, FRACTIONAL
from leverbook.text.sheets import Sheet, has_decimal_comma, plain_cell

MAX_ANCHOR_BYTES = 8 * 2**20
MAX_ANCHOR_ROWS = 10_000
MEASURED = ("status", "step_time_s", "peak_mem_gb")

# Headings in lower case and without their unit, spaces or punctuation.
_SPELLINGS = {
    "step_time_s": r"(avg|mean|median)?((step|iter(ation)?)time"
    r"|(elapsed)?time(per)?(step|iter(ation)?))",
    "peak_mem_gb": r"(peak|max)(gpu)?(reserved|mem|memory)(reserved)?|mem|memory",
    "status": r"result|outcome",
    "tokens_per_s_per_gpu": r"tok(ens)?(per)?(s|sec|second)(per)?gpu|tgs",
    "gpus": r"(n|num|numberof|total)gpus?|gpucount|worldsize|(num)?devices",
    "nodes": r"(n|num|numberof)?nodes",
    "gpu": r"gpu(type|name|model)|device|accelerator",
    "gbs": r"globalbatch(size)?|globalbs",
    "mbs": r"microbatch(size)?|microbs|perdevice(train)?batchsize",
    "microbatches": r"nummicrobatches|grad(ient)?acc(um|umulation)?(steps)?",
    "seq_len": r"seq(uence)?(len|length)?|contextlength",
    "tp": r"(tp|tensor(model)?parallel(ism)?)(size|degree)?",
    "pp": r"(pp|pipeline(model)?parallel(ism)?)(size|degree)?",
    "cp": r"(cp|contextparallel(ism)?)(size|degree)?",
    "ep": r"(ep|expert(model)?parallel(ism)?)(size|degree)?",
    "dp": r"(dp|dataparallel(ism)?)(size|degree)?",
    "vpp": r"vp|virtualpipeline(model)?(parallel)?(size|stages)?",
    "sp": r"sequenceparallel(ism)?",
    "zero": r"zero(stage|level)",
    "recompute": r"recomputation|recomputegranularity|(activation|gradient)checkpointing",
    "precision": r"dtype",
    "layers": r"(n|num|numhidden)layers",
    "hidden": r"hiddensize",
    "ffn": r"ffnhiddensize|intermediatesize",
    "heads": r"(n|num|numattention)heads",
    "kv_heads": r"numkeyvalueheads|numquerygroups",
    "vocab": r"vocabsize",
    "experts": r"numexperts",
}
_SECONDS = {"ms": 1e-3, "msec": 1e-3, "milliseconds": 1e-3, "min": 60.0, "minutes": 60.0}
_SECONDS |= dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0)
# Tools print GiB and call it GB.
_GIB = {"gb": 1.0, "gib": 1.0, "mb": 2**-10, "mib": 2**-10, "bytes": 2**-30}
_UNITS = {"step_time_s": _SECONDS, "peak_mem_gb": _GIB}
_WORDS = {
    "status": {"ok": "success|succeeded|completed|done", "oom": "out.of.memory|cuda oom|hip oom"},
    "recompute": {"none": "no|false|off|0", "full": "yes|true|on|1"},
    "zero": {"3": "fsdp2?|zero-?3", "2": "zero-?2", "1": "zero-?1", "0": "ddp|none"},
}
_SUMMARY = re.compile(r"(grand |sub)?totals?\b.{0,20}|(sum|average|avg|mean|median):?")


def read_sheet(path: Path, job: Job, warnings: list[str]) -> pd.DataFrame:
    """Return the rows as runs. What they leave out of the model, GPUs or batch is the job's."""
    sheet = Sheet(read_text(path, MAX_ANCHOR_BYTES), path, _is_measurement)
    top = next((n for n, row in enumerate(sheet.rows) if any(map(_is_measurement, row))), None)
    if top is None:
        raise InputError(
            f"{path}: has no column step_time_s, peak_mem_gb or status; give a CSV table of runs, "
            "a run folder or a layer benchmark."
        )
    header, lines = sheet.rows[top], _run_lines(sheet, top, warnings)
    columns = _columns(path, header)
    used = {place for place, _ in columns.values()}
    unused = [
        repr(heading[:40]) if heading else f"number {place + 1}"
        for place, heading in enumerate(header)
        if place not in used and any(row[place] for row in lines.values())
    ]
    if unused:
        warnings.append(f"{path}: these columns are not used: {', '.join(unused)}.")
    cells = {
        name: _values(sheet, name, header[place], [row[place] for row in lines.values()], scale)
        for name, (place, scale) in columns.items()
    }
    rows = []
    for index, number in enumerate(lines):
        given = {name: values[index] for name, values in cells.items() if values[index] != ""}
        rows.append(_run(given, job) | {"source": f"{path}, row {number}"})
    table = pd.DataFrame(rows)
    return table.reindex(columns=list(dict.fromkeys([*table, *MEASURED])))


def _column(heading: str) -> tuple[str, float] | None:
    """Return the column that a heading means, and the factor that its unit brings."""
    text = re.sub(r"[^a-z0-9]", "", plain_cell(heading[:80]).replace("#", "num"))
    for name in (*COLUMNS, *MEASURED):
        if text == name.replace("_", ""):
            return name, 1
    for name, pattern in _SPELLINGS.items():
        for unit, scale in {"": 1.0, **_UNITS.get(name, {})}.items():
            if re.fullmatch(f"({pattern})" + f"(in)?{unit}" * bool(unit), text):
                return name, scale
            if unit and name == "step_time_s" and re.fullmatch(f"{unit}(per)?(step|it(er)?)", text):
                return name, scale
    return None


def _is_measurement(heading: str) -> bool:
    # Most cells are numbers, which need no second look.
    column = _column(heading) if any(map(str.isalpha, heading[:80])) else None
    return column is not None and column[0] in (*MEASURED, "tokens_per_s_per_gpu")


def _columns(path: Path, header: list[str]) -> dict[str, tuple[int, float]]:
    columns: dict[str, tuple[int, float]] = {}
    for place, heading in enumerate(header):
        # In a copy of a plan's own table, this is the estimate and no measurement.
        is_estimate = heading == "memory_gb" and "memory_high_gb" in header
        if not is_estimate and (column := _column(heading)):
            name, scale = column
            if name in columns:
                raise InputError(
                    f"{path}: the columns '{header[columns[name][0]]}' and '{heading}' both give "
                    f"{name}; remove or rename one."
                )
            columns[name] = place, scale
    return columns


def _run_lines(sheet: Sheet, top: int, warnings: list[str]) -> dict[int, list[str]]:
    """Return the rows below the header by their line, without repeated headers and totals."""
    header, lines = sheet.rows[top], {}
    if len(sheet.rows) > MAX_ANCHOR_ROWS:
        raise InputError(f"{sheet.path}: has over {MAX_ANCHOR_ROWS:,} rows; keep the latest runs.")
    for number, row in zip(sheet.line_numbers[top + 1 :], sheet.rows[top + 1 :], strict=True):
        if any(row[len(header) :]):
            raise InputError(
                f"{sheet.path}, row {number}: has more cells than the header; remove them, or put "
                "a number with a decimal comma in quotes."
            )
        if any(_SUMMARY.fullmatch(cell.lower()) for cell in row):
            warnings.append(f"{sheet.path}, row {number}: sums up other rows, so it is left out.")
        elif row != header and not row[0].startswith("#"):
            lines[number] = row + [""] * (len(header) - len(row))
    if not lines:
        raise InputError(f"{sheet.path}: has a header and no runs; add them.")
    return lines


def _values(sheet: Sheet, name: str, heading: str, cells: list[str], scale: float) -> list[Any]:
    """Read a column. A cell that is not understood stays text, and its row is named later."""
    texts = [
        "" if re.fullmatch(r"-*|–|—|#?n/?a|nan|null", t) else t for t in map(plain_cell, cells)
    ]
    if name not in (*_UNITS, *FRACTIONAL, "tokens_per_s_per_gpu"):
        return [_word_or_count(name, text) for text in texts]
    units = _UNITS.get(name, {})
    split = [re.fullmatch(rf"(.*?) ?({'|'.join(units)})?", text) for text in texts]
    digits = [match[1] for match in split if match]
    unclear = [text for text in digits if re.fullmatch(r"[1-9]\d?\d?,\d{3}", text)]
    may_be_decimal = units and scale == 1 and sheet.delimiter != ";"
    if unclear and may_be_decimal and has_decimal_comma(digits) is None:
        raise InputError(
            f"{sheet.path}: '{unclear[0]}' under '{heading}' could have a decimal comma or a "
            "thousands separator; write it with a point, or without the comma."
        )
    return [
        text if math.isnan(number) else number * units.get(match[2], scale)
        for text, match, number in zip(texts, split, sheet.numbers(digits, heading), strict=True)
        if match
    ]


def _word_or_count(name: str, text: str) -> str:
    for word, spellings in _WORDS.get(name, {}).items():
        if re.fullmatch(spellings, text):
            return word
    text = re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", text)
    is_grouped = re.fullmatch(r"[1-9]\d?\d?([.,' ]\d{3})+([.,]0{1,2})?", text)
    return re.sub(r"[.,]0{1,2}$|\D", "", text) if is_grouped else text


def _run(given: dict[str, Any], job: Job) -> dict[str, Any]:
    if "oom" in (given.get("step_time_s"), given.get("peak_mem_gb")):
        given["status"] = "oom"
    if (nodes := given.pop("nodes", None)) and "gpus" not in given:
        given["gpus"] = pd.to_numeric(nodes, errors="coerce") * job.cluster.gpus_per_node
    rate, run = given.pop("tokens_per_s_per_gpu", None), job.like(given)
    if isinstance(rate, float) and rate > 0 and "step_time_s" not in run:
        sizes = pd.Series([run.get(name) for name in ("gbs", "seq_len", "gpus")], dtype=object)
        batch, length, gpus = pd.to_numeric(sizes, errors="coerce").where(lambda size: size > 0)
        run["step_time_s"] = batch * length / gpus / rate
    return run
