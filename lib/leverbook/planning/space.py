"""Every legal layout of a job."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, get_type_hints

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.planning.job import Job
from leverbook.planning.layouts import (
    AXES,
    BATCH_RULE,
    RECOMPUTE,
    SCHEDULES,
    SPLIT_SCHEDULES,
    V_SCHEDULES,
    Layout,
    broken_rules,
)
from leverbook.planning.run_arrays import Runs
from leverbook.planning.shapes import MAX_WIDTH, count_parameters
from leverbook.schema import convert, suggest

Pins = dict[str, list[Any]]

MAX_VPP, MAX_MICROBATCH = 8, 16
MIN_TOKENS_PER_CP_RANK = 1024
BATCH_ROWS = 20_000
_SP_RULE = "with sp, tp × cp must divide the sequence length"
# The axes of one step are judged together. No rule concerns the last axis, fused_loss.
_STEPS = [["tp", "pp"], ["cp"], ["ep"], ["mbs"], ["schedule", "vpp"], ["sp"], ["recompute"]]
_STEPS += [["zero"], ["first_layers", "last_layers"]]


def read_pins(texts: Iterable[str]) -> Pins:
    """Read `["tp=1,2", "zero=3"]`. A value by itself belongs to the axis before it."""
    pins: Pins = {}
    kinds, axis = get_type_hints(Layout) | {"dp": int}, ""
    for word in re.split(r"[,\s]+", re.sub(r" *= *", "=", ",".join(texts))):
        if "=" in word:
            axis, _, word = word.partition("=")
            axis = axis.lower().replace("-", "_")
        elif not word:
            continue
        if axis not in kinds:
            raise InputError(f"pin: '{axis or word}' is not AXIS=VALUE; {suggest(axis, kinds)}")
        value = convert(word.lower(), kinds[axis], "pin", axis)
        if axis == "recompute" and not re.fullmatch(RECOMPUTE, value):
            raise InputError(f"pin: recompute is '{word}'; give none, selective, full or full:N.")
        least = 0 if axis.endswith("_layers") else 1
        if kinds[axis] is int and not least <= value <= MAX_WIDTH:
            raise InputError(f"pin: {axis} is {value}; it must be from {least} to {MAX_WIDTH:,}.")
        pins[axis] = list(dict.fromkeys([*pins.get(axis, []), value]))
    return pins


def legal_layouts(job: Job, pins: Mapping[str, list[Any]]) -> pd.DataFrame:
    """List the layouts, one axis after another so that what is illegal is dropped early."""
    table = pd.DataFrame([vars(Layout(sp=True))])
    for axes in _STEPS:
        table = _legal(job, _crossed(job, table, axes, pins), axes, pins)
    return _crossed(job, table, ["fused_loss"], pins)[list(AXES)].reset_index(drop=True)


def broken_by(r: Runs) -> np.ndarray:
    """Add to the rules of every run those of Megatron and Primus, for which a plan is written."""
    broken = {
        "FSDP needs pp = 1": (r.zero == 3) & (r.pp > 1),
        "a schedule that splits the backward pass cannot recompute": (r.recompute != "none")
        & r.among("schedule", SPLIT_SCHEDULES),
        _SP_RULE: r.seq_len % (r.sequence_shards * r.cp) != 0,
    }
    rules = broken_rules(r)
    for rule, rows in broken.items():
        rules[rows & (rules == "")] = rule
    return rules


def batches(table: pd.DataFrame) -> list[pd.DataFrame]:
    """Cut a table up, to bound the memory that its stages take."""
    return [table.iloc[start : start + BATCH_ROWS] for start in range(0, len(table), BATCH_ROWS)]


def _crossed(
    job: Job, table: pd.DataFrame, axes: list[str], pins: Mapping[str, list[Any]]
) -> pd.DataFrame:
    for axis in axes:
        options = (
            [(value, True) for value in pins[axis]] if axis in pins else _options(job, table, axis)
        )
        parts = [
            table.assign(**{axis: value})[np.broadcast_to(where, len(table))]
            for value, where in options
        ]
        table = pd.concat(parts, ignore_index=True).drop_duplicates()
    return table


def _options(job: Job, t: pd.DataFrame, axis: str) -> list[tuple[Any, Any]]:
    """Return the values worth trying on an axis, each with the rows that it is tried on."""
    shape, chunks = job.model.shape, t.pp * t.vpp
    chunk = -(-shape.layers // chunks)
    match axis:
        case "tp":
            return _divisors(job.gpus, min(job.cluster.gpus_per_node or 1, shape.kv_heads))
        case "pp":
            return _divisors(job.gpus, shape.layers)
        case "cp":
            return _divisors(job.gpus, max(job.seq_len // MIN_TOKENS_PER_CP_RANK, 1))
        case "ep":
            return _divisors(max(shape.experts, 1), job.gpus)
        case "mbs":
            return _divisors(job.global_batch, MAX_MICROBATCH)
        case "schedule":
            # No framework that a plan exports to runs zb2p.
            return [(name, True) for name in SCHEDULES if name != "zb2p"]
        case "vpp":
            fixed = 1 + t.schedule.isin(["interleaved", *V_SCHEDULES])
            more = [
                (v, (t.schedule == "interleaved") & (t.pp * v <= shape.layers))
                for v in range(3, MAX_VPP + 1)
            ]
            return [(fixed, True), *more]
        case "sp":
            return [(False, True), (True, t.tp > 1)]
        case "recompute":
            counts = [chunk * quarters // 4 for quarters in (1, 2, 3)]
            some = [("full:" + count.astype(str), count > 0) for count in counts]
            return [("none", True), ("selective", True), *some, ("full", True)]
        case "zero":
            has_replicas = job.gpus > t.pp * t.tp
            return [(1, True), (0, has_replicas), (3, has_replicas)]
        case "last_layers":
            lighter = _layers_beside_head(job, chunks)
            return [(0, True), (lighter, (t.pp > 1) & (lighter < shape.layers // chunks))]
        case "fused_loss":
            return [(True, True), (False, True)]
    return [(0, True)]


def _divisors(number: int, most: int) -> list[tuple[int, bool]]:
    return [(n, True) for n in range(1, min(number, most) + 1) if number % n == 0]


def _layers_beside_head(job: Job, chunks: pd.Series) -> pd.Series:
    """Return how many layers make the last chunk, with the head, no slower than the others."""
    shape = job.model.shape
    table = shape.vocab * shape.hidden
    tables = (2 - shape.tied) * table + shape.lookup_rows * shape.hidden
    layer = (count_parameters(shape, shape.topk) - tables) / shape.layers
    head = math.ceil(table / layer - 0.25)
    return (-(-(shape.layers + head) // chunks) - head).clip(lower=1)


def _legal(
    job: Job, table: pd.DataFrame, axes: list[str], pins: Mapping[str, list[Any]]
) -> pd.DataFrame:
    """Drop what breaks a rule that no later axis can mend; refuse if nothing is left."""
    rules = np.concatenate([broken_by(Runs(job.rows(part))) for part in batches(table)])
    if "cp" in axes and "dp" in pins:
        is_pinned = (job.gpus / (table.tp * table.pp * table.cp)).isin(pins["dp"])
        rules = np.where(is_pinned, rules, "tp × pp × cp × dp must be the GPUs")
    # A larger cp leaves fewer replicas to divide the batch among.
    is_legal = (rules == "") | (("tp" in axes) & (rules == BATCH_RULE))
    # Until its turn sp is on, and it can still be turned off.
    is_legal |= (rules == _SP_RULE) & (_STEPS.index(axes) < _STEPS.index(["sp"]))
    if not is_legal.any():
        # Each axis starts from its plainest value, so the first layout fails by what was asked.
        pinned = " ".join(f"{axis}={','.join(map(str, values))}" for axis, values in pins.items())
        raise InputError(
            f"No layout{f' with {pinned}' if pins else ''} is legal for {job.model.name} on "
            f"{job.gpus} GPUs with a global batch of {job.global_batch}: "
            f"{rules[0]}. Change {'a pin, ' if pins else ''}the GPUs or the batch."
        )
    return table[is_legal]
