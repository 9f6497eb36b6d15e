"""Convolutions work channels-last, so their tensors are transposed on the way in and out.

Not where the kernels themselves work channels-first, as fp32 ones on a V100 do.
"""

from __future__ import annotations

from leverbook.diagnosis.patterns.match import (
    AdviceLimits,
    Match,
    Stake,
    counted,
    shortened,
    spent,
)
from leverbook.traces import ReplayedJob, ReplayedRank

_KERNELS = (
    r"(?i)nchwToNhwc|nhwcToNchw|ncdhwToNdhwc|ndhwcToNcdhw|batched_transpose"
    r"|transpose_NCHW2|transpose_CNHW2|tensorTransformGeneric"
)


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    tasks = rank.is_compute & ~rank.explained & rank.matches("kernel", _KERNELS)
    tasks &= rank.matches("op", "(?i)conv") | ~rank.matches("op", "::")
    if not tasks.any():
        return None
    example = rank.inputs(int((rank.graph.length * tasks).argmax())).dims
    is_3d = bool(example) and isinstance(example[0], list) and len(example[0]) == 5
    layout = "torch.channels_last" + "_3d" * is_3d
    change = f"Convert the model and its inputs to `{layout}` once."
    if rank.is_amd:
        change += " On ROCm, also set `PYTORCH_MIOPEN_SUGGEST_NHWC=1`."
    return Match(
        "Use the channels-last layout",
        f"Transposing tensors around convolutions takes {counted(rank, tasks.sum(), 'kernel')}, "
        f"and {spent(rank, rank.graph.length[tasks].sum())}.",
        change,
        Stake(kernels=tasks),
        shortened(tasks, 0.4, 0.1, 0),
        f"model, x = model.to(memory_format={layout}), x.to(memory_format={layout})",
        ["channels_last"],
        tasks=tasks,
        explains=tasks,
    )
