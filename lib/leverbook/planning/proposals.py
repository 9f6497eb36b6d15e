"""Let an adviser propose layouts. They are data, and pass the checks that any layout does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pandas as pd

from leverbook.adviser import Adviser
from leverbook.errors import InputError
from leverbook.planning.layouts import AXES, SCHEDULES, Layout
from leverbook.planning.search import Search
from leverbook.schema import convert

MAX_PROPOSALS = 5
_TASK = (
    f"Propose up to {MAX_PROPOSALS} parallel layouts that may be faster than the finalists and "
    "still fit in memory. The usual values of each axis were all tried; other counts of "
    "recomputed layers, uneven pipelines and larger degrees were not. "
    f'Answer {{"layouts": [...]}}. A layout is an object with the keys {", ".join(AXES)}. '
    f"schedule is one of {', '.join(SCHEDULES)}; recompute is none, selective, full or full:N; "
    "first_layers and last_layers size the end chunks of the pipeline, and 0 splits evenly."
)
_SHOWN = [*AXES, "step_time_s", "memory_high_gb"]


@dataclass(frozen=True)
class _Proposals:
    layouts: list[Any]


def consult(
    adviser: Adviser, search: Search, finalists: list[Layout]
) -> tuple[list[Layout], pd.DataFrame]:
    """Spend the adviser's budget. Return its layouts that stand, and the verdict on each proposal.

    Answers in the search's history count against the budget, and are judged again.
    """
    answers = [entry["layouts"] for entry in search.history.of_kind("advice")]
    adviser.calls = len(answers)
    judged = [_judged(search, proposal) for answer in answers for proposal in answer]
    facts = {
        "job": search.job.columns,
        "cluster": search.job.cluster,
        "memory_limit_gb": search.limit_gb,
        "pinned": search.pins,
        "finalists": search.simulate(finalists)[_SHOWN].round(3),
    }
    while adviser.calls < adviser.budget:
        earlier = [verdict for _, verdict in judged]
        if answer := adviser.ask(_TASK, facts | {"your_earlier_proposals": earlier}, _Proposals):
            search.history.add(
                "advice", model=adviser.model, layouts=answer.layouts[:MAX_PROPOSALS]
            )
            judged += [_judged(search, proposal) for proposal in answer.layouts[:MAX_PROPOSALS]]
    verdicts = pd.DataFrame([v for _, v in judged], columns=["proposal", "verdict", "step_time_s"])
    return [layout for layout, _ in judged if layout], verdicts.drop_duplicates()


def _judged(search: Search, proposal: Any) -> tuple[Layout | None, dict[str, Any]]:
    verdict: dict[str, Any] = {"proposal": f"{proposal!s:.300}"}
    try:
        layout = convert(proposal, Layout, "Unreadable")
    except InputError as error:
        return None, verdict | {"verdict": f"{str(error).rpartition(';')[0]}."}
    chosen = search.job.row(layout).iloc[0]
    unpinned = [axis for axis, values in search.pins.items() if chosen[axis] not in values]
    if problem := search.problem(layout) or (unpinned and f"{unpinned[0]} is pinned"):
        return None, verdict | {"verdict": f"Refused: {problem}."}
    row = search.simulate([layout]).iloc[0]
    text = "Fits." if row.fits else f"Does not fit: it may take {row.memory_high_gb:.0f} GiB."
    verdict = {"proposal": row.layout, "verdict": text, "step_time_s": row.step_time_s}
    return layout if row.fits else None, verdict
