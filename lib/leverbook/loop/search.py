"""Which settings to screen next, given those screened so far.

Screening runs each point once, unpaired, and only nominates. What it nominates is then measured
on fresh pairs, so however many points it looked at, it cannot make a false gain likelier. The next
point depends on nothing but the earlier results, so a search that was killed goes on the same way.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from leverbook.loop.space import Dimension, grid_size, number

# A grid this small is run whole. One up to twice the size is too, while no gain has shown.
WHOLE_GRID = 18
MOST_RUNS = 60
RUNS_A_SETTING = 24
# The best few are run a second time, so that one lucky run does not pick the finalist.
REPEATS = 3
# The share of the runs that goes to looking around, before closing in on the best.
_EXPLORING = 0.45
_PROPOSALS = 40

Settings = dict[str, str | None]
# The place of each setting's value in its dimension.
Point = tuple[int, ...]


@dataclass(frozen=True)
class Screened:
    """One screening run."""

    settings: Settings
    # Over the workload as written. None if the run failed or broke a guard.
    speedup: float | None
    problem: str | None = None
    out_of_memory: bool = False


def default_runs(space: list[Dimension]) -> int:
    """Return the screening runs for a space: with the original's, a third of its grid."""
    size = grid_size(space)
    if size <= WHOLE_GRID:
        return size + REPEATS
    return max(WHOLE_GRID - 2, min(size // 3 - 1, MOST_RUNS, RUNS_A_SETTING * len(space)))


class Search:
    """The state of a search. `original` is the workload's own settings, whose speed-up is 1."""

    def __init__(
        self,
        space: list[Dimension],
        screened: Sequence[Screened],
        original: Mapping[str, str | None],
        min_gain: float,
    ) -> None:
        self._space, self._min_gain = space, min_gain
        self._runs: dict[Point, list[Screened]] = {}
        for run in screened:
            if (point := self._point(run.settings)) is not None:
                self._runs.setdefault(point, []).append(run)
        self._runs_made = sum(map(len, self._runs.values()))
        # Zero for a point that failed.
        self._speedups = {
            point: geometric_mean(r.speedup or 0 for r in runs)
            if all(r.speedup for r in runs)
            else 0
            for point, runs in self._runs.items()
        }
        self._original = self._point(original)
        if self._original is not None:
            self._speedups[self._original] = 1.0
        self._too_large = [
            self._settings(point) for point, runs in self._runs.items() if runs[-1].out_of_memory
        ]
        self._fitting = [dict(original)]
        self._fitting += [self._settings(p) for p, speedup in self._speedups.items() if speedup]

    def best(self) -> list[tuple[Settings, float]]:
        """Return the points that looked `min_gain` faster than the original, the fastest first."""
        return [(self._settings(point), self._speedups[point]) for point in self._promising()]

    def next_settings(self, runs: int | None = None) -> Settings | None:
        """Return the settings to run next, or None when `runs` are spent or nothing is left."""
        size, budget = grid_size(self._space), runs or default_runs(self._space)
        if not runs and size <= 2 * WHOLE_GRID and self._first_gain() >= budget - REPEATS:
            budget = size + REPEATS
        left = budget - self._runs_made
        unrepeated = [p for p in self._promising()[:REPEATS] if len(self._runs[p]) == 1]
        point = None
        if left > min(REPEATS, budget // 4) or (left > 0 and not unrepeated):
            point = next(filter(self._is_open, self._proposals(budget)), None)
        if point is None and left > 0 and self._promising()[1:]:
            point = next(iter(unrepeated), None)
        return None if point is None else self._settings(point)

    def cannot_fit(self, settings: Mapping[str, str | None]) -> bool:
        """Tell whether the runs that ran out of memory show that these settings would too.

        A setting is a bound once a smaller value has fitted where a larger did not. The bound
        holds for the other settings' values at which it was met, and those between them: a
        setting such as recomputation may lift it.
        """
        for bound in (dimension for dimension in self._space if dimension.is_ordered):
            size = number(settings[bound.name]) or 0
            failed = [s for s in self._too_large if (number(s[bound.name]) or 0) <= size]
            if failed and self._is_between(settings, failed, bound):
                least = min(number(s[bound.name]) or 0 for s in failed)
                beside = [s for s in self._fitting if self._is_between(s, failed, bound)]
                sizes = [found for s in beside if (found := number(s.get(bound.name))) is not None]
                if sizes and min(sizes) < least and max(sizes) < size:
                    return True
        return False

    def _is_between(
        self, settings: Mapping[str, str | None], others: list[Settings], but: Dimension
    ) -> bool:
        for dimension in self._space:
            value, seen = settings.get(dimension.name), [s[dimension.name] for s in others]
            if dimension is but or value in seen:
                continue
            sizes = [number(one) or 0 for one in seen]
            size = number(value) if dimension.is_ordered else None
            if size is None or not min(sizes) < size < max(sizes):
                return False
        return True

    def _promising(self) -> list[Point]:
        found = [p for p, speedup in self._speedups.items() if speedup > 1 + self._min_gain]
        return sorted(found, key=lambda point: -self._speedups[point])

    def _first_gain(self) -> float:
        """Return how many points were run before one was plainly faster than the original."""
        gains = (n for n, p in enumerate(self._runs) if self._speedups[p] > 1 + 4 * self._min_gain)
        return next(gains, math.inf)

    def _is_open(self, point: Point) -> bool:
        return point not in self._speedups and not self.cannot_fit(self._settings(point))

    def _proposals(self, budget: int) -> Iterator[Point]:
        sizes = [len(dimension.values) for dimension in self._space]
        grid = itertools.product(*map(range, sizes))
        if math.prod(sizes) <= budget:
            yield from grid
            return
        # Settings that only win together most often do so at the ends of their ranges.
        yield tuple(size // 2 for size in sizes)
        corners = itertools.product(*((size - 1, 0) for size in sizes))
        yield from itertools.islice(corners, max(2, budget // 4))
        if len(sizes) > 1 and len(self._runs) < _EXPLORING * budget:
            yield from self._sampled()
        yield from self._nearby()
        if len(sizes) > 1 or not self._promising():
            yield from self._sampled()
            yield from itertools.islice(grid, 100 * WHOLE_GRID)

    def _nearby(self) -> Iterator[Point]:
        """Yield points that differ from the best in one setting, halving the widest gap first."""
        if not any(self._speedups.values()):
            return
        best = max(self._speedups, key=self._speedups.__getitem__)
        moves: list[tuple[float, Point]] = []
        for axis, dimension in enumerate(self._space):
            size = len(dimension.values)

            def moved(place: int, axis: int = axis) -> Point:
                return (*best[:axis], place, *best[axis + 1 :])

            if not dimension.is_ordered:
                moves += [(0.5, moved(place)) for place in range(size)]
                continue
            known = [p[axis] for p in self._speedups if moved(p[axis]) == p]
            below = max((place for place in known if place < best[axis]), default=-1)
            above = min((place for place in known if place > best[axis]), default=size)
            for limit in (above, below):
                gap = limit - best[axis]
                while abs(gap) > 1 and not self._is_open(moved(best[axis] + int(gap / 2))):
                    gap = int(gap / 2)
                # Speed tends to rise right up to a failure, so that side is worth more.
                weight = 1 if self._speedups.get(moved(limit)) else 4
                moves.append((weight * abs(gap) / size, moved(best[axis] + int(gap / 2))))
        yield from (point for _, point in sorted(moves, key=lambda move: -move[0]))

    def _sampled(self) -> Iterator[Point]:
        """Yield what Optuna's tree-structured Parzen estimator would try."""
        import optuna
        from optuna.distributions import CategoricalDistribution, IntDistribution

        kinds: dict[str, Any] = {
            dimension.name: IntDistribution(0, len(dimension.values) - 1)
            if dimension.is_ordered
            else CategoricalDistribution(range(len(dimension.values)))
            for dimension in self._space
        }
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=2 * len(kinds) + 3, multivariate=True, seed=self._runs_made
            )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.add_trials(
            optuna.trial.create_trial(
                params=dict(zip(kinds, point, strict=True)), distributions=kinds, value=speedup
            )
            for point, speedup in self._speedups.items()
        )
        for _ in range(_PROPOSALS):
            trial = study.ask(kinds)
            point = tuple(trial.params[name] for name in kinds)
            yield point
            # It has been run, or cannot fit. Told that it failed, the sampler looks elsewhere.
            study.tell(trial, 0.0)

    def _point(self, settings: Mapping[str, str | None]) -> Point | None:
        places = [
            dimension.places.get(settings.get(dimension.name), -1) for dimension in self._space
        ]
        return None if -1 in places else tuple(places)

    def _settings(self, point: Point) -> Settings:
        return {d.name: d.values[place] for d, place in zip(self._space, point, strict=True)}
