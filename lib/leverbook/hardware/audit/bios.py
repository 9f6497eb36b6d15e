"""Find a knob among a BIOS's attributes, whatever its maker calls it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from leverbook.hardware.audit.profile import Knob, folded

# Supermicro appends the setting's number: TurboMode_3D06.
_NUMBERED = re.compile(r"[_#][0-9A-F]{4}$")


@dataclass(frozen=True)
class Bios:
    # Never shown or stored whole: Dell's include password hashes.
    attributes: Mapping[str, Any] = field(repr=False)
    display_names: Mapping[str, str] = field(default_factory=dict, repr=False)

    def find(self, names: list[str]) -> list[str]:
        """Return the attributes that go by the first of `names` that any does."""
        spellings: dict[str, list[str]] = {}
        for name in self.attributes:
            for spelling in {folded(_NUMBERED.sub("", name)), folded(self.display_names.get(name))}:
                spellings.setdefault(spelling, []).append(name)
        return next((spellings[folded(name)] for name in names if folded(name) in spellings), [])


@dataclass(frozen=True)
class Setting:
    """A knob as the BIOS has it. Where `value` is None, `doubt` says why."""

    attribute: str | None = None
    text: str | None = None
    value: str | None = None
    doubt: str | None = None


def read_setting(knob: Knob, bios: Bios) -> Setting:
    names = bios.find(knob.bios)
    if not names:
        return Setting(doubt="the BIOS has no attribute with a known name for it")
    spelled = list(dict.fromkeys(_spelling(bios, name) for name in names))
    attribute, text = ", ".join(names), ", ".join(spelled)
    automatic = [c for c in bios.find(knob.controls) if folded(bios.attributes[c]).endswith("auto")]
    if automatic:
        doubt = f"{automatic[0]} is Auto, so the BIOS ignores it"
    elif len(spelled) > 1:
        doubt = "several attributes have its name, and they disagree"
    elif folded(text) in ("auto", "", "none"):
        doubt = "the BIOS leaves it to the firmware"
    elif value := knob.canonical(text):
        return Setting(attribute, text, value)
    else:
        doubt = f"'{text}' is not among its known values"
    return Setting(attribute, text, doubt=doubt)


def _spelling(bios: Bios, name: str) -> str:
    text = str(bios.attributes[name])
    # AMI starts some values with their attribute's name.
    return text.removeprefix(name) or text
