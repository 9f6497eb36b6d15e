"""A cluster: its GPU, the links inside a node and the NICs between nodes."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Literal

from leverbook.errors import InputError
from leverbook.files import PathLike, check_format, shipped
from leverbook.hardware import GPUS, Gpu, gpu_named
from leverbook.schema import load

# Of the peak, for a device whose architecture has no measured matrix product.
USUAL_BEST_GEMM_SHARE = 0.75
# The MI300X and MI325X have the same peak; at 750 and 1,000 W they reach 668 and 785 TFLOP/s.
POWER_EXPONENT = 0.56


@dataclass(frozen=True)
class Cluster:
    """What a cluster file leaves out is taken from its GPU's preset. Rates are per direction."""

    gpu: str
    gpus_per_node: int | None = None
    topology: Literal["mesh", "switched"] | None = None
    # To one peer on a mesh; to all peers together through a switch.
    link_gb_per_s: float | None = None
    link_latency_us: float = 2.0
    nics_per_node: int | None = None
    nic_gb_per_s: float | None = None
    nic_latency_us: float = 10.0
    memory_gb: float | None = None
    format: int = 1

    def columns(self) -> dict[str, float]:
        """Return the figures that the cost model reads, in bytes and seconds."""
        gpu = GPUS[self.gpu]
        assert self.gpus_per_node and self.nics_per_node and self.nic_gb_per_s and self.memory_gb
        return {
            "gpu_mem_gb": self.memory_gb,
            "node_gpus": self.gpus_per_node,
            "is_mesh": self.topology == "mesh",
            "link_rate": (self.link_gb_per_s or 0) * 1e9,
            "link_latency": self.link_latency_us * 1e-6,
            "nic_rate": self.nic_gb_per_s * 1e9 * self.nics_per_node / self.gpus_per_node,
            "nic_latency": self.nic_latency_us * 1e-6,
            "compute_units": gpu.compute_units,
            "hbm_rate": gpu.memory_tb_per_s * 1e12,
            "peak_flops": gpu.matrix_tflops["bf16"] * 1e12,
            "best_flops": _best_gemm_tflops(gpu) * 1e12,
            "has_fp8": "fp8" in gpu.matrix_tflops,
        }


@cache
def preset_cluster(gpu_name: str) -> Cluster:
    """Return the usual node for a GPU."""
    gpu = gpu_named(gpu_name)
    path = shipped("parameters", "clusters", f"{gpu.name.lower()}.yaml")
    cluster = load(path, Cluster)
    link = cluster.link_gb_per_s or gpu.link_gb_per_s
    return replace(cluster, link_gb_per_s=link, memory_gb=gpu.memory_gb)


def load_cluster(gpu: str | None, path: PathLike | None = None) -> Cluster:
    """Return the cluster in a file or, without one, the preset for `gpu`."""
    if not path:
        if not gpu:
            raise InputError(f"No GPU is named; give --cluster or --gpu, one of {', '.join(GPUS)}.")
        return preset_cluster(gpu)
    given = load(path, Cluster)
    check_format(given.format, 1, path)
    try:
        preset = preset_cluster(given.gpu)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if gpu and gpu_named(gpu).name != preset.gpu:
        raise InputError(f"{path}: describes {preset.gpu}, and --gpu says {gpu}; drop one.")
    values = {f.name: getattr(given, f.name) for f in fields(given) if f.name != "gpu"}
    for name, value in values.items():
        if isinstance(value, int | float) and not 0 < value < 1e6:
            raise InputError(f"{path}: '{name}' is {value:g}; give a positive figure in its unit.")
    return replace(preset, **{name: value for name, value in values.items() if value is not None})


def _best_gemm_tflops(gpu: Gpu) -> float:
    """Take the measured rate, else that of the same architecture scaled to this power limit."""
    peak = gpu.matrix_tflops["bf16"]
    measured = [g for g in GPUS.values() if g.arch == gpu.arch and g.best_bf16_gemm_tflops]
    if not measured:
        return USUAL_BEST_GEMM_SHARE * peak
    like = gpu if gpu in measured else min(measured, key=lambda g: abs(g.power_w - gpu.power_w))
    by_power = (gpu.power_w / like.power_w) ** POWER_EXPONENT
    return (like.best_bf16_gemm_tflops or 0) * min(by_power, peak / like.matrix_tflops["bf16"])
