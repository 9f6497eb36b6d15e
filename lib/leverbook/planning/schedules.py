"""The order in which each stage of a pipeline runs its passes.

1F1B and interleaving follow Narayanan et al. 2021. The zero-bubble schedules follow Qi et al.,
"Zero Bubble Pipeline Parallelism" and "Pipeline Parallelism with Controllable Memory" (2024).
"""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

FORWARD, BACKWARD, WEIGHT = range(3)
# A V schedule repeats with this many slots: three passes of each of two chunks.
PERIOD = 6
# Slots between neighbouring stages, on the way down the V and on the way up.
_V_OFFSETS = {"zbv": (4, 2), "v-half": (2, 1), "v-min": (1, 1)}


class Pass(NamedTuple):
    kind: int
    chunk: int
    microbatch: int


def pass_orders(schedule: str, pp: int, vpp: int, microbatches: int) -> list[list[Pass]]:
    """Return each stage's passes. Only the schedules that split the backward pass have WEIGHT."""
    if schedule in _V_OFFSETS:
        return _v_orders(pp, microbatches, *_V_OFFSETS[schedule])
    return [_order(schedule, stage, pp, vpp, microbatches) for stage in range(pp)]


def _order(schedule: str, stage: int, pp: int, vpp: int, microbatches: int) -> list[Pass]:
    """Run some forward passes ahead, and then one forward and one backward in turn."""
    after = pp - 1 - stage
    ahead = {"interleaved": 2 * after + (vpp - 1) * pp, "zb2p": 2 * after}.get(schedule, after)
    # Micro-batches go through the chunks in groups of pp.
    turns = sorted(product(range(vpp), range(microbatches)), key=lambda t: (t[1] // pp, t))
    forwards = [Pass(FORWARD, turn * pp + stage, n) for turn, n in turns]
    backwards = [Pass(BACKWARD, (vpp - 1 - turn) * pp + stage, n) for turn, n in turns]
    places = [(n - ahead, step) for n, step in enumerate(forwards)] + list(enumerate(backwards))
    if schedule in ("zb1p", "zb2p"):
        lag = stage if schedule == "zb1p" else 2 * stage + 1
        places += [(n + lag, Pass(WEIGHT, stage, n)) for n in range(microbatches)]
    return [step for _, step in sorted(places)]


def _v_orders(pp: int, microbatches: int, down: int, up: int) -> list[list[Pass]]:
    """Repeat one micro-batch's pattern, with the shortest turns at which no two passes collide."""
    for turns in sorted(product(range(1, PERIOD + 1), repeat=3), key=sum):
        patterns = [_v_pattern(stage, pp, down, up, turns) for stage in range(pp)]
        if all(len({slot % PERIOD for slot in p.values()}) == len(p) for p in patterns):
            break
    orders = []
    for pattern in patterns:
        for (kind, chunk), slot in list(pattern.items()):
            if kind == BACKWARD:
                taken = {other % PERIOD for other in pattern.values()}
                free = (
                    later for later in range(slot, slot + PERIOD) if later % PERIOD not in taken
                )
                pattern[WEIGHT, chunk] = next(free)
        places = [
            (slot + n * PERIOD, Pass(kind, chunk, n))
            for (kind, chunk), slot in pattern.items()
            for n in range(microbatches)
        ]
        orders.append([step for _, step in sorted(places)])
    return orders


def _v_pattern(
    stage: int, pp: int, down: int, up: int, turns: tuple[int, ...]
) -> dict[tuple[int, int], int]:
    rising = down * (pp - 1) + turns[0]
    returning = rising + up * (pp - 1) + turns[1]
    ending = returning + down * (pp - 1) + turns[2]
    second, after = 2 * pp - 1 - stage, pp - 1 - stage
    return {
        (FORWARD, stage): down * stage,
        (FORWARD, second): rising + up * after,
        (BACKWARD, second): returning + down * stage,
        (BACKWARD, stage): ending + up * after,
    }
