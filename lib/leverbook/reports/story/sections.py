"""The parts of an iteration's report and of the story. Each shows nothing where it has nothing."""

from __future__ import annotations

import os
from pathlib import Path

import pandas as pd

from leverbook import loop
from leverbook.hardware.nodes import read_platform
from leverbook.loop import History, Iteration, format_ratio
from leverbook.reports.display import (
    Link,
    Tone,
    alert,
    format_number,
    headline,
    say,
    show_chart,
    show_code,
    show_links,
    show_table,
    tiles,
)
from leverbook.reports.fingerprint import show_platform
from leverbook.reports.story.charts import pairs_chart, shift_chart
from leverbook.reports.story.tables import fom_table, iteration_links, lever_table, pair_table

_TONES: dict[str, Tone] = {"accepted": "good", "rejected": "bad", "failed": "bad"}
_FILES = {"Every run": "foms.csv", "Status log": "status.log", "Learned catalog": "learned.yaml"}


def show_profile(history: History) -> None:
    """Show what the profile of the best configuration found, and what it advises."""
    best = history.unfinished.control if history.unfinished else history.best
    if analysis := history.profile_of(best):
        name = " + ".join(analysis.levers) or "the workload as written"
        say(f"The best so far is {name}.", str(analysis))
        rows = [
            {"title": one.title, "where": one.where, "share": one.share} for one in analysis.advice
        ]
        columns = {"title": "Advice", "where": "Where"}
        show_table(pd.DataFrame(rows), {**columns, "share": ("Share of a step", ".1%")})


def search_progress(history: History) -> str:
    """Say how the search stands."""
    runs = loop.screened_runs(history)
    best = max((run.speedup or 1 for run in runs), default=1)
    return f"Screened {len(runs)} so far; the best is {format_ratio(best)}."


def pick_sentences(step: Iteration | None) -> list[str]:
    """Say what the iteration's lever is, and why it was picked."""
    if not step:
        return []
    lever = step.lever
    source = lever.source and f"Source: {lever.source}"
    return [f"{lever.id} sets `{lever.change}`.", lever.about, step.pick.reason, source]


def show_pairs(history: History, step: Iteration | None) -> None:
    """Show an iteration's runs, and its figures of merit on both sides."""
    trial = step and history.trial_of(step)
    if trial and trial.pairs:
        show_chart(pairs_chart(trial))
        pairs = pair_table(trial)
        show_table(pairs if pairs.Note.astype(bool).any() else pairs.drop(columns="Note"))
    if trial and trial.gains:
        show_figures(fom_table(history, trial), "Without", "With")


def show_figures(foms: pd.DataFrame, before: str, after: str) -> None:
    """Show the known figures of `fom_table`, and fold away why the others are unknown."""
    if foms.empty:
        return
    known = foms[foms.before.notna()]
    columns: dict[str, str | tuple[str, str]] = {"figure": "Figure", "before": before}
    if known.after.notna().any():
        columns |= {"after": after, "change": ("Change", "+.1%")}
    show_table(known, columns | ({"note": "Note"} if known.note.any() else {}))
    unknown = foms[foms.before.isna()]
    show_table(unknown, {"figure": "Figure", "note": "Why"}, title="Figures that are unknown")


def show_shift(history: History, step: Iteration | None) -> None:
    """Show where the time went before and after an accepted lever."""
    if step and step.is_accepted and (after := history.profile_of(step.candidate)):
        say(str(after))
        show_chart(shift_chart(history.profile_of(step.control), after))


def show_verdict(
    history: History, step: Iteration | None, folder: Path, warnings: list[str]
) -> str:
    """Show an iteration's answer, and return it as a sentence."""
    ending = history.stop.reason if history.stop else ""
    if not (step and step.outcome):
        headline("No lever was decided.", [ending], "warn")
        summary = ending
    else:
        outcome, predicted = step.outcome, step.pick.predicted_speedup
        verdict = lever_table(history).verdict.iloc[step.number - 1]
        words = "accepted, until the final checks" if step.is_accepted else verdict
        answer = f"{step.lever.id}: {words}"
        points = [("Job:", _job(history)), ("Change:", f"`{step.lever.change}`")]
        points += [("Result:", outcome.reason)]
        points += [("Check:", str(outcome.loss))] if outcome.decision else []
        headline(answer, points, "good" if step.is_accepted else _TONES.get(verdict, "neutral"))
        estimate = outcome.decision and outcome.decision.estimate
        tiles(
            {
                "predicted": format_ratio(predicted) if predicted else None,
                "measured": format_ratio(estimate) if estimate else None,
                "pairs of runs": str(len(history.pairs[step.name]) or "") or None,
            }
        )
        summary = f"{answer}. {outcome.reason} {ending}".strip()
    if step:
        links = iteration_links(history, step, folder, f"iterations/{step.name}")
        show_links({"The whole campaign": "../../report.html", **links})
    alert(*warnings)
    return summary


