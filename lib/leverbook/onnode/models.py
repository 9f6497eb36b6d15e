"""See the outermost calls of the job's models, without changing the models themselves.

A hook on a module would be saved with it, copied, scripted and compiled. So every module's call is
wrapped until the first step has shown which are outermost, and from then on only their classes'.
"""

from __future__ import annotations

import threading
import time
import weakref
from typing import Any

from .batches import Size, measure_call
from .patches import Hook, Patches, no_hook

MAX_MODELS = 64


class ModelCalls:
    def __init__(self, watch: Any) -> None:
        self.calls = 0
        self.autocast: str | None = None
        self._watch, self._patches = watch, Patches(watch.patches.on_fault)
        self._is_wide = False
        self._seen: dict[int, Any] = {}
        self._inside: list[object] = []
        watch.patches.on_undo(lambda: self._patches.undo())

    def seen(self) -> list[Any]:
        return [model for model in (held() for held in self._seen.values()) if model is not None]

    def is_inside(self) -> bool:
        return bool(self._inside)

    def widen(self) -> None:
        # Compiled code is guarded by what it traced, so nothing changes once there is any.
        if not (self._is_wide or self._watch.facts.is_compiled):
            self._renew(is_wide=True)
            self._wrap(self._watch.torch.nn.Module)
            self._patches.wrap(self._watch.torch.autocast, "__enter__", self._cast, traceable=True)

    def narrow(self) -> None:
        if self._is_wide:
            self._renew(is_wide=False)
            for model in self.seen():
                self._wrap(type(model))

    def watch_class(self, kind: type) -> None:
        self._watch.patches.wrap(
            kind, "__call__", self._module, traceable=True, unless=self._inside
        )

    def _renew(self, is_wide: bool) -> None:
        self._patches.undo()
        self._patches, self._is_wide = Patches(self._patches.on_fault), is_wide

    def _wrap(self, kind: type) -> None:
        self._patches.wrap(kind, "__call__", self._module, traceable=True, unless=self._inside)

    def _cast(self, autocast: Any) -> Hook:
        if getattr(autocast, "_enabled", False):
            self.autocast = str(autocast.fast_dtype).rpartition(".")[2]
        yield

    def _module(self, module: Any, /, *args: Any, **kwargs: Any) -> Hook:
        held = self._seen.get(id(module))
        if held is None or held() is not module:
            # A loss or a transform has no weights.
            if next(module.parameters(), None) is None and not hasattr(module, "_c"):
                return no_hook()
            if len(self._seen) < MAX_MODELS:
                self._seen[id(module)] = weakref.ref(module)
        # A frozen TorchScript module has no mode.
        is_training = getattr(module, "training", False)
        return self._call(module, measure_call(args, kwargs), is_training, "")

    def compiled(self, function: Any) -> Any:
        """Wrap a compiled function, within which modules cannot be seen."""

        def hook(*args: Any, **kwargs: Any) -> Hook:
            # It may hold the end of a step, which no range of the trace should cross.
            return self._call(function, batch_among(args, kwargs), False, None)

        return self._watch.patches.wrapped(function, hook, traceable=True, unless=self._inside)

    def _call(self, model: Any, size: Size | None, is_training: bool, label: str | None) -> Hook:
        watch = self._watch
        if not watch.patches.is_on:
            return
        is_closure = watch.in_optimizer and watch.in_optimizer[0] != watch.backward_calls
        # A backward pass may run a forward pass again, and a dataset may hold a module.
        if watch.in_backward or is_closure or threading.get_ident() in watch.samples.in_loader:
            return
        if watch.before_work:
            watch.before_work()
        has_gradients, began = watch.torch.is_grad_enabled(), time.perf_counter()
        watch.samples.add_input(model, size, has_gradients and 1 + is_training)
        if has_gradients and size:
            watch.new_work()
        self.calls += 1
        self._inside.append(None)
        span = watch.enter("forward", label)
        try:
            yield
        finally:
            watch.leave(span)
            self._inside.pop()
        if not has_gradients:
            watch.samples.evaluating(began, time.perf_counter())


def batch_among(args: Any, kwargs: Any) -> Size | None:
    """Measure a plain function's arguments, where weights may stand before the batch."""
    args = [value for value in args if getattr(value, "requires_grad", False) is not True]
    return measure_call(args, kwargs)
