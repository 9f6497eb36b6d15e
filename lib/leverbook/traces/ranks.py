"""Match collectives across ranks, to tell waiting from transfer and to align clocks.

A collective ends at nearly the same moment on every rank. So the shortest duration is the
transfer, the rest of each rank's duration is waiting, and no common clock is needed for either.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.traces.collectives import UNKNOWN
from leverbook.traces.intervals import Intervals
from leverbook.traces.model import NS_PER_MS
from leverbook.traces.overview import stacked
from leverbook.traces.recording import Recording

# No rank leaves one of these before all have arrived.
_SYNCHRONIZING = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
# A send pairs with a receive on one peer that the trace does not name.
_UNMATCHABLE = ("send_recv",)


def match_collectives(recording: Recording) -> pd.DataFrame:
    """Return every rank's collectives. Those found on all traced members share a `match` number.

    Matched rows have `transfer_ns` and `wait_ns`; the others have `match` -1. Of those, only a
    pipeline's sends and receives have waiting: what they take beyond the rank's fastest one of
    that size, at which the peer was ready.
    """
    table = stacked(recording.shown, "collectives")
    if table.empty:
        return table
    # Sizes tell buckets apart, except where each rank's may differ.
    same_size = table["bytes"].where(table["collective"].isin(["all_reduce", "broadcast"]), -1)
    series = table.groupby(["group", "step", "collective", same_size], dropna=False).ngroup()
    turn = table.groupby([series, table["rank"]]).cumcount()
    counts = table.groupby([series.rename("series"), "rank"]).size().groupby("series")
    traced = table.groupby("group")["rank"].transform("nunique")
    # Outside the steps, or unnamed, the same turn on two ranks need not be the same collective.
    has_steps = any(len(summary.steps) for summary in recording.shown)
    is_matched = (
        series.map(counts.min() == counts.max())
        & (series.map(counts.size()) == traced)
        & (traced > 1)
        & ~table["collective"].isin(_UNMATCHABLE)
        & ((table["step"] >= 0) | (not has_steps) & (table["collective"] != UNKNOWN))
    )
    table["match"] = table.groupby([series, turn]).ngroup().where(is_matched, -1)
    length = table["end_ns"] - table["start_ns"]
    table["transfer_ns"] = length.groupby(table["match"]).transform("min").where(is_matched, length)
    in_pipeline = table["collective"].isin(_UNMATCHABLE) & table["bytes"].notna()
    table["in_pipeline"] = in_pipeline & (table["rank"][in_pipeline].nunique() > 1)
    if table["in_pipeline"].any():
        fastest = length[in_pipeline].groupby([table["rank"], table["bytes"]]).transform("min")
        table.loc[in_pipeline, "transfer_ns"] = fastest
    table["wait_ns"] = length - table["transfer_ns"]
    return table


def waiting_shares(recording: Recording, matched: pd.DataFrame) -> pd.Series:
    """Return, by rank, the share of time in which it did nothing but wait for another rank."""
    shares = dict.fromkeys((summary.rank for summary in recording.shown), 0.0)
    if len(matched):
        start, wait = matched["start_ns"].to_numpy(), matched["wait_ns"].to_numpy()
        rows_of = matched.groupby("rank").indices
        for summary in recording.shown:
            rows = rows_of.get(summary.rank, [])
            waiting = (
                Intervals.covering(start[rows], start[rows] + wait[rows]) & summary.exposed_comm
            )
            shares[summary.rank] = waiting.total / NS_PER_MS / summary.window_ms
    return pd.Series(shares, dtype=float)


def clock_offsets(recording: Recording, matched: pd.DataFrame) -> pd.DataFrame:
    """Return how far each rank's clock is ahead of the first's, from the ends of collectives."""
    ranks = recording.shown
    if len(ranks) < 2 or matched.empty:
        return pd.DataFrame(columns=["rank", "host", "offset_ms", "spread_ms"])
    origins = pd.Series({summary.rank: summary.origin_ns - ranks[0].origin_ns for summary in ranks})
    ends = matched[(matched["match"] >= 0) & matched["collective"].isin([*_SYNCHRONIZING, UNKNOWN])]
    # Relative to each rank's own origin, so that floats keep their nanoseconds.
    shift, spread = pd.Series({ranks[0].rank: 0.0}), pd.Series({ranks[0].rank: 0.0})
    # Ranks that share no group with the first are reached through those that do.
    while True:
        agreed = (
            (ends["end_ns"] - ends["rank"].map(shift)).groupby(ends["match"]).transform("median")
        )
        is_new = agreed.notna() & ~ends["rank"].isin(shift.index)
        if not is_new.any():
            break
        by_rank = (ends["end_ns"] - agreed)[is_new].groupby(ends["rank"])
        shift = pd.concat([shift, by_rank.median()])
        spread = pd.concat([spread, (by_rank.quantile(0.75) - by_rank.quantile(0.25)) / 2])
    hosts = pd.Series({summary.rank: summary.host for summary in ranks}, dtype=object)
    table = {
        "host": hosts,
        "offset_ms": (shift + origins) / NS_PER_MS,
        "spread_ms": spread / NS_PER_MS,
    }
    return pd.DataFrame(table).rename_axis("rank").reset_index()


def collective_table(recording: Recording, matched: pd.DataFrame) -> pd.DataFrame:
    """Total the collectives by type, size and reach, as the mean of the ranks."""
    if matched.empty:
        return matched
    hosts = matched["rank"].map({summary.rank: summary.host for summary in recording.shown})
    by_group = hosts.groupby(matched["group"])
    all_traced = matched["rank"].where(hosts.notna()).groupby(matched["group"]).transform("nunique")
    reach = np.select(
        [by_group.transform("nunique") > 1, all_traced >= matched["group_size"]],
        ["between nodes", "within a node"],
        "",
    )
    is_matched = (matched["match"] >= 0) | matched["in_pipeline"]
    table = (
        matched.assign(
            reach=reach, total_ns=matched["end_ns"] - matched["start_ns"], matched=is_matched
        )
        .groupby(["collective", "bytes", "group_size", "reach"], dropna=False)
        .agg(
            calls=("rank", "size"),
            matched=("matched", "any"),
            **{
                f"{part}_ms": (f"{part}_ns", "sum")
                for part in ("total", "hidden", "wait", "transfer")
            },
        )
        .reset_index()
    )
    times = ["total_ms", "hidden_ms", "wait_ms", "transfer_ms"]
    table[times] /= NS_PER_MS
    table["algorithm_gb_per_s"] = table["bytes"] * table["calls"] / table["transfer_ms"] / 1e6
    table["bus_gb_per_s"] = table["algorithm_gb_per_s"] * _bus_factor(table)
    table[["calls", *times]] /= len(recording.shown)
    table["overlap"] = table["hidden_ms"] / table["total_ms"]
    table.loc[~table.pop("matched"), ["wait_ms", "transfer_ms"]] = np.nan
    table["mib"] = table["bytes"] / 2**20
    return table.sort_values("total_ms", ascending=False, ignore_index=True)


def _bus_factor(table: pd.DataFrame) -> np.ndarray:
    """The factors that the NCCL benchmarks use, which make sizes of group comparable."""
    others = 1 - 1 / table["group_size"]
    name = table["collective"]
    return np.select([name == "all_reduce", name.isin(_SYNCHRONIZING)], [2 * others, others], 1.0)
