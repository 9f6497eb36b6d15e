"""Matrix products or convolutions run in TF32, which has half of bf16's rate and twice its bytes.

Not a job whose products are mostly in 16 bits already.
"""

from __future__ import annotations

from leverbook.diagnosis.patterns.fp32_matmul import autocast, in_16_bits
from leverbook.diagnosis.patterns.match import (
    AdviceLimits,
    Match,
    Stake,
    a_step,
    costliest,
    shortened,
)
from leverbook.traces import ReplayedJob, ReplayedRank

_KERNELS = r"tf32|xf32|tensorop_s1688(gemm|fprop|[dw]grad)(?!.*f16)"


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    length = rank.graph.length
    is_matrix = rank.is_compute & rank.matches("category", "GEMM|Convolution")
    tasks = is_matrix & ~rank.explained & rank.matches("kernel", _KERNELS)
    if length[tasks].sum() <= length[is_matrix & in_16_bits(rank)].sum():
        return None
    return Match(
        "Go from TF32 to bf16",
        f"Matrix products and convolutions take {a_step(rank, length[tasks].sum())} in TF32, which "
        f"has half the rate of bf16. The costliest is {costliest(rank, tasks)}.",
        "Run under bf16 autocast, and check that accuracy holds.",
        Stake(kernels=tasks),
        shortened(tasks, 0.85, 0.65, 0.45),
        autocast("bfloat16"),
        ["bf16_autocast"],
        tasks=tasks,
        explains=tasks,
        at_most_ns=length[tasks].sum(),
    )
