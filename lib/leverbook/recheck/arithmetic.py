"""Time beyond the roofline, with FLOPs and bytes counted again.

The claim says which ops it is about. Their arguments are found here by what they look like,
where the analysis goes by their position.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np

from leverbook.recheck.events import Events, Label
from leverbook.recheck.sweep import Spans

# The first word that the type's name holds decides.
_WIDTHS = {"float8": 1, "bfloat16": 2, "half": 2, "double": 8, "float": 4, "long": 8, "short": 2}
_WIDTHS |= {"int": 4, "char": 1, "byte": 1, "bool": 1}
_PRECISIONS = {
    "float8": "fp8",
    "bfloat16": "bf16",
    "half": "fp16",
    "double": "fp64",
    "float": "fp32",
}


class _Tensor(NamedTuple):
    dims: list[int]
    word: str

    def numel(self) -> int:
        return prod(self.dims)

    def nbytes(self) -> int:
        return prod(self.dims) * _WIDTHS[self.word]


def beyond_roofline(
    events: Events,
    compute: np.ndarray,
    gpu: np.ndarray,
    op_of: np.ndarray,
    families: Mapping[str, str],
    peak: Mapping[str, Any],
    window: Spans,
) -> dict[str, float]:
    """Return the nanoseconds that the named ops take beyond their roofline, by bounding side."""
    compute = compute[np.argsort(events.start[compute], kind="stable")]
    start, end = (np.clip(t, window[0][0], window[1][0]) for t in events.spans(compute))
    alone = np.diff(np.maximum.accumulate(end), prepend=window[0][0])
    alone = np.minimum(alone, end - start)
    linked = op_of[compute] >= 0
    kernels, alone = compute[linked], alone[linked]
    calls, call = np.unique(op_of[kernels], return_inverse=True)
    first, last = np.full(len(calls), np.iinfo(np.int64).max), np.zeros(len(calls), np.int64)
    np.minimum.at(first, call, events.start[kernels])
    np.maximum.at(last, call, events.end[kernels])
    taken = np.minimum(np.bincount(call, events.end[kernels] - events.start[kernels]), last - first)

    # One op with one set of arguments may run on several threads.
    kinds: dict[tuple[str, bytes | None], int] = {}
    kind_of = np.array([kinds.setdefault((x.name, x.arguments), len(kinds)) for x in events.labels])
    kind = kind_of[events.label[calls]]
    others = op_of[np.setdiff1d(gpu, compute)]
    excluded = set(kind_of[events.label[others[others >= 0]]].tolist())
    on_tf32 = op_of[events.where("kernel", "(?i)tf32|s1688|tensorop")]
    tf32 = set(kind_of[events.label[on_tf32[on_tf32 >= 0]]].tolist())
    counts, taken_ns = np.bincount(kind), np.bincount(kind, taken)
    alone_ns = np.bincount(kind[call], alone)
    beyond = {"compute": 0.0, "memory_bandwidth": 0.0}
    for number, example in zip(*np.unique(kind, return_index=True), strict=True):
        label = events.of(calls[example])
        if label.name in families and number not in excluded and taken_ns[number]:
            with suppress(LookupError, TypeError, ValueError, ArithmeticError):
                least = _least_ns(label, families[label.name], peak, number in tf32)
                side = max(least, key=least.__getitem__)
                wasted = 1 - counts[number] * least[side] / taken_ns[number]
                beyond[side] += max(wasted, 0) * alone_ns[number]
    return beyond


def _least_ns(
    label: Label, family: str, peak: Mapping[str, Any], on_tf32: bool
) -> dict[str, float]:
    dims, types, values = json.loads(label.arguments or b"")
    tensors = [
        _Tensor(sizes, word)
        for sizes, name in zip(dims, types, strict=False)
        if (word := next((w for w in _WIDTHS if w in name.lower()), None))
        and not re.match("Int$|Bool$|Double$|.*complex", name)
    ]
    flops, moved = _COUNTERS[family](label.name, tensors, values)
    if moved <= 0:
        raise ValueError("empty tensors")
    precision = _PRECISIONS.get(tensors[0].word, "")
    if precision == "fp32" and on_tf32 and "tf32" in peak["tflops"]:
        precision = "tf32"
    compute_ns = flops / peak["tflops"][precision] / 1e3 if flops else 0.0
    return {"compute": compute_ns, "memory_bandwidth": moved / peak["tb_per_s"] / 1e3}


def _gemm(name: str, tensors: list[_Tensor], _: Any) -> tuple[int, int]:
    operands = tensors[: 3 if "add" in name else 2]
    left, right = operands[-2:]
    results = left.numel() // left.dims[-1] * right.dims[-1]
    width = 2 if "scaled" in name else _WIDTHS[left.word]
    flops = results * (2 * left.dims[-1] + len(operands) - 2)
    return flops, sum(tensor.nbytes() for tensor in operands) + results * width


def _convolution(name: str, tensors: list[_Tensor], values: list[str]) -> tuple[int, int]:
    lists = [json.loads(value.lower()) for value in values if value.startswith("[")]
    flags = [value == "True" for value in values if value in ("True", "False")]
    is_library = "cudnn" in name or "miopen" in name
    transposed = "transpose" in name or (not is_library and any(flags[:1]))
    if name.endswith("backward"):
        result, image, weight = tensors[:3]
        wanted = lists[-1][0] + lists[-1][1]
        positions = (image if transposed else result).numel() // weight.dims[0]
        return wanted * 2 * positions * weight.numel(), result.nbytes() + wanted * (
            image.nbytes() + weight.nbytes()
        )
    image, weight = tensors[:2]
    if is_library:
        padding, stride, dilation = lists[0], lists[-2], lists[-1]
    else:
        stride, padding, dilation = lists[-3:] if "depthwise" in name else lists[:3]
    positions = image.dims[0]
    for axis, (size, taps) in enumerate(zip(image.dims[2:], weight.dims[2:], strict=True)):
        step, pad, gap = (each[axis % len(each)] for each in (stride, padding, dilation))
        field = gap * (taps - 1) + 1 - 2 * pad
        positions *= (
            (size - 1) * step + field if transposed else len(range(0, size - field + 1, step))
        )
    channels = weight.dims[0]
    if transposed:
        channels = weight.dims[1] * next(
            int(value) for value in [*values, "1"] if value.isdecimal()
        )
    applied = image.numel() // image.dims[1] if transposed else positions
    return (
        2 * applied * weight.numel(),
        image.nbytes() + weight.nbytes() + positions * channels * _WIDTHS[image.word],
    )


def _attention(name: str, tensors: list[_Tensor], values: list[str]) -> tuple[int, int]:
    is_backward = name.endswith("backward")
    query, key, value = tensors[is_backward:][:3]
    heads_first = "scaled_dot" in name or "cudnn" in name
    batch, *middle, key_width = query.dims
    heads, queries = middle if heads_first else reversed(middle)
    keys = key.dims[2 if heads_first else 1]
    # The causal flag is the first flag after the dropout rate.
    dropout = [("." in text) for text in values].index(True)
    flag = [text for text in values[dropout:] if text in ("True", "False", "0", "1", "2")][:1].pop()
    pairs = (
        batch
        * heads
        * queries
        * keys
        // (2 if flag not in ("False", "0") and queries == keys else 1)
    )
    flops = 2 * pairs * (key_width + value.dims[-1])
    moved = (
        query.nbytes() * (key_width + value.dims[-1]) // key_width + key.nbytes() + value.nbytes()
    )
    return (2 * flops + 2 * pairs * key_width, 2 * moved) if is_backward else (flops, moved)


def _elementwise(name: str, tensors: list[_Tensor], _: Any) -> tuple[int, int]:
    read = sum(tensor.nbytes() for tensor in tensors)
    if name.endswith(("copy_", "fill_", "zero_")):
        return 0, read
    depth = max(len(tensor.dims) for tensor in tensors)
    results = prod(
        max(t.dims[-axis] for t in tensors if len(t.dims) >= axis) for axis in range(1, depth + 1)
    )
    width = max(_WIDTHS[tensor.word] for tensor in tensors if tensor.dims or not depth)
    return 0, read + results * (1 if re.search("::(eq|ne|[lg][te])$", name) else width)


_COUNTERS = {
    "gemm": _gemm,
    "convolution": _convolution,
    "attention": _attention,
    "normalization": lambda name, tensors, _: (0, tensors[0].nbytes() * (2 + ("backward" in name))),
    "elementwise": _elementwise,
    "reduction": lambda name, tensors, _: (0, tensors[0].nbytes()),
}
