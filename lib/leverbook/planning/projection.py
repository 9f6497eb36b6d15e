"""Project step time and memory for a table of runs."""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.planning.calibration import (
    MODELS,
    Calibration,
    calibrate_on,
)
from leverbook.planning.clusters import Cluster
from leverbook.planning.constants import Constants
from leverbook.planning.memory import peak_memory
from leverbook.planning.run_arrays import Runs
from leverbook.planning.shapes import flops_per_token
from leverbook.planning.step_time import step_time
from leverbook.planning.tables import complete


def project(runs: pd.DataFrame, anchors: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return `step_time_s`, `memory_gb` and `fits` for each run, with intervals.

    `anchors` are runs to calibrate on, with a `status` and `step_time_s` or `peak_mem_gb`.
    A row that is incomplete or illegal has null figures, and its `note` says why. If that is
    so of every row, an InputError says it.
    """
    return project_from(Constants(), runs, anchors)


def project_from(
    defaults: Constants, runs: pd.DataFrame, anchors: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Project from other defaults, such as those that a study was left out of."""
    table = complete(runs)
    usable = table[table.problem == ""]
    if len(table) and usable.empty:
        raise InputError(f"runs, row {runs.index[0]}: {table.problem[0]}; correct it.")
    measured = None
    if anchors is not None and not getattr(anchors, "empty", False):
        measured = read_measurements(anchors, "anchors")
        measured = measured[measured.problem == ""]
    parts = []
    for (gpu, framework), rows in usable.groupby(["gpu", "framework"]):
        if measured is None:
            parts.append(estimate(rows, Calibration(defaults)))
        else:
            parts.append(estimate(rows, calibrate_on(measured, gpu, framework, defaults)))
    result = pd.concat(parts) if parts else pd.DataFrame(columns=_RESULT, dtype=float)
    result = result.reindex(table.index)
    for name in ("fits", "anchored", "memory_anchored"):
        result[name] = result[name].eq(True)
    assumed = ("assumed " + table.assumed).where(table.assumed != "", "")
    result["note"] = table.problem.where(table.problem != "", assumed)
    return result.set_axis(runs.index)


_RESULT = [
    *("step_time_s", "memory_gb", "fits", "step_time_low_s", "step_time_high_s", "memory_high_gb"),
    *("anchored", "memory_anchored", "tokens_per_s_per_gpu", "mfu"),
]


def estimate(
    rows: pd.DataFrame, calibration: Calibration, simulated: pd.Series | None = None
) -> pd.DataFrame:
    """Project complete, legal rows. `simulated` step times replace those of the closed form."""
    parts = [_estimate(part, known, simulated) for part, known in calibration.split(rows)]
    return pd.concat(parts).loc[rows.index]


def _estimate(
    rows: pd.DataFrame, calibration: Calibration, simulated: pd.Series | None
) -> pd.DataFrame:
    r = Runs(rows)
    if simulated is None:
        seconds = step_time(r, calibration.constants)
    else:
        seconds = simulated.loc[rows.index].to_numpy()
    factor = calibration.time_factor(r)
    memory = peak_memory(r, calibration.constants)
    bound = calibration.memory_bound(memory)
    tokens = r.gbs * r.seq_len / r.gpus / seconds
    columns = [
        *(seconds, memory, bound <= r.gpu_mem_gb, seconds / factor, seconds * factor, bound),
        *(calibration.time_anchors > 0, calibration.memory_anchors > 0),
        *(tokens, tokens * flops_per_token(r, r.seq_len) / r.peak_flops),
    ]
    return pd.DataFrame(dict(zip(_RESULT, columns, strict=True)), index=rows.index)


def read_measurements(
    given: pd.DataFrame, source: str, cluster: Cluster | None = None
) -> pd.DataFrame:
    """Complete a table of measured runs, or of single layers measured on a `device`."""
    table = complete(given, source, cluster)
    if not {"status", *MODELS} & set(given):
        raise InputError(f"{source}: has no measurements; add status, step_time_s or peak_mem_gb.")
    given = given.reset_index(drop=True).reindex(columns=["status", "device", *MODELS])
    status = given.status.astype("str").str.strip().str.lower().replace("", np.nan)
    table["status"] = status.fillna("ok")
    problems = {"its status is neither ok nor oom": ~table.status.isin(["ok", "oom"])}
    for name in MODELS:
        figure = pd.to_numeric(given[name], errors="coerce").astype(float)
        is_valid = (figure > 0) & np.isfinite(figure)
        table[name] = figure.where(is_valid & (table.status == "ok"))
        is_typed = given[name].astype("str").str.strip().fillna("") != ""
        problems[f"{name} must be a positive number"] = (
            is_typed & ~is_valid & (table.status == "ok")
        )
    problems["it has no measurement"] = status.isna() & table[list(MODELS)].isna().all(axis=1)
    for reason, rows in problems.items():
        table.loc[rows & (table.problem == ""), "problem"] = reason
    table["is_layer"] = table.layer_s.notna() | table.layer_bytes.notna()
    table["device"] = table.gpu.astype(object).where(~table.is_layer, given.device)
    return table
