"""A kernel that is fused already, and is no plain matrix product, runs far below its roofline.

Another back end may be faster, or may not, so the range starts at nothing.
"""

from __future__ import annotations

import numpy as np

from leverbook.diagnosis.patterns.fp32_matmul import FP16_ONLY, autocast
from leverbook.diagnosis.patterns.inefficient_gemm import LARGE_KERNEL_NS
from leverbook.diagnosis.patterns.match import (
    AdviceLimits,
    Match,
    Stake,
    a_step,
    costliest,
    shortened,
)
from leverbook.traces import ReplayedJob, ReplayedRank

_TARGET = 0.7
_NAMES = {
    "attention": "attention",
    "convolution": "convolution",
    "normalization": "normalization",
    "grouped_gemm": "expert",
    "pooling": "pooling",
    "compiled": "compiled",
}


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    graph, efficiency, family = rank.graph, rank.column("efficiency", np.nan), rank.column("family")
    slow = rank.is_compute & ~rank.explained & rank.runs_alone
    slow &= efficiency < min(limits.slow_below, _TARGET)
    slow &= rank.same_call(graph.length >= LARGE_KERNEL_NS) & np.isin(family, list(_NAMES))
    if not rank.has_gpu or not slow.any():
        return None
    best = efficiency / _TARGET
    lost = {name: (graph.length * (1 - best))[slow & (family == name)].sum() for name in _NAMES}
    worst = max(lost, key=lost.__getitem__)
    slow &= family == worst
    top = rank.largest(slow).iloc[0]
    reached = np.average(efficiency[slow], weights=graph.length[slow])
    is_fp32 = bool(np.isin(rank.column("dtype")[slow], ["fp32", "tf32"]).all())
    change, snippet, levers = _remedy(rank, worst, top["op"], is_fp32)
    return Match(
        f"Try another {_NAMES[worst]} kernel",
        f"The {_NAMES[worst]} kernels take {a_step(rank, graph.length[slow].sum())} at "
        f"{reached:.0%} of their roofline, most of all {costliest(rank, slow)}.",
        change,
        Stake(kernels=slow),
        shortened(slow, 1, (1 + best) / 2, best),
        snippet,
        levers,
        tasks=slow,
        explains=slow,
        at_most_ns=graph.length[slow].sum(),
    )


def _remedy(
    rank: ReplayedRank, family: str, op: str, is_fp32: bool
) -> tuple[str, str | None, list[str]]:
    compiled = "model = torch.compile(model)"
    if family == "attention" and not op.startswith("aten::"):
        other = "AITER" if rank.is_amd else "FlashAttention 3 or FlashInfer"
        return f"Switch the attention back end, for example to {other}.", None, []
    is_old = FP16_ONLY.search(rank.trace.device.name or "")
    if family == "attention" and is_fp32:
        change = "Run attention in 16 bits: the faster back ends take no fp32. Check accuracy."
        return change, autocast("float16" if is_old else "bfloat16"), []
    if family == "attention" and is_old:
        return "The other back ends need a newer GPU. Try a head size of 64 or 128.", None, []
    if family == "attention" and rank.is_amd:
        return (
            "Try the Composable Kernel back end, or AITER's flash attention.",
            'torch.backends.cuda.preferred_rocm_fa_library("ck")',
            ["ck_attention"],
        )
    if family == "attention":
        backend = "FLASH" if "cudnn" in op or "efficient" in op else "CUDNN"
        return (
            "Try another back end of `scaled_dot_product_attention`.",
            f"with torch.nn.attention.sdpa_kernel(SDPBackend.{backend}_ATTENTION): ...",
            ["cudnn_attention"] * (backend == "CUDNN"),
        )
    if family == "convolution":
        library = "MIOpen" if rank.is_amd else "cuDNN"
        return (
            f"Let {library} search for the fastest algorithm for each shape.",
            "torch.backends.cudnn.benchmark = True",
            ["convolution_search"],
        )
    if family == "grouped_gemm":
        return "Tune the experts' kernel for this GPU and shape, or switch its back end.", None, []
    if family == "compiled":
        tuned = 'model = torch.compile(model, mode="max-autotune-no-cudagraphs")'
        return "Let Inductor tune its kernels' block sizes.", tuned, []
    return "Let `torch.compile` generate this kernel in place of PyTorch's.", compiled, ["compile"]
