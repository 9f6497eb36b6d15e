"""Op models: the FLOPs and the least memory traffic of a call, from what the trace records."""

from leverbook.traces.costs.attention import REQUEST_SUMS
from leverbook.traces.costs.call import Call, Model, element_type
from leverbook.traces.costs.families import (
    FAMILIES,
    MATRIX_FAMILIES,
    Cost,
    call_cost,
    context_needed,
    kernel_models,
    models_of,
    op_cost,
    stated_cost,
)
from leverbook.traces.costs.indexing import EMBEDDING_LOOKUP, EMBEDDING_UPDATE
from leverbook.traces.costs.own import OwnModel, read_op_models

__all__ = [
    "EMBEDDING_LOOKUP",
    "EMBEDDING_UPDATE",
    "FAMILIES",
    "MATRIX_FAMILIES",
    "REQUEST_SUMS",
    "Call",
    "Cost",
    "Model",
    "OwnModel",
    "call_cost",
    "context_needed",
    "element_type",
    "kernel_models",
    "models_of",
    "op_cost",
    "read_op_models",
    "stated_cost",
]
