"""DeepSpeed: a step is one update by its engine. ZeRO calls the optimizer once for each group."""

from __future__ import annotations

from typing import Any

from ..patches import Hook
from ..watch import Watch


def watch_engine(watch: Watch, module: Any) -> None:
    updating = watch.updating("the updates made by DeepSpeed's engine")

    def update(engine: Any, /, *args: Any, **kwargs: Any) -> Hook:
        watch.facts.replicas = engine.dp_world_size
        yield from updating(engine)

    def backward(engine: Any, /, loss: Any, *args: Any, **kwargs: Any) -> Hook:
        """Take the loss before the engine scales it, as a mean over the micro-batches."""
        given = dict(zip(("retain_graph", "scale_wrt_gas"), args), **kwargs)
        divisor = engine.gradient_accumulation_steps() if given.get("scale_wrt_gas", True) else 1
        yield from watch.backward([loss], divisor)

    engine = module.DeepSpeedEngine
    # The pipeline engine calls this too, and never `step`.
    watch.patches.wrap(engine, "_take_model_step", update)
    watch.patches.wrap(engine, "backward", backward)
    watch.patches.wrap(engine, "save_checkpoint", watch.pausing("checkpoint"))
