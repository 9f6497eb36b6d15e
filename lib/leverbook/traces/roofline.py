"""How far each modelled op is from what the device could do."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd

from leverbook.hardware import Gpu, identify_gpu
from leverbook.traces.costs import MODELS, Cost, op_cost
from leverbook.traces.model import Device, Trace

_MATRIX_FAMILIES = ("gemm", "convolution", "attention")
# NVIDIA runs fp32 on tensor cores only when allowed to, and the kernel's name shows it.
_TF32_KERNEL = re.compile(r"tf32|s1688|tensorop", re.I)
_COLUMNS = {
    **dict.fromkeys(["op", "shape", "family", "dtype", "bound"], "str"),
    **dict.fromkeys(["calls", "flops_per_call", "bytes_per_call"], "int64"),
    **dict.fromkeys(["gpu_ms", "peak_tflops", "roofline_ms", "excess_ms"], "float64"),
}


def peak_of(device: Device) -> Gpu | None:
    # The A100's two memory sizes differ in bandwidth, and its name does not always tell.
    size = f" {round(device.memory_bytes / 2**33) * 8}GB" if device.memory_bytes else ""
    return identify_gpu(device.name + size, device.compute_units) if device.name else None


def roofline(
    trace: Trace, work: pd.DataFrame, gpu: Gpu | None
) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """Return a row for each modelled op and shape.

    Also return, for `compute` and `memory_bandwidth`, the fraction of each row of `work` that is
    beyond the roofline on that side. Without a peak there are rates, but no roofline.
    """
    calls: dict[tuple[str, int], list[int]] = {}
    for row, key in enumerate(zip(work["op"].tolist(), work["inputs"].tolist(), strict=True)):
        if key[0] in MODELS and key[1] >= 0:
            calls.setdefault(key, []).append(row)
    is_compute = (work["kind"] == "compute").to_numpy()
    gpu_ms, counts, own_ms = (work[column].to_numpy() for column in ("gpu_ms", "calls", "own_ms"))
    kernels = work["kernel"].tolist()
    excess = {side: np.zeros(len(work)) for side in ("compute", "memory_bandwidth")}
    records = []
    for (name, inputs), rows in calls.items():
        cost = op_cost(name, trace.inputs[inputs])
        # An op that copies is judged under `transfer`.
        if cost is None or not is_compute[rows].all() or not (taken_ms := gpu_ms[rows].sum()):
            continue
        count = int(counts[rows].sum())
        record: dict[str, Any] = {
            "op": name,
            "shape": trace.inputs[inputs].shape,
            "family": cost.family,
        }
        record |= {"dtype": cost.dtype, "calls": count, "gpu_ms": taken_ms}
        record |= {"flops_per_call": cost.flops, "bytes_per_call": cost.bytes}
        on_tf32 = any(_TF32_KERNEL.search(kernels[row]) for row in rows)
        if gpu and (limit := _limit(cost, gpu, on_tf32)):
            bound, peak_tflops, call_ms = limit
            excess[bound][rows] = beyond = max(0.0, 1 - count * call_ms / taken_ms)
            record |= {"bound": bound, "peak_tflops": peak_tflops, "roofline_ms": count * call_ms}
            record["excess_ms"] = beyond * own_ms[rows].sum()
        records.append(record)
    table = pd.DataFrame(
        {
            c: pd.array([r.get(c) for r in records], t)
            if t == "str"
            else np.array([r.get(c) for r in records], t)
            for c, t in _COLUMNS.items()
        }
    )
    return with_rates(table), excess


def with_rates(table: pd.DataFrame) -> pd.DataFrame:
    """Add the achieved rates to a table of modelled ops, and put the largest first."""
    calls_per_s = table["calls"] / table["gpu_ms"] * 1e3
    return table.assign(
        tflops_per_s=table["flops_per_call"] * calls_per_s / 1e12,
        tb_per_s=table["bytes_per_call"] * calls_per_s / 1e12,
    ).sort_values("gpu_ms", ascending=False, ignore_index=True)


def _limit(cost: Cost, gpu: Gpu, on_tf32: bool) -> tuple[str, float | None, float] | None:
    """Return the side that bounds an op, its compute peak, and the least time for one call."""
    memory_ms = cost.bytes / gpu.attainable_tb_per_s / 1e9
    if cost.family not in _MATRIX_FAMILIES:
        return "memory_bandwidth", None, memory_ms
    dtype = (
        "tf32" if cost.dtype == "fp32" and on_tf32 and "tf32" in gpu.matrix_tflops else cost.dtype
    )
    if not (peak := gpu.matrix_tflops.get(dtype) or gpu.vector_tflops.get(dtype)):
        return None
    compute_ms = cost.flops / (peak * gpu.attainable_share(dtype)) / 1e9
    side = "compute" if compute_ms >= memory_ms else "memory_bandwidth"
    return side, peak, max(compute_ms, memory_ms)
