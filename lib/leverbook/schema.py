"""Turn what people type into typed values, or say what is wrong with it.

YAML scalars stay text until the expected type is known. So `12:30:00`, `010` and `no` survive
where text is expected, and `1e-4` is a number where one is.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable
from dataclasses import MISSING, fields, is_dataclass
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import yaml

from leverbook.errors import InputError
from leverbook.files import PathLike, read_text
from leverbook.redaction import learn_secrets

T = TypeVar("T")

MAX_YAML_BYTES = 2**20
MAX_YAML_VALUES = 200_000
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_MERGE_TAG = "tag:yaml.org,2002:merge"


def read_yaml(path: PathLike) -> Any:
    """Read a YAML file into dicts, lists, None and text exactly as typed."""
    return parse_yaml(read_text(path, MAX_YAML_BYTES), str(path))


def parse_yaml(text: str, source: str) -> Any:
    """Parse YAML as `read_yaml` does; `source` names it in errors."""
    remaining = MAX_YAML_VALUES

    def build(node: yaml.Node) -> Any:
        nonlocal remaining
        if (remaining := remaining - 1) < 0:
            raise InputError(f"{source}: expands to over {MAX_YAML_VALUES:,} values; shorten it.")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [build(item) for item in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            where = f"{source}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{where}: a key is not plain text; put the value in quotes.")
            if key.value in own:
                raise InputError(f"{where}: '{key.value}' is given twice; keep one.")
            if key.tag != _MERGE_TAG:
                own[key.value] = build(value)
                continue
            bases = build(value)
            for base in bases if isinstance(bases, list) else [bases]:
                merged = convert(base, dict, source, "<<") | merged
        return merged | own

    try:
        roots = [build(root) for root in yaml.compose_all(text, Loader=yaml.SafeLoader)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        remedy = "indent with spaces" if "'\\t'" in str(error) else "check its indents and quotes"
        if "\N{NO-BREAK SPACE}" in text or "```" in text:
            remedy = "remove the no-break spaces or ``` lines that came with pasting it"
        raise InputError(f"{source}, line {line}: not YAML ({error.problem}); {remedy}.") from None
    except yaml.YAMLError:
        raise InputError(f"{source}: holds control characters; save it as plain text.") from None
    except RecursionError:
        raise InputError(
            f"{source}: is nested too deeply or refers to itself; flatten it."
        ) from None
    documents = [root for root in roots if root is not None]
    if len(documents) > 1:
        raise InputError(f"{source}: holds several YAML documents; keep one.")
    learn_secrets(documents)
    return documents[0] if documents else None


def load(path: PathLike, kind: type[T]) -> T:
    """Read a YAML file as the dataclass `kind`."""
    return convert(read_yaml(path) or {}, kind, str(path))


def suggest(name: str, known: Iterable[str]) -> str:
    """Return the closing remedy for a misspelt name."""
    names = sorted(known)
    lowered = {known_name.lower(): known_name for known_name in names}
    close = get_close_matches(name.lower().replace("-", "_"), lowered, n=1)
    return f"did you mean '{lowered[close[0]]}'?" if close else f"choose from {', '.join(names)}."


def convert(value: Any, kind: Any, source: str, key: str = "") -> Any:
    """Convert `value` to `kind`: a scalar, list, dict, Literal, union or dataclass type."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    subject = f"'{key}'" if key else "the file"

    def refuse(expected: str, remedy: str = "correct it") -> InputError:
        found = "empty" if value is None else f"{value!r:.80}"
        return InputError(f"{source}: {subject} must be {expected}, not {found}; {remedy}.")

    if kind is Any:
        return value
    if origin in (Union, UnionType):
        return _convert_union(value, arguments, source, key)
    if origin is Literal:
        for choice in arguments:
            if str(choice).lower() == str(value).strip().lower():
                return choice
        raise refuse("one of " + ", ".join(map(str, arguments)))
    if origin in (list, tuple):
        if isinstance(value, dict):
            raise refuse("a list", "start each item with '- '")
        items = [] if value is None else value if isinstance(value, list | tuple) else [value]
        item_kind = arguments[0] if arguments else Any
        return origin(convert(v, item_kind, source, f"{key}[{i}]") for i, v in enumerate(items))
    if origin is dict or is_dataclass(kind):
        if value is not None and not isinstance(value, dict):
            raise refuse("a mapping", "write 'name: value' lines")
        prefix = f"{key}." if key else ""
        if origin is not dict:
            return _convert_record(value or {}, kind, source, prefix)
        item_kind = arguments[1] if arguments else Any
        return {k: convert(v, item_kind, source, f"{prefix}{k}") for k, v in (value or {}).items()}
    if kind is str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        if isinstance(value, int | float):
            raise refuse(
                "text", "quote it, or pass it with papermill's -r, which keeps it as typed"
            )
        raise refuse("text", "give a value, in quotes if it has brackets or a colon")
    text = str(value).strip()
    if kind is bool:
        if text.lower() in _TRUTH:
            return _TRUTH[text.lower()]
        raise refuse("true or false")
    if kind is int:
        if whole := re.fullmatch(r"([-+]?\d{1,30}(?:_\d{3})*)(?:\.0*)?", text):
            return int(whole[1])
        raise refuse("a whole number")
    if kind is float:
        try:
            if math.isfinite(number := float(text)):
                return number
        except ValueError:
            pass
        raise refuse("a number", "use digits and a decimal point, with no unit")
    raise TypeError(f"no conversion to {kind}")


def _convert_union(value: Any, options: tuple[Any, ...], source: str, key: str) -> Any:
    if value is None and NoneType in options:
        return None

    def shape_differs(option: Any) -> bool:
        origin = dict if is_dataclass(option) else get_origin(option) or option
        if isinstance(value, dict | list):
            return origin is not type(value)
        return origin in (dict, list)

    errors = []
    for option in sorted((o for o in options if o is not NoneType), key=shape_differs):
        try:
            return convert(value, option, source, key)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _convert_record(given: dict[str, Any], kind: Any, source: str, prefix: str) -> Any:
    hints = get_type_hints(kind)
    known = {field.name: field for field in fields(kind) if field.init}
    for name in given.keys() - known.keys():
        raise InputError(f"{source}: unknown key '{prefix}{name}'; {suggest(name, known)}")
    values = {}
    for name, field in known.items():
        if given.get(name) is not None:
            values[name] = convert(given[name], hints[name], source, prefix + name)
        elif field.default is MISSING and field.default_factory is MISSING:
            raise InputError(f"{source}: '{prefix}{name}' is missing; add it.")
    return kind(**values)
