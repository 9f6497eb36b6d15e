"""The variables that make each Python of a job load our code, whatever stands in between."""

from __future__ import annotations

import os
from typing import Mapping, Sequence

from .records import write_json

# Both lie in the staged code folder.
BASH_STARTUP = "keep_python_path.bash"
VARIABLES = "variables.json"


def run_variables(folder: str, code: str) -> dict[str, str]:
    return {"LEVERBOOK_RUN": folder, "LEVERBOOK_CODE": code}


def with_code(env: Mapping[str, str], code: str, runs_shell: bool) -> dict[str, str]:
    """Return the environment with our code first on Python's path, and kept there by bash."""
    path = os.pathsep.join(filter(None, [code, env.get("PYTHONPATH")]))
    added = {"PYTHONPATH": path}
    if runs_shell and not env.get("BASH_ENV", "").endswith(BASH_STARTUP):
        # bash expands this name, so the folder's own characters must not be in it.
        added["BASH_ENV"] = "${LEVERBOOK_CODE:-}/" + BASH_STARTUP
        # Lmod and Environment Modules define `module` through it.
        if env.get("BASH_ENV"):
            added["LEVERBOOK_BASH_ENV"] = env["BASH_ENV"]
    return {**env, **added}


def keep_code_in(argv: Sequence[str], code: str) -> list[str]:
    """Add our code to a path that the command sets itself, as in `env PYTHONPATH=src python`."""
    words = list(argv)
    for index, word in enumerate(words):
        if word.endswith(".py"):
            break
        is_assignment = any(os.path.basename(w) == "env" for w in words[:index])
        if is_assignment and word.startswith("PYTHONPATH="):
            words[index] = f"PYTHONPATH={code}{os.pathsep}{word[11:]}".rstrip(os.pathsep)
    return words


def share_variables(folder: str, code: str) -> None:
    """Leave them beside our code, for launchers such as DeepSpeed's that pass on only PYTHON*."""
    write_json(os.path.join(code, VARIABLES), run_variables(folder, code))
