"""Give every node one name, and no two nodes the same one.

Labels alone do not do that: an exporter's pod is renamed when it restarts, two racks can each have
an `n01`, and several nodes can write to one file. The GPUs' UUIDs and the times tell them apart.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from itertools import combinations
from typing import TypeVar

from leverbook.telemetry.series import Series, Window, listing, short_host
from leverbook.telemetry.sources.names import UNNAMED_HOST

Key = TypeVar("Key", bound=Hashable)


def name_hosts(series: list[Series], warnings: list[str]) -> list[Series]:
    """Return the series under their nodes' short names, where those are unique."""
    series = _renamed(series, _aliases(series, warnings))
    series = _renamed(series, _short_names(series))
    for field in ("uuid", "serial", "pci"):
        series = _split_namesakes(series, field, warnings)
    return series


def numbered_host(host: str, number: int) -> str:
    """Name one of several nodes that share a name. They are counted from 0."""
    return f"{host}#{number + 1}" if number else host


def _renamed(series: list[Series], names: dict[str, str]) -> list[Series]:
    return [
        s if names.get(s.host, s.host) == s.host else replace(s, host=names[s.host]) for s in series
    ]


def _spans(series: Iterable[Series], key: Callable[[Series], Key]) -> dict[Key, Window]:
    spans: dict[Key, Window] = {}
    for s in series:
        start_s, end_s = spans.get(key(s), (s.times_s[0], s.times_s[0]))
        spans[key(s)] = Window(min(start_s, s.times_s.min()), max(end_s, s.times_s.max()))
    return spans


def _concurrent(a: Window, b: Window) -> bool:
    shared_s = min(a.end_s, b.end_s) - max(a.start_s, b.start_s)
    return shared_s >= min(a.seconds, b.seconds) / 2


def _aliases(series: list[Series], warnings: list[str]) -> dict[str, str]:
    """Map each later name under which a GPU appears to its first."""
    known = (s for s in series if s.identity.uuid and s.host != UNNAMED_HOST)
    spans = _spans(known, lambda s: (s.identity.uuid, s.host))
    first_seen: dict[str, str] = {}
    aliases: dict[str, str] = {}
    for (uuid, host), span in sorted(spans.items(), key=lambda item: item[1].start_s):
        first = first_seen.setdefault(uuid, host)
        # NVIDIA's UUIDs are unique. AMD's can repeat from one virtual machine to the next.
        is_same = uuid.startswith("GPU-") or not _concurrent(span, spans[uuid, first])
        if is_same and host != aliases.get(first, first):
            aliases.setdefault(host, aliases.get(first, first))
    if pairs := [f"{a} is {b}" for a, b in aliases.items() if short_host(a) != short_host(b)]:
        warnings.append(f"The same GPUs appear under two names, and count once: {listing(pairs)}.")
    return aliases


def _short_names(series: list[Series]) -> dict[str, str]:
    """Drop the domain from each name, but keep as much of it as tells two nodes apart."""
    groups: dict[str, dict[str, list[Series]]] = defaultdict(lambda: defaultdict(list))
    for s in series:
        groups[short_host(s.host)][s.host].append(s)
    names: dict[str, str] = {}
    for short, group in groups.items():
        distinct = [(a, b) for a, b in combinations(group, 2) if _differ(group[a], group[b])]
        parts = 1
        while any(a.split(".")[:parts] == b.split(".")[:parts] for a, b in distinct):
            parts += 1
        names |= {host: ".".join(host.split(".")[:parts]) if distinct else short for host in group}
    return names


def _differ(a: list[Series], b: list[Series]) -> bool:
    shorter, longer = sorted((a[0].host, b[0].host), key=len)
    if longer.startswith(f"{shorter}."):
        return False
    if all(any(s.identity.uuid for s in of_host) for of_host in (a, b)):
        return True
    ours, theirs = (_spans(of_host, lambda s: (s.preference, s.gpu)) for of_host in (a, b))
    return any(_concurrent(ours[sensor], theirs[sensor]) for sensor in ours.keys() & theirs.keys())


def _split_namesakes(series: list[Series], field: str, warnings: list[str]) -> list[Series]:
    """Where two GPUs have one host and index at the same time, put them on nodes of their own."""

    def key(s: Series) -> tuple[str, str, str]:
        return s.host, s.gpu, getattr(s.identity, field)

    nodes: dict[tuple[str, str], list[Window]] = defaultdict(list)
    numbers = {}
    for (host, gpu, value), span in _spans((s for s in series if key(s)[2]), key).items():
        taken = nodes[host, gpu]
        free = (number for number, other in enumerate(taken) if not _concurrent(span, other))
        if (number := next(free, len(taken))) == len(taken):
            taken.append(span)
        numbers[host, gpu, value] = number
    if not any(numbers.values()):
        return series
    warnings.append(
        f"Different GPUs have the same host and index, so they were read as "
        f"{max(numbers.values()) + 1} nodes. Log the host's name to tell which is which."
    )
    return [replace(s, host=numbered_host(s.host, numbers.get(key(s), 0))) for s in series]
