"""A run, and a scaling study, in words."""

from __future__ import annotations

import math
import shlex
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

import pandas as pd

from leverbook.jobs import example_workload
from leverbook.reports.display import format_number
from leverbook.text.hosts import collect_hosts

if TYPE_CHECKING:
    from leverbook.jobs import Run

SAMPLE = "A simulated loop, not your job. "
NOTABLE_SHARE = 0.05
_BLAMES = {
    "workload": ("The workload failed,", "not Leverbook's instrumentation or the cluster."),
    "node": ("A node failed,", "not the workload. Tell the administrator, and launch again."),
    "scheduler": ("The scheduler ended or refused the job;", "the workload is not at fault."),
    "site": ("The job could not be set up", "as the site file says; the workload never ran."),
    "instrumentation": ("Leverbook's instrumentation failed,", "not the workload."),
    "refused": ("The run was refused", "before the workload began."),
}
_FIGURES = {
    "step_time_s": "The step time",
    "samples_per_s": "The throughput",
    "tokens_per_s": "The rate of tokens",
    "mfu": "The model FLOPs utilization (MFU)",
    "peak_memory_gb": "The peak memory",
    "epoch_time_s": "The epoch time",
    "final_loss": "The final loss",
}
PHASE_NAMES = {
    "loader": "data loading",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer",
    "communication": "communication",
    "other": "other code",
}
_KINDS = {
    "weak": "Weak scaling",
    "strong": "Strong scaling",
    "mixed": "Scaling, neither weak nor strong",
}


def duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    for limit, scale, unit in ((1, 1e-3, "ms"), (120, 1, "s"), (7200, 60, "min")):
        if seconds < limit:
            return f"{format_number(seconds / scale)} {unit}"
    return f"{format_number(seconds / 3600)} h"


def run_summary(run: Run) -> str:
    """One sentence or two: what was measured, or what went wrong."""
    if run.failure:
        return f"{run.state}: {run.failure.message}"
    rate, step_s = run.foms["samples_per_s"], run.foms["step_time_s"]
    figures = [
        rate and f"{format_number(rate)} samples/s",
        step_s and f"{duration(step_s)} a step",
    ]
    if not any(figures):
        return "The workload completed, and nothing in it could be timed."
    ranks = _count(run.world_size, "rank")
    is_sample = run.manifest.workload.directory == str(example_workload("demo").parent)
    return SAMPLE * is_sample + f"{' at '.join(str(one) for one in figures if one)}, on {ranks}."


def run_points(run: Run) -> list[tuple[str, str]]:
    """The points under the headline."""
    points = []
    if run.failure and run.failure.cause != "interrupted":
        points.append(_BLAMES[run.failure.blame])
    if run.timed_steps:
        lead = f"{run.timed_steps:,} of {run.steps_done:,} steps were timed."
        rule = f"The steps are {run.step_rule}; warm-up and profiled ones are left out."
        points.append((lead, rule))
    if breakdown := run.breakdown:
        phases = breakdown.phases[breakdown.phases["share"] >= 0.005]
        shares = (f"{PHASE_NAMES.get(p.phase, p.phase)} {p.share:.0%}" for p in phases.itertuples())
        points.append(("A step goes to", f"{', '.join(shares)}."))
    if costs := slow_step_costs(run):
        share = sum(costs.values()) / (run.foms["step_time_s"] or math.inf)
        if share >= NOTABLE_SHARE:
            points.append(
                (f"A few slow steps take {share:.0%} of the time:", f"{', '.join(costs)}.")
            )
    for host, reason in run.manifest.get("bad_nodes", {}).items():
        points.append((f"{host} was left out:", f"{reason.rstrip('.')}."))
    if run.traces:
        command = f"leverbook analyze {shlex.quote(str(run.folder))}"
        points.append((f"{_count(len(run.traces), 'trace')} taken.", f"Next: `{command}`"))
    return points


def slow_step_costs(run: Run) -> dict[str, float]:
    """The seconds that each cause of slow steps adds to the mean step, largest first."""
    costs: dict[str, float] = defaultdict(float)
    for outlier in run.spread.outliers if run.spread else ():
        costs[outlier.causes[0]] += outlier.extra_seconds / run.timed_steps
    return dict(sorted(costs.items(), key=lambda item: -item[1]))


