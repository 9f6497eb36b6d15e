"""An event simulation of one step of a pipeline."""

from __future__ import annotations

import heapq
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pandas as pd

from leverbook.planning.layouts import SPLIT_SCHEDULES
from leverbook.planning.schedules import BACKWARD, FORWARD, WEIGHT, Pass, pass_orders

PASS_NAMES = ("forward", "backward", "weight gradient")
MAX_PASSES_TRIED_THRICE = 7000
_NEVER = float("inf")


@dataclass(frozen=True)
class Timeline:
    """Each stage's passes in the order that they ran, with their starts and ends."""

    stages: list[list[tuple[Pass, float, float]]]

    @property
    def seconds(self) -> float:
        return max(events[-1][2] for events in self.stages)

    def table(self) -> pd.DataFrame:
        rows = [
            (stage, PASS_NAMES[step.kind], step.chunk, step.microbatch, start, end)
            for stage, events in enumerate(self.stages)
            for step, start, end in events
        ]
        columns = ["stage", "pass", "chunk", "microbatch", "start_s", "end_s"]
        return pd.DataFrame(rows, columns=columns)


def simulate_pipeline(
    schedule: str, pp: int, microbatches: int, passes: np.ndarray, send_s: float = 0.0
) -> Timeline:
    """Each row of `passes` is a chunk's forward, input-gradient and weight-gradient time."""
    orders = pass_orders(schedule, pp, len(passes) // pp, microbatches)
    if schedule not in SPLIT_SCHEDULES:
        joined = [(forward, backward + weight) for forward, backward, weight in passes.tolist()]
        return _run(orders, joined, send_s, None)
    # These schedules are drawn up for the times at hand. Filling gaps with whatever is ready
    # mostly helps, but it can delay a pass that others wait for, so the best of a few ways is kept.
    tried = (None, 0.0, 0.5) if sum(map(len, orders)) <= MAX_PASSES_TRIED_THRICE else (None, 0.5)
    ways = (_run(orders, passes.tolist(), send_s, patience) for patience in tried)
    return min(ways, key=lambda timeline: timeline.seconds)


def most_held(order: Sequence[Pass]) -> int:
    """Return the most chunks whose activations a stage holds at once."""
    last = max(step.kind for step in order)
    return max(accumulate((step.kind == FORWARD) - (step.kind == last) for step in order))


class _Stage:
    """The passes that a stage has yet to run."""

    def __init__(self, order: list[Pass], limit: int, is_fixed: bool) -> None:
        self.passes = deque(step for step in order if is_fixed or step.kind != WEIGHT)
        self.weights: deque[Pass] = deque()
        self.limit, self.is_fixed = limit, is_fixed
        self.awaiting_backward = 0
        self.left = Counter(step[:2] for step in self.passes)

    def choices(self) -> list[Pass]:
        """List what may run next within the memory limit, the schedule's own choice first."""
        if self.is_fixed:
            return [self.passes[0]] if self.passes else []
        has_room = self.awaiting_backward + len(self.weights) < self.limit
        choices, seen = [], set()
        held = most = self.awaiting_backward
        for step in self.passes:
            if step[:2] not in seen:
                seen.add(step[:2])
                # A forward pass may jump the queue only if those that it passes keep their room.
                if step.kind == BACKWARD or (has_room and most < self.limit):
                    choices.append(step)
                if len(seen) == len(self.left):
                    break
            held += 1 if step.kind == FORWARD else -1
            most = max(most, held)
        return choices

    def take(self, step: Pass) -> None:
        if step.kind == WEIGHT and not self.is_fixed:
            self.weights.popleft()
            return
        self.passes.remove(step)
        self.left[step[:2]] -= 1
        if not self.left[step[:2]]:
            del self.left[step[:2]]
        self.awaiting_backward += 1 if step.kind == FORWARD else -1
        if step.kind == BACKWARD and not self.is_fixed:
            self.weights.append(step._replace(kind=WEIGHT))


def _run(
    orders: list[list[Pass]],
    seconds: Sequence[Sequence[float]],
    send_s: float,
    patience: float | None,
) -> Timeline:
    """Run the passes in order or, given `patience`, as they become ready.

    A stage then fills a gap with a weight gradient, unless the gap is under that share of it.
    """
    limit = max(map(most_held, orders))
    stages = [_Stage(order, limit, patience is None) for order in orders]
    home = {step.chunk: stage for stage, order in enumerate(orders) for step in order}
    events: list[list[tuple[Pass, float, float]]] = [[] for _ in orders]
    ready = {step: 0.0 for step in orders[0] if step[:2] == (FORWARD, 0)}
    wakeups = [(0.0, 0)]
    while wakeups:
        now, number = heapq.heappop(wakeups)
        stage = stages[number]
        if events[number] and events[number][-1][2] > now:
            continue
        starts = [(max(now, ready.get(step, _NEVER)), step) for step in stage.choices()]
        start, step = min(starts, key=lambda choice: choice[0], default=(_NEVER, None))
        if (
            stage.weights
            and start - now > (patience or 0) * seconds[stage.weights[0].chunk][WEIGHT]
        ):
            start, step = now, stage.weights[0]
        if step is None or start > now:
            continue
        stage.take(step)
        end = now + seconds[step.chunk][step.kind]
        events[number].append((step, now, end))
        heapq.heappush(wakeups, (end, number))
        for follower in _followers(step, len(seconds)):
            ready[follower] = end + send_s * (home[follower.chunk] != number)
            if home[follower.chunk] != number:
                heapq.heappush(wakeups, (ready[follower], home[follower.chunk]))
    assert list(map(len, events)) == list(map(len, orders)), "the schedule deadlocked"
    return Timeline(events)


def _followers(step: Pass, chunks: int) -> list[Pass]:
    kind, chunk, microbatch = step
    if kind == FORWARD:
        is_last = chunk == chunks - 1
        return [
            Pass(BACKWARD, chunk, microbatch) if is_last else Pass(FORWARD, chunk + 1, microbatch)
        ]
    if kind == WEIGHT:
        return []
    earlier = [Pass(BACKWARD, chunk - 1, microbatch)] if chunk else []
    return [Pass(WEIGHT, chunk, microbatch), *earlier]
