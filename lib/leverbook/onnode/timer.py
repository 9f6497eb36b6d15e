"""Time one rank's steps. The device is awaited at the two ends of the timed window only."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any, Callable, Sequence

from .identity import working_gpu
from .records import note

FLUSH_SECONDS = 1.0


class StepTimer:
    def __init__(
        self,
        folder: str,
        rank: int,
        plan: dict[str, Any],
        torch_on_gpu: Any,
        totals: Callable[[], dict[str, Any]],
    ) -> None:
        """`torch_on_gpu` is the torch module if the steps run on a GPU, or else None.

        `totals` gives more fields for the journal, each time that steps are written to it.
        """
        self.count = 0
        self.last_seconds = 0.0
        self._totals = totals
        self._folder, self._rank, self._torch = folder, rank, torch_on_gpu
        self._gpu = working_gpu(torch_on_gpu.cuda) if torch_on_gpu else None
        self._opens_after, self._closes_after = plan["timed_after"], plan["timed_last"]
        self._steps: list[tuple[Any, ...]] = []
        self._device_losses: list[tuple[tuple[int, ...], Any]] = []
        self._events: tuple[Any, Any] | None = None
        self._flushed_at = self._ended_at = self._peak_bytes = 0.0
        self._to_epoch = time.time() - time.perf_counter()

    def step(self, losses: list[Any], batches: list[Any], inputs: Any, pauses: Any) -> None:
        """End a step. Its losses are numbers, or tensors that are still on a GPU."""
        self.count += 1
        if self._torch:
            self._mark_device()
        now = time.perf_counter()
        self.last_seconds, self._ended_at = now - self._ended_at, now
        # Sorted out later and all at once, which costs a step far less.
        self._steps.append((now, losses, batches, inputs, pauses))
        if now - self._flushed_at > FLUSH_SECONDS:
            self._flushed_at = now
            self._flush()

    def _mark_device(self) -> None:
        cuda = self._torch.cuda
        if self.count in (self._opens_after, self._closes_after):
            cuda.synchronize(self._gpu)
        if self.count == self._opens_after and self._closes_after is None:
            # Any step may be the script's last, so each marks its place in the device's queue.
            self._events = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
            self._events[0].record(cuda.current_stream(self._gpu))
        if self._events:
            self._events[1].record(cuda.current_stream(self._gpu))

    def finish(self, stopped: bool = False) -> None:
        self._flush()
        device_seconds, losses = None, []
        # After a device fault these raise, and the script's own error is the one that matters.
        with contextlib.suppress(RuntimeError):
            if self._events:
                self._events[1].synchronize()
                device_seconds = self._events[0].elapsed_time(self._events[1]) / 1000
            for steps, values in self._device_losses:
                losses += list(zip(steps, values.tolist()))
        if losses:
            self._flush(losses)
        self.note("end", stopped=stopped, device_seconds=device_seconds)

    def note(self, event: str, **fields: Any) -> None:
        note(self._folder, self._rank, event, pid=os.getpid(), **fields)

    def _flush(self, earlier_losses: Sequence[Any] = ()) -> None:
        steps, self._steps = self._steps, []
        first = self.count - len(steps) + 1
        on_device: list[tuple[int, Any]] = []
        lists: dict[str, list[Any]] = {"ends": [], "batches": [], "inputs": [], "pauses": []}
        lists["losses"] = list(earlier_losses)
        for step, (end, losses, batches, inputs, pauses) in enumerate(steps, first):
            lists["ends"].append(end + self._to_epoch)
            for loss in losses:
                (lists["losses"] if isinstance(loss, float) else on_device).append((step, loss))
            for moment, samples, tokens in batches:
                lists["batches"].append((moment + self._to_epoch, step, samples, tokens))
            if inputs:
                counts = inputs.samples, inputs.tokens, inputs.samples_of_batch
                lists["inputs"].append((inputs.time + self._to_epoch, step, *counts))
            for cause, seconds in pauses.items():
                lists["pauses"].append((step, cause, round(seconds, 6)))
        if on_device:
            numbers, values = zip(*on_device)
            with contextlib.suppress(RuntimeError, AttributeError):
                self._device_losses.append((numbers, self._torch.stack(values)))
        # A script may reset PyTorch's peak, so the highest seen is kept.
        with contextlib.suppress(RuntimeError, OSError):
            self._peak_bytes = max(self._peak_bytes, self._peak_memory_bytes())
        self.note("steps", first=first, peak_bytes=self._peak_bytes, **lists, **self._totals())

    def _peak_memory_bytes(self) -> float:
        if self._torch:
            return self._torch.cuda.max_memory_allocated(self._gpu)
        # Not getrusage, whose peak may be that of the process that started this one.
        with open("/proc/self/status", errors="replace") as status:
            return sum(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
