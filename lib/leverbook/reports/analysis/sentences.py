"""A recording's headline figures, and sentences about its tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd

from leverbook.reports.analysis.counters import describe_measured
from leverbook.reports.analysis.time_charts import budget_chart
from leverbook.reports.display import alert, format_number, say, show_chart, tiles
from leverbook.traces import IDLE_KINDS, Recording, rank_table

# Above this, a profiled step says little about an unprofiled one.
NOTABLE_OVERHEAD = 1.1
WARNINGS_ON_TOP = 2


def show_overview(recording: Recording, foms: Mapping[str, Any], with_pace: bool = True) -> None:
    """Show the main figures, one bar of where the time goes, and what limits them.

    Without `with_pace`, the step time and throughput are left to a page that has them already.
    """
    ranks = rank_table(recording)
    devices = sorted({s.device.name for s in recording.shown if s.device.name})
    is_inferred = foms.get("step_time_s") == recording.step_time_s and any(
        s.source.inferred_steps for s in recording.shown
    )

    def figure(name: str, unit: str, factor: float = 1) -> str | None:
        return None if foms.get(name) is None else f"{format_number(foms[name] * factor)}{unit}"

    figures: dict[str, str | None] = {}
    if with_pace:
        figures["a step" + " (inferred)" * is_inferred] = figure("step_time_s", " ms", 1e3)
        figures["samples a second"] = figure("samples_per_s", "")
    if recording.has_gpu and recording.judged:
        busy = 1 - ranks[list(IDLE_KINDS)].mean().sum()
        figures["of the time the GPU is busy"] = f"{busy:.0%}"
    figures["matrix TFLOP/s a GPU"] = figure("matrix_tflops", "")
    if len(recording):
        figures["ranks traced"] = f"{len(recording):,} of {recording.world_size:,}"
        figures["device"] = ", ".join(devices) or "Unnamed GPU" if recording.has_gpu else "CPU only"
    tiles(figures)
    if recording.judged:
        say(describe_measured(recording))
        show_chart(budget_chart(ranks))
    alert(*_caveats(recording, foms), tone="neutral")
    # A withheld verdict is already explained in the answer above.
    warnings = [w for w in recording.warnings if not (recording.withheld and "withheld" in w)]
    alert(*warnings[:WARNINGS_ON_TOP])
    if len(warnings) > WARNINGS_ON_TOP:
        alert(f"There are {len(warnings)} warnings in all: see Trace health.")


def _caveats(recording: Recording, foms: Mapping[str, Any]) -> list[str]:
    caveats = []
    if any(summary.is_synthetic for summary in recording.summaries):
        caveats.append(
            "These traces are synthetic: a simulated job with planted faults, not a measurement."
        )
    if len(recording.shown) < recording.world_size:
        caveats.append(
            f"This is a subset, {len(recording.shown):,} of {recording.world_size:,} ranks. "
            "Waiting for the others counts as communication."
        )
    # The other profilers' readers say themselves what is missing, and how to record it.
    from_pytorch = [s for s in recording.judged if s.source.profiler == "PyTorch"]
    if from_pytorch and not any(summary.has_host_ops for summary in from_pytorch):
        caveats.append(
            "No ops were recorded, so idle time cannot be traced to the data loader or an op; "
            "add `ProfilerActivity.CPU`."
        )
    traced, timed = recording.step_time_s, foms.get("step_time_s")
    if traced and timed and traced > NOTABLE_OVERHEAD * timed:
        caveats.append(
            f"A profiled step took {format_number(traced * 1e3)} ms, {traced / timed:.1f} times an "
            "unprofiled one. The profiler slows the host, so the host's shares are overstated."
        )
    return caveats


def describe_steps(steps: pd.DataFrame) -> str:
    if steps.empty:
        return (
            "The trace marks no steps. For a step time, call step() on PyTorch's scheduled "
            "profiler, or with another profiler, put a range named step around each."
        )
    steady = steps[steps["role"] == "steady"]["step_ms"]
    sentences = []
    if len(steady) == 1:
        sentences.append(
            f"One steady step of {format_number(steady.iloc[0])} ms, so no variance is known."
        )
    elif len(steady) and steady.mean() > 0:
        sentences.append(
            f"{len(steady):,} steady steps take {format_number(steady.mean())} ms on average, "
            f"from {format_number(steady.min())} to {format_number(steady.max())}, with a "
            f"standard deviation of {steady.std() / steady.mean():.1%}."
        )
    for role, rows in steps[steps["role"] != "steady"].groupby("role"):
        numbers = ", ".join(map(str, rows["step"].head(8))) + (" and more" if len(rows) > 8 else "")
        sentences.append(f"Left out as {role}: step {numbers}.")
    return " ".join(sentences)


def describe_launches(figures: Mapping[str, float]) -> str:
    if not figures:
        return ""
    sentence = (
        f"{figures['short_share']:.0%} of the {figures['kernels']:,.0f} kernels last under "
        f"10 µs, and take {figures['short_time_share']:.0%} of kernel time; the median lasts "
        f"{format_number(figures['median_kernel_us'])} µs."
    )
    if "launches_per_s" in figures:
        sentence += (
            f" The host makes {figures['launches_per_s']:,.0f} launches a second, "
            f"at {format_number(figures['median_launch_us'])} µs for the median call."
        )
    return sentence


def describe_peak(recording: Recording, modelled: pd.DataFrame, work: pd.DataFrame) -> str:
    if not recording.has_gpu:
        return ""
    if modelled.empty:
        return ""
    first = recording.shown[0]
    if not (peak := first.peak):
        return (
            f"No peak is known for {first.device.name or 'this unnamed GPU'}, so "
            "there are rates but no roofline. Name the GPU with `--gpu`, "
            "or set `peak_tflops` and `peak_tb_per_s`."
        )
    part = f", scaled to a partition of {peak.compute_units} units" if peak.card_share < 1 else ""
    return f"Peaks are for the {peak.name}{part}, from {peak.source}."
