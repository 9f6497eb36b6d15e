"""Make traces of an imagined job with known bottlenecks, for the sample and for tests.

The job is a small transformer under DDP. Host threads and GPU streams are simulated, so each
planted cause shows as it would in Kineto's own files. Nothing here was measured.
"""

from __future__ import annotations

import gzip
import hashlib
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from leverbook.files import replacing, writable_cache_folder

START_NS = 1_767_225_600 * 10**9
_US = 1_000
_MS = 1_000_000
_COMPUTE_STREAM, _COMM_STREAM = 0, 4
_BF16 = "c10::BFloat16"
# The rates of a well-tuned kernel on the imagined MI300X, per nanosecond.
_FLOPS_PER_NS, _BYTES_PER_NS = 668_000, 4_240


@dataclass(frozen=True)
class SyntheticJob:
    """Times are per step. With the defaults the job is healthy."""

    ranks: int = 1
    ranks_per_host: int = 2
    steps: int = 4
    layers: int = 4
    tokens: int = 16_384
    loader_ms: float = 0.0
    # Host work after each step's `loss.item()`; None: the loop never reads the loss.
    logging_ms: float | None = None
    python_ms: float = 0.0
    dispatch_us: float = 20.0
    copy_ms: float = 0.05
    all_reduce_ms: float = 0.5
    gemm_efficiency: float = 1.0
    memory_efficiency: float = 1.0
    warm_up_ms: float = 0.0
    # Extra time in the loader, and clock errors, by rank.
    late_ms: Mapping[int, float] = field(default_factory=dict)
    clock_offset_ms: Mapping[int, float] = field(default_factory=dict)
    # `late_ms` applies to the last of every so many steps.
    late_every: int = 1
    device_name: str = "AMD Instinct MI300X"
    jitter: float = 0.01


SAMPLE = SyntheticJob(
    ranks=4,
    steps=8,
    layers=12,
    tokens=65_536,
    loader_ms=125,
    logging_ms=6,
    copy_ms=4,
    all_reduce_ms=3,
    gemm_efficiency=0.86,
    memory_efficiency=0.7,
    warm_up_ms=420,
    late_ms={2: 55},
    clock_offset_ms={2: 1.8, 3: 1.8},
    jitter=0.03,
)
_TUNED_SAMPLE = replace(SAMPLE, steps=6, loader_ms=2, late_ms={}, copy_ms=7, gemm_efficiency=0.9)


def sample_folder(tuned: bool = False) -> Path:
    """Return the folder of the embedded sample, or of its tuned twin, writing it on first use."""
    version = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    folder = (
        writable_cache_folder("samples") / version / ("synthetic-tuned" if tuned else "synthetic")
    )
    if not all((folder / f"rank-{rank}.json.gz").exists() for rank in range(SAMPLE.ranks)):
        write_traces(_TUNED_SAMPLE if tuned else SAMPLE, folder)
    return folder


def write_traces(job: SyntheticJob, folder: Path) -> list[Path]:
    """Write one gzipped trace for each rank."""
    paths = [folder / f"rank-{rank}.json.gz" for rank in range(job.ranks)]
    for path, trace in zip(paths, simulate(job), strict=True):
        with replacing(path) as scratch:
            scratch.write_bytes(gzip.compress(json.dumps(trace).encode(), 1, mtime=0))
    return paths


def simulate(job: SyntheticJob) -> list[dict[str, Any]]:
    """Return each rank's trace. Ranks take turns, and meet at every collective."""
    ranks = [_Rank(job, rank) for rank in range(job.ranks)]
    for arrivals in zip(*(rank.run() for rank in ranks), strict=False):
        for rank in ranks:
            rank.collective_end = max(arrivals) + round(job.all_reduce_ms * _MS)
    return [rank.trace() for rank in ranks]


