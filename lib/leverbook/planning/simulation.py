"""An event simulation of one step of a pipeline."""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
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

Ready = dict[tuple[int, int, int], float]
Seconds = Sequence[Sequence[float]]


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
        return _in_order(orders, joined, send_s)
    # These schedules are drawn up for the times at hand. Filling gaps with whatever is ready
    # mostly helps, but it can delay a pass that others wait for, so the best of a few ways is kept.
    tried = (0.0, 0.5) if sum(map(len, orders)) <= MAX_PASSES_TRIED_THRICE else (0.5,)
    seconds = passes.tolist()
    ways = [_in_order(orders, seconds, send_s)]
    ways += [_as_ready(orders, seconds, send_s, patience) for patience in tried]
    return min(ways, key=lambda timeline: timeline.seconds)


def most_held(order: Sequence[Pass]) -> int:
    """Return the most chunks whose activations a stage holds at once."""
    last = max(step.kind for step in order)
    return max(accumulate((step.kind == FORWARD) - (step.kind == last) for step in order))


class _Stage:
    """The passes that a stage has yet to run, in one queue for each kind and chunk."""

    def __init__(self, order: list[Pass], limit: int) -> None:
        self.passes = deque(step for step in order if step.kind != WEIGHT)
        self.weights: deque[Pass] = deque()
        self.limit, self.awaiting_backward = limit, 0
        self.queues: dict[tuple[int, ...], deque[tuple[int, Pass]]] = defaultdict(deque)
        for place, step in enumerate(self.passes):
            self.queues[step[:2]].append((place, step))

    def earliest(self, now: float, ready: Ready) -> tuple[float, Pass | None]:
        """Find what can start first within the memory limit. Ties go to the schedule's order."""
        start, chosen = _NEVER, None
        for _, step in sorted([queue[0] for queue in self.queues.values() if queue]):
            at = ready.get(step, _NEVER)
            if at < start and (step.kind == BACKWARD or self._has_room(step)):
                if at <= now:
                    return now, step
                start, chosen = at, step
        return start, chosen

    def _has_room(self, forward: Pass) -> bool:
        """A forward pass may jump the queue only if those that it passes keep their room."""
        held = self.awaiting_backward
        if held + len(self.weights) >= self.limit:
            return False
        for step in self.passes:
            if step is forward or held >= self.limit:
                break
            held += 1 if step.kind == FORWARD else -1
        return held < self.limit

    def next_pass(self, now: float, ready: Ready, seconds: Seconds, patience: float) -> Pass | None:
        """Take what starts now, if anything does."""
        start, step = self.earliest(now, ready)
        if self.weights and start - now > patience * seconds[self.weights[0].chunk][WEIGHT]:
            return self.weights.popleft()
        if step is None or start > now:
            return None
        self.passes.remove(step)
        self.queues[step[:2]].popleft()
        self.awaiting_backward += 1 if step.kind == FORWARD else -1
        if step.kind == BACKWARD:
            self.weights.append(Pass(WEIGHT, step.chunk, step.microbatch))
        return step


def _in_order(orders: list[list[Pass]], seconds: Seconds, send_s: float) -> Timeline:
    """Run each stage's passes in the order given."""
    flow = _Flow(orders, seconds, send_s)
    waiting = deque([0])
    while waiting:
        number = waiting.popleft()
        order, events = orders[number], flow.events[number]
        while len(events) < len(order):
            step = order[len(events)]
            # A weight gradient waits only for its backward pass, which is earlier in the order.
            at = 0.0 if step.kind == WEIGHT else flow.ready.get(step)
            if at is None:
                break
            if arrival := flow.run(number, step, max(at, flow.free[number])):
                waiting.append(arrival[1])
    return flow.timeline()


def _as_ready(
    orders: list[list[Pass]], seconds: Seconds, send_s: float, patience: float
) -> Timeline:
    """Fill each gap with a weight gradient, unless the gap is under `patience` times its length."""
    flow, limit = _Flow(orders, seconds, send_s), max(map(most_held, orders))
    stages = [_Stage(order, limit) for order in orders]
    wakeups = [(0.0, 0)]
    while wakeups:
        now, number = heapq.heappop(wakeups)
        if flow.free[number] > now:
            continue
        if step := stages[number].next_pass(now, flow.ready, seconds, patience):
            if arrival := flow.run(number, step, now):
                heapq.heappush(wakeups, arrival)
            heapq.heappush(wakeups, (flow.free[number], number))
    return flow.timeline()


class _Flow:
    """What has run, when each stage is free, and when the input of each pass is there."""

    def __init__(self, orders: list[list[Pass]], seconds: Seconds, send_s: float) -> None:
        self.orders, self.seconds, self.send_s = orders, seconds, send_s
        self.home = {step.chunk: stage for stage, order in enumerate(orders) for step in order}
        self.events: list[list[tuple[Pass, float, float]]] = [[] for _ in orders]
        self.free = [0.0] * len(orders)
        self.ready: Ready = {step: 0.0 for step in orders[0] if step[:2] == (FORWARD, 0)}

    def run(self, stage: int, step: Pass, start: float) -> tuple[float, int] | None:
        """Record a pass. If its output goes to another stage, return when and where it arrives."""
        kind, chunk, microbatch = step
        end = self.free[stage] = start + self.seconds[chunk][kind]
        self.events[stage].append((step, start, end))
        if kind == WEIGHT or (kind == BACKWARD and chunk == 0):
            return None
        chunk += 1 if kind == FORWARD else -1
        if chunk == len(self.seconds):
            kind, chunk = BACKWARD, chunk - 1
        target = self.home[chunk]
        arrival = self.ready[kind, chunk, microbatch] = end + self.send_s * (target != stage)
        return (arrival, target) if target != stage else None

    def timeline(self) -> Timeline:
        assert list(map(len, self.events)) == list(map(len, self.orders)), "the schedule deadlocked"
        return Timeline(self.events)
