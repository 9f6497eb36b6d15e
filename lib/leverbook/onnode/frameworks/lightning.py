"""Lightning: a step is a training batch in which any optimizer stepped."""

from __future__ import annotations

from typing import Any

from ..patches import Hook
from ..watch import TRAINING, Watch


def watch_loops(watch: Watch, package: Any) -> None:
    def batch(*args: Any, **kwargs: Any) -> Hook:
        before = watch.optimizer_calls
        yield from watch.looping()
        if watch.optimizer_calls > before:
            watch.end_step(TRAINING, "the updates made by Lightning's Trainer")

    def training_step(*args: Any, **kwargs: Any) -> Hook:
        # It runs inside the optimizer's step, and may call no module that holds the whole model.
        span = watch.enter("forward")
        try:
            yield
        finally:
            watch.leave(span)

    wrap, loops = watch.patches.wrap, package.loops
    # Releases before 2.0 have neither, and are left to the optimizer's rule.
    wrap(getattr(loops, "_TrainingEpochLoop", None), "advance", batch)
    wrap(getattr(loops, "_AutomaticOptimization", None), "_training_step", training_step)
    wrap(package.Trainer, "save_checkpoint", watch.pausing("checkpoint"))
