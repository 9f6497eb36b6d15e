"""Override constructor arguments in a script that has no flag for them.

LEVER_LOADER_NUM_WORKERS=4 sets `num_workers` of every DataLoader; LEVER_OPTIMIZER_* and
LEVER_DDP_* do the same for Adam, AdamW and SGD, and for DistributedDataParallel. A line is printed
for each argument that really changed, which is what a lever's `proof` looks for.
"""

import ast
import functools
import inspect
import os

import torch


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
            if call.arguments[name] != value and applies(name, call.arguments):
                call.arguments[name] = value
                print(f"lever: {name}={value}", flush=True)
        original(*call.args, **call.kwargs)

    kind.__init__ = construct


def suits_loader(name, arguments):
    if name == "num_workers":
        # Each worker would yield all of an iterable data set that does not shard itself.
        return not isinstance(arguments["dataset"], torch.utils.data.IterableDataset)
    return arguments["num_workers"] > 0 or name not in ("persistent_workers", "prefetch_factor")


def suits_optimizer(name, arguments):
    return name != "fused" or not (arguments["foreach"] or arguments["differentiable"])


override(torch.utils.data.DataLoader, "LEVER_LOADER_", suits_loader)
override(torch.nn.parallel.DistributedDataParallel, "LEVER_DDP_", lambda *_: True)
for optimizer in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
    override(optimizer, "LEVER_OPTIMIZER_", suits_optimizer)
