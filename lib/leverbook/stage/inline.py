"""Run another notebook inside this kernel, which saves starting a second one."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from leverbook.files import plain
from leverbook.stage.notebooks import Notebook, code_cells, read_notebook
from leverbook.stage.transcript import INJECTED, inject


def run_inline(shell: Any, source: Path, parameters: Mapping[str, Any]) -> Notebook:
    """Return the executed notebook. It has variables of its own, and shows only its progress."""
    from IPython.utils.capture import capture_output

    notebook = read_notebook(source)
    values = "".join(f"{name} = {value!r}\n" for name, value in plain(parameters).items())
    inject(notebook, INJECTED + values)
    namespace: dict[str, Any] = {"__name__": "__main__", "In": [], "get_ipython": lambda: shell}
    for count, cell in enumerate(code_cells(notebook), 1):
        namespace["In"].append(cell["source"])
        with capture_output(stderr=False) as captured:
            _run_cell(shell, cell["source"], namespace)
        printed = {"output_type": "stream", "name": "stdout", "text": captured.stdout}
        cell["execution_count"] = count
        cell["outputs"] = [printed] * bool(captured.stdout) + [
            {"output_type": "display_data", "data": shown.data, "metadata": shown.metadata or {}}
            for shown in captured.outputs
        ]
    return notebook


def _run_cell(shell: Any, source: str, namespace: dict[str, Any]) -> None:
    from IPython.display import display

    code = shell.transform_cell(source)
    # Under this name, a traceback can quote the cell's lines.
    name = shell.compile.cache(code)
    tree = ast.parse(code, name)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, name, "exec"), namespace)
    if isinstance(last, ast.Expr):
        value = eval(compile(ast.Expression(last.value), name, "eval"), namespace)
        if value is not None and not code.rstrip().endswith(";"):
            display(value)
