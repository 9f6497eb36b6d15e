"""Derive telemetry's claims and headline figures again, from the raw samples.

The analysis interpolates running totals. Here a gauge's sample stands for the time nearest to it,
and a counter's steps are weighted by their overlap with the window.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.telemetry.sources import Series, read_series

_Samples = tuple[np.ndarray, np.ndarray]
_FLOP_PER_MATRIX_COUNT = 512
# No error, and those that a program causes.
_HARMLESS_XIDS = (0, 13, 31, 43, 45, 68, 109)


class SecondReading:
    """The samples that `basis` names, read again."""

    def __init__(self, basis: Mapping[str, Any]) -> None:
        self._basis = basis
        self._start_s, self._end_s = basis["window"]
        self._hosts = set(basis.get("hosts", ()))
        # By metric, device, the name's preference, and part.
        self._pieces: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
        self._marks: dict[str, list[Series]] = defaultdict(list)
        self.obstacle = ""
        try:
            raw = read_series(Path(basis["path"]), [])
        except InputError as error:
            raw, self.obstacle = [], f"The telemetry could not be read again: {error}"
        for series in raw:
            if series.metric == "job":
                self._marks[series.host].append(series)
        for series in raw:
            if self._is_of_job(series):
                name = f"{series.host} GPU {series.gpu}" if series.gpu else series.host
                parts = self._pieces[series.metric][name][series.preference]
                parts.setdefault(series.part, []).append(series)
        self._stays = {host: self._stay(marks) for host, marks in self._marks.items()}

    def figure(self, figure: str, device: str) -> float:
        """Return one of the figures that claims rest on; NaN if the samples do not give it."""
        ways: dict[str, Callable[[], float]] = {
            "utilization_pct": lambda: self._mean("utilization_pct", device),
            "slow_share": lambda: _share(self._busy("clock_mhz", device) < 0.85 * self._usual_mhz),
            "throttled_share": lambda: _share(self._busy("throttled", device) > 0),
            "cpu_busy_pct": lambda: self._of_cores("cpu_busy_cores", device),
            "iowait_pct": lambda: self._of_cores("cpu_iowait_cores", device),
            "io_read_mb_per_s": lambda: self._bytes_per_s("io_read_bytes", device) / 1e6,
            "io_write_mb_per_s": lambda: self._bytes_per_s("io_write_bytes", device) / 1e6,
            "xid_errors": lambda: self._hardware_xids(device),
        }
        if figure in ways:
            return ways[figure]()
        counts = [
            _climb(*part, *self._basis["span"])[0] for part in self._parts(figure, device).values()
        ]
        return sum(counts) if counts else np.nan

    @cached_property
    def idle_share(self) -> float:
        means = [self._mean("utilization_pct", name) for name in self._pieces["utilization_pct"]]
        return 1 - _share(np.array([mean for mean in means if mean >= 1])) / 100

    @property
    def energy_j(self) -> float:
        shared = {f"{host} GPU {gpu}" for host, gpu in self._basis["second_dies"]}
        joules = []
        for name in {*self._pieces["power_w"], *self._pieces["energy_j"]} - shared:
            watt_s, power_s = self._area("power_w", name)
            counted, counter_s = 0.0, 0.0
            for part in self._parts("energy_j", name).values():
                counted, counter_s = _climb(*part, self._start_s, self._end_s)
            plausible = not watt_s or 2 / 3 <= counted * power_s / watt_s / (counter_s or 1) <= 1.5
            joules.append(counted if plausible and counter_s >= 0.97 * power_s else watt_s)
        return sum(joules) or np.nan

    @property
    def matrix_tflops(self) -> float:
        rates = defaultdict(list)
        for name in self._pieces["counter"]:
            for counter, (times_s, values) in self._parts("counter", name).items():
                if not re.search(r"MFMA_MOPS_B?F\d", counter):
                    continue
                if self._basis["counter_mode"] == "periodic":
                    weights = _nearest_seconds(times_s, self._start_s, self._end_s)
                    count, seconds = values @ weights / _spacing_s(times_s), weights.sum()
                else:
                    count, seconds = _climb(times_s, values, self._start_s, self._end_s)
                if seconds:
                    rates[counter].append(count / seconds)
        total = sum(np.mean(of_gpus) for of_gpus in rates.values()) if rates else np.nan
        return total * _FLOP_PER_MATRIX_COUNT / 1e12

    @cached_property
    def edge_share(self) -> float:
        """The part of the window that one sample at its edge decides, and the methods may split."""
        some = (
            self._pieces["utilization_pct"] or self._pieces["power_w"] or self._pieces["cpu_cores"]
        )
        pieces = (
            s
            for names in some.values()
            for parts in names.values()
            for p in parts.values()
            for s in p
        )
        first, seconds = next(pieces, None), self._end_s - self._start_s
        return (
            min(1.0, _spacing_s(np.unique(first.times_s)) / seconds) if first and seconds else 0.0
        )

    def _is_of_job(self, series: Series) -> bool:
        job = self._basis["job"]
        if self._hosts and series.host not in self._hosts:
            return False
        if job and self._marks:
            # A node of the job has no marks if the built-in sampler stood in for Omnistat.
            marks = self._marks.get(series.host)
            return any(mark.job == job for mark in marks) if marks else bool(self._hosts)
        return not job or series.job == job

    def _hardware_xids(self, gpu: str) -> float:
        """Count the runs of one code in the gauge, but for one that was there from the start."""
        beside = [
            t for name in ("utilization_pct", "power_w") for t, _ in self._parts(name, gpu).values()
        ]
        counts = []
        for times_s, codes in self._parts("xid", gpu).values():
            began_late = any(t[0] + max(2, 3 * _spacing_s(t)) < times_s[0] for t in beside)
            runs = [code for code, _ in groupby(codes)][0 if began_late else 1 :]
            counts.append(sum(code not in _HARMLESS_XIDS for code in runs))
        return sum(counts) if counts else np.nan

    def _stay(self, marks: list[Series]) -> tuple[float, float]:
        own = [mark.times_s for mark in marks if mark.job == self._basis["job"]]
        return (min(map(np.min, own)), max(map(np.max, own))) if own else (-np.inf, np.inf)

    def _parts(self, metric: str, device: str) -> dict[str, _Samples]:
        by_name = self._pieces[metric].get(device, {})
        choices = [
            {part: self._joined(pieces) for part, pieces in by_name[preference].items()}
            for preference in sorted(by_name)
        ]
        choices = [{part: s for part, s in parts.items() if len(s[0])} for parts in choices]
        return max(choices, key=lambda parts: any(v.any() for _, v in parts.values()), default={})

    def _joined(self, pieces: list[Series]) -> _Samples:
        times_s = np.concatenate([series.times_s for series in pieces])
        order = times_s.argsort(kind="stable")
        times_s, values = times_s[order], np.concatenate([s.values for s in pieces])[order]
        first_s, last_s = self._stays.get(pieces[0].host, (-np.inf, np.inf))
        kept = (np.diff(times_s, prepend=-np.inf) > 0) & (times_s >= first_s) & (times_s <= last_s)
        return times_s[kept] + self._basis["clock_offset_s"], values[kept]

    def _area(self, metric: str, device: str) -> tuple[float, float]:
        for times_s, values in self._parts(metric, device).values():
            weights = _nearest_seconds(times_s, self._start_s, self._end_s)
            return values @ weights, weights.sum()
        return 0.0, 0.0

    def _mean(self, metric: str, device: str) -> float:
        area, seconds = self._area(metric, device)
        return area / seconds if seconds else np.nan

    def _of_cores(self, metric: str, host: str) -> float:
        return 100 * self._mean(metric, host) / self._mean("cpu_cores", host)

    def _bytes_per_s(self, metric: str, host: str) -> float:
        climbs = [
            _climb(*p, self._start_s, self._end_s) for p in self._parts(metric, host).values()
        ]
        longest_s = max((seconds for _, seconds in climbs), default=0)
        return sum(amount for amount, _ in climbs) / longest_s if longest_s else np.nan

    def _busy(self, metric: str, gpu: str) -> np.ndarray:
        """Return a metric's reading at each sample that finds the GPU at least half busy."""
        parts = self._parts(metric, gpu).values()
        for times_s, percent in self._parts("utilization_pct", gpu).values() if parts else ():
            busy_s = times_s[
                (percent >= 50) & (times_s >= self._start_s) & (times_s <= self._end_s)
            ]
            return np.max(
                [v[t.searchsorted(busy_s).clip(max=len(t) - 1)] for t, v in parts], axis=0
            )
        return np.empty(0)

    @cached_property
    def _usual_mhz(self) -> float:
        busy = (self._busy("clock_mhz", gpu) for gpu in self._pieces["clock_mhz"])
        working = [clocks for clocks in busy if len(clocks)]
        levels = [np.percentile(clocks, 50 if len(working) > 1 else 75) for clocks in working]
        return np.quantile(levels, 0.5, method="higher") if levels else np.nan


