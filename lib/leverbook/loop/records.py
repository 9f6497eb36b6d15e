"""What a campaign hands on: its result, `foms.csv`, the learned catalog and the bad nodes."""

from __future__ import annotations

import csv
import io
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from leverbook.errors import Exit
from leverbook.files import write_text
from leverbook.loop import allocator
from leverbook.loop.final_checks import FinalChecks, plan_final_checks
from leverbook.loop.history import History, Iteration
from leverbook.loop.levers import (
    Configuration,
    Finding,
    Lever,
    Status,
    merge_catalogs,
    write_catalog,
)
from leverbook.loop.measurement import FOM_LABELS
from leverbook.loop.trial import format_interval

WINNER_SCRIPT = "winner/run.sh"
_METRIC_NAMES = {
    "samples_per_s": "Throughput",
    "step_time_s": "The rate of steps",
    "energy_per_sample_j": "Work per joule",
}


@dataclass(frozen=True)
class FinalVerdict:
    """Where a tried lever stands once the final checks have had their say."""

    verdict: str
    reason: str


def final_verdict(step: Iteration, finale: FinalChecks) -> FinalVerdict:
    """Return a tried lever's verdict once the final checks have had their say."""
    checks = finale
    if not (outcome := step.outcome):
        return FinalVerdict("unfinished", "The campaign stopped before it was decided.")
    if not step.is_accepted:
        return FinalVerdict(outcome.verdict, outcome.reason)
    left_out = checks.left_out.get(step.lever.id)
    if step.lever not in checks.kept.levers and left_out and left_out.outcome:
        return FinalVerdict("dropped", f"Its gain did not show again. {left_out.outcome.reason}")
    if step.lever not in checks.kept.in_force:
        return FinalVerdict("replaced", f"{outcome.reason} A later lever took its place.")
    if not (checks.confirmation and (confirmed := checks.confirmation.outcome)):
        return FinalVerdict("provisional", f"{outcome.reason} Fresh runs have yet to confirm it.")
    if confirmed.verdict != "accept":
        return FinalVerdict("dropped", f"Fresh runs did not confirm the gain. {confirmed.reason}")
    return FinalVerdict("accept", outcome.reason)


def conclusion(history: History) -> str:
    """Say in a sentence what the campaign has shown."""
    checks = plan_final_checks(history)
    tried = sum(bool(step.outcome) for step in history.iterations)
    if speedup := checks.speedup:
        return (
            f"{_METRIC_NAMES[history.rule.metric]} improved by "
            f"{format_interval(speedup, '95% interval: ')} with {' + '.join(checks.winner.ids)}."
        )
    if checks.pending:
        return f"No gain is shown yet: {', '.join(checks.kept.ids)} must still be confirmed."
    if history.best.levers:
        return f"No gain was shown: fresh runs did not confirm {', '.join(history.best.ids)}."
    if not tried and history.finalists == [] and history.screenings and not history.needs_screening:
        return (
            f"No gain was shown: none of {len(history.screenings) - 1} screening runs was faster."
        )
    if (
        not tried
        and history.stop
        and history.stop.state == "finished"
        and any(history.skipped.values())
    ):
        return "No lever applies to this job; the report says why for each."
    if not tried:
        return "No lever was decided."
    return f"No gain was shown by the {f'{tried} levers' if tried > 1 else 'one lever'} tried."


def result_fields(history: History, is_told: bool) -> dict[str, Any]:
    """Return the fields of `result.json`. Until the story `is_told`, a campaign is running."""
    checks, stop = plan_final_checks(history), history.stop
    state = "running" if not (is_told and stop) else stop.state
    if state == "finished" and checks.pending:
        state = "paused"
    has_failed = bool(stop and stop.state == "failed") or not history.first_run
    skipped = [
        {"id": lever.id, "verdict": "skipped", "reason": reason}
        for lever in history.untried
        if (reason := history.skipped.get(lever.id))
    ]
    return {
        "exit_code": Exit.BAD_ANSWER if has_failed else Exit.DONE,
        "state": state,
        "stop_reason": stop and stop.reason,
        "metric": history.rule.metric,
        "accepted": checks.winner.ids,
        "speedup": checks.speedup and checks.speedup.ratios,
        "best_settings": best_settings(history),
        "winner": WINNER_SCRIPT if checks.speedup and history.setup.workload else None,
        "levers": [_lever_fields(step, checks) for step in history.iterations] + skipped,
        "untried": [lever.id for lever in history.untried if not history.skipped.get(lever.id)],
        "bad_nodes": history.bad_nodes,
        "node_hours": history.node_hours,
    }


def iteration_fields(history: History, step: Iteration | None) -> dict[str, Any]:
    """Return the name of the iteration, if there was one, and its lever's figures as scraps."""
    scraps = _lever_fields(step, plan_final_checks(history)) if step else {}
    return {"iteration": step and step.name, "scraps": scraps}


def best_settings(history: History) -> dict[str, Any]:
    """Return the workload's settings with the confirmed levers', as numbers where they are."""
    winner = plan_final_checks(history).winner
    changed = Configuration(tuple(lever.without_secrets() for lever in winner.levers)).settings
    return {name: _typed(text) for name, text in (history.setup.written.settings | changed).items()}


