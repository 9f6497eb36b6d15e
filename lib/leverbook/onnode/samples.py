"""Count the samples that a job consumes: as its loaders give them, and as its model takes them.

Each count carries the time at which it was made, so it can be checked without the steps.
"""

from __future__ import annotations

import contextlib
import time
import weakref
from typing import Any

from .batches import Size, measure

# A job in which no step is found must not fill the memory.
MAX_PENDING = 65_536
# The `mode` of an input that a framework counted, which outranks the calls of modules.
BY_FRAMEWORK = 3


class Pass:
    """One pass over a loader."""

    def __init__(self, loader: Any, batches: Any, is_plain: bool, built_at: str | None) -> None:
        # Weakly, since a loader that is kept keeps its workers.
        self.loader, self.iterator = weakref.ref(loader), weakref.ref(batches)
        self.settings: dict[str, Any] = dict(_settings(loader), loader_built_at=built_at)
        self.after_step = 0
        self.is_training = self.is_exhausted = False
        self.drawn: list[tuple[float, int, int]] = []
        self.count = 0
        self.last: tuple[float, int, int] | None = None
        self._items = _items_a_batch(loader) if is_plain else None
        self._length, self._is_collated_apart = None, False
        with contextlib.suppress(Exception):
            self._length = len(loader.batch_sampler.sampler) if self._items else None

    def samples_in(self, size: Size | None) -> int:
        if size and size.samples == self._items and not self._is_collated_apart:
            return size.samples
        if self._items:
            left = (self._length or 0) - self.count * self._items
            expected = min(self._items, left) if left > 0 else self._items
            # A collate function may join samples, as for graphs, or put the sequence first.
            if not self.count:
                self._is_collated_apart = not size or size.samples != expected
            if self._is_collated_apart or not size or size.samples > self._items:
                return expected
        return size.samples if size else self.settings["loader_batch_size"] or 0


class _Inputs:
    """The sums of a step's calls in one mode. Only the module that came first is counted."""

    __slots__ = ("calls", "model", "samples", "samples_of_batch", "time", "tokens")

    def __init__(self, model: int) -> None:
        self.time, self.model = time.perf_counter(), model
        # The last is over all modules: the samples that were shaped like a loader's.
        self.calls = self.samples = self.tokens = self.samples_of_batch = 0


