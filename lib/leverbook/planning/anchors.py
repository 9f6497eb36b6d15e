"""Gather measurements to calibrate on: tables, run folders and layer benchmarks."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from leverbook.errors import InputError
from leverbook.files import read_stored, read_text
from leverbook.hardware import identify_gpu
from leverbook.planning import megatron, megatron_shape
from leverbook.planning.calibration import MODELS, Calibration, calibrate_on
from leverbook.planning.exports import MEGATRON_VARIABLE, PRIMUS_VARIABLE
from leverbook.planning.job import FRAMEWORK, Job
from leverbook.planning.projection import read_measurements
from leverbook.planning.run_arrays import Runs
from leverbook.planning.shapes import Shape
from leverbook.planning.tables import COLUMNS
from leverbook.schema import convert

if TYPE_CHECKING:
    from leverbook.runs import Run

_MEASURED = {"status", "step_time_s", "peak_mem_gb"}
_LABELS = {
    "step_time_s": "step time (s)",
    "peak_mem_gb": "memory (GiB)",
    "layer_s": "layer time (s)",
    "layer_bytes": "layer activations (bytes)",
}
_MAX_RESERVED_MIB = re.compile(r"\| max reserved: (\d+(?:\.\d+)?)")


@dataclass(frozen=True)
class _Point:
    experts: int
    mbs: int
    seq_len: int
    forward_s: float
    backward_s: float
    activation_bytes: int


@dataclass(frozen=True)
class _Benchmark:
    format: int
    device: str
    torch: str
    shape: Shape
    points: list[_Point]


def load_anchors(paths: Iterable[str], job: Job) -> tuple[pd.DataFrame | None, list[str]]:
    """Return the usable measurements, each with its `source`, and why any were left out."""
    tables = []
    warnings: list[str] = []
    for name in paths:
        path = Path(name).expanduser()
        if path.is_dir():
            given = _run_folders(path, job, warnings)
        elif read_text(path).lstrip().startswith("{"):
            given = _layer_benchmark(path, job, warnings)
        else:
            given = _table(path, job)
        table = read_measurements(given, name, job.cluster).assign(source=given.source.to_numpy())
        for problem, rows in table[table.problem != ""].groupby("problem", sort=False):
            if (table.problem != "").all():
                raise InputError(f"{_named(rows)}: {problem}; correct it.")
            warnings.append(f"Left out of the anchors: {_named(rows)}: {problem}.")
        tables.append(usable := table[table.problem == ""])
        for assumed, rows in usable[(usable.assumed != "") & ~usable.is_layer].groupby("assumed"):
            warnings.append(f"Assumed for {_named(rows)}: {assumed}.")
    return pd.concat(tables, ignore_index=True) if tables else None, warnings


def _named(rows: pd.DataFrame) -> str:
    return rows.source.iloc[0] + (f" and {len(rows) - 1:,} more" if len(rows) > 1 else "")


def _table(path: Path, job: Job) -> pd.DataFrame:
    """Read a CSV file. What it leaves out of the model, the GPUs or the batch is the job's."""
    text = read_text(path)
    for delimiter in ",;\t":
        try:
            lines = list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"{path}: is not a CSV file ({error}); save it as one.") from None
        names = [[re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in line] for line in lines]
        top = next((n for n, line in enumerate(names) if _MEASURED & set(line)), None)
        if top is not None:
            break
    else:
        raise InputError(
            f"{path}: has no column step_time_s, peak_mem_gb or status; give a CSV table of runs, "
            "a run folder or a layer benchmark."
        )
    rows = []
    for number, line in enumerate(lines[top + 1 :], top + 2):
        cells = [cell.strip() for cell in line]
        if any(cells[len(names[top]) :]):
            raise InputError(f"{path}, row {number}: has more cells than the header; correct it.")
        if any(cells) and names[number - 1] != names[top]:
            given = {
                n: _cell(n, c, delimiter) for n, c in zip(names[top], cells, strict=False) if c
            }
            rows.append(_like_job(job, given) | {"source": f"{path}, row {number}"})
    if not rows:
        raise InputError(f"{path}: has a header and no runs; add them.")
    return pd.DataFrame(rows).reindex(
        columns=[*{key: 0 for row in rows for key in row} | dict.fromkeys(_MEASURED)]
    )


def _cell(name: str, text: str, delimiter: str) -> str:
    """Spreadsheets that part cells with semicolons write a decimal comma."""
    is_decimal = name in ("step_time_s", "peak_mem_gb") and delimiter != ","
    return text.replace(",", ".") if is_decimal else text


def _like_job(job: Job, given: dict[str, Any]) -> dict[str, Any]:
    shape = {"attention", *(field.name for field in fields(Shape))}
    has_own_model = "hidden" in given
    shared = {k: v for k, v in job.columns.items() if not (has_own_model and k in shape)}
    if "microbatches" in given:
        del shared["gbs"]
    return shared | given


