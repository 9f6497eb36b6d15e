"""Seconds that one GPU spends on one micro-batch in a layer, or in the head.

A time is an array of three rows (forward, input gradient, weight gradient) and a column per run.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import ndtri

from leverbook.planning.collectives import all_gather, all_to_all, exposed, send
from leverbook.planning.constants import Constants
from leverbook.planning.run_arrays import Runs
from leverbook.planning.shapes import (
    attention_share,
    key_value_width,
    keys_per_query,
    latent_width,
    mlp_share,
    other_width,
    query_width,
    up_matrices,
)

Parts = dict[str, np.ndarray]

TILE_ELEMENTS = 128 * 256
# Flash attention also computes the masked half of the blocks on the diagonal, and has a prologue.
ATTENTION_EXTRA_KEYS = 192
# Over the second generation (Dao 2023; Shah et al. 2024).
FLASH_SPEEDUP = {"flash1": 0.5, "flash3": 1.5}
# The share of a compute-bound product's memory traffic that shows in its time.
UNHIDDEN_TRAFFIC = 0.3
# How sharply a layer turns from bound by the GPU to bound by the host.
HOST_SHARPNESS = 6
# A chunked scan takes about 8, and is assumed to reach a third of the rate of flash attention.
SCAN_FLOPS_PER_STATE = 24
# Per logit and pass: Megatron's own fused loss reads BF16 twice and writes FP32.
FUSED_LOSS_BYTES = 8
_INPUT_GRADIENT = np.array([[0.0], [1.0], [0.0]])


def layer_time(r: Runs, k: Constants, routed: bool) -> Parts:
    """Split a dense layer's time, or that of a layer of experts, into its causes."""
    matmul = attention_share(r) * _projections(r, k)
    if (other := other_width(r)).any():
        matmul += _linear(r, k, r.tokens, r.hidden, other / r.tp)
    mixed = attention_share(r) * (query_width(r) + key_value_width(r)) + other
    widths = 10 * r.hidden / r.sequence_shards + 2 * mixed / r.tp
    attention = _attention(r, k) + _scan(r, k)
    parts: Parts = {}
    if routed:
        # All wait for the GPU whose experts drew the most tokens.
        busiest = _busiest_load(r, k)
        copies, local = busiest * r.routed_copies, np.maximum(r.experts / r.ep, 1)
        matmul += _mlp(r, k, r.tokens / r.tp * copies / local, r.moe_ffn, local)
        matmul += _mlp(r, k, r.tokens, r.shared_ffn / r.tp)
        matmul += _linear(r, k, r.tokens / r.tp, r.hidden, r.experts)
        matmul += _dispatch_by_product(r, k)
        widths += (up_matrices(r) + 1) * (copies * r.moe_ffn + r.shared_ffn) / r.tp
        widths += k.routing_passes * 2 * copies * r.hidden / r.tp * (r.dispatcher != "einsum")
        parts["expert traffic"] = _expert_traffic(r, k, busiest, matmul, attention)
    else:
        matmul += mlp_share(r) * _mlp(r, k, r.tokens, r.ffn / r.tp)
        widths += mlp_share(r) * (up_matrices(r) + 1) * r.ffn / r.tp
    nbytes = 2 * k.elementwise_passes * widths
    nbytes += r.unfused_norm * 2 * k.norm_bytes * r.hidden / r.sequence_shards
    parts["matmul"], parts["attention"] = matmul, attention
    parts["elementwise"] = _both_ways(r.tokens * nbytes / r.hbm_rate, backward=1.5)
    # Routed experts take their tokens where sequence parallelism leaves them.
    blocks = np.minimum(attention_share(r) + r.mixer_layers / r.layers, 1)
    blocks += r.shared_ffn > 0 if routed else mlp_share(r)
    parts["tensor traffic"] = _both_ways(_tensor_traffic(r, k, blocks, matmul[0]))
    parts["context traffic"] = _context_traffic(r, k, parts["attention"])
    parts["recompute"] = _INPUT_GRADIENT * k.recompute_cost * _selectively_repeated(r, parts)
    busy = np.sum(list(parts.values()), axis=0)
    gpu = busy.sum(axis=0)
    host = (k.host_ms + (r.tp > 1) * k.tensor_host_ms + routed * k.expert_host_ms) / 1e3
    parts["host"] = busy * ((1 + (host / gpu) ** HOST_SHARPNESS) ** (1 / HOST_SHARPNESS) - 1)
    return parts


