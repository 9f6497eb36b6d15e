"""Describe the public surface. At a release: `python tests/support/surface.py > surface.json`."""

import ast
import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import leverbook
from leverbook.cli import leverbook as cli


def code_of(notebook):
    cells = json.loads(notebook.read_text())["cells"]
    return [
        ("".join(cell["source"]), cell["metadata"].get("tags", []))
        for cell in cells
        if cell["cell_type"] == "code"
    ]


def resolve(name):
    """Find a dotted name as `from MODULE import NAME` would."""
    parent, _, last = name.rpartition(".")
    module = importlib.import_module(parent)
    return getattr(module, last) if hasattr(module, last) else importlib.import_module(name)


def names_used(notebook):
    """Return our names that a notebook imports, or takes from a module that it imports."""
    nodes = list(ast.walk(ast.parse("\n".join(source for source, _ in code_of(notebook)))))
    imported = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("leverbook")
        for alias in node.names
    }
    modules = {short: name for short, name in imported.items() if inspect.ismodule(resolve(name))}
    return {name for short, name in imported.items() if short not in modules} | {
        f"{modules[node.value.id]}.{node.attr}"
        for node in nodes
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules
    }


def arguments(function):
    """Write a signature as `a b= * c=`, where `=` marks a default."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return ""
    words = []
    for argument in found:
        if argument.kind is argument.KEYWORD_ONLY and not any(w[0] == "*" for w in words):
            words.append("*")
        stars = {argument.VAR_POSITIONAL: "*", argument.VAR_KEYWORD: "**"}.get(argument.kind, "")
        words.append(stars + argument.name + "=" * (argument.default is not argument.empty))
    return " ".join(words)


def describe(name):
    """Map a name, and a class's public members, to signatures. A value or property has None."""
    value = resolve(name)
    found = {name: arguments(value) if callable(value) else None}
    if inspect.isclass(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        ours = [base for base in value.__mro__ if base.__module__.startswith("leverbook")]
        for member in {field.name for field in fields}.union(*map(vars, ours)):
            if not member.startswith("_"):
                method = getattr(value, member, None)
                found[f"{name}:{member}"] = arguments(method) if callable(method) else None
    return found


def parameters(notebook):
    source = next(source for source, tags in code_of(notebook) if "parameters" in tags)
    return [line.target.id for line in ast.parse(source).body if isinstance(line, ast.AnnAssign)]


def flags():
    return {
        name: [word for option in cli.get_command(None, name).params for word in option.opts]
        for name in cli.list_commands(None)
    }


if __name__ == "__main__":
    notebooks = sorted(Path("notebooks").glob("*.ipynb"))
    names = {f"leverbook.{name}" for name in leverbook.__all__}.union(*map(names_used, notebooks))
    record = {
        "commands": flags(),
        "parameters": {notebook.stem: parameters(notebook) for notebook in notebooks},
        "names": {key: value for name in names for key, value in describe(name).items()},
    }
    print(json.dumps(record, indent=1, sort_keys=True))
