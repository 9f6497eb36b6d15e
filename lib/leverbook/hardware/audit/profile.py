"""The knobs that an audit knows, and the values that a profile wants of them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from leverbook.errors import InputError
from leverbook.files import check_format, shipped
from leverbook.schema import convert, read_yaml, suggest

FORMAT = 1


def folded(text: object) -> str:
    """Drop case, spaces and punctuation, but not the sign of a number."""
    return re.sub(r"(?!^-\d)[\W_]", "", str(text)).lower()


@dataclass(frozen=True)
class Knob:
    label: str
    needs: Literal["amd_cpu", "intel_cpu", "amd_gpu", "mi300_gpu"] | None = None
    bios: list[str] = field(default_factory=list)
    controls: list[str] = field(default_factory=list)
    values: dict[str, list[str]] = field(default_factory=dict)
    remedy: str = ""

    def canonical(self, value: object) -> str | None:
        """Return the value that a spelling stands for. Part of a spelling is no match."""
        for name, synonyms in self.values.items():
            if folded(value) in map(folded, [name, *synonyms]):
                return name
        return None


@dataclass(frozen=True)
class TuningProfile:
    name: str
    knobs: dict[str, Knob]
    want: dict[str, list[str]]


@dataclass(frozen=True)
class _Synonyms:
    bios: list[str] = field(default_factory=list)
    values: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class _ProfileFile:
    format: int = FORMAT
    extends: str | None = None
    want: dict[str, list[str]] = field(default_factory=dict)
    synonyms: dict[str, _Synonyms] = field(default_factory=dict)


def load_profile(name_or_path: str) -> TuningProfile:
    """Read one of our profiles by its name, or the user's own by its path."""
    ours = {path.stem: path for path in shipped("parameters", "audit", "profiles").glob("*.yaml")}
    path = ours.get(name_or_path.lower()) or Path(name_or_path).expanduser()
    if not path.suffix and not path.is_file():
        raise InputError(
            f"There is no audit profile '{name_or_path}'; {suggest(name_or_path, ours)}"
        )
    file = convert(_read(path), _ProfileFile, str(path))
    if file.extends is None:
        catalog = shipped("parameters", "audit", "knobs.yaml")
        base = TuningProfile(
            "", convert(_read(catalog)["knobs"], dict[str, Knob], str(catalog)), {}
        )
    elif file.extends.lower() in ours:
        base = load_profile(file.extends)
    else:
        raise InputError(f"{path}: cannot extend '{file.extends}'; {suggest(file.extends, ours)}")
    for name in (file.want.keys() | file.synonyms.keys()) - base.knobs.keys():
        raise InputError(f"{path}: unknown knob '{name}'; {suggest(name, base.knobs)}")
    knobs = base.knobs | {n: _taught(base.knobs[n], more) for n, more in file.synonyms.items()}
    want = base.want | {
        name: [_wanted(knobs[name], value, f"{path}: '{name}'") for value in values]
        for name, values in file.want.items()
    }
    if not any(want.values()):
        raise InputError(f"{path}: wants nothing; list knobs under 'want', or add 'extends: os'.")
    return TuningProfile(
        path.stem, knobs, {name: values for name, values in want.items() if values}
    )


def _read(path: Path) -> dict[str, Any]:
    content = convert(read_yaml(path), dict, str(path))
    check_format(content.get("format"), FORMAT, path)
    return content


def _taught(knob: Knob, more: _Synonyms) -> Knob:
    values = {
        name: knob.values.get(name, []) + more.values.get(name, [])
        for name in knob.values | more.values
    }
    return replace(knob, bios=more.bios + knob.bios, values=values)


def _wanted(knob: Knob, value: str, where: str) -> str:
    known = knob.canonical(value) if knob.values else value.strip()
    if known is None:
        raise InputError(f"{where} cannot be '{value}'; {suggest(value, knob.values)}")
    return known
