"""Seeded simulations of the optimizer, for its tests and its benchmark."""

import itertools
import json
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from leverbook import decide
from leverbook.loop import result_fields
from leverbook.loop.history import Budget, Setup, WorkloadValues
from leverbook.loop.levers import Lever
from leverbook.loop.simulation import SimulatedExecutor, simulate_campaign
from leverbook.loop.space import read_space


def lever(name, **fields):
    return Lever(name, **{"env": {name.upper(): "1"}} | fields)


@dataclass
class Executor(SimulatedExecutor):
    """`tamper` returns the fields to change in a run."""

    tamper: object = lambda run: None
    differing: object = lambda run: False
    made: list = field(default_factory=list)
    spread: float = 0.003

    def run(self, name, configuration, profile):
        run = super().run(name, configuration, profile)
        self.made.append(name)
        return replace(run, **self.tamper(run) or {})

    def differences(self, first, second):
        return ["The partition modes differ."] if self.differing(second) else []


def run_campaign(levers, executor, **setup):
    catalog = [lever(entry) if isinstance(entry, str) else entry for entry in levers]
    history = simulate_campaign(Setup(catalog=catalog, **setup), executor).history
    return history, result_fields(history, is_told=True)


def verdicts(result):
    return {entry["id"]: entry["verdict"] for entry in result["levers"]}


def scaled(run, factor):
    return {"foms": run.foms | {"samples_per_s": run.foms["samples_per_s"] * factor}}


def only_with(name, change):
    return lambda run: name in run.levers and (change(run) if callable(change) else change)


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
        checks = simulate_campaign(
            Setup(catalog=catalog, budget=Budget(patience=9)), executor
        ).final_checks
        kept_useless += any(name != "real" for name in checks.winner.ids)
        if "real" in checks.winner.ids:
            found += 1
            covered += checks.speedup.low <= speedup <= checks.speedup.high
    return CampaignRates(kept_useless / campaigns, found / campaigns, covered / max(found, 1))


def _pipeline(workers, batch, **_):
    """Loading and computing overlap; workers fight over 12 cores; a launch costs the same."""
    load = 1.0 / max(workers, 0.7) * max(1, workers / 12) ** 2
    return 1 / max(load, 0.12 + 6 / batch)


def _rugged(a, b):
    """Two hills, the lower one wider, and sizes that are not multiples of two are 5% slower."""
    hills = 0.5 * math.exp(-((a - 9) ** 2 + (b - 2) ** 2) / 10)
    hills += 0.3 * math.exp(-((a - 3) ** 2 + (b - 8) ** 2) / 30)
    return (1 + hills) * (0.95 if a % 2 else 1)


def _ints(low, high):
    return {"low": low, "high": high}


BATCHES = [16, 32, 48, 64, 96, 128, 192, 256]
# Each has its `search`, the settings as written, and its speed: None where it runs out of memory.
SURFACES = {
    "Workers and batch, with a memory limit": (
        {"workers": _ints(0, 16), "batch": BATCHES},
        {"workers": 0, "batch": 16},
        lambda workers, batch: _pipeline(workers, batch) if batch <= 128 else None,
    ),
    "The largest batch that fits": (
        {"batch": {"low": 8, "high": 1024, "step": 8}},
        {"batch": 8},
        lambda batch: batch / (batch + 400) if batch <= 344 else None,
    ),
    "Two settings that win only together": (
        {"a": _ints(0, 9), "b": _ints(0, 9)},
        {"a": 0, "b": 0},
        lambda a, b: 1.5 - 0.03 * abs(a - 7) - 0.03 * abs(b - 8) if min(a, b) >= 6 else 1.0,
    ),
    "A diagonal ridge": (
        {"a": _ints(0, 11), "b": _ints(0, 11)},
        {"a": 0, "b": 0},
        lambda a, b: 1 + 0.6 * math.exp(-((a - b) ** 2) / 8 - (a + b - 16) ** 2 / 90),
    ),
    "Recomputation that lifts a memory limit": (
        {"batch": BATCHES, "recompute": ["none", "some", "all"], "workers": [0, 1, 2, 4, 8, 16]},
        {"batch": 16, "recompute": "none", "workers": 0},
        lambda batch, recompute, workers: (
            _pipeline(2 * workers, batch) / {"none": 1, "some": 1.08, "all": 1.33}[recompute]
            if batch <= {"none": 48, "some": 128, "all": 256}[recompute]
            else None
        ),
    ),
    "Two rugged hills": ({"a": _ints(0, 11), "b": _ints(0, 11)}, {"a": 0, "b": 0}, _rugged),
}


def search_campaign(search, written, speed, spread=0.01, seed=0, **budget):
    """Run a whole campaign whose workload has only a `search`, on a machine with that `speed`."""
    written = {name: str(value) for name, value in written.items()}
    as_text = json.loads(json.dumps(search), parse_int=str, parse_float=str)

    def surface(settings):
        found = speed(**{k: int(v) if v.isdigit() else v for k, v in (written | settings).items()})
        return found and found / speed(
            **{k: int(v) if v.isdigit() else v for k, v in written.items()}
        )

    setup = Setup(
        written=WorkloadValues(written),
        search=read_space(as_text, written, "w.yaml"),
        budget=Budget(**budget),
    )
    return setup, SimulatedExecutor(surface=surface, spread=spread, seed=seed)


class SearchRates(NamedTuple):
    grid: int
    screening_runs: float
    all_runs: float
    # Of the campaigns, those whose winner is truly within 3% of the grid's best.
    near_best: float
    mean_shortfall: float


def search_rates(name, spread, campaigns):
    """Say how near the best of a surface its campaigns end, and in how many runs."""
    rows = []
    for seed in range(campaigns):
        setup, executor = search_campaign(*SURFACES[name], spread, seed)
        campaign = simulate_campaign(setup, executor)
        names = [dimension.name for dimension in setup.search]
        grid = list(itertools.product(*(dimension.values for dimension in setup.search)))
        best = max(executor.surface(dict(zip(names, point, strict=True))) or 0 for point in grid)
        shortfall = 1 - executor.surface(campaign.final_checks.winner.settings) / best
        history = campaign.history
        rows.append([len(history.screenings), len(history.runs), shortfall <= 0.03, shortfall])
    return SearchRates(len(grid), *np.mean(rows, axis=0))


def useless_search_rate(search, spread, campaigns):
    """Return how often a search over settings that do nothing claims a gain."""
    claimed = 0
    for seed in range(campaigns):
        setup, executor = search_campaign(
            search, dict.fromkeys(search, 0), lambda **_: 1, spread, seed
        )
        executor.drift, executor.outlier_rate = 0.1, 0.03
        claimed += bool(simulate_campaign(setup, executor).final_checks.speedup)
    return claimed / campaigns
