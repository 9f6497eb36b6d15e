"""Price each change to memory by replaying the history with smaller blocks.

A change can move the peak to another part of the step, and then saves less than it frees.
"""

from __future__ import annotations

import re
from collections import Counter

import numpy as np

from leverbook.postmortem import memory_kinds as kinds
from leverbook.postmortem.snapshots import Block, GpuHistory
from leverbook.runs import Frame

_ATTENTION = re.compile(r"attention|attn", re.I)
_FUSED = re.compile(r"flash|efficient_attention|cudnn_attention")


def savings(gpu: GpuHistory, at_peak: list[Block]) -> list[tuple[str, int, str]]:
    """Return each change, the bytes that it takes off the peak, and what that assumes."""
    levels = np.array(gpu.allocated, dtype=float)

    def of(*names: str) -> list[Block]:
        return [block for block in gpu.blocks if block.kind in names]

    def saving(blocks: list[Block], share: float) -> int:
        return int(levels.max() - (levels - share * gpu.level_of(blocks)).max())

    activations = of(kinds.ACTIVATIONS)
    sites: Counter[Frame | None] = Counter()
    for block in at_peak:
        if block.kind == kinds.ACTIVATIONS:
            sites[kinds.site(block.frames)] += block.size
    busiest = sites.most_common(1)[0][0] if sites else None
    return [
        (
            "Halve the batch, and accumulate gradients over two of them",
            saving(of(kinds.ACTIVATIONS, kinds.BACKWARD_TEMPORARIES), 1 / 2),
            "Activations and backward temporaries are halved.",
        ),
        (
            "Checkpoint activations" + (f", first around {busiest}" if busiest else ""),
            saving(activations, 2 / 3),
            "Assumes that a third of the activations stay. It costs one more forward pass.",
        ),
        (
            "Use torch.nn.functional.scaled_dot_product_attention",
            saving([block for block in activations if _is_attention_softmax(block.frames)], 1),
            "What attention's softmax keeps is gone.",
        ),
        (
            "Shard the optimizer's state (ZeRO or FSDP), or keep it in 8 bits",
            saving(of(kinds.OPTIMIZER_STATE), 3 / 4),
            "A quarter of the state stays: four ranks, or 8 bits in place of 32.",
        ),
        (
            "Shard the parameters and gradients (FSDP)",
            saving(of(kinds.PARAMETERS, kinds.GRADIENTS), 3 / 4),
            "A quarter of both stays, on each of four ranks.",
        ),
        (
            "Pass fused=True to the optimizer",
            saving(of(kinds.OPTIMIZER_TEMPORARIES), 1),
            "The temporaries of its step are gone.",
        ),
    ]


def _is_attention_softmax(frames: tuple[Frame, ...]) -> bool:
    names = " ".join(frame.function for frame in frames)
    if "softmax" not in names or _FUSED.search(names):
        return False
    near = kinds.python_frames(frames)[:4]
    return any(_ATTENTION.search(f"{f.function} {f.file.rpartition('/')[2]}") for f in near)
