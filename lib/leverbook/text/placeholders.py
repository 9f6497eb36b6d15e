"""Fill `{name}` in a word. Other braces are text, and what is filled in is never read again."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping
from difflib import get_close_matches

from leverbook.errors import InputError
from leverbook.schema import suggest

_PLACEHOLDER = re.compile(r"\{\{([A-Za-z_][\w.-]*)\}\}|(\$?)\{([A-Za-z_][\w.-]*)\}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def names_in(text: str | None) -> list[str]:
    return [found[3] for found in _PLACEHOLDER.finditer(text or "") if found[3]]


def fill(
    text: str, values: Mapping[str, str | None], is_strict: bool = False, after_dollar: bool = True
) -> str:
    """Where an unknown `{name}` is refused (`is_strict`), `{{name}}` gives it for any name.

    Without `after_dollar`, `${name}` stays as it is, for a shell to fill.
    """

    def replace(found: re.Match[str]) -> str:
        if found[1] and (is_strict or found[1] in values):
            return f"{{{found[1]}}}"
        is_ours = found[3] in values and (after_dollar or not found[2])
        return found[2] + (values[found[3]] or "") if is_ours else found[0]

    return _PLACEHOLDER.sub(replace, text)


def escape(text: str) -> str:
    """Return the text that `fill` turns back into this one."""
    return re.sub(r"\{[A-Za-z_][\w.-]*\}", r"{\g<0>}", text)


def unknown_names(text: str, known: Container[str]) -> list[str]:
    """Return the placeholders that nothing fills. `${NAME}` is a shell's, and is left alone."""
    found = _PLACEHOLDER.finditer(text)
    return [one[3] for one in found if one[3] and not one[2] and one[3] not in known]


def check_names(text: str, known: Iterable[str], where: str, only_typos: bool = False) -> None:
    """Refuse a placeholder in a workload or a site that nothing fills."""
    known = list(known)
    for name in unknown_names(text, known):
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
