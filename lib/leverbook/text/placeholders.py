"""Fill `{name}` in a word. Other braces are text, and what is filled in is never read again."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from leverbook.errors import InputError
from leverbook.schema import suggest

_PLACEHOLDER = re.compile(r"\{\{([A-Za-z_][\w.-]*)\}\}|(\$?)\{([A-Za-z_][\w.-]*)\}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def names_in(text: str | None) -> list[str]:
    return [found[3] for found in _PLACEHOLDER.finditer(text or "") if found[3]]


def fill(text: str, values: Mapping[str, str | None], is_strict: bool = False) -> str:
    """Where an unknown `{name}` is refused (`is_strict`), `{{name}}` gives it for any name."""

    def replace(found: re.Match[str]) -> str:
        if found[1] and (is_strict or found[1] in values):
            return f"{{{found[1]}}}"
        return found[2] + (values[found[3]] or "") if found[3] in values else found[0]

    return _PLACEHOLDER.sub(replace, text)


def check_names(text: str, known: Iterable[str], where: str, only_typos: bool = False) -> None:
    """Refuse a placeholder that nothing fills. `${NAME}` is a shell's, and is left alone."""
    known = list(known)
    for found in _PLACEHOLDER.finditer(text):
        name = found[3]
        if not name or found[2] or name in known:
            continue
        if not only_typos or get_close_matches(name, known, cutoff=0.8):
            raise InputError(
                f"{where} has {{{name}}}, which is not among the workload's `settings` or the "
                f"site's `paths`; {suggest(name, known)}"
                + ("" if only_typos else f" To pass it on as it is, write {{{{{name}}}}}.")
            )


def check_variables(env: Mapping[str, str | None], source: object, key: str) -> None:
    for name, value in env.items():
        if not _VARIABLE.fullmatch(name):
            raise InputError(
                f"{source}: {name!r:.80} under '{key}' is not a variable's name; "
                "write NAME: value, with letters, digits and _."
            )
        check_text(value or "", source, f"{key}.{name}")


def check_text(text: str, source: object, key: str) -> None:
    if re.search("[\0\ud800-\udfff]", text):
        raise InputError(
            f"{source}: '{key}' holds a character that no program can take; remove it."
        )
