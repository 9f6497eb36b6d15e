"""A claim about where time goes, and what a list of them amounts to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

# A run is healthy when no verified claim reaches this share.
HEALTHY_BELOW = 0.05


@dataclass
class Claim:
    """`share` is the fraction of time that could be won back, or None where it is not known."""

    kind: str
    share: float | None
    finding: str
    next_step: str
    evidence: list[str] = field(default_factory=list)
    source: str = "trace"
    # Who is at fault, where the claim names somebody.
    rank: int | None = None
    host: str | None = None
    # What a replay of the steps saves without this cause, as a fraction of the step time.
    replayed_saving: float | None = None
    details: dict[str, Any] = field(default_factory=dict)
    verdict: str = "inconclusive"
    recheck: str = "It has not been rechecked yet."
    rechecked_share: float | None = None

    def record(self) -> dict[str, Any]:
        """Return the claim as `result.json` holds it, with its best-case speed-up."""
        bounded = self.share is not None and self.share < 1
        speedup = 1 / (1 - self.share) if self.share is not None and bounded else None
        return (
            {"kind": self.kind, "share": self.share, "verdict": self.verdict}
            | asdict(self)
            | {"best_speedup": speedup}
        )


def rank_claims(claims: Iterable[Claim]) -> list[Claim]:
    """Put the largest share first, and claims without one last."""
    return sorted(claims, key=lambda claim: (claim.share is None, -(claim.share or 0)))


def diagnose(
    claims: Iterable[Mapping[str, Any]],
    withheld: str | None = None,
    advice: Iterable[Mapping[str, Any]] = (),
    unknown: str | None = None,
    healthy_below: float = HEALTHY_BELOW,
) -> str:
    """Return the kind that a run is blamed on, or `healthy`, `unknown`, `unverified` or `withheld`.

    `unknown` is why the run cannot be called healthy even if nothing is found.
    """
    serious = [claim for claim in claims if (claim["share"] or 0) >= healthy_below]
    # Kernels at their roofline lose no time, yet mixed precision or fusion may save much.
    serious += [entry for entry in advice if entry["share"] >= healthy_below]
    for finding in serious:
        if finding["verdict"] == "verified":
            return finding["kind"]
    if withheld:
        return "withheld"
    if any(not finding.get("details", {}).get("doubt") for finding in serious):
        return "unverified"
    return "unknown" if unknown or serious else "healthy"
