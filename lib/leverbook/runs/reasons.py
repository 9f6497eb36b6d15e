"""Why a run lacks a figure, what to set, and what casts doubt on the figures that it has."""

from __future__ import annotations

from typing import Any

from leverbook.runs.journals import TRAINING_LEVEL

_NAME_THE_STEP = "name the function that makes one step, as in `step: train:run_batch` or --step"


def unknown_figures(run: Any, has_losses: bool) -> dict[str, str]:
    untimed = None if run.foms["step_time_s"] else _why_untimed(run)
    uncounted = (
        "no DataLoader or module was seen to take a batch; "
        "set `samples_per_step`, or --samples-per-step"
    )
    if run.source == "log":
        uncounted = "the workload has no `samples_per_step`"
        if run.replicas is None:
            uncounted = "the log shows a pipeline, and not how many ranks share its samples"
    reasons = {
        "step_time_s": untimed,
        "samples_per_s": untimed or uncounted,
        "tokens_per_s": untimed or "no token ids were seen in the batches",
        "mfu": untimed
        or (
            "it takes a profile in which the matrix ops' sizes show, and a GPU whose peak is known"
            if run.ran_on_gpu
            else "the steps were not seen to run on a GPU"
        ),
        "peak_memory_gb": untimed or "it was not recorded from inside the job",
        "epoch_time_s": untimed
        or "no second epoch began, and the workload has no `steps_per_epoch`",
        "final_loss": "the last loss is not finite" if has_losses else "no loss was seen",
    }
    return {name: why for name, why in reasons.items() if why and run.foms[name] is None}


def _why_untimed(run: Any) -> str:
    step = run.manifest.workload.step
    if run.source == "log":
        return "the log gives no step time after the warm-up"
    if run.source:
        return (
            f"all {run.steps_done} steps went to warm-up or profiling; "
            "run more, lower `warmup_steps`, or add --no-profile"
        )
    problems = [event["reason"] for journal in run.journals for event in journal.events["no_step"]]
    if problems:
        return f"{problems[0]}; correct `step`"
    if step and ":" in step:
        return f"`{step}` was never called; correct `step`, which takes module:function"
    if step:
        return f"no {step} was seen to take a step; remove `step`, or {_NAME_THE_STEP}"
    if run.saw_torch:
        return f"no optimizer, weight update or DataLoader was seen at work; {_NAME_THE_STEP}"
    return (
        "no process was seen to import PyTorch, and the log has no lines that Leverbook knows; "
        f"{_NAME_THE_STEP}, or set `log_pattern`. Python must start without -I, -E or -S"
    )


def measurement_warnings(run: Any) -> list[str]:
    if not run.stepping:
        return []
    warnings, first, count = [], run.stepping[0], run.sample_count
    if len(run.stepping) < run.world_size:
        warnings.append(f"Only {len(run.stepping)} of {run.world_size} ranks were seen to step.")
    if run.witness and run.witness.disagreement:
        warnings.append(run.witness.disagreement)
    if count and count.drawn:
        warnings.append(
            f"The loaders gave {count.drawn:,.0f} samples for a step, and the model was given "
            f"{count.samples:,.0f} of them. The figures count those."
        )
    if first.other_processes:
        warnings.append(
            f"{first.other_processes + 1} programs took steps one after another. The figures are "
            "those of the one with the most."
        )
    if first.level < TRAINING_LEVEL - 1 and run.was_stopped and not run.manifest.workload.step:
        warnings.append(
            "The job was stopped in what looked like inference. If it goes on to train, "
            "set `step: optimizer`; if not, `step: loader` says so."
        )
    return warnings