class _Rank:
    def __init__(self, job: SyntheticJob, rank: int) -> None:
        self.job, self.rank = job, rank
        self.random = random.Random(rank)
        self.events: list[dict[str, Any]] = []
        self.now = 10 * _MS
        self.free = {_COMPUTE_STREAM: 0, _COMM_STREAM: 0}
        self.launches = self.collective_end = self.allocated = 0
        self.offset_ns = round(job.clock_offset_ms.get(rank, 0) * _MS)

    def trace(self) -> dict[str, Any]:
        device = {"name": self.job.device_name, "numSms": 304, "totalGlobalMem": 192 * 2**30}
        return {
            "synthetic": True,
            "deviceProperties": [{"id": self.rank % self.job.ranks_per_host, **device}],
            "distributedInfo": {"backend": "nccl", "rank": self.rank, "world_size": self.job.ranks},
            "host_name": f"node{self.rank // self.job.ranks_per_host + 1:02d}",
            "baseTimeNanoseconds": START_NS + self.offset_ns,
            "traceEvents": self.events,
        }

    def run(self) -> Iterator[int]:
        """Yield the time at which each collective starts, and go on once its end is known."""
        for step in range(self.job.steps):
            with self.span("user_annotation", f"ProfilerStep#{step + 1}"):
                self.load_batch(step)
                with self.span("python_function", "train.py(52): forward"):
                    for _ in range(self.job.layers):
                        self.layer(backward=False)
                with self.span("python_function", "train.py(54): backward"):
                    for _ in range(self.job.layers):
                        self.layer(backward=True)
                        yield from self.all_reduce()
                self.finish_step()
        # One more turn than there are collectives, so that every rank gets this far.
        yield 0

    def load_batch(self, step: int) -> None:
        job = self.job
        loader = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
        late_ms = 0 if (step + 1) % job.late_every else job.late_ms.get(self.rank, 0)
        with (
            self.span("user_annotation", loader),
            self.span("python_function", "data.py(31): decode"),
        ):
            self.now += self.noisy((job.loader_ms + late_ms) * _MS + 30 * _US)
        if step == 0 and job.warm_up_ms:
            with self.span("python_function", "train.py(47): warm_up"):
                self.now += self.noisy(job.warm_up_ms * _MS)
        with self.op("aten::copy_", [[job.tokens], [job.tokens]]):
            self.launch("Memcpy HtoD (Pinned -> Device)", job.copy_ms * _MS, "gpu_memcpy")

    def layer(self, backward: bool) -> None:
        tokens, width = self.job.tokens, 2048
        activations = [tokens, width]
        suffix = "_backward" if backward else ""
        self.streaming(
            f"aten::native_layer_norm{suffix}", [activations] * (1 + backward), 2 + backward
        )
        for inner, outer in ((width, 3 * width), (width, 4 * width), (4 * width, width)):
            self.gemm(*((tokens, outer, inner) if backward else (tokens, inner, outer)))
            if backward:
                self.gemm(outer, tokens, inner)
        self.streaming(f"aten::gelu{suffix}", [[tokens, 4 * width]] * (1 + backward), 2 + backward)
        self.streaming("aten::add", [activations, activations], 3)
        self.allocate((-1 if backward else 1) * tokens * width * 26)

    def gemm(self, rows: int, inner: int, columns: int) -> None:
        with self.op("aten::mm", [[rows, inner], [inner, columns]]):
            length_ns = 2 * rows * inner * columns / _FLOPS_PER_NS / self.job.gemm_efficiency
            self.launch(f"Cijk_Ailk_Bljk_BBS_BH_MT256x{min(columns // 32, 256)}x64", length_ns)

    def streaming(self, name: str, dims: list[list[int]], passes: int) -> None:
        with self.op(name, dims):
            length_ns = 2 * passes * dims[0][0] * dims[0][1] / _BYTES_PER_NS
            functor = (
                f"at::native::{name.removeprefix('aten::')}_kernel_impl(at::TensorIteratorBase&)"
            )
            kernel = f"void at::native::vectorized_elementwise_kernel<8, {functor}>(int)"
            self.launch(kernel, length_ns / self.job.memory_efficiency)

    def all_reduce(self) -> Iterator[int]:
        if self.job.ranks == 1:
            return
        details = {"Collective name": "allreduce", "In msg nelems": 44 * 2**20, "dtype": "BFloat16"}
        details |= {"Group size": self.job.ranks, "Process Group Name": "0"}
        with self.op("record_param_comms", [], details):
            start = max(self.call("hipExtLaunchKernel"), *self.free.values())
        yield start
        self.on_gpu("kernel", "ncclDevKernel_Generic", _COMM_STREAM, start, self.collective_end)

    def finish_step(self) -> None:
        job = self.job
        self.free[_COMPUTE_STREAM] = max(self.free.values())
        with (
            self.span("user_annotation", "Optimizer.step#AdamW.step"),
            self.op("aten::_fused_adamw_", []),
        ):
            self.launch(
                "void at::native::multi_tensor_apply_kernel<FusedAdam>", job.layers * 300 * _US
            )
        if job.logging_ms is not None:
            with self.span("python_function", "train.py(58): log_loss"):
                with self.op("aten::item", []), self.span("cuda_runtime", "hipStreamSynchronize"):
                    self.now = max(self.now, self.free[_COMPUTE_STREAM]) + 5 * _US
                self.now += self.noisy(job.logging_ms * _MS)
        if job.python_ms:
            with self.span("python_function", "train.py(63): save_checkpoint"):
                self.now += self.noisy(job.python_ms * _MS)

    def noisy(self, ns: float) -> int:
        return round(ns * (1 + self.random.uniform(-1, 1) * self.job.jitter))

    def record(self, category: str, name: str, start: int, end: int, **more: Any) -> None:
        times = {"ts": start / _US, "dur": (end - start) / _US}
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "pid": 100, "tid": 100, **times, **more}
        )

    @contextmanager
    def span(
        self, category: str, name: str, args: Mapping[str, Any] | None = None
    ) -> Iterator[None]:
        start = self.now
        self.now += 200
        yield
        self.now += 200
        self.record(category, name, start, self.now, args=args or {})

    @contextmanager
    def op(
        self, name: str, dims: Sequence[list[int]], more: Mapping[str, Any] | None = None
    ) -> Iterator[None]:
        args = {"Input Dims": dims, "Input type": [_BF16] * len(dims), **(more or {})}
        with self.span("cpu_op", name, args):
            self.now += self.noisy(self.job.dispatch_us * _US)
            yield

    def call(self, name: str) -> int:
        """Record a launch, and return the earliest time at which its work can start."""
        self.launches += 1
        with self.span("cuda_runtime", name, {"correlation": self.launches}):
            self.now += 4 * _US
        return self.now

    def launch(self, name: str, length_ns: float, category: str = "kernel") -> None:
        ready = self.call("hipLaunchKernel" if category == "kernel" else "hipMemcpyAsync")
        start = max(ready, self.free[_COMPUTE_STREAM] + _US)
        self.on_gpu(category, name, _COMPUTE_STREAM, start, start + self.noisy(length_ns))

    def on_gpu(self, category: str, name: str, stream: int, start: int, end: int) -> None:
        place = {"pid": self.rank % self.job.ranks_per_host, "tid": stream}
        self.record(category, name, start, end, **place, args={"correlation": self.launches})
        self.free[stream] = end

    def allocate(self, change: int) -> None:
        self.allocated += change
        args = {"Bytes": change, "Total Allocated": 8 * 2**30 + self.allocated, "Device Type": 1}
        self.events.append({"ph": "i", "name": "[memory]", "ts": self.now / _US, "args": args})
