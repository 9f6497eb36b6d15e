"""Sort ops and kernels into categories that mean the same on every vendor's GPU."""

from __future__ import annotations

import re
from functools import lru_cache

from leverbook.traces.costs import FAMILIES, models_of

# The first match wins. Each pattern covers both op names and kernel names.
_PATTERNS = {
    "Optimizer": r"_foreach_(?!copy)|fused_(adam|sgd|lamb|adagrad)|multi_tensor|optimizer",
    "Attention": r"attention|attn|fmha|flash_(fwd|bwd)|sdpa|mha_|mla_(de|pre)|_fa[234]_C::"
    r"|^bwd_kernel_(fuse|dk_dv|dq)",
    "Convolution": r"conv(?!er[ts])|[wd]grad|fprop|winograd|igemm|im(\dd)?2col",
    "Normalization": r"(batch|layer|group|rms|instance)_?norm|softmax|bn_(fw|bw)|GradGammaBeta",
    "GEMM": r"::_?(scaled_|int_|grouped_)?(add|b|badd|baddb)?mm|(?<!fb)gemm|gemv|matmul"
    r"|cijk_|nvjet|linear$|xmma|^bmm_|scaled_mm|wvSpli?tK|fused_moe|fmoe|fused_experts|moe_stage"
    r"|^triton_tem_|^(void )?mul_mat|marlin(?!.*repack)|moe_wna16|^_(Grouped)?Linear",
    "Compiled": r"triton",
    "Indexing": r"index|gather|scatter|embedding|sort|topk|unique|nonzero|get_rows",
    "Pooling": r"pool",
    "Copy": r"copy|memcpy|memset|::cat$|catarray|fill_?$|zero_|transpose|_local_scalar"
    r"|fillBuffer|reshape_and_cache",
    "Reduction": r"reduce|::(sum|mean|a?max|a?min|argmax|cumsum|any|all|var|std)$|_norm$|loss",
    "Elementwise": r"elementwise|silu|gelu|dropout|rotary|_quant_kernel|EigenMetaKernel"
    r"|PhiloxRandom|^(loop|input|wrapped)_\w+(\.kd)?$",
}
_COMPILED = {category: re.compile(pattern, re.I) for category, pattern in _PATTERNS.items()}
_LOOP = re.compile("triton_(?:poi|red|per|for|spl)_")
_VENDOR_PREFIX = re.compile(
    r"(?<=^aten::)(?:cudnn|miopen|mkldnn|native)_(?=convolution|batch_norm)"
)


@lru_cache(maxsize=2**16)
def category_of(op: str, kernel: str = "") -> str:
    """Go by the op's name, and by the kernel's where the op is absent or says nothing."""
    # Inductor names a loop after all the ops around it, a product's included.
    if _LOOP.match(op) or _LOOP.match(kernel):
        return "Compiled"
    for name in (op, kernel):
        for category, pattern in _COMPILED.items():
            if pattern.search(name):
                return category
        if name is op and (models := models_of(op)):
            return FAMILIES[models[0][0]].category
    return "Other"


def portable_name(op: str) -> str:
    """Drop the vendor's library from a name, so that cuDNN's ops line up with MIOpen's."""
    return _VENDOR_PREFIX.sub("", op)
