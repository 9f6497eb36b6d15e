"""Host lists, as SLURM writes them and as people do."""

from __future__ import annotations

import re
from collections.abc import Iterable

import hostlist

from leverbook.errors import InputError

MAX_HOSTS: int = hostlist.MAX_SIZE
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
# Commas, semicolons and spaces part names, except inside brackets.
_ITEM = re.compile(r"(?:[^\s,;\[]|\[[^\]]*\]?)+")


def expand_hosts(entries: str | Iterable[str], source: str = "the host list") -> list[str]:
    """Return the names in a host list such as `node[01-03],gpu7`."""
    names = []
    for item in _ITEM.findall(entries if isinstance(entries, str) else ",".join(entries)):
        try:
            expanded = hostlist.expand_hostlist(re.sub(r"\s", "", item).strip("\"'"))
        except hostlist.BadHostlist as error:
            if "too large" in str(error):
                raise InputError(
                    f"{source}: '{item:.80}' names over {MAX_HOSTS:,} hosts; check its ranges."
                ) from None
            expanded = [item]
        if not all(map(_NAME.fullmatch, expanded)):
            raise InputError(
                f"{source}: '{item:.80}' is not a host list; write it as node[01-03],gpu7."
            )
        names += expanded
    return list(dict.fromkeys(names))


def collect_hosts(hosts: Iterable[str]) -> str:
    """Return the shortest host list for these names."""
    names = sorted(set(hosts))
    try:
        return hostlist.collect_hostlist(names)
    except hostlist.BadHostlist:
        return ",".join(names)
