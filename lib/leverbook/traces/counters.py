"""Each kernel's FLOPs and memory traffic as AMD's hardware counters measured them.

The formulas are those of rocprofiler-sdk's counter_defs.yaml.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import nan

import numpy as np
import pandas as pd

from leverbook.hardware import Gpu
from leverbook.traces.recording import Recording

_MATRIX_TYPES = {"F16": "fp16", "BF16": "bf16", "F32": "fp32", "F64": "fp64", "I8": "int8"} | {
    "F8": "fp8",
    "XF32": "tf32",
    "F6F4": "fp4",
}
_VECTOR_TYPES = {"F16": "fp16", "F32": "fp32", "F64": "fp64"}
_VECTOR_FLOPS = {"ADD": 64, "MUL": 64, "TRANS": 64, "FMA": 128}
_TRAFFIC = ("FETCH_SIZE", "FetchSize", "WRITE_SIZE", "WriteSize")
_CLONE = re.compile(r"( \[clone \.kd\]|\.kd)$")
MEASURED_COLUMNS = [
    *("kernel", "calls", "kernel_us", "flops_per_call", "read_bytes", "written_bytes"),
    *("tflops_per_s", "tb_per_s", "bound", "roofline_share", "dtype", "peak_tflops"),
    *("modelled_flops", "modelled_bytes", "time_share"),
]


def counter_table(recording: Recording) -> pd.DataFrame:
    """Return each kernel's `calls`, `kernel_us` and the mean of every counter for one call.

    Passes are separate runs of one job, so they are matched by the kernel's name.
    """
    passes = {run.path: run.measured for run in recording.counter_runs if run.measured is not None}
    if not passes:
        return pd.DataFrame(columns=["kernel", "calls", "kernel_us"])
    rows = pd.concat(passes, names=["pass", None]).reset_index("pass")
    rows["kernel"] = rows["kernel"].astype(str).str.replace(_CLONE, "", regex=True)
    totals = rows.groupby(["kernel", "counter"])[["calls", "total", "kernel_ns"]].sum()
    by_kernel = totals.groupby("kernel").sum()
    calls = rows.groupby(["kernel", "counter", "pass"])["calls"].sum().groupby("kernel").max()
    times = pd.DataFrame(
        {"calls": calls, "kernel_us": by_kernel["kernel_ns"] / by_kernel["calls"] / 1e3}
    )
    table = times.join((totals["total"] / totals["calls"]).unstack()).rename_axis(columns=None)
    return table.iloc[np.argsort(-(times["calls"] * times["kernel_us"]).to_numpy())].reset_index()


def measured_table(recording: Recording) -> pd.DataFrame:
    """Return a roofline from the counters for each kernel, beside its op's model if it has one.

    A figure whose counters were not collected is NaN. `roofline_share` is the least time that
    the counted work needs at attainable peaks, over the time taken.
    """
    peak = next((s.peak for s in [*recording.shown, *recording.counter_runs] if s.peak), None)
    counted = counter_table(recording)
    # Some drivers accept the counters of traffic, and then report zero for every kernel.
    dead = [name for name in _TRAFFIC if name in counted and not counted[name].sum()]
    counted, modelled = counted.drop(columns=dead), _modelled(recording)
    time_us = counted["calls"] * counted["kernel_us"]
    rows = []
    for counters, share in zip(counted.to_dict("records"), time_us / time_us.sum(), strict=True):
        values = {str(key): value for key, value in counters.items() if not pd.isna(value)}
        row = {key: values[key] for key in ("kernel", "calls", "kernel_us")}
        rows.append(
            row | _rates(values, peak) | modelled.get(row["kernel"], {}) | {"time_share": share}
        )
    return pd.DataFrame(rows, columns=MEASURED_COLUMNS)


def _rates(values: Mapping[str, float], peak: Gpu | None) -> dict[str, float | str | None]:
    flops, seconds = _flops(values), values["kernel_us"] / 1e6 or nan
    read, written = _read_bytes(values), _written_bytes(values)
    total = sum(flops.values()) if flops else nan
    moved = nan if np.isnan([read, written]).all() else np.nansum([read, written])
    least = {}
    if peak and not np.isnan(moved):
        least["memory_bandwidth"] = moved / peak.attainable_tb_per_s / 1e12
    if peak and flops and (compute_s := _compute_seconds(flops, peak)) is not None:
        least["compute"] = compute_s
    unit, dtype = max(flops, key=flops.__getitem__, default=("", ""))
    return {
        "dtype": dtype,
        "peak_tflops": _peaks(peak, unit).get(dtype, nan) if peak else nan,
        "flops_per_call": total,
        "read_bytes": read,
        "written_bytes": written,
        "tflops_per_s": total / seconds / 1e12,
        "tb_per_s": moved / seconds / 1e12,
        # One side alone gives a floor for the share, but cannot say which side bounds.
        "bound": max(least, key=least.__getitem__) if len(least) == 2 else None,
        "roofline_share": max(least.values(), default=nan) / seconds,
    }


def _flops(values: Mapping[str, float]) -> dict[tuple[str, str], float]:
    """Return the FLOPs by unit and data type."""
    flops = {}
    for suffix, dtype in _MATRIX_TYPES.items():
        if (name := f"SQ_INSTS_VALU_MFMA_MOPS_{suffix}") in values:
            flops["matrix", dtype] = 512 * values[name]
        elif (name := f"MfmaFlops{suffix}") in values:
            flops["matrix", dtype] = values[name]
    if not flops and "MfmaFlops" in values:
        flops["matrix", ""] = values["MfmaFlops"]
    for suffix, dtype in _VECTOR_TYPES.items():
        names = {f"SQ_INSTS_VALU_{op}_{suffix}": each for op, each in _VECTOR_FLOPS.items()}
        if names.keys() & values.keys():
            flops["vector", dtype] = sum(values.get(n, 0) * each for n, each in names.items())
    return flops


def _peaks(peak: Gpu, unit: str) -> dict[str, float]:
    return peak.matrix_tflops if unit == "matrix" else peak.vector_tflops


def _compute_seconds(flops: Mapping[tuple[str, str], float], peak: Gpu) -> float | None:
    seconds = {"matrix": 0.0, "vector": 0.0}
    for (unit, dtype), count in flops.items():
        tflops = _peaks(peak, unit).get(dtype)
        if count and not tflops:
            return None
        if count and tflops:
            seconds[unit] += count / (tflops * peak.attainable_share(dtype) * 1e12)
    return max(seconds.values())


def _requests(values: Mapping[str, float], name: str) -> float:
    """gfx90a spells TCC_EA_, and later chips TCC_EA0_."""
    spellings = (f"TCC_{ea}_{name}{total}" for ea in ("EA0", "EA") for total in ("_sum", ""))
    return next((values[spelling] for spelling in spellings if spelling in values), nan)


def _read_bytes(values: Mapping[str, float]) -> float:
    for name in ("FETCH_SIZE", "FetchSize"):
        if name in values:
            return 1024 * values[name]
    every, small = _requests(values, "RDREQ"), _requests(values, "RDREQ_32B")
    is_gfx90a = any(name.startswith("TCC_EA_") for name in values)
    large = 0 if is_gfx90a else values.get("TCC_BUBBLE_sum", values.get("TCC_BUBBLE", nan))
    return 128 * large + 32 * small + 64 * (every - small - large)


def _written_bytes(values: Mapping[str, float]) -> float:
    for name in ("WRITE_SIZE", "WriteSize"):
        if name in values:
            return 1024 * values[name]
    large = _requests(values, "WRREQ_64B")
    return 64 * large + 32 * (_requests(values, "WRREQ") - large)


def _modelled(recording: Recording) -> dict[str, dict[str, float]]:
    """Return the mean modelled cost of a launch, for kernels that do most of their ops' work."""
    work = recording.shown[0].work if recording.shown else pd.DataFrame()
    if "family" not in work:
        return {}
    call = work.groupby(["op", "shape"])
    is_main = (
        work["kernel_ms"].groupby([work["op"], work["shape"], work["kernel"]]).transform("sum")
    )
    work = work.assign(
        is_modelled=(work["family"] != "") & (is_main >= 0.8 * call["kernel_ms"].transform("sum")),
        modelled_flops=work["flops_per_call"] * work["launches"],
        modelled_bytes=work["bytes_per_call"] * work["launches"],
    )
    kernels = work.groupby(work["kernel"].str.replace(_CLONE, "", regex=True))
    means = (
        kernels[["modelled_flops", "modelled_bytes"]].sum().div(kernels["launches"].sum(), axis=0)
    )
    return means[kernels["is_modelled"].all()].to_dict("index")