def _run_folders(path: Path, job: Job, warnings: list[str]) -> pd.DataFrame:
    from leverbook.runs import is_run, read_run

    rows, left_out = [], []
    for folder in filter(is_run, [path, *sorted(path.glob("*/")), *sorted(path.glob("*/*/"))]):
        try:
            rows.append(_run_row(read_run(folder), job) | {"source": str(folder)})
        except InputError as error:
            left_out.append(str(error))
    if not rows:
        raise InputError(
            left_out[0]
            if left_out
            else f"{path}: holds no runs; give a folder of launch or optimize."
        )
    if left_out:
        warnings.append(f"{len(left_out)} runs are left out of the anchors. {left_out[0]}")
    return pd.DataFrame(rows)


def _run_row(run: Run, job: Job) -> dict[str, Any]:
    """Take the layout from what Megatron printed, or else from the flags that the run was given."""
    workload = run.manifest["workload"]
    variables = (workload["env"].get(name) or "" for name in (MEGATRON_VARIABLE, PRIMUS_VARIABLE))
    values = megatron.flag_values([*workload["command"], *" ".join(variables).split()])
    reserved_mib = []
    for log in run.logs:
        with log.open(errors="replace") as lines:
            values |= megatron.printed_values(lines) if log == run.logs[0] else {}
            lines.seek(0)
            reserved_mib += [float(m[1]) for m in map(_MAX_RESERVED_MIB.search, lines) if m]
    given = megatron.Arguments(values, str(run.folder))
    if given.get("micro_batch_size", int):
        row = _megatron_row(given, job)
    elif "mbs" in workload["settings"]:
        row = _like_job(job, {k: v for k, v in workload["settings"].items() if k in COLUMNS})
    else:
        raise InputError(
            f"{run.folder}: has neither Megatron's arguments nor settings named as the axes "
            "(tp, pp, mbs); put its layout and step time in a table."
        )
    is_oom = run.failure is not None and run.failure.cause == "out_of_memory"
    if not is_oom and (run.failure or not run.foms["step_time_s"]):
        raise InputError(f"{run.folder}: has no step time of a completed run; give another.")
    device = next(iter(run.ranks.gpu_name.dropna()), None)
    gpu = identify_gpu(device)
    return row | {
        "gpu": gpu.name if gpu else device or job.cluster.gpu,
        "gpus": given.get("world_size", int, workload["settings"].get("gpus", run.world_size)),
        "status": "oom" if is_oom else "ok",
        "step_time_s": run.foms["step_time_s"],
        "peak_mem_gb": max(reserved_mib) / 1024 if reserved_mib else None,
    }


def _megatron_row(given: megatron.Arguments, job: Job) -> dict[str, Any]:
    shape = asdict(megatron_shape.read_shape(given, [])) if given.get("num_layers", int) else {}
    if not shape:
        # The flags hold only a layout, which is read against the planned model.
        model = {"num_layers": job.model.shape.layers, "num_experts": job.model.shape.experts}
        given = megatron.Arguments(given.values | model, given.source)
    batch = {
        "precision": megatron.read_precision(given),
        "seq_len": given.get("seq_length", int, job.seq_len),
        "gbs": given.get("global_batch_size", int, job.global_batch),
    }
    return _like_job(job, shape | asdict(megatron.read_layout(given)) | batch)


def _layer_benchmark(path: Path, job: Job, warnings: list[str]) -> pd.DataFrame:
    stored = convert(read_stored(path), _Benchmark, str(path))
    if not stored.points:
        raise InputError(f"{path}: has no points; run the layer benchmark again.")
    gpu = identify_gpu(stored.device)
    if not gpu or gpu.name != job.cluster.gpu:
        warnings.append(
            f"{path}: was measured on {stored.device}, not on the {job.cluster.gpu}, "
            "so it anchors memory and not time."
        )
    shape = asdict(stored.shape.completed(str(path)))
    # The benchmark's layer has full attention, from PyTorch's own kernels.
    shared = {"windowed_layers": 0, "kernel": "flash2+rms", "gpu": job.cluster.gpu, "gpus": 1}
    rows = [
        shape
        | shared
        | asdict(point)
        | {
            "gbs": point.mbs,
            "device": gpu.name if gpu else stored.device,
            "layer_s": point.forward_s + point.backward_s,
            "layer_bytes": point.activation_bytes,
            "source": f"{path}, point {number}",
        }
        for number, point in enumerate(stored.points, 1)
    ]
    return pd.DataFrame(rows)


def calibrate(job: Job, anchors: pd.DataFrame | None) -> Calibration:
    """Fit the constants to what `load_anchors` gave; without anchors, keep the defaults."""
    return Calibration() if anchors is None else calibrate_on(anchors, job.cluster.gpu, FRAMEWORK)


def anchor_errors(anchors: pd.DataFrame, calibration: Calibration) -> pd.DataFrame:
    """Set each measured figure beside the calibrated model's."""
    rows: list[tuple[str, str, float, float]] = []
    for column, label in _LABELS.items():
        known = anchors[anchors[column].notna()]
        if column == "layer_s":
            known = known[known.device == known.gpu]
        if len(known):
            modelled = MODELS[column](Runs(known), calibration.constants)
            rows += zip(known.source, [label] * len(known), known[column], modelled, strict=True)
    table = pd.DataFrame(rows, columns=["source", "figure", "measured", "projected"])
    table["error"] = table.projected / table.measured - 1
    return table.sort_values("error", key=abs, ascending=False)
