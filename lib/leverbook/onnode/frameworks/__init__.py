"""One adapter for each framework. A new one takes a file and a row of `ADAPTERS`."""

from __future__ import annotations

import functools
import gc
from typing import Any, Callable

from ..watch import Watch
from . import (
    accelerate,
    deepspeed,
    function,
    lightning,
    megatron,
    pipelining,
    pytorch,
    transformers,
)

# Each adapter is called with the watch and the module, once the script has imported that module.
ADAPTERS: dict[str, Callable[[Watch, Any], None]] = {
    "torch": pytorch.watch_torch,
    "torch._dynamo": pytorch.watch_compiler,
    "torch.distributed.pipelining.schedules": pipelining.watch_schedules,
    "transformers.trainer": transformers.watch_trainer,
    "accelerate.optimizer": accelerate.watch_optimizer,
    "accelerate.data_loader": accelerate.watch_loaders,
    "lightning.pytorch": lightning.watch_loops,
    "pytorch_lightning": lightning.watch_loops,
    "deepspeed.runtime.engine": deepspeed.watch_engine,
    "megatron.core.pipeline_parallel.schedules": megatron.watch_schedules,
    "megatron.core.optimizer.optimizer": megatron.watch_optimizers,
    "megatron.training.training": megatron.watch_loop,
    "megatron.bridge.training.train": megatron.watch_loop,
    # Releases before 2024, and Megatron-DeepSpeed.
    "megatron.training": megatron.watch_loop,
}
# Functions that explain a slow step: their module, their name, and the cause to give.
PAUSES = (
    ("torch", "save", "checkpoint"),
    ("torch.distributed.checkpoint", "save", "checkpoint"),
    ("torch.distributed.checkpoint", "async_save", "checkpoint"),
    ("safetensors.torch", "save_file", "checkpoint"),
)


def install(watch: Watch) -> None:
    patches = watch.patches
    for name, adapter in ADAPTERS.items():
        patches.after_import(name, functools.partial(adapter, watch))
    for module, name, cause in PAUSES:
        wrap = functools.partial(patches.wrap, name=name, hook=watch.pausing(cause))
        patches.after_import(module, wrap)
    if ":" in (watch.plan.get("step") or ""):
        function.watch_function(watch, watch.plan["step"])
    gc.callbacks.append(watch.collecting)
    patches.on_undo(lambda: gc.callbacks.remove(watch.collecting))
