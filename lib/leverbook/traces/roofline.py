"""How far each modelled op is from what the device could do."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from leverbook.hardware import Gpu, identify_gpu
from leverbook.traces.costs import (
    FAMILIES,
    Call,
    Cost,
    Model,
    OwnModel,
    call_cost,
    kernel_models,
    models_of,
    stated_cost,
)
from leverbook.traces.model import Device, Trace

# NVIDIA runs fp32 on tensor cores only when allowed to, and the kernel's name shows it.
_TF32_KERNEL = re.compile(r"tf32|s1688|tensorop", re.I)
# A library's op that seems to beat the device's peak by this much was misread, or only wraps
# the op that does the work.
_IMPOSSIBLE_RATIO = 1.1
_COLUMNS = {
    **dict.fromkeys(["op", "shape", "family", "dtype", "bound"], "str"),
    **dict.fromkeys(["calls", "flops_per_call", "bytes_per_call"], "int64"),
    **dict.fromkeys(["gpu_ms", "shared_ms", "peak_tflops", "roofline_ms", "excess_ms"], "float64"),
}
_OF_EACH_ROW = {
    **dict.fromkeys(["family", "dtype", "bound"], ""),
    **dict.fromkeys(["flops_per_call", "bytes_per_call", "efficiency"], np.nan),
}


def peak_of(device: Device) -> Gpu | None:
    # The A100's two memory sizes differ in bandwidth, and its name does not always tell.
    size = f" {round(device.memory_bytes / 2**33) * 8}GB" if device.memory_bytes else ""
    return identify_gpu(device.name + size, device.compute_units) if device.name else None


def roofline(
    trace: Trace,
    work: pd.DataFrame,
    calls: Sequence[Call],
    gpu: Gpu | None,
    op_models: Sequence[OwnModel] = (),
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a row for each modelled op and shape, and the model of each row of `work`.

    `calls` holds the call of each row. Without a peak there are rates, but no roofline.
    """

    @cache
    def own_models(name: str) -> list[tuple[str, Model]]:
        return [(m.family, m) for m in op_models if name and m.fits(name)] or kernel_models(name)

    kernels, kinds = work["kernel"].tolist(), work["kind"].tolist()
    figures = {c: work[c].tolist() for c in ("gpu_ms", "shared_ms", "own_ms", "calls", "blocks")}
    rows_of: dict[Call, list[int]] = {}
    for row, (call, kernel) in enumerate(zip(calls, kernels, strict=True)):
        if not own_models(call.name) and own_models(kernel):
            call, figures["calls"][row] = Call(kernel, call.inputs), int(work["launches"].iloc[row])
        if kinds[row] != "communication" and (own_models(call.name) or _has_model(call)):
            rows_of.setdefault(call, []).append(row)

    device, record_of = peak_of(trace.device), np.full(len(work), -1)
    records: list[dict[str, Any]] = []
    for call, all_rows in rows_of.items():
        # What an op copies is judged under `transfer`.
        rows = [row for row in all_rows if kinds[row] == "compute"]
        totals = {name: sum(column[row] for row in rows) for name, column in figures.items()}
        count = totals["calls"] = sum(figures["calls"][row] for row in all_rows)
        if not (count and totals["gpu_ms"] and totals["shared_ms"]):
            continue
        launched = "\n".join(dict.fromkeys(kernels[row] for row in rows))
        whole = replace(call, kernels=launched, blocks=totals.pop("blocks") / count)
        cost = call_cost(whole, own_models(call.name))
        if cost is None or _is_impossible(call, cost, totals["gpu_ms"] / count, device):
            continue
        record: dict[str, Any] = {"op": call.name, "shape": call.inputs.shape, **totals}
        record |= {"family": cost.family, "dtype": cost.dtype}
        record |= {"flops_per_call": cost.flops, "bytes_per_call": cost.bytes}
        is_copy = len(rows) < len(all_rows) and call.name == "aten::copy_"
        if gpu and not is_copy and (limit := _limit(cost, gpu, launched)):
            record["bound"], record["peak_tflops"], call_ms = limit
            record["roofline_ms"] = count * call_ms
            record["efficiency"] = count * call_ms / totals["shared_ms"]
            record["excess_ms"] = max(0.0, 1 - record["efficiency"]) * totals["own_ms"]
        record_of[rows] = len(records)
        records.append(record)

    table = pd.DataFrame({c: _column([r.get(c) for r in records], t) for c, t in _COLUMNS.items()})
    of_rows = {
        name: _column(
            [r.get(name, absent) for r in [*records, {}]], "str" if absent == "" else "f8"
        )[record_of]
        for name, absent in _OF_EACH_ROW.items()
    }
    # A call's FLOPs are spread over its kernels by their time.
    rate = np.append(table["flops_per_call"] * table["calls"].astype(float) / table["shared_ms"], 0)
    of_rows["flops"] = rate[record_of] * work["shared_ms"].to_numpy()
    return with_rates(table), pd.DataFrame(of_rows)