def figure_tiles(foms: Mapping[str, float | None], on_gpu: bool = True) -> dict[str, str | None]:
    """The known figures, by their labels."""

    def number(name: str, unit: str = "") -> str | None:
        return None if (value := foms.get(name)) is None else format_number(value) + unit

    memory = "peak GPU memory" if on_gpu else "peak host memory of a rank"
    return {
        "samples a second": number("samples_per_s"),
        "tokens a second": number("tokens_per_s"),
        "step time": duration(foms["step_time_s"]),
        "of the GPU's peak (MFU)": f"{mfu:.1%}" if (mfu := foms.get("mfu")) else None,
        memory: number("peak_memory_gb", " GiB"),
        "epoch time, at that pace": duration(foms["epoch_time_s"]),
        "final loss": number("final_loss"),
        "mean GPU power, summed": number("mean_power_w", " W"),
        "energy a sample": number("energy_per_sample_j", " J"),
    }


def still_unknown(run: Run, foms: Mapping[str, float | None]) -> dict[str, str]:
    """Why each of the run's figures is unknown, less those that `foms` has from elsewhere."""
    return {name: reason for name, reason in run.unknown.items() if foms.get(name) is None}


def explain_unknown(run: Run, foms: Mapping[str, float | None] | None = None) -> list[str]:
    """A sentence for each figure that could not be had."""
    unknown = still_unknown(run, foms or {})
    return [f"{_FIGURES[name]} is unknown: {reason}." for name, reason in unknown.items()]


def describe_job(run: Run) -> pd.DataFrame:
    """Where, when and with which settings and versions the run ran."""
    manifest, workload = run.manifest, run.manifest["workload"]
    where = {"salloc": "Your SLURM job", "local": "On this machine,"}
    job = run.job_id and f"{where.get(manifest.back_end, 'SLURM job')} {run.job_id}, {run.state}"
    earlier = [f"{job['job_id']} ({job['state']})" for job in manifest.get("jobs", [])[:-1]]
    started, ended = run.started, run.ended
    facts = {
        "Workload": workload["path"],
        "Settings": ", ".join(f"{name}={value}" for name, value in workload["settings"].items()),
        "Hooks": ", ".join(workload["hooks"]),
        "Site": manifest["site"]["path"],
        "Container": manifest["site"]["image"],
        "Job": job or (manifest.back_end == "srun" and f"Started by srun, {run.state}"),
        "Earlier jobs": ", ".join(earlier),
        "Nodes": collect_hosts(run.nodes),
        "Started": started and time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(started)),
        "Queue and set-up": duration(max(0, started - manifest.submitted))
        if started and manifest.back_end == "sbatch"
        else None,
        "Ran for": started and ended and duration(ended - started),
        "Versions": ", ".join(f"{name} {v}" for name, v in run.versions.items() if v),
    }
    return pd.DataFrame([fact for fact in facts.items() if fact[1]], columns=["what", "value"])


def scaling_warnings(points: pd.DataFrame) -> list[str]:
    """Name the runs that were measured and have no efficiency."""
    odd = points[points["samples_per_s"].notna() & points["efficiency"].isna()]
    return [
        f"The run on {point.nodes} nodes had {_count(point.ranks, 'rank')}, so the job did not "
        "grow with its nodes. Remove the counts from the command, or write `{nodes}` and `{ranks}`."
        for point in odd.itertuples()
    ]


def scaling_summary(points: pd.DataFrame, kind: str | None) -> str:
    """The efficiency and the speed-up at the largest size, in a sentence."""
    measured = points.dropna(subset="efficiency")
    if len(measured) < 2:
        return f"{len(measured)} of {len(points)} node counts were measured: too few to compare."
    first, last = measured.iloc[0], measured.iloc[-1]
    return (
        f"{_KINDS.get(kind or '', 'Scaling')}: {last['efficiency']:.0%} efficiency at "
        f"{last['nodes']} nodes, {last['samples_per_s'] / first['samples_per_s']:.2f}× the "
        f"throughput of {_count(first['nodes'], 'node')}."
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
