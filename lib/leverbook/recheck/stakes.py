"""The time at stake in a piece of advice, derived again from its description."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from leverbook.recheck.events import Events, Label
from leverbook.recheck.sweep import Spans, Sweep


@dataclass
class StakeParts:
    """One rank's part of a stake. Waiting needs all ranks, so it is added later."""

    window: Spans
    layers: dict[str, Spans]


def ops_in(stakes: Mapping[str, Any]) -> set[str]:
    """Return the ops whose sizes must be read."""
    listed = (ops for stake in stakes.values() for ops in stake["kernels"].values())
    return {op for ops in listed for op, _ in ops if op}


def find_parts(
    stake: Mapping[str, Any],
    events: Events,
    gpu: np.ndarray,
    op_of: np.ndarray,
    kinds: Mapping[str, Spans],
) -> StakeParts:
    """`op_of` gives each GPU event's op, and `kinds` the time of each kind of claim."""
    zero = events.start[gpu if len(gpu) else events.where("op note")].min()
    begin, end = (np.array([zero + edge]) for edge in stake["window_ns"])
    layers = {kind: kinds[kind] for kind in stake["kinds"] if kind in kinds}
    if stake["inside"]:
        around = events.spans(events.where("op call note", stake["inside"]))
        sweep = Sweep({"around": around, "busy": events.spans(gpu)})
        layers["inside"] = sweep.spans(sweep.open["around"] & ~sweep.open["busy"])
    if stake["kernels"]:
        rows = gpu if len(gpu) else events.where("op")
        rows = rows[(events.end[rows] > begin) & (events.start[rows] < end)]
        owner = op_of[rows] if len(gpu) else rows
        count = len(events.labels) + 1
        pairs = events.label[rows] * count + np.append(events.label, count - 1)[owner]
        fitting = [
            pair
            for pair in np.unique(pairs).tolist()
            if _is_listed(
                stake["kernels"].get(events.labels[pair // count].name if len(gpu) else "", []),
                events.labels[pair % count] if pair % count < count - 1 else None,
            )
        ]
        layers["kernels"] = events.spans(rows[np.isin(pairs, fitting)])
    return StakeParts((begin, end), layers)


def _is_listed(listed: list[Any], op: Label | None) -> bool:
    name = op.name if op else ""
    candidates = [sizes for listed_name, sizes in listed if listed_name == name]
    if any(listed_name is None for listed_name, _ in listed):
        return True
    if not candidates:
        return False
    try:
        own = json.loads(((op and op.arguments) or b"[null]").decode(errors="replace"))[0]
    except (ValueError, RecursionError):
        own = None
    return (own if isinstance(own, list) else []) in map(json.loads, candidates)


def total_ms(stake: Mapping[str, Any], parts: StakeParts, waiting: Spans) -> float:
    """Return the union of the parts within the window, for one step."""
    layers = parts.layers | ({"straggler": waiting} if "straggler" in stake["kinds"] else {})
    sweep = Sweep({"window": parts.window, **layers})
    covered = np.any([sweep.open[name] for name in layers], axis=0)
    return sweep.total(covered & sweep.open["window"]) / stake["steps"] / 1e6
