"""Does the job have what a lever changes, and not have the change already?

The facts are what the step timer saw in the job. One that it did not record rules nothing out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from leverbook.loop.levers import Lever, Need

Facts = Mapping[str, Any]


class _Check(NamedTuple):
    fact: str
    # Given the fact and the value that the lever asks for.
    is_no_op: Callable[[Any, str], bool]
    reason: str


def _lacks(fact: str, reason: str) -> _Check:
    return _Check(fact, lambda found, _: not found, reason)


def _has(fact: str, reason: str) -> _Check:
    return _Check(fact, lambda found, _: bool(found), reason)


def _equals(fact: str, reason: str) -> _Check:
    return _Check(fact, lambda found, wanted: str(found).removesuffix(".0") == wanted, reason)


_LOADER = _Check("loader_workers", lambda found, _: found is None, "The job has no DataLoader.")
_WORKERS = _lacks("loader_workers", "The loader has no workers.")
_DDP = _lacks("ddp", "The job does not use DistributedDataParallel.")
_CONVOLUTIONS = _lacks("convolutions", "The model has no convolutions.")
_FLOAT32 = [
    _has("autocast", "The job already runs under autocast."),
    _Check("dtype", lambda found, _: "float32" not in (found or "float32"), "The model is {}."),
]
_BY_NEED: dict[Need, list[_Check]] = {
    "ranks": [_Check("ranks", lambda found, _: found == 1, "The job has one rank.")],
    "threads": [_Check("torch_threads", lambda found, _: found == 1, "It already has one thread.")],
    "convolutions": [_CONVOLUTIONS],
    "attention": [
        _Check(
            "attention",
            lambda found, _: found not in (None, "sdpa"),
            "The model uses {} attention, and not PyTorch's fused kernels.",
        ),
    ],
    "float32": _FLOAT32,
}
# The variables that the shipped hooks read.
_BY_VARIABLE = {
    "LEVER_LOADER_NUM_WORKERS": [
        _LOADER,
        _has("loader_iterable", "Its data set is iterable, and each worker would repeat it."),
        _equals("loader_workers", "The loader already has {} workers."),
    ],
    "LEVER_LOADER_PERSISTENT_WORKERS": [
        _LOADER,
        _WORKERS,
        _equals("loader_persistent_workers", "The loader already has it."),
        _lacks("has_epochs", "No second epoch begins in a run, so no worker is started again."),
    ],
    "LEVER_LOADER_PREFETCH_FACTOR": [
        _LOADER,
        _WORKERS,
        _equals("loader_prefetch_factor", "Each worker already fetches {} batches ahead."),
    ],
    "LEVER_LOADER_PIN_MEMORY": [
        _LOADER,
        _equals("loader_pin_memory", "The loader already has it."),
    ],
    "LEVER_OPTIMIZER_FUSED": [
        _lacks("optimizer", "The job has no optimizer."),
        _equals("optimizer_fused", "The optimizer is already fused."),
        _Check(
            "optimizer",
            lambda found, _: found not in ("Adam", "AdamW", "SGD"),
            "PyTorch has no fused form of {}.",
        ),
    ],
    "LEVER_DDP_BUCKET_CAP_MB": [_DDP, _equals("ddp_bucket_cap_mb", "Its buckets are that size.")],
    "LEVER_DDP_GRADIENT_AS_BUCKET_VIEW": [
        _DDP,
        _equals("ddp_gradient_as_bucket_view", "DistributedDataParallel already has it."),
    ],
    "LEVER_GRADIENT_COMPRESSION": [_DDP],
    "LEVER_GC_THRESHOLD": [
        _Check(
            "gc_share", lambda found, _: found < 0.01, "Garbage collection takes {:.1%} of a step."
        )
    ],
    "LEVER_COMPILE": [_has("compiled", "The script already compiles its model.")],
    "LEVER_AUTOCAST": _FLOAT32,
    "LEVER_CHANNELS_LAST": [_CONVOLUTIONS, _has("channels_last", "It is already channels-last.")],
    "LEVER_SDPA": [
        _Check(
            "attention",
            lambda found, _: found not in (None, "eager"),
            "The model already uses {} attention.",
        )
    ],
    "LEVER_CUDNN_BENCHMARK": [_CONVOLUTIONS, _has("cudnn_benchmark", "The script already has it.")],
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": [_has("tf32", "The script already allows TF32.")],
}
# Of these, a lever meant for a slow loader offers more, and never fewer.
_AT_LEAST = {
    "LEVER_LOADER_NUM_WORKERS": ("loader_workers", "The loader already has {} workers."),
    "LEVER_LOADER_PREFETCH_FACTOR": ("loader_prefetch_factor", "It already fetches {} ahead."),
}


def why_no_op(lever: Lever, facts: Facts | None) -> str | None:
    """Say why the lever would change nothing in a job of which these facts are known."""
    if facts is None:
        return None
    if facts.get("torch") is False and (lever.hook and lever.fixes):
        return "No PyTorch training was seen in the job."
    checks = [(check, "") for need in lever.needs for check in _BY_NEED[need]]
    for name, wanted in lever.env.items():
        checks += [(check, wanted or "") for check in _BY_VARIABLE.get(name, [])]
    # A lever that does several things may meet its own needs, as workers with prefetching does.
    if lever.env.get("LEVER_LOADER_NUM_WORKERS") and len(lever.env) > 1:
        checks = [(_LOADER, "")]
    for check, wanted in checks:
        if check.fact in facts and check.is_no_op(facts[check.fact], wanted):
            return check.reason.format(facts[check.fact])
    for name, (fact, reason) in _AT_LEAST.items() if lever.fixes else ():
        wanted = lever.env.get(name) or ""
        if wanted.isdecimal() and (facts.get(fact) or 0) > int(wanted):
            return reason.format(facts[fact])
    return _why_untimeable(lever, facts)


def _why_untimeable(lever: Lever, facts: Facts) -> str | None:
    """Batches that were all fetched during the warm-up would pass for a faster loader."""
    workers, depth = (
        int(wanted) if (wanted := lever.env.get(name) or "").isdecimal() else facts.get(fact)
        for name, (fact, _) in _AT_LEAST.items()
    )
    is_deepened = facts.get("loader_workers") and lever.env.keys() & _AT_LEAST.keys()
    if is_deepened and workers and depth and facts.get("batches", math.inf) < workers * (depth + 1):
        return f"A run is too short to time {workers * depth} batches fetched ahead; raise `steps`."
    return None
