"""Change the model of an unedited script: the first module with trainable weights that it calls.

LEVER_AUTOCAST=bfloat16     run its forward pass under autocast, and return float32
LEVER_CHANNELS_LAST=True    keep its 2D convolutions in the channels-last layout
LEVER_COMPILE=MODE          compile it, in one of torch.compile's modes
LEVER_SCRIPT=CLASS          turn its submodules of that class into TorchScript
LEVER_SDPA=True             have its attention call scaled_dot_product_attention
"""

import functools
import os

import torch
from lever_log import changed, unchanged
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
    changed("autocast", name, variable=model)


def script(model, class_name):
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child).__name__ == class_name:
                setattr(parent, name, torch.jit.script(child))
                changed("script", class_name, variable=model)


def channels_last(model, _):
    convolutions = [module for module in model.modules() if isinstance(module, torch.nn.Conv2d)]
    if not convolutions:
        return unchanged("the model has no 2D convolution")
    for module in convolutions:
        module.to(memory_format=torch.channels_last)
    return changed("channels_last", True, variable=model)


def without_weights(_module, args, kwargs):
    # The fifth argument is need_weights. A script that asks for the weights keeps them.
    if len(args) < 5 and "need_weights" not in kwargs:
        changed("sdpa", "need_weights")
        kwargs["need_weights"] = False
    return args, kwargs


def sdpa(model, _):
    for module in model.modules():
        kind = getattr(getattr(module, "config", None), "_attn_implementation", None)
        if kind == "eager" and hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("sdpa")
            if module.config._attn_implementation == "sdpa":
                changed("sdpa", "transformers")
        elif isinstance(module, torch.nn.MultiheadAttention):
            module.register_forward_pre_hook(without_weights, with_kwargs=True)


def compile_model(model, mode):
    if hasattr(model, "_orig_mod") or getattr(model, "_compiled_call_impl", None):
        return unchanged("the model is compiled already")
    model.compile(mode=mode)
    return changed("compile", mode, variable=model)


CHANGES = {
    "SCRIPT": script,
    "SDPA": sdpa,
    "CHANNELS_LAST": channels_last,
    "AUTOCAST": autocast,
    "COMPILE": compile_model,
}
optimizers = []


def note_optimizer(original):
    @functools.wraps(original)
    def add_param_group(*args, **kwargs):
        optimizers[:] = [True]
        return original(*args, **kwargs)

    return add_param_group


def on_call(module, _inputs):
    weights = list(module.parameters())
    trains = module.training and any(weight.requires_grad for weight in weights)
    # Where there is an optimizer, a module that does not train is a teacher or an evaluation.
    infers = weights and not optimizers and not torch.is_grad_enabled()
    if trains or infers:
        handle.remove()
        for name, change in CHANGES.items():
            if value := os.environ.get(f"LEVER_{name}"):
                change(module, value)


torch.optim.Optimizer.add_param_group = note_optimizer(torch.optim.Optimizer.add_param_group)
handle = torch.nn.modules.module.register_module_forward_pre_hook(on_call)
