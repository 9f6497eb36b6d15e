"""Find the patterns in a job's steps, and price each by replaying the steps without it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from leverbook.diagnosis.patterns import PATTERNS
from leverbook.diagnosis.patterns.match import Match
from leverbook.diagnosis.pricing import price_as_recorded, price_of
from leverbook.diagnosis.rewording import reworded_match
from leverbook.diagnosis.stakes import measure_stake
from leverbook.diagnosis.what_if import Edit, WhatIf
from leverbook.traces import IDLE_KINDS, Change, Intervals, Recording, ReplayedJob, ReplayedRank

OPS_NAMED, EVIDENCE_ROWS = 6, 12
# No estimate is better than this, however steady the steps.
_LEAST_SPREAD = 0.1
# Start-up in the steps that are left out is worth a word from this share of the recording.
_NOTABLE_WARM_UP = 0.1


@dataclass
class Advice:
    """One change and its price. Times are for a step, or for the whole trace if it has none."""

    pattern: str
    saving_ms: float
    low_ms: float
    high_ms: float
    ops: list[str]
    where: str | None
    change: str
    lever: str | None
    title: str
    finding: str
    snippet: str | None
    levers: list[str]
    kind: str
    # False where the remedy is a better recording.
    changes_job: bool
    # The time that the saving is taken off, and the saving's share of it.
    step_ms: float
    share: float
    # The time measured in the pattern. The saving is never more.
    stake_ms: float
    rank: int | None
    # The largest of its kernels: op, shape, kernel, module, ms and launches.
    evidence: list[dict[str, Any]]
    # How the recheck can measure the stake again, and the change as the replay takes it.
    stake: dict[str, Any] = field(repr=False)
    edit: Edit | None = field(repr=False)
    # The titles of the changes without which this one may save nothing.
    after: list[str] = field(default_factory=list)
    # True for start-up in a step that the step time leaves out.
    is_left_out: bool = False
    verdict: str = "inconclusive"
    recheck: str = "It has not been rechecked yet."
    rechecked_stake_ms: float | None = None

    def record(self) -> dict[str, Any]:
        """Return the advice as `result.json` holds it."""
        names = (one.name for one in fields(self) if one.repr)
        return {name: getattr(self, name) for name in names}


def advise(what_if: WhatIf) -> list[Advice]:
    """Return the changes that are worth making, largest saving first.

    A pattern whose search fails is left out, and named in `what_if.warnings`.
    """
    job = what_if.job
    found: list[Advice] = []
    pacing: Advice | None = None
    what_if.warnings = []
    for rank in job.ranks:
        rank.explained[:], rank.explained_host = False, Intervals.covering([], [])
    for name, pattern in PATTERNS.items():
        with _surviving(name, what_if):
            matches = [pattern.find(rank, job, what_if.limits) for rank in job.ranks]
            for rank, match in zip(job.ranks, matches, strict=True):
                if match and match.explains is not None:
                    rank.explained |= match.explains
                if match and match.explains_host is not None:
                    rank.explained_host |= match.explains_host
            # A step that was timed without the profiler has none of a recording's faults.
            if any(matches) and (pattern.side != "recording" or not what_if.is_timed):
                found += filter(None, [advice := _priced(name, matches, job, what_if)])
                pacing = advice if advice and any(m and m.sets_pace for m in matches) else pacing
    for advice in found:
        if pacing and advice is not pacing and advice.changes_job and advice.rank is None:
            advice.after, advice.low_ms = [pacing.title], 0.0
    if job and not what_if.is_timed and not any(one.pattern == "cold_start" for one in found):
        with _surviving("cold_start", what_if):
            found += filter(None, [_cold_first_step(what_if)])
    return sorted(found, key=lambda advice: -advice.saving_ms)


@contextmanager
def _surviving(pattern: str, what_if: WhatIf) -> Iterator[None]:
    """A trace that one detector did not foresee must not cost the user the other findings."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        what_if.warnings.append(
            f"The search for the pattern `{pattern}` failed ({type(error).__name__}: {error}), so "
            "advice may be missing. That is a bug in Leverbook; please report it."
        )


