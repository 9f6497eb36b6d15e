"""Turn a run folder into a measurement, and an analysis's result into what the picker needs."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from leverbook.hardware import identify_gpu
from leverbook.hardware.nodes import read_platform
from leverbook.jobs import Run
from leverbook.loop.levers import Configuration
from leverbook.loop.measurement import FOM_LABELS, Advice, Analysis, Claim, HookChange, Measurement
from leverbook.loop.stack import Stack
from leverbook.telemetry import run_foms

MAX_LOSS_POINTS = 200
MAX_HOOK_CHANGES = 50
_PYTORCH_PREFETCH_FACTOR = 2
_LEAST_STEADY_STEPS = 4
_CHANGED = re.compile(r"lever: (\w+)=(\S+)(?: \((\w*)(?:, (.+):(\d+))?\))?\s*$")
_UNCHANGED = re.compile(r"lever: unchanged: (.+)")
_RATES = ("samples_per_s", "step_time_s", "epoch_time_s", "energy_per_sample_j")


def read_measurement(
    run: Run, blank: Measurement, configuration: Configuration, env: Mapping[str, str | None]
) -> Measurement:
    """Fill `blank` in from a run of `configuration` that has ended. It was given `env`."""
    seconds = run.ended - run.started if run.started and run.ended else None
    measurement = replace(blank, hosts=run.nodes, job_id=run.job_id, seconds=seconds)
    if failure := run.failure:
        if failure.blame == "workload":
            is_full = failure.cause == "out_of_memory"
            return replace(measurement, crash=failure.message, out_of_memory=is_full)
        if failure.cause == "hook" and configuration.hooks:
            return replace(measurement, not_in_effect=[failure.message])
        return replace(measurement, mishap=failure.message, was_refused=failure.blame == "refused")
    foms = run_foms(run) | run.foms
    reasons = dict.fromkeys(FOM_LABELS, "no GPU telemetry gave it") | run.unknown
    unknown = {name: f"Unknown: {reasons[name]}." for name in FOM_LABELS if foms.get(name) is None}
    witness = run.witness
    if witness and witness.disagreement and not witness.is_stated_count:
        foms |= dict.fromkeys(_RATES)
        unknown |= dict.fromkeys(_RATES, f"It is no measurement. {witness.disagreement}")
    head_start, prefetched = prefetch_bias(run)
    for name in _RATES:
        if figure := foms.get(name):
            foms[name] = figure / head_start if name == "samples_per_s" else figure * head_start
    # Where nothing counts the samples, the loader shows whether a step shrank.
    drawn = _samples_drawn(run)
    samples_per_step = run.samples_per_step or drawn
    said = _hook_lines(run) if configuration.hooks else []
    return replace(
        measurement,
        stack=_stack(run),
        foms={name: foms.get(name) for name in FOM_LABELS},
        unknown=unknown,
        steps=run.steps_done or None,
        samples_per_step=samples_per_step,
        loader_batch=run.observed.get("loader_batch_size"),
        samples_drawn=drawn,
        prefetched_share=prefetched,
        cut_short=run.was_stopped,
        losses=_loss_curve(run, samples_per_step or 1),
        not_in_effect=_not_in_effect(run, configuration, env, said),
        facts=_facts(run),
        hook_changes=_hook_changes(said)[:MAX_HOOK_CHANGES],
        consumed_per_s=witness.samples_per_s / head_start if witness else None,
        consumed_per_step=run.sample_count.samples if run.sample_count else None,
        tokens_per_s=(tokens := foms.get("tokens_per_s")) and tokens / head_start,
        counts_own_unit=bool(witness and witness.is_stated_count),
        step_rule=run.step_rule,
        optimizer_calls=run.optimizer_calls_per_step,
        replicas=run.replicas,
    )


def read_analysis(run: Measurement, result: Mapping[str, Any]) -> Analysis:
    """Take from the result of `leverbook analyze` what steers the next pick."""
    advice = [
        Advice(one["pattern"], one["share"], one["title"], one["where"], one["levers"])
        for one in result.get("advice", [])
        if one["verdict"] != "refuted" and one["changes_job"] and one["share"]
    ]
    return Analysis(
        run.name,
        run.levers,
        [Claim(claim["kind"], claim["share"], claim["verdict"]) for claim in result["claims"]],
        result["foms"]["matrix_tflops"],
        advice=advice,
        has_trace=bool(result["ranks"]),
    )


def prefetch_bias(run: Run) -> tuple[float, float]:
    """Allow for the batches that loader workers fetched while the job was warming up.

    They make the first timed steps look fast, the more so the more workers there are. Return how
    many times slower the later steps are, and the share of the steps that this leaves in doubt.
    """
    workers = run.observed.get("loader_workers")
    if not (workers and run.timed_steps and run.stepping):
        return 1.0, 0.0
    depth = run.observed.get("loader_prefetch_factor") or _PYTORCH_PREFETCH_FACTOR
    timed = run.steps[run.steps.phase == "timed"]
    first, last = timed.step.min(), timed.step.max()
    fed_until = math.ceil(workers * depth / _batches_a_step(run))
    if fed_until < first:
        return 1.0, 0.0
    # Workers deliver in bursts, so only whole rounds of them give their pace.
    round_steps = workers // math.gcd(workers, _batches_a_step(run))
    steady_steps = (last - fed_until) // round_steps * round_steps
    if steady_steps < _LEAST_STEADY_STEPS:
        return 1.0, min(float(fed_until - first + 1) / run.timed_steps, 1.0)
    whole, steady = (
        part.groupby("rank").seconds.mean().max()
        for part in (timed, timed[timed.step > last - steady_steps])
    )
    return max(1.0, float(steady / whole)), 0.0


def _samples_drawn(run: Run) -> int | None:
    """Return the samples that all replicas' loaders gave for the first step."""
    batch = run.observed.get("loader_batch_size")
    return batch * _batches_a_step(run) * run.replicas if batch else None


