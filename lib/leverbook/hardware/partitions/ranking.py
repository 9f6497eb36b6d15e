"""Add up the partitions, put intervals on the modes, and say whether one of them won."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from leverbook.hardware.partitions.benchmark import Run
from leverbook.hardware.partitions.readings import THROUGHPUT_UNITS
from leverbook.hardware.partitions.sweep import Sweep
from leverbook.hardware.partitions.trials import Trial

if TYPE_CHECKING:
    import pandas as pd

_FIGURES = (
    "throughput",
    "throughput_low",
    "throughput_high",
    "latency_ms",
    "latency_low_ms",
    "latency_high_ms",
    "power_w",
    "energy_j",
    "per_joule",
)


@dataclass(frozen=True)
class Comparison:
    """The tables of a sweep. Only whole runs of measured modes are in `partitions`."""

    metric: str | None
    unit: str
    modes: pd.DataFrame
    partitions: pd.DataFrame
    totals: dict[str, list[float]]  # of each repeat, by mode


@dataclass(frozen=True)
class Choice:
    best: str | None
    # The eligible modes, fastest first, and those of them that the fastest does not clearly beat.
    ranked: list[str]
    tied: list[str]
    max_latency_ms: float | None


def compare_modes(sweep: Sweep, confidence: float) -> Comparison:
    """Sum throughput over partitions, take the worst latency, and average over repeats."""
    import pandas as pd

    measured = [trial for trial in sweep.trials if trial.status == "measured"]
    # One field for every partition of every mode, or the sums would mix units.
    metric = max(THROUGHPUT_UNITS, key=lambda name: sum(_has(t, name) for t in measured))
    totals = {
        trial.mode: [sum(r.throughputs[metric] for r in run.readings) for run in trial.runs]
        for trial in measured
        if _has(trial, metric)
    }
    rows = []
    for trial in sweep.trials:
        row = _describe(trial, sweep.card.compute_units) | dict.fromkeys(_FIGURES, math.nan)
        if trial.mode in totals:
            row |= _figures(trial.runs, totals[trial.mode], confidence)
        elif trial.status == "measured":
            row |= {"status": "unmeasured", "reason": f"Not every partition reported {metric}."}
        rows.append(row)
    readings = [
        (trial.mode, repeat, index, hsa_index, reading.throughputs[metric], reading.latency_ms, s)
        for trial in measured
        if trial.mode in totals
        for repeat, run in enumerate(trial.runs, 1)
        for index, (hsa_index, reading, s) in enumerate(
            zip(run.hsa_indices, run.readings, run.seconds, strict=True)
        )
    ]
    columns = ["mode", "repeat", "partition", "hsa_index", "throughput", "latency_ms", "seconds"]
    return Comparison(
        metric=metric if totals else None,
        unit=THROUGHPUT_UNITS[metric],
        modes=pd.DataFrame(rows).astype({"partitions": "Int64", "compute_units": "Int64"}),
        partitions=pd.DataFrame(readings, columns=columns),
        totals=totals,
    )


def choose_mode(
    comparison: Comparison,
    confidence: float,
    least_gain: float,
    max_latency_ms: float | None = None,
) -> Choice:
    """Name a best mode only if it clearly beats every other one within the latency limit."""
    eligible = comparison.modes[comparison.modes["status"] == "measured"]
    if max_latency_ms is not None:
        eligible = eligible[eligible["latency_ms"] <= max_latency_ms]
    ranked = eligible.sort_values("throughput", ascending=False, kind="stable")["mode"].tolist()
    totals = comparison.totals
    tied = [
        mode
        for mode in ranked
        if not clearly_beats(totals[ranked[0]], totals[mode], confidence, least_gain)
    ]
    return Choice(tied[0] if len(tied) == 1 else None, ranked, tied, max_latency_ms)


def clearly_beats(
    leader: list[float], rival: list[float], confidence: float, least_gain: float
) -> bool:
    """Whether the lead is worth having, and Welch's interval around it lies above zero."""
    lead = fmean(leader) - fmean(rival)
    if min(len(leader), len(rival)) < 2 or lead <= least_gain * fmean(rival):
        return False
    if not stdev(leader) + stdev(rival):
        return True
    from scipy import stats

    samples = [figure for t in (leader, rival) for figure in (fmean(t), stdev(t), len(t))]
    return bool(stats.ttest_ind_from_stats(*samples, equal_var=False).pvalue < 1 - confidence)


def _has(trial: Trial, metric: str) -> bool:
    readings = [reading for run in trial.runs for reading in run.readings]
    return bool(readings) and all(metric in reading.throughputs for reading in readings)


def _describe(trial: Trial, card_units: int) -> dict[str, Any]:
    return {
        "mode": trial.mode,
        "status": trial.status,
        "reason": trial.reason,
        "partitions": trial.partitions,
        "compute_units": card_units // trial.partitions if trial.partitions else None,
        "partition_gib": trial.partition_gib,
        "repeats": len(trial.runs),
    }


def _figures(runs: list[Run], totals: list[float], confidence: float) -> dict[str, float]:
    figures = dict(zip(_FIGURES[:3], _interval(totals, confidence), strict=True))
    if all(reading.latency_ms for run in runs for reading in run.readings):
        worst = [max(reading.latency_ms or 0 for reading in run.readings) for run in runs]
        figures |= zip(_FIGURES[3:6], _interval(worst, confidence), strict=True)
    if sampled := [(run.energy_j, max(run.seconds)) for run in runs if run.energy_j]:
        figures["power_w"] = sum(joules for joules, _ in sampled) / sum(s for _, s in sampled)
        figures["energy_j"] = fmean(joules for joules, _ in sampled)
        figures["per_joule"] = figures["throughput"] / figures["power_w"]
    return figures


def _interval(values: list[float], confidence: float) -> tuple[float, float, float]:
    """Return the mean and Student's interval around it, which one value does not have."""
    mean, count = fmean(values), len(values)
    if count < 2:
        return mean, math.nan, math.nan
    from scipy import stats

    margin = float(stats.t.interval(confidence, count - 1)[1]) * stdev(values) / math.sqrt(count)
    return mean, max(0.0, mean - margin), mean + margin
