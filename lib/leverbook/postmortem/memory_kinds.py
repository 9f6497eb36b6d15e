"""Tell parameters, gradients, optimizer state and activations apart, by stack and lifetime."""

from __future__ import annotations

import functools
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import groupby

from leverbook.postmortem.snapshots import BEFORE, NEVER, Block, GpuHistory
from leverbook.runs import Frame, user_frame

PARAMETERS = "parameters"
GRADIENTS = "gradients"
OPTIMIZER_STATE = "optimizer state"
ACTIVATIONS = "activations"
BACKWARD_TEMPORARIES = "backward temporaries"
OPTIMIZER_TEMPORARIES = "optimizer temporaries"
OTHER = "other tensors"
UNRECORDED = "not recorded"
KINDS = [
    PARAMETERS,
    OPTIMIZER_STATE,
    GRADIENTS,
    ACTIVATIONS,
    BACKWARD_TEMPORARIES,
    OPTIMIZER_TEMPORARIES,
    OTHER,
    UNRECORDED,
]
_FORWARD, _BACKWARD, _OPTIMIZER = "forward", "backward", "optimizer"
# The first row that matches any frame, written as "file function", decides.
_BY_FRAME = [
    (GRADIENTS, r" (_ddp_init_helper|_rebuild_buckets)$|parallel/distributed\.py _pre_forward$"),
    (_BACKWARD, r"autograd::Engine|\.py (backward|_engine_run_backward|recompute_fn|unpack_hook)$"),
    (PARAMETERS, r"fsdp/.* (unshard|alloc_storage|_alloc_padded_unsharded_flat_param)$"),
    (_FORWARD, r" (forward|_call_impl)$"),
    (_OPTIMIZER, r"torch/optim/|(optim|adam|zero/stage)[^ ]*\.py (step|_init_group|init_state)$"),
    (
        PARAMETERS,
        r"nn/modules/\w+\.py (_apply|__init__|to_empty|load_state_dict)$"
        r"| (from_pretrained|set_module_tensor_to_device|_load_state_dict_into_meta_model)$",
    ),
]


@functools.lru_cache(maxsize=1 << 14)
def _origin(frames: tuple[Frame, ...]) -> str:
    text = "\n".join(f"{frame.file} {frame.function}" for frame in frames)
    found = (origin for origin, pattern in _BY_FRAME if re.search(pattern, text, re.M))
    return next(found, OTHER if python_frames(frames) else UNRECORDED)


def python_frames(frames: tuple[Frame, ...]) -> list[Frame]:
    return [f for f in frames if f.file.endswith(".py") or f.file.startswith("<ipython")]


def classify(gpu: GpuHistory) -> list[int]:
    """Give each block its kind, and return the entries at which the training steps begin."""
    recorded = [block for block in gpu.blocks if block.born != BEFORE]
    for block in gpu.blocks:
        block.kind = _origin(block.frames)
    if any(block.kind == _FORWARD for block in recorded):
        # Autograd runs on a thread of its own, which has no Python stack.
        for block in recorded:
            block.kind = block.kind if block.frames else _BACKWARD
    in_phase = [block for block in recorded if block.kind in (_FORWARD, _BACKWARD, _OPTIMIZER)]
    phases = [(kind, list(blocks)) for kind, blocks in groupby(in_phase, lambda block: block.kind)]
    steps = _step_starts(phases, recorded)
    for kind, blocks in phases:
        for block in blocks:
            block.kind = _lasting(kind) if block.freed > blocks[-1].born else _passing(kind)
    _settle_by_size(gpu, phases)
    _find_unmarked_activations(gpu, phases)
    return steps


def _lasting(phase: str) -> str:
    return {_FORWARD: ACTIVATIONS, _BACKWARD: GRADIENTS, _OPTIMIZER: OPTIMIZER_STATE}.get(
        phase, phase
    )


def _passing(phase: str) -> str:
    return {_BACKWARD: BACKWARD_TEMPORARIES, _OPTIMIZER: OPTIMIZER_TEMPORARIES}.get(
        phase, ACTIVATIONS
    )


def _settle_by_size(gpu: GpuHistory, phases: list[tuple[str, list[Block]]]) -> None:
    """Correct what a phase's end cuts in two, and name blocks from before the history."""
    starts = [blocks[0].born for _, blocks in phases]
    for (kind, blocks), following in zip(phases, [*starts[1:], NEVER], strict=False):
        for block in blocks:
            # What outlives a phase's last allocation, but not the phase, was scratch after all.
            if block.freed < following and (kind == _OPTIMIZER or following != NEVER):
                is_scratch = kind == _OPTIMIZER or block.freed - blocks[-1].born < 8
                block.kind = _passing(kind) if is_scratch else block.kind
    # A parameter has the size of its gradient, and so has each piece of its optimizer state.
    passes = ([b.size for b in blocks if b.kind == GRADIENTS] for _, blocks in phases)
    sizes = Counter(max(passes, key=lambda found: len(found), default=[]))
    unclaimed = sizes - Counter(block.size for block in gpu.blocks if block.kind == PARAMETERS)
    early = [block for block in gpu.blocks if block.born == BEFORE]
    for block in sorted(early, key=lambda block: -block.freed):
        block.kind = _lasting(block.kind)
        if block.kind != UNRECORDED or block.size not in sizes:
            continue
        phase = bisect_right(starts, block.freed) - 1
        if unclaimed[block.size] > 0:
            unclaimed[block.size] -= 1
            block.kind = PARAMETERS
        elif block.freed == NEVER or (phase >= 0 and phases[phase][0] == _OPTIMIZER):
            block.kind = OPTIMIZER_STATE
        else:
            block.kind = GRADIENTS


def _find_unmarked_activations(gpu: GpuHistory, phases: list[tuple[str, list[Block]]]) -> None:
    """A block with no `forward` in its stack is an activation if the backward pass frees it."""
    ends = [BEFORE, *(blocks[-1].born for _, blocks in phases)]
    for block in gpu.blocks:
        phase = bisect_right(ends, block.freed) - 1
        if block.kind in (OTHER, UNRECORDED) and phase < len(phases):
            block.kind = ACTIVATIONS if phases[phase][0] == _BACKWARD else block.kind


def _step_starts(phases: list[tuple[str, list[Block]]], recorded: list[Block]) -> list[int]:
    for last in (_OPTIMIZER, _BACKWARD):
        kinds = [last, *(kind for kind, _ in phases)]
        starts = [
            blocks[0].born
            for before, (kind, blocks) in zip(kinds, phases, strict=False)
            if (before, kind) == (last, _FORWARD)
        ]
        if len(starts) > 2:
            return starts
    # Inference has no phases. The rarest stack that keeps coming back is met once in a step.
    visits = defaultdict(list)
    for block in recorded:
        if block.kind == _FORWARD:
            visits[block.frames].append(block.born)
    is_training = any(kind != _FORWARD for kind, _ in phases)
    repeated = [] if is_training else [entries for entries in visits.values() if len(entries) > 1]
    return min(repeated, key=len, default=starts)


@functools.lru_cache(maxsize=1 << 14)
def site(frames: tuple[Frame, ...]) -> Frame | None:
    """Return the line to show for a block: within the model, where the stack passes through one."""
    python = python_frames(frames)
    calls = [index for index, frame in enumerate(python) if frame.function == "_call_impl"]
    return user_frame(python[: calls[-1]] if calls else python) or user_frame(python)
