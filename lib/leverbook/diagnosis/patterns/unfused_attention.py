"""Attention writes its scores to memory: a batched product, a softmax over it, and another product.

Not a product without a softmax, nor a router's or a loss's softmax, which has no product around
it of the same size. Where a trace has no ops, the kernels' names serve. A fused kernel is
estimated from the FLOPs of the two products.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from math import prod

import numpy as np

from leverbook.diagnosis.patterns.match import (
    AdviceLimits,
    Match,
    Stake,
    how_often,
    shortened,
    spent,
    without_launches,
)
from leverbook.diagnosis.patterns.op_calls import OpCall, op_sequences
from leverbook.traces import ReplayedJob, ReplayedRank

_SOFTMAX = (
    r"^aten::(_softmax|_softmax_backward_data|_masked_softmax)$|Scaled\w*Softmax"
    r"|^triton_(?!.*log_softmax).*softmax"
)
# The template's `true` makes it a log-softmax, which is a loss's.
_SOFTMAX_KERNEL = (
    r"softmax_warp_(for|back)ward<[^>]*?\d+, (false|\(bool\)0)|cunn_SoftMax(?!.*LogSoftMax)"
)
_OTHER_OP = re.compile(r"^aten::(add)?mm$|conv|attention|norm|topk|sort")
_OTHER_KERNELS = ("Convolution", "Normalization", "Indexing", "Communication")
# How many ops may lie between the softmax and a product: scaling, masks, casts and dropout.
_REACH = 12
# The part of the attainable matrix rate that fused kernels reach.
_FUSED_EFFICIENCY = 0.4


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    is_softmax = rank.matches("op", _SOFTMAX)
    # Beside a fused attention kernel, a bare softmax between two products is likelier a router's.
    if not rank.matches("category", "Attention").any():
        is_softmax |= ~rank.has_op & rank.matches("kernel", _SOFTMAX_KERNEL)
    if not is_softmax.any():
        return None
    graph = rank.graph
    tasks, removed = np.zeros(len(graph), bool), np.zeros(len(graph), bool)
    kept = np.ones(len(graph))
    softmaxes = []
    for softmax, chain in _chains(rank, is_softmax):
        own = [task for call in chain for task in call.tasks]
        tasks[own], removed[own[1:]] = True, True
        kept[own] = _fused_ns(rank, softmax, chain) / max(sum(call.ns for call in chain), 1)
        softmaxes += [softmax] * (not _is_backward(softmax))
    tasks &= ~rank.explained
    if not softmaxes or not tasks.any():
        return None
    largest = max(softmaxes, key=lambda call: call.ns)
    scores = f" of {'×'.join(map(str, largest.sizes[0]))}" if largest.sizes else ""
    change, snippet = _remedy(rank, tasks)
    fewer = without_launches(rank, removed)
    return Match(
        "Use fused attention",
        f"Attention runs as separate products and a softmax {how_often(rank, len(softmaxes))}, and "
        f"writes scores{scores} to memory. That takes {spent(rank, graph.length[tasks].sum())}.",
        change,
        Stake(kernels=tasks),
        [edit + fewer for edit in shortened(tasks, (1 + kept) / 2, kept, 0.6 * kept)],
        snippet,
        ["sdpa_attention"],
        tasks=tasks,
        explains=tasks,
        at_most_ns=graph.length[tasks].sum(),
    )


def _is_backward(softmax: OpCall) -> bool:
    return "backward" in (softmax.op or softmax.kernel).lower()


def _is_product(call: OpCall) -> bool:
    return call.op in ("aten::bmm", "aten::baddbmm") if call.op else call.category == "GEMM"


def _chains(rank: ReplayedRank, is_softmax: np.ndarray) -> Iterator[tuple[OpCall, list[OpCall]]]:
    for calls in op_sequences(rank):
        for at, softmax in enumerate(calls):
            if not is_softmax[softmax.tasks[0]] or (softmax.sizes and len(softmax.sizes[0]) < 3):
                continue
            # Backward takes two products on either side of the softmax.
            wanted = 2 if _is_backward(softmax) else 1
            before = _reach(calls[max(at - _REACH, 0) : at][::-1], softmax.elements, wanted)
            after = _reach(calls[at + 1 : at + 1 + _REACH], softmax.elements, wanted)
            if before and after:
                yield softmax, calls[at - before : at + after + 1]


def _reach(neighbours: list[OpCall], scores: int, wanted: int) -> int:
    """Return how many neighbours it takes to hold the products that write or read the scores."""
    found = []
    for distance, call in enumerate(neighbours, 1):
        if _OTHER_OP.search(call.op) or (not call.op and call.category in _OTHER_KERNELS):
            break
        if _is_product(call):
            left, right = call.sizes[-2:] if len(call.sizes) > 1 else ([], [])
            sizes = (prod(left), prod(right), prod(left[:-1]) * prod(right[-1:]))
            found += [distance] * (not scores or scores in sizes)
    return found[:wanted][-1] if found else 0


def _fused_ns(rank: ReplayedRank, softmax: OpCall, chain: list[OpCall]) -> float:
    products = [call for call in chain if _is_product(call)]
    # Backward computes the scores once more.
    recomputing = 1.25 if _is_backward(softmax) else 1.0
    products_ns = sum(call.ns for call in products) * recomputing
    flops = sum(2 * prod(c.sizes[-2]) * c.sizes[-1][-1] for c in products if len(c.sizes) > 1)
    if not rank.has_gpu:
        # Once the scores stay in the cache, the products run as fast as the job's other ones.
        others = rank.work[rank.work["op"].isin(["aten::mm", "aten::addmm"])]
        if flops and (other_flops := others["flops"].sum()):
            ns_a_flop = others["shared_ms"].sum() * 1e6 / other_flops
            products_ns = min(products_ns, flops * recomputing * ns_a_flop)
        return products_ns + softmax.ns / 2
    peak, dtype = rank.summary.peak, rank.column("dtype")[products[0].tasks[0]]
    if not (peak and softmax.sizes and (tflops := peak.matrix_tflops.get(dtype))):
        return products_ns
    rate = tflops * 1e3 * peak.attainable_share(dtype) * _FUSED_EFFICIENCY
    # Small products are bound by latency, and a fused kernel is no quicker than they are.
    return max(flops * recomputing / rate, 0.6 * products_ns)


def _remedy(rank: ReplayedRank, tasks: np.ndarray) -> tuple[str, str]:
    sdpa = "out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=p)"
    if (tasks & rank.issued_in(rank.ops("scaled_dot_product_attention_math"))).any():
        return (
            "`scaled_dot_product_attention` fell back to its math path. Give it 4-D inputs in 16 "
            "bits and no mask that needs a gradient; forcing a fused back end says what is amiss.",
            "with torch.nn.attention.sdpa_kernel(SDPBackend.FLASH_ATTENTION): ...",
        )
    place = rank.place_of(tasks) or ""
    if "transformers/" in place or "modeling_" in place:
        return (
            'Load the model with `attn_implementation="sdpa"`, which calls '
            "`scaled_dot_product_attention`.",
            'model = AutoModel.from_pretrained(name, attn_implementation="sdpa")',
        )
    if "MultiheadAttention" in place:
        return (
            "Pass `need_weights=False` to `nn.MultiheadAttention`, so that it calls "
            "`scaled_dot_product_attention`.",
            "out, _ = attention(q, k, v, need_weights=False)",
        )
    return (
        "Replace the products and the softmax with `scaled_dot_product_attention`. With "
        "`nn.MultiheadAttention`, pass `need_weights=False`; with Transformers, "
        '`attn_implementation="sdpa"`.',
        sdpa,
    )
