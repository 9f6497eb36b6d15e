"""Means and rates over any windows, from unevenly spaced samples.

Every series becomes a running total beside the running time that it covers. A window's figure is
the difference of the two at its edges, so gaps count in neither.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from leverbook.telemetry.series import Floats, Series

GAP_INTERVALS = 3
# A logger at ten samples a second is often late by more than three of them.
SHORTEST_GAP_S = 2.0
LONGEST_DIP_SAMPLES = 2
# A counter that starts at 0 and then leaps this many times its later steps began in a dip.
LEAP = 10

Edges = Sequence[float] | Floats


class Total(NamedTuple):
    """For each window, how much there was, and for how many seconds that is known."""

    amount: Floats
    seconds: Floats

    @property
    def per_second(self) -> Floats:
        return self.amount / np.where(self.seconds > 0, self.seconds, np.nan)


def interval_s(times_s: Floats) -> float:
    """Return the median time between samples, from a hundred or so of the steps."""
    if len(times_s) < 2:
        return np.nan
    stride = len(times_s) // 101 | 1
    steps = np.sort(times_s[1::stride] - times_s[:-1:stride])
    return float(steps[(len(steps) - 1) // 2])


def gap_limit_s(times_s: Floats) -> float:
    return max(SHORTEST_GAP_S, GAP_INTERVALS * interval_s(times_s))


def integral(series: Series, edges: Edges) -> Total:
    """Integrate a gauge by the trapezoid rule. Gaps are left out, not bridged."""
    steps = np.diff(series.times_s)
    seconds = steps * (steps <= gap_limit_s(series.times_s))
    areas = (series.values[1:] + series.values[:-1]) * (seconds / 2)
    return _between(series.times_s, areas, seconds, edges)


def increase(series: Series, edges: Edges) -> Total:
    """Difference a cumulative counter. It bridges gaps and dips; the step of a reset is unknown."""
    if not (kept := _outside_dips(series.values)).all():
        series = series.take(kept)
    rises = np.diff(series.values)
    known = rises >= 0
    return _between(series.times_s, rises * known, np.diff(series.times_s) * known, edges)


def periodic_increase(series: Series, edges: Edges, sets: int) -> Total:
    """Add up a counter whose value covers one interval and is then repeated for `sets` samples."""
    rows = np.arange(1, len(series.values))
    steps = np.diff(series.times_s)
    changed = np.diff(series.values) != 0
    first_change = rows[changed][0] if changed.any() else 0
    last_change = np.maximum.accumulate(np.where(changed, rows, first_change))
    # A reading can equal the one before it, as zeros do.
    fresh = ((rows - last_change) % sets == 0) & (steps <= gap_limit_s(series.times_s))
    return _between(series.times_s, series.values[1:] * fresh, steps * fresh, edges)


def _between(times_s: Floats, amounts: Floats, seconds: Floats, edges: Edges) -> Total:
    def differences(steps: Floats) -> Floats:
        running = np.zeros(len(times_s))
        np.cumsum(steps, out=running[1:])
        at_edges = np.interp(edges, times_s, running)
        return at_edges[1:] - at_edges[:-1]

    return Total(differences(amounts), differences(seconds))


def _outside_dips(values: Floats) -> NDArray[np.bool_]:
    """Mark the samples to keep: not those where a counter fell briefly, or to 0, and recovered."""
    kept = np.ones(len(values), bool)
    for fall in np.flatnonzero(values[1:] < values[:-1]) + 1:
        if not kept[fall - 1]:
            continue
        end = fall
        while end < len(values) and values[end] < values[fall - 1]:
            if values[end] and end - fall >= LONGEST_DIP_SAMPLES:
                break
            end += 1
        else:
            kept[fall:end] = False
    if values[0] == 0 and values[1 : LONGEST_DIP_SAMPLES + 1].any():
        first = int(np.flatnonzero(values[: LONGEST_DIP_SAMPLES + 1])[0])
        later = np.diff(values[first:][kept[first:]])
        if len(later) and np.median(later) > 0 and values[first] > LEAP * later.max():
            kept[:first] = False
    return kept
