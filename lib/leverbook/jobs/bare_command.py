"""Make a workload of a command as it was typed, and write a workload as a file."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import MISSING, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from leverbook.errors import InputError
from leverbook.files import PathLike, plain, write_text
from leverbook.jobs.workload import FORMAT, Workload, check_workload
from leverbook.redaction import HIDDEN, hide_values, is_secret_name, learn_secrets
from leverbook.text import placeholders

_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)


def workload_from_command(
    command: str | Sequence[str], directory: PathLike | None = None, **keys: Any
) -> Workload:
    """Return a workload that runs the command once, as it is, in `directory` or the current one.

    Variables before the program become its `env`. `keys` are those of a workload file.
    """
    folder = Path(os.path.abspath(Path(directory or ".").expanduser()))
    if isinstance(command, str):
        check_workload(Workload(f"env {placeholders.escape(command)}", path=Path("leverbook run")))
    words = Workload(command).words if isinstance(command, str) else list(map(str, command))
    learn_secrets(words)
    env: dict[str, str | None] = {}
    while words and (found := _VARIABLE.fullmatch(words[0])):
        env[found[1]], words = found[2], words[1:]
    if not words:
        raise InputError("There is no command; write it after --, as in `-- python train.py`.")
    keys = {"once_per": "job", **keys, "env": env | keys.get("env", {})}
    workload = Workload(list(map(placeholders.escape, words)), directory=str(folder), **keys)
    check_workload(replace(workload, path=Path("leverbook run")))
    return workload


def save_workload(workload: Workload, path: PathLike, heading: str = "") -> None:
    """Write a workload file, with the keys that are not at their defaults and no secret."""
    keys = _changed_keys(workload)
    keys.pop("path", None)
    if Path(os.path.abspath(path)).parent != workload.folder:
        keys["directory"] = str(workload.folder)
    settings, words = dict(workload.settings), []
    for word, shown in zip(workload.words, hide_values(workload.words), strict=True):
        start, _, rest = shown.partition(HIDDEN)
        end = rest.rpartition(HIDDEN)[2]
        secret = word[len(start) : len(word) - len(end)]
        if shown != word and not placeholders.names_in(secret):
            name = f"secret_{len(settings) + 1}"
            settings[name] = secret
            word = f"{start}{{{name}}}{end}"
        words.append(word)
    keys["command"] = shlex.join(words)
    for key, values in (("settings", settings), ("env", workload.env)):
        if values:
            keys[key] = {name: _by_name(name, value) for name, value in values.items()}
    text = yaml.safe_dump(
        {"format": FORMAT, **keys}, sort_keys=False, allow_unicode=True, width=1000
    )
    comments = "".join(f"# {line}\n" for line in heading.splitlines())
    write_text(path, comments + text, keep_secrets=True)


def _changed_keys(record: Any) -> Any:
    if not is_dataclass(record):
        return plain(record)
    keys = {}
    for one in fields(record):
        default = one.default if one.default_factory is MISSING else one.default_factory()
        if (value := getattr(record, one.name)) != default:
            keys[one.name] = _changed_keys(value)
    return keys


def _by_name(name: str, value: str | None) -> str | None:
    """Stand for a secret by the variable that holds it, or that the user is to export."""
    if not value or (hide_values(value, name) == value and not name.startswith("secret_")):
        return value
    if re.fullmatch(r"\$\{\w+\}", value):
        return value
    holders = [key for key, held in os.environ.items() if held == value and is_secret_name(key)]
    own = name.upper() if is_secret_name(name.upper()) else f"{name.upper()}_SECRET"
    return f"${{{holders[0] if holders else own}}}"
