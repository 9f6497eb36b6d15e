"""What an op model is given, and what it gives back."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from leverbook.traces.model import Inputs

# By the lower-case name that the profiler gives a type, in ops and in collectives.
_TYPES = {
    "double": ("fp64", 8),
    "float": ("fp32", 4),
    "half": ("fp16", 2),
    "bfloat16": ("bf16", 2),
    "long": ("int64", 8),
    "long int": ("int64", 8),
    "int": ("int32", 4),
    "unsigned int": ("uint32", 4),
    "short": ("int16", 2),
    "short int": ("int16", 2),
    "char": ("int8", 1),
    "signed char": ("int8", 1),
    "byte": ("uint8", 1),
    "unsigned char": ("uint8", 1),
    "bool": ("bool", 1),
    "float4_e2m1fn_x2": ("fp4", 1),
    "complex<float>": ("complex64", 8),
    "complex<double>": ("complex128", 16),
}
# Traces before 2022 give these as the types of plain numbers.
_OLD_SCALARS = ("Int", "Bool", "Double")
_TYPE_IN_KERNEL = re.compile(r"(?:c10::)?\b(BFloat16|Half|float|double|long)\b")
_WIDTH_IN_KERNEL = re.compile(r"OpaqueType<(\d+)")
NO_INPUTS = Inputs(b"null\0null\0null")


def element_type(name: object) -> tuple[str, int] | None:
    """Return our name for a tensor's type, and its size in bytes."""
    bare = str(name).removeprefix("c10::").lower()
    return ("fp8", 1) if bare.startswith("float8") else _TYPES.get(bare)


class Tensor(NamedTuple):
    dims: list[int]
    dtype: str
    width: int

    @property
    def size(self) -> int:
        return prod(self.dims)

    @property
    def bytes(self) -> int:
        return prod(self.dims) * self.width

    @property
    def rows(self) -> int:
        return prod(self.dims[:-1])

    @property
    def is_index(self) -> bool:
        return self.dtype in ("int16", "int32", "int64")


class Count(NamedTuple):
    """The FLOPs of one call, the least that it reads and writes, and the type it computes in."""

    dtype: str
    flops: float
    bytes: float


@dataclass(frozen=True)
class Call:
    """One call of an op. A model raises LookupError or ValueError if too little was recorded."""

    name: str
    inputs: Inputs = NO_INPUTS
    # Filled in only for a model that `needs` them: the ops inside, around and after this one, its
    # forward or backward counterpart, and the annotation with the requests' lengths.
    inside: tuple[Call, ...] = ()
    outer: Call | None = None
    following: tuple[Call, ...] = ()
    counterpart: Call | None = None
    requests: str = ""
    # The names of the kernels that it launched, a line each, and their thread blocks in all.
    kernels: str = ""
    blocks: float = 0

    def tensor(self, position: int) -> Tensor:
        name, dims = self.inputs.types[position], self.inputs.dims[position]
        kind = None if name in _OLD_SCALARS else element_type(name)
        if kind is None or not all(type(size) is int for size in dims):
            raise LookupError("not a tensor")
        return Tensor(dims, *kind)

    def is_tensor(self, position: int) -> bool:
        name = self.inputs.types[position]
        return name not in _OLD_SCALARS and element_type(name) is not None

    def tensors(self, least_dims: int = 0) -> list[Tensor]:
        found = (self.tensor(i) for i in range(len(self.inputs.types)) if self.is_tensor(i))
        return [tensor for tensor in found if len(tensor.dims) >= least_dims]

    def value(self, position: int) -> Any:
        """Return a number, flag or list among the arguments; None for anything else."""
        text = str(self.inputs.values[position]).lower()
        try:
            return json.loads(text + "0" if text.endswith(".") else text)
        except ValueError:
            return None

    def values(self) -> list[Any]:
        return [self.value(position) for position in range(len(self.inputs.values))]

    def kernel_type(self) -> tuple[str, int]:
        """The type of a list of tensors is not recorded, but its kernel's template names it."""
        if found := _WIDTH_IN_KERNEL.search(self.kernels):
            return f"{found[1]}-byte", int(found[1])
        if found := _TYPE_IN_KERNEL.search(self.kernels.partition("<")[2]):
            return _TYPES[found[1].lower()]
        raise LookupError("the kernel does not name its type")


Model = Callable[[Call], Count]
# What each model wants to know of a call besides its arguments.
NEEDS: dict[Model, str] = {}


def needs(context: str) -> Callable[[Model], Model]:
    """Ask for one of a call's `inside`, `outer`, `following`, `counterpart` and `requests`."""

    def register(model: Model) -> Model:
        NEEDS[model] = context
        return model

    return register


def aten(names: str, suffix: str = "") -> str:
    """Return a pattern for PyTorch's own ops of these names."""
    return f"aten::(?:{'|'.join(names.split())}){suffix}"


def library(words: str) -> str:
    """Return a pattern for other libraries' ops whose names hold one of these, in any case."""
    return rf"(?!aten::|triton_|autograd::|torch::autograd)(?:\w+::)?[^:]*(?i:{words}).*"