def head_time(r: Runs, k: Constants) -> Parts:
    """Time the product with the vocabulary, which FP8 recipes leave in BF16, and the loss."""
    matmul = _linear(r, k, r.tokens, r.hidden, r.vocab / r.tp, quantised=False)
    unfused = k.loss_bytes / r.tp + (r.tp > 1) * k.gathered_loss_bytes
    nbytes = r.tokens * r.vocab * np.where(r.fused_loss == 1, FUSED_LOSS_BYTES / r.tp, unfused)
    return {
        "matmul": matmul,
        "elementwise": _both_ways(nbytes / r.hbm_rate),
        "tensor traffic": _both_ways(_tensor_traffic(r, k, 1, matmul[0])),
    }


def _both_ways(forward: np.ndarray, backward: float = 1.0) -> np.ndarray:
    return np.stack([forward, backward * forward, np.zeros_like(forward)])


def _linear(
    r: Runs,
    k: Constants,
    tokens: Any,
    inputs: Any,
    outputs: Any,
    copies: Any = 1,
    quantised: bool = True,
) -> np.ndarray:
    """Time a linear layer, or `copies` of it in one grouped product."""
    is_fp8 = (r.precision == "fp8") & quantised
    rate = r.best_flops * k.matmul_efficiency * np.where(is_fp8, k.fp8_speedup, 1)
    # Each of the three products sums over another side. Its last wave of tiles is partly idle.
    idle_outputs = k.matmul_tail * r.compute_units * TILE_ELEMENTS
    sides = np.stack([inputs, outputs, tokens])
    volume = copies * tokens * inputs * outputs
    arithmetic = 2 * (volume + np.minimum(idle_outputs * sides, 4 * volume)) / rate
    traffic = 2 * copies * (tokens * (inputs + outputs) + inputs * outputs) / r.hbm_rate
    seconds = np.maximum(arithmetic + UNHIDDEN_TRAFFIC * traffic, traffic)
    seconds[2] += k.accumulation_bytes * copies * inputs * outputs / r.hbm_rate
    return seconds * (volume > 0)


def _mlp(r: Runs, k: Constants, tokens: Any, width: Any, copies: Any = 1) -> np.ndarray:
    up = _linear(r, k, tokens, r.hidden, up_matrices(r) * width, copies)
    return up + _linear(r, k, tokens, width, r.hidden, copies)


def _projections(r: Runs, k: Constants) -> np.ndarray:
    """Time the products around attention."""
    query, latent = query_width(r) / r.tp, r.kv_rank > 0
    key_value = np.maximum(r.kv_heads / r.tp, 1) * (r.head_dim + r.v_dim)
    direct = np.where(r.q_rank > 0, 0, query) + np.where(latent, 0, key_value)
    seconds = _linear(r, k, r.tokens, r.hidden, direct)
    seconds += _linear(r, k, r.tokens, r.heads * r.v_dim / r.tp, r.hidden)
    if latent.any():
        seconds += _linear(r, k, r.tokens / r.sequence_shards, r.hidden, latent_width(r))
        seconds += _linear(r, k, r.tokens, r.q_rank, query)
        seconds += _linear(r, k, r.tokens, r.kv_rank, key_value)
    return seconds


