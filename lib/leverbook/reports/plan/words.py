"""What a plan says in sentences."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from leverbook.reports.display import format_number

if TYPE_CHECKING:
    from leverbook.planning import Calibration, Job

_CAUSES = {
    "matmul": "matrix products",
    "elementwise": "elementwise kernels",
    "recompute": "recomputation",
    "host": "waiting for the host",
    "uneven stages": "waiting for the slowest stage",
    "bubble": "the pipeline's bubble",
    "optimizer": "the optimizer",
    "tensor traffic": "tensor-parallel traffic",
    "context traffic": "context-parallel traffic",
    "data traffic": "data-parallel traffic",
}
_ATTENTION = {
    "mha": "multi-head attention",
    "gqa": "grouped-query attention",
    "mla": "latent attention",
}
_MEGATRON_SCHEDULES = ("1f1b", "interleaved")
# Of a step. A smaller difference is not worth a clause.
_NOTICEABLE = 0.002


def describe_job(job: Job) -> list[str]:
    """Say what the model, the batch and the nodes are."""
    shape, cluster = job.model.shape, job.cluster
    active = f", {_count(shape.active_parameters)} of them active" if shape.experts else ""
    experts = f" and {shape.topk} of {shape.experts} experts a token" if shape.experts else ""
    attending = shape.layers - shape.layers_without_attention
    mixing = _ATTENTION[shape.attention] if attending else "no attention"
    mixing += f" in {attending} of them" if 0 < attending < shape.layers else ""
    return [
        f"{job.model.name} has {_count(shape.parameters)} parameters{active}, in {shape.layers} "
        f"layers of width {shape.hidden:,} with {mixing}{experts}.",
        f"A step is {job.global_batch:,} sequences of {job.seq_len:,} tokens in "
        f"{job.precision.upper()}.",
        f"A node has {cluster.gpus_per_node} {cluster.gpu} of {cluster.memory_gb:g} GiB, "
        f"{'in a mesh' if cluster.topology == 'mesh' else 'on a switch'} with links of "
        f"{cluster.link_gb_per_s:g} GB/s, and {cluster.nics_per_node} NICs of "
        f"{cluster.nic_gb_per_s:g} GB/s.",
    ]


def verdict(job: Job, best: pd.Series, limit_gb: float) -> str:
    """Give the answer: the best layout with its step time and memory, or that none fits."""
    subject = f"{job.model.name} on {job.gpus:,} {job.cluster.gpu}"
    if not best.fits:
        return (
            f"No layout of {subject} is sure to fit: the smallest takes {best.memory_gb:,.0f} GiB, "
            f"or up to {best.memory_high_gb:,.0f}, and the limit is {limit_gb:,.0f}. "
            "Add GPUs, shorten the sequences or remove a pin."
        )
    low, middle, high = map(
        format_number, best[["step_time_low_s", "step_time_s", "step_time_high_s"]]
    )
    return (
        f"Best for {subject}: {best.layout}. A step takes {middle} s "
        f"({low} to {high}, {'anchored' if best.anchored else 'unanchored'}) "
        f"and {best.memory_gb:,.0f} GiB on the fullest GPU."
    )


def why_it_wins(breakdown: pd.DataFrame) -> list[str]:
    """Set the first layout of a breakdown against each of the others."""
    if breakdown.empty:
        return []
    seconds = breakdown.pivot(index="part", columns="layout", values="seconds")
    winner, *rivals = breakdown.layout.unique()
    step, sentences = seconds[winner].sum(), []
    for rival in rivals:
        extra = (seconds[rival] - seconds[winner]).sort_values(ascending=False)
        lost = _listed(extra[extra > _NOTICEABLE * step].head(2))
        won = _listed(-extra[extra < -_NOTICEABLE * step].tail(1))
        causes = (f": it loses {lost}" if lost else "") + (
            f", and saves {won}" if lost and won else ""
        )
        sentences.append(f"“{rival}” takes {extra.sum() / step:.1%} longer{causes}.")
    return sentences


def held_back(layouts: pd.DataFrame, capacity_gb: float) -> str:
    """Say what the caution about memory costs, if a faster layout would probably fit."""
    likely = layouts[layouts.memory_gb <= capacity_gb].step_time_s.min()
    gain = layouts[layouts.fits].step_time_s.min() / likely - 1
    if not gain > 0.01:
        return ""
    return (
        f"Layouts up to {gain:.0%} faster fit by their estimate, but not by its upper bound and "
        "the margin. Anchors with measured memory narrow that bound."
    )


def main_points(
    job: Job, fitting: pd.DataFrame, own: pd.DataFrame | None, reasons: list[str]
) -> list[tuple[str, str]]:
    """List what belongs under the verdict: the job, the saving, the runner-up and the framework."""
    points = [("Job.", " ".join(describe_job(job)[:2]))]
    if fitting.empty:
        return points
    best, usual = fitting.iloc[0], fitting[fitting.schedule.isin(_MEGATRON_SCHEDULES)]
    if own is not None:
        points.append(("Your layout.", _against_own(own.iloc[0], best)))
    points += [("Next best.", reason) for reason in reasons[:1]]
    if best.schedule not in _MEGATRON_SCHEDULES:
        said = f"Primus has the {best.schedule} schedule, and Megatron-LM does not."
        for other in usual.head(1).itertuples():
            seconds = format_number(other.step_time_s)
            said += f" With Megatron-LM, use “{other.layout}”, at {seconds} s a step."
        points.append(("Framework.", said))
    return points


def _against_own(own: pd.Series, best: pd.Series) -> str:
    """Say what changing from the model file's own layout to the best would save."""
    saving = own.step_time_s - best.step_time_s
    outcome = (
        f"The best layout saves {format_number(saving)} s of that ({saving / own.step_time_s:.0%})."
        if saving > _NOTICEABLE * own.step_time_s
        else "No layout that is sure to fit is faster."
    )
    memory = "" if own.fits else f", and may need {own.memory_high_gb:,.0f} GiB, which is too much"
    return f"{own.layout} takes {format_number(own.step_time_s)} s a step{memory}. {outcome}"


def how_far_to_trust(calibration: Calibration) -> str:
    """Say how many measurements the step time and the memory rest on."""
    time, memory = calibration.time_anchors, calibration.memory_anchors
    if not time and not memory:
        return (
            "Unanchored: none of your own runs were given, and software alone moves a step time "
            "by tens of per cent. Run one of these layouts and pass its folder to `--anchors`."
        )
    return " ".join(
        f"{subject} is anchored on {count:,} measurement{'s' * (count > 1)}."
        if count
        else f"{subject} is unanchored."
        for subject, count in {"Step time": time, "Memory": memory}.items()
    )


def _listed(seconds: pd.Series) -> str:
    return " and ".join(
        f"{format_number(s)} s on {_CAUSES.get(part, part)}" for part, s in seconds.items()
    )


def _count(number: int) -> str:
    return f"{number / 1e9:,.1f} billion" if number >= 1e9 else f"{number / 1e6:,.3g} million"
