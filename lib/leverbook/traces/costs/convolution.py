"""Convolutions of every back end, forward and backward."""

from __future__ import annotations

from functools import partial
from math import prod

import numpy as np

from leverbook.traces.costs.call import Call, Count, Model, Tensor, aten, needs


def _forward(
    call: Call,
    stride: int,
    padding: int,
    dilation: int,
    groups: int | None = None,
    transposed: int | bool = False,
) -> Count:
    """The arguments give positions; `transposed` may instead say that the op always is."""
    image, weight = call.tensor(0), call.tensor(1)
    steps, pads, gaps = (
        np.broadcast_to(call.value(at), len(image.dims) - 2) for at in (stride, padding, dilation)
    )
    reach = gaps * (np.array(weight.dims[2:]) - 1) + 1
    sizes = np.array(image.dims[2:])
    if transposed if isinstance(transposed, bool) else call.value(transposed):
        channels = weight.dims[1] * (call.value(groups) if groups else 1)
        outputs = image.dims[0] * channels * prod(((sizes - 1) * steps - 2 * pads + reach).tolist())
        return _count(image, weight, outputs, image.size)
    if not steps.all():
        raise ValueError("a stride of zero")
    positions = prod(((sizes + 2 * pads - reach) // steps + 1).tolist())
    outputs = image.dims[0] * weight.dims[0] * positions
    return _count(image, weight, outputs, outputs)


def _count(image: Tensor, weight: Tensor, outputs: int, applied: int) -> Count:
    moved = image.bytes + weight.bytes + outputs * image.width
    return Count(image.dtype, 2 * applied * prod(weight.dims[1:]), moved)


def _backward(call: Call) -> Count:
    gradient, image, weight = (call.tensor(position) for position in range(3))
    # Each of the two gradients costs what the forward pass does.
    passes = sum(call.value(10)[:2])
    flops = 2 * (image if call.value(7) else gradient).size * prod(weight.dims[1:])
    return Count(
        image.dtype, passes * flops, gradient.bytes + passes * (image.bytes + weight.bytes)
    )


# Before PyTorch 2.1, strides and paddings were not recorded. The neighbours show the shapes.


@needs("following")
def _forward_by_its_reader(call: Call) -> Count:
    image, weight = call.tensor(0), call.tensor(1)
    result = next(
        tensor
        for op in call.following
        for tensor in op.tensors()[:1]
        if len(tensor.dims) == len(image.dims)
        and tensor.dims[:2] == [image.dims[0], weight.dims[0]]
    )
    return _count(image, weight, result.size, result.size)


@needs("outer")
def _one_gradient(call: Call) -> Count:
    """The gradient of the input is given the weights, and that of the weights the input."""
    gradient, other = call.tensors()[:2]
    if call.name.endswith("input"):
        weight_size = other.size
    elif call.outer:
        weight_size = call.outer.tensor(2).size
    else:
        raise LookupError("the weights were not recorded")
    flops = 2 * gradient.size * weight_size // gradient.dims[1]
    return Count(gradient.dtype, flops, gradient.bytes + other.bytes)


def _backward_without_values(call: Call) -> Count:
    gradient, image, weight = (call.tensor(position) for position in range(3))
    if gradient.dims[1] != weight.dims[0]:
        raise ValueError("a transposed convolution")
    passes = 1 + ("dgrad" in call.kernels.lower() or "bwd" in call.kernels.lower())
    flops = 2 * gradient.size * prod(weight.dims[1:])
    return Count(
        image.dtype, passes * flops, gradient.bytes + passes * (image.bytes + weight.bytes)
    )


MODELS: dict[str, Model] = {
    aten("convolution _convolution"): partial(
        _forward, stride=3, padding=4, dilation=5, transposed=6, groups=8
    ),
    aten("cudnn_convolution"): partial(_forward, padding=2, stride=3, dilation=4),
    aten("miopen_convolution miopen_depthwise_convolution"): partial(
        _forward, padding=3, stride=4, dilation=5
    ),
    aten("cudnn_convolution_relu miopen_convolution_relu"): partial(
        _forward, stride=3, padding=4, dilation=5
    ),
    aten("cudnn_convolution_add_relu miopen_convolution_add_relu"): partial(
        _forward, stride=5, padding=6, dilation=7
    ),
    aten("_conv_depthwise2d conv_depthwise3d"): partial(_forward, stride=4, padding=5, dilation=6),
    aten("cudnn_convolution_transpose"): partial(
        _forward, padding=2, stride=4, dilation=5, groups=6, transposed=True
    ),
    aten("miopen_convolution_transpose"): partial(
        _forward, padding=3, stride=5, dilation=6, groups=7, transposed=True
    ),
    aten("convolution_backward"): _backward,
}
WITHOUT_VALUES: dict[str, Model] = {
    aten("cudnn_convolution miopen_convolution _conv_depthwise2d"): _forward_by_its_reader,
    aten("cudnn_convolution miopen_convolution", "_backward_(?:input|weight)"): _one_gradient,
    aten("convolution_backward"): _backward_without_values,
}
