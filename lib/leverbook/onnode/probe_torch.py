"""The probes that need the job's PyTorch or MPI: each GPU, and a start-up across nodes."""

from __future__ import annotations

import os
import signal
import tempfile
import time
from datetime import timedelta
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Callable, Iterator, NamedTuple

from .platform_capture import gpu_boards
from .probe_children import reading, run_children

SAMPLES = 5
# A first import from a parallel file system can take this long on a healthy node.
IMPORT_TIMEOUT_S = 120
GPU_TIMEOUT_S = IMPORT_TIMEOUT_S + 60


class Sizes(NamedTuple):
    launches: int = 20_000
    matrix_rows: int = 8192
    products: int = 40
    collective_bytes: int = 256 << 20
    collectives: int = 10


def probe_gpus() -> list[dict[str, Any]]:
    boards = gpu_boards()
    if not any(map(os.path.exists, ("/dev/kfd", "/dev/nvidiactl"))):
        # Cards without a driver count as none, which their peers then show up.
        skipped = None if boards else "there is no GPU"
        return [reading("gpus", samples=[0], hardware=boards, skipped=skipped)]
    if find_spec("torch") is None:
        return [reading("gpus", skipped="PyTorch is not installed")]
    (counted,) = run_children([_count_gpus], IMPORT_TIMEOUT_S)
    if counted.error:
        return [reading("gpus", error=counted.error)]
    count = counted.values[0]
    if count is None:
        return [reading("gpus", skipped="this PyTorch is built without GPU support")]
    measured = probe_devices([f"cuda:{index}" for index in range(count)], Sizes())
    unmeasured = [reading("gemm", skipped="PyTorch sees no GPU; does the job ask for any?")]
    return [reading("gpus", samples=[count], hardware=boards), *(measured or unmeasured)]


def _count_gpus() -> Iterator[int | None]:
    import torch

    yield torch.cuda.device_count() if torch.version.cuda or torch.version.hip else None


def probe_devices(devices: list[str], sizes: Sizes) -> list[dict[str, Any]]:
    """Measure every device in a process of its own, so that one that hangs is named."""
    with tempfile.TemporaryDirectory() as meeting:
        work = partial(_measure_device, devices, sizes, f"file://{meeting}/store")
        outcomes = run_children([partial(work, n) for n in range(len(devices))], GPU_TIMEOUT_S)
    readings, broken = [], []
    for index, outcome in enumerate(outcomes):
        readings += outcome.values
        missing = [c for c in ("launch", "gemm") if all(c != v["check"] for v in outcome.values)]
        if missing:
            broken.append(reading(missing[0], f"GPU {index}", error=outcome.error))
    # The others wait in vain for a broken device, which is no second fault.
    error = next((outcome.error for outcome in outcomes if outcome.error), None)
    return readings + (broken or ([reading("collective", error=error)] if error else []))


def _measure_device(
    devices: list[str], sizes: Sizes, meeting: str, index: int
) -> Iterator[dict[str, Any]]:
    import torch

    device = torch.device(devices[index])
    on_gpu, hardware = device.type == "cuda", device.type
    if on_gpu:
        torch.cuda.set_device(device)
        properties = torch.cuda.get_device_properties(device)
        hardware = f"{properties.name}, {properties.multi_processor_count} compute units"

    def seconds_each(operation: Callable[[], object], repeats: int) -> list[float]:
        times = []
        for _ in range(1 + SAMPLES):
            started = time.perf_counter()
            for _ in range(repeats):
                operation()
            if on_gpu:
                torch.cuda.synchronize()
            times.append((time.perf_counter() - started) / repeats)
        return times[1:]  # The first round warms up.

    part = f"GPU {index}"
    times = seconds_each(torch.empty(1, device=device).zero_, sizes.launches)
    yield reading("launch", part, samples=[t * 1e6 for t in times], hardware=hardware)

    rows = sizes.matrix_rows
    left, right, product = torch.randn(3, rows, rows, device=device, dtype=torch.bfloat16)
    times = seconds_each(lambda: torch.mm(left, right, out=product), sizes.products)
    yield reading("gemm", part, samples=[2 * rows**3 / t / 1e12 for t in times], hardware=hardware)

    if (world := len(devices)) > 1:
        backend = "nccl" if on_gpu else "gloo"
        torch.distributed.init_process_group(backend, meeting, rank=index, world_size=world)
        buffer = torch.ones(sizes.collective_bytes // 4, device=device)
        torch.distributed.all_reduce(buffer)
        if not bool((buffer == world).all()):
            raise ArithmeticError("the all-reduce gave a wrong sum")
        times = seconds_each(
            partial(torch.distributed.all_reduce, buffer.zero_()), sizes.collectives
        )
        torch.distributed.destroy_process_group()
        # Bus bandwidth, as rccl-tests and nccl-tests define it.
        rates = [2 * (world - 1) / world * sizes.collective_bytes / t / 1e9 for t in times]
        if index == 0:
            yield reading("collective", samples=rates, hardware=f"{world} × {hardware}")


def probe_startup(timeout_s: int, use_mpi: bool) -> dict[str, Any]:
    """Join the other nodes of this job step, and sum one number over all of them."""
    if use_mpi and find_spec("mpi4py"):
        name, join = "MPI", _join_mpi
    elif find_spec("torch"):
        name, join = "gloo", _join_gloo
    else:
        return reading("startup", skipped="it needs PyTorch, or mpi4py and the site's 'mpi'")
    (outcome,) = run_children([partial(join, timeout_s)], IMPORT_TIMEOUT_S + timeout_s)
    world, error = int(os.environ["WORLD_SIZE"]), outcome.error
    if not error and outcome.values != [world]:
        error = f"{outcome.values[0]} of {world} nodes joined"
    return reading("startup", name, error=error)


def _join_mpi(timeout_s: int) -> Iterator[int]:
    # The default action of an alarm ends even a process that is stuck in C.
    signal.alarm(timeout_s)
    mpi = import_module("mpi4py.MPI")
    yield mpi.COMM_WORLD.allreduce(1)
    mpi.Finalize()


def _join_gloo(timeout_s: int) -> Iterator[int]:
    import torch

    signal.alarm(timeout_s)
    torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=2 * timeout_s))
    count = torch.ones(1)
    torch.distributed.all_reduce(count)
    yield int(count)
    torch.distributed.barrier()
