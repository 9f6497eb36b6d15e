"""What a run's data loader was seen to give, against what the workload says a step holds."""

from __future__ import annotations

import math

from leverbook.jobs import Run


def samples_drawn(run: Run) -> int | None:
    """Return the samples that all ranks' loaders gave for the first step."""
    batch = run.observed.get("loader_batch_size")
    return batch * _batches_a_step(run) * run.world_size if batch else None


def batch_fill(run: Run) -> float:
    """Return how full the timed steps were. An epoch's last one holds only what is left."""
    epoch_samples = run.observed.get("loader_samples")
    counted, drawn = run.samples_per_step, samples_drawn(run)
    # A count above the loader's is of something else, such as tokens.
    if not (epoch_samples and run.window and counted and drawn and counted <= drawn):
        return 1.0
    exact_steps = epoch_samples * run.world_size / counted
    epoch_steps = math.ceil(exact_steps)
    # A script that leaves its epochs early, or drops their ends itself, has no short step.
    if any(end % epoch_steps for end in run.journals[0].epoch_ends):
        return 1.0
    steps = run.steps
    timed = steps.step[steps.phase == "timed"]
    return 1 - float((timed % epoch_steps == 0).mean()) * (epoch_steps - exact_steps)


def prefetched_share(run: Run) -> float:
    """Return the most of the timed steps that batches fetched during the warm-up could feed."""
    workers, depth = (run.observed.get(f"loader_{key}") for key in ("workers", "prefetch_factor"))
    if not (workers and depth and run.timed_steps):
        return 0.0
    steps_ahead = workers * depth / _batches_a_step(run) - run.manifest["workload"]["warmup_steps"]
    return min(max(steps_ahead, 0) / run.timed_steps, 1.0)


def _batches_a_step(run: Run) -> int:
    return run.observed.get("loader_first_batches") or 1
