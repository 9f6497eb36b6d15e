"""Accelerate: its optimizer is called for every micro-batch, and its loaders fetch one ahead."""

from __future__ import annotations

import functools
from typing import Any

from ..patches import Hook
from ..watch import Watch


def watch_optimizer(watch: Watch, module: Any) -> None:
    updating = watch.updating("the updates made by Accelerate's optimizer")

    def step(optimizer: Any, /, *args: Any, **kwargs: Any) -> Hook:
        if optimizer.gradient_state.sync_gradients:
            yield from updating(optimizer)

    watch.patches.wrap(module.AcceleratedOptimizer, "step", step)


def watch_loaders(watch: Watch, module: Any) -> None:
    for name in ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader"):
        relayed = functools.partial(watch.loaders.relayed, splits=name == "DataLoaderDispatcher")
        watch.patches.wrap(getattr(module, name, None), "__iter__", relayed)
