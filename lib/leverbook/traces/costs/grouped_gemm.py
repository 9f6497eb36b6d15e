"""The products of a mixture of experts, where each token meets a few of the weights."""

from __future__ import annotations

import re
from itertools import pairwise

from leverbook.traces.costs.call import Call, Count, Model, Tensor, aten, library, needs

_PRODUCT_KERNEL = re.compile("matmul|gemm|bmm|fused_moe|fmoe", re.I)
# PyTorch's numbers for int16, int32 and int64.
_INDEX_CODES = (2, 3, 4)
_MOST_CHOSEN = 32


def _used(experts: int, chosen: int, tokens: int) -> float:
    """Return the share of the experts that some token chooses, if all are equally likely."""
    return 1 - (1 - min(chosen / experts, 1)) ** tokens


def _grouped(call: Call) -> Count:
    left, right = call.tensors(least_dims=2)[:2]
    out_width = max(left.width, 2)
    if len(right.dims) == 3:
        rows, depth = left.rows, left.dims[-1]
        outputs = rows * (right.dims[2] if right.dims[1] == depth else right.dims[1])
        if depth not in right.dims[1:]:
            raise ValueError("the tensors do not fit a product")
        flops = 2 * outputs * depth
    elif len(left.dims) == 3:
        outputs = left.dims[1] * right.dims[1]
        flops = 2 * outputs * left.dims[2]
    else:
        # The weights' gradient: the groups divide the tokens, and each has a result of its own.
        tokens = right.dims[0]
        groups = next(t.size for t in call.tensors(1) if t.is_index and len(t.dims) == 1)
        flops = 2 * left.size * right.dims[1]
        outputs = groups * left.size // tokens * right.dims[1]
    return Count(left.dtype, flops, left.bytes + right.bytes + outputs * out_width)


def _chosen(call: Call, tokens: int) -> int:
    """Return how many experts a token goes to."""
    routes = [t.dims[1] for t in call.tensors(2) if t.is_index and t.dims[:-1] == [tokens]]
    numbers = [value for value in call.values() if type(value) is int]
    return next(count for count in routes + numbers if 0 < count <= _MOST_CHOSEN)


def _stacked_weights(call: Call) -> tuple[Tensor, Tensor]:
    """Return the up and down projections: experts x 2 widths x hidden, experts x hidden x width."""
    stacks = [tensor for tensor in call.tensors(3) if len(tensor.dims) == 3]
    return next(
        (up, down)
        for up, down in pairwise(stacks)
        if up.dims[0] == down.dims[0] and down.dims[1] in (up.dims[2], 2 * up.dims[2])
    )


def _experts(call: Call) -> Count:
    """One or both of the projections of a fused layer whose weights are among its arguments."""
    up, down = _stacked_weights(call)
    hidden = down.dims[1]
    width = down.dims[2] * hidden // up.dims[2]
    # Some take the result first.
    data = min(call.tensors(2)[:2], key=lambda tensor: tensor.width if tensor.rows else 9)
    data = call.tensors(2)[0] if data in (up, down) else data
    tokens = data.dims[0]
    is_up, is_down = (not re.search(other, call.name) for other in ("stage2|gemm2", "stage1|gemm1"))
    chosen = data.dims[1] if len(data.dims) == 3 else _chosen(call, tokens)
    flops = 2 * tokens * chosen * hidden * (is_up * up.dims[1] + is_down * width)
    weights = _used(up.dims[0], chosen, tokens) * (is_up * up.bytes + is_down * down.bytes)
    return Count(data.dtype, flops, weights + data.bytes + tokens * hidden * 2)


def _one_stage(call: Call) -> Count:
    """A stage that is given only its own weights. Its input or its result has a row an expert."""
    data, weights, result = call.tensors(2)[:3]
    experts, columns, _ = weights.dims
    tokens, chosen, _ = next(t.dims for t in (data, result) if len(t.dims) == 3)
    moved = _used(experts, chosen, tokens) * weights.bytes + data.bytes + result.bytes
    depth = data.dims[-1] * (2 if data.dtype == "fp4" else 1)
    return Count(data.dtype, 2 * tokens * chosen * columns * depth, moved)


def _one_projection(call: Call) -> Count:
    data, weights = call.tensors(2)[:2]
    experts, columns, _ = weights.dims
    tokens, chosen = next(t.dims for t in call.tensors(2)[2:] if t.is_index and len(t.dims) == 2)
    outputs = tokens * chosen * columns
    moved = _used(experts, chosen, tokens) * weights.bytes + data.bytes + outputs * 2
    return Count(data.dtype, 2 * outputs * data.dims[-1], moved)


@needs("inside")
def _layer(call: Call) -> Count:
    """vLLM's layer shows only tokens and router scores; its buffers give the other sizes."""
    kernels = "\n".join(filter(_PRODUCT_KERNEL.search, call.kernels.splitlines()))
    data, scores = call.tensors(2)[:2]
    if not kernels:
        raise LookupError("the products belong to ops inside this one")
    (tokens, hidden), experts = data.dims, scores.dims[1]
    buffers = [(op.value(0), op.value(1)) for op in call.inside if op.name == "aten::empty"]
    chosen = next(d[1] for d, code in buffers if d[:-1] == [tokens] and code in _INDEX_CODES)
    width = next(
        dims[-1]
        for dims, code in buffers
        if len(dims) > 1 and dims[-2] >= tokens * chosen and code not in _INDEX_CODES
    )
    is_fp8 = re.search("fp8|e4m3", kernels, re.I)
    weight_bytes = 0.5 if re.search("fp4|e2m1|int4", kernels, re.I) else 1 if is_fp8 else data.width
    # A gate, an up and a down projection.
    per_expert = 3 * hidden * width
    weights = experts * _used(experts, chosen, tokens) * per_expert * weight_bytes
    return Count(
        "fp8" if is_fp8 else data.dtype, 2 * tokens * chosen * per_expert, weights + 2 * data.bytes
    )


MODELS: dict[str, Model] = {
    aten("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2"): _grouped,
    r"triton_tem_.*grouped.*": _grouped,
    library("grouped_(?:gemm|mm)|GroupedGemm(?!Backward)"): _grouped,
    r"vllm::moe_forward\w*": _layer,
    library("invoke_fused_moe"): _one_projection,
    library("moe_cktile2stages"): _one_stage,
    library("fused_experts|fused_moe|fmoe|asm_moe|moe_.*stage"): _experts,
}