def _attention(r: Runs, k: Constants) -> np.ndarray:
    """Flash kernels skip what is masked; the others write every score to memory."""
    flops_per_key = 2 * r.tokens * (query_width(r) + r.heads * r.v_dim) / r.tp
    keys = keys_per_query(r, r.seq_len) + attention_share(r) * ATTENTION_EXTRA_KEYS * r.cp
    generations = [np.char.startswith(r.kernel, name) for name in FLASH_SPEEDUP]
    speedup = np.select(generations, list(FLASH_SPEEDUP.values()), 1)
    flash = flops_per_key * keys / (r.best_flops * k.attention_efficiency * speedup)
    scores = r.tokens * r.seq_len * r.heads / r.tp
    unfused = flops_per_key * r.seq_len / (r.best_flops * k.matmul_efficiency)
    unfused += scores * k.score_bytes * np.where(r.kernel == "torch", 2, 1) / r.hbm_rate
    return np.where(r.is_flash, _both_ways(flash, 2.5), _both_ways(attention_share(r) * unfused, 2))


def _scan(r: Runs, k: Constants) -> np.ndarray:
    """Time the recurrence of Mamba or linear attention, which costs the same for every token."""
    flops = SCAN_FLOPS_PER_STATE * r.mixer_state * r.mixer_layers / r.layers * r.tokens / r.tp
    return _both_ways(flops / (r.best_flops * k.attention_efficiency), 2.5)


def _busiest_load(r: Runs, k: Constants) -> np.ndarray:
    """Return the most tokens that a GPU's experts get, over the mean: the largest of ep draws."""
    is_even = (r.balanced == 1) | (r.capacity_factor > 0)
    scatter = k.expert_imbalance / np.sqrt(np.maximum(r.experts / r.ep, 1))
    return 1 + ~is_even * scatter * ndtri(r.ep / (r.ep + 1))


def _dispatch_by_product(r: Runs, k: Constants) -> np.ndarray:
    """GShard and MaxText sort tokens, and gather them again, by products with a one-hot mask."""
    flops = 2 * 2 * r.tokens / r.tp * (r.seq_len / r.cp * r.routed_copies) * r.hidden
    seconds = flops / (r.best_flops * k.matmul_efficiency) * (r.dispatcher == "einsum")
    # Only the mask that gathers has a gradient.
    return _both_ways(seconds, 1.5)


def _expert_traffic(
    r: Runs, k: Constants, busiest: np.ndarray, matmul: np.ndarray, attention: np.ndarray
) -> np.ndarray:
    """Tokens go out and come back; FP8 halves the way out."""
    nbytes = busiest * r.tokens / r.tp * r.hidden * np.where(r.precision == "fp8", 1.5, 2)
    traffic = 2 * all_to_all(r, k, nbytes, r.ep, r.routed_copies)
    # A forward pass paired with another micro-batch's backward pass hides behind either.
    paired = exposed(traffic, (matmul + attention).sum(axis=0) / 2, k.paired_overlap)
    alone = exposed(traffic, matmul[0], k.expert_overlap)
    return _both_ways(np.where(r.ep_overlap == 1, paired, alone))


def _tensor_traffic(r: Runs, k: Constants, blocks: Any, compute: np.ndarray) -> np.ndarray:
    """Each block ends in an all-reduce, which sequence parallelism splits and may overlap."""
    traffic = 2 * blocks * all_gather(r, k, 2 * r.tokens * r.hidden, r.tp)
    return np.where(r.sp == 1, exposed(traffic, compute, k.tensor_overlap), traffic)


def _context_traffic(r: Runs, k: Constants, attention: np.ndarray) -> np.ndarray:
    """Keys and values go round a ring; on the way back their gradients go with them."""
    ring = (r.cp - 1) * send(r, k, 2 * r.tokens * key_value_width(r) / r.tp, r.cp, r.tp)
    return exposed(_both_ways(attention_share(r) * ring, 2), attention, k.context_overlap)


def _selectively_repeated(r: Runs, parts: Parts) -> np.ndarray:
    forward = {name: seconds[0] for name, seconds in parts.items()}
    return np.select(
        [r.recompute == "selective", r.recompute == "selective_op", r.recompute == "norm+act"],
        [
            forward["attention"] + forward["context traffic"],
            (forward["matmul"] + forward["tensor traffic"]) / 2 + forward["elementwise"],
            forward["elementwise"] / 2,
        ],
    )
