"""Simulate the step of one complete run."""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.planning.constants import Constants
from leverbook.planning.layouts import chunk_layers
from leverbook.planning.run_arrays import Runs, chunk_contents
from leverbook.planning.simulation import Timeline, simulate_pipeline
from leverbook.planning.step_time import step_parts, work_of

# Micro-batches for each stage after which a pipeline only repeats itself.
SETTLED = 2
MAX_PASSES = 6000


def simulated_timeline(row: pd.DataFrame, k: Constants, microbatches: int) -> Timeline:
    r = Runs(row)
    run, work = row.iloc[0], work_of(r, k)
    ends = int(run.first_layers), int(run.last_layers)
    sizes = chunk_layers(int(run.layers), int(run.pp * run.vpp), *ends)
    contents = chunk_contents(
        sizes,
        run.dense_layers if run.experts else run.layers,
        r.recomputed[0],
        bool(run.dense_interleaved),
    )
    passes = contents @ np.hstack(work.passes()).T + work.blocked * [1, 1, 0]
    return simulate_pipeline(
        run.schedule, int(run.pp), microbatches, k.pace * passes, k.pace * work.send[0]
    )


def simulated_parts(row: pd.DataFrame, k: Constants) -> dict[str, float]:
    """Split the step as `step_parts` does, with the bubble taken from a simulation."""
    parts = {name: float(seconds[0]) for name, seconds in step_parts(Runs(row), k).items()}
    pp, microbatches = int(row.pp.iloc[0]), int(row.microbatches.iloc[0])
    if pp == 1:
        return parts
    around = ("bubble", "data traffic", "optimizer")
    period = sum(seconds for name, seconds in parts.items() if name not in around) / microbatches

    def idle(count: int) -> float:
        return max(simulated_timeline(row, k, count).seconds - count * period, 0)

    # A long step is simulated at two shorter lengths, between which the idle time grows evenly.
    most = pp * max(MAX_PASSES // (3 * pp * pp * int(row.vpp.iloc[0])), 2 * SETTLED)
    bubble = idle(min(microbatches, most))
    if microbatches > most:
        growth = max(bubble - idle(SETTLED * pp), 0) / (most - SETTLED * pp)
        bubble += (microbatches - most) * growth
    return parts | {"bubble": k.bubble_scale * bubble}
