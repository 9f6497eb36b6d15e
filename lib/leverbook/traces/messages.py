"""Pair a pipeline's sends with their receives. A trace names neither's peer.

The two end together. The ranks' clocks may be milliseconds apart, so for two ranks the shift is
the one at which most of their messages end together.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import pandas as pd

# Most pairs end this close together, and all within the second figure.
_TOGETHER_NS, _MOST_APART_NS = 300_000, 3_000_000
# How many messages on either side of a message's own time may be its partner.
_NEIGHBOURS = 8
# Two ranks are peers when this share of the quieter one's unpaired messages end together.
_PEER_SHARE = 0.25

# A rank's number, and a label in its table.
Member = tuple[int, int]


def pair_messages(tables: Sequence[pd.DataFrame]) -> list[list[Member]]:
    """Each rank's table has `group`, `bytes`, and `end_ns` on a roughly common clock."""
    by_group: dict[str, dict[int, pd.DataFrame]] = {}
    for number, table in enumerate(tables):
        for group, rows in table.groupby("group"):
            by_group.setdefault(str(group), {})[number] = rows.sort_values("end_ns")
    pairs = []
    for unpaired in by_group.values():
        # Neighbours come first, since a pipeline's ranks are in the order of its stages.
        for one, other in sorted(combinations(unpaired, 2), key=lambda both: both[1] - both[0]):
            if found := list(_together(unpaired[one], unpaired[other])):
                pairs += [[(one, mine), (other, its)] for mine, its in found]
                for number, labels in zip((one, other), zip(*found, strict=True), strict=True):
                    unpaired[number] = unpaired[number].drop(list(labels))
    return pairs


def _together(one: pd.DataFrame, other: pd.DataFrame) -> Iterator[tuple[int, int]]:
    if one.empty or other.empty:
        return
    ends, other_ends = one["end_ns"].to_numpy(), other["end_ns"].to_numpy()
    mine = np.repeat(np.arange(len(one)), 2 * _NEIGHBOURS)
    its = np.add.outer(np.searchsorted(other_ends, ends), range(-_NEIGHBOURS, _NEIGHBOURS)).ravel()
    fits = (its >= 0) & (its < len(other))
    fits[fits] = one["bytes"].to_numpy()[mine[fits]] == other["bytes"].to_numpy()[its[fits]]
    mine, its = mine[fits], its[fits]
    apart = other_ends[its] - ends[mine]
    ordered = np.sort(apart)
    alike = np.searchsorted(ordered, apart + _TOGETHER_NS / 2) - np.searchsorted(
        ordered, apart - _TOGETHER_NS / 2
    )
    if alike.max(initial=0) < _PEER_SHARE * min(len(one), len(other)):
        return
    # A steady pipeline repeats, so of the shifts that fit about as well, take the smallest.
    shifts = apart[alike >= 0.8 * alike.max()]
    nearest = shifts[np.abs(shifts).argmin()]
    error = np.abs(apart - np.median(shifts[np.abs(shifts - nearest) <= _TOGETHER_NS]))
    taken, other_taken = set(), set()
    for at in np.argsort(error, kind="stable")[: (error <= _MOST_APART_NS).sum()]:
        if mine[at] not in taken and its[at] not in other_taken:
            taken.add(mine[at])
            other_taken.add(its[at])
            yield int(one.index[mine[at]]), int(other.index[its[at]])
