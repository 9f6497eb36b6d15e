"""A job's tables: each rank's, averaged over the ranks."""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.schema import suggest
from leverbook.traces.activity import KINDS
from leverbook.traces.call_sites import NO_LAUNCH
from leverbook.traces.recording import Recording
from leverbook.traces.roofline import with_rates
from leverbook.traces.summary import Summary

PLACES = ("phase", "annotation", "module")
# The critical path needs a rank's whole trace again, so a few ranks stand for all.
_PATH_RANKS = 5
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
    figures = ["gpu_ms", "calls", "kernel_ms", "launches", "shared_ms"]
    return _averaged(recording, "work", keys, figures)


def breakdown(recording: Recording, key: str) -> pd.DataFrame:
    """Return the time of all work by `phase`, `annotation` or `module`, largest first.

    `ms` is a mean over the ranks, for the whole trace. Work outside any has "" for its key,
    and work whose launch was not recorded has `NO_LAUNCH`.
    """
    if key not in PLACES:
        raise InputError(f"Time cannot be broken down by '{key}'; {suggest(key, PLACES)}")
    work = _averaged(recording, "work", [key, "op"], ["shared_ms", "launches"])
    places = work[key].mask(work["op"] == NO_LAUNCH, NO_LAUNCH)
    table = work.groupby(places).agg(ms=("shared_ms", "sum"), launches=("launches", "sum"))
    table = table.sort_values("ms", ascending=False).reset_index()
    return table.assign(share=table["ms"] / table["ms"].sum())


def kernel_table(recording: Recording) -> pd.DataFrame:
    """Return each kernel with its op, shape, module and phase, and how near its roofline it is."""
    keys = ["kernel", "op", "shape", "module", "phase", "category", "family", "bound"]
    if not recording.shown:
        return pd.DataFrame(columns=[*keys, "ms", "share", "launches", "mean_us", "efficiency"])
    work = stacked(recording.shown, "work")
    work["least_ms"] = work["efficiency"] * work["shared_ms"]
    figures = ["kernel_ms", "shared_ms", "launches", "least_ms"]
    totals = work.groupby(keys, sort=False)[figures].sum(min_count=1) / len(recording.shown)
    table = {
        "ms": totals["kernel_ms"],
        "share": totals["shared_ms"] / totals["shared_ms"].sum(),
        "launches": totals["launches"],
        "mean_us": totals["kernel_ms"] * 1e3 / totals["launches"].where(totals["launches"] > 0),
        "efficiency": totals["least_ms"] / totals["shared_ms"],
    }
    return pd.DataFrame(table).sort_values("ms", ascending=False).reset_index()


def modelled_share(recording: Recording) -> float | None:
    """Return the fraction of compute-kernel time that has a FLOP or byte model, if any ran."""
    ranks = [summary for summary in recording.shown if summary.modelled_share is not None]
    weights = [s.work["kernel_ms"][s.work["kind"] == "compute"].sum() for s in ranks]
    return float(np.average([s.modelled_share for s in ranks], weights=weights)) if ranks else None


def work_by(work: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """Total a work table by some of its keys, largest first.

    Kernels count their whole length. Ops count the union of a call's kernels, and leave
    communication out. A `share` divides time evenly among the kernels that run at once.
    """
    time, count = ("kernel_ms", "launches") if "kernel" in keys else ("gpu_ms", "calls")
    rows = (
        work[work["category"] != "Communication"] if "op" in keys and "kernel" not in keys else work
    )
    if "kernel" in keys:
        rows = rows[rows["kernel"] != ""]
    table = rows.groupby(list(keys), sort=False).agg(ms=(time, "sum"), calls=(count, "sum"))
    shared = rows.groupby(list(keys), sort=False)[
        "shared_ms" if "shared_ms" in rows else time
    ].sum()
    table["share"] = shared / shared.sum()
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
    figures = ["gpu_ms", "calls", "shared_ms", "roofline_ms", "excess_ms"]
    table = with_rates(_averaged(recording, "roofline", keys, figures))
    table.loc[table["bound"].isna(), ["roofline_ms", "excess_ms"]] = np.nan
    return _with_share(
        recording, table.assign(efficiency=table["roofline_ms"] / table["shared_ms"]), "excess_ms"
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
    judged = recording.judged
    paths = stacked(judged[:: len(judged) // _PATH_RANKS + 1], "critical_path")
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
        if (flops := summary.matrix_flops()) is None:
            return None
        rates.append(flops.sum() / (summary.step_ms or summary.window_ms) / 1e9)
    return float(np.mean(rates)) if rates else None


def _with_share(recording: Recording, table: pd.DataFrame, column: str) -> pd.DataFrame:
    windows = [summary.window_ms for summary in recording.shown]
    return table.assign(share=table[column] / (np.mean(windows) if windows else np.nan))
