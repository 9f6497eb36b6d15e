"""A campaign's history as tables."""

from __future__ import annotations

import os
from pathlib import Path
from statistics import geometric_mean, mean

import pandas as pd

from leverbook.loop import (
    FOM_LABELS,
    Candidate,
    FinalChecks,
    History,
    Iteration,
    Measurement,
    Trial,
    final_verdict,
    format_interval,
    format_ratio,
    plan_final_checks,
    screened_runs,
)

_VERDICT_WORDS = {"accept": "accepted", "reject": "rejected", "not_applied": "not applied"}


def ranking_table(ranking: list[Candidate]) -> pd.DataFrame:
    """Return the levers that could be picked, in order."""
    return pd.DataFrame(
        {
            "Lever": found.pick.lever.id,
            "Change": found.pick.lever.change,
            "Predicted": (ratio := found.pick.predicted_speedup) and format_ratio(ratio),
            "Why": found.pick.reason,
        }
        for found in ranking
    )


def pair_table(trial: Trial) -> pd.DataFrame:
    """Return a row for each pair of a trial, void ones included."""
    metric, rows = trial.rule.metric, []
    is_large = max(trial.gains, default=1) >= 1.5
    for number, pair in enumerate(trial.pairs, 1):
        before, after = pair.control.speed(metric), pair.candidate.speed(metric)
        note = pair.void and f"Void. {pair.void.reason}"
        rows.append(
            {
                "Pair": number,
                "Without": before and pair.control.foms[metric],
                "With": after and pair.candidate.foms[metric],
                "Speed": (gain := pair.gain(metric)) and format_ratio(gain, is_large),
                "Nodes": ", ".join(dict.fromkeys(pair.control.hosts + pair.candidate.hosts)),
                "Note": note or pair.candidate.crash or " ".join(pair.candidate.not_in_effect),
            }
        )
    return pd.DataFrame(rows)


def lever_table(history: History) -> pd.DataFrame:
    """Return a row for each iteration, with its speed over the original where it was timed."""
    checks, level, rows = plan_final_checks(history), 1.0, []
    for step in history.iterations:
        stands, predicted = final_verdict(step, checks), step.pick.predicted_speedup
        decision = step.decision
        ratios = {
            name: level * getattr(decision, name) if decision else None
            for name in ("estimate", "low", "high")
        }
        if decision and decision.estimate and step.is_accepted:
            level *= decision.estimate
        rows.append(
            {
                "iteration": step.number,
                "lever": step.lever.id,
                "change": step.lever.change,
                "verdict": _VERDICT_WORDS.get(stands.verdict, stands.verdict),
                "predicted": predicted and format_ratio(predicted),
                "measured": decision and format_interval(decision),
                "pairs": len(history.pairs[step.name]),
                "loss": step.outcome.loss.status if step.outcome else "not checked",
                "reason": stands.reason,
                **ratios,
                "best": level,
            }
        )
    return pd.DataFrame(rows)


def check_table(finale: FinalChecks) -> pd.DataFrame:
    """Return a row for each of the final checks."""
    checks = finale
    questions = [f"Is {name} needed?" for name in checks.left_out]
    questions.append(f"Does {' + '.join(checks.kept.ids)} beat the original?")
    rows = []
    for question, trial in zip(questions, checks.trials, strict=False):
        outcome = trial.outcome
        answer = "unfinished" if not outcome else "yes" if outcome.verdict == "accept" else "no"
        evidence = outcome and f"{outcome.reason} {outcome.loss}"
        rows.append({"Question": question, "Answer": answer, "Evidence": evidence})
    return pd.DataFrame(rows)


def fom_table(history: History, trial: Trial | None) -> pd.DataFrame:
    """Return every figure of merit on both sides of a trial; without one, for the original."""
    if trial:
        pairs = [pair for pair in trial.counted if pair.gain(trial.rule.metric)]
        sides = [[pair.control for pair in pairs], [pair.candidate for pair in pairs]]
        profiles = [history.profile_of(trial.control), history.profile_of(trial.candidate)]
    else:
        timed = [run for run in history.runs.values() if run.speed("step_time_s")]
        sides = [[run for run in timed if not (run.levers or run.profiled)], []]
        profiles = [*history.profiles[:1], None, None][:2]
    rows = []
    for name, label in FOM_LABELS.items() if sides[0] else ():
        before, after = (_typical(runs, name) for runs in sides)
        note = "" if before is not None else sides[0][0].unknown.get(name, "It was not recorded.")
        if name == "matrix_tflops" and before is None and profiles[0] and profiles[0].matrix_tflops:
            before, after = (profile.matrix_tflops if profile else None for profile in profiles)
            note = "From the profiled runs."
        change = (after - before) / abs(before) if before and after is not None else None
        rows.append(
            {"figure": label, "before": before, "after": after, "change": change, "note": note}
        )
    return pd.DataFrame(rows)


def search_table(history: History) -> pd.DataFrame:
    """Return a row for each screening run, with its settings."""
    return pd.DataFrame(
        {
            "Run": number,
            **run.settings,
            "Speed over the original": run.speedup,
            "Problem": run.problem or "",
        }
        for number, run in enumerate(screened_runs(history), 1)
    )


def untried_table(history: History) -> pd.DataFrame:
    """Return the catalog's other levers, and why each was not tried."""
    ending = "The campaign ended first." if history.stop else "Its turn has not come."
    return pd.DataFrame(
        {
            "Lever": lever.id,
            "What it does": lever.about or lever.change,
            "Why not": history.skipped.get(lever.id) or ending,
        }
        for lever in history.untried
    )


def iteration_links(
    history: History, step: Iteration, folder: Path, start: str = "."
) -> dict[str, str]:
    """Return an iteration's reports and logs, as paths from `start` in the campaign's folder."""
    before, after = history.profile_of(step.control), history.profile_of(step.candidate)
    failed = [pair.candidate for pair in history.pairs[step.name] if pair.candidate.crash]
    paths = {
        "This iteration": f"iterations/{step.name}/report.html" if start == "." else None,
        "Analysis before": before and before.report,
        "Analysis after": after and after.report,
        "What changed": after and after.comparison,
        "Log of the failure": f"runs/{failed[-1].name}/logs/rank-0.log" if failed else None,
    }
    return {
        label: os.path.relpath(path, start)
        for label, path in paths.items()
        if path and (folder / path).exists()
    }


def _typical(runs: list[Measurement], name: str) -> float | None:
    values = [value for run in runs if (value := run.foms.get(name)) is not None]
    if not values:
        return None
    # The geometric mean, so that the ratio of two sides is the trial's own estimate.
    return geometric_mean(values) if min(values) > 0 else mean(values)
