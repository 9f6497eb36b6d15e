"""The notebooks that are running in this kernel, and what happens when one has its result.

This makes Run All and bare papermill leave what the command line leaves. Under the command line,
`runner.py` holds the lock and writes the report instead.
"""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leverbook.files import PathLike, read_stored
from leverbook.redaction import hide_in_logs
from leverbook.stage import output
from leverbook.stage.folder import lock_folder
from leverbook.stage.html import write_folder_report
from leverbook.stage.inline import run_inline
from leverbook.stage.notebooks import (
    Notebook,
    code_cells,
    declared_parameters,
    find_notebook,
    save_executed,
)
from leverbook.stage.transcript import Transcript

if TYPE_CHECKING:
    from filelock import BaseFileLock


@dataclass
class Running:
    """One notebook that is running."""

    source: Path | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    parameters_cell: str = ""
    # A `result.Stage`, which imports this module.
    stage: Any = None
    needs_lock: bool = False
    has_result: bool = False
    result_cell: int | None = None
    _lock: BaseFileLock | None = None

    def lock(self) -> None:
        if self.needs_lock and not self._lock:
            self._lock = lock_folder(self.stage.folder)

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def notebook_name(self) -> str:
        if not self.source and _transcript:
            self.source = _transcript.source_file()
        return self.source.stem if self.source else self.stage.name


# The kernel's own notebook first, then each that the one before it has started.
_running = [Running()]
_transcript: Transcript | None = None


def start() -> Running:
    """Begin listening to this kernel, if this is one, and return the notebook that is running."""
    global _transcript
    if not _transcript and (shell := kernel_shell()):
        _transcript = Transcript(shell, keeps_outputs=not _runner("notebook"))
        if _runner("notebook"):
            _running[0].source = Path(_runner("notebook"))
        else:
            shell.events.register("post_run_cell", _after_cell)
    return _running[-1]


def kernel_shell() -> Any:
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    return shell if hasattr(getattr(shell, "kernel", None), "session") else None


def calling_stage(out: PathLike | None) -> Any:
    """Return the stage that started this notebook on its own folder, if one did."""
    caller = _running[-2].stage if len(_running) > 1 else None
    return caller if caller and out and Path(out).absolute() == caller.folder else None


def attach(stage: Any, owns_folder: bool) -> Running:
    running = start()
    is_own = running is _running[0]
    running.unlock()
    running.stage, running.has_result, running.result_cell = stage, False, None
    # Outside a kernel nothing would ever release it.
    running.needs_lock = bool(_transcript) and owns_folder and not (is_own and _runner("notebook"))
    running.lock()
    if is_own and _transcript:
        output.show_styles()
        # For a notebook that never reaches its result.
        atexit.register(hide_in_logs, stage.folder)
    return running


def run_next(name: str, parameters: Mapping[str, Any]) -> None:
    """Run a notebook on the folder of the one that is running, and repeat its answer here."""
    with _inline(name, parameters) as (notebook, _):
        save_executed(notebook, Path(parameters["out"], f"{name}.ipynb"))
    for cell in code_cells(notebook):
        for shown in cell["outputs"]:
            metadata = shown.get("metadata", {})
            is_answer = "headline" in cell["metadata"]["tags"] or output.NOT_IN_REPORT in metadata
            if "data" in shown and (is_answer or "scrapbook" in metadata):
                output.show_bundle(shown["data"], metadata | {output.NOT_IN_REPORT: True})


def run_apart(name: str, parameters: Mapping[str, Any]) -> Path:
    """Run a stage in this kernel, in a folder of its own, and return that. Nothing is shown."""
    with _inline(name, parameters, is_apart=True) as (notebook, running):
        _write_report(running, notebook)
        return running.stage.folder


@contextmanager
def _inline(
    name: str, parameters: Mapping[str, Any], is_apart: bool = False
) -> Iterator[tuple[Notebook, Running]]:
    start()
    source = find_notebook(name, _copies())
    # A user's copy from an earlier release may lack a parameter, and has a constant instead.
    wanted = declared_parameters(source)
    given = {key: value for key, value in parameters.items() if key in wanted and value is not None}
    depth = len(_running)
    _running.extend([*([Running()] if is_apart else []), running := Running(source)])
    try:
        yield run_inline(kernel_shell(), source, given), running
    finally:
        running.unlock()
        del _running[depth:]


def _copies() -> Path | None:
    """Return the folder of the user's notebooks: --notebooks, or where this one is."""
    if _runner("notebook"):
        return Path(_runner("copies")) if _runner("copies") else None
    source = _transcript.source_file() if _transcript else None
    # Beside an executed notebook lie other executed notebooks, not sources.
    return source.parent if source and not (source.parent / "result.json").exists() else None


def _runner(name: str) -> str:
    """Return what `kernel.py` told this kernel. Not a variable, which jobs would inherit."""
    shell = kernel_shell()
    return bytes.fromhex(shell.config.Leverbook.get(name, "x")[1:]).decode() if shell else ""


def _after_cell(result: Any) -> None:
    running = _running[0]
    if not (_transcript and running.stage):
        return
    if result is None or not result.success:
        running.has_result = False
        running.unlock()
        return
    is_new, running.has_result = running.has_result, False
    if not is_new and running.result_cell is None:
        return
    notebook = _transcript.executed(running.source, running.parameters_cell)
    cells = code_cells(notebook)
    here = next((n for n, cell in enumerate(cells) if _transcript.current.is_of(cell)), -1)
    if is_new:
        running.result_cell = here
    elif here <= (running.result_cell or 0):
        return
    if any(call in c["source"] for c in cells[here + 1 :] for call in (".finish(", ".then(")):
        # It is not the last word, but a notebook that stops here still has a report.
        _write_report(running, notebook)
        return
    try:
        running.lock()
        report = _write_report(running, notebook)
    finally:
        running.unlock()
    if is_new:
        _announce(read_stored(running.stage.folder / "result.json"), report)


def _write_report(running: Running, notebook: Notebook) -> Path:
    stage = running.stage
    home = Path(stage.report_folder or stage.folder)
    executed = home / f"{running.notebook_name()}.ipynb"
    if running.source and executed.exists() and executed.samefile(running.source):
        executed = executed.with_suffix(".executed.ipynb")
    save_executed(notebook, executed)
    return write_folder_report(stage.folder, executed)


def _announce(result: Mapping[str, Any], report: Path) -> None:
    output.show_answer_and_link(result["summary"], report)
    if _transcript and not _transcript.current.cell_id and sys.__stderr__:
        # Papermill shows a cell's output nowhere, but this reaches its terminal.
        with suppress(OSError):
            lines = [*output.warning_lines(result), *output.answer_lines(result, report)]
            os.write(
                sys.__stderr__.fileno(), "".join(f"\n{line}" for line in lines).encode() + b"\n"
            )
