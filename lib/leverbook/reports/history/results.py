"""Find the stages' folders under a folder, and read a row from each."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd

from leverbook.errors import InputError
from leverbook.files import PathLike, read_stored
from leverbook.schema import suggest
from leverbook.stage import Provenance

MAX_FOLDERS = 100_000
FIGURES = ("step_time_s", "samples_per_s", "tokens_per_s", "mfu", "peak_memory_gb", "speedup")
COLUMNS = ("number", "folder", "stage", "when", "subject", "command", "commit", "summary")
# What a stage keeps inside its own folder.
_INNER = {
    "runs",
    "profiles",
    "iterations",
    "job",
    "tables",
    "compare",
    "traces",
    "logs",
    "ranks",
    "winner",
}
_NEVER = {"node_modules", "site-packages", "__pycache__"}
_SUBJECTS = ("workload", "path", "model", "before", "after", "telemetry", "benchmark_command")


def read_history(folder: PathLike) -> pd.DataFrame:
    """Return a row for each result under `folder`, the newest first. The oldest is number 1.

    Besides what, when, command and commit, a row has every single figure of its `result.json`.
    """
    top = Path(folder).expanduser()
    rows = [row for found in _result_folders(top) if (row := _row(found, top))]
    rows.sort(key=lambda row: (row["when"], row["folder"]))
    table = pd.DataFrame([row | {"number": n} for n, row in enumerate(rows, 1)][::-1])
    first = [*COLUMNS, *FIGURES, "path"]
    table = table.reindex(columns=[*first, *table.columns.difference(first, sort=False)])
    table[list(FIGURES)] = table[list(FIGURES)].apply(pd.to_numeric, errors="coerce")
    return table


def pick_result(table: pd.DataFrame, folder: PathLike, choice: str) -> str:
    """Return what `compare` should read for the result with this number or folder name."""
    name = str(choice).strip().rstrip("/")
    found = table[(table["number"].astype(str) == name) | (table["folder"] == name)]
    if found.empty:
        raise InputError(f"{folder}: has no result '{name}'; {suggest(name, table['folder'])}")
    row = found.iloc[0]
    if row["stage"] in ("launch", "run"):
        return str(Path(folder, row["folder"]))
    if row["stage"] != "analyze" or not isinstance(row["path"], str):
        raise InputError(
            f"{row['folder']}: has no trace to compare; pick a result of run, launch or analyze."
        )
    return str(Path(Provenance.read(Path(folder, row["folder"])).directory or "", row["path"]))


def _result_folders(top: Path) -> Iterator[Path]:
    for count, (here, folders, files) in enumerate(os.walk(top)):
        if count > MAX_FOLDERS:
            raise InputError(f"{top}: holds over {MAX_FOLDERS:,} folders; name a smaller one.")
        skipped = _NEVER | _INNER if "result.json" in files else _NEVER
        folders[:] = [name for name in folders if name[0] != "." and name not in skipped]
        if "result.json" in files:
            yield Path(here)


def _row(folder: Path, top: Path) -> dict[str, Any] | None:
    made = Provenance.read(folder)
    try:
        result = read_stored(folder / "result.json")
    except InputError as error:
        if not (made.created or (folder / "report.html").exists()):
            return None  # Another program's file of the same name.
        result = {"stage": "unreadable", "summary": str(error)}
    if result.get("stage") in ("history", None):
        return None
    workload = _workload(folder)
    figures = {**result, **_mapping(result.get("foms"))}
    figures["speedup"] = _mapping(result.get("speedup")).get("estimate")
    inputs = {**result, **{k: v for k, v in made.parameters.items() if v}}
    named = [str(inputs[key]) for key in _SUBJECTS if isinstance(inputs.get(key), str)]
    command = workload.get("command") or made.parameters.get("command")
    return {
        **{k: v for k, v in figures.items() if isinstance(v, str | int | float) and k != "format"},
        "folder": str(folder.relative_to(top)) if folder != top else ".",
        "when": _when(made, folder),
        "subject": workload.get("name") or " and ".join(named[:2]) or None,
        "command": _command_line(command, str(result["stage"]), named),
        "commit": made.commit,
    }


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _workload(folder: Path) -> Mapping[str, Any]:
    with suppress(InputError):
        return _mapping(read_stored(folder / "manifest.json", 10**6).get("workload"))
    return {}


def _command_line(command: Any, stage: str, named: list[str]) -> str:
    """Return the job's own command if there was a job, else the one that made the result."""
    if isinstance(command, list) and command:
        return shlex.join([Path(str(command[0])).name, *map(str, command[1:])])
    return command if isinstance(command, str) else shlex.join(["leverbook", stage, *named[:2]])


def _when(made: Provenance, folder: Path) -> datetime:
    """Return the local time. The first release kept none, so its file's time stands in."""
    with suppress(TypeError, ValueError):
        return datetime.fromisoformat(made.created or "").astimezone().replace(tzinfo=None)
    return datetime.fromtimestamp(round((folder / "result.json").stat().st_mtime))
