"""Find the nodes that keep a job from starting, when all that shows is a time-out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations, islice

# Each failed attempt costs a whole time-out.
MAX_SEARCHES = 8


def isolate(hosts: list[str], starts: Callable[[list[str]], bool]) -> list[str] | None:
    """Return the nodes at fault, given that `hosts` failed to start together.

    It finds a group that starts, and bisects the other nodes beside one member of it. The answer
    is None when no group starts, and empty when the failure does not come again in smaller ones.
    """
    works = cache(lambda *group: starts(list(group)))
    groups = islice((g for g in _groups(hosts) if len(g) < len(hosts)), MAX_SEARCHES)
    if good := next((group for group in groups if works(*group)), None):

        def faulty(suspects: list[str]) -> list[str]:
            if works(*sorted([good[0], *suspects], key=hosts.index)):
                return []
            if len(suspects) == 1:
                return suspects
            middle = len(suspects) // 2
            return faulty(suspects[:middle]) + faulty(suspects[middle:])

        return faulty([host for host in hosts if host not in good])
    if len(hosts) <= MAX_SEARCHES:
        # No two nodes meet, but one that cannot even start alone is at fault.
        failing = [host for host in hosts if not works(host)]
        return failing if 0 < len(failing) < len(hosts) else None
    return None


def _groups(hosts: list[str]) -> Iterator[list[str]]:
    """Yield halves, then pairs from all over the list, then any pairs."""
    middle = len(hosts) // 2
    if middle > 2:
        yield from (hosts[:middle], hosts[middle:])
    step = max(2, len(hosts) // MAX_SEARCHES)
    yield from (hosts[first : first + 2] for first in range(0, len(hosts) - 1, step))
    yield from map(list, combinations(hosts, 2))
