"""FLOPs and bytes, counted again for each family of ops that the recheck knows.

Arguments are found here by what they look like, where the analysis goes by their position.
A counter raises LookupError or ValueError for a call that it cannot count.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

# The first word that the type's name holds decides.
_WIDTHS = {"float8": 1, "bfloat16": 2, "half": 2, "double": 8, "float": 4, "long": 8, "short": 2}
_WIDTHS |= {"int": 4, "char": 1, "byte": 1, "bool": 1}
_MOST_QUERIES = 2**24
_THREE_OPERANDS = "where|addc|lerp|clamp_?$|masked_fill|loss|cross_entropy"
_TWO_OPERANDS = (
    "backward|::(add|sub|mul|div|pow|eq|ne|[lg][te]|atan2|xlogy|fmod|remainder|floor_divide)_?$"
    "|m(ax|in)(imum)?_?$|(bitwise|logical)_(and|x?or)|copysign|logaddexp|prelu"
    "|hypot|heaviside|_shift|masked_scale"
)


class Tensor(NamedTuple):
    dims: list[int]
    word: str

    def numel(self) -> int:
        return prod(self.dims)

    def width(self) -> int:
        return _WIDTHS[self.word]

    def nbytes(self) -> int:
        return prod(self.dims) * _WIDTHS[self.word]


class Op(NamedTuple):
    name: str
    dims: list[Any]
    types: list[str]
    values: list[str]
    tensors: list[Tensor]
    # The names of its kernels, a line each, and the thread blocks of a call.
    kernel: str
    blocks: float

    @classmethod
    def of(cls, name: str, arguments: bytes | None, kernel: str = "", blocks: float = 0) -> Op:
        dims, types, values = json.loads(arguments or b"")
        tensors = [
            Tensor(sizes, word)
            for sizes, kind in zip(dims, types, strict=False)
            if (word := next((w for w in _WIDTHS if w in kind.lower()), None))
            and not re.match("Int$|Bool$|Double$|.*complex|.*float4", kind, re.I * (kind[0] == "c"))
        ]
        return cls(name, dims, types, values or [], tensors, kernel, blocks)

    def has(self, pattern: str) -> bool:
        return re.search(pattern, self.name, re.I) is not None

    def whole_numbers(self) -> list[int]:
        return [int(text) for text in self.values if re.fullmatch(r"-?\d+", text)]

    def lists(self) -> list[list[int]]:
        return [json.loads(text.lower()) for text in self.values if text.startswith("[")]

    def total_bytes(self) -> int:
        return sum(tensor.nbytes() for tensor in self.tensors)

    def listed_width(self) -> int:
        words = re.findall(
            r"Opaque\w+<(\d+)|\b(bfloat16|half|float|double|long)\b", self.kernel, re.I
        )
        size, word = max(words, key=lambda found: bool(found[0]))
        return int(size) if size else _WIDTHS[word.lower()]


def _gemm(op: Op) -> tuple[float, float]:
    if not op.has("^aten::") or op.has("pack"):
        return _gemm_of_library(op)
    operands = op.tensors[: 3 if op.has("add") else 2]
    left, right = operands[-2:]
    results = left.numel() // left.dims[-1] * right.numel() // prod(right.dims[:-1] or right.dims)
    width = 4 if op.has("_int_") else _WIDTHS[left.word]
    if op.has("scaled"):
        width = {6: 4, 23: 1, 24: 1, 25: 1, 26: 1}.get([*op.whole_numbers(), 0][0], 2)
    flops = results * (2 * left.dims[-1] + len(operands) - 2)
    return flops, sum(tensor.nbytes() for tensor in operands) + results * width


def _gemm_of_library(op: Op) -> tuple[float, float]:
    if op.has("backward|fp4|a4w4"):
        raise ValueError("its sizes are not among its arguments")
    matrices = [tensor for tensor in op.tensors if len(tensor.dims) > 1]
    if len(matrices) > 2 and matrices[2].dims == [matrices[1].dims[-1], matrices[0].dims[-1]]:
        matrices = matrices[matrices[0].dims[:-1] == matrices[1].dims[:-1] :]
    data, weights = sorted(matrices[:2], key=lambda tensor: -len(tensor.dims))
    sides = weights.dims[-2:]
    sides.remove(data.dims[-1])
    moved = data.numel() // data.dims[-1] * sides[0] * max(_WIDTHS[data.word], 2)
    return 2 * data.numel() * sides[0], moved + data.nbytes() + weights.nbytes()


def _recurrent(op: Op) -> tuple[float, float]:
    data, times = op.tensors[0], 1 + op.has("backward")
    matrices = [dims for dims in op.dims[op.types.index("TensorList")] if dims[1:]]
    weights = sum(rows * columns for rows, columns in matrices)
    flops = 2 * weights * data.numel() // data.dims[-1]
    return times * flops, times * data.width() * (2 * data.numel() + weights)


def _convolution(op: Op) -> tuple[float, float]:
    lists = op.lists()
    flags = [value == "True" for value in op.values if value in ("True", "False")]
    is_library = op.has("cudnn|miopen") and not op.has("relu")
    transposed = op.has("transpose") or (not op.has("cudnn|miopen") and any(flags[:1]))
    if op.has("backward$"):
        result, image, weight = op.tensors[:3]
        wanted = lists[-1][0] + lists[-1][1]
        positions = (image if transposed else result).numel() // weight.dims[0]
        moved = result.nbytes() + wanted * (image.nbytes() + weight.nbytes())
        return wanted * 2 * positions * weight.numel(), moved
    image, weight = op.tensors[:2]
    if is_library:
        padding, stride, dilation = lists[0], lists[-2], lists[-1]
    else:
        stride, padding, dilation = lists[-3:] if op.has("depthwise") else lists[:3]
    positions = image.dims[0]
    for axis, (size, taps) in enumerate(zip(image.dims[2:], weight.dims[2:], strict=True)):
        step, pad, gap = (each[axis % len(each)] for each in (stride, padding, dilation))
        field = gap * (taps - 1) + 1 - 2 * pad
        positions *= (
            (size - 1) * step + field if transposed else len(range(0, size - field + 1, step))
        )
    channels = weight.dims[1] * [*op.whole_numbers(), 1][0] if transposed else weight.dims[0]
    applied = image.numel() // image.dims[1] if transposed else positions
    moved = image.nbytes() + weight.nbytes() + positions * channels * _WIDTHS[image.word]
    return 2 * applied * weight.numel(), moved


def _scores(op: Op, queries: float, keys: float) -> float:
    """Count the scores of one head and sequence, a query at a time."""
    # The causal flag comes after the dropout rate or the scale, and the window after the flag.
    later = op.values[[("." in text) for text in op.values].index(True) :]
    flags = [at for at, text in enumerate(later) if text in ("True", "False", "0", "1", "2")]
    at = flags[op.has("(mha|v3|fa2).*varlen|batch_prefill")]
    is_causal = later[at] not in ("False", "0")
    sides = [int(text) for text in later[at + 1 :] if re.fullmatch(r"-?\d+", text)]
    before, after = [sides[-1] - 1, -1] if sides and op.has("efficient") else [*sides, -1, -1][:2]
    if not 0 <= before < keys and is_causal and queries == keys:
        return queries * keys / 2
    if queries > _MOST_QUERIES:
        raise ValueError("too many queries")
    from_start = op.has("^aten::(?!.*flash)") and later[at] != "2"
    place = np.arange(round(queries)) + (0 if from_start else keys - queries)
    last = place + 1 + (0 if is_causal else after if after >= 0 else keys + queries)
    first = place - (before if before >= 0 else keys + queries)
    return float((np.clip(last, 0, keys) - np.clip(first, 0, keys)).sum())


def _attention(op: Op) -> tuple[float, float]:
    if op.has("^FusedAttn"):
        raise ValueError("its mask is not among its arguments")
    is_backward = op.has("backward|bwd")
    query, key, value = [t for t in op.tensors if len(t.dims) > 2][is_backward:][:3]
    starts = [t.numel() for t in op.tensors if t.word == "int" and len(t.dims) == 1]
    if starts and starts[0] > 1:
        (queries, heads, _), keys = query.dims[-3:], key.dims[-3]
        longest = np.minimum([n for n in op.whole_numbers() if n > 0][:2], [queries, keys])
        others = starts[0] - 2
        pairs = _scores(op, *(longest if others else (queries, keys)))
        if others:
            pairs += others * _scores(op, *(([queries, keys] - longest) / others))
    else:
        axis = 2 if op.has("scaled_dot|cudnn") else 1
        heads = query.dims[0] * query.dims[3 - axis]
        pairs = _scores(op, query.dims[axis], key.dims[axis])
    key_width, value_width = query.dims[-1], value.dims[-1]
    flops = 2 * heads * pairs * (key_width + value_width)
    moved = query.nbytes() * (key_width + value_width) // key_width + key.nbytes() + value.nbytes()
    return (2 * flops + 2 * heads * pairs * key_width, 2 * moved) if is_backward else (flops, moved)


def _elementwise(op: Op) -> tuple[float, float]:
    if op.has("::(copy|fill|zero|normal|uniform|bernoulli|exponential|random)_$|arange"):
        return 0, op.total_bytes()
    operands = 3 if op.has(_THREE_OPERANDS) else 2 if op.has(_TWO_OPERANDS) else 1
    # The result is listed last, where a tensor was passed for it.
    has_out = len(op.tensors) > operands or (
        op.types[-1] not in ("", "Scalar", "Int", "Bool", "Double", "ScalarList", "String")
        and "Scalar" in op.types[1:-1]
        and not op.has("where|masked_fill|loss")
    )
    tensors = op.tensors[: -1 if has_out else None]
    depth = max(len(tensor.dims) for tensor in tensors)
    results = prod(
        max(t.dims[-axis] for t in tensors if len(t.dims) >= axis) for axis in range(1, depth + 1)
    )
    width = max(_WIDTHS[tensor.word] for tensor in tensors if tensor.dims or not depth)
    written = results * (1 if op.has("::(eq|ne|[lg][te])_?$") else width)
    return 0, sum(tensor.nbytes() for tensor in tensors) + written


def _pooling(op: Op) -> tuple[float, float]:
    if op.has("backward") or not op.values:
        return 0, op.total_bytes() if op.has("backward") else op.tensors[0].nbytes()
    image, lists = op.tensors[0], op.lists()
    axes = int(re.split("d(?:_|$)", op.name.replace("adaptive", ""))[0][-1])
    results = prod(image.dims[:-axes])
    for axis, size in enumerate(image.dims[-axes:]):
        if op.has("adaptive|upsample"):
            results *= lists[0][axis]
        else:
            taps, step, pad = (
                (each or lists[0])[axis % len(each or lists[0])] for each in lists[:3]
            )
            results *= len(range(0, size + 2 * pad - taps + 1, step))
    return 0, image.nbytes() + results * (_WIDTHS[image.word] + (8 if op.has("max") else 0))


def _copy(op: Op) -> tuple[float, float]:
    if op.types[0] == "TensorList":
        return 0, 2 * op.listed_width() * sum(map(prod, op.dims[0]))
    if op.has("^aten::"):
        return 0, 2 * op.tensors[0].nbytes()
    return 0, op.total_bytes() + max(t.nbytes() for t in op.tensors) * (not op.has("bounds_check"))


def _indexing(op: Op) -> tuple[float, float]:
    data = op.tensors[0]
    if op.has("index_(add|copy|reduce|put)|embedding_dense"):
        return 0, 2 * (data if op.has("embedding") else op.tensors[-1]).nbytes()
    index, *_ = (tensor for tensor in op.tensors[1:] if tensor.word in ("long", "int"))
    if not op.has("select|bag"):
        return 0, 2 * index.numel() * _WIDTHS[data.word]
    row_bytes = data.nbytes() / data.dims[[*op.whole_numbers(), 0][0] if op.has("select") else 0]
    return 0, index.numel() * row_bytes * (1 + op.has("select|backward")) + index.nbytes()


def _optimizer(op: Op) -> tuple[float, float]:
    fixed = {"adam": 7, "adagrad|sgd": 5, "_(norm|max|zero_)$": 1, "copy|unscale": 2}
    passes = next((n for words, n in fixed.items() if op.has(words)), None)
    elements = sum(map(prod, op.dims[0])) or op.blocks * 2**16
    return 0, elements * op.listed_width() * (passes or 1 + op.types.count("TensorList"))


def _compiled(op: Op) -> tuple[float, float]:
    sizes = [number for number in op.whole_numbers() if number > 0]
    loops = prod(sizes) if sizes else np.inf
    touched = (t.numel() if t.numel() <= 8 * loops else loops for t in op.tensors)
    return 0, sum(count * _WIDTHS[t.word] for count, t in zip(touched, op.tensors, strict=True))


def _fused(op: Op) -> tuple[float, float]:
    if op.has("rotary|rope|cache|store_kv|kv_buffer"):
        new = [t for t in op.tensors if len(t.dims) > 1 and t.word not in ("long", "int")]
        return 0, 2 * sum([t.nbytes() for t in new if t.dims[0] == new[0].dims[0]][:2])
    passes = (2 + 2 * op.has("add|residual") if op.has("norm") else 1.5) + op.has("backward|bwd")
    return 0, max(op.total_bytes(), passes * max(tensor.nbytes() for tensor in op.tensors))


COUNTERS: dict[str, Callable[[Op], tuple[float, float]]] = {
    "gemm": _gemm,
    "recurrent": _recurrent,
    "convolution": _convolution,
    "attention": _attention,
    "normalization": lambda op: (0, op.tensors[0].nbytes() * (2 + op.has("backward"))),
    "elementwise": _elementwise,
    "reduction": lambda op: (0, op.tensors[0].nbytes() * (1 + op.has("backward"))),
    "fourier": lambda op: (0, 2 * op.tensors[0].nbytes()),
    "pooling": _pooling,
    "copy": _copy,
    "indexing": _indexing,
    "optimizer": _optimizer,
    "compiled": _compiled,
    "fused": _fused,
}
