"""Write `winner/`: a configuration as files that need nothing of Leverbook."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from pprint import pformat
from typing import TYPE_CHECKING

from leverbook.files import read_bytes, read_text, replacing, shipped, write_text
from leverbook.loop.edits import Edit, patch, plain_edits
from leverbook.loop.history import History
from leverbook.loop.levers import HOOK_PREFIX, Configuration
from leverbook.redaction import hide
from leverbook.text.placeholders import escape

if TYPE_CHECKING:
    from leverbook.jobs import Site, Workload

WINNER = "winner"
# What the shipped hooks import.
_HOOK_LOG = "lever_log.py"
_BASH_STARTUP = "keep_python_path.bash"
_FILES = ("run.sh", "workload.yaml", "changes.md", "changes.patch")
_HOOK_FILES = ("sitecustomize.py", "[0-9]*_*.py", _HOOK_LOG, _BASH_STARTUP)


def winning_edits(history: History, configuration: Configuration) -> list[Edit]:
    """Return the lines that would do in the script what the configuration's hooks do."""
    runs = history.timed_runs(configuration)
    changes = runs[-1].hook_changes if runs else []
    script = next((name for name in history.sources if name.endswith(".py")), None)
    edits = plain_edits(changes, script)
    for lever in configuration.in_force:
        is_told = any(name.startswith(HOOK_PREFIX) for name in lever.env)
        if lever.hook and not (is_told and edits) and os.path.isfile(lever.hook):
            instruction = f"Put the hook of {lever.id} at the top of the script."
            edits.append(Edit(instruction, read_text(lever.hook).strip(), script, 1))
    return edits


def write_files(
    folder: Path, workload: Workload, site: Site, configuration: Configuration, history: History
) -> Workload:
    """Fill `folder` for a workload that has its levers applied.

    Return the workload that runs the script there in place of the command.
    """
    from leverbook.jobs import save_workload, standalone_script

    told = {
        name: value
        for name, value in workload.env.items()
        if workload.hook and value and name.startswith(HOOK_PREFIX)
    }
    changes = [f"{lever.id} ({lever.change})" for lever in configuration.in_force]
    plain = replace(workload, env={k: v for k, v in workload.env.items() if k not in told}, hook=[])
    home = folder if folder.name == WINNER else folder.parents[1] / WINNER
    script = standalone_script(
        plain, site, home, [f"The job with {', '.join(changes)}."], bool(workload.hook)
    )
    # Not before, since a secret that is no longer exported must not cost the winner.
    remove_winner(folder)
    hooks = _write_hooks(folder / "hooks", workload, told)
    write_text(folder / "run.sh", script.text, keep_secrets=True)
    (folder / "run.sh").chmod(0o755)
    shipped_workload = replace(workload, hook=hooks, levers=None, search=None)
    save_workload(
        shipped_workload, folder / "workload.yaml", "The workload with the winning levers."
    )
    if edits := winning_edits(history, configuration):
        # `patch` takes no path that leads out of its folder.
        root = Path(os.path.commonpath([workload.folder, *(one.file for one in edits if one.file)]))
        # A patch must match the file byte for byte, so one with a secret in sight is left out.
        if (diff := patch(edits, root)) and hide(diff) == diff:
            write_text(folder / "changes.patch", diff)
        write_text(folder / "changes.md", _instructions(edits, root, folder))
    # A finalist's folder lies beside the job's copy of the step timer.
    timer = escape(str(folder.with_name("code")))
    return replace(
        workload,
        command=[script.shell, escape(str(folder / "run.sh")), *script.task_arguments],
        env={"RUN_DIR": "{run_dir}", "RUN_PYTHON": None, "HOOKS_CODE": timer, **script.secrets},
        hook=[],
        once_per="auto" if workload.started_per == "process" else workload.started_per,
    )


def remove_winner(folder: Path) -> None:
    """Delete what an earlier winner left, and nothing that the user put there."""
    for pattern in (*_FILES, *(f"hooks/{name}" for name in _HOOK_FILES)):
        for path in folder.glob(pattern):
            path.unlink()
    for path in (folder / "hooks", folder):
        with suppress(OSError):
            path.rmdir()


def _write_hooks(folder: Path, workload: Workload, told: dict[str, str]) -> list[str]:
    """Copy the hooks that are not the job's own files, and return where each now is."""
    import jinja2

    entries: list[tuple[str, str]] = []
    for number, hook in enumerate(workload.hooks, 1):
        is_shipped = hook.with_name(_HOOK_LOG).exists()
        if hook.is_relative_to(workload.folder) and not is_shipped:
            entries.append((str(hook), str(hook.parent)))
            continue
        name = f"{number}_{hook.name}"
        _copy(hook, folder / name)
        if is_shipped:
            _copy(hook.with_name(_HOOK_LOG), folder / _HOOK_LOG)
        entries.append((name, "." if is_shipped else str(hook.parent)))
    if entries:
        template = jinja2.Template(read_text(shipped("templates", "sitecustomize.py.j2")))
        text = template.render(hooks=pformat(entries), settings=pformat(told))
        write_text(folder / "sitecustomize.py", f"{text}\n")
    if entries and workload.runs_shell:
        # What keeps the step timer on a script's PYTHONPATH keeps the hooks there too.
        text = read_text(shipped("templates", _BASH_STARTUP)).replace(
            "Leverbook's step timer", "hooks"
        )
        text = text.replace("LEVERBOOK_", "HOOKS_").replace("_leverbook_", "_hooks_")
        write_text(folder / _BASH_STARTUP, text)
    return [str(folder / path) for path, _ in entries]


def _copy(source: Path, target: Path) -> None:
    with replacing(target) as scratch:
        scratch.write_bytes(read_bytes(source))


def _instructions(edits: Sequence[Edit], root: Path, folder: Path) -> str:
    has_patch = (folder / "changes.patch").exists()
    parts = [
        "# Changes for the script",
        "`run.sh` makes these changes through the files in `hooks/`, and leaves your own alone. "
        "Once they are in the script, delete the lines of `run.sh` that name `hooks`.",
    ]
    if has_patch:
        command = f"patch -p1 --binary -d {shlex.quote(str(root))} < changes.patch"
        parts.append(f"Those marked (in the patch) are applied by:\n\n```sh\n{command}\n```")
    for edit in edits:
        place = os.path.relpath(edit.file, root) if edit.file else "The script"
        place += f", line {edit.line}" if edit.line else ""
        place += " (in the patch)" if edit.splice and has_patch else ""
        parts += [f"## {place}", edit.instruction, f"```python\n{edit.code}\n```"]
    return "\n\n".join(parts) + "\n"
