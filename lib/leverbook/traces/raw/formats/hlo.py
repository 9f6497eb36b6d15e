"""The shapes of a compiled XLA program's instructions, and the FLOPs and bytes that they imply."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from math import prod
from typing import Any

from leverbook.traces.raw.formats.wire import Message

# XLA's PrimitiveType: our name, and the bytes of an element.
_TYPES = {
    1: ("bool", 1),
    2: ("int8", 1),
    3: ("int16", 2),
    4: ("int32", 4),
    5: ("int64", 8),
    6: ("uint8", 1),
    7: ("uint16", 2),
    8: ("uint32", 4),
    9: ("uint64", 8),
    10: ("fp16", 2),
    11: ("fp32", 4),
    12: ("fp64", 8),
    16: ("bf16", 2),
    **dict.fromkeys((19, 20, 23, 24, 25), ("fp8", 1)),
}
_TUPLE = 13
# These touch only a part of an operand, so its size says little of their traffic.
_PARTIAL = {"slice", "dynamic-slice", "dynamic-update-slice", "gather", "scatter", "custom-call"}
# These only run other computations.
_CONTROL = {"call", "while", "conditional"}
_MOVES = {"parameter", "copy", "transpose", "bitcast", "reshape", "concatenate", "tuple"}


@dataclass(frozen=True)
class Tensor:
    dims: list[int]
    dtype: str
    bytes: int


@dataclass(frozen=True)
class Instruction:
    operands: list[Tensor]
    # Its family, dtype, flops and bytes, where its shapes decide them.
    cost: dict[str, Any] | None


class Program:
    """An `HloProto`. The numbers are those of the fields in XLA's hlo.proto and xla_data.proto."""

    def __init__(self, data: bytes) -> None:
        computations = Message(data).message(1).messages(3)
        self._bodies = {body.integer(5): body.messages(2) for body in computations}
        self._by_name = {
            one.text(1): (one, by_id)
            for body in self._bodies.values()
            for by_id in [{one.integer(35): one for one in body}]
            for one in body
        }
        self._by_kernel = {re.sub(r"\W", "_", name): name for name in self._by_name}

    def instruction(self, name: str) -> Instruction | None:
        """Look one up by its own name, or by its kernel's."""
        if name not in self._by_name and not (name := self._by_kernel.get(name, "")):
            return None
        one = self._by_name[name][0]
        operands, results = self._operands(one), _tensors(one.message(3))
        if not results or any(not tensor.dtype for tensor in operands + results):
            return Instruction(operands, None)
        if one.text(2) == "fusion":
            inner = [i for called in one.integers(38) for i in self._bodies.get(called, [])]
        else:
            # A library call also returns its scratch memory.
            inner, results = [one], results[:1] if one.text(2) == "custom-call" else results
        opcodes = {i.text(2) for i in inner}
        products = [product for i in inner if (product := self._matrix_product(i))]
        moved = sum(tensor.bytes for tensor in operands + results)
        if products:
            family, dtype, _ = products[0]
            flops = sum(product[2] for product in products)
        elif (
            opcodes & (_PARTIAL | _CONTROL)
            or not opcodes
            or any("all-" in code for code in opcodes)
        ):
            return Instruction(operands, None)
        else:
            family = "copy" if opcodes <= _MOVES else "reduction" if "reduce" in opcodes else ""
            family, dtype, flops = family or "elementwise", results[0].dtype, 0
        return Instruction(
            operands, {"family": family, "dtype": dtype, "flops": flops, "bytes": moved}
        )

    def _operands(self, one: Message) -> list[Tensor]:
        by_id = self._by_name[one.text(1)][1]
        return [t for i in one.integers(36) if i in by_id for t in _tensors(by_id[i].message(3))]

    def _matrix_product(self, one: Message) -> tuple[str, str, int] | None:
        what = one.text(28) or one.text(2)
        if not what.startswith(("dot", "convolution", "__cublas$", "__cudnn$conv")):
            return None
        operands, results = self._operands(one), _tensors(one.message(3))
        if len(operands) < 2 or not results:
            return None
        left, right, result = operands[0], operands[1], results[0]
        if "conv" in what:
            weights, output = right, result
            if "BackwardInput" in what:
                output = left
            elif "BackwardFilter" in what:
                weights, output = result, right
            features = weights.dims[one.message(16).integer(4)] or 1
            return "convolution", left.dtype, 2 * prod(output.dims) * prod(weights.dims) // features
        summed = one.message(30).integers(1) if what == "dot" else _summed_dims(one.raw(43))
        if not summed:
            return None
        return "gemm", left.dtype, 2 * prod(result.dims) * prod(left.dims[d] for d in summed)


def _summed_dims(backend_config: bytes) -> list[int]:
    try:
        config = json.loads(backend_config)
        numbers = config.get("gemm_backend_config", config)["dot_dimension_numbers"]
        return [int(dim) for dim in numbers["lhs_contracting_dimensions"]]
    except (ValueError, KeyError):
        return []


def _tensors(shape: Message) -> list[Tensor]:
    if shape.integer(2) == _TUPLE:
        return [tensor for part in shape.messages(4) for tensor in _tensors(part)]
    dtype, size = _TYPES.get(shape.integer(2), ("", 0))
    dims = shape.integers(3)
    return [Tensor(dims, dtype, size * prod(dims))]
