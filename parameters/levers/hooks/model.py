"""Change the model of an unedited script: the first module with trainable weights that it calls.

LEVER_AUTOCAST=bfloat16   run its forward pass under autocast, and return float32
LEVER_COMPILE=MODE        compile it, in one of torch.compile's modes
LEVER_SCRIPT=CLASS        turn its submodules of that class into TorchScript
"""

import functools
import os

import torch
from torch.utils._pytree import tree_map


def autocast(model, name):
    forward, dtype = model.forward, getattr(torch, name)
    device = next(model.parameters()).device.type

    def widen(value):
        return value.float() if torch.is_tensor(value) and value.dtype == dtype else value

    @functools.wraps(forward)
    def narrowed(*args, **kwargs):
        with torch.autocast(device, dtype=dtype):
            return tree_map(widen, forward(*args, **kwargs))

    model.forward = narrowed
    print(f"lever: autocast={name}", flush=True)


def script(model, class_name):
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child).__name__ == class_name:
                setattr(parent, name, torch.jit.script(child))
                print(f"lever: script={class_name}", flush=True)


def compile_model(model, mode):
    model.compile(mode=mode)
    print(f"lever: compile={mode}", flush=True)


def on_call(module, _inputs):
    if module.training and any(weight.requires_grad for weight in module.parameters()):
        handle.remove()
        for name, change in [
            ("SCRIPT", script),
            ("AUTOCAST", autocast),
            ("COMPILE", compile_model),
        ]:
            if value := os.environ.get(f"LEVER_{name}"):
                change(module, value)


handle = torch.nn.modules.module.register_module_forward_pre_hook(on_call)
