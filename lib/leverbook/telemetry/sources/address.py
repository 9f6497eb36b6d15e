"""Check a server's address."""

from __future__ import annotations

import re

from leverbook.errors import InputError

TOKEN_VARIABLE = "LEVERBOOK_TELEMETRY_TOKEN"


def is_url(source: str) -> bool:
    return bool(re.match(r"\s*https?://", source, re.IGNORECASE))


def refuse_credentials(source: str) -> None:
    """Refuse an address that may hold a secret, which notebooks would keep. It is not repeated."""
    if is_url(source) and re.search("[@?]", source):
        raise InputError(
            "--telemetry: the address has a password or a query, which would be saved in the "
            f"notebook; give the plain address, and put the token in {TOKEN_VARIABLE}."
        )
