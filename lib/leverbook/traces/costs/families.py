"""The table of op families. A new op model is a row in its family's `models`, or a row here."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from msgspec import ValidationError, convert

from leverbook.traces.costs import attention, convolution, gemm, grouped_gemm, indexing, pointwise
from leverbook.traces.costs.call import NEEDS, Call, Model
from leverbook.traces.model import Inputs


@dataclass(frozen=True)
class Family:
    name: str
    category: str
    # Its FLOPs run on the matrix cores and can bound it. The others are bound by their bytes.
    is_matrix: bool
    # By a pattern for the whole of an op's name. The first model that can count a call does.
    models: dict[str, Model] = field(default_factory=dict, repr=False)
    # Tried after those, in a trace that records shapes without the other arguments.
    without_values: dict[str, Model] = field(default_factory=dict, repr=False)
    # By a pattern for a kernel's name, for libraries that launch theirs without an op.
    kernels: dict[str, Model] = field(default_factory=dict, repr=False)


_TABLE = [
    Family("grouped_gemm", "GEMM", True, grouped_gemm.MODELS),
    Family("gemm", "GEMM", True, gemm.MODELS),
    Family("linear_layer", "GEMM", True, gemm.LAYERS),
    Family("recurrent", "Recurrent", True, gemm.RECURRENT),
    Family("convolution", "Convolution", True, convolution.MODELS, convolution.WITHOUT_VALUES),
    Family("attention", "Attention", True, attention.MODELS),
    Family("paged_attention", "Attention", True, attention.PAGED),
    Family("normalization", "Normalization", False, pointwise.NORMALIZATION),
    Family("elementwise", "Elementwise", False, pointwise.ELEMENTWISE),
    Family("reduction", "Reduction", False, pointwise.REDUCTION),
    Family("pooling", "Pooling", False, pointwise.POOLING),
    Family("copy", "Copy", False, pointwise.COPY),
    Family("indexing", "Indexing", False, indexing.MODELS),
    Family("embedding_tables", "Indexing", False, indexing.TABLES),
    Family("optimizer", "Optimizer", False, pointwise.OPTIMIZER),
    Family("library_optimizer", "Optimizer", False, kernels=pointwise.OPTIMIZER_KERNELS),
    Family("fourier", "FFT", False, pointwise.FOURIER),
    Family("compiled", "Compiled", False, pointwise.COMPILED),
    Family("fused", "Elementwise", False, pointwise.FUSED),
    # The models of a user's own file.
    Family("custom", "Other", False),
    Family("custom_matrix", "GEMM", True),
]
FAMILIES = {family.name: family for family in _TABLE}
MATRIX_FAMILIES = tuple(family.name for family in _TABLE if family.is_matrix)


@dataclass(frozen=True)
class Cost:
    family: str
    dtype: str
    flops: int
    bytes: int


@lru_cache(maxsize=2**16)
def models_of(op: str, has_values: bool = True) -> list[tuple[str, Model]]:
    """Return the models that may count an op, each with its family."""
    return [
        (family.name, model)
        for family in _TABLE
        for models in (family.models, {} if has_values else family.without_values)
        for pattern, model in models.items()
        if re.fullmatch(pattern, op)
    ]


def kernel_models(kernel: str) -> list[tuple[str, Model]]:
    """The same for a kernel that is known by its own name."""
    return [
        (family.name, model)
        for family in _TABLE
        for pattern, model in family.kernels.items()
        if re.match(pattern, kernel)
    ]


def context_needed(op: str, inputs: Inputs) -> set[str]:
    return {NEEDS[model] for _, model in models_of(op, inputs.has_values) if model in NEEDS}


def stated_cost(inputs: Inputs) -> Cost | None:
    """Return the cost that a compiler gave with the op, as XLA does."""
    if b'"family"' not in inputs.raw:
        return None
    try:
        cost = convert(inputs.values[0], Cost)
    except (IndexError, ValidationError):
        return None
    is_sound = cost.family in FAMILIES and 0 < cost.bytes < 2**62 and 0 <= cost.flops < 2**62
    return cost if is_sound else None


def call_cost(call: Call, own_models: Sequence[tuple[str, Model]] = ()) -> Cost | None:
    """Return the cost of one call, or None for an op with no model or too little recorded."""
    if stated := stated_cost(call.inputs):
        return stated
    for family, model in own_models or models_of(call.name, call.inputs.has_values):
        try:
            dtype, flops, moved = model(call)
            if 0 < moved < 2**62 and 0 <= flops < 2**62:
                return Cost(family, dtype, round(flops), max(round(moved), 1))
        except (LookupError, StopIteration, TypeError, ValueError, ArithmeticError, AttributeError):
            continue
    return None


def op_cost(name: str, inputs: Inputs) -> Cost | None:
    """Return the cost of a call of which only the arguments are known."""
    return call_cost(Call(name, inputs))