def _spacing_s(times_s: np.ndarray) -> float:
    return float(np.median(np.diff(times_s[:2000]))) if len(times_s) > 1 else np.nan


def _nearest_seconds(times_s: np.ndarray, start_s: float, end_s: float) -> np.ndarray:
    """Give each sample the window's time that is nearest to it, but none of a gap."""
    halves = np.diff(times_s) / 2
    halves[halves > max(1.0, 1.5 * _spacing_s(times_s))] = 0
    first_s, last_s = times_s - np.r_[0, halves], times_s + np.r_[halves, 0]
    return last_s.clip(start_s, end_s) - first_s.clip(start_s, end_s)


def _climb(
    times_s: np.ndarray, values: np.ndarray, start_s: float, end_s: float
) -> tuple[float, float]:
    """Return how far a counter climbs in a window, and in how many seconds."""
    # Once a counter has moved a 0 is a dip, and so is one before a value far beyond its range.
    moved = values > 0
    is_far_along = moved.sum() > 2 and values[moved].min() > 10 * np.diff(values[moved]).max() > 0
    kept = moved if is_far_along and moved[:3].any() else moved | ~np.maximum.accumulate(moved)
    times_s, rises = times_s[kept], np.diff(values[kept])
    inside_s = np.diff(times_s.clip(start_s, end_s)) * (rises >= 0)
    return rises / np.diff(times_s) @ inside_s, inside_s.sum()