def _priced(
    name: str, matches: list[Match | None], job: ReplayedJob, what_if: WhatIf
) -> Advice | None:
    pattern, limits = PATTERNS[name], what_if.limits
    step_ms = (what_if.step_ms or 0) if job is what_if.job else job.recorded_ms
    found = [(rank, match) for rank, match in zip(job.ranks, matches, strict=True) if match]
    if max(rank.step_ms(m.at_most_ns) for rank, m in found) < limits.min_stake_share * step_ms:
        return None
    stakes = [measure_stake(rank, match.stake) for rank, match in found]
    ceilings = np.minimum([ns for ns, _ in stakes], [match.at_most_ns for _, match in found])
    # Ranks keep step with each other, so the one that loses most sets the ceiling.
    worst = int(np.argmax(ceilings))
    (rank, match), (stake_ns, stake) = found[worst], stakes[worst]
    ceiling_ms = rank.step_ms(ceilings[worst])
    if ceiling_ms < limits.min_stake_share * step_ms or not step_ms:
        return None
    edits = [[m.edits[i] if m else Change() for m in matches] for i in range(3)]
    if changes_job := pattern.side != "recording":
        price = price_of(edits, pattern.side, match.is_steady, what_if)
    else:
        price = price_as_recorded(edits, job)
    saving = min(price.saving_ms, ceiling_ms)
    if saving < limits.min_saving_share * step_ms or saving <= 0:
        return None
    low = min(price.low_ms, (1 - _LEAST_SPREAD) * saving)
    high = min(max(price.high_ms, (1 + _LEAST_SPREAD) * saving), ceiling_ms)
    evidence, match = _evidence(rank, match), reworded_match(match, name, rank)
    ops = evidence.groupby("op", sort=False)["ms"].sum().nlargest(OPS_NAMED).index
    return Advice(
        name,
        float(saving),
        float(max(low, 0)),
        float(max(min(high, 0.99 * step_ms), saving)),
        list(dict.fromkeys([*match.ops, *filter(None, ops)]))[:OPS_NAMED],
        match.where or (None if match.tasks is None else rank.place_of(match.tasks)),
        match.change,
        next(iter(match.levers), None),
        match.title,
        f"{match.finding} {price.caveat}".rstrip(),
        match.snippet,
        list(match.levers),
        pattern.kind,
        changes_job,
        step_ms,
        float(saving / step_ms),
        rank.step_ms(stake_ns),
        match.rank,
        evidence.head(EVIDENCE_ROWS).to_dict("records"),
        stake,
        edits[1] if changes_job else None,
    )


def _evidence(rank: ReplayedRank, match: Match) -> pd.DataFrame:
    return rank.largest(np.zeros(len(rank.graph), bool) if match.tasks is None else match.tasks)


def _cold_first_step(what_if: WhatIf) -> Advice | None:
    """The step time leaves a cold first step out, but the recording's shares of time do not."""
    summary = what_if.job.ranks[0].summary
    steps = summary.steps
    if not what_if.job.has_steps or steps["role"].iloc[0] != "warm-up":
        return None
    if steps[list(IDLE_KINDS)].iloc[0].sum() < _NOTABLE_WARM_UP * summary.window_ms:
        return None
    job = ReplayedJob(Recording([summary]), pd.DataFrame(), np.array([0]))
    match = PATTERNS["cold_start"].find(job.ranks[0], job, what_if.limits)
    if not match or not (first := _priced("cold_start", [match], job, what_if)):
        return None
    spread_out = {
        name: getattr(first, name) / len(steps)
        for name in ("saving_ms", "low_ms", "high_ms", "stake_ms")
    }
    step_ms = float(steps["step_ms"].mean())
    return replace(
        first,
        **spread_out,
        step_ms=step_ms,
        share=spread_out["saving_ms"] / step_ms,
        is_left_out=True,
        stake=first.stake | {"steps": len(steps)},
        finding=f"{first.finding} The step time and the other advice already leave that step out.",
    )
