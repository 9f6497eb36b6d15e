"""Time one rank's steps. The device is awaited at the two ends of the timed window only."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import time
from typing import Any

from .profiler import StepProfiler
from .records import note

FLUSH_SECONDS = 1.0


class StepTimer:
    def __init__(self, torch: Any, folder: str, plan: dict[str, Any]) -> None:
        self.count = 0
        self.rank = 0
        self.epoch_ends: list[int] = []
        self.profiler = StepProfiler(torch, folder, plan)
        self._torch, self._folder = torch, folder
        self._opens_after, self._closes_after = plan["timed_after"], plan["timed_last"]
        self._stop_after = plan["stop_after"]
        self._on_gpu = False
        self._pid: int | None = None
        self._ends: list[float] = []
        self._losses: list[tuple[int, float]] = []
        self._device_losses: list[tuple[int, Any]] = []
        self._device_chunks: list[tuple[tuple[int, ...], Any]] = []
        self._events: tuple[Any, Any] | None = None
        self._flushed_at = 0.0
        self._to_epoch = time.time() - time.perf_counter()

    def begin(self, rank: int, on_gpu: bool) -> None:
        self.rank, self._on_gpu, self._pid = rank, on_gpu, os.getpid()
        self.profiler.begin(rank, on_gpu)
        atexit.register(self.finish)
        # A forked trainer skips atexit.
        multiprocessing.util.Finalize(None, self.finish, exitpriority=0)

    def add_loss(self, loss: Any) -> None:
        """Keep a loss of the step under way, without waiting for the device."""
        if loss.device.type == "cpu":
            value = loss.tolist() if not loss.dim() else loss.reshape(()).tolist()
            self._losses.append((self.count + 1, value))
        elif loss.device.type == "cuda":
            self._device_losses.append((self.count + 1, loss.detach().clone().reshape(())))

    def step(self) -> None:
        self.count += 1
        if self._on_gpu:
            self._mark_device()
        now = time.perf_counter()
        self._ends.append(now)
        self.profiler.step(self.count)
        if self._stop_after is not None and self.count >= self._stop_after:
            self._stop()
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

    def _stop(self) -> None:
        if self.count > self._stop_after:
            # The script caught our SystemExit.
            sys.stdout.flush()
            os._exit(0)
        self.finish(stopped=True)
        atexit.register(self._leave_group)
        raise SystemExit(0)

    def _leave_group(self) -> None:
        # Otherwise the collective library's threads can abort the process as Python ends.
        with contextlib.suppress(Exception):
            self._torch.distributed.destroy_process_group()

    def finish(self, stopped: bool = False) -> None:
        if self._pid != os.getpid():
            return
        self._pid = None
        self.profiler.discard()
        device_seconds = None
        # After a device fault these raise, and the script's own error is the one that matters.
        with contextlib.suppress(RuntimeError):
            if self._events:
                self._events[1].synchronize()
                device_seconds = self._events[0].elapsed_time(self._events[1]) / 1000
            self._gather_device_losses()
            for steps, values in self._device_chunks:
                self._losses += zip(steps, values.tolist())
        self._flush()
        note(self._folder, self.rank, "end", stopped=stopped, device_seconds=device_seconds)

    def _gather_device_losses(self) -> None:
        if self._device_losses:
            (steps, values), self._device_losses = zip(*self._device_losses), []
            with contextlib.suppress(RuntimeError):
                self._device_chunks.append((steps, self._torch.stack(values)))

    def _flush(self) -> None:
        self._gather_device_losses()
        note(
            self._folder,
            self.rank,
            "steps",
            first=self.count - len(self._ends) + 1,
            ends=[round(end + self._to_epoch, 6) for end in self._ends],
            losses=self._losses,
            epoch_ends=self.epoch_ends,
            script_profiles=self.profiler.script_spans,
        )
        self._ends, self._losses, self.epoch_ends = [], [], []
