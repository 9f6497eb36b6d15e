from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from leverbook.diagnosis import CLAIM_KINDS
from leverbook.reports.display import Tone, alert, headline, show_list
from leverbook.telemetry import listing

Claim = Mapping[str, Any]

KIND_LABELS = {name: kind.label for name, kind in CLAIM_KINDS.items()}
_CAUSES = {
    "dataloader": "The data loader is the bottleneck",
    "host_sync": "Blocking syncs are the bottleneck",
    "host_dispatch": "Launch overhead is the bottleneck",
    "host_other": "Host work outside PyTorch's ops is the bottleneck",
    "transfer": "Copies are the bottleneck",
    "communication": "Communication is the bottleneck",
    "straggler": "Waiting for a late rank is the bottleneck",
    "compute": "Compute kernels short of their peak are the largest loss",
    "memory_bandwidth": "Memory-bound kernels short of their peak are the largest loss",
}
FINDINGS_ON_TOP = 3
WORTH_MENTION = 0.02


def _label(claim: Claim) -> str:
    if claim.get("source") == "telemetry" and claim["share"] is not None:
        return "Idle GPUs"
    return KIND_LABELS.get(claim["kind"]) or str(claim["kind"])


def _stake(claim: Claim) -> str:
    if claim["share"] is None:
        return f"{_label(claim)}."
    speedup = claim.get("best_speedup")
    best = f", at best {speedup:,.2f}× faster without it" if speedup else ""
    return f"{_label(claim)}: {claim['share']:.1%}{best}."


def _finding(claim: Claim) -> str:
    """Add what the replay saves, where that is far less than the share suggests."""
    saving = claim.get("replayed_saving")
    if saving is None or saving > claim["share"] / 2:
        return claim["finding"]
    return f"{claim['finding']} Removed alone, it saves only {saving:.0%} in a replay of the steps."


def _verified(claims: Sequence[Claim]) -> list[Claim]:
    return [c for c in claims if c["verdict"] == "verified" and c["share"] is not None]


def _alerts(claims: Sequence[Claim]) -> list[Claim]:
    return [c for c in claims if c["verdict"] == "verified" and c["share"] is None]


def _without_a_bottleneck(result: Mapping[str, Any]) -> str:
    is_traced = bool(result["basis"]["traces"])
    if alerts := _alerts(result["claims"]):
        shown = f"shows {listing([CLAIM_KINDS[claim['kind']].phrase for claim in alerts])}"
        return (
            f"No cause costs 5% in the trace, but telemetry {shown}."
            if is_traced
            else f"Telemetry {shown}."
        )
    if is_traced:
        return "This run is healthy: no verified cause costs 5% of its time."
    return "Telemetry raises no alert. Only a trace can say where the time goes."


def answer_sentence(result: Mapping[str, Any]) -> str:
    """Return an analysis in a sentence, and say so if it leaves traced ranks out."""
    judged, traced = len(result["basis"]["traces"]), len(result.get("ranks", []))
    scope = f" Only {judged:,} of the {traced:,} traces could be judged." * (0 < judged < traced)
    return _verdict_sentence(result) + scope


def _verdict_sentence(result: Mapping[str, Any]) -> str:
    diagnosis, verified = result["diagnosis"], _verified(result["claims"])
    if diagnosis == "withheld":
        return f"No verdict: {result['withheld']}."
    if diagnosis == "unverified":
        return "No verdict: the main findings have not been verified."
    if diagnosis == "healthy":
        return _without_a_bottleneck(result)
    claim = next(claim for claim in verified if claim["kind"] == diagnosis)
    cause = _CAUSES.get(diagnosis, f"{_label(claim)} is the bottleneck")
    if claim["source"] == "telemetry":
        cause = "The GPUs are often idle"
    late = next((_late(c) for c in verified if c.get("rank") is not None), None)
    if diagnosis == "straggler" and late:
        cause, late = f"Waiting for {late} is the bottleneck", None
    waiting = f" The other ranks wait for {late}." if late else ""
    return f"{cause}: {claim['share']:.0%} of the time is at stake.{waiting}"


def _late(claim: Claim) -> str:
    details = claim.get("details", {})
    if details.get("whole_host"):
        return f"host {claim['host']}"
    ranks = [str(rank) for rank in sorted([claim["rank"], *details.get("companions", [])])]
    return f"rank{'s' * (len(ranks) > 1)} {listing(ranks)}"


def show_answer(result: Mapping[str, Any]) -> None:
    """Show the answer, the largest verified findings, and apart from them the refuted."""
    claims = result["claims"]
    top = [c for c in _verified(claims) if c["share"] >= WORTH_MENTION][:FINDINGS_ON_TOP]
    points: list[str | tuple[str, str]] = [
        (_stake(c), f"{_finding(c)}\nNext: {c['next_step']}") for c in top
    ]
    if result["diagnosis"] == "withheld":
        told = (w.partition(f"{result['withheld']}. ")[2] for w in result.get("warnings", []))
        points += [remedy for remedy in told if remedy][:1]
    tones: dict[str, Tone] = {"healthy": "good", "withheld": "warn", "unverified": "warn"}
    if alerts := _alerts(claims):
        tones["healthy"] = "warn"
    elif not result["basis"]["traces"]:
        tones["healthy"] = "neutral"
    headline(answer_sentence(result), points, tones.get(result["diagnosis"], "neutral"))
    alert(*(f"{_stake(c)} {c['finding']} Next: {c['next_step']}" for c in alerts), tone="bad")
    statements = (result.get("telemetry") or {}).get("agreement", [])
    alert(*(said["sentence"] for said in statements if said["agrees"] is False))
    refuted = [claim for claim in claims if claim["verdict"] == "refuted"]
    alert(*(f"Refuted, so set aside: {_label(c)}. {c['recheck']}" for c in refuted), tone="bad")


def show_evidence(claims: Sequence[Claim]) -> None:
    """Show every finding that still stands, with its evidence, folded."""
    show_list(
        "All findings, with their evidence",
        [
            (
                _stake(c) + ("" if c["verdict"] == "verified" else " Not verified."),
                "\n".join(
                    [
                        c["finding"],
                        *(f"· {line}" for line in c["evidence"]),
                        f"Next: {c['next_step']}",
                    ]
                ),
            )
            for c in claims
            if c["verdict"] != "refuted" and (c["share"] is None or c["share"] >= 0.0005)
        ],
    )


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
    return table.assign(label=[_label(claim) for claim in claims])
