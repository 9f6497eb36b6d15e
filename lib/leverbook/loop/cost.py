"""What a campaign may cost, said before it spends it."""

from __future__ import annotations

from leverbook.loop.decision import FIRST_LOOK
from leverbook.loop.final_checks import most_final_runs
from leverbook.loop.history import History
from leverbook.loop.screening import MAX_FINALISTS, runs_left


def forecast(history: History, levers: int) -> str:
    """Say how many more runs this many levers and the search take, and once known, how long."""
    setup, pairs = history.setup, history.rule.max_pairs
    screening = runs_left(history)
    iterations = max(0, setup.budget.max_iterations - len(history.iterations))
    levers = min(levers, iterations)
    most_levers = min(levers + (MAX_FINALISTS if screening else 0), iterations)
    # Each lever may need all its pairs, a profile, and a final check of its own.
    most = screening + most_levers * (4 * pairs + 1) + (0 if history.first_run else 2)
    most += most_final_runs(history) - 2 * pairs if history.best.levers else 0
    fewest = screening + min(most_levers, levers + bool(screening)) * 2 * FIRST_LOOK
    work = [f"{levers} lever{'s' * (levers != 1)}"] * bool(levers or not screening)
    work += [f"a search of about {screening} runs"] * bool(screening)
    subject = " and ".join(work)
    limit = setup.budget.max_node_hours
    capped = f" It stops at {limit:g} node-hours." if limit else ""
    if not history.first_run:
        return (
            f"With {subject}, this campaign takes at most {most:,} runs, and usually far fewer. "
            "The first two show how long a run takes and which levers apply."
            f"{capped or ' --max-node-hours sets a limit.'}"
        )
    hours, nodes = history.hours_a_run, int(history.stack.nodes or 1)
    run_s = hours * 3600 / nodes
    if not (levers or screening):
        return f"A run takes {_duration(run_s)}. There is no further lever to begin."
    return (
        f"A run takes {_duration(run_s)}. For {subject}, expect {fewest:,} to {most:,} runs: "
        f"{_duration(fewest * run_s)} to {_duration(most * run_s)} without queueing, and at most "
        f"{most * hours:.3g} node-hours.{capped}"
    )


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