def _batches_a_step(run: Run) -> int:
    return run.observed.get("loader_first_batches") or 1


def _facts(run: Run) -> dict[str, Any]:
    if run.source != "step timer":
        return {"torch": bool(run.versions.get("torch")), "ranks": run.world_size}
    seen = {name: value for name, value in run.observed.items() if not isinstance(value, dict)}
    seen["has_epochs"] = any(journal.epoch_ends for journal in run.journals)
    seen["batches"] = run.steps_done * _batches_a_step(run)
    if timed := _timed_steps(run):
        seen["gc_share"] = max(
            sum(journal.pauses["garbage collection"].get(step, 0) for step in timed)
            / journal.seconds(timed)
            for journal in run.stepping
        )
    return {"loader_workers": None, **seen, "ranks": run.world_size}


def _timed_steps(run: Run) -> list[int]:
    steps = run.steps
    return sorted(set(steps.step[steps.phase == "timed"].tolist()))


def _not_in_effect(
    run: Run, configuration: Configuration, env: Mapping[str, str | None], said: list[str]
) -> list[str]:
    if not configuration.levers:
        return []
    found = []
    # What run.sh does, it does after the launcher has recorded the command and its variables.
    if not configuration.as_shipped:
        # The launcher reads a secret that is only named from its own environment.
        settings, variables = (
            {name: value for name, value in values.items() if not (value or "").startswith("${")}
            for values in (configuration.settings, {name: env[name] for name in configuration.env})
        )
        found += run.not_in_effect(settings, variables)
        for hook in configuration.hooks:
            found += run.not_in_effect(hook=hook)
    why = [match[1].strip() for line in said if (match := _UNCHANGED.search(line))]
    excuse = f" The hook says that {why[-1].rstrip('.')}." if why else ""
    for lever in configuration.in_force:
        if lever.proof and not any(map(re.compile(lever.proof).search, _log_lines(run))):
            found.append(f"No log has '{lever.proof.strip()}', the proof of {lever.id}.{excuse}")
    last = configuration.levers[-1]
    # The shipped hooks have proofs, so what they leave unchanged is theirs to say.
    if why and last.hook and not any(lever.proof for lever in configuration.in_force):
        found += [] if any(map(_CHANGED.search, said)) else [excuse.strip()]
    return list(dict.fromkeys(found))


def _hook_changes(said: list[str]) -> list[HookChange]:
    matches = (found.groups() for found in map(_CHANGED.search, said) if found)
    return [
        HookChange(name, value, subject or "", file, int(line) if line else None)
        for name, value, subject, file, line in matches
    ]


def _hook_lines(run: Run) -> list[str]:
    return list(dict.fromkeys(line for line in _log_lines(run) if "lever: " in line))


def _log_lines(run: Run) -> Iterator[str]:
    for path in run.logs:
        with path.open(encoding="utf-8", errors="replace") as log:
            yield from log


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
    versions, nodes = run.versions, str(run.manifest.workload.nodes)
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
