"""A run's figures: how they were measured, how its steps vary, and where a step goes."""

from __future__ import annotations

from dataclasses import asdict
from statistics import fmean
from typing import TYPE_CHECKING, Any

import pandas as pd

from leverbook.errors import InputError
from leverbook.reports.display import format_number, say, show_chart, show_table, tiles
from leverbook.reports.launch.charts import phase_chart
from leverbook.reports.launch.summary import PHASE_NAMES, duration, slow_step_costs
from leverbook.telemetry import run_foms

if TYPE_CHECKING:
    from leverbook.runs import Run

MFU_RANKS = 8


def run_figures(run: Run) -> dict[str, float | None]:
    """Return the run's figures of merit, with those that take its telemetry or its traces."""
    return run.foms | run_foms(run) | {"mfu": _flops_utilization(run)}


def _flops_utilization(run: Run) -> float | None:
    """The time that a step's matrix FLOPs would take at the GPU's peak, over the step time."""
    step_s = run.foms["step_time_s"]
    # A script's own profiler may take something else for a step.
    if not (step_s and run.ran_on_gpu and run.manifest.schedule.profile):
        return None
    from leverbook.traces import summarize

    seconds = []
    for path in run.traces[:MFU_RANKS]:
        try:
            summary = summarize(path)
        except InputError:
            return None
        if not (summary.peak and summary.step_ms) or (flops := summary.matrix_flops()) is None:
            return None
        peaks = summary.peak.vector_tflops | summary.peak.matrix_tflops
        # cuDNN's convolutions use TF32 unless they are told not to.
        convolves = run.observed.get("convolutions") and run.versions.get("cuda")
        if "tf32" in peaks and (run.observed.get("tf32") or convolves):
            peaks["fp32"] = peaks["tf32"]
        if not peaks.keys() >= set(flops.index):
            return None
        seconds.append(sum(count / peaks[dtype] / 1e12 for dtype, count in flops.items()))
    return fmean(seconds) / step_s if seconds else None


def measurement_fields(run: Run) -> dict[str, Any]:
    """Return what `result.json` says of how the figures were measured."""
    spread, breakdown = run.spread, run.breakdown
    return {
        "step_rule": run.step_rule,
        "timed_steps": run.timed_steps,
        "world_size": run.world_size,
        "replicas": run.replicas,
        "samples_per_step": run.samples_per_step,
        "witness": run.witness and asdict(run.witness),
        "step_times": spread and asdict(spread),
        "phases_ms": breakdown and breakdown.phases.set_index("phase")["ms"].to_dict(),
    }


def show_spread(run: Run) -> None:
    """Show the percentiles of the timed steps, and name the slow ones."""
    if not (spread := run.spread):
        return
    times = {"median step": spread.p50_s, "90th percentile": spread.p90_s}
    times |= {"99th percentile": spread.p99_s, "slowest step": spread.max_s}
    tiles({label: duration(seconds) for label, seconds in times.items()})
    if not spread.outliers:
        return
    causes = [f"{duration(seconds)} ({cause})" for cause, seconds in slow_step_costs(run).items()]
    say(
        f"{len(spread.outliers):,} of the {run.timed_steps:,} timed steps stood out as slow.",
        f"They count, and add to the mean step {', '.join(causes)}.",
    )
    rows = [(one.step, one.seconds * 1000, ", ".join(one.causes)) for one in spread.outliers]
    table = pd.DataFrame(rows, columns=["Step", "Took (ms)", "Cause"])
    show_table(table.sort_values("Took (ms)", ascending=False), limit=6)


def show_counting(run: Run) -> None:
    """Say how the samples were counted, and what the second count gave."""
    if not run.timed_steps:
        return
    sentences = []
    if (calls := run.optimizer_calls_per_step or 0) >= 1.5:
        sentences.append(f"Each step calls an optimizer {calls:g} times.")
    count, samples = run.sample_count, run.samples_per_step
    if samples:
        is_counted = count and count.samples == samples
        source = f"counted from {count.source}" if count and is_counted else "as the workload says"
        sentences.append(f"A step holds {round(samples, 1):,.10g} samples, {source}.")
    if run.replicas and run.replicas < run.world_size:
        replicas = "one replica" if run.replicas == 1 else f"{run.replicas} replicas"
        sentences.append(
            f"The {run.world_size} ranks make up {replicas} of the model, and a sample that "
            "several ranks work on counts once."
        )
    if (witness := run.witness) and not witness.disagreement:
        sentences.append(
            "As a check, the samples consumed were timed by the wall clock, whichever step they "
            f"fell in. That gives {format_number(witness.samples_per_s)} samples/s."
        )
    say(*sentences)


def breakdown_tables(run: Run) -> dict[str, pd.DataFrame]:
    """Return the whole tables of where a step goes, by the names of their files."""
    if not (found := run.breakdown):
        return {}
    return {"step_phases": found.by_rank, "step_modules": found.modules, "step_lines": found.lines}


def show_breakdown(run: Run, min_share: float) -> None:
    """Show a profiled step by phase, and the modules and lines that take `min_share` of it."""
    if not (breakdown := run.breakdown):
        return
    timed = f" A timed step took {duration(step_s)}." if (step_s := run.foms["step_time_s"]) else ""
    say(f"A profiled step took {duration(breakdown.step_ms / 1000)}.{timed}")
    show_chart(phase_chart(breakdown.by_rank))
    share = ("Share of the step", ".1%")
    lines = breakdown.lines[breakdown.lines["share"] >= min_share]
    if len(lines):
        ahead = "On a GPU, a line that waits for the device also gets the time of earlier work."
        say("The lines of your script that the time was spent in.", ahead * run.ran_on_gpu)
        show_table(
            lines.assign(phase=lines["phase"].map(PHASE_NAMES)),
            {"line": "Line", "function": "Function", "phase": "Phase", "ms": "ms", "share": share},
            limit=8,
        )
    modules = breakdown.modules[breakdown.modules["share"] >= min_share]
    if len(modules):
        say("The modules. Each includes those within it, except in the column of its own time.")
        columns: dict[str, Any] = {"module": "Module", "kind": "Class"}
        columns |= {"forward_ms": "Forward (ms)", "backward_ms": "Backward (ms)"}
        show_table(modules, columns | {"own_ms": "Own time (ms)", "share": share}, limit=12)
    elif run.observed.get("compiled"):
        say("The model is compiled, so its modules cannot be told apart.")
