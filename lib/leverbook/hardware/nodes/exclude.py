"""Lists of nodes to avoid, in the form that `sbatch --exclude=./FILE` reads too."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import hostlist

from leverbook.errors import InputError
from leverbook.files import PathLike, read_text, write_text

EXCLUDE_FILE = "exclude.txt"
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
# Commas, semicolons and spaces part names, except inside brackets.
_ITEM = re.compile(r"(?:[^\s,;\[]|\[[^\]]*\]?)+")


def write_exclude(folder: PathLike, reasons: Mapping[str, str]) -> None:
    """Write `exclude.txt`: each host on a line of its own, under its reason."""
    # SLURM refuses a line of over 1,023 characters.
    entries = (f"# {' '.join(why.split()):.240}\n{host}\n" for host, why in reasons.items())
    write_text(Path(folder, EXCLUDE_FILE), "".join(entries))


def expand_hosts(text: str, source: str) -> list[str]:
    """Return the names in a host list such as `node[01-03],gpu7`."""
    names = []
    for item in _ITEM.findall(text):
        try:
            expanded = hostlist.expand_hostlist(re.sub(r"\s", "", item).strip("\"'"))
        except hostlist.BadHostlist:
            expanded = [item]
        if not all(map(_NAME.fullmatch, expanded)):
            raise InputError(f"{source}: '{item:.80}' is not a node; write it as node[01-03].")
        names += expanded
    return list(dict.fromkeys(names))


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
        return expand_hosts(re.sub(r"#.*", "", read_text(path)), str(path))
    return expand_hosts(str(given), "exclude")
