"""A job's tables: each rank's, averaged over the ranks."""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.traces.activity import KINDS
from leverbook.traces.recording import Recording
from leverbook.traces.roofline import with_rates
from leverbook.traces.summary import Summary

TIMELINE_FIGURES = ("span", "busy", "compute", "exposed_comm", "exposed_memcpy", "idle")


def stacked(summaries: list[Summary], table: str) -> pd.DataFrame:
    """Return one table of every summary, with a `rank` column."""
    tables = [getattr(summary, table) for summary in summaries]
    ranks = np.repeat([summary.rank for summary in summaries], [len(t) for t in tables])
    return pd.concat(tables, ignore_index=True).assign(rank=ranks) if tables else pd.DataFrame()


def _averaged(
    recording: Recording, table: str, keys: list[str], figures: list[str]
) -> pd.DataFrame:
    ranks = recording.shown
    if not ranks:
        return pd.DataFrame(columns=[*keys, *figures])
    totals = stacked(ranks, table).groupby(keys, sort=False, dropna=False)[figures].sum()
    return (totals / len(ranks)).sort_values(figures[0], ascending=False).reset_index()


def rank_table(recording: Recording) -> pd.DataFrame:
    """Return each rank's timeline in ms, and its time by kind as shares."""
    rows = [
        {
            "rank": summary.rank,
            "host": summary.host,
            "step_ms": summary.step_ms,
            **(
                {}
                if summary.timeline is None
                else {f"{k}_ms": v for k, v in summary.timeline.items()}
            ),
            **{kind: summary.time_ms[kind] / summary.window_ms for kind in KINDS},
        }
        for summary in recording.shown
    ]
    return pd.DataFrame(rows)


def step_table(recording: Recording) -> pd.DataFrame:
    """Return each step's time by kind in ms, as the mean of the ranks, and their range."""
    steps = stacked(recording.shown, "steps")
    if steps.empty:
        return steps
    grouped = steps.groupby("step")
    table = grouped[["step_ms", "host_ms", *KINDS]].mean()
    table.insert(
        0,
        "role",
        steps.value_counts(["step", "role"]).reset_index().groupby("step")["role"].first(),
    )
    return table.assign(
        fastest_ms=grouped["step_ms"].min(), slowest_ms=grouped["step_ms"].max()
    ).reset_index()


def idle_table(recording: Recording) -> pd.DataFrame:
    """Return idle time by kind, op and Python frame."""
    return _with_share(
        recording, _averaged(recording, "idle", ["kind", "op", "frame"], ["ms"]), "ms"
    )


def work_table(recording: Recording) -> pd.DataFrame:
    """Return time by category, op, shape and kernel."""
    keys = ["category", "op", "shape", "kernel"]
    return _averaged(recording, "work", keys, ["gpu_ms", "calls", "kernel_ms", "launches"])


def work_by(work: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """Total a work table by some of its keys, largest first.

    Kernels count their whole length. Ops count the union of a call's kernels, and leave
    communication out.
    """
    time, count = ("kernel_ms", "launches") if "kernel" in keys else ("gpu_ms", "calls")
    rows = (
        work[work["category"] != "Communication"] if "op" in keys and "kernel" not in keys else work
    )
    if "kernel" in keys:
        rows = rows[rows["kernel"] != ""]
    table = rows.groupby(list(keys), sort=False).agg(ms=(time, "sum"), calls=(count, "sum"))
    table["share"] = table["ms"] / table["ms"].sum()
    table["mean_us"] = table["ms"] * 1e3 / table["calls"].where(table["calls"] > 0)
    return table.sort_values("ms", ascending=False).reset_index()


def roofline_table(recording: Recording) -> pd.DataFrame:
    """Return each modelled op and shape with its rates, and its time beyond the roofline."""
    keys = [
        "op",
        "shape",
        "family",
        "dtype",
        "bound",
        "flops_per_call",
        "bytes_per_call",
        "peak_tflops",
    ]
    table = with_rates(
        _averaged(recording, "roofline", keys, ["gpu_ms", "calls", "roofline_ms", "excess_ms"])
    )
    table.loc[table["bound"].isna(), ["roofline_ms", "excess_ms"]] = np.nan
    return _with_share(
        recording, table.assign(efficiency=table["roofline_ms"] / table["gpu_ms"]), "excess_ms"
    )


def event_table(recording: Recording) -> pd.DataFrame:
    """Return how many GPU events of all ranks could be traced how far."""
    events = stacked(recording.summaries, "events")
    return (
        events.groupby("origin", sort=False)[["events", "gpu_ms"]].sum().reset_index()
        if len(events)
        else events
    )


def path_table(recording: Recording) -> pd.DataFrame:
    """Return a step's critical path by kind, and the replayed saving from removing each."""
    paths = stacked(recording.judged, "critical_path")
    return (
        paths.groupby("kind", sort=False)[["path_ms", "saving"]].mean().reset_index()
        if len(paths)
        else paths
    )


def launch_figures(recording: Recording) -> dict[str, float]:
    return pd.DataFrame([summary.launches for summary in recording.shown]).mean().to_dict()


def matrix_tflops(recording: Recording) -> float | None:
    """Return the matrix FLOP/s of one GPU over its steps; None unless nearly all are modelled."""
    rates = []
    for summary in recording.judged if recording.has_gpu else []:
        work, modelled = summary.work, summary.roofline
        modelled = modelled[modelled["family"].isin(["gemm", "convolution", "attention"])]
        is_matrix = work["category"].isin(["GEMM", "Convolution", "Attention"])
        # Work launched before the recording has no shapes, but it is not in the steps either.
        counted = is_matrix & (work["step_ms"] > 0)
        in_steps = work[counted].groupby(["op", "shape"])[["step_ms", "own_ms"]].sum()
        known = modelled.assign(flops=modelled["flops_per_call"] * modelled["calls"].astype(float))
        in_steps["flops"] = known.groupby(["op", "shape"])["flops"].sum()
        if in_steps.empty or in_steps.dropna()["step_ms"].sum() < 0.95 * in_steps["step_ms"].sum():
            return None
        flops = (in_steps["flops"] * in_steps["step_ms"] / in_steps["own_ms"]).sum()
        rates.append(flops / (summary.step_ms or summary.window_ms) / 1e9)
    return float(np.mean(rates)) if rates else None


def _with_share(recording: Recording, table: pd.DataFrame, column: str) -> pd.DataFrame:
    windows = [summary.window_ms for summary in recording.shown]
    return table.assign(share=table[column] / (np.mean(windows) if windows else np.nan))