def _share(values: np.ndarray) -> float:
    return values.mean() if len(values) else np.nan


def judge_telemetry(
    claim: Mapping[str, Any], again: SecondReading, tolerance: float
) -> dict[str, Any]:
    """Return a telemetry claim with its verdict. `tolerance` is a part of each figure's scale."""
    share = again.idle_share if claim["share"] is not None else None

    def verdict(word: str, why: str) -> dict[str, Any]:
        return {**claim, "verdict": word, "recheck": why, "rechecked_share": share}

    figures = claim["details"]["figures"]
    tolerance += again.edge_share
    for stated in figures:
        figure, device, value = stated["figure"], stated["name"], stated["value"]
        if np.isnan(second := again.figure(figure, device)):
            return verdict("inconclusive", again.obstacle or f"The raw samples give no {figure}.")
        scale = 100 if figure.endswith("_pct") else max(1, abs(value))
        if abs(second - value) > tolerance * scale:
            return verdict(
                "refuted",
                f"For {device} the raw samples give {figure} {second:.3g}, not {value:.3g}.",
            )
    if share is None:
        return verdict("verified", "The raw samples give the same figures.")
    if abs(share - claim["share"]) > tolerance:
        return verdict("refuted", f"The raw samples give {share:.1%}, not {claim['share']:.1%}.")
    return verdict("verified", f"The raw samples give {share:.1%}.")


def judge_figures(
    result: Mapping[str, Any], again: SecondReading, tolerance: float
) -> pd.DataFrame:
    """Return a verdict on each headline figure of an analysis that telemetry gave."""
    rows = []
    for figure in ("energy_j", "matrix_tflops"):
        if figure in result["telemetry"]["measured"]:
            value, second = result["foms"][figure], getattr(again, figure)
            agrees = abs(second - value) <= (tolerance + again.edge_share) * value
            word = "inconclusive" if np.isnan(second) else "verified" if agrees else "refuted"
            rows.append((figure, value, second, word))
    return pd.DataFrame(rows, columns=["figure", "value", "rechecked", "verdict"])
