"""The physical constants of the cost model: their defaults, and how far software moves them.

`benchmarks/bench_plan_defaults.py` derives the defaults from published runs.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from scipy.special import expit, logit


def _constant(default: float, spread: float, meaning: str, share: bool = False) -> Any:
    """`spread` is a standard deviation of the logarithm, or of the log-odds for a share."""
    return field(default=default, metadata={"spread": spread, "meaning": meaning, "share": share})


@dataclass(frozen=True)
class Constants:
    pace: float = _constant(1, 0.15, "Factor on all times")
    matmul_efficiency: float = _constant(0.885, 0.08, "Rate of large products over the best known")
    matmul_tail: float = _constant(0.338, 0.7, "Waves of tiles that a product leaves idle")
    fp8_speedup: float = _constant(1.84, 0.06, "Rate of FP8 products over BF16")
    attention_efficiency: float = _constant(0.329, 0.25, "Rate of attention over the best product")
    elementwise_passes: float = _constant(1.91, 0.5, "Memory traffic over that of ideal fusion")
    norm_bytes: float = _constant(30, 0.5, "Traffic that an unfused norm adds, per element")
    score_bytes: float = _constant(12, 0.4, "Traffic of unfused attention, per score")
    loss_bytes: float = _constant(13.3, 0.7, "Traffic of an unfused loss, per logit")
    gathered_loss_bytes: float = _constant(0.808, 2.0, "Traffic per logit that tp does not split")
    accumulation_bytes: float = _constant(3.24, 0.8, "Traffic to add up a gradient, per parameter")
    recompute_cost: float = _constant(0.956, 0.1, "A repeated forward pass over the first")
    routing_passes: float = _constant(3.94, 0.6, "Traffic to sort tokens, over one copy")
    host_ms: float = _constant(3.35, 0.8, "Host time to launch a dense layer")
    tensor_host_ms: float = _constant(1.01, 0.8, "Further host time for tp's collectives")
    expert_host_ms: float = _constant(5.02, 0.7, "Further host time for a layer of experts")
    step_ms: float = _constant(83.3, 1.2, "Fixed time of a step")
    optimizer_bytes: float = _constant(67, 0.7, "Traffic of the optimizer, per parameter")
    link_efficiency: float = _constant(0.657, 0.6, "Share of a node's link rate reached", True)
    nic_efficiency: float = _constant(0.857, 1.0, "Share of the NIC rate reached", True)
    congestion: float = _constant(
        0.0192, 2.0, "Power of the nodes by which the NIC rate falls", True
    )
    latency_scale: float = _constant(1.2, 0.8, "Factor on the cluster's latencies")
    tensor_overlap: float = _constant(0.165, 1.2, "Share of sequence-parallel traffic hidden", True)
    context_overlap: float = _constant(0.698, 1.0, "Share of context-parallel traffic hidden", True)
    expert_overlap: float = _constant(0.395, 1.0, "Share of expert traffic hidden", True)
    paired_overlap: float = _constant(0.773, 1.0, "Share hidden by another micro-batch", True)
    expert_imbalance: float = _constant(0.132, 0.8, "Scatter of an expert's load over the mean")
    pipeline_overlap: float = _constant(0.605, 1.2, "Share of pipeline sends hidden", True)
    gradient_overlap: float = _constant(0.449, 1.5, "Share of gradient traffic hidden", True)
    fsdp_overlap: float = _constant(0.872, 1.0, "Share of FSDP traffic hidden", True)
    bubble_scale: float = _constant(1.05, 0.2, "Pipeline bubble over that of an ideal schedule")

    gradient_size: float = _constant(5.02, 0.3, "Bytes of gradient per parameter")
    optimizer_size: float = _constant(12.3, 0.15, "Bytes of optimizer state per parameter")
    activation_scale: float = _constant(1.24, 0.2, "Factor on the activations that tp splits")
    residual_scale: float = _constant(1.19, 0.3, "Factor on the activations that only sp splits")
    gathered_input_size: float = _constant(1.78, 1.5, "Bytes per element that sp gathers and keeps")
    norm_size: float = _constant(6, 0.5, "Bytes that an unfused norm keeps, per element")
    logit_size: float = _constant(11.9, 0.4, "Bytes per logit of an unfused loss")
    gathered_logit_size: float = _constant(0.667, 2.0, "Bytes per logit that tp does not split")
    overhead_gb: float = _constant(0.842, 0.7, "GiB of workspaces and buffers")

    def coordinates(self, names: tuple[str, ...]) -> np.ndarray:
        """Place constants on scales that have no bounds, in units of their spreads."""
        scale = [(logit if ABOUT[n]["share"] else np.log)(getattr(self, n)) for n in names]
        return np.array(scale) / [ABOUT[name]["spread"] for name in names]

    def moved(self, names: tuple[str, ...], steps: np.ndarray) -> Constants:
        """Return these constants with each of `names` moved by so many of its spreads.

        With a row of `steps` for each run, each of those constants becomes an array.
        """
        places = (self.coordinates(names) + steps) * [ABOUT[name]["spread"] for name in names]
        moved = {
            name: (expit if ABOUT[name]["share"] else np.exp)(place)
            for name, place in zip(names, places.clip(-20, 20).T, strict=True)
        }
        return Constants(**vars(self) | moved)


ABOUT = {constant.name: constant.metadata for constant in fields(Constants)}
_FIRST_OF_MEMORY = list(ABOUT).index("gradient_size")
TIME_CONSTANTS = tuple(ABOUT)[:_FIRST_OF_MEMORY]
MEMORY_CONSTANTS = tuple(ABOUT)[_FIRST_OF_MEMORY:]
