"""Peak figures of GPUs, kept as data in `parameters/gpus.yaml`."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from leverbook.errors import InputError
from leverbook.files import shipped
from leverbook.schema import convert, read_yaml, suggest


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
GPUS: dict[str, Gpu] = {
    gpu.name: gpu for gpu in convert(read_yaml(_FILE)["gpus"], list[Gpu], str(_FILE), "gpus")
}


def identify_gpu(device_name: str | None, compute_units: int | None = None) -> Gpu | None:
    """Return the GPU that a driver's name stands for, or None: there is no default peak."""
    for gpu in GPUS.values():
        if re.search(gpu.pattern, device_name or "", re.IGNORECASE):
            is_partition = compute_units and compute_units < gpu.compute_units
            return gpu.partition(compute_units) if compute_units and is_partition else gpu
    return None


def gpu_named(name: str) -> Gpu:
    """Return the GPU that a user named."""
    gpu = GPUS.get(name.strip().upper()) or identify_gpu(name)
    if gpu is None:
        raise InputError(f"There are no peak figures for the GPU '{name}'; {suggest(name, GPUS)}")
    return gpu
