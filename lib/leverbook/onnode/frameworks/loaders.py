"""DataLoader: count its batches, and take each for a step in a job that does not train."""

from __future__ import annotations

import threading
import time
import weakref
from typing import Any

from ..lines import calling_line
from ..patches import Hook
from ..samples import MAX_PENDING, Pass
from ..watch import BATCHES, INFERENCE, Watch


class Batches:
    """Stands for the iterator of a framework's own loader, so that it can be watched."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)


class Loaders:
    def __init__(self, watch: Watch, data: Any) -> None:
        self._watch = watch
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._built_at: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._last: Pass | None = None
        self._model_calls = 0
        watch.patches.wrap(data.DataLoader, "__init__", self._made)
        watch.patches.wrap(data.DataLoader, "__iter__", self._started)
        for iterator in (getattr(data.dataloader, "_BaseDataLoaderIter", None), Batches):
            watch.patches.wrap(iterator, "__next__", self._fetch)

    def _made(self, loader: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        self._built_at[loader] = calling_line()

    def _started(self, loader: Any) -> Hook:
        watch, began = self._watch, time.perf_counter()
        span = watch.enter("loader")
        try:
            batches = yield
        finally:
            watch.leave(span)
        watch.add_pause("data loading", time.perf_counter() - began)
        self._add(loader, batches, is_plain=True)

    def relayed(self, loader: Any, splits: bool = False) -> Hook:
        """For the `__iter__` of a loader that wraps another, and fetches ahead or `splits`."""
        batches = Batches((yield))
        self._add(loader, batches, is_plain=not splits)
        return batches

    def _add(self, loader: Any, batches: Any, is_plain: bool) -> Pass:
        built_at = self._built_at.get(getattr(loader, "base_dataloader", loader))
        one = self._passes[batches] = Pass(loader, batches, is_plain, built_at)
        one.after_step = self._watch.steps_done if self._watch.level > INFERENCE else 0
        return one

    def _fetch(self, batches: Any) -> Hook:
        watch, thread = self._watch, threading.get_ident()
        if thread in watch.samples.in_loader:
            return
        # An iterator may be older than we are.
        one = self._passes.get(batches) or self._add(batches, batches, is_plain=False)
        if watch.before_work:
            watch.before_work()
        if watch.level <= INFERENCE and watch.batches and not watch.in_loop:
            self._end_batch(one)
        began, span = time.perf_counter(), watch.enter("loader")
        watch.samples.in_loader.add(thread)
        one.is_exhausted = True
        try:
            batch = yield
        finally:
            watch.samples.in_loader.discard(thread)
            watch.leave(span)
        one.is_exhausted, self._last = False, one
        watch.samples.add_batch(one, batch, watch.torch.is_grad_enabled())
        if len(watch.batches) < MAX_PENDING:
            watch.batches.append(one.last)
        if one.is_training or watch.level <= INFERENCE:
            watch.add_pause("data loading", time.perf_counter() - began)

    def _end_batch(self, one: Pass) -> None:
        """A batch is done with when the next is asked for."""
        watch = self._watch
        calls, self._model_calls = self._model_calls, watch.models.calls
        if watch.models.calls > calls:
            watch.end_step(INFERENCE, "the batches of a DataLoader")
        elif one is self._last:
            watch.end_step(
                BATCHES, "the batches of a DataLoader, on which no model was seen to run"
            )