def unused_models(trace: Trace, work: pd.DataFrame, op_models: Sequence[OwnModel]) -> list[str]:
    """Warn of each of the user's models that counted no call."""
    warnings = []
    for model in op_models:
        names = [name for name in {*work["op"], *work["kernel"]} if model.fits(name)]
        named = work[work["op"].isin(names) | work["kernel"].isin(names)]
        if (named["family"] == model.family).any():
            continue
        if named.empty:
            why = "no op that launches a kernel, and no kernel, has that name"
        elif shape := named["shape"].iloc[0]:
            why = f"its inputs or formulas do not fit the recorded sizes, {shape}"
        else:
            why = "no shapes were recorded for it; record with record_shapes=True"
        warnings.append(f"{trace.path.name}: Your model of {model.op} was not used: {why}.")
    return warnings


def _column(values: list[Any], dtype: str) -> Any:
    return pd.array(values, dtype) if dtype == "str" else np.array(values, dtype)


def _has_model(call: Call) -> bool:
    return bool(models_of(call.name, call.inputs.has_values) or stated_cost(call.inputs))


def with_rates(table: pd.DataFrame) -> pd.DataFrame:
    """Add the achieved rates to a table of modelled ops, and put the largest first."""
    calls_per_s = table["calls"] / table["gpu_ms"] * 1e3
    return table.assign(
        tflops_per_s=table["flops_per_call"] * calls_per_s / 1e12,
        tb_per_s=table["bytes_per_call"] * calls_per_s / 1e12,
    ).sort_values("gpu_ms", ascending=False, ignore_index=True)


def _is_impossible(call: Call, cost: Cost, call_ms: float, device: Gpu | None) -> bool:
    is_exact = call.name.startswith("aten::") or cost.family.startswith("custom")
    if (
        is_exact
        or stated_cost(call.inputs)
        or not device
        or not (peak := device.matrix_tflops.get(cost.dtype))
    ):
        return False
    # A fused layer may quantize its input, and so compute in a faster type than it was given.
    peak = max(device.matrix_tflops.values()) if cost.family == "grouped_gemm" else peak
    return cost.flops / call_ms / 1e9 > _IMPOSSIBLE_RATIO * peak


def _limit(cost: Cost, gpu: Gpu, kernels: str) -> tuple[str, float | None, float] | None:
    """Return the side that bounds an op, its compute peak, and the least time for one call."""
    memory_ms = cost.bytes / gpu.attainable_tb_per_s / 1e9
    dtype = cost.dtype
    if FAMILIES[cost.family].is_matrix:
        if dtype == "fp32" and "tf32" in gpu.matrix_tflops and _TF32_KERNEL.search(kernels):
            dtype = "tf32"
        peak = gpu.matrix_tflops.get(dtype) or gpu.vector_tflops.get(dtype)
    elif cost.family == "custom" and cost.flops:
        dtype = "fp64" if dtype == "fp64" else "fp32"
        peak = gpu.vector_tflops.get(dtype) or gpu.matrix_tflops.get(dtype)
    else:
        return "memory_bandwidth", None, memory_ms
    if not peak:
        return None
    compute_ms = cost.flops / (peak * gpu.attainable_share(dtype)) / 1e9
    side = "compute" if compute_ms >= memory_ms else "memory_bandwidth"
    return side, peak, max(compute_ms, memory_ms)
