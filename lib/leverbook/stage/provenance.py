"""`provenance.json`: when and how a stage's folder was made, and what the stage wrote there.

It is apart from `result.json` so that the same input always gives the same result file.
"""

from __future__ import annotations

import subprocess
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from leverbook.errors import InputError
from leverbook.files import read_stored, write_json

PROVENANCE = "provenance.json"


@dataclass
class Provenance:
    created: str | None = None
    directory: str | None = None
    commit: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    # The executed notebooks that make up the report, in order.
    notebooks: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Provenance:
        """A folder from the first release has none, and a damaged one loses nothing of worth."""
        with suppress(InputError, msgspec.ValidationError):
            return msgspec.convert(read_stored(folder / PROVENANCE), cls)
        return cls()

    def write(self, folder: Path) -> None:
        write_json(folder / PROVENANCE, {"format": 1, **asdict(self)})


def current_commit(workload: str | None) -> str | None:
    """Return the commit of the repository that holds the workload file, or the working folder."""
    folder = Path(workload).expanduser().parent if workload else None
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--exclude=*"]
        found = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=5, check=True
        )
        return found.stdout.strip()
    return None
