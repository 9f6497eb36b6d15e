"""Peak figures of GPUs, kept as data in `parameters/gpus.yaml`."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

import yaml

from leverbook.errors import InputError
from leverbook.files import shipped
from leverbook.schema import convert, suggest

# What well-tuned kernels reach, where no measurement says otherwise.
ATTAINABLE_COMPUTE_SHARE = 0.7
ATTAINABLE_BANDWIDTH_SHARE = 0.8


@dataclass(frozen=True)
class Gpu:
    """One device as PyTorch sees it, so one die of an MI250X. Rates are dense."""

    name: str
    arch: str
    compute_units: int
    memory_gb: float
    memory_tb_per_s: float
    power_w: float
    matrix_tflops: dict[str, float]
    vector_tflops: dict[str, float]
    source: str
    # A regular expression over the name that the driver reports.
    pattern: str
    # One direction of one link; a switched GPU has one link, which any peer can fill.
    link_gb_per_s: float | None = None
    links: int | None = None
    best_bf16_gemm_tflops: float | None = None
    # The part of the card that this device is: below 1 for a partition.
    card_share: float = field(default=1.0)

    @property
    def attainable_tb_per_s(self) -> float:
        return self.memory_tb_per_s * ATTAINABLE_BANDWIDTH_SHARE

    def attainable_share(self, dtype: str) -> float:
        """Return the part of the peak that a large matrix product reaches."""
        if self.best_bf16_gemm_tflops and dtype in ("bf16", "fp16", "fp8"):
            return self.best_bf16_gemm_tflops * self.card_share / self.matrix_tflops["bf16"]
        return ATTAINABLE_COMPUTE_SHARE

    def partition(self, compute_units: int) -> Gpu:
        """Return a partition's peaks. Its compute is its share; the bandwidth is the card's."""
        share = compute_units / self.compute_units
        return replace(
            self,
            compute_units=compute_units,
            card_share=share,
            matrix_tflops={dtype: peak * share for dtype, peak in self.matrix_tflops.items()},
            vector_tflops={dtype: peak * share for dtype, peak in self.vector_tflops.items()},
        )


_FILE = shipped("parameters", "gpus.yaml")
# Every command waits for this, so it goes through the faster parser.
_LISTS = yaml.load(_FILE.read_bytes(), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
GPUS, _ANALYSIS_ONLY = (
    {gpu.name: gpu for gpu in convert(_LISTS[key], list[Gpu], str(_FILE), key)}
    for key in ("gpus", "analysis_only")
)


def identify_gpu(device_name: str | None, compute_units: int | None = None) -> Gpu | None:
    """Return the GPU that a driver's name stands for, or None: there is no default peak."""
    for gpu in (GPUS | _ANALYSIS_ONLY).values():
        if re.search(gpu.pattern, device_name or "", re.IGNORECASE):
            is_partition = compute_units and compute_units < gpu.compute_units
            return gpu.partition(compute_units) if compute_units and is_partition else gpu
    return None


def chosen_gpu(name: str | None, tflops: float | None, tb_per_s: float | None) -> Gpu | None:
    """Return the peaks that a user asked for, by name or in figures; None if they did not."""
    if tflops is None and tb_per_s is None:
        return _named(name, GPUS | _ANALYSIS_ONLY) if name else None
    if not (tflops and tb_per_s and tflops > 0 and tb_per_s > 0):
        raise InputError("peak_tflops and peak_tb_per_s go together; give both, above zero.")
    peaks = dict.fromkeys(("fp64", "fp32", "fp16", "bf16", "fp8"), tflops)
    return Gpu(name or "your GPU", "", 0, 0, tb_per_s, 0, peaks, {}, "your parameters", "")


def gpu_named(name: str) -> Gpu:
    """Return the GPU that a user named, among those that a job can be planned for."""
    return _named(name, GPUS)


def _named(name: str, known: dict[str, Gpu]) -> Gpu:
    gpu = known.get(name.strip().upper()) or identify_gpu(name)
    if gpu is None:
        raise InputError(f"There are no peak figures for the GPU '{name}'; {suggest(name, known)}")
    if gpu.name not in known:
        raise InputError(
            f"The GPU '{name}' has figures for analyzing traces only; {suggest(name, known)}"
        )
    return gpu
