"""What the injected step timer adds to a training step, as a share of a 10 ms step.

A real job times the same tiny step with the timer's wrappers and without them, in alternating
blocks of one process, so that the machine's drift falls on both alike.
"""

import json
import sys
import tempfile
from pathlib import Path

from measure import print_table

from leverbook import jobs

TARGET_SHARE, STEP_US = 0.01, 10_000
SCRIPT = """
import json, statistics, sys, time
import torch

weight = torch.nn.Parameter(torch.ones(4))
optimizer = torch.optim.SGD([weight], lr=1e-6)
timed = torch.Tensor.backward, torch.optim.SGD.step
ways = {"timed": timed, "bare": tuple(function.__wrapped__ for function in timed)}

def step_us(backward, step, steps=500):
    began = time.process_time()
    for _ in range(steps):
        optimizer.zero_grad()
        backward(weight.sum())
        step(optimizer)
    return (time.process_time() - began) / steps * 1e6

blocks = [{name: step_us(*way) for name, way in ways.items()} for _ in range(40)]
with open(sys.argv[1] + "/cost.json", "w") as file:
    json.dump({name: statistics.fmean(block[name] for block in blocks[2:]) for name in ways}, file)
"""


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "loop.py").write_text(SCRIPT)
        (folder / "workload.yaml").write_text('command: "{python} loop.py {run_dir}"')
        workload = jobs.load_workload(folder / "workload.yaml").changed(env={"OMP_NUM_THREADS": 1})
        run = jobs.launch(workload, jobs.load_site(None), folder / "run", profile=False)
        if run.failure or run.steps_done != 40 * 500:
            sys.exit(f"The timer saw {run.steps_done} steps: {run.failure}")
        cost = json.loads((run.folder / "work" / "cost.json").read_text())
    added_us = cost["timed"] - cost["bare"]
    print_table(
        ["Bare step", "Timed step", "Added", "Share of a 10 ms step", "Target"],
        [
            [
                *(f"{us:.0f} µs" for us in (cost["bare"], cost["timed"], added_us)),
                f"{added_us / STEP_US:.2%}",
                f"under {TARGET_SHARE:.0%}",
            ]
        ],
    )
    return int(added_us / STEP_US >= TARGET_SHARE)


if __name__ == "__main__":
    sys.exit(main())
