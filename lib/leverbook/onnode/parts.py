"""Split the profiled steps by part and by module, and mark both in the trace.

On a GPU the clock is the device's: a part lasts until the work that it queued is done.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import threading
import time
from typing import Any, Callable

from .batches import measure
from .identity import process_group, working_gpu
from .patches import Hook, Patches

MAX_MODULES = 400
MIN_MODULES = 24
# What marking one call of a module costs the host, and the share of a step that may go to it.
_MODULE_SECONDS = 60e-6
_MODULE_SHARE = 0.02
_COLLECTIVES = (
    *("all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_single", "barrier"),
    *("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single", "reduce", "broadcast"),
    *("all_to_all", "all_to_all_single", "all_gather_object", "gather", "scatter", "send", "recv"),
)


class StepParts:
    def __init__(self, torch: Any, on_gpu: bool, on_fault: Callable[[], None]) -> None:
        self._torch, self._patches = torch, Patches(on_fault)
        self._stream = torch.cuda.current_stream(working_gpu(torch.cuda)) if on_gpu else None
        self._thread = threading.get_ident()
        # The part and module of each open span, and every change of the innermost.
        self._open: list[tuple[str, str | None]] = [("other", None)]
        self._marks: list[tuple[Any, str, str | None]] = []
        self._names: dict[int, tuple[str, str]] = {}
        # Autograd numbers its nodes as they are made, which ties a node to the module then open.
        self._node_numbers: list[int] = []
        self._node_modules: list[str | None] = []
        self.is_paused = False
        self.on_new_part: Callable[[], None] | None = None

    def start(self, models: list[Any], seconds_a_call: float, is_compiled: bool) -> None:
        # A new wrapper would make compiled code compile again.
        if not is_compiled:
            affordable = int(_MODULE_SHARE * seconds_a_call / _MODULE_SECONDS)
            for name, module in _upper_modules(
                models, min(max(affordable, MIN_MODULES), MAX_MODULES)
            ):
                self._names[id(module)] = name, type(module).__name__
                self._patches.wrap(type(module), "__call__", self._module, traceable=True)
            distributed = process_group()
            for name in _COLLECTIVES if distributed else ():
                self._patches.wrap(distributed, name, self._collective, traceable=True)
            self._patches.wrap(getattr(distributed, "Work", None), "wait", self._collective)
        self._mark()

    def current(self) -> str:
        return self._open[-1][0]

    def enter(self, part: str, module: str | None = None, label: str | None = "") -> Any:
        """Open a span, and return what `leave` takes. Without a label it stays out of the trace."""
        if threading.get_ident() != self._thread and (part == "loader" or len(self._open) == 1):
            return None
        if part == self.current() and module is None:
            return None
        depth, annotation = len(self._open), None
        if label is not None:
            annotation = self._torch.autograd.profiler.record_function(
                label or f"leverbook::{part}"
            )
            annotation.__enter__()
        self._open.append(
            (part, module or (self._open[-1][1] if part == "communication" else None))
        )
        self._mark()
        return depth, annotation

    def leave(self, span: Any) -> None:
        if span:
            del self._open[span[0] :]
            self._mark()
            if span[1]:
                span[1].__exit__(None, None, None)

    def _mark(self) -> None:
        if self.is_paused:
            return
        moment: Any = time.perf_counter()
        if self._stream is not None:
            moment = self._torch.cuda.Event(enable_timing=True)
            moment.record(self._stream)
        is_new_part = self._marks and self._marks[-1][1] != self.current()
        self._marks.append((moment, *self._open[-1]))
        if is_new_part and self.on_new_part:
            self.on_new_part()

    def _collective(self, *args: Any, **kwargs: Any) -> Hook:
        span = self.enter("communication")
        try:
            yield
        finally:
            self.leave(span)

    def _module(self, module: Any, /, *args: Any, **kwargs: Any) -> Hook:
        name, kind = self._names.get(id(module), (None, None))
        if name is None or name == self._open[-1][1] or self.current() in ("backward", "loader"):
            return
        self._watch_node(args[:1])
        span = self.enter("forward", name, f"nn.Module: {name} ({kind})")
        self._number_nodes()
        try:
            self._watch_node((yield))
        finally:
            self.leave(span)
            self._number_nodes()

    def _number_nodes(self) -> None:
        next_number = getattr(self._torch.autograd, "_get_sequence_nr", None)
        if next_number and threading.get_ident() == self._thread:
            self._node_numbers.append(next_number())
            self._node_modules.append(self._open[-1][1])

    def _watch_node(self, value: Any) -> None:
        with contextlib.suppress(Exception):
            node = measure(value).array.grad_fn  # type: ignore[union-attr]
            place = bisect.bisect_right(self._node_numbers, node._sequence_nr())
            module = self._node_modules[place - 1] if place else None
            node.register_prehook(functools.partial(self._node_reached, module))

    def _node_reached(self, module: str | None, _gradients: Any) -> None:
        if self._patches.is_on and self.current() == "backward" and self._open[-1][1] != module:
            self._open[-1] = ("backward", module)
            self._mark()

    def watch_gradient_exchange(self, loss: Any) -> None:
        """DDP and FSDP wait for their gradients in callbacks, which run after one queued first."""

        def wait_begins() -> None:
            if self.current() == "backward":
                self._open[-1] = ("communication", None)
                self._mark()

        if process_group() and process_group().get_world_size() > 1 and loss.grad_fn is not None:
            engine = self._torch.autograd.Variable._execution_engine
            loss.grad_fn.register_prehook(lambda _: engine.queue_callback(wait_begins))

    def stop(self) -> None:
        self._mark()
        self._patches.undo()
        self.is_paused = True

    def totals(self) -> list[list[Any]]:
        """Return the seconds of each part in each module, less those of the modules within it."""
        if self._stream is not None:
            self._marks[-1][0].synchronize()
        seconds: dict[tuple[str, str | None], float] = {}
        for (start, part, module), (end, _, _) in zip(self._marks, self._marks[1:]):
            took = end - start if self._stream is None else start.elapsed_time(end) / 1000
            seconds[part, module] = seconds.get((part, module), 0.0) + took
        kinds = dict(self._names.values())
        return [[*key, kinds.get(key[1] or ""), took] for key, took in seconds.items()]


def _upper_modules(models: list[Any], limit: int) -> list[tuple[str, Any]]:
    """Name the models' modules, for as many whole levels as the limit allows."""
    level: list[tuple[str, Any]] = []
    for model in models:
        # The wrappers of DDP and its like.
        while list(model._modules) == ["module"]:
            model = model.module
        name = type(model).__name__
        same = sum(type(other) is type(model) for _, other in level)
        level.append((f"{name}#{same + 1}" if same else name, model))
    chosen: list[tuple[str, Any]] = []
    is_named_alone = len(level) == 1
    while level and (not chosen or len(chosen) + len(level) <= limit):
        prefixes = [""] if is_named_alone and not chosen else [f"{name}." for name, _ in level]
        chosen += level
        level = [child for prefix, (_, m) in zip(prefixes, level) for child in _children(prefix, m)]
    return chosen


def _children(prefix: str, module: Any) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    for name, child in module.named_children():
        is_container = type(child).__name__ in ("ModuleList", "ModuleDict")
        found += _children(f"{prefix}{name}.", child) if is_container else [(prefix + name, child)]
    return found
