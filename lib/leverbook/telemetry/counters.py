"""FLOP/s and memory bandwidth from AMD's hardware counters, as Omnistat samples them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from leverbook.hardware import identify_gpu
from leverbook.telemetry.job import Telemetry
from leverbook.telemetry.series import Device, Floats, Series, device_name, listing
from leverbook.telemetry.totals import Edges, increase, periodic_increase
from leverbook.telemetry.usage import BUSY_PCT

# A counter, the figure that it adds to, and what one count is worth there. The weights follow
# rocprofiler-compute: a matrix count is 512 FLOP, and a vector instruction runs on 64 lanes.
WEIGHTS = (
    (r"SQ_INSTS_VALU_MFMA_MOPS_(F16|BF16|F32|F64|F8|F6F4)", "matrix_tflops", 512 / 1e12),
    (r"SQ_INSTS_VALU_(ADD|MUL|TRANS)_F(16|32|64)", "vector_tflops", 64 / 1e12),
    (r"SQ_INSTS_VALU_FMA_F(16|32|64)", "vector_tflops", 128 / 1e12),
    (r"FETCH_SIZE", "hbm_read_gb_per_s", 1024 / 1e9),
    (r"WRITE_SIZE", "hbm_write_gb_per_s", 1024 / 1e9),
)
FIGURES = tuple(dict.fromkeys(figure for _, figure, _ in WEIGHTS))
# A cumulative counter falls only at a reset; a periodic one falls as often as it rises.
_PERIODIC_FALLS = 0.2
# A counter that rises this often and does not fall is cumulative. One that does not, through
# this many busy samples, may be a periodic one under steady work.
_CUMULATIVE_RISES, _STALLED_SAMPLES = 3, 8


@dataclass(frozen=True)
class Counters:
    """Rates over the window. `foms` are means per GPU; None has its reason in `unknown`."""

    mode: str | None
    # How many counter sets take turns: 1 unless the mode is periodic.
    sets: int
    gpus: pd.DataFrame = field(repr=False)
    by_counter: pd.DataFrame = field(repr=False)
    foms: dict[str, float | None]
    unknown: dict[str, str]
    warnings: list[str]


def measure_counters(telemetry: Telemetry) -> Counters:
    """Turn the hardware counters into rates, in whichever mode they were sampled."""
    mode, reason = _sampling_mode(telemetry)
    sets = _sets_in_turn(telemetry) if mode == "periodic" else 1
    rows = [
        (device_name(*gpu), series.part, *_rate(series, telemetry.window, mode, sets))
        for gpu in telemetry.gpus
        for series in telemetry.of("counter").get(gpu, ())
        if mode and _weight(series.part)
    ]
    rates = pd.DataFrame(rows, columns=["name", "counter", "figure", "rate"])
    rates = rates.assign(rate=[values[0] for values in rates.rate]).dropna()
    # In gpu-id mode each counter is on some GPUs only, and those stand for the rest.
    by_counter = rates.groupby(["figure", "counter"]).rate.agg(rate="mean", gpus="size")
    means = by_counter.rate.groupby("figure").sum()
    foms = {figure: float(means[figure]) if figure in means else None for figure in FIGURES}
    absent = reason or "Its hardware counters were not collected in the window."
    unknown = {figure: absent for figure, value in foms.items() if value is None}
    gpus = rates.groupby(["name", "figure"], sort=False).rate.sum().unstack(sort=False)
    gpus = gpus.reindex(columns=FIGURES).rename_axis(columns=None).reset_index()
    warnings = []
    if telemetry.of("counter"):
        warnings = _doubts(telemetry, foms) if mode else [reason]
    return Counters(mode, sets, gpus, by_counter.reset_index(), foms, unknown, warnings)


def counter_rates(
    telemetry: Telemetry, counters: Counters, gpu: Device, edges: Edges
) -> dict[str, Floats]:
    """Return one GPU's figures in each window; NaN where that GPU's own counters do not say."""
    found: dict[str, list[Floats]] = {}
    for series in telemetry.of("counter").get(gpu, ()):
        if counters.mode and _weight(series.part):
            figure, rates = _rate(series, edges, counters.mode, counters.sets)
            found.setdefault(figure, []).append(rates)
    unknown = [np.full(len(edges) - 1, np.nan)]
    return {figure: np.sum(found.get(figure, unknown), axis=0) for figure in FIGURES}


def _weight(counter: str) -> list[tuple[str, float]]:
    return [(figure, weight) for name, figure, weight in WEIGHTS if re.fullmatch(name, counter)]


def _rate(series: Series, edges: Edges, mode: str, sets: int) -> tuple[str, Floats]:
    [(figure, weight)] = _weight(series.part)
    total = (
        periodic_increase(series, edges, sets) if mode == "periodic" else increase(series, edges)
    )
    return figure, total.per_second * weight


def _sampling_mode(telemetry: Telemetry) -> tuple[str | None, str]:
    """Tell the mode from how the values move, since no label records it; or say why not."""
    by_gpu = telemetry.of("counter")
    if not by_gpu:
        return None, "The telemetry has no hardware counters."
    every = [series for parts in by_gpu.values() for series in parts]
    if not any(series.values.any() for series in every):
        return None, "Every hardware counter reads 0 throughout, so counting did not work."
    if telemetry.counter_mode:
        return telemetry.counter_mode, ""
    steps = (np.diff(series.values[series.values > 0]) for series in every)
    rises, falls = np.array([((step > 0).sum(), (step < 0).sum()) for step in steps]).T
    if falls.sum() > _PERIODIC_FALLS * (rises + falls).sum():
        return "periodic", ""
    utilization = [telemetry.one("utilization_pct", gpu) for gpu in by_gpu]
    busy = [np.sum(series.values >= BUSY_PCT) for series in utilization if series]
    busy_samples = max(busy, default=len(every[0].values))
    if rises.max() < _CUMULATIVE_RISES and busy_samples >= _STALLED_SAMPLES:
        if busy and len({s.part for s in every if s.values.any()}) > 1:
            return "periodic", ""
        return None, "The counters hardly move, so their mode cannot be told; set counter_mode."
    differ = len({frozenset(series.part for series in parts) for parts in by_gpu.values()}) > 1
    return "gpu-id" if differ else "constant", ""


def _sets_in_turn(telemetry: Telemetry) -> int:
    """Return for how many samples a periodic reading is most often repeated."""
    every = (series for parts in telemetry.of("counter").values() for series in parts)
    repeats = np.concatenate([np.diff(np.flatnonzero(np.diff(s.values))) for s in every])
    # Long repeats are phases of steady work, not turns.
    repeats = repeats[repeats <= 16]
    return int(np.bincount(repeats).argmax()) if len(repeats) else 1


def _doubts(telemetry: Telemetry, foms: dict[str, float | None]) -> list[str]:
    doubts, by_gpu = [], telemetry.of("counter")
    if silent := [device_name(*gpu) for gpu in telemetry.gpus if gpu not in by_gpu]:
        doubts.append(f"{listing(silent)} delivered no hardware counters; means leave them out.")
    peaks = identify_gpu(next(iter(telemetry.models.values()), None))
    if peaks and (foms["matrix_tflops"] or 0) > max(peaks.matrix_tflops.values()):
        doubts.append(f"The matrix rate is above the {peaks.name}'s peak; check counter_mode.")
    if peaks and peaks.arch == "gfx950" and foms["hbm_read_gb_per_s"]:
        doubts.append(f"Older ROCm releases count about half of the {peaks.name}'s HBM reads.")
    return doubts
