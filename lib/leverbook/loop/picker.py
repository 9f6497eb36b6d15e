"""Which lever next? The one that addresses the most verified time, for its risk and record."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from leverbook.loop.history import History, Pick
from leverbook.loop.levers import Finding, Lever
from leverbook.loop.stack import Stack
from leverbook.loop.trial import format_ratio

if TYPE_CHECKING:
    from leverbook.adviser import Adviser

RISK_WEIGHTS = {"low": 1.0, "medium": 0.7, "high": 0.4}
STATUS_WEIGHTS = {
    "accepted": 1.5,
    "untried": 1.0,
    "inconclusive": 0.6,
    "no_gain": 0.3,
    "regressed": 0.2,
}
# Lets risk and record order the levers at which no claim points.
_LEAST_STAKE = 0.005
_MOST_STAKE = 0.99


@dataclass(frozen=True)
class Candidate:
    pick: Pick
    # The share of the time that the lever addresses.
    stake: float
    score: float


@dataclass
class _Advice:
    lever: str
    reason: str = ""


def why_blocked(lever: Lever, stack: Stack) -> str | None:
    """Say why a lever must not run on this stack. What is unknown of the stack lifts no block."""
    for finding in _findings_here(lever, stack):
        if finding.status == "blocked":
            where = ", ".join(finding.stack.demands().values()) or "every stack"
            return f"Blocked on {where}. {finding.evidence}".strip()
    if unmet := lever.when.unmet(stack, unknown_meets=False):
        return f"It needs {' and '.join(unmet)}."
    return None


def time_at_stake(history: History) -> dict[str, float]:
    """Return the best configuration's verified shares, revised by the diagnostics run on it."""
    best = history.best
    profile = history.profile_of(best)
    shares = profile.shares() if profile else {}
    for step in history.iterations:
        if step.control != best or not step.outcome or step.outcome.verdict != "diagnostic":
            continue
        if observed := history.profile_of(step.candidate):
            shares = observed.shares() | shares
        if (decision := step.decision) and decision.estimate and decision.high:
            for kind in step.lever.helps:
                if decision.verdict == "accept":
                    saved = _saved(decision.estimate) / len(step.lever.helps)
                    shares[kind] = max(shares.get(kind, 0), saved)
                elif decision.verdict == "reject":
                    shares[kind] = min(shares.get(kind, 0), _saved(decision.high))
    return {kind: share for kind, share in shares.items() if share}


def rank_levers(levers: list[Lever], history: History) -> list[Candidate]:
    """Order levers that may run, the most promising first. Ties keep the catalog's order."""
    shares = time_at_stake(history)
    return sorted((_weigh(lever, shares, history) for lever in levers), key=lambda c: -c.score)


def ask_adviser(adviser: Adviser, ranking: list[Candidate], history: History) -> Pick:
    """Let an LLM choose among the ranked levers. Any other answer leaves the first of them."""
    facts = {
        "stack": str(history.stack),
        "share_of_time_at_stake": time_at_stake(history),
        "tried": [
            {"lever": step.lever.id, "verdict": step.outcome.verdict}
            for step in history.iterations
            if step.outcome
        ],
        "levers": [
            {"id": lever.id, "about": lever.about, "helps": lever.helps, "risk": lever.risk}
            for lever in (candidate.pick.lever for candidate in ranking)
        ],
    }
    question = (
        "Choose, from `levers`, the one most likely to speed up this training job. "
        'Answer {"lever": ID, "reason": ONE SENTENCE}.'
    )
    advice = adviser.ask(question, facts, _Advice)
    for pick in (candidate.pick for candidate in ranking):
        if advice and advice.lever == pick.lever.id:
            return replace(pick, reason=f"{pick.reason} The adviser chose it: {advice.reason:.300}")
    if advice:
        adviser.warnings.append(
            f"The adviser named '{advice.lever:.80}', which is not a lever that may run now; "
            "the built-in choice was used."
        )
    return ranking[0].pick


def _weigh(lever: Lever, shares: dict[str, float], history: History) -> Candidate:
    stake, reason = _stake(lever, shares, history)
    stake = min(stake, _MOST_STAKE)
    reasons = [reason]
    if lever.risk != "low":
        reasons.append(f"Its risk is {lever.risk}.")
    status = next((f.status for f in _findings_here(lever, history.stack)), "untried")
    if status != "untried":
        reasons.append(f"The catalog has it as '{status}'.")
    score = max(stake, _LEAST_STAKE) * RISK_WEIGHTS[lever.risk] * STATUS_WEIGHTS[status]
    predicted = 1 / (1 - stake) if stake and not lever.only_observes else None
    return Candidate(Pick(lever, " ".join(reasons), predicted), stake, score)


def _stake(lever: Lever, shares: dict[str, float], history: History) -> tuple[float, str]:
    if lever.only_observes:
        profile = history.profile_of(history.best)
        if profile and (unclear := sum(profile.shares("inconclusive").values())):
            return unclear, f"It may settle the claims on {unclear:.0%} of the time left in doubt."
        return 0, "No claim is in doubt, but it may find what a trace cannot."
    if lever.predicted_speedup:
        # The prediction is over the workload as written, so it loses what it would undo.
        speedup = lever.predicted_speedup
        for accepted in filter(lever.replaces, history.best.in_force):
            speedup /= accepted.predicted_speedup or 1
        return _saved(speedup), f"Its catalog predicts {format_ratio(speedup)}."
    addressed = {kind: shares[kind] for kind in lever.helps if kind in shares}
    if not addressed:
        return 0, "No verified claim points at it."
    claims = " and ".join(f"{kind} ({share:.1%})" for kind, share in addressed.items())
    return sum(addressed.values()), f"It addresses the time at stake in {claims}."


def _saved(speedup: float) -> float:
    return max(0.0, 1 - 1 / speedup)


def _findings_here(lever: Lever, stack: Stack) -> list[Finding]:
    return [f for f in lever.findings if not f.stack.unmet(stack, unknown_meets=True)]
