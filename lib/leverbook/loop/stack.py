"""The hardware and software that a job runs on, and conditions on it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal

from packaging.specifiers import SpecifierSet

_VERSIONED = {"nodes": "node count", "torch": "PyTorch", "rocm": "ROCm", "cuda": "CUDA"}


@dataclass(frozen=True)
class Stack:
    """What a job ran on. None is unknown, and empty text is known to be absent."""

    gpu: str | None = None
    vendor: str | None = None
    nodes: str | None = None
    torch: str | None = None
    rocm: str | None = None
    cuda: str | None = None

    def __str__(self) -> str:
        parts = ["no GPU" if self.gpu == "" else self.gpu]
        for name in self._known_versions():
            value = getattr(self, name)
            count = f"{value} node{'s' * (value != '1')}"
            parts.append(count if name == "nodes" else f"{_VERSIONED[name]} {value}")
        return ", ".join(filter(None, parts))

    def as_conditions(self) -> Conditions:
        """Return conditions that this stack meets, and other minor releases do not."""
        return Conditions(
            gpu=[self.gpu] if self.gpu else [],
            vendor="none" if self.gpu == "" else None,
            **{
                name: ".".join(_release(getattr(self, name)).split(".")[:2])
                for name in self._known_versions()
            },
        )

    def _known_versions(self) -> list[str]:
        return [name for name in _VERSIONED if _release(getattr(self, name))]


@dataclass(frozen=True)
class Conditions:
    """Demands on a stack. A version or node count is `7.2`, `>=8` or `>=2.4,<2.8`."""

    gpu: list[str] = field(default_factory=list)
    # "any" is a GPU of either make, and "none" a machine without one.
    vendor: Literal["amd", "nvidia", "any", "none"] | None = None
    nodes: str | None = None
    torch: str | None = None
    rocm: str | None = None
    cuda: str | None = None

    def demands(self) -> dict[str, str]:
        """Put each condition in words, by the name of its field."""
        vendors = {"amd": "an AMD GPU", "nvidia": "an NVIDIA GPU", "any": "a GPU", "none": "no GPU"}
        words = {"gpu": " or ".join(self.gpu), "vendor": vendors.get(self.vendor or "", "")}
        for name, label in _VERSIONED.items():
            words[name] = f"{label} {getattr(self, name)}" if getattr(self, name) else ""
        return {name: text for name, text in words.items() if text}

    def unmet(self, stack: Stack, *, unknown_meets: bool) -> list[str]:
        """Return, in words, the conditions that `stack` does not meet."""
        return [
            text
            for name, text in self.demands().items()
            if not (unknown_meets if getattr(stack, name) is None else self._meets(name, stack))
        ]

    def check(self) -> None:
        """Raise ValueError for a range that cannot be read."""
        for name in self.demands().keys() & _VERSIONED.keys():
            _range(getattr(self, name))

    def _meets(self, name: str, stack: Stack) -> bool:
        found = getattr(stack, name)
        if name == "gpu":
            return any(
                re.search(rf"(?<![a-z0-9]){re.escape(model)}(?![0-9])", found, re.IGNORECASE)
                for model in self.gpu
            )
        if name == "vendor":
            return bool(found) if self.vendor == "any" else self.vendor == (found or "none")
        return bool(_release(found)) and _release(found) in _range(getattr(self, name))


def _release(version: str | None) -> str:
    """Return the leading numbers of a version such as `2.10.0a0+rocm7.2`."""
    numbers = re.match(r"\d+(\.\d+)*", version or "")
    return numbers[0] if numbers else ""


def _range(text: str) -> SpecifierSet:
    return SpecifierSet(f"=={text.strip()}.*" if text.strip()[:1].isdigit() else text)
