"""Which lever next? The one with the largest predicted saving for the cost of trying it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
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
# A claim is all the time of its kind, and so a best case. Advice is one change's own saving.
BEST_CASE_WEIGHT = 0.5
# In a correction: the weights of the prediction, and of results with the same or another basis.
_PRIOR_WEIGHT, _SAME_WEIGHT, _OTHER_WEIGHT = 0.5, 1.0, 0.1
_MOST_CORRECTION = 1.5
# Lets risk and record order the levers at which nothing points.
_LEAST_STAKE = 0.005
_MOST_STAKE = 0.99
# However slow its start, a lever is tried if it may save this many times `min_gain`.
_MOST_COST = 5


@dataclass(frozen=True)
class Candidate:
    """A lever that could be tried next."""

    pick: Pick
    # The share of the time that the lever is predicted to save.
    stake: float
    score: float


@dataclass(frozen=True)
class _Prediction:
    share: float
    reason: str
    # The patterns and kinds of claim that it rests on.
    basis: list[str] = field(default_factory=list)
    weight: float = 1.0


@dataclass
class _Choice:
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
    advice = adviser.ask(question, facts, _Choice)
    for pick in (candidate.pick for candidate in ranking):
        if advice and advice.lever == pick.lever.id:
            return replace(pick, reason=f"{pick.reason} The adviser chose it: {advice.reason:.300}")
    if advice:
        adviser.warnings.append(
            f"The adviser named '{advice.lever:.80}', which is not a lever that may run now; "
            "the built-in choice was used."
        )
    return ranking[0].pick


def why_unpromising(lever: Lever, history: History) -> str | None:
    """Say that a lever meant for certain patterns has nothing to win, if the profile shows that."""
    analysis = history.profile_of(history.best)
    least = history.rule.min_gain * min(_cost(lever, history), _MOST_COST)
    if not (lever.fixes and analysis and analysis.has_trace) or history.setup.budget.try_all:
        return None
    if lever.diagnostic or _status(lever, history.stack) == "accepted":
        return None
    if _predict(lever, time_at_stake(history), history).share >= least:
        return None
    slow = ", which is too little for its slow start" if lever.startup_s else ""
    return f"The profile shows under {round(least * 100, 1):g}% of the time for it to win{slow}."


def correction(basis: list[str], history: History) -> float:
    """Return how much of a predicted saving to expect, by how earlier predictions turned out."""
    total = weights = _PRIOR_WEIGHT
    for step in history.iterations:
        predicted, decision = step.pick.uncorrected_share, step.decision
        if predicted and predicted >= history.rule.min_gain and decision and decision.estimate:
            weight = _SAME_WEIGHT if set(basis) & set(step.pick.basis) else _OTHER_WEIGHT
            total += weight * min(_saved(decision.estimate) / predicted, _MOST_CORRECTION)
            weights += weight
    return total / weights


def _weigh(lever: Lever, shares: dict[str, float], history: History) -> Candidate:
    found = _predict(lever, shares, history)
    share, reasons = min(found.share, _MOST_STAKE), [found.reason]
    factor = correction(found.basis, history) if share and found.basis else 1.0
    # More than predicted is more of a speed-up. As a share, it could pass all of the time.
    stake = share * factor if factor <= 1 else _saved(1 + factor * share / (1 - share))
    if abs(stake - share) >= 0.005:
        reasons.append(f"The levers measured so far correct that to {stake:.1%}.")
    if lever.risk != "low":
        reasons.append(f"Its risk is {lever.risk}.")
    if (status := _status(lever, history.stack)) != "untried":
        reasons.append(f"The catalog has it as '{status}'.")
    if (cost := _cost(lever, history)) >= 1.1:
        reasons.append(f"Its start-up makes a pair of runs {cost:.1f} times as long.")
    score = max(stake * found.weight, _LEAST_STAKE) / cost
    predicted = 1 / (1 - stake) if stake and not lever.only_observes else None
    pick = Pick(lever, " ".join(reasons), predicted, found.basis, share if found.basis else None)
    return Candidate(pick, stake, score * RISK_WEIGHTS[lever.risk] * STATUS_WEIGHTS[status])


def _predict(lever: Lever, shares: dict[str, float], history: History) -> _Prediction:
    from leverbook.diagnosis import CLAIM_KINDS

    analysis = history.profile_of(history.best)
    if lever.only_observes:
        if analysis and (unclear := sum(analysis.shares("inconclusive").values())):
            return _Prediction(
                unclear, f"It may settle the {unclear:.0%} of the time left in doubt."
            )
        return _Prediction(0, "No finding is in doubt, but it may find what a trace cannot.")
    if lever.predicted_speedup:
        # The prediction is over the workload as written, so it loses what it would undo.
        speedup = lever.predicted_speedup
        for accepted in filter(lever.replaces, history.best.in_force):
            speedup /= accepted.predicted_speedup or 1
        source = "The search" if lever in history.finalists else "Its catalog"
        return _Prediction(_saved(speedup), f"{source} predicts {format_ratio(speedup)}.")
    advice = analysis.advice if analysis else []
    matching = [one for one in advice if one.pattern in lever.fixes or lever.id in one.levers]
    if matching:
        best = max(matching, key=lambda one: one.share)
        # Where the advice names its levers, the first of them goes first.
        place = best.levers.index(lever.id) if lever.id in best.levers else len(best.levers)
        place_in_script = f" at {best.where}" if best.where else ""
        reason = f"The profile's advice ({best.title}{place_in_script}) saves {best.share:.1%}."
        return _Prediction(best.share, reason, [best.pattern, *lever.helps], 0.9 ** min(place, 3))
    addressed = {kind: shares[kind] for kind in lever.helps if kind in shares}
    if not addressed:
        return _Prediction(0, "Nothing in the profile points at it.")
    claims = " and ".join(
        f"{CLAIM_KINDS[kind].phrase} ({share:.1%})" for kind, share in addressed.items()
    )
    reason = f"At best it wins back the time that goes to {claims}."
    weight = BEST_CASE_WEIGHT if advice and lever.fixes else 1.0
    return _Prediction(sum(addressed.values()), reason, list(addressed), weight)


def _cost(lever: Lever, history: History) -> float:
    """Return how many times as long the lever's start-up makes a pair of runs."""
    pair_s = 2 * history.longest_run_s
    return 1 + lever.startup_s / pair_s if pair_s else 1.0


def _saved(speedup: float) -> float:
    return max(0.0, 1 - 1 / speedup)


def _status(lever: Lever, stack: Stack) -> str:
    return next((finding.status for finding in _findings_here(lever, stack)), "untried")


def _findings_here(lever: Lever, stack: Stack) -> list[Finding]:
    return [f for f in lever.findings if not f.stack.unmet(stack, unknown_meets=True)]
