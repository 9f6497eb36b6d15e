"""Learn a secret's value where it enters, and hide it wherever anything leaves.

YAML files, a notebook's parameters and the environment are learnt as they are read. Files, pages
and messages pass through `hide` or `hide_values`.
"""

from __future__ import annotations

import functools
import html
import json
import mmap
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from leverbook.onnode.records import HIDDEN, SECRET_VALUE, is_secret

__all__ = [
    "HIDDEN",
    "hide",
    "hide_in_logs",
    "hide_values",
    "is_secret",
    "is_secret_name",
    "known_secrets",
    "learn_secrets",
]

# A shorter value also occurs where it is no secret, so it is hidden only beside its name.
MIN_SECRET_CHARS = 6
_NAMED = re.compile(
    r"""(?<![\w-])(--[\w-]+(?:=| +(?!-))|[A-Z][A-Z\d_]+=)"""
    r"""('[^'\n]*'|"[^"\n]*"|(?:&#x27;|&quot;)?[^\s;&"'<>\\,]+)"""
)
# Cheap to look for, and present in all that the two patterns can match.
_HINT = re.compile(r"=|--|://|hf_|gh[pousr]_|_pat_|sk-|glpat-|xox|AKIA|Bearer ")
_ORDINARY = re.compile(r".{0,7}|[a-z_.-]{0,15}")
_RECORD_FOLDERS = {"logs", "ranks", "platform", "dumps", "postmortem"}
_TEXT_SUFFIXES = (".json", ".jsonl", ".txt", ".out", ".err")
_spellings: list[str] = []


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Say whether a variable or flag of this name would hold a secret."""
    return is_secret(name, "A1b2C3d4E5f6")


def learn_secrets(value: Any, name: str = "") -> None:
    """Remember the secrets in a text, a command, or any nesting of mappings and lists."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            learn_secrets(item, str(key))
    elif isinstance(value, list | tuple):
        for previous, item in zip(["", *value], value, strict=False):
            learn_secrets(item, _flag(previous, item))
    elif isinstance(value, str):
        if name and is_secret(name, value):
            _remember(value)
        for found in SECRET_VALUE.finditer(value):
            if value[: found.start()].endswith("://"):
                _remember(found[0].partition(":")[2])
            else:
                _remember(found[0])
        for found in _NAMED.finditer(value):
            if _names_secret(found):
                _remember(found[2].strip("'\""))


def hide(text: str) -> str:
    """Return the text without any secret that is known, or that looks like one."""
    for spelling in _spellings:
        text = text.replace(spelling, HIDDEN)
    if not _HINT.search(text):
        return text
    text = SECRET_VALUE.sub(HIDDEN, text)
    return _NAMED.sub(lambda found: found[1] + HIDDEN if _names_secret(found) else found[0], text)


def hide_values(value: Any, name: str = "") -> Any:
    """Return JSON-like data with `hide` applied to all of its text."""
    if isinstance(value, str):
        return HIDDEN if name and _surely(name, value) else hide(value)
    if isinstance(value, dict):
        return {key: hide_values(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        pairs = zip(["", *value], value, strict=False)
        return [hide_values(item, _flag(previous, item)) for previous, item in pairs]
    return value


def known_secrets() -> list[bytes]:
    """Return every spelling of the secrets that were learnt, the longest first."""
    return [spelling.encode(errors="replace") for spelling in _spellings]


def hide_in_logs(folder: Path) -> None:
    """Overwrite the known secrets in what jobs have logged under `folder`.

    In place and at the same length, since a job may still be appending.
    """
    secrets = known_secrets()
    for here, _, names in os.walk(folder) if secrets else ():
        is_record = not _RECORD_FOLDERS.isdisjoint(Path(here).relative_to(folder).parts)
        for path in (Path(here, name) for name in names):
            if path.suffix == ".log" or (is_record and path.suffix in _TEXT_SUFFIXES):
                # An empty file cannot be mapped.
                with suppress(OSError, ValueError):
                    _overwrite(path, secrets)


def _overwrite(path: Path, secrets: list[bytes]) -> None:
    if path.is_symlink() or not path.is_file():
        return
    with path.open("r+b", buffering=0) as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            found = [
                (m.start(), len(s)) for s in secrets for m in re.finditer(re.escape(s), content)
            ]
        for start, length in found:
            os.pwrite(file.fileno(), b"*" * length, start)


def _surely(name: str, value: str) -> bool:
    # Tables and charts have plain columns called "key".
    return name != "key" and is_secret_name(name) and is_secret(name, value)


def _flag(previous: Any, item: Any) -> str:
    is_flag = isinstance(previous, str) and previous[:2] == "--" and "=" not in previous
    return previous if is_flag and isinstance(item, str) and item[:1] != "-" else ""


def _names_secret(found: re.Match[str]) -> bool:
    value = found[2].removeprefix("&#x27;").removeprefix("&quot;").strip("'\"")
    return HIDDEN not in value and is_secret(found[1].rstrip("= "), value)


def _remember(secret: str) -> None:
    if len(secret) < MIN_SECRET_CHARS or HIDDEN in secret or secret in _spellings:
        return
    if secret.startswith("/") and os.path.exists(secret):
        return
    escaped = (json.dumps(secret)[1:-1], repr(secret)[1:-1], html.escape(secret))
    in_url = (quote(secret, safe=""), unquote(secret))
    in_shell = shlex.quote(secret).strip("'")
    # The longest first, since one secret can hold another.
    found = {*_spellings, secret, *escaped, *in_url, in_shell}
    _spellings[:] = sorted((s for s in found if len(s) >= MIN_SECRET_CHARS), key=len, reverse=True)


# A word in the surroundings, as in AUTH_MODE=default, would also vanish from every result.
learn_secrets({k: v for k, v in os.environ.items() if not _ORDINARY.fullmatch(v)})
