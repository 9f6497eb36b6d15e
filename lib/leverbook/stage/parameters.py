"""A notebook's parameters, declared once, as annotated assignments in its `parameters` cell.

path: str = None  # a default of None makes the parameter optional
nodes: list[int] = [1, 2]
"""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_origin

from leverbook.errors import InputError
from leverbook.files import read_text
from leverbook.schema import convert, parse_yaml, suggest

_TYPES = {kind.__name__: kind for kind in (str, int, float, bool, list, dict)}
# Papermill starts the cell that it injects with this line.
_INJECTED = "# Parameters\n"


@dataclass(frozen=True)
class Parameter:
    kind: Any
    optional: bool


def check_parameters(namespace: dict[str, Any]) -> None:
    """Refuse unknown names and wrong types, and convert the rest in place.

    Call it as `check_parameters(globals())` in the cell after the parameters.
    """
    declared: dict[str, Parameter] = {}
    injected: list[str] = []
    for source in namespace.get("In", []):
        if source.startswith(_INJECTED):
            injected = [line.partition("=")[0].strip() for line in source.splitlines()[1:]]
        elif "out" in (found := _declarations(source)):
            declared = found
    values = {name: namespace.get(name) for name in [*declared, *filter(None, injected)]}
    namespace.update(convert_parameters(values, declared, "the notebook's parameters"))


def declared_parameters(notebook: Path) -> dict[str, Parameter]:
    """Read the declarations from a notebook file."""
    try:
        cells = json.loads(read_text(notebook))["cells"]
    except (json.JSONDecodeError, KeyError, TypeError):
        raise InputError(f"{notebook}: is not a notebook; `leverbook init` copies it.") from None
    for cell in cells:
        if "parameters" in cell.get("metadata", {}).get("tags", []):
            return _declarations("".join(cell["source"]))
    raise InputError(f"{notebook}: has no cell tagged 'parameters'; tag the cell that has them.")


def convert_parameters(
    values: Mapping[str, Any], declared: Mapping[str, Parameter], source: str
) -> dict[str, Any]:
    """Give each value its declared type; `source` says where the values came from."""
    converted: dict[str, Any] = {}
    for name, value in values.items():
        if name not in declared:
            raise InputError(f"{source}: unknown parameter '{name}'; {suggest(name, declared)}")
        kind = declared[name].kind
        if value is None and declared[name].optional:
            converted[name] = None
            continue
        if isinstance(value, str) and (get_origin(kind) or kind) in (list, dict):
            if value.lstrip().startswith(("[", "{")):
                value = parse_yaml(value, f"{source}: '{name}'")
            else:
                value = [part.strip() for part in value.split(",") if part.strip()]
        converted[name] = convert(value, kind, source, name)
    return converted


def _declarations(source: str) -> dict[str, Parameter]:
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return {}
    declared = {}
    for statement in statements:
        match statement:
            case ast.AnnAssign(target=ast.Name(name), annotation=annotation, value=default):
                is_none = isinstance(default, ast.Constant) and default.value is None
                declared[name] = Parameter(_type_of(annotation), is_none)
            case ast.Assign(targets=[ast.Name(name)]):
                declared[name] = Parameter(Any, True)
    return declared


def _type_of(annotation: ast.expr) -> Any:
    match annotation:
        case ast.Name(name) if name in _TYPES:
            return _TYPES[name]
        case ast.Subscript(ast.Name("list"), item):
            return list[_type_of(item)]  # type: ignore[misc]
        case ast.Subscript(ast.Name("dict"), ast.Tuple([_, item])):
            return dict[str, _type_of(item)]  # type: ignore[misc]
        case ast.BinOp(kind, ast.BitOr(), ast.Constant(None)):
            return _type_of(kind) | None
    return Any
