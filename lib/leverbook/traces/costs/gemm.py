"""Matrix products: plain, batched, scaled, quantized, and Inductor's templates."""

from __future__ import annotations

import re
from functools import partial
from itertools import pairwise
from math import prod

from leverbook.traces.costs.call import Call, Count, Model, Tensor, aten, library, needs

# The bytes of an element, by PyTorch's number for its type.
_WIDTH_OF_CODE = {5: 2, 6: 4, 15: 2, 23: 1, 24: 1, 25: 1, 26: 1}
_FOUR_BIT = re.compile("afp4|a4w4|f4f4|fp4_mm", re.I)


def _product(call: Call, has_bias: bool = False, out_width: int | None = None) -> Count:
    left, right = call.tensor(int(has_bias)), call.tensor(has_bias + 1)
    outputs = left.rows * (right.dims[-1] if len(right.dims) > 1 else 1)
    flops = 2 * outputs * left.dims[-1] * (2 if left.dtype == "fp4" else 1) + has_bias * outputs
    moved = left.bytes + right.bytes + outputs * (out_width or left.width)
    return Count(left.dtype, flops, moved + (call.tensor(0).bytes if has_bias else 0))


def _scaled_product(call: Call) -> Count:
    code = next((value for value in call.values() if type(value) is int), None)
    return _product(call, out_width=_WIDTH_OF_CODE.get(code or 0, 2))


def _summed_products(call: Call) -> Count:
    result, left, right = call.tensors()[:3]
    return Count(
        left.dtype, 2 * left.size * right.dims[-1], 2 * result.bytes + left.bytes + right.bytes
    )


def _operands(tensors: list[Tensor]) -> tuple[Tensor, Tensor, int]:
    """Find the activations, the weights and the result's columns, whatever their order."""
    if len(tensors) > 2:
        result, left, right = tensors[:3]
        if result.rows == left.rows and right.dims == [left.dims[-1], result.dims[-1]]:
            return left, right, right.dims[-1]
    for left, right in pairwise(tensors):
        if len(right.dims) > len(left.dims):
            left, right = right, left
        depth = left.dims[-1]
        # Weights of four bits are packed two to a byte.
        if right.dims[-1] == depth or (right.width == 1 and 2 * right.dims[-1] == depth):
            return left, right, right.dims[-2]
        if right.dims[-2] == depth:
            return left, right, right.dims[-1]
    raise ValueError("no two tensors fit a product")


def _linear(call: Call) -> Count:
    left, right, columns = _operands(call.tensors(least_dims=2))
    is_packed = left.width == 1 and (left.dtype == "fp4" or bool(_FOUR_BIT.search(call.name)))
    outputs = left.rows * columns
    return Count(
        "fp4" if is_packed else left.dtype,
        2 * outputs * left.dims[-1] * (1 + is_packed),
        left.bytes + right.bytes + outputs * max(left.width, 2),
    )


def _template(call: Call) -> Count:
    if any(len(tensor.dims) > 3 for tensor in call.tensors()):
        raise ValueError("attention or a convolution, under a name that does not say so")
    return _linear(call)


@needs("counterpart")
def _layer(call: Call) -> Count:
    """Transformer Engine's and Megatron's layers launch their products themselves."""
    is_backward = call.name.endswith("Backward")
    forward, backward = (call.counterpart, call) if is_backward else (call, call.counterpart)
    if forward is None:
        raise LookupError("the forward call was not recorded")
    tensors = forward.tensors(least_dims=2)
    data, first = tensors[:2]
    if forward.name == "_Linear":
        # The weights come first, in older releases with their copies in fp8.
        copies = (data.dims, data.dims[::-1])
        data, first = next((t for t in tensors if t.dims not in copies), first), data
    if len(first.dims) != 2 or first.dims[1] != data.dims[-1]:
        raise ValueError("the tensors do not fit a product")
    # An MLP has two weights, and a token meets only one of a group's.
    weights = [t for t in tensors[2:] if len(t.dims) == 2 and re.search("MLP|Grouped", call.name)]
    met = first.size + (weights[0].size if "MLP" in call.name else 0)
    stored = first.bytes + sum(t.bytes for t in weights)
    # Under sequence parallelism, either the input or the gradient has only this rank's tokens.
    rows = max(t.rows for t in [data, *(backward.tensors(2)[:1] if backward else [])])
    moved = stored + rows * sum(first.dims) * data.width
    # Megatron leaves the input's gradient to an op inside this one.
    passes = 2 if is_backward and call.name.startswith("_") else 1
    is_fp8 = re.search(r"e4m3|e5m2|Cijk_\w*_[FB]8|nvjet_[qr]{2}", call.kernels)
    return Count("fp8" if is_fp8 else data.dtype, passes * 2 * rows * met, passes * moved)


def _recurrent(call: Call) -> Count:
    """Each token meets every weight of every layer once."""
    data = call.tensor(0)
    weights = sum(prod(dims) for dims in call.inputs.dims[1] if len(dims) == 2)
    if not weights:
        raise LookupError("the weights' shapes were not recorded")
    passes = 2 if call.name.endswith("backward") else 1
    moved = 2 * data.bytes + weights * data.width
    return Count(data.dtype, passes * 2 * data.rows * weights, passes * moved)


RECURRENT: dict[str, Model] = {aten("_cudnn_rnn miopen_rnn", "(?:_backward)?"): _recurrent}
LAYERS: dict[str, Model] = {
    "_(?:Linear|LayerNormLinear|LayerNormMLP|GroupedLinear)(?:Backward)?": _layer,
    "LinearWithGradAccumulationAndAsyncCommunicationBackward": _layer,
}
MODELS: dict[str, Model] = {
    aten("mm bmm mv dot vdot"): _product,
    aten("_int_mm"): partial(_product, out_width=4),
    aten("addmm baddbmm addmv _addmm_activation", "_?"): partial(_product, has_bias=True),
    aten("addbmm", "_?"): _summed_products,
    aten("_scaled_mm _scaled_mm_v2"): _scaled_product,
    aten("_weight_int8pack_mm"): _linear,
    r"triton_tem_(?!.*(?:attention|convolution|grouped)).*": _template,
    "(?!.*(?i:moe|grouped_|Backward))"
    + library(
        "(?<!fb)gemm|scaled_mm|fp4_mm|flatmm|wvSplitK|LLMM1|f8f8bf16|_a8w8|hipb_mm|linear_matmul"
    ): _linear,
}
