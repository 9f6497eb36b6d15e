"""A node's raw capture, as `onnode/platform_capture.py` writes it."""

from __future__ import annotations

import re
from bisect import bisect
from dataclasses import dataclass, field
from functools import cached_property


class Unknown(Exception):
    """A fact that cannot be had. The message is the reason."""


@dataclass(frozen=True)
class Capture:
    host: str
    taken_at: str = ""
    # Paths have no leading slash.
    files: dict[str, str] = field(default_factory=dict)
    bridges: dict[str, list[str]] = field(default_factory=dict)
    hwcr: int | None = None
    tools: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    toolkits: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    python: str = ""
    packages: dict[str, str] = field(default_factory=dict)

    def get(self, path: str) -> str | None:
        """Return a file's text, or None if it is missing or empty."""
        return self.files.get(path, "").strip() or None

    def text(self, path: str) -> str:
        """Return a file's text, or raise `Unknown`."""
        if (text := self.get(path)) is not None:
            return text
        if path in self.errors:
            raise Unknown(f"/{path} cannot be read ({self.errors[path]})")
        raise Unknown(f"/{path} is {'empty' if path in self.files else 'missing'}")

    def matching(self, pattern: str) -> dict[str, str]:
        """Return the text of each file that fits `pattern`, by what its first `*` stood for."""
        expression = re.compile("([^/]+)".join(map(re.escape, pattern.split("*"))))
        start = pattern.partition("*")[0]
        near = self._paths[bisect(self._paths, start) : bisect(self._paths, start + "\uffff")]
        found = ((expression.fullmatch(path), self.get(path)) for path in near)
        return {match[1]: text for match, text in found if match and text}

    @cached_property
    def _paths(self) -> list[str]:
        return sorted(self.files)


def pairs(text: str, separator: str = ":") -> dict[str, str]:
    """Read lines of `name: value`. The first of a repeated name wins."""
    parts = (line.partition(separator) for line in reversed(text.splitlines()))
    return {name.strip(): value.strip() for name, found, value in parts if found}
