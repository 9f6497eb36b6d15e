"""Notice a script that is edited in mid-campaign: runs before and after cannot be compared."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from leverbook.errors import InputError
from leverbook.files import decode_text, read_bytes

MAX_SOURCE_FILES = 500
MAX_SOURCE_BYTES = 2**20
_SHELL = (".sh", ".bash", ".sbatch", ".slurm")
_CONFIGURATION = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg")
_IMPORT = re.compile(r"^\s*(?:from\s+([\w.]+)\s+)?import\s+(\([^)]*\)|[\w., ]+)", re.M)


def source_digests(words: Iterable[str], folder: Path, with_configs: bool) -> dict[str, str]:
    """Return a digest of each script that the command names, and of the modules near it in use.

    Configuration files count only in `folder`, since one elsewhere may be the job's output.
    """
    digests: dict[str, str] = {}
    waiting = list(_named(words, folder))
    roots = [folder]
    while waiting and len(digests) < MAX_SOURCE_FILES:
        path = Path(os.path.normpath(waiting.pop(0)))
        is_config = with_configs and path.suffix in _CONFIGURATION and path.is_relative_to(folder)
        if str(path) in digests or not (is_config or path.suffix in (".py", *_SHELL)):
            continue
        if (data := _content(path)) is None:
            continue
        digests[str(path)] = _digest(data)
        if path.suffix == ".py":
            roots += [path.parent] if path.parent not in roots and len(roots) < 3 else []
            waiting += _imported(decode_text(data), path, roots)
        elif path.suffix in _SHELL:
            waiting += _named(re.findall(r"[\w./-]+", decode_text(data)), folder)
    return digests


def edited(digests: Mapping[str, str]) -> str | None:
    """Say which of the files are no longer as they were."""
    changed = [name for name, was in digests.items() if _digest(_content(Path(name))) != was]
    if not changed:
        return None
    more = f" and {len(changed) - 1} more" if changed[1:] else ""
    return (
        f"{changed[0]}{more} changed after the campaign began, so its runs would not be "
        "comparable; put it back and run the same command, or start anew with --fresh."
    )


def _named(words: Iterable[str], folder: Path) -> Iterator[Path]:
    words = list(words)
    for previous, word in zip(["", *words], words, strict=False):
        if previous == "-m":
            yield from _module_files(folder, f"{word}.__main__")
        yield folder / word.rpartition("=")[2]


def _imported(text: str, path: Path, roots: list[Path]) -> Iterator[Path]:
    for package, names in _IMPORT.findall(text):
        depth = len(package) - len(package.lstrip("."))
        starts = path.parents[depth - 1 : depth] if depth else roots
        for name in re.findall(r"(?:^|[,(])\s*([\w.]+)", names):
            for start in starts:
                yield from _module_files(start, f"{package}.{name}")


def _module_files(start: Path, module: str) -> Iterator[Path]:
    for part in filter(None, module.split(".")):
        yield start / f"{part}.py"
        start /= part
        yield start / "__init__.py"


def _content(path: Path) -> bytes | None:
    try:
        return read_bytes(path, MAX_SOURCE_BYTES) if os.path.isfile(path) else None
    except InputError:
        return None


def _digest(data: bytes | None) -> str:
    return "" if data is None else hashlib.sha256(data).hexdigest()[:12]
