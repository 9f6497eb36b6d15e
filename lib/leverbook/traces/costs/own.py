"""Users' models of their own ops, from a YAML file."""

from __future__ import annotations

import ast
import math
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from leverbook.errors import InputError
from leverbook.files import PathLike, check_format
from leverbook.schema import convert, read_yaml, suggest
from leverbook.traces.costs.call import Call, Count

MAX_OWN_MODELS = 1000
MAX_FORMULA_CHARS = 500
_FUNCTIONS = {"min": min, "max": max, "ceil": math.ceil, "log2": math.log2, "sqrt": math.sqrt}
_GIVEN = ("element_bytes", "input_bytes")
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Pow, ast.USub)
_SYNTAX = (ast.Expression, ast.BinOp, ast.UnaryOp, ast.Call, ast.Name, ast.Load, *_ARITHMETIC)


@dataclass(frozen=True)
class OwnModel:
    """One entry of the file. Calling it counts a call, as the built-in models do."""

    op: str
    # For each argument in turn: the names of a tensor's sizes, or of a number.
    inputs: tuple[tuple[str, ...], ...] = ()
    flops: str = "0"
    bytes: str = "input_bytes"
    matrix: bool = False
    dtype: Literal["fp64", "fp32", "tf32", "fp16", "bf16", "fp8"] | None = None

    @property
    def family(self) -> str:
        return "custom_matrix" if self.matrix else "custom"

    def fits(self, name: str) -> bool:
        return name == self.op or fnmatchcase(name, self.op)

    def __call__(self, call: Call) -> Count:
        from simpleeval import InvalidExpression, simple_eval

        tensors = call.tensors()
        # Floats overflow at once, where a power of whole numbers would run for minutes.
        names = {name: float(size) for name, size in self._sizes(call).items()}
        if tensors:
            names["element_bytes"] = tensors[0].width
            names["input_bytes"] = float(sum(tensor.bytes for tensor in tensors))
        try:
            flops, moved = (
                simple_eval(f, None, _FUNCTIONS, names) for f in (self.flops, self.bytes)
            )
        except InvalidExpression as error:
            raise ValueError(str(error)) from None
        return Count(self.dtype or (tensors[0].dtype if tensors else "unknown"), flops, moved)

    def _sizes(self, call: Call) -> dict[str, float]:
        sizes: dict[str, float] = {}
        for position, names in enumerate(self.inputs):
            if set(names) <= {"_"}:
                continue
            dims = (
                call.tensor(position).dims if call.is_tensor(position) else [call.value(position)]
            )
            # The first name takes all the leading sizes, so that one model fits any batch shape.
            lead = len(dims) - len(names) + 1
            if lead < 1:
                raise ValueError("too few dimensions")
            for name, size in zip(names, [math.prod(dims[:lead]), *dims[lead:]], strict=True):
                if name != "_" and sizes.setdefault(name, size) != size:
                    raise ValueError(f"{name} has two sizes")
        return sizes


@dataclass
class _File:
    ops: list[OwnModel] = field(default_factory=list)
    format: int = 1


def read_op_models(path: PathLike | None) -> tuple[OwnModel, ...]:
    """Return the models in a user's file, or none without one. See docs/op-models.md."""
    if not path:
        return ()
    source = str(Path(path).expanduser())
    content = read_yaml(source)
    content = {"ops": content} if isinstance(content, list) else content or {}
    if isinstance(content, dict):
        check_format(content.get("format"), 1, source)
    models = convert(content, _File, source).ops
    if not 0 < len(models) <= MAX_OWN_MODELS:
        raise InputError(
            f"{source}: has {len(models):,} models; list 1 to {MAX_OWN_MODELS:,} under 'ops'."
        )
    for model in models:
        known = {name for names in model.inputs for name in names if name != "_"}
        for name in known:
            if not name.isidentifier() or name in (*_GIVEN, *_FUNCTIONS):
                raise InputError(
                    f"{source}: '{name}' cannot name a size of {model.op}; use a word such as "
                    "tokens, or _ to skip it."
                )
        for key in ("flops", "bytes"):
            _check(getattr(model, key), known, f"{source}: '{key}' of {model.op}")
    return tuple(models)


def _check(formula: str, sizes: set[str], subject: str) -> None:
    remedy = "write arithmetic such as 2 * M * N * K, with ** for a power"
    if len(formula) > MAX_FORMULA_CHARS:
        raise InputError(f"{subject} is over {MAX_FORMULA_CHARS} characters long; shorten it.")
    try:
        nodes = list(ast.walk(ast.parse(formula.strip(), mode="eval")))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(f"{subject} is not a formula; {remedy}.") from None
    known = [*sizes, *_GIVEN, *_FUNCTIONS]
    for node in nodes:
        is_number = isinstance(node, ast.Constant) and type(node.value) in (int, float)
        if not (is_number or isinstance(node, _SYNTAX)):
            raise InputError(f"{subject} is not a formula; {remedy}.")
        if isinstance(node, ast.Name) and node.id not in known:
            raise InputError(
                f"{subject} uses '{node.id}', which 'inputs' does not name; "
                + suggest(node.id, known)
            )
