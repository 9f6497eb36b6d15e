"""Wrap the few places in PyTorch that show a training loop's steps, losses and epochs."""

from __future__ import annotations

import functools
import os
import platform
import weakref
from typing import Any, Callable

from .inject import fail, give_up
from .records import host_name, note, public_values
from .timer import StepTimer

_LOADER = {
    "workers": "num_workers",
    "batch_size": "batch_size",
    "pin_memory": "pin_memory",
    "prefetch_factor": "prefetch_factor",
    "persistent_workers": "persistent_workers",
}


class Watch:
    def __init__(self, torch: Any, folder: str, plan: dict[str, Any], hooks_run: list[str]) -> None:
        self.torch, self.folder, self.plan, self.hooks_run = torch, folder, plan, hooks_run
        self.timer = StepTimer(torch, folder, plan)
        self._depth = 0
        self._leader: int | None = None
        self._since_leader: set[int] = set()
        self._loaders = Loaders(torch)
        self._closure_losses = 0
        self._scaled: tuple[Any, Any] = (None, None)
        self._in_backward = False
        self._count = self._untraced(self._count_step)

    def _untraced(self, method: Any) -> Any:
        """Keep torch.compile from tracing our bookkeeping into the user's graph."""
        disable = getattr(self.torch, "_disable_dynamo", lambda function: function)
        return disable(lambda *args, **kwargs: method(*args, **kwargs))

    def install(self) -> None:
        torch = self.torch
        _wrap(torch.optim.Optimizer, "__init__", self._optimizer_made)
        _wrap(torch.utils.data.DataLoader, "__iter__", self._loader_started)
        _wrap(self._loaders.iterator_class, "__next__", self._loaders.fetch)
        _wrap(torch.autograd.profiler.profile, "_prepare_trace", self._profiler_started)
        _wrap(torch.autograd.profiler.profile, "__exit__", self._profiler_ended)

    def _optimizer_made(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        # PyTorch's own step hooks run inside its "Optimizer.step" annotation, so a profiler
        # stepped from one would cut that annotation in two.
        _wrap(type(optimizer), "step", self._step)
        _wrap(self.torch.Tensor, "backward", self._untraced(self._backward))
        scaler = getattr(getattr(self.torch, "amp", None), "GradScaler", None)
        _wrap(scaler or self.torch.cuda.amp.GradScaler, "scale", self._scale)

    def _step(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            result = original(optimizer, *args, **kwargs)
        finally:
            self._depth -= 1
        if not self._depth:
            self._closure_losses = 0
            self._count(id(optimizer))
        return result

    def _count_step(self, optimizer_id: int) -> None:
        """Count the steps of one optimizer, until another takes two in a row without it."""
        if self._leader not in (None, optimizer_id) and optimizer_id not in self._since_leader:
            self._since_leader.add(optimizer_id)
            return
        self._leader = optimizer_id
        self._since_leader.clear()
        try:
            if not self.timer.count:
                self._introduce()
            self.timer.step()
        except Exception:
            give_up(self.folder, self.timer.rank)

    def _backward(self, original: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        # A torch function mode calls `backward` again from inside it.
        if self._in_backward:
            return original(loss, *args, **kwargs)
        self._in_backward = True
        try:
            result = original(loss, *args, **kwargs)
        finally:
            self._in_backward = False
        (scaled, unscaled), self._scaled = self._scaled, (None, None)
        loss = unscaled if loss is scaled else loss
        # L-BFGS calls its closure many times in a step, and returns the first loss.
        self._closure_losses += bool(self._depth)
        if type(loss) is self.torch.Tensor and loss.numel() == 1 and self._closure_losses <= 1:
            self.timer.add_loss(loss)
        return result

    def _scale(self, original: Any, scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        self._scaled = (scaled, outputs)
        return scaled

    def _loader_started(self, original: Any, loader: Any) -> Any:
        batches = original(loader)
        if not self.timer.count:
            self._loaders.start(loader, batches)
        elif self._loaders.is_training(loader):
            self.timer.epoch_ends.append(self.timer.count)
        return batches

    def _profiler_started(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.timer.profiler.script_starts(self.timer.count + 1)
        return original(*args, **kwargs)

    def _profiler_ended(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.timer.profiler.script_stops(self.timer.count + 1)
        return original(*args, **kwargs)

    def _introduce(self) -> None:
        """Record who trains, where and with what, and refuse to go on without the GPU."""
        torch, env = self.torch, os.environ
        rank, world = int(env.get("RANK", 0)), int(env.get("WORLD_SIZE", 1))
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
        on_gpu = torch.cuda.is_initialized()
        note(
            self.folder,
            rank,
            "training",
            host=host_name(),
            world_size=world,
            local_rank=int(env.get("LOCAL_RANK", 0)),
            env=public_values(env),
            hooks=self.hooks_run,
            versions={
                "python": platform.python_version(),
                "torch": str(torch.__version__),
                "rocm": getattr(torch.version, "hip", None),
                "cuda": torch.version.cuda,
            },
            observed={**self._loaders.settle(), "torch_threads": torch.get_num_threads()},
            **(_describe_gpu(torch.cuda) if on_gpu else {}),
        )
        if self.plan["needs_gpu"] and not on_gpu:
            seen = f"PyTorch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
            fail(self.folder, rank, "no_gpu", seen)
        self.timer.begin(rank, on_gpu)
        _wrap(os, "_exit", self._exit)

    def _exit(self, original: Any, status: int) -> None:
        # This skips atexit. A watchdog that gives up on a hung device must not wait for it.
        try:
            if not status:
                self.timer.finish()
        finally:
            original(status)


class Loaders:
    """Find the training loader: the last to start or give a batch before the first step."""

    def __init__(self, torch: Any) -> None:
        self.iterator_class: Any = getattr(torch.utils.data.dataloader, "_BaseDataLoaderIter", None)
        self._own_next = getattr(self.iterator_class, "__next__", None)
        self._by_iterator: dict[int, Any] = {}
        self._training: Callable[[], Any] = lambda: None
        self._described: dict[str, Any] = {}

    def start(self, loader: Any, batches: Any) -> None:
        described = {f"loader_{name}": getattr(loader, key, None) for name, key in _LOADER.items()}
        described["loader_first_batches"] = 0
        # Weakly, since a loader that is kept keeps its workers.
        self._by_iterator[id(batches)] = weakref.ref(loader), described
        self._training, self._described = self._by_iterator[id(batches)]

    def fetch(self, original: Any, batches: Any) -> Any:
        if id(batches) in self._by_iterator:
            self._training, self._described = self._by_iterator[id(batches)]
            self._described["loader_first_batches"] += 1
        return original(batches)

    def is_training(self, loader: Any) -> bool:
        return self._training() is loader

    def settle(self) -> dict[str, Any]:
        """Stop watching batches, and describe the training loader."""
        self._by_iterator.clear()
        current = getattr(self.iterator_class, "__next__", None)
        if current and getattr(current, "__wrapped__", None) is self._own_next:
            self.iterator_class.__next__ = self._own_next
        return self._described


def _describe_gpu(cuda: Any) -> dict[str, Any]:
    index: Any = cuda.current_device()
    device, address = cuda.get_device_properties(index), None
    if hasattr(device, "pci_bus_id"):
        address = f"{device.pci_domain_id:04x}:{device.pci_bus_id:02x}:{device.pci_device_id:02x}"
    # HIP's mask picks among the devices that ROCr's mask leaves.
    runtime_mask = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    driver_mask = os.environ.get("ROCR_VISIBLE_DEVICES")
    for mask in filter(None, [runtime_mask, driver_mask != runtime_mask and driver_mask]):
        entries = str(mask).split(",")
        is_known = index is not None and index < len(entries) and entries[index].isdigit()
        index = int(entries[index]) if is_known else None
    return {"gpu": index, "gpu_name": device.name, "gpu_pci": address}


def _wrap(owner: Any, name: str, around: Any) -> None:
    """Make `owner.name(...)` call `around(original, ...)`, once, if this PyTorch has it."""
    original = getattr(owner, name, None)
    if original is None or getattr(original, "leverbook_wraps", False):
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    wrapper.leverbook_wraps = True  # type: ignore[attr-defined]
    setattr(owner, name, wrapper)
