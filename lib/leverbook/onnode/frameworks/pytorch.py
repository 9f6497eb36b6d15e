"""Plain PyTorch: optimizers, backward passes, loss scalers, graphs and the compiler."""

from __future__ import annotations

import gc
import types
import weakref
from typing import Any

from ..patches import Hook, no_hook
from ..watch import BY_HAND, INFERENCE, Watch
from .by_hand import UpdatesByHand
from .loaders import Loaders

RULE = "the optimizer's updates"
# The compiler runs backward passes on these while it traces.
_PLACEHOLDERS = ("FakeTensor", "FunctionalTensor")


def watch_torch(watch: Watch, torch: Any) -> None:
    watch.torch, watch.loaders = torch, Loaders(watch, torch.utils.data)
    training, graphs, wrap = _Training(watch), _Graphs(watch), watch.patches.wrap
    wrap(torch.optim.Optimizer, "__init__", training.optimizer_made)
    # An optimizer that is copied or unpickled.
    wrap(torch.optim.Optimizer, "__setstate__", training.optimizer_made)
    wrap(torch.autograd, "backward", training.backward)
    wrap(torch.autograd, "grad", training.grad, traceable=True)
    wrap(_scaler_class(torch), "__init__", training.scaler_made)
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", training.ddp_made)
    wrap(torch, "compile", training.compile, traceable=True)
    wrap(torch.autograd.profiler.profile, "_prepare_trace", training.profiler_started)
    wrap(torch.autograd.profiler.profile, "__exit__", training.profiler_ended)
    for name in ("capture_begin", "capture_end", "replay"):
        wrap(torch.cuda.CUDAGraph, name, getattr(graphs, name))
    if watch.plan.get("is_late"):
        training.adopt_existing()
    watch.models.widen()


def watch_compiler(watch: Watch, dynamo: Any) -> None:
    pausing = watch.pausing("recompilation")

    def compiling(*args: Any, **kwargs: Any) -> Hook:
        # Now, so that the compiled code is guarded by nothing of ours that changes later.
        watch.facts.is_compiled = True
        watch.models.narrow()
        yield from pausing()

    watch.patches.hide_from_compiler(dynamo)
    watch.patches.wrap(dynamo.convert_frame, "_compile", compiling)
    watch.models.watch_class(dynamo.eval_frame.OptimizedModule)


def _scaler_class(torch: Any) -> Any:
    return getattr(getattr(torch, "amp", None), "GradScaler", None) or torch.cuda.amp.GradScaler


def _as_list(tensors: Any) -> list[Any]:
    if isinstance(tensors, dict):
        return list(tensors.values())
    return list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]


