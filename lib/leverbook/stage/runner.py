"""Run a stage from outside: its notebook in a new kernel, then its report."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from leverbook.errors import InputError
from leverbook.files import PathLike
from leverbook.stage import session
from leverbook.stage.folder import LOCK, lock_folder, stage_folder
from leverbook.stage.html import write_folder_report
from leverbook.stage.notebooks import declared_parameters, find_notebook
from leverbook.stage.provenance import Provenance


def run_notebook(
    source: Path, executed: Path, parameters: Mapping[str, Any], copies: PathLike | None = None
) -> None:
    """Execute `source` in a new kernel and keep it as `executed`, also when a cell fails.

    What the notebook writes to standard error is passed on as it comes. The notebooks that it
    chains are taken from the folder `copies` where that has them.
    """
    # Importing papermill takes a second, which a notebook's own kernel need not pay.
    from leverbook.stage import kernel

    if executed.exists() and executed.samefile(source):
        raise InputError(
            f"{executed.parent}: holds the notebooks themselves; choose another --out."
        )
    kernel.run_notebook(source, executed, parameters, copies)


def run_stage(
    name: str,
    parameters: Mapping[str, Any],
    notebooks: PathLike | None = None,
    then: str | None = None,
) -> Path:
    """Run the notebook `name` to its report, and return its folder, `parameters["out"]`.

    Called from a notebook, it runs in that kernel and shows nothing. `then` is run afterwards if
    the notebook did not chain it, as copies from the first release do not.
    """
    if session.kernel_shell() and not notebooks:
        folder = session.run_apart(name, parameters)
        if then and then not in Provenance.read(folder).notebooks:
            session.run_apart(then, {**parameters, "out": folder})
        return folder
    folder = stage_folder(name, parameters.get("out"))
    lock = lock_folder(folder)
    try:
        executed = _execute(name, folder, parameters, notebooks)
        if then and then not in Provenance.read(folder).notebooks:
            wanted = declared_parameters(find_notebook(then, notebooks))
            shared = {key: value for key, value in parameters.items() if key in wanted}
            executed = _execute(then, folder, shared, notebooks)
        write_folder_report(folder, executed)
    except InputError:
        # A refusal leaves nothing behind.
        if [path.name for path in folder.iterdir()] in ([], [LOCK]):
            with suppress(OSError):
                (folder / LOCK).unlink(missing_ok=True)
                folder.rmdir()
        raise
    finally:
        lock.release()
    return folder


def _execute(
    name: str, folder: Path, parameters: Mapping[str, Any], copies: PathLike | None
) -> Path:
    executed = folder / f"{name}.ipynb"
    run_notebook(find_notebook(name, copies), executed, {**parameters, "out": str(folder)}, copies)
    return executed
