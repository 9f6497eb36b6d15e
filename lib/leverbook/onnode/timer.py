"""Time one rank's steps. The device is awaited at the two ends of the timed window only."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any

from .records import note

FLUSH_SECONDS = 1.0
# A shorter pause explains no slow step.
MIN_PAUSE_SECONDS = 0.001
_LISTS = ("ends", "losses", "epoch_ends", "batches", "inputs", "pauses")


class StepTimer:
    def __init__(self, folder: str, rank: int, plan: dict[str, Any], torch_on_gpu: Any) -> None:
        """`torch_on_gpu` is the torch module if the steps run on a GPU, or else None."""
        self.count = 0
        self.last_seconds = 0.0
        # Written with every flush, at their latest values.
        self.totals: dict[str, Any] = {"script_profiles": []}
        self._folder, self._rank, self._torch = folder, rank, torch_on_gpu
        self._opens_after, self._closes_after = plan["timed_after"], plan["timed_last"]
        self._unwritten: dict[str, list[Any]] = {name: [] for name in _LISTS}
        self._device_losses: list[tuple[int, Any]] = []
        self._device_chunks: list[tuple[tuple[int, ...], Any]] = []
        self._events: tuple[Any, Any] | None = None
        self._flushed_at = self._ended_at = self._peak_bytes = 0.0
        self._to_epoch = time.time() - time.perf_counter()

    def add_losses(self, losses: list[Any]) -> None:
        """Keep the losses of the step under way: numbers, or tensors that are still on a GPU."""
        for loss in losses:
            kept = self._unwritten["losses"] if isinstance(loss, float) else self._device_losses
            kept.append((self.count + 1, loss))

    def add_samples(self, batches: list[Any], inputs: Any, epoch_ends: list[int]) -> None:
        step, unwritten = self.count + 1, self._unwritten
        for moment, samples, tokens in batches:
            unwritten["batches"].append((moment + self._to_epoch, step, samples, tokens))
        if inputs:
            unwritten["inputs"].append((inputs[0] + self._to_epoch, step, *inputs[1:]))
        unwritten["epoch_ends"] += epoch_ends

    def add_pauses(self, pauses: dict[str, float]) -> None:
        for cause, seconds in pauses.items():
            if seconds >= MIN_PAUSE_SECONDS:
                self._unwritten["pauses"].append((self.count + 1, cause, round(seconds, 6)))

    def step(self) -> None:
        self.count += 1
        if self._torch:
            self._mark_device()
        now = time.perf_counter()
        self.last_seconds, self._ended_at = now - self._ended_at, now
        self._unwritten["ends"].append(now + self._to_epoch)
        if now - self._flushed_at > FLUSH_SECONDS:
            self._flushed_at = now
            self._flush()

    def _mark_device(self) -> None:
        cuda = self._torch.cuda
        if self.count in (self._opens_after, self._closes_after):
            cuda.synchronize()
        if self.count == self._opens_after and self._closes_after is None:
            # Any step may be the script's last, so each marks its place in the device's queue.
            self._events = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
            self._events[0].record()
        if self._events:
            self._events[1].record()

    def finish(self, stopped: bool = False) -> None:
        device_seconds = None
        # After a device fault these raise, and the script's own error is the one that matters.
        with contextlib.suppress(RuntimeError):
            if self._events:
                self._events[1].synchronize()
                device_seconds = self._events[0].elapsed_time(self._events[1]) / 1000
            self._gather_device_losses()
            for steps, values in self._device_chunks:
                self._unwritten["losses"] += zip(steps, values.tolist())
        self._flush()
        self.note("end", stopped=stopped, device_seconds=device_seconds)

    def note(self, event: str, **fields: Any) -> None:
        note(self._folder, self._rank, event, pid=os.getpid(), **fields)

    def _gather_device_losses(self) -> None:
        if self._device_losses:
            (steps, values), self._device_losses = zip(*self._device_losses), []
            with contextlib.suppress(RuntimeError, AttributeError):
                self._device_chunks.append((steps, self._torch.stack(values)))

    def _flush(self) -> None:
        self._gather_device_losses()
        # A script may reset PyTorch's peak, so the highest seen is kept.
        with contextlib.suppress(RuntimeError, OSError):
            self._peak_bytes = max(self._peak_bytes, self._peak_memory_bytes())
        unwritten, self._unwritten = self._unwritten, {name: [] for name in _LISTS}
        first = self.count - len(unwritten["ends"]) + 1
        self.note("steps", first=first, peak_bytes=self._peak_bytes, **unwritten, **self.totals)

    def _peak_memory_bytes(self) -> float:
        if self._torch:
            return self._torch.cuda.max_memory_allocated()
        # Not getrusage, whose peak may be that of the process that started this one.
        with open("/proc/self/status", errors="replace") as status:
            return sum(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
