"""The optimizer launches kernels for each parameter, or makes many passes over all of them.

Not an optimizer that is fused already, nor `foreach` kernels that take a percent or so.
"""

from __future__ import annotations

import re

import numpy as np

from leverbook.diagnosis.patterns.match import AdviceLimits, Match, Stake, counted, spent
from leverbook.traces import Change, Intervals, ReplayedJob, ReplayedRank, bounds, named

_MARKS = r"^Optimizer\.(step|zero_grad)#"
_FEWEST_KERNELS, _FEWEST_PASSES = 20, 3
# Host time beyond this, before one kernel, is work that fusing leaves.
_DEAREST_LAUNCH_NS = 200_000
_HAVE_FUSED = ("Adam", "AdamW", "SGD")
_HAVE_FOREACH = ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    graph, updating = rank.graph, _updates(rank)
    tasks = rank.is_compute & rank.issued_in(updating) & ~rank.explained
    tasks &= ~rank.matches("category", "GEMM|Convolution|Attention|Compiled")
    if not tasks.any() or (tasks & _is_fused(rank)).any():
        return None
    foreach = tasks & (rank.matches("op", "_foreach_") | rank.matches("kernel", "multi_tensor"))
    single = tasks & ~foreach
    is_single = single.sum() >= _FEWEST_KERNELS * rank.steps
    passes = len(np.unique(rank.op_call[foreach])) / rank.steps
    is_slight = graph.length[foreach].sum() < limits.min_stake_share * rank.window.total
    if not is_single and (is_slight or passes < _FEWEST_PASSES):
        return None
    marks = rank.trace.annotations["name"].cat.categories
    ops = [name for name in marks if re.match(_MARKS, name)]
    name = ops[0].partition("#")[2].partition(".")[0]
    how = "works on one parameter at a time" if is_single else "passes over the weights many times"
    if name in _HAVE_FUSED:
        change = f"Create the optimizer with `fused=True`{_needs(name, rank.has_gpu)}"
        snippet = f"optimizer = torch.optim.{name}(model.parameters(), ..., fused=True)"
    elif is_single and name in _HAVE_FOREACH:
        change = "Create the optimizer with `foreach=True`"
        snippet = f"optimizer = torch.optim.{name}(model.parameters(), ..., foreach=True)"
    else:
        change = "Compile the optimizer's step with `torch.compile`, which fuses its passes"
        snippet = "step = torch.compile(optimizer.step)"
    if (single & rank.issued_in(rank.notes("zero_grad#"))).any():
        change += ", and call `zero_grad(set_to_none=True)`"
    spent_ns = (updating & rank.idle | rank.spans(tasks)).total
    calls = tasks.sum() if rank.has_gpu else len(np.unique(rank.op_call[tasks]))
    unit = "kernel" if rank.has_gpu else "op"
    # One fused pass moves about 0.6 of the bytes of SGD's passes, and 0.35 of Adam's.
    kept = 0.6 if name == "SGD" else 0.35
    host_ns = np.minimum(graph.host_time_in(updating - rank.explained_host), _DEAREST_LAUNCH_NS)
    return Match(
        "Use a fused optimizer",
        f"{name} {how}: its {counted(rank, calls, unit)} and the gaps between "
        f"them take {spent(rank, spent_ns)}.",
        f"{change}.",
        Stake(inside=_MARKS, kernels=tasks),
        [
            Change(np.where(tasks, part, 1.0), host_ns * saved * (1 if is_single else 0.5))
            for part, saved in ((min(1.5 * kept, 0.9), 0.5), (kept, 0.8), (0.6 * kept, 0.95))
        ],
        snippet,
        ["fused_optimizer"] if name in _HAVE_FUSED else [],
        tasks=tasks,
        ops=ops,
        explains=tasks,
        at_most_ns=spent_ns,
    )


def _is_fused(rank: ReplayedRank) -> np.ndarray:
    fused = r"(?i)fused_?(adam|sgd|lamb|adagrad)|Fused\w*(Functor|Optimizer)|multi_tensor_adam"
    return rank.matches("op", fused) | rank.matches("kernel", fused + "|(Adam|LAMBStage.)Functor")


def _needs(name: str, has_gpu: bool) -> str:
    version = "2.4" if not has_gpu else "2.3" if name == "SGD" else "2.0"
    return f" (PyTorch {version} or later)"


def _updates(rank: ReplayedRank) -> Intervals:
    """Return the optimizer's own time. With a closure, forward and backward run inside it first."""
    notes, ops = rank.trace.annotations, rank.trace.ops
    start, end = (times[named(notes, _MARKS)] for times in bounds(notes))
    backward_end = np.sort(np.append(0, bounds(ops)[1][named(ops, "Backward|AccumulateGrad")]))
    return Intervals.covering(
        np.maximum(start, backward_end[np.searchsorted(backward_end, end, side="right") - 1]), end
    )
