"""Lists of nodes to avoid, in the form that `sbatch --exclude=./FILE` reads too."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from leverbook.errors import InputError
from leverbook.files import PathLike, read_text, write_text
from leverbook.text.hosts import expand_hosts

EXCLUDE_FILE = "exclude.txt"

MAX_EXCLUDE_BYTES = 16 * 2**20


def write_exclude(folder: PathLike, reasons: Mapping[str, str]) -> None:
    """Write `exclude.txt`: each host on a line of its own, under its reason."""
    # SLURM refuses a line of over 1,023 characters.
    entries = (f"# {' '.join(why.split()):.240}\n{host}\n" for host, why in reasons.items())
    write_text(Path(folder, EXCLUDE_FILE), "".join(entries))


def read_exclude(given: PathLike | None) -> list[str]:
    """Return the hosts in a host list, an exclude file or a health check's folder."""
    if not given:
        return []
    path = Path(given).expanduser()
    if (path / EXCLUDE_FILE).is_file():
        path = path / EXCLUDE_FILE
    elif path.is_dir() and ("/" in str(given) or (path / "result.json").exists()):
        raise InputError(f"{given}: has no {EXCLUDE_FILE}; run `leverbook fingerprint --health`.")
    if path.is_file() or "/" in str(given) or path.suffix == ".txt":
        return expand_hosts(re.sub(r"#.*", "", read_text(path, MAX_EXCLUDE_BYTES)), str(path))
    return expand_hosts(str(given), "exclude")
