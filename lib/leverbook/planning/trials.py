"""The history of a search: what was simulated or proposed, kept so that a second run resumes."""

from __future__ import annotations

import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from leverbook.errors import InputError
from leverbook.files import plain, read_text

FORMAT = 1


class History:
    """An append-only file of JSON lines. Those of another `question` are kept and ignored."""

    def __init__(self, path: Path, question: Any) -> None:
        text = json.dumps(plain([version("leverbook"), question]), sort_keys=True)
        self._path, self._question = path, hashlib.sha256(text.encode()).hexdigest()[:16]
        earlier = read_text(path) if path.exists() else ""
        self._is_torn = bool(earlier) and not earlier.endswith("\n")
        self.entries = [e for e in map(self._entry, earlier.splitlines()) if e is not None]

    def of_kind(self, kind: str) -> list[dict[str, Any]]:
        return [entry for entry in self.entries if entry.get("kind") == kind]

    def add(self, kind: str, **facts: Any) -> None:
        entry = plain({"format": FORMAT, "question": self._question, "kind": kind, **facts})
        with self._path.open("a", encoding="utf-8") as file:
            file.write("\n" * self._is_torn + json.dumps(entry) + "\n")
        self._is_torn = False
        self.entries.append(entry)

    def _entry(self, line: str) -> dict[str, Any] | None:
        try:
            entry = json.loads(line)
            is_newer = entry["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            # A line that a kill cut short. Its trial is made again.
            return None
        if is_newer:
            raise InputError(
                f"{self._path}: is from a later release; upgrade, or use another --out."
            )
        return entry if entry.get("question") == self._question else None
