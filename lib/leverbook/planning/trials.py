"""The history of a search: what was simulated or proposed, kept so that a second run resumes."""

from __future__ import annotations

import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from leverbook.files import append_record, plain, read_records

FORMAT = 1


class TrialLog:
    """An append-only file of JSON lines. Those of another `question` are kept and ignored."""

    def __init__(self, path: Path, question: Any) -> None:
        text = json.dumps(plain([version("leverbook"), question]), sort_keys=True)
        self._path, self._question = path, hashlib.sha256(text.encode()).hexdigest()[:16]
        recorded = read_records(path, FORMAT)
        self.entries = [entry for entry in recorded if entry.get("question") == self._question]

    def of_kind(self, kind: str) -> list[dict[str, Any]]:
        return [entry for entry in self.entries if entry.get("kind") == kind]

    def add(self, kind: str, **facts: Any) -> None:
        entry = plain({"format": FORMAT, "question": self._question, "kind": kind, **facts})
        append_record(self._path, entry)
        self.entries.append(entry)
