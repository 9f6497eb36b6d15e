"""torch.distributed.pipelining: the ranks of one pipeline share its samples."""

from __future__ import annotations

from typing import Any

from ..models import batch_among
from ..patches import Hook
from ..samples import BY_FRAMEWORK
from ..watch import BY_HAND, Watch


def watch_schedules(watch: Watch, module: Any) -> None:
    def step(schedule: Any, /, *args: Any, **kwargs: Any) -> Hook:
        stage = schedule._stages[0] if hasattr(schedule, "_stages") else schedule._stage
        watch.facts.pipeline_ranks = stage.group_size
        is_inference = not schedule._has_backward and not watch.facts.optimizers
        if schedule._has_backward or is_inference:
            # The first stage is given the batch, and the last its targets.
            given = {name: value for name, value in kwargs.items() if name != "losses"}
            watch.samples.add_input(schedule, batch_among(args, given), BY_FRAMEWORK)
        watch.in_own_losses.append(None)
        try:
            yield
        finally:
            watch.in_own_losses.pop()
        if is_inference:
            watch.end_step(BY_HAND, "the runs of the pipeline's schedule")

    def loss_computed(schedule: Any, /, *args: Any, **kwargs: Any) -> Hook:
        before = len(schedule._internal_losses)
        yield
        # The schedule divides the gradients, where a script would divide the loss.
        divisor = schedule._n_microbatches if getattr(schedule, "scale_grads", False) else 1
        for loss in schedule._internal_losses[before:] if schedule._has_backward else ():
            watch.add_loss(loss, divisor)

    watch.patches.wrap(module.PipelineScheduleSingle, "step", step)
    watch.patches.wrap(module.PipelineScheduleMulti, "step", step)
    watch.patches.wrap(module._PipelineSchedule, "_maybe_compute_loss", loss_computed)
