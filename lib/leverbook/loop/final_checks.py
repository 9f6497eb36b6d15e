"""The checks that end a campaign, all on fresh runs.

Of many useless levers one will pass by luck. So each marginal lever must win again against the
best configuration without it, and what remains must beat the original.
"""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field, replace

from leverbook.loop.decision import Decision, pairs_to_confirm
from leverbook.loop.history import History, Iteration
from leverbook.loop.levers import Configuration
from leverbook.loop.trial import Trial

# A gain is plain when its lower bound is at least this, and at least half of its estimate.
PLAIN_SPEEDUP = 1.1


@dataclass(frozen=True)
class FinalChecks:
    """The final checks as far as they have got."""

    # What is left of the accepted levers.
    kept: Configuration
    left_out: dict[str, Trial] = field(default_factory=dict)
    confirmation: Trial | None = None

    @property
    def trials(self) -> list[Trial]:
        return [*self.left_out.values(), *filter(None, [self.confirmation])]

    @property
    def pending(self) -> Trial | None:
        """The check that needs another pair."""
        return next((trial for trial in self.trials if not trial.outcome), None)

    @property
    def winner(self) -> Configuration:
        """The confirmed configuration; the original, unless fresh pairs showed a gain."""
        outcome = self.confirmation and self.confirmation.outcome
        return self.kept if outcome and outcome.verdict == "accept" else Configuration()

    @property
    def speedup(self) -> Decision | None:
        """The winner against the original, with a 95% interval."""
        return self.confirmation.decision if self.confirmation and self.winner.levers else None


def plan_final_checks(history: History) -> FinalChecks:
    """Work out from the ledger which checks are done, and which comes next."""
    kept, left_out = history.best, {}
    accepted = [step for step in history.iterations if step.is_accepted]
    # The latest first: dropping a lever brings back any that it replaced.
    for step in reversed(accepted):
        # The confirmation of a lone lever is that same test.
        if is_marginal(step) and step.lever in kept.in_force and len(kept.levers) > 1:
            rest = kept.without(step.lever)
            trial = _trial(f"without-{step.lever.id}", rest, kept, history)
            left_out[step.lever.id] = trial
            if not (outcome := trial.outcome):
                return FinalChecks(kept, left_out)
            if outcome.verdict != "accept":
                kept = rest
    if not kept.levers:
        return FinalChecks(kept, left_out)
    evidence = [step.decision for step in accepted if step.decision and step.lever in kept.levers]
    pairs = pairs_to_confirm(
        # Estimates that stopped a test run high, and a bound from three pairs runs far too low.
        math.prod(math.sqrt((found.low or 1) * (found.estimate or 1)) for found in evidence),
        max(decision.spread or 0 for decision in evidence),
        history.rule.max_pairs,
    )
    shipped = replace(kept, as_shipped=True)
    return FinalChecks(kept, left_out, _trial("confirm", Configuration(), shipped, history, pairs))


def most_final_runs(history: History) -> int:
    """Return the most runs that the final checks could need if one more lever is accepted."""
    accepted = [step for step in history.iterations if step.is_accepted]
    checks = 2 + sum(map(is_marginal, accepted)) if accepted else 1
    return 2 * history.rule.max_pairs * checks


def is_marginal(step: Iteration) -> bool:
    decision = step.decision
    assert decision and decision.low and decision.estimate
    return decision.low < max(PLAIN_SPEEDUP, math.sqrt(decision.estimate))


def _trial(
    label: str,
    control: Configuration,
    candidate: Configuration,
    history: History,
    pairs: int | None = None,
) -> Trial:
    # Named by what it tests, so that a check which failed cannot be run until it passes.
    digest = hashlib.sha256(" ".join(lever.id for lever in candidate.levers).encode())
    name = f"{label}-{digest.hexdigest()[:6]}"
    return Trial(name, control, candidate, history.rule, history.pairs[name], pairs, is_final=True)
