"""A campaign's search: its screening runs as results, and the best of them as levers."""

from __future__ import annotations

import hashlib
import re
from statistics import geometric_mean

from leverbook.loop.guards import check_loss, has_diverged
from leverbook.loop.history import History
from leverbook.loop.levers import Lever
from leverbook.loop.measurement import Measurement
from leverbook.loop.search import Screened, Search, Settings, default_runs
from leverbook.loop.trial import Pair, forced_verdict, format_ratio

# The next is tried only if the one before it was not accepted.
MAX_FINALISTS = 3
SEARCH = "search"


def screened_runs(history: History) -> list[Screened]:
    """Return the screening runs so far, each against the runs of the workload as written."""
    if not history.screenings or not history.first_run:
        return []
    metric = history.rule.metric
    # Only those made by then, so that a result does not change as the campaign goes on.
    originals = [run for settings, run in history.screenings if not settings and run.speed(metric)]
    originals.append(history.first_run)
    pace = geometric_mean(run.speed(metric) or 1 for run in originals)
    found = []
    for settings, run in history.screenings:
        if settings:
            problem = _problem(run, originals, history)
            speedup = None if problem else (run.speed(metric) or 0) / pace
            found.append(Screened(settings, speedup, problem, run.out_of_memory))
    return found


def next_screening(history: History) -> Settings | None:
    """Return the settings of the next screening run: none at first, for the workload as written."""
    if not history.screenings:
        return {}
    return _search(history).next_settings(history.setup.budget.search_runs)


def runs_left(history: History) -> int:
    """Return about how many more runs the screening will make."""
    if not history.needs_screening:
        return 0
    runs = history.setup.budget.search_runs or default_runs(history.setup.search)
    return max(0, runs + 1 - len(history.screenings))


def finalists(history: History) -> list[Lever]:
    """Return the settings that screened best, as levers for the paired rule."""
    return [
        as_lever(settings, speedup) for settings, speedup in _search(history).best()[:MAX_FINALISTS]
    ]


def as_lever(settings: Settings, speedup: float | None = None) -> Lever:
    words = "-".join(f"{name}_{value or 'none'}" for name, value in settings.items())
    if not re.fullmatch(r"[\w.-]{1,60}", words, re.ASCII):
        words = hashlib.sha256(repr(settings).encode()).hexdigest()[:8]
    about = f"These settings screened at {format_ratio(speedup)}." if speedup else ""
    return Lever(f"{SEARCH}-{words}", about, settings, predicted_speedup=speedup)


def _search(history: History) -> Search:
    setup = history.setup
    return Search(setup.search, screened_runs(history), setup.written.settings, setup.rule.min_gain)


def _problem(run: Measurement, originals: list[Measurement], history: History) -> str | None:
    if run.crash:
        return run.crash
    if flaw := forced_verdict(Pair(originals[0], run), history.rule.metric):
        return flaw.reason
    if has_diverged(originals[0], run):
        return "The training diverged."
    # An unseeded script's loss differs from run to run by itself.
    noise = abs(check_loss([(originals[-1], originals[0])], 0).excess or 0)
    losses = [check_loss([(original, run)], 0) for original in originals]
    if all((loss.excess or 0) > history.rule.loss_tolerance + 3 * noise for loss in losses):
        return f"Its loss at equal samples seen is {losses[0].excess:.0%} higher."
    return None
