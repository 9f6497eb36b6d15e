"""The workload file: what to run, and how to measure it."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from leverbook.errors import InputError
from leverbook.files import PathLike, check_format, plain, shipped
from leverbook.jobs import launchers
from leverbook.runs import compile_pattern
from leverbook.schema import convert, read_yaml, suggest
from leverbook.text import placeholders
from leverbook.text.durations import check_duration

FORMAT = 1
MAX_RANKS = 1_000_000
_SHELL_OPERATORS = ("&&", "||", "|", ";", "&", ">", ">>", "<", "2>", "2>&1", "&>")
# Keys that the first release lacked. At their defaults they stay out of a run's digest.
_LATER_KEYS = {"directory", "once_per", "step", "search", "memory_history", "tool", "runtime"}


@dataclass(frozen=True)
class ProfilerSettings:
    steps: int = 3
    first_step: int | None = None
    ranks: list[int] | Literal["all"] | None = None
    stacks: bool = False
    tool: Literal["torch", "rocprofv3", "nsys"] = "torch"


@dataclass(frozen=True)
class Workload:
    """A command, and how to measure it. Each field is a key of the workload file."""

    command: str | list[str]
    nodes: int = 1
    ranks_per_node: int = 1
    settings: dict[str, str | None] = field(default_factory=dict)
    env: dict[str, str | None] = field(default_factory=dict)
    hook: list[str] = field(default_factory=list)
    samples_per_step: str | None = None
    steps_per_epoch: str | None = None
    warmup_steps: int = 5
    steps: int | None = None
    profile: ProfilerSettings | bool = field(default_factory=ProfilerSettings)
    log_pattern: str | None = None
    traces: str | None = None
    time: str | None = None
    stall_time: str = "30m"
    device: Literal["auto", "gpu", "cpu"] = "auto"
    partition_mode: Literal["SPX", "DPX", "TPX", "QPX", "CPX"] | None = None
    levers: Any = None
    format: int = FORMAT
    # Not a key of the file; `load_workload` sets it.
    path: Path = Path("workload.yaml")
    directory: str | None = None
    once_per: Literal["auto", "rank", "node", "job"] = "auto"
    step: str | None = None
    search: Any = None
    memory_history: bool = False

    @property
    def folder(self) -> Path:
        """Where the command runs, and where the workload's relative paths start."""
        beside = self.path.absolute().parent
        return Path(os.path.normpath(beside / os.path.expanduser(self.directory or ".")))

    @property
    def name(self) -> str:
        return self.folder.name if self.path.stem == "workload" else self.path.stem

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def hooks(self) -> list[Path]:
        return [self.folder / os.path.expanduser(path) for path in self.hook]

    @property
    def words(self) -> list[str]:
        """The command, split and not yet filled in."""
        if not isinstance(self.command, str):
            return list(self.command)
        lexer = shlex.shlex(self.command.replace("\\\n", " "), posix=True)
        # A command pasted from a web page may have no-break spaces.
        lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r\n\xa0", True, ""
        return list(lexer)

    @property
    def uses_torchrun(self) -> bool:
        return bool(launchers.TORCHRUN & {os.path.basename(word) for word in self.words[:4]})

    @cached_property
    def launcher_scopes(self) -> set[launchers.Scope]:
        return launchers.launcher_scopes(self._filled_words, self.folder)

    @property
    def runs_shell(self) -> bool:
        return launchers.runs_shell(self._filled_words, self.folder)

    @property
    def _filled_words(self) -> list[str]:
        return [placeholders.fill(w, {"python": "python"} | self.settings) for w in self.words]

    @property
    def started_per(self) -> Literal["process", "rank", "node", "job"]:
        """What one start of the command is. Only a "rank" is given RANK and WORLD_SIZE."""
        if self.once_per != "auto":
            return self.once_per
        if scopes := self.launcher_scopes:
            return "job" if "job" in scopes else "node"
        return "rank" if self.ranks > 1 else "process"

    @property
    def tasks_per_node(self) -> int:
        """How many tasks SLURM starts on a node: one, where that task starts the ranks."""
        if self.started_per == "job":
            is_spread = self.launcher_scopes == {"job"}
            return self.ranks_per_node if is_spread else 1
        return self.ranks_per_node if self.started_per == "rank" else 1

    def changed(
        self,
        settings: Mapping[str, Any] | None = None,
        env: Mapping[str, Any] | None = None,
        hook: PathLike | None = None,
        **keys: Any,
    ) -> Workload:
        """Return a copy with these settings and variables merged in, and one more hook."""
        return replace(
            self,
            settings=self.settings | _as_text(settings),
            env=self.env | _as_text(env),
            hook=[*self.hook, *([os.fspath(hook)] if hook else [])],
            **keys,
        )

    def unused_settings(self) -> list[str]:
        """Return the settings that reach the program through neither `command` nor `env`."""
        texts = [*self.words, *self.env.values()]
        used = {name for text in texts for name in placeholders.names_in(text)}
        return [name for name in self.settings if name not in used]

    def sizes(self) -> dict[str, str | None]:
        counts = {"nodes": self.nodes, "ranks_per_node": self.ranks_per_node, "ranks": self.ranks}
        return {name: str(count) for name, count in counts.items()}

    def amount(self, key: Literal["samples_per_step", "steps_per_epoch"]) -> float | None:
        """Work out a key that holds a product or quotient, such as `{batch} * {accumulate}`."""
        if (text := getattr(self, key)) is None:
            return None
        values = self.sizes() | self.settings
        placeholders.check_names(text, values, f"{self.path}: '{key}'")
        filled, amount = placeholders.fill(text, values), 1.0
        try:
            for operator, number in re.findall(r"([*/])([^*/]*)", f"*{filled}"):
                amount = amount * float(number) if operator == "*" else amount / float(number)
        except (ValueError, ZeroDivisionError):
            amount = math.nan
        if not 0 < amount < 1e18:
            raise InputError(
                f"{self.path}: '{key}' must come to a positive number, not {filled!r:.80}; "
                'write a number, or a product such as "{batch} * 2".'
            )
        return int(amount) if amount.is_integer() else amount