def _typed(text: str | None) -> Any:
    for kind in (int, float):
        with suppress(ValueError, TypeError):
            if str(value := kind(text or "")) == text and math.isfinite(value):
                return value
    return text


def caveats(history: History) -> list[str]:
    """Return what a reader should know before trusting the result."""
    checks = plan_final_checks(history)
    found = [profile.problem for profile in history.profiles if profile.problem]
    if not history.setup.workload:
        found.append("This campaign is a simulation: its runs and figures are made up.")
    if history.rule.metric != history.setup.rule.metric:
        found.append(
            "Levers are judged on step time: no samples were counted; give samples_per_step."
        )
    if confirmation := checks.confirmation:
        outcome = confirmation.outcome
        if outcome and outcome.verdict == "accept" and outcome.loss.status != "held":
            found.append(str(outcome.loss))
    found += [
        f"The gain of {step.lever.id} may come from batches that the loader fetched before the "
        "timed steps. Raise warmup_steps to its workers times its prefetch_factor, or raise steps."
        for step in history.iterations
        if step.lever in checks.kept.in_force and _may_be_prefetched(step, history)
    ]
    found += [
        f"A run of the accepted levers failed in the final checks. {pair.void.reason}"
        for trial in checks.trials
        for pair in trial.pairs
        if pair.void and pair.void.cause == "crash"
    ]
    found += [f"{host} was excluded: {reason}" for host, reason in history.bad_nodes.items()]
    return list(dict.fromkeys(found))


def winning_yaml(history: History) -> str | None:
    """Return the keys of the workload file that the confirmed levers change, each in full."""
    winner, written = plan_final_checks(history).winner, history.setup.written
    if not winner.levers:
        return None
    winner = Configuration(tuple(lever.without_secrets() for lever in winner.levers))
    hooks = [*written.hooks, *winner.hooks]
    keys = {
        "settings": winner.settings and written.settings | winner.settings,
        "env": winner.env and written.env | allocator.merged(written.env, winner.env),
        "hook": winner.hooks and (hooks if len(hooks) > 1 else hooks[0]),
    }
    text = yaml.safe_dump({k: v for k, v in keys.items() if v}, sort_keys=False, allow_unicode=True)
    for key, secrets in (("env", written.secret_env), ("settings", written.secret_settings)):
        if keys[key] and secrets:
            text = f"# Keep your own {', '.join(secrets)} under {key}.\n{text}"
    return text


def write_foms(folder: Path, history: History) -> None:
    """Write a row for every run."""
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(["run", "levers", "state", "job_id", "hosts", "node_hours", *FOM_LABELS])
    for run in history.runs.values():
        table.writerow(
            [run.name, " ".join(run.levers), run.state, run.job_id]
            + [" ".join(run.hosts), run.node_hours]
            + [run.foms.get(name) for name in FOM_LABELS]
        )
    write_text(folder / "foms.csv", text.getvalue())


def write_lessons(folder: Path, history: History) -> None:
    """Write the catalog with what was learned of each lever, and the nodes to avoid."""
    checks = plan_final_checks(history)
    learned = [_learned(step, checks, history) for step in history.iterations]
    write_catalog(folder / "learned.yaml", merge_catalogs(history.setup.catalog, learned))
    if history.bad_nodes:
        lines = (f"# {' '.join(why.split())}\n{host}\n" for host, why in history.bad_nodes.items())
        write_text(folder / "exclude.txt", "".join(lines))


def _may_be_prefetched(step: Iteration, history: History) -> bool:
    pair, low = history.trial_of(step).counted[-1], step.decision and step.decision.low
    before, after = pair.control.prefetched_share, pair.candidate.prefetched_share
    return after > before and (low or 1) * (1 - after) <= 1 - before


def _lever_fields(step: Iteration, checks: FinalChecks) -> dict[str, Any]:
    decision = step.decision
    return {
        "id": step.lever.id,
        **vars(final_verdict(step, checks)),
        "iteration": step.number,
        "picked_because": step.pick.reason,
        "predicted_speedup": step.pick.predicted_speedup,
        "speedup": decision and decision.ratios,
        "pairs": decision and decision.pairs,
        "loss": step.outcome.loss.status if step.outcome else "not checked",
    }


def _learned(step: Iteration, checks: FinalChecks, history: History) -> Lever:
    stands = final_verdict(step, checks)
    statuses: dict[str, Status] = {
        "accept": "accepted",
        "replaced": "accepted" if checks.speedup else "inconclusive",
        "reject": "regressed",
        "failed": "blocked",
        **dict.fromkeys(("inconclusive", "provisional", "dropped", "diagnostic"), "inconclusive"),
    }
    if not step.outcome or not (status := statuses.get(stands.verdict)):
        return step.lever
    decision = step.decision
    is_harmless = decision and (decision.high or 0) >= 1 and step.outcome.loss.status != "worse"
    if status == "regressed" and is_harmless:
        status = "no_gain"
    base = f"Tried on top of {', '.join(step.control.ids)}. " if step.control.levers else ""
    evidence = base + stands.reason
    return step.lever.with_finding(Finding(status, evidence, history.stack.as_conditions()))
