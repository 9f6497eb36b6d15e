"""What the probes found, before it is judged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Reading:
    """One check of one part of a node, as `onnode/probe.py` reports it."""

    host: str
    check: str
    part: str = ""
    samples: list[float] = field(default_factory=list)
    hardware: str = ""
    error: str | None = None
    skipped: str | None = None
    # False for an error that could not be pinned on this node.
    blames_node: bool = True


def pooled(first: Sequence[Reading], second: Sequence[Reading]) -> list[Reading]:
    """Add the samples of a second round to those of the first."""
    more = {(r.host, r.check, r.part): r.samples for r in second}
    return [replace(r, samples=r.samples + more.get((r.host, r.check, r.part), [])) for r in first]