class _Training:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._by_hand = watch, UpdatesByHand(watch)
        self._updating = watch.updating(RULE)
        # The scaled loss, the loss itself and the scale, from the last call of a scaler.
        self._scaled: tuple[Any, Any, Any] | None = None
        self._has_called_backward = False
        functorch = getattr(watch.torch._C, "_functorch", None)
        self._is_in_transform = getattr(functorch, "is_gradtrackingtensor", None)

    def adopt_existing(self) -> None:
        """Watch the optimizers and scalers that were made before we came."""
        watch, torch = self._watch, self._watch.torch
        dynamo = vars(torch).get("_dynamo")
        watch.facts.is_compiled = bool(dynamo and dynamo.utils.counters["stats"]["unique_graphs"])
        kinds = torch.optim.Optimizer, _scaler_class(torch)
        for thing in [one for one in gc.get_objects() if issubclass(type(one), kinds)]:
            if not isinstance(thing, kinds[0]):
                self._watch_scaler(thing)
                continue
            self._watch_optimizer(thing)
            # A learning-rate scheduler keeps the method as it was then.
            if "step" in vars(thing):
                watch.patches.wrap(thing, "step", self._bound_update(weakref.ref(thing)))

    def _bound_update(self, optimizer: Any) -> Any:
        return lambda *args, **kwargs: self._updating(optimizer())

    def optimizer_made(self, optimizer: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        self._watch_optimizer(optimizer)
        # The model to be trained may not be the one that has run so far.
        if self._watch.level <= INFERENCE:
            self._watch.models.widen()

    def _watch_optimizer(self, optimizer: Any) -> None:
        self._watch.facts.built("optimizer", optimizer)
        # PyTorch's own step hooks run inside its "Optimizer.step" annotation, so a profiler
        # stepped from one would cut that annotation in two.
        self._watch.patches.wrap(type(optimizer), "step", self._updating)

    def ddp_made(self, model: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        self._watch.facts.built("ddp", model)

    def compile(self, *args: Any, **kwargs: Any) -> Hook:
        compiled = yield
        if (args[0] if args else kwargs.get("model")) is None:
            return None
        self._watch.facts.built("compile")
        is_function = isinstance(compiled, types.FunctionType)
        return self._watch.models.compiled(compiled) if is_function else None

    def scaler_made(self, scaler: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        self._watch_scaler(scaler)

    def _watch_scaler(self, scaler: Any) -> None:
        self._watch.patches.wrap(type(scaler), "scale", self._scale)
        self._watch.patches.wrap(type(scaler), "step", self._scaler_step)

    def _scale(self, scaler: Any, outputs: Any) -> Hook:
        scaled = yield
        if scaled is not outputs and getattr(scaler, "_scale", None) is not None:
            self._scaled = scaled, outputs, scaler._scale

    def _scaler_step(self, _: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Hook:
        """A step that the scaler skips for an overflow took its time and its samples too."""
        return self._updating(optimizer)

    def backward(self, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Hook:
        watch = self._watch
        if watch.in_backward:
            return no_hook()
        losses, divisor = self._losses(tensors, grad_tensors)
        if losses is None:
            return no_hook()
        self._has_called_backward = True
        if losses and watch.level <= BY_HAND:
            self._by_hand.before_backward(losses[0])
        return watch.backward(losses, divisor)

    def grad(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Hook:
        """Gradients for the script to apply, unless they are part of its forward pass."""
        given = dict(zip(("grad_outputs", "retain_graph", "create_graph"), args), **kwargs)
        if self._watch.in_backward or given.get("create_graph") or self._has_called_backward:
            return
        inputs = _as_list(inputs)
        losses, divisor = self._losses(outputs, given.get("grad_outputs"))
        if losses is not None and not self._watch.models.is_inside():
            if losses and all(isinstance(one, self._watch.torch.Tensor) for one in inputs):
                self._by_hand.before_backward(losses[0], inputs)
            yield from self._watch.backward(losses, divisor)

    def _losses(self, tensors: Any, gradients: Any) -> tuple[list[Any] | None, Any]:
        """Pick the losses among the roots of a backward pass, and say what they are scaled by."""
        tensor, scaled = self._watch.torch.Tensor, self._scaled
        roots = [tensors] if type(tensors) is tensor else _as_list(tensors)
        if not roots or type(roots[0]).__name__ in _PLACEHOLDERS:
            return None, 1
        if (
            self._is_in_transform
            and isinstance(roots[0], tensor)
            and self._is_in_transform(roots[0])
        ):
            return None, 1
        self._scaled = None
        if scaled and tensors is scaled[0]:
            roots, scaled = _as_list(scaled[1]), None
        if gradients is not None:
            roots = [root for root, given in zip(roots, _as_list(gradients)) if given is None]
        losses = roots if roots and isinstance(roots[0], tensor) else []
        # It goes on from a gradient that a later stage of a pipeline sent.
        self._watch.facts.is_earlier_stage = not losses and not self._watch.losses
        return losses, scaled[2] if scaled else 1

    def profiler_started(self, *args: Any, **kwargs: Any) -> Hook:
        watch = self._watch
        if not (watch.profiler and watch.profiler.is_acting):
            watch.script_profiles.append([watch.steps_done + 1, None])
            if watch.profiler:
                watch.profiler.give_way()
        yield

    def profiler_ended(self, *args: Any, **kwargs: Any) -> Hook:
        watch = self._watch
        if watch.script_profiles and not (watch.profiler and watch.profiler.is_acting):
            watch.script_profiles[-1][1] = watch.steps_done + 1
        yield


class _Graphs:
    """A captured graph runs no Python again, so its replay stands for what was captured."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._updating: set[int] = set()

    def capture_begin(self, graph: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        self._watch.in_capture.append(self._watch.optimizer_calls)
        self._pause_parts(True)

    def capture_end(self, graph: Any) -> Hook:
        watch = self._watch
        self._updating.discard(id(graph))
        if watch.in_capture and watch.in_capture.pop() != watch.optimizer_calls:
            self._updating.add(id(graph))
        yield
        self._pause_parts(False)

    def _pause_parts(self, is_paused: bool) -> None:
        if self._watch.profiler and self._watch.profiler.parts:
            self._watch.profiler.parts.is_paused = is_paused

    def replay(self, graph: Any) -> Hook:
        yield
        self._watch.new_work()
        if id(graph) in self._updating:
            self._watch.updated(self._watch.last_optimizer, RULE)
