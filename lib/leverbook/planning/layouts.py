"""How a job is spread over GPUs, and the rules that this must keep."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, Literal, get_args

import numpy as np

Schedule = Literal["1f1b", "interleaved", "zb1p", "zb2p", "zbv", "v-half", "v-min"]
SCHEDULES: tuple[str, ...] = get_args(Schedule)
V_SCHEDULES = ("zbv", "v-half", "v-min")
# These compute weight gradients apart from input gradients.
SPLIT_SCHEDULES = ("zb1p", "zb2p", *V_SCHEDULES)
BATCH_RULE = "mbs × dp must divide the global batch"
RECOMPUTE = r"none|selective|selective_op|norm\+act|full(?::[1-9]\d{0,3})?"


@dataclass(frozen=True)
class Layout:
    """The choices of a search. The data-parallel degree is what is left of the GPUs."""

    tp: int = 1
    pp: int = 1
    vpp: int = 1
    cp: int = 1
    ep: int = 1
    zero: Literal[0, 1, 2, 3] = 1
    sp: bool = False
    schedule: Schedule = "1f1b"
    # "full:N" recomputes N layers of each chunk.
    recompute: str = "none"
    mbs: int = 1
    fused_loss: bool = False
    # Layers in the first and the last chunk of the pipeline; 0 leaves that to `chunk_layers`.
    first_layers: int = 0
    last_layers: int = 0


AXES = tuple(field.name for field in fields(Layout))


def describe(row: Mapping[str, Any]) -> str:
    """Name a layout by what differs from plain data parallelism."""
    degrees = [f"{x.upper()} {row[x]}" for x in ("tp", "cp", "pp", "ep", "dp") if row[x] > 1]
    chunks = f" ×{row['vpp']}" if row["schedule"] == "interleaved" else ""
    sharding = ["no sharding", "ZeRO-1", "ZeRO-2", "FSDP"][row["zero"]]
    chunk = "chunk" if row["vpp"] > 1 else "stage"
    kind, _, count = row["recompute"].partition(":")
    each = f" of each {chunk}" if row["pp"] > 1 else ""
    recompute = f"recompute {_layers(int(count))}{each}" if count else f"{kind} recompute"
    options = {
        row["schedule"] + chunks: row["pp"] > 1,
        sharding: row["dp"] * row["cp"] > 1,
        f"micro-batch {row['mbs']}": True,
        recompute: kind != "none",
        "no SP": row["tp"] > 1 and not row["sp"],
        "unfused loss": not row["fused_loss"],
        f"{_layers(row['first_layers'])} in the first {chunk}": row["first_layers"],
        f"{_layers(row['last_layers'])} in the last {chunk}": row["last_layers"],
    }
    return ", ".join([*degrees, *(text for text, shown in options.items() if shown)])


def _layers(count: int) -> str:
    return "1 layer" if count == 1 else f"{count} layers"


@lru_cache(maxsize=4096)
def chunk_layers(layers: int, chunks: int, first: int = 0, last: int = 0) -> tuple[int, ...]:
    """Split the layers as evenly as the given ends allow.

    The short chunks are the last, which also holds the head, and then the earliest, which hold
    the most activations.
    """
    fixed = {index: size for index, size in ((0, first), (chunks - 1, last)) if size}
    free = [index for index in dict.fromkeys([chunks - 1, *range(chunks)]) if index not in fixed]
    size, spare = divmod(layers - sum(fixed.values()), len(free) or 1)
    sizes = fixed | {index: size + (n >= len(free) - spare) for n, index in enumerate(free)}
    return tuple(sizes[index] for index in range(chunks))


def chunk_stage(chunk: int, pp: int, v_shaped: bool) -> int:
    """Return the stage that holds a chunk: round robin, or down and back up in a V."""
    return 2 * pp - 1 - chunk if v_shaped and chunk >= pp else chunk % pp


def broken_rules(r: Any) -> np.ndarray:
    """Return for each of the runs `r` the first rule that it breaks, or ""."""
    chunks, ends = r.pp * r.vpp, np.sign(r.first_layers) + np.sign(r.last_layers)
    middle = r.layers - r.first_layers - r.last_layers
    split = r.among("schedule", SPLIT_SCHEDULES)
    wanted_vpp = np.where(r.among("schedule", V_SCHEDULES), 2, 1)
    rules = {
        "tp × pp × cp must divide the GPUs": r.gpus % (r.tp * r.pp * r.cp) == 0,
        "dp must be the GPUs over tp × pp × cp": r.dp * r.tp * r.pp * r.cp == r.gpus,
        "tp must divide the heads": r.heads % r.tp == 0,
        "tp must divide the KV heads, or be a multiple of them": (r.kv_heads % r.tp == 0)
        | (r.tp % r.kv_heads == 0),
        "tp must divide the width of the MLP": r.ffn % r.tp == 0,
        "2 × cp must divide the sequence length": (r.cp == 1) | (r.seq_len % (2 * r.cp) == 0),
        "ep must be 1 for a dense model": (r.experts > 0) | (r.ep == 1),
        "ep must divide the experts": r.experts % r.ep == 0,
        "ep must divide the GPUs of a stage": r.gpus // r.pp % r.ep == 0,
        "experts with tp above 1 need sp": (r.experts == 0) | (r.tp == 1) | (r.sp == 1),
        BATCH_RULE: r.gbs % (r.mbs * r.dp) == 0,
        # The embedding and the head may each stand for a layer.
        "pp × vpp cannot exceed the layers by more than 2": chunks <= r.layers + 2,
        "a schedule other than 1f1b needs pp above 1": (r.pp > 1) | (r.schedule == "1f1b"),
        "vpp must be above 1 for interleaved, 2 for the V schedules and 1 for the rest": np.where(
            r.schedule == "interleaved", r.vpp > 1, r.vpp == wanted_vpp
        ),
        "interleaved needs a multiple of pp micro-batches": (r.schedule != "interleaved")
        | (r.microbatches % r.pp == 0),
        "a schedule that splits the backward pass cannot recompute whole layers": ~split
        | (r.recomputed == 0),
        "first_layers and last_layers need pp above 1": (r.pp > 1) | (ends == 0),
        "first_layers and last_layers must leave a layer for each other chunk, and none over": (
            ends == 0
        )
        | np.where(chunks > ends, middle >= chunks - ends, middle == 0),
        "fp8 needs a GPU that has it": (r.precision != "fp8") | (r.has_fp8 == 1),
    }
    holds = np.stack([*rules.values(), np.zeros(len(r), bool)])
    return np.array([*rules, ""], dtype=object)[holds.argmin(axis=0)]
