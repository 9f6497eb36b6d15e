"""Gather measurements to calibrate on: tables, run folders and layer benchmarks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd

from leverbook.errors import InputError
from leverbook.files import read_stored, read_text
from leverbook.hardware import identify_gpu
from leverbook.planning.anchor_sheets import MAX_ANCHOR_BYTES, read_sheet
from leverbook.planning.calibration import MODELS, Calibration, calibrate_on
from leverbook.planning.job import FRAMEWORK, Job
from leverbook.planning.projection import read_measurements
from leverbook.planning.run_arrays import Runs
from leverbook.planning.shapes import Shape
from leverbook.schema import convert

_LABELS = {
    "step_time_s": "step time (s)",
    "peak_mem_gb": "memory (GiB)",
    "layer_s": "layer time (s)",
    "layer_bytes": "layer activations (bytes)",
}
_BEYOND_THE_BENCHMARK = (
    "mixer_layers",
    "extra_width",
    "layers_without_attention",
    "layers_without_mlp",
)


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
            from leverbook.planning.anchor_runs import read_run_folders

            given = read_run_folders(path, job, warnings)
        elif read_text(path, MAX_ANCHOR_BYTES).lstrip().startswith("{"):
            given = _layer_benchmark(path, job, warnings)
        else:
            given = read_sheet(path, job, warnings)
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
    shared |= dict.fromkeys(_BEYOND_THE_BENCHMARK, 0) | {"balanced": 1}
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


def anchor_errors(anchors: pd.DataFrame | None, calibration: Calibration) -> pd.DataFrame:
    """Set each measured figure beside the calibrated model's; empty without anchors."""
    rows: list[tuple[str, str, float, float]] = []
    if anchors is None:
        return pd.DataFrame(columns=["source", "figure", "measured", "projected", "error"])
    for column, label in _LABELS.items():
        known = anchors[anchors[column].notna()]
        if column == "layer_s":
            known = known[known.device == known.gpu]
        for part, fitted in calibration.split(known) if len(known) else ():
            modelled = MODELS[column](Runs(part), fitted.constants)
            rows += zip(part.source, [label] * len(part), part[column], modelled, strict=True)
    table = pd.DataFrame(rows, columns=["source", "figure", "measured", "projected"])
    table["error"] = table.projected / table.measured - 1
    return table.sort_values("error", key=abs, ascending=False)
