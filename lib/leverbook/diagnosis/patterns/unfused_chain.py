"""Consecutive elementwise, reduction and normalization kernels pass over tensors of one size.

A fused kernel reads and writes them once, and so costs about what the chain's longest op does.
Not kernels that a compiler or a library has fused, nor ops on unrelated tensors.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from leverbook.diagnosis.patterns.match import (
    AdviceLimits,
    Match,
    Stake,
    counted,
    short_op,
    shortened,
    spent,
    without_launches,
)
from leverbook.diagnosis.patterns.op_calls import OpCall, op_sequences
from leverbook.traces import ReplayedJob, ReplayedRank

# Longer chains hold more live tensors than one kernel keeps, and are cut.
_LONGEST_CHAIN = 8
# Gradients are added and copied into buckets one parameter after another, each a tensor apart.
_PER_PARAMETER = r"AccumulateGrad|reducer::|ddp\.reducer"


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    graph = rank.graph
    fusable = rank.is_compute & ~rank.explained
    fusable &= rank.matches("category", "^(Elementwise|Reduction|Copy|Normalization)$")
    fusable &= rank.matches("op", "^aten::") | rank.matches("kernel", "at::native::")
    fusable &= ~rank.issued_in(
        rank.ops(_PER_PARAMETER) | rank.notes(r"^Optimizer\.zero") | rank.loader
    )
    fusable &= (rank.column("phase") != "optimizer") & ~rank.matches("op", "_foreach_")
    if fusable.sum() < 2:
        return None
    chained, removed = np.zeros(len(graph), bool), np.zeros(len(graph), bool)
    by_ops: dict[tuple[str, ...], list[list[OpCall]]] = {}
    for chain in _chains(rank, fusable):
        longest = max(chain, key=lambda call: call.ns)
        chained[[task for call in chain for task in call.tasks]] = True
        removed[[task for call in chain if call is not longest for task in call.tasks]] = True
        by_ops.setdefault(tuple(call.op for call in chain), []).append(chain)
    if not by_ops:
        return None
    costs = Counter({ops: sum(c.ns for one in alike for c in one) for ops, alike in by_ops.items()})
    # The forward pass is what the user wrote, so its chains say more than their gradients do.
    is_backward = rank.column("phase") == "backward"
    discount = {ops: 1 + 2 * is_backward[alike[0][0].tasks[0]] for ops, alike in by_ops.items()}
    worst = max(costs, key=lambda ops: costs[ops] / discount[ops])
    example = max((call for call in by_ops[worst][0]), key=lambda call: call.elements)
    size = f" over {'×'.join(map(str, example.sizes[0]))}" if example.sizes else ""
    names = ", ".join(map(short_op, worst)) if worst[0].startswith("aten::") else ""
    in_worst = np.zeros(len(graph), bool)
    in_worst[[task for chain in by_ops[worst] for call in chain for task in call.tasks]] = True
    change = "Compile the model, or just that module, with `torch.compile`."
    if rank.serves:
        change = "Let the server compile: drop `--enforce-eager`, or add `--enable-torch-compile`."
    elif rank.matches("category", "Compiled").any():
        change = (
            "Part of the step is compiled, but these ops are not. Compile the code that calls "
            "them; `TORCH_LOGS=graph_breaks` shows where the compiler gives up."
        )
    elif {"aten::rsqrt", "aten::mean"} <= {op for ops in by_ops for op in ops}:
        change += " Without a compiler, write RMSNorm as `F.rms_norm`, fused since PyTorch 2.9."
    fewer = without_launches(rank, removed)
    # A CPU's caches already hide much of the traffic that fusing saves.
    kept = (0.6, 0.15, 0.0) if rank.has_gpu else (0.9, 0.5, 0.2)
    return Match(
        "Fuse chains of small ops",
        f"Elementwise ops in {counted(rank, sum(map(len, by_ops.values())), 'chain')} take "
        f"{spent(rank, graph.length[chained].sum())}, as each reads and writes the whole tensor."
        + f" One of the costliest is {names}{size}."
        * bool(names),
        change,
        Stake(kernels=chained),
        [edit + fewer for edit in shortened(removed, *kept)],
        None if rank.serves else "model = torch.compile(model)",
        [] if rank.serves else ["compile"],
        tasks=chained,
        where=rank.place_of(in_worst),
        explains=removed,
        at_most_ns=graph.length[chained].sum(),
    )


def _chains(rank: ReplayedRank, fusable: np.ndarray) -> Iterator[list[OpCall]]:
    is_fusable = fusable.tolist()
    for calls in op_sequences(rank):
        chain: list[OpCall] = []
        for call in [*calls, None]:
            fits = call is not None and is_fusable[call.tasks[0]]
            if not (fits and call and len(chain) < _LONGEST_CHAIN and _continues(chain, call)):
                if len({link.op or link.kernel for link in chain}) > 1:
                    yield chain
                chain = []
            if fits and call:
                chain.append(call)


def _continues(chain: list[OpCall], call: OpCall) -> bool:
    """An op belongs if it works on the chain's tensor, on half of it, or on a reduction of it."""
    if not chain or not call.elements or not (sizes := [link.elements for link in chain])[-1]:
        return True
    if any(call.elements in (size, 2 * size) or 2 * call.elements == size for size in sizes):
        return True
    last = chain[-1]
    is_reduced = last.op in ("aten::mean", "aten::sum", "aten::var", "aten::amax", "aten::max")
    return is_reduced and last.elements % call.elements == 0
