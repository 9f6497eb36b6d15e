"""What this kernel has run and shown, so that it can write its own executed notebook.

A kernel never sees the notebook that drives it. In JupyterLab and under bare papermill, the prose
is therefore read from the notebook's file and joined with the outputs recorded here.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from leverbook.errors import InputError
from leverbook.files import shipped
from leverbook.redaction import hide_values
from leverbook.stage.notebooks import Cell, Notebook, code_cells, read_notebook

# Papermill starts the cell that it injects with this line.
INJECTED = "# Parameters\n"
_OUTPUTS = ("stream", "display_data", "execute_result")
_WITH_TEXT = (*_OUTPUTS, "update_display_data", "error", "execute_reply")


@dataclass
class CellRun:
    source: str
    # JupyterLab says which cell it runs; papermill does not.
    cell_id: str | None
    count: int
    outputs: list[dict[str, Any]] = field(default_factory=list)

    def is_of(self, cell: Cell) -> bool:
        same_id = self.cell_id is not None and self.cell_id == cell.get("id")
        return same_id or self.source.strip() == cell["source"].strip()


class Transcript:
    """Listens to the kernel's messages, and hides secrets in them on their way out."""

    def __init__(self, shell: Any, keeps_outputs: bool) -> None:
        self._shell = shell
        self._runs: dict[str, CellRun] = {}
        self._keeps_outputs = keeps_outputs
        self._send, shell.kernel.session.send = shell.kernel.session.send, self._listen
        shell.events.register("pre_run_cell", self._begin)
        self._begin()

    @property
    def current(self) -> CellRun:
        return next(reversed(self._runs.values()))

    def _begin(self, _info: Any = None) -> None:
        request = self._shell.kernel.get_parent("shell")
        self._runs[request["header"]["msg_id"]] = CellRun(
            request["content"].get("code", ""),
            request["metadata"].get("cellId"),
            self._shell.execution_count,
        )

    def _listen(self, stream: Any, message: Any, content: Any = None, *more: Any, **kw: Any) -> Any:
        is_whole = isinstance(message, dict)
        kind = message["header"]["msg_type"] if is_whole else message
        if kind in _WITH_TEXT:
            if is_whole:
                shown = message["content"] = hide_values(message["content"])
                parent = message["parent_header"]
            else:
                shown = content = hide_values(content)
                parent = kw.get("parent") or (more[0] if more else {})
            run = self._runs.get(parent.get("header", parent).get("msg_id"))
            if run and kind in _OUTPUTS and self._keeps_outputs:
                kept = {name: value for name, value in shown.items() if name != "transient"}
                run.outputs.append({"output_type": kind, **kept})
        return self._send(stream, message, content, *more, **kw)

    def source_file(self) -> Path | None:
        """Return the notebook that is being run: of the likely files, the one most like it."""
        ran = {source.strip() for source in self._shell.user_ns.get("In", [])}
        ran |= {run.cell_id for run in self._runs.values() if run.cell_id}
        best, best_score = None, 0
        for path in _likely_files():
            with suppress(InputError):
                cells = code_cells(read_notebook(path))
                score = sum(c["source"].strip() in ran or c.get("id") in ran for c in cells)
                if score > best_score:
                    best, best_score = path, score
        return best

    def executed(self, source: Path | None, parameters_cell: str) -> Notebook:
        """Return the notebook with each cell's latest output. Without a file, what was run."""
        sys.stdout.flush()
        sys.stderr.flush()
        runs = list(self._runs.values())
        if source is None:
            cells = [new_cell(run.source, run.outputs, run.count) for run in runs]
            return {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
        notebook = read_notebook(source)
        for cell in code_cells(notebook):
            cell |= {"outputs": [], "execution_count": None}
            if "parameters" in cell["metadata"]["tags"] and parameters_cell:
                cell["source"] = parameters_cell
            elif run := next((run for run in reversed(runs) if run.is_of(cell)), None):
                cell |= {"source": run.source, "outputs": run.outputs, "execution_count": run.count}
        if injected := [s for s in self._shell.user_ns.get("In", []) if s.startswith(INJECTED)]:
            inject(notebook, injected[-1])
        return notebook


def new_cell(source: str, outputs: list[dict[str, Any]], count: int | None) -> Cell:
    cell = {"cell_type": "code", "metadata": {"tags": []}, "source": source}
    return cell | {"outputs": outputs, "execution_count": count}


def inject(notebook: Notebook, source: str) -> None:
    """Put a cell of values after the parameters, as papermill does."""
    cells = [c for c in notebook["cells"] if "injected-parameters" not in c["metadata"]["tags"]]
    at = next((n + 1 for n, c in enumerate(cells) if "parameters" in c["metadata"]["tags"]), 0)
    cell = new_cell(source, [], None) | {"metadata": {"tags": ["injected-parameters"]}}
    if notebook.get("nbformat_minor", 0) >= 5:
        cell["id"] = "injected-parameters"
    notebook["cells"] = [*cells[:at], cell, *cells[at:]]


def _likely_files() -> list[Path]:
    import psutil

    named = [os.environ.get("JPY_SESSION_NAME", "")]
    with suppress(psutil.Error):
        # Papermill's first notebook is its input; the second is the copy that it writes.
        named += [a for a in psutil.Process(os.getppid()).cmdline() if a.endswith(".ipynb")][:1]
    # JupyterLab may name the file from its own folder, and starts the kernel in the file's.
    paths = [Path(name) for name in named if name.endswith(".ipynb")]
    paths += [Path(path.name) for path in paths]
    paths += sorted(shipped("notebooks").glob("*.ipynb"))
    return [path.absolute() for path in paths if path.is_file()]
