"""Levers, and the catalogs that hold them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from os.path import expanduser
from pathlib import Path
from typing import Any, Literal

import yaml

from leverbook.errors import InputError
from leverbook.files import PathLike, check_format, shipped, write_text
from leverbook.loop import allocator
from leverbook.loop.stack import Conditions
from leverbook.redaction import HIDDEN, hide_values, is_secret_name
from leverbook.schema import convert, read_yaml, suggest

CATALOG_FORMAT = 1
# Of the variables that tell a hook what to do.
HOOK_PREFIX = "LEVER_"
_HOOK_SUBJECT = re.compile("^LEVER_(LOADER_|OPTIMIZER_|DDP_)?")
Need = Literal["ranks", "threads", "convolutions", "attention", "float32"]
Status = Literal["untried", "accepted", "inconclusive", "no_gain", "regressed", "blocked"]


@dataclass(frozen=True)
class Finding:
    """What was seen of a lever, and where."""

    status: Status
    evidence: str = ""
    stack: Conditions = field(default_factory=Conditions)


@dataclass(frozen=True)
class Lever:
    """One change to a workload. docs/levers.md describes the fields."""

    id: str
    about: str = ""
    settings: dict[str, str | None] = field(default_factory=dict)
    env: dict[str, str | None] = field(default_factory=dict)
    hook: str | None = None
    proof: str | None = None
    helps: list[str] = field(default_factory=list)
    risk: Literal["low", "medium", "high"] = "low"
    predicted_speedup: float | None = None
    when: Conditions = field(default_factory=Conditions)
    source: str = ""
    diagnostic: bool = False
    status: Status = "untried"
    evidence: str = ""
    stack: Conditions = field(default_factory=Conditions)
    earlier: list[Finding] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)
    needs: list[Need] = field(default_factory=list)
    startup_s: float = 0.0

    def without_secrets(self) -> Lever:
        """Return the lever with `${NAME}`, which the environment fills in, for each secret."""
        return replace(self, settings=_by_name(self.settings), env=_by_name(self.env))

    @property
    def findings(self) -> list[Finding]:
        """Everything known of the lever, the latest first."""
        latest = [Finding(self.status, self.evidence, self.stack)]
        return (latest if self.status != "untried" else []) + self.earlier

    @property
    def only_observes(self) -> bool:
        """Whether this is a diagnostic that is profiled once, in place of being timed."""
        return self.diagnostic and not self.helps

    @property
    def change(self) -> str:
        """The change in one line."""
        shown = self.without_secrets()
        values = [f"{name}: {value or 'none'}" for name, value in shown.settings.items()]
        for name, text in shown.env.items():
            if self.hook and name.startswith(HOOK_PREFIX):
                # What a shipped hook is told is, in effect, an argument in the script.
                values.append(f"{_HOOK_SUBJECT.sub('', name).lower()}={text}")
            else:
                values.append(f"{name}={text}" if text else f"no {name}")
        is_told = any(name.startswith(HOOK_PREFIX) for name in self.env)
        hook = [f"hook {Path(self.hook).name}"] if self.hook and not is_told else []
        return ", ".join(values + hook)

    def with_finding(self, finding: Finding) -> Lever:
        """Return the lever with a new status, keeping what was found on other stacks."""
        elsewhere = [known for known in self.findings if known.stack != finding.stack]
        return replace(self, **vars(finding), earlier=elsewhere)

    def replaces(self, other: Lever) -> bool:
        """Tell whether nothing of `other` is left once this lever is applied after it."""
        return (
            other.settings.keys() <= self.settings.keys()
            and other.env.keys() <= self.env.keys()
            and other.hook in (None, self.hook)
            and all(
                allocator.options(other.env.get(name)).keys()
                <= allocator.options(self.env.get(name)).keys()
                for name in allocator.VARIABLES
            )
        )


@dataclass(frozen=True)
class Configuration:
    """The workload with these levers applied, in order."""

    levers: tuple[Lever, ...] = ()
    # Whether it is run through the `run.sh` that would be handed over.
    as_shipped: bool = False

    @property
    def in_force(self) -> list[Lever]:
        """The levers that no later one replaces."""
        return [
            lever
            for place, lever in enumerate(self.levers, 1)
            if not any(later.replaces(lever) for later in self.levers[place:])
        ]

    @property
    def ids(self) -> list[str]:
        return [lever.id for lever in self.in_force]

    @property
    def settings(self) -> dict[str, str | None]:
        return {name: value for lever in self.levers for name, value in lever.settings.items()}

    @property
    def env(self) -> dict[str, str | None]:
        env: dict[str, str | None] = {}
        for lever in self.levers:
            env |= allocator.merged(env, lever.env)
        return env

    @property
    def hooks(self) -> list[str]:
        return list(dict.fromkeys(lever.hook for lever in self.levers if lever.hook))

    def adding(self, lever: Lever) -> Configuration:
        return Configuration((*self.levers, lever))

    def without(self, lever: Lever) -> Configuration:
        return Configuration(tuple(old for old in self.levers if old.id != lever.id))


@dataclass(frozen=True)
class _Catalog:
    levers: list[Any]
    format: int = CATALOG_FORMAT


def read_catalog(path: PathLike) -> list[Lever]:
    """Read a catalog file. Hooks come back as absolute paths."""
    content = read_yaml(path)
    if not isinstance(content, dict):
        content = {"levers": content}
    check_format(content.get("format"), CATALOG_FORMAT, path)
    entries = enumerate(convert(content, _Catalog, str(path)).levers)
    return _distinct([_lever(entry, Path(path), index) for index, entry in entries], path)


def read_levers(entries: Any, workload: Path) -> list[Lever]:
    """Read a workload's `levers`: a catalog, or a list of levers and catalogs."""
    groups, inline = [], []
    for index, entry in enumerate(convert(entries, list, str(workload), "levers")):
        if isinstance(entry, str):
            groups.append(read_catalog(find_catalog(entry, workload.parent)))
        else:
            inline.append(_lever(entry, workload, index))
            groups.append(inline[-1:])
    _distinct(inline, workload)
    return merge_catalogs(*groups)


