"""Check a change against what each rank recorded from inside the job."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from leverbook.files import PathLike
from leverbook.onnode.records import public_values
from leverbook.runs.journals import Journal


def not_in_effect(
    workload: Mapping[str, Any],
    journals: Sequence[Journal],
    settings: Mapping[str, Any],
    env: Mapping[str, Any],
    hook: PathLike | None,
) -> list[str]:
    """`workload` is the manifest's record of what was asked for."""
    if not journals:
        return ["No rank recorded what it ran with."]
    problems: list[str] = []
    variables = {}
    for name, value in _as_recorded(env).items():
        is_template = "{" in (value or "") and name in workload["env"]
        variables[name] = workload["env"][name] if is_template else value
    for name, value in _as_recorded(settings).items():
        if name not in workload["settings"] or workload["settings"][name] != value:
            problems.append(f"The run's setting {name} was {workload['settings'].get(name)!r}.")
        elif name in workload["unused_settings"]:
            problems.append(f"Neither the command nor the environment uses the setting {name}.")
        variables |= {key: workload["env"][key] for key in workload["env_from"].get(name, [])}
    for journal in journals:
        if settings and journal.last("launched").get("argv") not in (None, workload["command"]):
            return [*problems, f"Rank {journal.rank} was started with another command."]
        if differences := list(_differences(journal, variables, hook)):
            return problems + differences
    return problems


def ran_hook(journal: Journal, hook: PathLike) -> bool:
    """Where a process trained, it must be the one that ran the hook."""
    training = journal.last("training")
    paths = training["hooks"] if training else [event["path"] for event in journal.events["hook"]]
    return os.path.abspath(hook) in map(os.path.abspath, paths)


def _differences(
    journal: Journal, variables: Mapping[str, str | None], hook: PathLike | None
) -> Iterator[str]:
    seen = journal.seen.get("env", {})
    for name, value in variables.items():
        if (seen.get(name) or None) != (value or None) and not _is_extended(name, seen, value):
            yield f"Rank {journal.rank} saw {name}={seen.get(name)!r}, not {value!r}."
    if hook and not ran_hook(journal, hook):
        yield f"Rank {journal.rank} did not run the hook {hook}."


def _is_extended(name: str, seen: Mapping[str, str], value: str | None) -> bool:
    # Our own folder goes in front of it.
    return name == "PYTHONPATH" and seen.get(name, "").endswith(f":{value}")


def _as_recorded(values: Mapping[str, Any]) -> dict[str, str | None]:
    return public_values({name: None if v is None else str(v) for name, v in values.items()})
