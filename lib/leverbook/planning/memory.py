"""Bytes on one GPU of each pipeline stage at its fullest moment, by component."""

from __future__ import annotations

import numpy as np

from leverbook.planning.constants import Constants
from leverbook.planning.run_arrays import Runs
from leverbook.planning.shapes import (
    attention_share,
    dense_layer_parameters,
    key_value_width,
    latent_width,
    mlp_parameters,
    mlp_share,
    other_width,
    query_width,
    unrouted_parameters,
    up_matrices,
)

GIB = 2**30
COMPONENTS = ("weights", "gradients", "optimizer", "activations", "logits", "buffers")
# Per score of unfused attention: the softmax, its dropout and the mask (Korthikanti et al. 2022).
SCORE_SIZE = 5
# Megatron's own fused loss keeps an FP32 copy beside the logits, and later beside their gradient.
FUSED_LOGIT_SIZE = 6


def layer_activations(r: Runs, k: Constants, routed: bool, whole: bool = False) -> np.ndarray:
    """Return what a layer keeps for its backward pass; `whole` ignores selective recomputation."""
    mode = np.full(len(r), "none") if whole else r.recompute
    # An MLP keeps what goes into its activation function and, unless recomputed, what comes out.
    kept = up_matrices(r) + (mode != "norm+act")
    if routed:
        mlp = r.routed_copies * (kept * r.moe_ffn + 2 * r.hidden) + kept * r.shared_ffn
    else:
        mlp = mlp_share(r) * kept * r.ffn
    attention = query_width(r) + key_value_width(r) + r.heads * r.v_dim
    scores = ~r.is_flash * (mode != "selective") * SCORE_SIZE * r.heads * r.seq_len
    split = (attention_share(r) * (2 * attention + scores) + 2 * (mlp + other_width(r))) / r.tp
    # The input and the output of each of two norms.
    norms = np.where(mode == "norm+act", 4, 8 + 2 * k.norm_size * r.unfused_norm)
    residual = (norms * r.hidden + 4 * latent_width(r)) / r.sequence_shards
    gathered = (r.sequence_shards > 1) * k.gathered_input_size * r.hidden
    nbytes = r.tokens * (k.activation_scale * split + k.residual_scale * residual + gathered)
    # Keeping every other product's output leaves about a third.
    return np.where(mode == "selective_op", nbytes / 3, nbytes)


def in_flight(r: Runs) -> np.ndarray:
    """Return how many micro-batches of activations each stage holds at once."""
    s = r.stages
    pp, vpp, after = s.of(r.pp), s.of(r.vpp), s.of(r.pp) - 1 - s.number
    held = {
        "interleaved": (2 * after + (vpp - 1) * pp + 1) / vpp,
        "zb1p": pp,
        "zb2p": 2 * pp,
        "zbv": pp,
        "v-half": (pp + 1) / 2 + (pp % 2 == 0),
        "v-min": np.ceil((pp + 2) / 3),
    }
    chosen = np.select([s.of(r.schedule == name) for name in held], list(held.values()), after + 1)
    return np.minimum(chosen, s.of(r.microbatches))


def stage_memory(r: Runs, k: Constants) -> dict[str, np.ndarray]:
    """Return `COMPONENTS` for every stage of every run, in GiB."""
    s = r.stages
    whole, each = sum(s.parameters.values()), np.ones(len(r))
    resident = np.where(s.of(r.reshards), s.shard, whole)
    # FP8 keeps a quantised copy of each weight, and its transpose.
    weight_size = np.where(r.precision == "fp8", 4, 2)
    unfused = k.logit_size / r.tp + (r.tp > 1) * k.gathered_logit_size
    logit_size = np.where(r.fused_loss == 1, FUSED_LOGIT_SIZE / r.tp, unfused)
    parts = {
        "weights": resident * s.of(weight_size),
        "gradients": np.where(s.of(r.zero == 2), s.shard, resident) * s.of(k.gradient_size * each),
        "optimizer": np.where(s.of(r.zero > 0), s.shard, whole) * s.of(k.optimizer_size * each),
        "activations": _activations(r, k),
        "logits": s.has_head * s.of(r.tokens * r.vocab * logit_size),
        "buffers": s.of(k.overhead_gb * GIB + _gathered(r) + _expert_buffers(r)),
    }
    return {name: nbytes / GIB for name, nbytes in parts.items()}


def peak_memory(r: Runs, k: Constants) -> np.ndarray:
    """Return the GiB on each run's fullest GPU."""
    return r.stages.largest(np.sum(list(stage_memory(r, k).values()), axis=0))


def _activations(r: Runs, k: Constants) -> np.ndarray:
    s = r.stages
    kept = (s.dense - s.dense_redone) * s.of(layer_activations(r, k, routed=False))
    kept += (s.routed - s.routed_redone) * s.of(layer_activations(r, k, routed=True))
    kept += (s.dense_redone + s.routed_redone) * s.of(2 * r.tokens * r.hidden / r.sequence_shards)
    # The layer that is being recomputed is whole for a moment.
    dense, routed = (s.of(layer_activations(r, k, kind, whole=True)) for kind in (False, True))
    at_work = np.maximum(dense * (s.dense > 0), routed * (s.routed > 0))
    return kept * in_flight(r) + at_work * s.of(r.recompute != "none")


def _gathered(r: Runs) -> np.ndarray:
    """FSDP holds two whole layers and a whole gradient, and the same for one embedding table."""
    experts = r.experts / r.ep * mlp_parameters(r, r.moe_ffn)
    layer = np.maximum(dense_layer_parameters(r) / r.tp, unrouted_parameters(r) / r.tp + experts)
    nbytes = (2 * 2 + 2) * layer + (2 + 2) * r.vocab * r.hidden / r.tp
    return nbytes * ((r.zero >= 2) & (r.pp == 1))


def _expert_buffers(r: Runs) -> np.ndarray:
    """Tokens on their way to and from the experts, in buffers for sending and for receiving."""
    return 8 * r.tokens / r.tp * r.routed_copies * r.hidden * (r.ep > 1)
