"""Turn a run folder into a measurement."""

from __future__ import annotations

import math
import re
from dataclasses import replace

import numpy as np

from leverbook.hardware import identify_gpu
from leverbook.hardware.nodes import read_platform
from leverbook.jobs import Run
from leverbook.loop.levers import Configuration
from leverbook.loop.loader import batch_fill, epoch_samples, prefetched_share, samples_drawn
from leverbook.loop.measurement import FOM_LABELS, Measurement
from leverbook.loop.stack import Stack
from leverbook.telemetry import run_foms

MAX_LOSS_POINTS = 200


def read_measurement(
    run: Run, blank: Measurement, configuration: Configuration, first: Measurement | None
) -> Measurement:
    """Fill `blank` in from a run of `configuration` that has ended. `first` is the campaign's."""
    measurement = replace(blank, hosts=run.nodes, job_id=run.job_id)
    if failure := run.failure:
        if failure.blame == "workload":
            return replace(measurement, crash=failure.message)
        if failure.cause == "hook" and configuration.hooks:
            return replace(measurement, not_in_effect=[failure.message])
        return replace(measurement, mishap=failure.message, was_refused=failure.blame == "refused")
    foms = run_foms(run) | run.foms
    if first and (fill := batch_fill(run, first.epoch_samples)) < 1:
        rate, energy = foms["samples_per_s"], foms["energy_per_sample_j"]
        foms["samples_per_s"] = rate and rate * fill
        foms["energy_per_sample_j"] = energy and energy / fill
    reasons = dict.fromkeys(FOM_LABELS, "no GPU telemetry gave it") | run.unknown
    # Where the workload does not count its samples, the loader shows whether a step shrank.
    drawn = samples_drawn(run)
    samples_per_step = run.samples_per_step or drawn
    return replace(
        measurement,
        stack=_stack(run),
        foms={name: foms.get(name) for name in FOM_LABELS},
        unknown={
            name: f"Unknown: {why.replace('`', '')}."
            for name, why in reasons.items()
            if foms[name] is None
        },
        steps=run.steps_done or None,
        samples_per_step=samples_per_step,
        loader_batch=run.observed.get("loader_batch_size"),
        samples_drawn=drawn,
        epoch_samples=epoch_samples(run),
        prefetched_share=prefetched_share(run),
        cut_short=run.was_stopped,
        losses=_loss_curve(run, samples_per_step or 1),
        not_in_effect=_not_in_effect(run, configuration),
    )


def _not_in_effect(run: Run, configuration: Configuration) -> list[str]:
    if not configuration.levers:
        return []
    found = run.not_in_effect(configuration.settings, configuration.env)
    for hook in configuration.hooks:
        found += run.not_in_effect(hook=hook)
    found += [
        f"No log has '{lever.proof}', the proof of {lever.id}."
        for lever in configuration.in_force
        if lever.proof and not _is_logged(run, re.compile(lever.proof))
    ]
    return list(dict.fromkeys(found))


def _is_logged(run: Run, proof: re.Pattern[str]) -> bool:
    for path in run.logs:
        with path.open(encoding="utf-8", errors="replace") as log:
            if any(map(proof.search, log)):
                return True
    return False


def _loss_curve(run: Run, samples_per_step: float) -> list[tuple[float, float | None]]:
    points = run.losses[["step", "loss"]].to_numpy(dtype=float)
    if not len(points):
        return []
    means = [
        part.mean(axis=0) for part in np.array_split(points, min(len(points), MAX_LOSS_POINTS))
    ]
    return [
        (float(step * samples_per_step), float(loss) if math.isfinite(loss) else None)
        for step, loss in means
    ]


def _stack(run: Run) -> Stack:
    versions, nodes = run.versions, str(run.manifest["workload"]["nodes"])
    if not versions.get("torch"):
        return Stack(nodes=nodes)
    gpu: str | None = ""
    vendor = ""
    if len(ranks := run.ranks.dropna(subset="gpu_name")):
        # In a container the driver may call any card "AMD Radeon Graphics".
        names = [ranks.gpu_name.iloc[0]]
        names += [node.facts.get("gpu_model") for node in read_platform(run.folder).nodes[:1]]
        gpu = next((known.name for known in map(identify_gpu, names) if known), names[0] or None)
        vendor = "amd" if versions.get("rocm") else "nvidia"
    rocm, cuda = (versions.get(name) or "" for name in ("rocm", "cuda"))
    return Stack(gpu, vendor, nodes, versions["torch"], rocm, cuda)
