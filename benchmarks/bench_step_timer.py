"""What the step timer adds to a training step, as a share of a 10 ms step.

One process runs the same tiny loop with the timer and without it, in alternating blocks, so that
the machine's drift falls on both alike. Each micro-batch goes through a loader and a model.
"""

import json
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
from measure import print_table

from leverbook.onnode import frameworks
from leverbook.onnode.watch import Watch
from leverbook.runs import Manifest, Schedule, WorkloadRecord, create_run, read_run

TARGET_SHARE, STEP_US = 0.01, 10_000
BLOCKS, WARMUP_STEPS, STEPS = 10, 30, 200


def step_us(micro_batches: int) -> float:
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    rows = torch.ones(2 * micro_batches * (WARMUP_STEPS + STEPS), 4)
    batches = iter(torch.utils.data.DataLoader(rows, 2))
    seconds = []
    for _ in range(WARMUP_STEPS + STEPS):
        began = time.process_time()
        for _ in range(micro_batches):
            model(next(batches)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.process_time() - began)
    return statistics.median(seconds[WARMUP_STEPS:]) * 1e6


def timed_step_us(micro_batches: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        create_run(folder, Manifest(WorkloadRecord("loop", "loop", []), Schedule(WARMUP_STEPS)))
        plan = json.loads((folder / "ranks" / "plan.json").read_text())
        watch = Watch(name, plan, lambda: sys.exit(traceback.format_exc()))
        frameworks.install(watch)
        took_us, began = step_us(micro_batches), time.process_time()
        # Writing the journal is part of the cost.
        watch.finish()
        took_us += (time.process_time() - began) / (WARMUP_STEPS + STEPS) * 1e6
        watch.patches.undo()
        if (seen := read_run(folder).samples_per_step) != 2 * micro_batches:
            sys.exit(f"The timer saw {seen} samples in a step.")
    return took_us


def main() -> int:
    torch.set_num_threads(1)
    rows, shares = [], []
    for micro_batches in (1, 4):
        pairs = [(step_us(micro_batches), timed_step_us(micro_batches)) for _ in range(BLOCKS)]
        bare_us = statistics.median(bare for bare, _ in pairs)
        added_us = statistics.median(timed - bare for bare, timed in pairs)
        shares.append(added_us / STEP_US)
        target = f"under {TARGET_SHARE:.0%}" if micro_batches == 1 else ""
        costs = [f"{bare_us:.0f} µs", f"{added_us:.0f} µs", f"{shares[-1]:.2%}"]
        rows.append([str(micro_batches), *costs, target])
    print_table(["Micro-batches", "Bare step", "Added", "Share of a 10 ms step", "Target"], rows)
    return int(shares[0] >= TARGET_SHARE)


if __name__ == "__main__":
    sys.exit(main())
