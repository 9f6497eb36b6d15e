"""Notebook files: finding one, reading it and its parameters, and keeping an executed copy."""

from __future__ import annotations

import ast
import json
import sqlite3
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leverbook.errors import InputError
from leverbook.files import PathLike, read_bytes, shipped, write_text
from leverbook.redaction import hide_values

Notebook = dict[str, Any]
Cell = dict[str, Any]
_TYPES = {kind.__name__: kind for kind in (str, int, float, bool, list, dict)}


@dataclass(frozen=True)
class Parameter:
    kind: Any
    optional: bool


def find_notebook(name: str, copies: PathLike | None = None) -> Path:
    """Return the user's copy of a notebook from the folder `copies` if it has one, else ours."""
    if copies:
        folders = [Path(copies), Path(copies, "notebooks")]
        if not any(any(folder.glob("*.ipynb")) for folder in folders):
            raise InputError(f"{copies}: holds no notebooks; `leverbook init DIR` copies them out.")
        for folder in folders:
            if (folder / f"{name}.ipynb").is_file():
                return folder / f"{name}.ipynb"
    return shipped("notebooks", f"{name}.ipynb")


def read_notebook(path: Path) -> Notebook:
    """Read a notebook, with each cell's source as one text and its tags as a list."""
    data = read_bytes(path)
    try:
        notebook = json.loads(data)
        for cell in notebook["cells"]:
            cell["source"] = "".join(cell["source"])
            cell.setdefault("metadata", {}).setdefault("tags", [])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path}: is not a notebook; `leverbook init` copies it.") from None
    return notebook


def code_cells(notebook: Notebook) -> list[Cell]:
    return [cell for cell in notebook["cells"] if cell.get("cell_type") == "code"]


def save_executed(notebook: Notebook, path: Path) -> None:
    """Write what we just ran, signed, since JupyterLab draws charts only in a trusted notebook."""
    import nbformat
    from nbformat.sign import NotebookNotary

    hidden = nbformat.from_dict(hide_values(notebook))
    write_text(path, json.dumps(hidden, indent=1) + "\n", keep_secrets=True)
    with suppress(OSError, sqlite3.Error):
        NotebookNotary().sign(nbformat.v4.to_notebook_json(hidden))


def declared_parameters(notebook: Path) -> dict[str, Parameter]:
    """Read the declarations from a notebook file."""
    for cell in read_notebook(notebook)["cells"]:
        if "parameters" in cell["metadata"]["tags"]:
            return declarations(cell["source"])
    raise InputError(f"{notebook}: has no cell tagged 'parameters'; tag the cell that has them.")


def declarations(source: str) -> dict[str, Parameter]:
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
