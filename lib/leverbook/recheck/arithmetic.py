"""Time beyond the roofline, derived again. The claim says only which ops it is about."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from leverbook.recheck.counting import COUNTERS, Op
from leverbook.recheck.events import Events
from leverbook.recheck.sweep import Spans, Sweep

_PRECISIONS = {
    "float8": "fp8",
    "bfloat16": "bf16",
    "half": "fp16",
    "double": "fp64",
    "float": "fp32",
}


class Beyond(NamedTuple):
    # Nanoseconds by the side that bounds the ops.
    counted: dict[str, float]
    # The whole time of the ops that could not be counted here, by family.
    uncounted: Counter[str]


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
    linked = op_of[compute] >= 0
    kernels, whole, inside = compute[linked], whole[linked], inside[linked]
    calls, call = np.unique(op_of[kernels], return_inverse=True)

    # One op with one set of arguments may run on several threads.
    kinds: dict[tuple[str, bytes | None], int] = {}
    kind_of = np.array([kinds.setdefault((x.name, x.arguments), len(kinds)) for x in events.labels])
    kind = kind_of[events.label[calls]]
    copying = op_of[np.setdiff1d(gpu, compute)]
    copies = set(kind_of[events.label[copying[copying >= 0]]].tolist())
    on_tf32 = op_of[events.where("kernel", "(?i)tf32|s1688|tensorop")]
    tf32 = set(kind_of[events.label[on_tf32[on_tf32 >= 0]]].tolist())
    counts = np.bincount(kind)
    taken_ns, inside_ns = (np.bincount(kind[call], ns) for ns in (whole, inside))
    blocks = np.array([label.blocks for label in events.labels])[events.label[kernels]]
    blocks = np.bincount(kind[call], blocks)

    beyond = Beyond({"compute": 0.0, "memory_bandwidth": 0.0}, Counter())
    for number, first in zip(*np.unique(kind[call], return_index=True), strict=True):
        label, kernel = events.of(op_of[kernels[first]]), events.of(kernels[first])
        is_transfer = number in copies and label.name == "aten::copy_"
        if label.name not in families or is_transfer or not taken_ns[number]:
            continue
        try:
            op = Op.of(label.name, label.arguments, kernel.name, blocks[number] / counts[number])
            least = least_ns(op, families[label.name], peak, number in tf32)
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


def least_ns(op: Op, family: str, peak: Mapping[str, Any], on_tf32: bool) -> dict[str, float]:
    """Return the least time of one call, on either side of the roofline."""
    if op.values and isinstance(stated := op.values[0], dict):
        # A compiler's own count: there is nothing to count again.
        is_matrix = stated["family"] in ("gemm", "convolution", "attention")
        flops, moved, precision = stated["flops"] * is_matrix, stated["bytes"], stated["dtype"]
    else:
        flops, moved = COUNTERS[family](op)
        precision = _PRECISIONS.get(_operand_word(op), "") if flops else ""
    if moved <= 0:
        raise ValueError("empty tensors")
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