def merge_catalogs(*catalogs: Iterable[Lever]) -> list[Lever]:
    """Join catalogs. A later lever takes the place of an earlier one with its id."""
    return list({lever.id: lever for catalog in catalogs for lever in catalog}.values())


def find_catalog(name: str, folder: Path) -> Path:
    """Return the file `name` in `folder`, or else the shipped catalog of that name."""
    ours = {path.stem: path for path in shipped("parameters", "levers").glob("*.yaml")}
    path = folder / expanduser(name)
    if path.is_file():
        return path
    if name in ours:
        return ours[name]
    raise InputError(
        f"{path}: there is no such catalog; give a file, or one of {', '.join(sorted(ours))}."
    )


def write_catalog(path: PathLike, levers: Iterable[Lever]) -> None:
    """Write levers so that `read_catalog` gives them back."""
    entries = [_without_blanks(asdict(lever.without_secrets())) for lever in levers]
    catalog = {"format": CATALOG_FORMAT, "levers": entries}
    write_text(path, yaml.safe_dump(catalog, sort_keys=False, allow_unicode=True, width=100))


def _by_name(values: dict[str, str | None]) -> dict[str, str | None]:
    named = dict(values)
    for name, value in values.items():
        if value and (HIDDEN in value or hide_values(value, name) != value):
            variable = re.sub(r"\W", "_", name).upper()
            named[name] = f"${{{variable if is_secret_name(variable) else f'{variable}_SECRET'}}}"
    return named


def _without_blanks(record: dict[str, Any]) -> dict[str, Any]:
    for key in record.keys() & {"when", "stack"}:
        record[key] = _without_blanks(record[key])
    if "earlier" in record:
        record["earlier"] = [_without_blanks(finding) for finding in record["earlier"]]
    return {key: value for key, value in record.items() if value}


def _lever(entry: Any, file: Path, index: int) -> Lever:
    lever = convert(entry, Lever, str(file), f"levers[{index}]")
    if lever.hook:
        lever = replace(lever, hook=str((file.parent / expanduser(lever.hook)).resolve()))
    if problem := _problem(lever):
        raise InputError(f"{file}: the lever '{lever.id}' {problem}")
    return lever


def _problem(lever: Lever) -> str | None:
    from leverbook.diagnosis import CLAIM_KINDS, PATTERNS

    if not re.fullmatch(r"\w[\w.-]{0,79}", lever.id):
        return "has an id that cannot name a folder; use up to 80 letters, digits, '_', '.' or '-'."
    if not (lever.settings or lever.env or lever.hook):
        return "changes nothing; give it settings, env or a hook."
    for kind in lever.helps:
        if kind not in CLAIM_KINDS:
            return f"helps '{kind}', which is no kind of claim; {suggest(kind, CLAIM_KINDS)}"
    for pattern in lever.fixes:
        if pattern not in PATTERNS:
            return f"fixes '{pattern}', which is no pattern; {suggest(pattern, PATTERNS)}"
    for name in lever.env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            return f"sets '{name}', which cannot name a variable; use letters, digits and '_'."
    if any("\0" in (text or "") for text in (*lever.settings.values(), *lever.env.values())):
        return "holds a character that no program can take; remove it."
    if lever.hook and not Path(lever.hook).is_file():
        return f"has the hook {lever.hook}, which does not exist; give its path from this file."
    if lever.predicted_speedup is not None and lever.predicted_speedup <= 0:
        return "has a predicted_speedup that is not positive; give a ratio, such as 1.1."
    if lever.startup_s < 0:
        return "has a negative startup_s; give the seconds that it adds to the start of a run."
    try:
        re.compile(lever.proof or "")
    except re.error as error:
        return f"has a proof that is no regular expression ({error}); correct it."
    try:
        for conditions in (lever.when, *(finding.stack for finding in lever.findings)):
            conditions.check()
    except ValueError as error:
        return f"has a condition that cannot be read ({error}); write 7.2, '>=8' or '>=2.4,<2.8'."
    return None


def _distinct(levers: list[Lever], source: PathLike) -> list[Lever]:
    seen: set[str] = set()
    for lever in levers:
        if lever.id in seen:
            raise InputError(f"{source}: two levers have the id '{lever.id}'; rename one.")
        seen.add(lever.id)
    return levers
