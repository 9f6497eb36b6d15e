"""Match collectives across ranks, to tell waiting from transfer and to align clocks.

A collective ends at nearly the same moment on every rank. So the shortest duration is the
transfer, the rest of each rank's duration is waiting, and no common clock is needed for either.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from leverbook.traces.activity import KINDS
from leverbook.traces.collectives import UNKNOWN
from leverbook.traces.intervals import Intervals
from leverbook.traces.model import NS_PER_MS
from leverbook.traces.overview import stacked
from leverbook.traces.recording import Recording

# No rank leaves one of these before all have arrived.
_SYNCHRONIZING = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
# A send pairs with a receive on one peer that the trace does not name.
_UNMATCHABLE = ("send_recv",)
# To be named, a straggler must cost this share of the time, and be the latest in most steps.
MIN_STRAGGLER_SHARE = 0.05
MIN_STEPS_LATEST = 0.75
MIN_BLAME = 0.8
# Or in most of the steps that stand apart: this many or more, with so many times the waiting.
MIN_BAD_STEPS, BAD_STEP_FACTOR = 3, 5
# Ranks that wait less than this part of a collective's longest wait are late together.
LATE_TOGETHER = 0.1


def match_collectives(recording: Recording) -> pd.DataFrame:
    """Return every rank's collectives. Those found on all traced members share a `match` number.

    Matched rows have `transfer_ns` and `wait_ns`; the others have `match` -1 and no waiting.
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
    is_matched = matched["match"] >= 0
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


def lateness_table(recording: Recording, matched: pd.DataFrame) -> pd.DataFrame:
    """Return how long each rank waited, and its part of the blame for the others' waiting."""
    if matched.empty or not (matched["match"] >= 0).any():
        return pd.DataFrame()
    last = _last_arrivals(matched)
    table = pd.DataFrame({"waiting_share": waiting_shares(recording, matched)})
    table["host"] = pd.Series(
        {summary.rank: summary.host for summary in recording.shown}, dtype=object
    )
    blame = last.groupby("rank")["caused_ns"].sum() / max(last["caused_ns"].sum(), 1)
    table["blame"] = blame.reindex(table.index, fill_value=0.0)
    return (
        table.rename_axis("rank").reset_index().sort_values("blame", ascending=False, kind="stable")
    )


def _last_arrivals(matched: pd.DataFrame) -> pd.DataFrame:
    """Share each collective's waiting among the ranks that came last to it."""
    paired = matched[matched["match"] >= 0]
    waits = paired.groupby("match")["wait_ns"]
    longest_ns = waits.transform("max")
    is_last = paired["wait_ns"] <= LATE_TOGETHER * longest_ns
    caused_ns = waits.transform("sum") / is_last.groupby(paired["match"]).transform("sum")
    last = paired[["rank", "step"]].assign(caused_ns=caused_ns)
    if paired["group"].nunique() > 1:
        # A rank held up in one group is late to the next. The rank that never waits began it.
        in_step, in_group = (
            paired.groupby(keys)["wait_ns"].transform("sum")
            for keys in (["step", "rank"], ["step", "rank", "group"])
        )
        first_cause = paired.loc[in_step.groupby(paired["step"]).idxmin()].set_index("step")["rank"]
        was_held_up = in_step - in_group > longest_ns / 2
        last["rank"] = last["rank"].mask(was_held_up, last["step"].map(first_cause))
    return last[is_last]


@dataclass(frozen=True)
class Straggler:
    rank: int
    host: str | None
    # True when the host's ranks are late together, and `rank` is only the latest of them.
    whole_host: bool
    # Ranks of other hosts that are as late in the same steps. `blame` includes theirs.
    companions: tuple[int, ...]
    blame: float
    # The steps that it is late in, where the others have next to no waiting.
    only_in_steps: tuple[int, ...]
    # What it spends more time on than the other ranks do, and how much more in a step,
    # or in all if there are no steps.
    kind: str
    extra_ms: float
    culprit: str


