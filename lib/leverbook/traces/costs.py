"""The FLOPs and the least memory traffic of an op, from its recorded arguments."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np

from leverbook.traces.model import Inputs

# By the lower-case name that the profiler gives a type, in ops and in collectives.
_TYPES = {
    "double": ("fp64", 8),
    "float": ("fp32", 4),
    "half": ("fp16", 2),
    "bfloat16": ("bf16", 2),
    "long": ("int64", 8),
    "long int": ("int64", 8),
    "int": ("int32", 4),
    "short": ("int16", 2),
    "short int": ("int16", 2),
    "char": ("int8", 1),
    "signed char": ("int8", 1),
    "byte": ("uint8", 1),
    "unsigned char": ("uint8", 1),
    "bool": ("bool", 1),
}


def element_type(name: object) -> tuple[str, int] | None:
    """Return our name for a tensor's type, and its size in bytes."""
    bare = str(name).removeprefix("c10::").lower()
    return ("fp8", 1) if bare.startswith("float8") else _TYPES.get(bare)


@dataclass(frozen=True)
class Cost:
    family: str
    dtype: str
    flops: int
    bytes: int


@dataclass(frozen=True)
class _Tensor:
    dims: list[int]
    dtype: str
    width: int

    @property
    def size(self) -> int:
        return prod(self.dims)

    @property
    def bytes(self) -> int:
        return self.size * self.width


def op_cost(name: str, inputs: Inputs) -> Cost | None:
    """Return the cost of one call, or None for an op with no model or too little recorded."""
    if not (model := MODELS.get(name)):
        return None
    try:
        cost = model(inputs)
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return None
    return cost if 0 < cost.bytes < 2**62 and 0 <= cost.flops < 2**62 else None


def _tensor(inputs: Inputs, position: int) -> _Tensor:
    kind, dims = element_type(inputs.types[position]), inputs.dims[position]
    if kind is None or not all(type(size) is int for size in dims):
        raise LookupError("not a tensor")
    return _Tensor(dims, *kind)


def _tensors(inputs: Inputs) -> list[_Tensor]:
    return [_tensor(inputs, i) for i, name in enumerate(inputs.types) if element_type(name)]


def _value(inputs: Inputs, position: int) -> Any:
    return json.loads(str(inputs.values[position]).lower())


def _gemm(inputs: Inputs, has_bias: bool = False, out_width: int | None = None) -> Cost:
    left, right = _tensor(inputs, int(has_bias)), _tensor(inputs, has_bias + 1)
    outputs = prod(left.dims[:-1]) * right.dims[-1]
    flops = 2 * outputs * left.dims[-1] + has_bias * outputs
    moved = left.bytes + right.bytes + outputs * (out_width or left.width)
    return Cost("gemm", left.dtype, flops, moved + (_tensor(inputs, 0).bytes if has_bias else 0))