def show_answer(history: History, winner: Path | None, warnings: list[str]) -> str:
    """Show a campaign's answer, and return it as a sentence."""
    checks, answer = loop.plan_final_checks(history), loop.conclusion(history)
    ending = history.stop.reason if history.stop else "There are levers left to try."
    points = [("Job:", _job(history))]
    points += [("Change:", f"`{lever.change}`. {lever.about}") for lever in checks.winner.in_force]
    points += [("To use it:", "run `winner/run.sh`, which needs no Leverbook.")] if winner else []
    has_failed = not history.first_run or (history.stop and history.stop.state == "failed")
    tone: Tone = "bad" if has_failed else "good" if checks.speedup else "warn"
    headline(answer, [*points, ("Campaign:", ending)], tone)
    figures: dict[str, str | None] = {}
    if checks.speedup:
        label = loop.FOM_LABELS[history.rule.metric]
        row = fom_table(history, checks.confirmation).set_index("figure").loc[label]
        figures["speed-up"] = f"{checks.speedup.estimate:.2f}×"
        figures[label] = f"{format_number(row.before)} → {format_number(row.after)}"
        figures["levers kept"] = f"{len(checks.winner.ids)} of {len(history.iterations)}"
    if history.runs:
        figures |= {"runs": f"{len(history.runs):,}", "node-hours": f"{history.node_hours:.2g}"}
    tiles(figures)
    alert(*warnings)
    show_links(({"run.sh": "winner/run.sh"} if winner else {}) | _FILES)
    return f"{answer} {ending}" + (f" To use it, run {winner / 'run.sh'}" if winner else "")


def show_changes(history: History, winner: Path | None) -> None:
    """Show what the user would change to keep the gain: in the script, and in the workload file."""
    configuration = loop.plan_final_checks(history).winner
    if not configuration.levers:
        return
    edits = loop.winning_edits(history, configuration)
    for edit in edits:
        place = os.path.basename(edit.file) if edit.file else "the script"
        say(f"In `{place}`{f', at line {edit.line}' if edit.line else ''}:", edit.instruction)
        show_code(edit.code)
    keys = loop.winning_yaml(history) or ""
    if edits and all(lever.hook for lever in configuration.in_force):
        show_code(keys, "The same change as keys of a workload file")
    else:
        say("Put these keys in place of the workload file's own.")
        show_code(keys)
    if winner:
        say("`winner/run.sh` runs the job with these changes made, and leaves your files alone.")
        show_code((winner / "run.sh").read_text(encoding="utf-8"), "run.sh")
        names = ("run.sh", "workload.yaml", "changes.md", "changes.patch")
        show_links({name: f"winner/{name}" for name in names if (winner / name).exists()})


def show_levers(history: History, levers: pd.DataFrame, folder: Path) -> None:
    """Show `lever_table`, with each lever linked to its iteration's report."""
    if levers.empty:
        return
    pages = [f"iterations/{step.name}/report.html" for step in history.iterations]
    names = [
        Link(name, page) if (folder / page).exists() else name
        for name, page in zip(levers.lever, pages, strict=True)
    ]
    columns = ["iteration", "lever", "verdict", "predicted", "measured", "pairs", "loss"]
    show_table(levers.assign(lever=names), {name: name.capitalize() for name in columns})


def show_iterations(history: History, levers: pd.DataFrame, folder: Path) -> None:
    """Show each iteration: its change, why it was tried, and what came of it."""
    for step, row in zip(history.iterations, levers.itertuples(), strict=True):
        after = history.profile_of(step.candidate)
        points = [("Change:", f"`{step.lever.change}`"), ("Why:", step.pick.reason)]
        points += [("Result:", row.reason)]
        if step.outcome and step.is_accepted and after:
            points += [("Check:", str(step.outcome.loss)), ("Afterwards:", str(after))]
        title = f"{step.number}. {step.lever.id}: {row.verdict}"
        headline(title, points, _TONES.get(row.verdict, "neutral"))
        if links := iteration_links(history, step, folder):
            show_links(links)
        if step.is_accepted:
            show_chart(shift_chart(history.profile_of(step.control), after))


def show_bad_nodes(history: History) -> None:
    """Show the nodes that broke during the campaign."""
    if history.bad_nodes:
        alert(*(f"{host}: {reason}" for host, reason in history.bad_nodes.items()))
        show_links({"exclude.txt": "exclude.txt"})


def show_first_platform(history: History, folder: Path) -> list[str]:
    """Show the machine that the first run saw, and return the warnings about it."""
    if not (history.first_run and history.setup.workload):
        return []
    return show_platform(read_platform(folder / "runs" / history.first_run.name), "the first run")


def _job(history: History) -> str:
    if not history.setup.workload:
        return "a simulated sample, and none of yours."
    subject = history.setup.command or history.setup.workload
    return f"`{subject}`" + (f" ({stack})" if (stack := str(history.stack)) else "")
