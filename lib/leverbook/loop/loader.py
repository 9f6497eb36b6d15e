"""What a run's data loader was seen to give, against what the workload says a step holds."""

from __future__ import annotations

import math

from leverbook.jobs import Run

_PYTORCH_PREFETCH_FACTOR = 2


def samples_drawn(run: Run) -> int | None:
    """Return the samples that all ranks' loaders gave for the first step."""
    batch = run.observed.get("loader_batch_size")
    return batch * _batches_a_step(run) * run.world_size if batch else None


def epoch_samples(run: Run) -> float | None:
    """Return the samples that the run counted in an epoch, if it finished one."""
    steps = _epoch_steps(run)
    return steps * run.samples_per_step if steps and run.samples_per_step else None


def batch_fill(run: Run, data_samples: float | None) -> float:
    """Return how full the timed steps were, if its epochs went through `data_samples`.

    A larger batch leaves an epoch's last step with only what remains.
    """
    if not (data_samples and run.samples_per_step and run.window):
        return 1.0
    exact_steps, epoch_steps = data_samples / run.samples_per_step, _epoch_steps(run)
    # Epochs of another length drop their remainder, or are a set number of steps.
    if not epoch_steps or epoch_steps != math.ceil(exact_steps):
        return 1.0
    steps = run.steps
    timed = steps.step[steps.phase == "timed"]
    return 1 - float((timed % epoch_steps == 0).mean()) * (epoch_steps - exact_steps)


def prefetched_share(run: Run) -> float:
    """Return the most of the timed steps that batches fetched during the warm-up could feed."""
    workers = run.observed.get("loader_workers")
    if not (workers and run.timed_steps):
        return 0.0
    depth = run.observed.get("loader_prefetch_factor") or _PYTORCH_PREFETCH_FACTOR
    steps_ahead = workers * depth / _batches_a_step(run) - run.manifest["workload"]["warmup_steps"]
    return min(max(steps_ahead, 0) / run.timed_steps, 1.0)


def _batches_a_step(run: Run) -> int:
    return run.observed.get("loader_first_batches") or 1


def _epoch_steps(run: Run) -> int | None:
    if not samples_drawn(run):
        return None
    ends = run.journals[0].epoch_ends
    return ends[0] if ends else None if run.was_stopped else run.steps_done