def _convolution(
    inputs: Inputs,
    stride: int,
    padding: int,
    dilation: int,
    groups: int | None = None,
    transposed: int | bool = False,
) -> Cost:
    """The arguments give positions; `transposed` may instead say that the op always is."""
    image, weight = _tensor(inputs, 0), _tensor(inputs, 1)
    count = len(image.dims) - 2
    steps, pads, gaps = (
        np.broadcast_to(_value(inputs, at), count) for at in (stride, padding, dilation)
    )
    reach = gaps * (np.array(weight.dims[2:]) - 1) + 1
    sizes = np.array(image.dims[2:])
    if transposed if isinstance(transposed, bool) else _value(inputs, transposed):
        channels = weight.dims[1] * (_value(inputs, groups) if groups else 1)
        outputs = image.dims[0] * channels * prod(((sizes - 1) * steps - 2 * pads + reach).tolist())
        flops = 2 * image.size * prod(weight.dims[1:])
    else:
        if not steps.all():
            raise ValueError("a stride of zero")
        outputs = (
            image.dims[0]
            * weight.dims[0]
            * prod(((sizes + 2 * pads - reach) // steps + 1).tolist())
        )
        flops = 2 * outputs * prod(weight.dims[1:])
    return Cost(
        "convolution", image.dtype, flops, image.bytes + weight.bytes + outputs * image.width
    )


def _convolution_backward(inputs: Inputs) -> Cost:
    gradient, image, weight = (_tensor(inputs, position) for position in range(3))
    # Each of the two gradients costs what the forward pass does.
    passes = sum(_value(inputs, 10)[:2])
    flops = 2 * (image if _value(inputs, 7) else gradient).size * prod(weight.dims[1:])
    moved = gradient.bytes + passes * (image.bytes + weight.bytes)
    return Cost("convolution", image.dtype, passes * flops, moved)


def _attention(inputs: Inputs, sequence_axis: int, causal: int, backward: bool) -> Cost:
    query, key, value = (_tensor(inputs, backward + position) for position in range(3))
    if len(query.dims) != 4:
        raise ValueError("packed sequences: their lengths are not recorded")
    rows = prod(query.dims[:-1])
    scores = rows * key.dims[sequence_axis]
    # Backward recomputes the scores, then takes four more products.
    key_products, value_products = (3, 2) if backward else (1, 1)
    flops = 2 * scores * (key_products * query.dims[-1] + value_products * value.dims[-1])
    if _value(inputs, causal) and query.dims[sequence_axis] == key.dims[sequence_axis]:
        flops //= 2
    moved = query.bytes + key.bytes + value.bytes + rows * value.dims[-1] * query.width
    return Cost("attention", query.dtype, flops, moved * (1 + backward))


def _normalization(inputs: Inputs, backward: bool) -> Cost:
    data = _tensor(inputs, 0)
    flops_each, passes = (8, 3) if backward else (5, 2)
    return Cost("normalization", data.dtype, flops_each * data.size, passes * data.bytes)


def _elementwise(inputs: Inputs, compares: bool = False) -> Cost:
    tensors = _tensors(inputs)
    outputs = prod(np.broadcast_shapes(*(tensor.dims for tensor in tensors)))
    widest = max(tensors, key=lambda tensor: (bool(tensor.dims), tensor.width))
    written = outputs * (1 if compares else widest.width)
    return Cost("elementwise", widest.dtype, outputs, sum(t.bytes for t in tensors) + written)


def _overwrite(inputs: Inputs) -> Cost:
    tensors = _tensors(inputs)
    return Cost("elementwise", tensors[0].dtype, 0, sum(tensor.bytes for tensor in tensors))


def _reduction(inputs: Inputs) -> Cost:
    data = _tensor(inputs, 0)
    return Cost("reduction", data.dtype, data.size, data.bytes)


# Forward name, backward name, the sequence's axis, and where each has its causal flag.
ATTENTION_OPS = (
    ("aten::_flash_attention_forward", "aten::_flash_attention_backward", 1, 8, 11),
    ("aten::_efficient_attention_forward", "aten::_efficient_attention_backward", 1, 9, 14),
    ("aten::_cudnn_attention_forward", "aten::_cudnn_attention_backward", 2, 10, 14),
    ("aten::_scaled_dot_product_flash_attention", "{}_backward", 2, 4, 11),
    ("aten::_scaled_dot_product_efficient_attention", "{}_backward", 2, 6, 11),
    ("aten::_scaled_dot_product_cudnn_attention", "{}_backward", 2, 6, 14),
    ("flash_attn::_flash_attn_forward", "flash_attn::_flash_attn_backward", 1, 5, 11),
)
_NORMS = """native_batch_norm cudnn_batch_norm miopen_batch_norm native_layer_norm
native_group_norm _fused_rms_norm"""
_POINTWISE = """abs add addcdiv addcmul bitwise_and bitwise_not bitwise_or clamp clamp_max clamp_min
cos div elu elu_backward erf exp gelu gelu_backward hardswish hardswish_backward hardtanh
hardtanh_backward leaky_relu leaky_relu_backward lerp log masked_fill maximum minimum mul
native_dropout native_dropout_backward neg pow reciprocal relu rsqrt sigmoid sigmoid_backward silu
silu_backward sin softplus softplus_backward sqrt sub tanh tanh_backward threshold_backward where"""

_ATEN: dict[str, Callable[[Inputs], Cost]] = {
    **dict.fromkeys(["mm", "bmm"], _gemm),
    **dict.fromkeys(["addmm", "baddbmm", "_addmm_activation"], partial(_gemm, has_bias=True)),
    "_scaled_mm": partial(_gemm, out_width=2),
    **dict.fromkeys(
        ["convolution", "_convolution"],
        partial(_convolution, stride=3, padding=4, dilation=5, transposed=6, groups=8),
    ),
    "cudnn_convolution": partial(_convolution, padding=2, stride=3, dilation=4),
    **dict.fromkeys(
        ["miopen_convolution", "miopen_depthwise_convolution"],
        partial(_convolution, padding=3, stride=4, dilation=5),
    ),
    "_conv_depthwise2d": partial(_convolution, stride=4, padding=5, dilation=6),
    "cudnn_convolution_transpose": partial(
        _convolution, padding=2, stride=4, dilation=5, groups=6, transposed=True
    ),
    "miopen_convolution_transpose": partial(
        _convolution, padding=3, stride=5, dilation=6, groups=7, transposed=True
    ),
    "convolution_backward": _convolution_backward,
    **dict.fromkeys(
        [*_NORMS.split(), "_softmax", "_log_softmax"], partial(_normalization, backward=False)
    ),
    **dict.fromkeys(
        [
            *(f"{n}_backward" for n in _NORMS.split()),
            "_softmax_backward_data",
            "_log_softmax_backward_data",
        ],
        partial(_normalization, backward=True),
    ),
    **{name + in_place: _elementwise for name in _POINTWISE.split() for in_place in ("", "_")},
    **dict.fromkeys(["eq", "ne", "lt", "le", "gt", "ge"], partial(_elementwise, compares=True)),
    **dict.fromkeys(["copy_", "fill_", "zero_"], _overwrite),
    **dict.fromkeys(["sum", "mean", "amax", "amin", "argmax", "linalg_vector_norm"], _reduction),
}
MODELS = {f"aten::{name}": model for name, model in _ATEN.items()} | {
    name: partial(_attention, sequence_axis=axis, causal=causal, backward=name != forward)
    for forward, backward, axis, *flags in ATTENTION_OPS
    for name, causal in zip((forward, backward.format(forward)), flags, strict=True)
}