def find_straggler(recording: Recording, matched: pd.DataFrame) -> Straggler | None:
    """Name the rank, the host or the few ranks that the others wait for step after step."""
    late = lateness_table(recording, matched)
    if late.empty or late["waiting_share"].mean() < MIN_STRAGGLER_SHARE:
        return None
    last = _last_arrivals(matched)
    caused = last.groupby(["step", "rank"])["caused_ns"].sum().unstack(fill_value=0)
    bad_steps = _bad_steps(caused.sum(axis=1))
    caused = caused.loc[list(bad_steps)] if bad_steps else caused
    rank = int(late["rank"].iloc[0])
    host = recording.rank(rank).host
    is_habitual = caused.gt(caused.max(axis=1) / 2, axis=0).mean() >= MIN_STEPS_LATEST
    suspects = {
        "rank": late["rank"] == rank,
        "host": late["host"].isin([host] if host else []),
        "several": late["rank"].isin(caused.columns[is_habitual]),
    }
    for unit, chosen in suspects.items():
        ranks, blame = late["rank"][chosen].tolist(), float(late["blame"][chosen].sum())
        in_steps = caused.reindex(columns=ranks).sum(axis=1) > caused.sum(axis=1) / 2
        is_few = rank in ranks and 2 * len(ranks) <= len(late)
        if is_few and blame >= MIN_BLAME and in_steps.mean() >= MIN_STEPS_LATEST:
            companions = tuple(sorted(set(ranks) - {rank})) if unit == "several" else ()
            doing = _doing(recording, rank, set(late["rank"][~chosen]))
            return Straggler(rank, host, unit == "host", companions, blame, bad_steps, *doing)
    return None


def _bad_steps(waiting_ns: pd.Series) -> tuple[int, ...]:
    """Return the steps that hold nearly all waiting, as when one rank logs every other step."""
    is_bad = waiting_ns > waiting_ns.max() / BAD_STEP_FACTOR
    bad, rest = waiting_ns[is_bad], waiting_ns[~is_bad]
    stand_apart = len(bad) >= MIN_BAD_STEPS and bad.min() > BAD_STEP_FACTOR * rest.max()
    return tuple(map(int, bad.index)) if stand_apart else ()


def _doing(recording: Recording, rank: int, peers: set[int]) -> tuple[str, float, str]:
    late = recording.rank(rank)
    others = [summary for summary in recording.shown if summary.rank in peers]
    kinds = [kind for kind in KINDS if kind != "communication"]
    steps = stacked([late, *others], "steps")
    if late.step_ms and (steady := steps[steps["role"] == "steady"])["rank"].nunique() > 1:
        spent = steady.groupby("rank")[kinds].mean()
    else:
        spent = pd.DataFrame({s.rank: s.time_ms for s in [late, *others]}).T[kinds]
        spent /= max(len(late.steps), 1)
    extra = spent.loc[rank] - spent.drop(index=rank).median()
    kind, extra_ms = str(extra.idxmax()), float(extra.max())
    # Every rank makes the same syncs: what differs is what this one does after them.
    if kind == "host_sync" and late.behind_syncs is not None:
        kind, *names = late.behind_syncs.iloc[0][["kind", "op", "frame"]]
        return kind, extra_ms, _place(names)
    table, keys, time = (
        ("work", ["op"], "gpu_ms")
        if kind in ("compute", "transfer")
        else ("idle", ["op", "frame"], "ms")
    )
    own, usual = (
        (rows := stacked(summaries, table))[rows["kind"] == kind].groupby(keys)[time].sum()
        / len(summaries)
        for summaries in ([late], others)
    )
    gaps = own.sub(usual, fill_value=0)
    return kind, extra_ms, _place(np.atleast_1d(gaps.idxmax()).tolist() if len(gaps) else [])


def _place(names: list[str]) -> str:
    return " at ".join(name.partition("#_")[0] for name in names if name)
