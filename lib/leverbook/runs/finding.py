"""What a piece of evidence says of a failed job, and the place in the user's code."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

Cause = Literal[
    "hang",
    "collective_mismatch",
    "gpu_out_of_memory",
    "host_out_of_memory",
    "hardware",
    "network",
    "time_limit",
    "preempted",
    "script_error",
    "none",
    "unknown",
]
_LIBRARY = re.compile(r"(site|dist)-packages/|/lib(64)?/python\d|(^|/)torch/|onnode/|^<(?!ipy)")
_PLUMBING = re.compile(r"(^|/)torch/|onnode/|^<(?!ipy)|/python[\d.]+/(?!site-p|dist-p)|/bin/\w+$")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line} in {self.function}"


@dataclass(frozen=True)
class Finding:
    """A cause, with the ranks that are to blame. No rank is named on a guess."""

    cause: Cause
    message: str
    ranks: list[int] = field(default_factory=list)
    where: Frame | None = None
    remedy: str = ""
    excerpt: str = ""
    # Nodes to keep the next job off.
    suspect_hosts: list[str] = field(default_factory=list)
    # What kind of evidence it rests on, such as "timeout" or "killed".
    basis: str = ""


def user_frame(frames: Iterable[Frame]) -> Frame | None:
    """Return the innermost frame of the user's own code, or else of a library above PyTorch."""
    frames = [frame for frame in frames if frame.file != "??"]
    own = (frame for frame in frames if not _LIBRARY.search(frame.file))
    return next(own, None) or next((f for f in frames if not _PLUMBING.search(f.file)), None)


def minority(values: Mapping[int, Hashable]) -> list[int]:
    """Return the ranks that differ from the commonest value; none if two values tie."""
    ranks = defaultdict(list)
    for rank, value in values.items():
        ranks[value].append(rank)
    most, *others = sorted(ranks.values(), key=len, reverse=True)
    if not others or len(others[0]) == len(most):
        return []
    return sorted(rank for group in others for rank in group)


def rank_list(ranks: Iterable[int], limit: int = 8) -> str:
    """Write ranks as `0-3, 6`, with no more than `limit` ranges."""
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(sorted(set(ranks))), lambda pair: pair[1] - pair[0])
    ]
    parts = [f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs[:limit]]
    more = sum(map(len, runs[limit:]))
    return ", ".join(parts) + (f" and {more:,} more" if more else "")


def name_ranks(ranks: Iterable[int], nobody: str = "a rank") -> str:
    """Return `rank 2` or `ranks 0-3, 6`."""
    ranks = set(ranks)
    return f"rank{'s' * (len(ranks) > 1)} {rank_list(ranks)}" if ranks else nobody


def sentence(text: str) -> str:
    """Raise the first letter and leave the others."""
    return text[:1].upper() + text[1:]
