"""Choose the ranks and steps of a job to replay, and join the ranks at their collectives."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from leverbook.traces.critical import path_by_kind
from leverbook.traces.messages import pair_messages
from leverbook.traces.model import NS_PER_MS
from leverbook.traces.ranks import clock_offsets
from leverbook.traces.recording import Recording
from leverbook.traces.replay import MAX_REPLAYED_EVENTS, Replay, steady_run
from leverbook.traces.replayed_rank import ReplayedRank
from leverbook.traces.step_graph import Change
from leverbook.traces.stragglers import (
    MIN_STRAGGLER_SHARE,
    find_straggler,
    lateness_table,
)
from leverbook.traces.summary import Summary

# A few ranks stand for all. More are replayed, while their steps stay small, where it matters
# which rank is the slowest at each moment: in a pipeline, and where ranks take turns to be late.
_FEW_RANKS, _TURN_TAKING_RANKS, _PIPELINE_STAGES = 4, 16, 16
MAX_REPLAYED_RANKS = 64
_COLLECTIVE_COLUMNS = ["collective", "bytes", "group_size", "start_ns", "end_ns", "match"]


class ReplayedJob:
    """A few steady steps of a job, ready to be timed again with any change.

    The latest ranks and some typical ones stand for all, as the stages of one pipeline do.
    `positions` picks rows of the table of steps in place of the steady ones.
    """

    def __init__(
        self, recording: Recording, matched: pd.DataFrame, positions: np.ndarray | None = None
    ) -> None:
        self.recording, self.matched = recording, matched
        self.straggler = find_straggler(recording, matched)
        self.is_pipeline = bool(len(matched) and matched["in_pipeline"].any())
        summaries = self._choose_ranks()
        steps = _choose_steps(summaries) if positions is None else [positions] * len(summaries)
        self.ranks = [
            ReplayedRank(summary, own, self._collectives_of(summary))
            for summary, own in zip(summaries, steps, strict=False)
        ]
        joined = [*self._matches(), *self._pairs()] if len(self.ranks) > 1 else []
        self.replay = Replay([rank.graph for rank in self.ranks], joined) if self.ranks else None

    def __bool__(self) -> bool:
        return bool(self.ranks)

    @property
    def has_steps(self) -> bool:
        return bool(self.ranks and len(self.ranks[0].graph.window.steps))

    @property
    def recorded_ms(self) -> float:
        """The mean of the replayed steps as they were recorded, or the whole trace's length."""
        return float(np.mean([rank.step_ms(rank.window.total) for rank in self.ranks]))

    def step_ms(self, *changes: Sequence[Change]) -> np.ndarray:
        """Return each step's time with all of `changes`; each has a change for every rank."""
        if self.replay is None:
            return np.zeros(0)
        return self.replay.step_ms([sum(own, Change()) for own in zip(*changes, strict=True)])

    @cached_property
    def even_work(self) -> list[np.ndarray]:
        """For each rank, the part of its length that each task keeps when all work is even.

        Like kernels take their mean time, and then every rank takes the mean of the ranks.
        """
        keys = ("op", "kernel", "phase")
        kernels = pd.concat(
            pd.DataFrame({key: rank.column(key) for key in keys}).assign(
                ns=rank.graph.length * rank.is_compute, number=number
            )[rank.is_compute]
            for number, rank in enumerate(self.ranks)
        )
        even = kernels.groupby(list(keys))["ns"].transform("mean").to_numpy()
        totals = np.bincount(kernels["number"], even, len(self.ranks))
        parts = []
        for number, rank in enumerate(self.ranks):
            own = even[kernels["number"] == number] * totals.mean() / max(totals[number], 1)
            parts.append(kept := np.ones(len(rank.graph)))
            kept[rank.is_compute] = own / np.maximum(rank.graph.length[rank.is_compute], 1)
        return parts

    def critical_path(self) -> pd.DataFrame:
        """Return a step's critical path by `kind`, in `path_ms`, as the mean of the ranks."""
        on_gpus = [rank for rank in self.ranks if rank.has_gpu and (rank.graph.call >= 0).any()]
        paths = pd.DataFrame([path_by_kind(rank.trace, rank.graph) for rank in on_gpus]).mean()
        return pd.DataFrame({"kind": paths.index, "path_ms": paths.to_numpy()})

    def _choose_ranks(self) -> list[Summary]:
        judged = {summary.rank: summary for summary in self.recording.judged}
        late = lateness_table(self.recording, self.matched) if judged else pd.DataFrame()
        if late.empty:
            by_pace = sorted(judged.values(), key=lambda s: s.step_ms or s.window_ms)
            return by_pace[len(by_pace) // 2 :][:1]
        ranks = [rank for rank in late["rank"].tolist() if rank in judged]
        room = int(MAX_REPLAYED_EVENTS // _events_a_step([judged[ranks[0]]]))
        if self.is_pipeline and len(ranks) <= min(room, MAX_REPLAYED_RANKS):
            chosen = ranks
        elif self.is_pipeline:
            sent = self.matched[self.matched["in_pipeline"]]
            own_groups = sent["group"][sent["rank"] == ranks[0]]
            stages = set(sent["rank"][sent["group"].isin(own_groups)]) | {ranks[0]}
            chosen = sorted(stages, key=lambda rank: abs(rank - ranks[0]))[:_PIPELINE_STAGES]
        else:
            take_turns = not self.straggler and late["waiting_share"].mean() >= MIN_STRAGGLER_SHARE
            count = np.clip(room * take_turns, _FEW_RANKS, _TURN_TAKING_RANKS)
            spread = np.linspace(0, len(ranks) - 1, count).round().astype(int)
            chosen = [ranks[position] for position in set(spread.tolist())]
        return [judged[rank] for rank in sorted(chosen)]

    def _collectives_of(self, summary: Summary) -> pd.DataFrame:
        if self.matched.empty:
            columns = [*_COLLECTIVE_COLUMNS, "transfer_ns", "wait_ns", "hidden_ns"]
            return pd.DataFrame(np.zeros((0, len(columns)), np.int64), columns=columns).assign(
                in_pipeline=False
            )
        return self.matched[self.matched["rank"] == summary.rank]

    def _matches(self) -> list[list[tuple[int, int]]]:
        members: dict[int, list[tuple[int, int]]] = {}
        for number, rank in enumerate(self.ranks):
            for task, match in zip(rank.collectives.index, rank.collectives["match"], strict=True):
                members.setdefault(match, []).append((number, int(task)))
        return [tasks for match, tasks in members.items() if match >= 0 and len(tasks) > 1]

    def _pairs(self) -> list[list[tuple[int, int]]]:
        if not self.is_pipeline:
            return []
        ahead_ms = clock_offsets(self.recording, self.matched).set_index("rank")["offset_ms"]
        tables = []
        for rank in self.ranks:
            shift = rank.summary.origin_ns - self.ranks[0].summary.origin_ns
            shift -= np.nan_to_num(ahead_ms.get(rank.summary.rank, 0)) * NS_PER_MS
            sent = rank.collectives[rank.collectives["in_pipeline"]]
            tables.append(sent.assign(end_ns=sent["end_ns"] + shift))
        return pair_messages(tables)


def _events_a_step(summaries: list[Summary]) -> float:
    events = sum(s.work["launches" if s.timeline is not None else "calls"].sum() for s in summaries)
    return max(events / max(len(summaries[0].steps), 1), 1)


def _choose_steps(summaries: list[Summary]) -> list[np.ndarray]:
    """Return each rank's positions of the same steady steps; of none, if they share none."""
    if not summaries:
        return []
    tables = [summary.steps for summary in summaries]
    shared = set.intersection(*(set(t["step"][t["role"] == "steady"]) for t in tables))
    first = tables[0]
    usable = (first["step"].isin(shared) & (first["role"] == "steady")).to_numpy()
    positions = steady_run(first, usable, _events_a_step(summaries))
    numbers = first["step"].to_numpy()[positions]
    others = [np.flatnonzero(table["step"].isin(numbers)) for table in tables[1:]]
    is_aligned = all(len(own) == len(positions) for own in others)
    if is_aligned and (len(positions) or not (first["role"] == "steady").any()):
        return [positions, *others]
    return _choose_steps(summaries[:1])
