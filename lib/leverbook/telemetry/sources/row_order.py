"""Tell from the order of a log's rows which GPU and node wrote them, where no column says."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from leverbook.telemetry.series import Floats

Numbers = NDArray[np.int_]

MAX_NODES_IN_TURN = 64
_FEWEST_ROUNDS = 4
_REMEDY = "Log the GPU's uuid or a hostname column, or give each node a file of its own."


def places_in_cycle(times_s: Floats) -> Numbers:
    """Number the rows of a log that come in bursts, one for each GPU, and then pause."""
    rows = np.arange(len(times_s))
    steps = np.sort(np.abs(np.diff(times_s)))
    if not steps.any():
        return rows
    # The pause is the step in which the log spends most of its time, outages aside.
    usual = steps[: len(steps) - len(steps) // 100]
    pause_s = usual[np.searchsorted(usual.cumsum(), usual.sum() / 2)]
    starts = np.flatnonzero(np.abs(np.diff(times_s, prepend=-np.inf)) > pause_s / 2)
    gpus = np.bincount(np.diff(starts, append=len(rows))).argmax()
    if (starts % gpus == 0).mean() > 0.95:
        return rows % gpus
    return (rows - starts[np.searchsorted(starts, rows, side="right") - 1]) % gpus


def node_numbers(times_s: Floats, readings: Floats, path: Path, warnings: list[str]) -> Numbers:
    """Number the nodes that wrote the rows of one GPU index. `readings` is one of its columns."""
    numbers = _one_after_another(times_s, readings)
    if not numbers.any():
        order = times_s.argsort(kind="stable")
        numbers[order], suspected = _in_turns(times_s[order], readings[order])
        if suspected and not numbers.any():
            warnings.append(
                f"{path}: may hold {suspected} nodes, since each GPU's rows come in groups of "
                f"{suspected}. It was read as one node; if that is wrong, totals are too low. "
                + _REMEDY
            )
    if numbers.any():
        warnings.append(
            f"{path}: has {numbers.max() + 1} different readings of each GPU for the same time, "
            f"so it was read as {numbers.max() + 1} nodes. {_REMEDY}"
        )
    return numbers


def _one_after_another(times_s: Floats, readings: Floats) -> Numbers:
    """Number logs that were joined end to end, and that cover the same time."""
    numbers = np.zeros(len(times_s), int)
    restarts = np.flatnonzero(np.diff(times_s) < 0) + 1
    if len(restarts) > len(times_s) / _FEWEST_ROUNDS:
        return numbers
    logs: list[Numbers] = []
    for rows in np.split(np.arange(len(times_s)), restarts):
        ours = times_s[rows]
        same_time = [
            other
            for other in logs
            if min(ours[-1], times_s[other[-1]]) - max(ours[0], times_s[other[0]])
            > max(np.ptp(ours), np.ptp(times_s[other])) / 2
        ]
        copies = [
            other
            for other in same_time
            if np.isin(ours + 1j * readings[rows], times_s[other] + 1j * readings[other]).all()
        ]
        numbers[rows] = numbers[copies[0][0]] if copies else len(same_time)
        if not copies:
            logs.append(rows)
    return numbers


def _in_turns(times_s: Floats, readings: Floats) -> tuple[Numbers, int]:
    """Number loggers that wrote to a file at once. Also return how many there seem to be."""
    rows, steps = np.arange(len(times_s)), np.diff(times_s)
    one_node = np.zeros_like(rows)
    is_copy = (steps == 0) & (np.diff(readings) == 0)
    if (steps == 0).any() and is_copy.sum() == (steps == 0).sum():
        return one_node, 0
    by_time, by_reading = _period(steps), _period(readings)
    # One logger whose times are rounded to seconds has uneven steps too.
    if (times_s % 1 == 0).all() and by_time and np.ptp(steps[:by_time]) <= 1 and not by_reading:
        return one_node, by_time if (steps == 0).any() else 0
    # Two loggers on one node read the same value a moment apart.
    if not by_time or (np.diff(readings) == 0).mean() > 0.9 * (1 - 1 / by_time):
        return one_node, by_time or by_reading
    places = places_in_cycle(times_s)
    return places if places.max() + 1 == by_time else rows % by_time, by_time


def _period(values: Floats) -> int:
    """Return after how many entries a clearly uneven sequence repeats itself, or 0."""
    values = values[:2000]
    if len(values) < 2 * _FEWEST_ROUNDS:
        return 0
    values = values.clip(max=np.quantile(values, 0.99, method="lower"))
    change = np.abs(np.diff(values)).mean()
    for period in range(2, min(MAX_NODES_IN_TURN, len(values) // _FEWEST_ROUNDS) + 1):
        repeats = np.abs(values[period:] - values[:-period]).mean() < change / 4
        if repeats and change > 0.1 * values.mean():
            return period
    return 0
