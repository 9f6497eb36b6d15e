"""Time beyond the roofline, derived again. The claim says only which ops it is about."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from leverbook.recheck.counting import COUNTERS, Op
from leverbook.recheck.events import Events, Label
from leverbook.recheck.surroundings import count_with, related_labels
from leverbook.recheck.sweep import Spans, Sweep

_PRECISIONS = {
    "float8": "fp8",
    "bfloat16": "bf16",
    "half": "fp16",
    "double": "fp64",
    "float": "fp32",
}
_BY_KERNEL = {"custom", "custom_matrix", "library_optimizer"}


class Beyond(NamedTuple):
    # Nanoseconds by the side that bounds the ops.
    counted: dict[str, float]
    # The whole time of the ops that could not be counted here, by family.
    uncounted: defaultdict[str, float]


def beyond_roofline(
    events: Events,
    compute: np.ndarray,
    gpu: np.ndarray,
    op_of: np.ndarray,
    families: Mapping[str, str],
    peak: Mapping[str, Any],
    window: Spans,
) -> Beyond:
    """Return how long the named ops take beyond their roofline."""
    whole, inside = _even_shares(events.spans(compute), window)
    # These models go by a kernel's name, and have no second count.
    uncounted: defaultdict[str, float] = defaultdict(float)
    linked = op_of[compute] >= 0
    for family in set(families.values()) & _BY_KERNEL:
        is_named = np.array([families.get(label.name) == family for label in events.labels])
        if (rows := is_named[events.label[compute]]).any():
            uncounted[family] += inside[rows].sum()
            linked &= ~rows
    kernels, whole, inside = compute[linked], whole[linked], inside[linked]
    calls, call = np.unique(op_of[kernels], return_inverse=True)

    # One op with one set of arguments may run on several threads.
    kinds: dict[tuple[Any, ...], int] = {}
    kind_of = np.array([kinds.setdefault((x.name, x.arguments), len(kinds)) for x in events.labels])
    kind, related = kind_of[events.label[calls]], related_labels(events, calls, families)
    for at, numbers in zip(np.searchsorted(calls, list(related)), related.values(), strict=True):
        kind[at] = kinds.setdefault((kind[at], numbers), len(kinds))
    copying = op_of[np.setdiff1d(gpu, compute)]
    copies = set(kind_of[events.label[copying[copying >= 0]]].tolist())
    counts, count = np.bincount(kind), len(events.labels)
    taken_ns, inside_ns = (np.bincount(kind[call], ns) for ns in (whole, inside))
    blocks = np.array([label.blocks for label in events.labels])[events.label[kernels]]
    blocks = np.bincount(kind[call], blocks)
    launched: defaultdict[int, list[str]] = defaultdict(list)
    for pair in np.unique(kind[call] * count + events.label[kernels]).tolist():
        launched[pair // count].append(events.labels[pair % count].name)

    beyond = Beyond({"compute": 0.0, "memory_bandwidth": 0.0}, uncounted)
    for number, first in zip(*np.unique(kind, return_index=True), strict=True):
        label = events.of(calls[first])
        is_transfer = number in copies and label.name == "aten::copy_"
        if label.name not in families or is_transfer or not taken_ns[number]:
            continue
        around = related.get(calls[first])
        try:
            names = "\n".join(launched[number])
            op = Op.of(label.name, label.arguments, names, blocks[number] / counts[number])
            labels = None if around is None else [events.labels[at] for at in around]
            least = least_ns(op, families[label.name], peak, labels)
        except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError):
            beyond.uncounted[families[label.name]] += inside_ns[number]
            continue
        side = max(least, key=least.__getitem__)
        wasted = 1 - counts[number] * least[side] / taken_ns[number]
        beyond.counted[side] += max(wasted, 0) * inside_ns[number]
    return beyond


def _even_shares(kernels: Spans, window: Spans) -> tuple[np.ndarray, np.ndarray]:
    """Divide each moment among the kernels that run in it: all moments, and the window's."""
    sweep = Sweep({"kernels": kernels, "window": window})
    first, past = (np.searchsorted(sweep.edges, times) for times in kernels)
    count = len(sweep.edges)
    running = np.cumsum(np.bincount(first, minlength=count) - np.bincount(past, minlength=count))
    each = sweep.lengths / np.maximum(running[:-1], 1)
    whole, inside = (np.append(0, np.cumsum(ns)) for ns in (each, each * sweep.open["window"]))
    return whole[past] - whole[first], inside[past] - inside[first]


def least_ns(
    op: Op, family: str, peak: Mapping[str, Any], around: list[Label] | None = None
) -> dict[str, float]:
    """Return the least time of one call, on either side of the roofline."""
    if op.values and isinstance(stated := op.values[0], dict):
        # A compiler's own count: there is nothing to count again.
        is_matrix = stated["family"] in ("gemm", "convolution", "attention")
        flops, moved, precision = stated["flops"] * is_matrix, stated["bytes"], stated["dtype"]
    else:
        if around is None:
            flops, moved = COUNTERS[family](op)
        else:
            others = [Op.of(x.name, x.arguments) for x in around if x.role == "op" and x.arguments]
            flops, moved = count_with(op, family, others, around[0].name if around else "")
        precision = _PRECISIONS.get(_operand_word(op), "") if flops else ""
    if moved <= 0:
        raise ValueError("empty tensors")
    if op.has("moe_forward") and re.search("(matmul|gemm|bmm).*(fp8|e4m3)", op.kernel, re.I):
        precision = "fp8"
    on_tf32 = re.search("tf32|s1688|tensorop", op.kernel, re.I)
    if precision == "fp32" and on_tf32 and "tf32" in peak["tflops"]:
        precision = "tf32"
    compute_ns = flops / peak["tflops"][precision] / 1e3 if flops else 0.0
    return {"compute": compute_ns, "memory_bandwidth": moved / peak["tb_per_s"] / 1e3}


def _operand_word(op: Op) -> str:
    """A product in eight bits may list its wider result, or its bias, first."""
    words = [tensor.word for tensor in op.tensors if len(tensor.dims) > 1][:3] or [
        op.tensors[0].word
    ]
    return "float8" if words.count("float8") > 1 else words[0]
