"""A large matrix product runs far below its roofline, best with a cause in its shape.

The target is what the trace's other products reach. The best rate ever measured is no target for
every shape, and a product that shares the GPU with another stream is not judged.
"""

from __future__ import annotations

from math import prod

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

# Shorter kernels are bound by latency, whatever their shape.
LARGE_KERNEL_NS = 30_000
_TARGET_RANGE = (0.7, 0.85)
_TILE = 128
_MISALIGNED_KERNELS = r"align[12]\b|align[12]_"


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    graph, efficiency = rank.graph, rank.column("efficiency", np.nan)
    large = rank.is_compute & ~rank.explained & (graph.length >= LARGE_KERNEL_NS) & rank.runs_alone
    large &= rank.matches("category", "GEMM") & ~rank.matches("family", "grouped_gemm")
    unaligned = large & np.isnan(efficiency) & rank.matches("kernel", _MISALIGNED_KERNELS)
    unaligned &= rank.matches("kernel", "f16")
    slow = large & (efficiency < limits.slow_below) | unaligned
    if not rank.has_gpu or not slow.any():
        return None
    target = np.clip(np.nan_to_num(efficiency[large]).max(), *_TARGET_RANGE)
    best = np.where(unaligned, 0.5, efficiency / target)
    groups, examples = np.unique(rank.group[slow], return_index=True)
    causes = {
        group: _cause(rank, task)
        for group, task in zip(groups, np.flatnonzero(slow)[examples], strict=True)
    }
    has_cause = np.isin(rank.group, [group for group, cause in causes.items() if cause])
    lost = np.bincount(rank.group[slow], (graph.length * (1 - best))[slow])
    worst = int(np.argmax(slow & (rank.group == groups[lost[groups].argmax()])))
    cause, remedy = causes[rank.group[worst]] or ("", "")
    if rank.is_amd:
        tuning = "let TunableOp pick the kernels with `PYTORCH_TUNABLEOP_ENABLED=1`"
        snippet = "export PYTORCH_TUNABLEOP_ENABLED=1"
    else:
        tuning = 'let `torch.compile(model, mode="max-autotune")` pick the kernels'
        snippet = 'model = torch.compile(model, mode="max-autotune")'
    rate = "is slow" if unaligned[worst] else f"reaches {efficiency[worst]:.0%} of its roofline"
    product = costliest(rank, rank.group == rank.group[worst])
    return Match(
        "Pad or tune slow matrix products",
        f"Slow matrix products take {a_step(rank, graph.length[slow].sum())}. The costliest, "
        f"{product}, {rate}{f': {cause}' if cause else ''}.",
        f"{remedy} Otherwise {tuning}." if remedy else f"{tuning[0].upper()}{tuning[1:]}.",
        Stake(kernels=slow),
        # Without a cause in the shape, tuning may find nothing.
        shortened(
            slow,
            np.where(has_cause, (1 + best) / 2, 1),
            np.where(has_cause, best, (1 + best) / 2),
            best,
        ),
        None if remedy else snippet,
        ["tunable_op"] if rank.is_amd else [],
        tasks=slow,
        explains=slow,
    )


def _cause(rank: ReplayedRank, task: int) -> tuple[str, str] | None:
    matrices = [d for d in rank.inputs(task).dims if isinstance(d, list) and len(d) > 1][-2:]
    if len(matrices) < 2 or not all(type(size) is int for d in matrices for size in d):
        is_named = rank.matches("kernel", _MISALIGNED_KERNELS)[task]
        return (
            ("a size is no multiple of 8", "Pad its sizes to multiples of 64.")
            if is_named
            else None
        )
    (*batch, rows, inner), columns = matrices[0], matrices[1][-1]
    if odd := [size for size in (columns, inner) if size % 8 and size > 64]:
        padded = -(-odd[0] // 64) * 64
        return f"{odd[0]:,} is no multiple of 8", f"Pad that size from {odd[0]:,} to {padded:,}."
    tiles = prod(batch) * -(-rows // _TILE) * -(-columns // _TILE)
    units = rank.trace.device.compute_units or 0
    if 2 * tiles <= units and rank.column("bound")[task] == "compute":
        return (
            f"its output makes {tiles} tiles for {units} compute units",
            "Give each product more work: batch such products together, or use a larger batch.",
        )
    return None