class SampleCounter:
    def __init__(self) -> None:
        self.training_loader: dict[str, Any] = {}
        self.last_loader: dict[str, Any] = {}
        self.input_shape: list[int] | None = None
        self.first_array: Any = None
        self.epoch_ends: list[int] = []
        # The threads that are fetching a batch.
        self.in_loader: set[int] = set()
        self._open: list[Pass] = []
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._batches: list[tuple[float, int, int]] = []
        # By mode: 0 without gradients, 1 with them, 2 in training mode too.
        self._inputs: dict[int, _Inputs] = {}
        # The elements in one sample, for each size that the loaders have given.
        self._sample_sizes: set[float] = set()
        # The first and last moment of this step at which the job was seen to evaluate.
        self.evaluation: tuple[float, ...] = ()

    def add_batch(self, one: Pass, batch: Any, has_gradients: bool) -> None:
        try:
            size = measure(batch, 1)
        except Exception:
            size = None
        samples, now = one.samples_in(size), time.perf_counter()
        one.count, self.last_loader = one.count + 1, one.settings
        one.last = now, samples, size.tokens if size else 0
        if not has_gradients:
            self.evaluating(now)
            return
        if size and size.samples == samples > 0 and len(self._sample_sizes) < MAX_PENDING:
            self._sample_sizes.add(size.elements / samples)
        if one not in self._open:
            self._open = [*self._open[-7:], one] if self._open else [one]
        if len(one.drawn) < MAX_PENDING:
            one.drawn.append(one.last)

    def add_input(self, model: object, size: Size | None, mode: int) -> None:
        if not size or not size.samples:
            return
        if self.input_shape is None and size.array is not None:
            self.input_shape, self.first_array = list(size.array.shape), size.array.detach()
        each, sizes = size.elements / size.samples, self._sample_sizes
        # A language model's input is its batch less one token.
        is_of_batch = each in sizes or (size.tokens and each + 1 in sizes)
        inputs = self._inputs.get(mode)
        if inputs is None:
            inputs = self._inputs[mode] = _Inputs(id(model))
        if is_of_batch or mode == BY_FRAMEWORK:
            inputs.samples_of_batch += size.samples
        if inputs.model == id(model):
            inputs.calls += 1
            inputs.samples += size.samples
            inputs.tokens += size.tokens

    def evaluating(self, *moments: float) -> None:
        self.evaluation = min((*self.evaluation, *moments)), max(moments)

    def train(self) -> None:
        """At a backward pass: count the batches drawn for it, and not those of an evaluation."""
        passes = self._open
        if not passes:
            return
        self._open = []
        if len(passes) == 1 and passes[0].is_training:
            self._batches += passes[0].drawn if len(self._batches) < MAX_PENDING else ()
            passes[0].drawn = []
            return
        unfinished = [one for one in passes if not one.is_exhausted]
        chosen = [p for p in passes if p.is_training or (p in unfinished and self._is_known(p))]
        chosen = chosen or [one for one in unfinished if one.iterator() is not None]
        # As in next(iter(loader)).
        chosen = chosen or [one for one in unfinished[-1:] if one.count == 1]
        for one in passes:
            if one in chosen:
                self._accept(one)
                self._batches += one.drawn
            elif one.drawn:
                self.evaluating(one.drawn[0][0], one.drawn[-1][0])
            one.drawn = []

    def _is_known(self, one: Pass) -> bool:
        loader = one.loader()
        return loader is not None and loader in self._known

    def _accept(self, one: Pass) -> None:
        if one.is_training:
            return
        one.is_training, loader = True, one.loader()
        if loader is not None:
            self._known.add(loader)
        self.training_loader = self.training_loader or one.settings
        if one.after_step and one.settings == self.training_loader:
            self.epoch_ends.append(one.after_step)

    def take_training(self) -> tuple[list[Any], Any]:
        """Return the batches and the model's input since the last step."""
        if self._open:
            self.train()
        batches, self._batches = self._batches, []
        by_mode, self._inputs = self._inputs, {}
        mode = max(by_mode) if by_mode else 0
        return batches, by_mode[mode] if mode else None

    def take_inference(self) -> _Inputs | None:
        """Return the model's input since the last step."""
        by_mode, self._inputs = self._inputs, {}
        first = next(iter(by_mode.values()), None)
        # Many calls may be one batch, as in generating text, or as many batches.
        return first if first and first.calls == 1 else None


def _items_a_batch(loader: Any) -> int | None:
    """Only these samplers are known to mean items by `batch_size`, where others mean tokens."""
    sampler = getattr(loader, "batch_sampler", None)
    is_known = type(sampler).__name__ in ("BatchSampler", "BatchSamplerShard")
    is_split = getattr(sampler, "split_batches", False)
    return getattr(sampler, "batch_size", None) if is_known and not is_split else None


def _settings(loader: Any) -> dict[str, Any]:
    batch_size = getattr(loader, "batch_size", None)
    by_sampler = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return {
        "loader_workers": getattr(loader, "num_workers", None),
        "loader_batch_size": batch_size or (by_sampler if isinstance(by_sampler, int) else None),
        "loader_pin_memory": getattr(loader, "pin_memory", None),
        "loader_prefetch_factor": getattr(loader, "prefetch_factor", None),
        "loader_persistent_workers": getattr(loader, "persistent_workers", None),
        "loader_iterable": getattr(loader, "_dataset_kind", None) == 1,
    }
