"""A campaign on a command as it was typed, with no workload file."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leverbook.errors import InputError
from leverbook.files import outputs_folder
from leverbook.redaction import hide_values
from leverbook.text.placeholders import fill

if TYPE_CHECKING:
    from leverbook.jobs import Workload

# A campaign runs the command dozens of times, so each run is cut short. The warm-up is enough to
# use up what four loader workers fetch ahead.
DEFAULT_KEYS = {"steps": 30, "warmup_steps": 8}
_HEADING = "The workload of a command that was given to `leverbook optimize`."


def workload_file(
    workload: str | None, command: str | None, out: str | None = None, **keys: Any
) -> str | None:
    """Return `workload`, or else write the workload file of `command` and return its path.

    `keys` that are not None are that file's. The same command in the same folder gets the same
    file, and so finds its campaign again.
    """
    given = {name: value for name, value in keys.items() if value is not None}
    if not command:
        if given:
            raise InputError(f"`{min(given)}` goes with a command; put it in the workload file.")
        return workload
    if workload:
        raise InputError("There is both a workload file and a command; give one of them.")
    from leverbook import jobs

    if "samples_per_step" in given:
        given["samples_per_step"] = f"{given['samples_per_step']:.15g}"
    job = jobs.workload_from_command(command, None, **DEFAULT_KEYS | given)
    job = replace(job, command=[word.replace("{{run_dir}}", "{run_dir}") for word in job.words])
    script = next((word for word in job.words if word.endswith((".py", ".sh"))), job.words[0])
    name = re.sub(r"[^\w.-]", "_", Path(script).stem)[:40]
    identity = repr(hide_values([str(job.folder), job.env, job.words, sorted(given.items())]))
    home = Path(out).expanduser().absolute() if out else outputs_folder()
    path = home / "commands" / hashlib.sha256(identity.encode()).hexdigest()[:6] / f"{name}.yaml"
    jobs.save_workload(job, path, _HEADING)
    _export_secrets(job, jobs.load_workload(path))
    return str(path)


def _export_secrets(typed: Workload, saved: Workload) -> None:
    """Put in the environment the secrets that were typed, since the file only names them."""
    values = {name: typed.env.get(name) for name in saved.env}
    for word, shown in zip(typed.words, saved.words, strict=True):
        if found := re.fullmatch(r"(.*)\{(secret_\d+)\}(.*)", shown, re.S):
            escaped = word[len(found[1]) : len(word) - len(found[3])]
            values[found[2]] = fill(escaped, {}, is_strict=True)
    for name, text in (saved.env | saved.settings).items():
        found = re.fullmatch(r"\$\{(\w+)\}", text or "")
        if found and values.get(name) not in (None, text):
            os.environ[found[1]] = values[name] or ""
