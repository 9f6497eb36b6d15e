"""Hugging Face's Trainer, and the trainers built on it: a step is one of its `global_step`."""

from __future__ import annotations

from typing import Any

from ..patches import Hook
from ..watch import TRAINING, Watch


def watch_trainer(watch: Watch, module: Any) -> None:
    def step_ended(*args: Any, **kwargs: Any) -> Hook:
        yield
        # A subclass with a loop of its own is left to the optimizer's rule.
        if watch.in_loop:
            watch.end_step(TRAINING, "the updates made by Hugging Face's Trainer")

    wrap = watch.patches.wrap
    wrap(module.Trainer, "_inner_training_loop", watch.looping)
    wrap(module.CallbackHandler, "on_step_end", step_ended)
    wrap(module.Trainer, "_save_checkpoint", watch.pausing("checkpoint"))
    wrap(module.Trainer, "evaluate", watch.pausing("evaluation"))
