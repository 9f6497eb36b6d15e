"""Claims about where the time went, as sentences and as a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from leverbook.diagnosis import CLAIM_KINDS
from leverbook.reports.display import show_list, show_table

Claim = Mapping[str, Any]

KIND_LABELS = {name: kind.label for name, kind in CLAIM_KINDS.items()}


def label_of(claim: Claim) -> str:
    if claim.get("source") == "telemetry" and claim["share"] is not None:
        return "Idle GPUs"
    if claim.get("details", {}).get("is_unexplained"):
        return "Idle, cause unknown"
    return KIND_LABELS.get(claim["kind"]) or str(claim["kind"])


def stake_of(claim: Claim) -> str:
    if claim["share"] is None:
        return f"{label_of(claim)}."
    return f"{label_of(claim)}: {claim['share']:.1%} of the time."


def show_evidence(claims: Sequence[Claim]) -> None:
    """Show every finding that still stands, with its evidence, folded."""
    show_list(
        "Where the time is lost, with the evidence",
        [
            (
                stake_of(c) + ("" if c["verdict"] == "verified" else " Not verified."),
                "\n".join(
                    [
                        c["finding"],
                        *(f"· {line}" for line in c["evidence"]),
                        *[f"Next: {c['next_step']}"] * (c["source"] == "telemetry"),
                    ]
                ),
            )
            for c in claims
            if c["verdict"] != "refuted" and (c["share"] is None or c["share"] >= 0.0005)
        ],
    )


def show_verdicts(table: pd.DataFrame, columns: Mapping[str, str | tuple[str, str]]) -> None:
    """Show the verified rows, and apart from them the others with the reason."""
    is_verified = table["verdict"] == "verified"
    show_table(table[is_verified], {**columns, "verdict": "Verdict"})
    show_table(table[~is_verified], {**columns, "verdict": "Verdict", "recheck": "Why"})


def claim_table(claims: Sequence[Claim]) -> pd.DataFrame:
    """Return the claims with one row each."""
    columns = [
        "kind",
        "share",
        "rechecked_share",
        "verdict",
        "recheck",
        "best_speedup",
        "replayed_saving",
        "finding",
        "next_step",
    ]
    table = pd.DataFrame(
        [[claim.get(column) for column in columns] for claim in claims], columns=columns
    )
    return table.assign(label=[label_of(claim) for claim in claims])
