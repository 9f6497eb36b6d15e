"""Ops that pass over their tensors once or twice, so that memory bounds them."""

from __future__ import annotations

import re
from functools import partial
from math import ceil, prod

import numpy as np

from leverbook.traces.costs.call import Call, Count, Model, Tensor, aten, library

# By how many arguments an op takes. A tensor after those is `out=`, which is only written.
OPERANDS = {
    1: """abs acos angle asin atan bitwise_not ceil cos cosh erf erfc erfinv exp exp2 expm1 floor
    frac hardsigmoid hardswish lgamma log log10 log1p log2 logical_not mish neg reciprocal relu
    round rsqrt sgn sigmoid sign silu sin sinh sqrt tan tanh trunc acosh asinh atanh digamma i0
    sinc conj_physical log_sigmoid_forward""",
    2: """atan2 bitwise_and bitwise_or bitwise_xor clamp_max clamp_min copysign cumprod cumsum div
    flip floor_divide fmax fmin fmod gelu hardsigmoid_backward hardswish_backward leaky_relu
    logaddexp logical_and logical_or logical_xor maximum minimum mish_backward mul pow remainder
    sigmoid_backward silu_backward tanh_backward tril triu xlogy _prelu_kernel hypot logit
    hardshrink softshrink heaviside bitwise_left_shift bitwise_right_shift""",
    3: """add clamp gelu_backward hardtanh lerp masked_fill mse_loss native_dropout
    native_dropout_backward roll softplus sub threshold threshold_backward where _masked_scale
    hardshrink_backward softshrink_backward logit_backward""",
    4: """addcdiv addcmul binary_cross_entropy elu hardtanh_backward huber_loss leaky_relu_backward
    mse_loss_backward nan_to_num smooth_l1_loss softplus_backward""",
    5: "binary_cross_entropy_backward huber_loss_backward smooth_l1_loss_backward",
    6: "elu_backward",
}
_NORMS = """native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm
native_layer_norm native_group_norm _fused_rms_norm _masked_softmax _weight_norm_interface"""
# A tensor this many times a kernel's range is a table or a cache, of which it touches a part.
_TABLE_RATIO = 8
# The elements that one thread block of a foreach or fused optimizer kernel handles, at most.
CHUNK_ELEMENTS = 65_536


def _elementwise(call: Call, operands: int, out_width: int | None = None) -> Count:
    tensors = call.tensors()
    if len(call.inputs.types) > operands and call.is_tensor(-1):
        tensors.pop()
    outputs = prod(np.broadcast_shapes(*(tensor.dims for tensor in tensors)))
    widest = max(tensors, key=lambda tensor: (bool(tensor.dims), tensor.width))
    written = outputs * (out_width or widest.width)
    return Count(widest.dtype, outputs, sum(tensor.bytes for tensor in tensors) + written)


def _each_once(call: Call) -> Count:
    tensors = call.tensors()
    return Count(tensors[0].dtype, 0, sum(tensor.bytes for tensor in tensors))


def _passes(call: Call, passes: int, flops_each: int = 1) -> Count:
    data = call.tensor(0)
    return Count(data.dtype, flops_each * data.size, passes * data.bytes)


def _largest(call: Call) -> Tensor:
    return max(call.tensors(), key=lambda tensor: tensor.bytes)


def _fused(call: Call) -> Count:
    """Some libraries list their results among the arguments, and others return them."""
    data = _largest(call)
    if re.search("norm", call.name, re.I):
        passes = 4 if re.search("add|residual", call.name, re.I) else 2.0
    else:
        passes = 1.5
    passes += bool(re.search("backward|bwd", call.name, re.I))
    return Count(data.dtype, data.size, max(passes * data.bytes, _each_once(call).bytes))


def _new_tokens(call: Call) -> Count:
    """Rotary embeddings and cache writes touch the new tokens, never the whole table or cache."""
    tensors = [tensor for tensor in call.tensors(least_dims=2) if not tensor.is_index]
    tokens = [tensor for tensor in tensors if tensor.dims[0] == tensors[0].dims[0]][:2]
    return Count(tokens[0].dtype, 0, 2 * sum(tensor.bytes for tensor in tokens))


def _compiled(call: Call) -> Count:
    """Inductor passes a kernel its inputs and its outputs, and then the sizes of its loops."""
    sizes = [value for value in call.values() if type(value) is int and value > 0]
    reach = prod(sizes) if sizes else _largest(call).size
    moved = sum(
        (reach if tensor.size > _TABLE_RATIO * reach else tensor.size) * tensor.width
        for tensor in call.tensors()
    )
    return Count(_largest(call).dtype, 0, moved)


def _listed_elements(call: Call) -> int:
    return sum(prod(dims) for dims in call.inputs.dims[0])


def _joined(call: Call) -> Count:
    dtype, width = call.kernel_type()
    return Count(dtype, 0, 2 * _listed_elements(call) * width)


def _rearranged(call: Call) -> Count:
    return Count(_largest(call).dtype, 0, _each_once(call).bytes + _largest(call).bytes)


def _tensor_lists(call: Call, passes: int | None = None) -> Count:
    """Long lists are recorded without shapes. Their kernels' blocks then bound the elements."""
    dtype, width = call.kernel_type()
    elements = _listed_elements(call) or call.blocks * CHUNK_ELEMENTS
    return Count(dtype, 0, elements * width * (passes or call.inputs.types.count("TensorList") + 1))


