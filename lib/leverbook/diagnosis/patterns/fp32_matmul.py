"""Matrix products or convolutions run in plain fp32, on a GPU that is far faster in 16 bits.

Kernel names are enough where shapes are missing. Not TF32 kernels, and not 16-bit kernels that
name their fp32 accumulator.
"""

from __future__ import annotations

import re

import numpy as np

from leverbook.diagnosis.patterns.match import (
    AdviceLimits,
    Match,
    Stake,
    a_step,
    costliest,
    shortened,
)
from leverbook.traces import ReplayedJob, ReplayedRank

_FP32_KERNELS = (
    r"sgemm|scudnn|simt_s|f32f32_f32f32|^Cijk_[A-Za-z]+_[A-Za-z]+_S(B|_)|_fp32_"
    r"|(dgrad|wgrad)\w*_engine\w*<float|implicit_convolve\w*<float"
)
_MATRIX_CORE_KERNELS = r"(?i)tf32|xf32|tensorop|s1688|s16816|h884|h1688|f16|fp16|half|f8|fp8|_S_MX_"
# Tensile and cuBLAS's nvjet kernels spell their types in single letters.
_16_BIT_KERNELS = r"f16|fp16|h884|h1688|h16816|_(BBS|BSS|HHS|HSS)_|nvjet_(sm\d+_)?[th]s[ths]_"
_NO_MATRIX_CORES = re.compile(r"GTX|\b(K[248]0|[MP][46]0?|G?P100)\b")
FP16_ONLY = re.compile(r"V100|\bT4\b|RTX 20[678]0|TITAN (V|RTX)|Quadro (RTX|GV)")


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    device = rank.trace.device.name or ""
    if not rank.has_gpu or _NO_MATRIX_CORES.search(device):
        return None
    is_matrix = rank.is_compute & ~rank.explained & rank.matches("category", "GEMM|Convolution")
    dtype = rank.column("dtype")
    tasks = is_matrix & ((dtype == "fp32") | (dtype == "") & rank.matches("kernel", _FP32_KERNELS))
    # An op's helper kernels go with its main one.
    on_cores = rank.is_compute & rank.matches("kernel", _MATRIX_CORE_KERNELS)
    tasks &= ~rank.same_call(on_cores)
    if not tasks.any():
        return None
    if FP16_ONLY.search(device) or (
        (tasks & rank.matches("kernel", "^(volta|turing)_")).any() and not device
    ):
        narrow, levers = "float16", []
        change = "Run under fp16 autocast, since this GPU has neither bf16 nor TF32"
        change += ", with a `GradScaler`." if rank.trains else "."
    else:
        narrow, levers = "bfloat16", ["bf16_autocast"]
        change = "Run under bf16 autocast."
        if not rank.is_amd:
            levers = ["tf32", "bf16_autocast"]
            change += ' To stay in fp32, allow TF32: `torch.set_float32_matmul_precision("high")`.'
    length = rank.graph.length
    is_narrow = is_matrix & in_16_bits(rank)
    title, snippet = "Use mixed precision", autocast(narrow)
    if length[is_narrow & ~tasks].sum() > length[tasks].sum() / 4:
        title, snippet, levers = "Run the remaining fp32 products in 16 bits", "", []
        change = (
            "The other products are in 16 bits already. Remove the `.float()` or "
            "`autocast(enabled=False)` around these, or move them inside autocast."
        )
    has_convolutions = (tasks & rank.matches("category", "Convolution")).any()
    subject = "Convolutions and matrix products" if has_convolutions else "Matrix products"
    cores = "far below the matrix cores' 16-bit rate" if rank.is_amd else "without the tensor cores"
    return Match(
        title,
        f"{subject} take {a_step(rank, length[tasks].sum())} in fp32, {cores}. The costliest is "
        f"{costliest(rank, tasks)}.",
        f"{change} Check that accuracy holds.",
        Stake(kernels=tasks),
        shortened(tasks, 0.7, 0.5, 0.2),
        snippet or None,
        levers,
        tasks=tasks,
        explains=tasks,
        at_most_ns=length[tasks].sum(),
    )


def in_16_bits(rank: ReplayedRank) -> np.ndarray:
    return np.isin(rank.column("dtype"), ["bf16", "fp16"]) | rank.matches("kernel", _16_BIT_KERNELS)


def autocast(dtype: str) -> str:
    return f'with torch.autocast("cuda", dtype=torch.{dtype}): out = model(batch)'
