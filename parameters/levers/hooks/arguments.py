"""Override constructor arguments in a script that has no flag for them.

LEVER_LOADER_NUM_WORKERS=4 sets `num_workers` of every DataLoader; LEVER_OPTIMIZER_* and
LEVER_DDP_* do the same for Adam, AdamW and SGD, and for DistributedDataParallel. A line is printed
for each argument that really changed, which is what a lever's `proof` looks for.
LEVER_GRADIENT_COMPRESSION=bf16 has DistributedDataParallel reduce its gradients in that type.
"""

import ast
import functools
import inspect
import os

import torch
from lever_log import changed, unchanged


def override(kind, prefix, applies):
    wanted = {
        name[len(prefix) :].lower(): ast.literal_eval(value)
        for name, value in sorted(os.environ.items())
        if name.startswith(prefix)
    }
    if not wanted:
        return
    original = kind.__init__
    signature = inspect.signature(original)

    @functools.wraps(original)
    def construct(*args, **kwargs):
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        for name, value in wanted.items():
            if call.arguments[name] == value:
                unchanged(f"{kind.__name__} has {name}={value} already")
            elif applies(name, call.arguments):
                call.arguments[name] = value
                changed(name, value, kind.__name__)
                if name == "fused" and call.arguments["foreach"]:
                    # PyTorch refuses the two together.
                    call.arguments["foreach"] = None
                    changed("foreach", None, kind.__name__)
            else:
                unchanged(f"{name} does not suit this {kind.__name__}")
        original(*call.args, **call.kwargs)

    kind.__init__ = construct


def compress_gradients(kind, name):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    original = kind.__init__

    @functools.wraps(original)
    def construct(model, *args, **kwargs):
        original(model, *args, **kwargs)
        model.register_comm_hook(
            model.process_group, getattr(default_hooks, f"{name}_compress_hook")
        )
        changed("gradient_compression", name, kind.__name__)

    kind.__init__ = construct


def suits_loader(name, arguments):
    if name == "num_workers":
        # Each worker would yield all of an iterable data set that does not shard itself.
        return not isinstance(arguments["dataset"], torch.utils.data.IterableDataset)
    return arguments["num_workers"] > 0 or name not in ("persistent_workers", "prefetch_factor")


def suits_optimizer(name, arguments):
    return name != "fused" or not arguments["differentiable"]


override(torch.utils.data.DataLoader, "LEVER_LOADER_", suits_loader)
override(torch.nn.parallel.DistributedDataParallel, "LEVER_DDP_", lambda *_: True)
if compression := os.environ.get("LEVER_GRADIENT_COMPRESSION"):
    compress_gradients(torch.nn.parallel.DistributedDataParallel, compression)
for optimizer in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
    override(optimizer, "LEVER_OPTIMIZER_", suits_optimizer)