def _as_text(values: Mapping[str, Any] | None) -> dict[str, str | None]:
    return {name: None if v is None else str(v) for name, v in (values or {}).items()}


def stated_keys(record: Any) -> Any:
    """Return a workload or site as plain data, which is the same in every release."""
    if not is_dataclass(record):
        return plain(record)
    values = {one: getattr(record, one.name) for one in fields(record)}
    return {
        one.name: stated_keys(value)
        for one, value in values.items()
        if one.name not in _LATER_KEYS or value != one.default
    }


def example_workload(name: str) -> Path:
    """Return the file of a shipped workload: `demo`, which needs no PyTorch, or `ddp`."""
    return shipped("parameters", "workloads", name, "workload.yaml")


def read_keys(path: PathLike, kind: Any) -> dict[str, Any]:
    """Read a workload or site file as far as its format number and the names of its keys."""
    keys = convert(read_yaml(path), dict, str(path))
    check_format(keys.get("format"), FORMAT, path)
    known = [name for name in kind.__dataclass_fields__ if name != "path"]
    for name in keys:
        if name not in known:
            raise InputError(f"{path}: unknown key '{name}'; {suggest(name, known)}")
    return keys


def load_workload(path: PathLike) -> Workload:
    """Read and check a workload file."""
    path = Path(path).expanduser()
    keys = read_keys(path, Workload)
    for key in ("samples_per_step", "steps_per_epoch"):
        keys[key] = _unbraced(keys.get(key))
    for key in ("env", "settings"):
        if isinstance(keys.get(key), dict):
            keys[key] = {name: _unbraced(value) for name, value in keys[key].items()}
    workload = replace(convert(keys, Workload, str(path)), path=Path(os.path.abspath(path)))
    check_workload(workload)
    return workload


def _unbraced(value: Any) -> Any:
    """YAML reads an unquoted `{batch}` as a mapping."""
    is_placeholder = isinstance(value, dict) and list(value.values()) == [None]
    return f"{{{next(iter(value))}}}" if is_placeholder else value


def check_workload(workload: Workload) -> None:
    source = workload.path
    profile = (
        workload.profile if isinstance(workload.profile, ProfilerSettings) else ProfilerSettings()
    )
    for key, value, least in [
        ("nodes", workload.nodes, 1),
        ("ranks_per_node", workload.ranks_per_node, 1),
        ("warmup_steps", workload.warmup_steps, 0),
        ("steps", workload.steps, 1),
        ("profile.steps", profile.steps, 1),
        ("profile.first_step", profile.first_step, 3),
    ]:
        if value is not None and value < least:
            raise InputError(f"{source}: '{key}' must be at least {least}, not {value}; raise it.")
    if workload.ranks > MAX_RANKS:
        raise InputError(
            f"{source}: asks for {workload.ranks:,} ranks, and at most {MAX_RANKS:,} can be "
            "followed; check 'nodes' and 'ranks_per_node'."
        )
    if "run_dir" in workload.settings:
        raise InputError(f"{source}: 'settings.run_dir' is filled in for each run; remove it.")
    for name, text in workload.settings.items():
        placeholders.check_text(text or "", source, f"settings.{name}")
    placeholders.check_variables(workload.env, source, "env")
    check_duration(workload.time, source, "time")
    check_duration(workload.stall_time, source, "stall_time")
    if workload.directory and not workload.folder.is_dir():
        raise InputError(f"{source}: 'directory' is {workload.folder}, which is no folder; fix it.")
    if workload.step and not re.fullmatch(r"[^\s:]+:[\w.]+|optimizer|loader", workload.step):
        raise InputError(
            f"{source}: 'step' is {workload.step!r:.80}, which names no function; "
            "write module:function, module:Class.method, optimizer or loader."
        )
    _check_command(workload)
    workload.amount("samples_per_step")
    workload.amount("steps_per_epoch")
    if workload.log_pattern is not None:
        compile_pattern(workload.log_pattern, source)


def _check_command(workload: Workload) -> None:
    where = f"{workload.path}: 'command'"
    try:
        words = workload.words
    except ValueError as error:
        raise InputError(
            f"{where} cannot be split ({str(error).lower()}); check its quotes."
        ) from None
    placeholders.check_text("".join(words), workload.path, "command")
    if not words or not words[0]:
        raise InputError(f"{where} is empty; give the command that you would type.")
    if re.match(r"[A-Za-z_]\w*=", words[0]):
        raise InputError(f"{where} starts with a variable; move {words[0].split('=')[0]} to `env`.")
    if os.path.basename(words[0]) == "sbatch":
        raise InputError(
            f"{where} starts with sbatch, which returns before the job begins; "
            "run the batch script with `bash` instead, or put `leverbook run --` inside it."
        )
    unquoted = workload.command.split() if isinstance(workload.command, str) else []
    for operator in _SHELL_OPERATORS:
        if operator in words and operator in unquoted:
            raise InputError(
                f"{where} has '{operator}', and no shell runs it; move the line into a script."
            )