def _adam(call: Call) -> Count:
    """The moments are in fp32. The template names the type of the weights and gradients first."""
    dtype, width = call.kernel_type()
    return Count(dtype, 0, call.blocks * CHUNK_ELEMENTS * (3 * width + 4 * 4))


def _pooling(call: Call) -> Count:
    image = call.tensor(0)
    axes = int(re.findall(r"(\d)d", call.name)[0])
    if not call.inputs.values:
        return Count(image.dtype, image.size, image.bytes)
    if re.search("adaptive|upsample", call.name):
        sizes = call.value(1)
    else:
        window, stride = call.value(1), call.value(2) or call.value(1)
        window, stride, padding = (
            np.broadcast_to(each, axes).tolist() for each in (window, stride, call.value(3))
        )
        sizes = [
            ceil((size + 2 * pad - taps + 1) / step)
            for size, taps, step, pad in zip(
                image.dims[-axes:], window, stride, padding, strict=True
            )
        ]
    outputs = prod(image.dims[:-axes]) * prod(sizes)
    # Max pooling also writes where it found each maximum.
    return Count(
        image.dtype, image.size, image.bytes + outputs * (image.width + 8 * ("max" in call.name))
    )


ELEMENTWISE: dict[str, Model] = {
    **{aten(names, "_?"): partial(_elementwise, operands=n) for n, names in OPERANDS.items()},
    aten("eq ne lt le gt ge", "_?"): partial(_elementwise, operands=2, out_width=1),
    aten("copy_ fill_ zero_ arange normal_ uniform_ bernoulli_ exponential_ random_"): _each_once,
}
NORMALIZATION: dict[str, Model] = {
    aten(f"{_NORMS} _softmax _log_softmax batch_norm_elemt _batch_norm_with_update"): partial(
        _passes, passes=2, flops_each=5
    ),
    aten(f"{_NORMS} batch_norm", "_backward"): partial(_passes, passes=3, flops_each=8),
    aten("_softmax_backward_data _log_softmax_backward_data batch_norm_backward_elemt"): partial(
        _passes, passes=3, flops_each=8
    ),
}
REDUCTION: dict[str, Model] = {
    aten(
        """sum nansum mean prod amax amin aminmax max min argmax argmin all any var std var_mean
        std_mean norm linalg_vector_norm topk batch_norm_stats _aminmax count_nonzero nonzero
        median nanmedian kthvalue histc bincount segment_reduce"""
    ): partial(_passes, passes=1),
    r"torch_scatter::(?:segment_\w+|scatter_(?:max|min|mul))": partial(_passes, passes=1),
    aten("batch_norm_backward_reduce"): partial(_passes, passes=2),
}
POOLING: dict[str, Model] = {
    r"aten::_?(?:\w+_pool|upsample_\w+)[123]d\w*_backward": _each_once,
    r"aten::_?(?:\w+_pool|upsample_\w+)[123]d(?:_with_indices|_aa)?": _pooling,
}
COPY: dict[str, Model] = {
    aten("cat _cat _chunk_cat"): _joined,
    aten(
        r"""split_with_sizes_copy sort (?:reflection|replication)_pad\dd(?:_backward)?
        channel_shuffle masked_scatter_"""
    ): partial(_passes, passes=2),
    r"fbgemm::\w*(?:permute|recat|cumsum|bucketize|jagged|Quantized)\w*": _rearranged,
    r"torch::autograd::CppNode<.*PermutePooledEmbs.*": _rearranged,
    r"fbgemm::bounds_check_indices": _each_once,
}
OPTIMIZER: dict[str, Model] = {
    # Adam reads the weights, the gradient and two moments, and writes all but the gradient.
    aten("_fused_adam_ _fused_adamw_"): partial(_tensor_lists, passes=7),
    aten("_fused_adagrad_ _fused_sgd_"): partial(_tensor_lists, passes=5),
    aten("_foreach_norm _foreach_max _foreach_zero_"): partial(_tensor_lists, passes=1),
    aten("_foreach_copy_ _amp_foreach_non_finite_check_and_unscale_"): partial(
        _tensor_lists, passes=2
    ),
    r"aten::_foreach_\w+": _tensor_lists,
}
# Apex's, DeepSpeed's and Transformer Engine's optimizers launch their kernels outside any op.
OPTIMIZER_KERNELS: dict[str, Model] = {
    r"(?!.*at::native).*multi_tensor_apply.*Adam\w*Functor.*": _adam
}
COMPILED: dict[str, Model] = {r"triton_(?:poi|red|per|for|spl)_.*": _compiled}
FOURIER: dict[str, Model] = {aten("_fft_c2c _fft_r2c _fft_c2r"): partial(_passes, passes=2)}
FUSED: dict[str, Model] = {
    aten("glu _thnn_fused_lstm_cell _thnn_fused_gru_cell", r"(?:_backward\w*)?"): _fused,
    library("rotary|rope|and_cache|store_cache|store_kv|set_kv_buffer"): _new_tokens,
    "(?!.*(?i:linear|mlp|reduce|gemm|matmul|attn|attention))"
    + library(
        "(?:rms|layer|group|qk)_?norm|and_mul|SiLUMul|swiglu|geglu|gelu|softmax|cross_?entropy"
        "|(?<![a-z])quant(?!ized)|ln_modulate|causal_conv1d_(?:fwd|bwd)|moe_sum"
    ): _fused,
}
