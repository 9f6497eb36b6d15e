"""Seeded simulations of the optimizer, for its tests and its benchmark."""

from typing import NamedTuple

import numpy as np

from leverbook import decide
from leverbook.loop.history import Budget, Setup
from leverbook.loop.levers import Lever
from leverbook.loop.simulation import SimulatedExecutor, simulate_campaign


def lever(name, **fields):
    return Lever(name, **{"env": {name.upper(): "1"}} | fields)


def rule_rates(effect, spread, trials, seed):
    """Return how often `decide` accepts, and its mean pairs, when asked after every pair."""
    noise = np.random.default_rng(seed).lognormal(0, spread, (trials, 2, 8))
    accepted = pairs_used = 0
    for before, after in (noise * [[1], [1 + effect]]).tolist():
        decisions = (decide(before[:pairs], after[:pairs]) for pairs in range(1, 9))
        decision = next(found for found in decisions if found.verdict != "continue")
        accepted += decision.verdict == "accept"
        pairs_used += decision.pairs
    return accepted / trials, pairs_used / trials


class CampaignRates(NamedTuple):
    kept_useless: float
    found: float
    # Of the campaigns that found the real lever, those whose headline interval holds the truth.
    covered: float


def campaign_rates(speedup, spread, campaigns, seed):
    """Run whole campaigns of eight useless levers, and one real one unless `speedup` is None."""
    kept_useless = found = covered = 0
    for number in range(campaigns):
        catalog = [lever(f"useless_{index}") for index in range(8)]
        if speedup:
            catalog.insert(number % 9, lever("real"))
        executor = SimulatedExecutor(
            {"real": speedup},
            spread=spread,
            drift=0.1,
            outlier_rate=0.03,
            seed=seed * campaigns + number,
        )
        checks = simulate_campaign(Setup(catalog=catalog, budget=Budget(patience=9)), executor).final_checks
        kept_useless += any(name != "real" for name in checks.winner.ids)
        if "real" in checks.winner.ids:
            found += 1
            covered += checks.speedup.low <= speedup <= checks.speedup.high
    return CampaignRates(kept_useless / campaigns, found / campaigns, covered / max(found, 1))
