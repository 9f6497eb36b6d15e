"""Decide where a job's steps end. The adapters in `frameworks` tell it what the job is doing.

Several rules may see steps in one job. The highest holds, and the count starts anew when a higher
one first sees a step: a script may well evaluate before it trains.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import threading
import time
from typing import Any, Callable

from .describe import JobFacts
from .faults import fail
from .identity import placement
from .models import ModelCalls
from .parts import StepParts
from .patches import Hook, Patches
from .profiler import StepProfiler
from .samples import MAX_PENDING, SampleCounter
from .timer import StepTimer

BATCHES, INFERENCE, BY_HAND, TRAINING, NAMED = range(5)
# A shorter pause explains no slow step.
_MIN_PAUSE_SECONDS = 0.001


class Alternation:
    """Of several optimizers, follow one, until another takes two turns in a row without it."""

    def __init__(self) -> None:
        self._leader: int | None = None
        self._since_leader: set[int] = set()

    def leads(self, key: int) -> bool:
        if self._leader not in (None, key) and key not in self._since_leader:
            self._since_leader.add(key)
            return False
        self._leader = key
        self._since_leader.clear()
        return True


class Watch:
    def __init__(self, folder: str, plan: dict[str, Any], on_fault: Callable[[], None]) -> None:
        self.folder, self.plan, self.patches = folder, plan, Patches(on_fault)
        self.torch: Any = None
        self.loaders: Any = None
        self.facts, self.samples, self.models = JobFacts(), SampleCounter(), ModelCalls(self)
        self.timer: StepTimer | None = None
        self.profiler: StepProfiler | None = None
        self.level = -1
        # Each of these has an item for every such call that is under way.
        self.in_loop: list[object] = []
        self.in_backward: list[object] = []
        self.in_optimizer: list[object] = []
        self.in_own_losses: list[object] = []
        self.in_capture: list[object] = []
        self.optimizer_calls = self.backward_calls = self.last_optimizer = 0
        self.losses: list[Any] = []
        # Every batch since the last step, whether it was trained on or not.
        self.batches: list[Any] = []
        # If set, it is called before each batch, forward pass and backward pass.
        self.before_work: Callable[[], None] | None = None
        # The first and last step of each profile that the script took; None while it lasts.
        self.script_profiles: list[list[Any]] = []
        self._lowest = NAMED if plan.get("step") else BATCHES
        self._optimizers = Alternation()
        self._stepped_since_work: set[int] = set()
        self._deferred: tuple[int, str] | None = None
        self._pauses: dict[str, float] = {}
        self._backwards_before = self._optimizer_calls_before = self._model_calls_before = 0
        self._collecting_since = time.perf_counter()
        self._pid: int | None = None
        self._ending_step = threading.RLock()

    @property
    def steps_done(self) -> int:
        return self.timer.count if self.timer else 0

    def enter(self, part: str, label: str | None = "") -> Any:
        """Open a part of the step, if this step is profiled, and return what `leave` takes."""
        parts = self.profiler and self.profiler.parts
        return (parts, parts.enter(part, label=label)) if parts else None

    def leave(self, span: Any) -> None:
        if span:
            span[0].leave(span[1])

    def add_pause(self, cause: str, seconds: float) -> None:
        if seconds >= _MIN_PAUSE_SECONDS:
            self._pauses[cause] = self._pauses.get(cause, 0.0) + seconds

    def collecting(self, phase: str, _: Any) -> None:
        """For `gc.callbacks`."""
        if phase == "start":
            self._collecting_since = time.perf_counter()
        else:
            self.add_pause("garbage collection", time.perf_counter() - self._collecting_since)

    def add_loss(self, loss: Any, divisor: Any = 1) -> None:
        """Keep a loss of the step under way, without waiting for the device."""
        if type(loss) is not self.torch.Tensor:
            loss = getattr(loss, "_local_tensor", loss)
        if self.in_capture or len(self.losses) >= MAX_PENDING or loss.numel() != 1:
            return
        if loss.is_cuda:
            self.losses.append((loss.detach().float() / divisor).reshape(()))
        elif loss.is_cpu:
            # Not item(), which a trace would show as the script's own wait.
            value = loss.tolist()
            while isinstance(value, list):
                [value] = value
            if isinstance(value, float):
                self.losses.append(value / float(divisor))

    def new_work(self) -> None:
        """Say that the next call of an optimizer has something new to apply."""
        self._stepped_since_work.clear()

    # Hooks for the adapters to put around a framework's functions.

    def pausing(self, cause: str) -> Callable[..., Hook]:
        """For a function that may explain a slow step, such as saving a checkpoint."""

        def hook(*args: Any, **kwargs: Any) -> Hook:
            began, before = time.perf_counter(), self._pauses.get(cause, 0.0)
            yield
            self._pauses[cause] = before + time.perf_counter() - began

        return hook

    def looping(self, *args: Any, **kwargs: Any) -> Hook:
        """For a function within which the framework alone says where a step ends."""
        self.in_loop.append(None)
        try:
            yield
        finally:
            self.in_loop.pop()

    def updating(self, rule: str) -> Callable[..., Hook]:
        """For a method that updates the model once, whichever optimizers it calls or skips."""

        def hook(optimizer: Any, /, *args: Any, **kwargs: Any) -> Hook:
            if self.in_optimizer:
                return
            self.in_optimizer.append(self.backward_calls)
            span = self.enter("optimizer")
            try:
                yield
            finally:
                self.leave(span)
                self.in_optimizer.pop()
            self.updated(id(optimizer), rule)

        return hook

    def backward(self, losses: list[Any], divisor: Any = 1) -> Hook:
        """For a backward pass, from these losses."""
        if self.in_backward:
            return
        if self.before_work:
            self.before_work()
        # L-BFGS calls its closure many times in a step, and returns the first loss.
        is_repeat = self.in_optimizer and self.in_optimizer[0] != self.backward_calls
        for loss in () if is_repeat or self.in_own_losses else losses:
            self.add_loss(loss, divisor)
        self.backward_calls += 1
        self._stepped_since_work.clear()
        self.samples.train()
        self.in_backward.append(None)
        span = self.enter("backward")
        if span and losses:
            span[0].watch_gradient_exchange(losses[0])
        try:
            yield
        finally:
            self.leave(span)
            self.in_backward.pop()
        if self._deferred:
            deferred, self._deferred = self._deferred, None
            self.updated(*deferred)

    def updated(self, key: int, rule: str) -> None:
        """Say that an optimizer was called, which is a step if it leads and had new gradients."""
        if self.in_backward:
            # Each parameter has its own optimizer, called from a hook on autograd's thread.
            self._deferred = self._deferred or (key, rule)
            return
        self.optimizer_calls, self.last_optimizer = self.optimizer_calls + 1, key
        is_repeat = self.backward_calls and key in self._stepped_since_work
        self._stepped_since_work.add(key)
        if not (is_repeat or self.in_loop or self.in_capture) and self._optimizers.leads(key):
            self.end_step(TRAINING, rule)

    def accepts(self, level: int) -> bool:
        return level >= self.level and (level >= self._lowest or self._is_chosen(level))

    def _is_chosen(self, level: int) -> bool:
        return self.plan["step"] == ("loader" if level <= INFERENCE else "optimizer")

    def end_step(self, level: int, rule: str) -> None:
        # A thread that fetches ahead may end a batch just as the first update ends.
        with self._ending_step:
            self._end_step(level, rule)

    def _end_step(self, level: int, rule: str) -> None:
        if self.in_capture:
            return
        if level != self.level and not (self.accepts(level) and self._begin(level)):
            return
        timer, samples = self.timer, self.samples
        assert timer and self.profiler
        seen, pauses, losses = self.batches, self._pauses, self.losses
        self.batches, self._pauses = [], {}
        has_trained = level == TRAINING or self.backward_calls > self._backwards_before
        if level > INFERENCE or not self.expects_training():
            self.losses, self._backwards_before = [], self.backward_calls
        else:
            losses = []
        if level > INFERENCE and has_trained:
            batches, inputs = samples.take_training()
            if samples.evaluation:
                began, ended = samples.evaluation
                pauses["evaluation"] = max(ended - began, pauses.get("evaluation", 0.0))
        else:
            batches, inputs = seen if level > INFERENCE else seen[:1], samples.take_inference()
        samples.evaluation = ()
        if not timer.count:
            self._introduce(rule, len(batches))
        timer.step(losses, batches, inputs, pauses)
        if self.profiler.wanted:
            self.profiler.step(timer.count, self._start_parts)
        self._model_calls_before = self.models.calls
        stop_after = self.plan["stop_after"]
        if stop_after is not None and timer.count >= stop_after and not self._is_provisional():
            self._stop()

    def _totals(self) -> dict[str, Any]:
        epoch_ends, self.samples.epoch_ends = self.samples.epoch_ends, []
        return {
            "epoch_ends": epoch_ends,
            "script_profiles": self.script_profiles,
            "optimizer_calls": self.optimizer_calls - self._optimizer_calls_before,
        }

    def expects_training(self) -> bool:
        return bool(self.facts.optimizers or self.backward_calls) and not self.plan.get("step")

    def _is_provisional(self) -> bool:
        """Whether a higher rule may well take over, so that these steps must not end the job."""
        if threading.current_thread() is not threading.main_thread() and self.level <= INFERENCE:
            return True
        # A notebook's optimizers may be left over from other cells.
        may_train = self.expects_training() and not self.plan.get("is_late")
        is_early = self.level == BATCHES or (self.level == INFERENCE and may_train)
        return is_early and not self.plan.get("step")

    def _begin(self, level: int) -> bool:
        data = sys.modules.get("torch.utils.data")
        if data and data.get_worker_info() is not None:
            self.patches.is_on = False
            return False
        if self.profiler:
            self.profiler.withdraw()
        self.level, rank, torch = level, placement()[0], self.torch
        on_gpu = bool(torch and torch.cuda.is_initialized())
        is_provisional = self._is_provisional()
        self.timer = StepTimer(
            self.folder, rank, self.plan, torch if on_gpu else None, self._totals
        )
        wanted = None if is_provisional else self.plan["profile"]
        self.profiler = StepProfiler(torch, self.folder, rank, wanted, on_gpu)
        if self.script_profiles:
            self.profiler.give_way()
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._finish_at_exit()
        return True

    def _introduce(self, rule: str, first_batches: int) -> None:
        """Record who takes steps, where and with what, and refuse to go on without the GPU."""
        assert self.timer
        torch, is_provisional = self.torch, self._is_provisional()
        facts = self.facts.describe(torch, self.models, self.samples, first_batches)
        self.timer.note("training", rule=rule, level=self.level, time=time.time(), **facts)
        if is_provisional:
            reason = "a loader's batches may come before training; set `step: loader` if they are "
            self.timer.note("no_trace", reason=reason + "the job's steps")
            return
        self.models.narrow()
        if self.plan["needs_gpu"] and torch and not torch.cuda.is_initialized():
            seen = f"PyTorch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
            fail(self.folder, "no_gpu", seen)

    def _start_parts(self) -> StepParts:
        assert self.timer
        parts = StepParts(self.torch, self.torch.cuda.is_initialized(), self.patches.on_fault)
        seconds = self.timer.last_seconds / max(1, self.models.calls - self._model_calls_before)
        parts.start(self.models.seen(), seconds, self.facts.is_compiled)
        return parts

    def _stop(self) -> None:
        if self._pid is None:
            # The script caught our SystemExit.
            sys.stdout.flush()
            os._exit(0)
        self.finish(stopped=True)
        atexit.register(self._leave_group)
        raise SystemExit(0)

    def _leave_group(self) -> None:
        # Otherwise the collective library's threads can abort the process as Python ends.
        with contextlib.suppress(Exception):
            self.torch.distributed.destroy_process_group()

    def _finish_at_exit(self) -> None:
        atexit.register(self.finish)
        self.patches.on_undo(lambda: atexit.unregister(self.finish))
        # A forked trainer skips atexit, and so does os._exit.
        self.patches.on_undo(
            multiprocessing.util.Finalize(None, self.finish, exitpriority=0).cancel
        )
        self.patches.wrap(os, "_exit", self._exit)

    def _exit(self, status: int) -> Hook:
        # A watchdog that gives up on a hung device must not wait for it.
        if not status:
            self.finish()
        yield

    def finish(self, stopped: bool = False) -> None:
        if self._pid == os.getpid() and self.timer and self.profiler:
            self._pid = None
            self.profiler.discard()
            self.timer.finish(stopped)

    def abandon(self) -> None:
        """Stop watching, after a fault of our own, and let the job go on."""
        self.patches.is_on = False
        with contextlib.suppress(Exception):
            self.finish()

    def forked(self) -> None:
        """In a child, start anew. The parent's profiler is kept only so that nothing stops it."""
        self._inherited, self._ending_step = self.profiler, threading.RLock()
        if self.profiler and self.profiler.parts:
            self.profiler.parts.is_paused = True
        self.timer, self.profiler, self.level, self._pid = None, None, -1, None
        self.losses, self.batches = [], []
        self._optimizer_calls_before = self.optimizer_calls
