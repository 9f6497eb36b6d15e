"""Megatron: a step is one `train_step`, or in a loop over Megatron Core, one of its optimizer."""

from __future__ import annotations

import sys
from typing import Any

from ..batches import Size
from ..patches import Hook
from ..samples import BY_FRAMEWORK
from ..watch import TRAINING, Watch

_SCHEDULES = (
    "forward_backward_no_pipelining",
    "forward_backward_pipelining_with_interleaving",
    "forward_backward_pipelining_without_interleaving",
)


def watch_loop(watch: Watch, module: Any) -> None:
    def train_step(*args: Any, **kwargs: Any) -> Hook:
        watch.in_loop.append(None)
        try:
            result = yield
        finally:
            watch.in_loop.pop()
        # The last stage returns the loss that Megatron logs. Its backward may be of a sum.
        logged = result[0] if isinstance(result, tuple) and isinstance(result[0], dict) else {}
        if isinstance(logged.get("lm loss"), watch.torch.Tensor):
            watch.losses.clear()
            watch.add_loss(logged["lm loss"])
        watch.end_step(TRAINING, "the calls of Megatron's train_step")

    watch.patches.wrap(module, "train_step", train_step)
    watch.patches.wrap(module, "save_checkpoint", watch.pausing("checkpoint"))
    watch.patches.wrap(module, "evaluate_and_print_results", watch.pausing("evaluation"))


def watch_schedules(watch: Watch, module: Any) -> None:
    def schedule(*args: Any, **given: Any) -> Hook:
        if given.get("forward_only"):
            return
        if group := getattr(given.get("pg_collection"), "dp", None):
            watch.facts.replicas = group.size()
        elif (state := sys.modules["megatron.core.parallel_state"]).is_initialized():
            watch.facts.replicas = state.get_data_parallel_world_size()
        samples = given.get("num_microbatches", 1) * (given.get("micro_batch_size") or 0)
        size = Size(samples, samples * (given.get("seq_length") or 0))
        watch.samples.add_input(module, size, BY_FRAMEWORK)
        yield

    def forward_step(*args: Any, **kwargs: Any) -> Hook:
        """The last stage's output is the loss, whose memory is freed before the backward pass."""
        output = yield
        while isinstance(output, (tuple, list)) and output:
            output = output[0]
        if isinstance(output, watch.torch.Tensor) and output.requires_grad:
            watch.add_loss(output)

    def backward_step(*args: Any, **kwargs: Any) -> Hook:
        """It may call autograd's engine without going through Python."""
        return watch.backward([])

    for name in _SCHEDULES:
        watch.patches.wrap(module, name, schedule)
    watch.patches.wrap(module, "forward_step", forward_step)
    watch.patches.wrap(module, "backward_step", backward_step)


def watch_optimizers(watch: Watch, module: Any) -> None:
    # On an overflow these return without calling the optimizers within them.
    for name in ("MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer"):
        updating = watch.updating("the updates made by Megatron's optimizer")
        watch.patches.wrap(getattr(module, name, None), "step", updating)
