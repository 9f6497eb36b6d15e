"""Which rank the others wait for, and what it does meanwhile."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from leverbook.traces.activity import KINDS
from leverbook.traces.overview import stacked
from leverbook.traces.ranks import waiting_shares
from leverbook.traces.recording import Recording

# To be named, a straggler must cost this share of the time, and be the latest in most steps.
MIN_STRAGGLER_SHARE = 0.05
MIN_STEPS_LATEST = 0.75
MIN_BLAME = 0.8
# Or in most of the steps that stand apart: this many or more, with so many times the waiting.
MIN_BAD_STEPS, BAD_STEP_FACTOR = 3, 5
# Ranks that wait less than this part of a collective's longest wait are late together.
LATE_TOGETHER = 0.1
# A pipeline stage is slow when it works this many times as long as the median of the others.
SLOW_STAGE_RATIO = 1.1
# One rank of a stage is slow by itself when it works this many times as long as the stage's median.
SLOW_WORKER_RATIO = 1.2


def lateness_table(recording: Recording, matched: pd.DataFrame) -> pd.DataFrame:
    """Return how long each rank waited, and its part of the blame for the others' waiting."""
    if matched.empty or not ((matched["match"] >= 0) | matched["in_pipeline"]).any():
        return pd.DataFrame()
    last = _busiest_stages(matched) if is_pipeline_bound(matched) else _last_arrivals(matched)
    table = pd.DataFrame({"waiting_share": waiting_shares(recording, matched)})
    table["host"] = pd.Series(
        {summary.rank: summary.host for summary in recording.shown}, dtype=object
    )
    blame = last.groupby("rank")["caused_ns"].sum() / max(last["caused_ns"].sum(), 1)
    table["blame"] = blame.reindex(table.index, fill_value=0.0)
    return (
        table.rename_axis("rank").reset_index().sort_values("blame", ascending=False, kind="stable")
    )


def is_pipeline_bound(matched: pd.DataFrame) -> bool:
    """Tell whether ranks wait longer in a pipeline's sends and receives than in collectives."""
    if matched.empty:
        return False
    return bool(2 * matched["wait_ns"][matched["in_pipeline"]].sum() > matched["wait_ns"].sum())


def _busiest_stages(matched: pd.DataFrame) -> pd.DataFrame:
    """In a pipeline every stage waits, and the one that sets the pace waits least."""
    waited = matched.groupby("rank")["wait_ns"].sum()
    return (waited.max() - waited).rename("caused_ns").reset_index()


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
    late_with: tuple[int, ...]
    blame: float
    # The steps that it is late in, where the others have next to no waiting.
    only_in_steps: tuple[int, ...]
    # What it spends more time on than the other ranks do, and how much more in a step,
    # or in all if there are no steps.
    kind: str
    extra_ms: float
    place: str
    # True for a pipeline stage that has more work than the others.
    is_stage: bool = False
    # In a pipeline, the ranks that run the same stage as `rank`.
    twins: tuple[int, ...] = ()
    # True where those ranks also take turns to be the slowest, as with uneven sequences.
    is_uneven: bool = False

    @property
    def in_pipeline(self) -> bool:
        return self.is_stage or bool(self.twins)

    # The released names of `late_with` and `place`.
    companions = property(lambda self: self.late_with)
    culprit = property(lambda self: self.place)


def find_straggler(recording: Recording, matched: pd.DataFrame) -> Straggler | None:
    """Name the rank, the host or the few ranks that the others wait for step after step."""
    late = lateness_table(recording, matched)
    if late.empty or late["waiting_share"].mean() < MIN_STRAGGLER_SHARE:
        return None
    if matched["in_pipeline"].any() and (slow := _slow_in_pipeline(recording, matched, late)):
        return slow
    if is_pipeline_bound(matched):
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
            late_with = tuple(sorted(set(ranks) - {rank})) if unit == "several" else ()
            doing = _doing(recording, rank, set(late["rank"][~chosen]))
            return Straggler(rank, host, unit == "host", late_with, blame, bad_steps, *doing)
    return None


def _slow_in_pipeline(
    recording: Recording, matched: pd.DataFrame, late: pd.DataFrame
) -> Straggler | None:
    """A rank that is slow beside the rest of its stage is a slow worker. Else the stage is long."""
    table = late.set_index("rank")
    working = 1 - table["waiting_share"]
    rank = int(working.idxmax())
    twins = _same_stage(matched, rank) & set(working.index) - {rank}
    is_worker = bool(twins) and working[rank] >= SLOW_WORKER_RATIO * working[list(twins)].median()
    is_slow = working * SLOW_STAGE_RATIO**0.5 >= working[rank]
    if not is_worker:
        is_slow |= working.index.isin(twins)
    if (
        2 * is_slow.sum() > len(late)
        or working[is_slow].median() < SLOW_STAGE_RATIO * working[~is_slow].median()
    ):
        return None
    slow = set(working.index[is_slow])
    peers = twins - slow if is_worker else set(table.index) - slow
    doing = _doing(recording, rank, peers)
    return Straggler(
        rank,
        recording.rank(rank).host,
        False,
        tuple(sorted(slow - {rank})),
        float(table["blame"][is_slow].sum()),
        (),
        *doing,
        is_stage=not is_worker,
        twins=tuple(sorted(twins)),
        is_uneven=not is_worker and _is_uneven(recording, twins | {rank}),
    )


def _same_stage(matched: pd.DataFrame, rank: int) -> set[int]:
    """Return the members of the rank's groups that have no two members in one pipeline."""
    pipeline_of = matched[matched["in_pipeline"]].groupby("rank")["group"].first()
    members = matched[matched["match"] >= 0].groupby("group")["rank"].unique()
    return {
        int(member)
        for ranks in members
        if rank in ranks and pipeline_of.reindex(ranks).is_unique
        for member in ranks
    }


def _is_uneven(recording: Recording, ranks: set[int]) -> bool:
    steps = stacked([recording.rank(rank) for rank in sorted(ranks)], "steps")
    compute = steps.groupby("step")["compute"]
    return bool((compute.max() / compute.mean()).median() >= SLOW_STAGE_RATIO)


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
