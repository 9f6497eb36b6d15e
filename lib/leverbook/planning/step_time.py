"""From layers to a step: the pipeline in closed form, data-parallel traffic and the optimizer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from leverbook.planning.collectives import all_gather, exposed, send
from leverbook.planning.constants import Constants
from leverbook.planning.layer_time import Parts, head_time, layer_time
from leverbook.planning.layouts import SPLIT_SCHEDULES
from leverbook.planning.run_arrays import Runs

PARTS = (
    *("matmul", "attention", "elementwise", "recompute", "host"),
    *("tensor traffic", "context traffic", "expert traffic", "pipeline traffic"),
    *("data traffic", "uneven stages", "bubble", "optimizer"),
)


@dataclass(frozen=True)
class Work:
    """The times of what a chunk can hold, in the order of `chunk_contents`, and of a send."""

    items: list[Parts]
    send: np.ndarray
    # What each pass of each chunk loses to a send that is not hidden.
    blocked: np.ndarray

    def passes(self) -> list[np.ndarray]:
        return [sum(parts.values(), np.zeros((3, len(self.send)))) for parts in self.items]


def work_of(r: Runs, k: Constants) -> Work:
    dense = layer_time(r, k, routed=False)
    routed = layer_time(r, k, routed=True) if r.experts.any() else {}

    def again(layer: Parts) -> Parts:
        forward = sum((seconds[0] for seconds in layer.values()), np.zeros(len(r)))
        return {"recompute": np.outer([0, 1, 0], k.recompute_cost * forward)}

    # Megatron sends each GPU's slice and gathers on arrival, with or without sp.
    hop = send(r, k, 2 * r.tokens * r.hidden / r.tp, r.pp, r.gpus / r.pp)
    items = [dense, routed, again(dense), again(routed), head_time(r, k)]
    return Work(items, k.pipeline_overlap * hop, (1 - k.pipeline_overlap) * hop)


def step_parts(r: Runs, k: Constants) -> Parts:
    """Split each run's step, as the average stage spends it, into `PARTS`."""
    s, work = r.stages, work_of(r, k)
    counts = [s.dense, s.routed, s.dense_redone, s.routed_redone, s.has_head]
    passes = np.einsum("is,iks->ks", counts, s.of(np.array(work.passes())))
    passes[:2] += s.of(r.vpp * work.blocked)
    slowest = s.where_largest(passes.sum(axis=0))
    parts = {name: np.zeros(len(r)) for name in PARTS}
    for count, item in zip(counts, work.items, strict=True):
        times = r.microbatches * s.total(count) / r.pp
        for name, seconds in item.items():
            parts[name] += times * seconds.sum(axis=0)
    parts["pipeline traffic"] = r.microbatches * 2 * r.vpp * work.blocked
    others = (s.total(passes) - passes[:, slowest]) / np.maximum(r.pp - 1, 1)
    lead = (passes[:, slowest] - others).sum(axis=0).clip(0)
    parts["uneven stages"] = r.microbatches * lead * (r.pp - 1) / r.pp
    parts["bubble"] = k.bubble_scale * bubble(r, passes[:, slowest], others, work.send)
    parts["data traffic"] = _data_traffic(r, k, passes[:, slowest])
    updated = np.where(s.of(r.zero) > 0, s.shard, sum(s.parameters.values()))
    parts["optimizer"] = s.largest(updated) * k.optimizer_bytes / r.hbm_rate
    parts["optimizer"] += k.step_ms / 1e3
    return {name: k.pace * seconds for name, seconds in parts.items()}


def step_time(r: Runs, k: Constants) -> np.ndarray:
    return np.sum(list(step_parts(r, k).values()), axis=0)


def bubble(r: Any, slowest: np.ndarray, others: np.ndarray, hop: np.ndarray) -> np.ndarray:
    """Estimate the idle time of the slowest stage from its passes and the mean of the others'.

    With equal passes these are the closed forms of Narayanan et al. 2021 and Qi et al. 2024.
    """
    forward, backward, weight = others
    whole, depth, m = others.sum(axis=0), r.pp - 1, r.microbatches
    # V-min has no room to shift its passes, so the longest kind sets the length of every slot.
    slack = np.maximum(3 * slowest[:2].max(axis=0) - slowest.sum(axis=0), 0) * (depth > 1)
    ramps = {
        "interleaved": depth * whole / r.vpp,
        "zb1p": depth * np.maximum(forward + backward - weight, forward),
        "zb2p": depth * forward,
        "zbv": depth * np.maximum(forward + backward - 1.5 * weight, forward / 2),
        "v-half": depth * (forward + backward - weight / 2),
        "v-min": depth * (forward + backward) + m * slack,
    }
    ramp = np.select([r.schedule == name for name in ramps], list(ramps.values()), depth * whole)
    # With few micro-batches, the way of the first one through all stages and back is the limit.
    round_trip = depth * (forward + backward) - (m - 1) * slowest.sum(axis=0) / r.vpp
    return np.maximum(ramp, round_trip) + 2 * depth * hop


def _data_traffic(r: Runs, k: Constants, passes: np.ndarray) -> np.ndarray:
    s = r.stages
    common, experts = (s.largest(s.parameters[kind]) for kind in ("common", "experts"))
    # FSDP moves each layer by itself, and pays the latency each time.
    pieces = np.where(r.reshards, r.layers + 2, 1)
    gather = pieces * all_gather(r, k, 2 * common / pieces, r.replicas, r.tp)
    gather += (
        pieces * all_gather(r, k, 2 * experts / pieces, r.expert_replicas, r.ep) * (experts > 0)
    )
    forward, backward = passes[0], passes[1] + passes[2]
    each_microbatch = exposed(gather, forward, k.fsdp_overlap)
    each_microbatch += exposed(2 * gather, backward, k.fsdp_overlap)
    # Gradients are FP32. Unsharded they are all-reduced; else scattered, and the weights gathered.
    # Only the first forward pass and the last backward pass can hide that, and not when
    # the weight gradients are put off.
    reach = np.where(r.vpp > 1, np.minimum(r.pp, r.microbatches), 1)
    reach = np.where(r.among("schedule", SPLIT_SCHEDULES), 0, reach)
    once = exposed(np.where(r.zero == 0, 4, 2) * gather, reach * backward, k.gradient_overlap)
    once += exposed(np.where(r.zero == 0, 0, gather), reach * forward, k.gradient_overlap)
    return np.where(r.reshards, r.microbatches * each_microbatch, once)
