"""Project step time and memory for a table of runs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.planning.calibration import (
    FEWEST_OF_A_KIND,
    MODELS,
    Calibration,
    calibrate_on,
    disagree,
)
from leverbook.planning.clusters import Cluster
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
    table = complete(runs)
    usable = table[table.problem == ""]
    if len(table) and usable.empty:
        raise InputError(f"runs, row {runs.index[0]}: {table.problem[0]}; correct it.")
    measured = None
    if anchors is not None and not getattr(anchors, "empty", False):
        measured = read_measurements(anchors, "anchors")
        measured = measured[measured.problem == ""]
    parts = [estimate(rows, known) for rows, known in _calibrated(usable, measured)]
    result = pd.concat(parts) if parts else pd.DataFrame(columns=_RESULT, dtype=float)
    result = result.reindex(table.index)
    for name in ("fits", "anchored", "memory_anchored"):
        result[name] = result[name].eq(True)
    assumed = ("assumed " + table.assumed).where(table.assumed != "", "")
    result["note"] = table.problem.where(table.problem != "", assumed)
    return result.set_axis(runs.index)


def _calibrated(
    runs: pd.DataFrame, anchors: pd.DataFrame | None
) -> Iterator[tuple[pd.DataFrame, Calibration]]:
    """Group the runs by the calibration that they share.

    Where the anchors disagree, those that use the network as a run does are believed over the rest.
    """
    for (gpu, framework), rows in runs.groupby(["gpu", "framework"]):
        if anchors is None:
            yield rows, Calibration()
            continue
        overall, own = calibrate_on(anchors, gpu, framework), anchors[anchors.gpu == gpu]
        on_time, on_memory = (disagree(own, overall, f) for f in ("step_time_s", "peak_mem_gb"))
        for kind, part in rows.groupby(_kind(rows)):
            apart = overall
            if (on_time or on_memory) and FEWEST_OF_A_KIND <= (_kind(own) == kind).sum() < len(own):
                apart = calibrate_on(anchors[_kind(anchors) == kind], gpu, framework)
            time, memory = (apart if differ else overall for differ in (on_time, on_memory))
            yield part, time.with_memory_of(memory)


def _kind(rows: pd.DataFrame) -> pd.Series:
    """Number the runs by whether they have a pipeline, and whether tp leaves the node."""
    return (rows.pp > 1) + 2 * (rows.tp > rows.node_gpus)


_RESULT = [
    *("step_time_s", "memory_gb", "fits", "step_time_low_s", "step_time_high_s", "memory_high_gb"),
    *("anchored", "memory_anchored", "tokens_per_s_per_gpu", "mfu"),
]


def estimate(
    rows: pd.DataFrame, calibration: Calibration, seconds: np.ndarray | None = None
) -> pd.DataFrame:
    """Project complete, legal rows. `seconds` replaces the closed form with simulated steps."""
    r = Runs(rows)
    seconds = step_time(r, calibration.constants) if seconds is None else seconds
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
