"""A notebook's parameters, declared once, as annotated assignments in its `parameters` cell.

path: str = None  # a default of None makes the parameter optional
nodes: list[int] = [1, 2]
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, get_origin

from leverbook.errors import InputError
from leverbook.redaction import learn_secrets
from leverbook.schema import convert, parse_yaml, suggest
from leverbook.stage import session
from leverbook.stage.notebooks import Parameter, declarations
from leverbook.stage.transcript import INJECTED


def check_parameters(namespace: dict[str, Any]) -> None:
    """Refuse unknown names and wrong types, and convert the rest in place.

    Call it as `check_parameters(globals())` in the cell after the parameters.
    """
    running = session.start()
    declared: dict[str, Parameter] = {}
    injected: list[str] = []
    for source in namespace.get("In", []):
        if source.startswith(INJECTED):
            injected = [line.partition("=")[0].strip() for line in source.splitlines()[1:]]
        elif "out" in (found := declarations(source)):
            declared, running.parameters_cell = found, source
    values = {name: namespace.get(name) for name in [*declared, *filter(None, injected)]}
    running.parameters = convert_parameters(values, declared, "the notebook's parameters")
    namespace.update(running.parameters)


def convert_parameters(
    values: Mapping[str, Any], declared: Mapping[str, Parameter], source: str
) -> dict[str, Any]:
    """Give each value its declared type; `source` says where the values came from."""
    learn_secrets(values)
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
