"""The steps of a campaign. Each can be called again after a kill, and goes on where it was."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leverbook.errors import InputError, StorageError
from leverbook.loop import screening
from leverbook.loop.cost import forecast
from leverbook.loop.decision import FIRST_LOOK
from leverbook.loop.final_checks import FinalChecks, most_final_runs, plan_final_checks
from leverbook.loop.history import History, Iteration, Stop
from leverbook.loop.levers import Configuration, Lever
from leverbook.loop.measurement import Analysis, Measurement
from leverbook.loop.pairs import HOW_TO_EXTEND, Runner
from leverbook.loop.picker import Candidate, ask_adviser, rank_levers, why_blocked, why_unpromising
from leverbook.loop.sources import edited
from leverbook.loop.targets import why_no_op
from leverbook.loop.trial import Outcome, Trial, no_figure
from leverbook.loop.winner import WINNER, remove_winner
from leverbook.loop.workspace import FolderWatch

if TYPE_CHECKING:
    from leverbook.adviser import Adviser

_FILES_NAMED = 5
# The campaign whose story so far is being written, by a notebook inside the one that has it open.
being_reported: ContextVar[History | None] = ContextVar("being_reported", default=None)


class Campaign:
    """An open campaign. Once it has stopped, its steps do nothing and return None or False."""

    def __init__(self, folder: Path, runner: Runner) -> None:
        self.folder = folder
        self._runner = runner

    @property
    def history(self) -> History:
        return self._runner.history

    @contextmanager
    def allocation(self) -> Iterator[None]:
        """Keep one allocation for the runs inside the block, and give it back however it ends."""
        try:
            yield
        finally:
            self._runner.release()

    def check_workload(self) -> None:
        """Run the workload once, and stop unless it can be measured and safely run again."""
        history, runner = self.history, self._runner
        if not history.first_run and runner.may_start(1):
            self._first_run()
        if history.first_run and not history.sources and (sources := runner.executor.sources()):
            runner.record("sources", f"Watching {len(sources)} files for edits.", sources=sources)

    def _first_run(self) -> None:
        history, runner = self.history, self._runner
        name = f"00-first-{len(history.refusals) + 1}"
        folder = None if history.setup.allow_changes else runner.executor.workload_folder
        last = history.refusals[-1] if history.refusals else None
        # Unless something was mended since, another run would only do the harm again.
        if folder and last and last["digest"] == self._watch(folder, last["name"]).digest():
            runner.halt(Stop("failed", last["reason"]))
            return
        watch = folder and self._watch(folder, name)
        run = None
        try:
            run = runner.measure(name, Configuration())
        finally:
            changes = watch.changes() if watch else []
            # What the user fixes before starting again is no change of the run's.
            if watch and not (run or changes):
                watch.forget()
        if not run:
            return
        if reason := _changes_explained(folder, changes) or self._why_unmeasurable(run):
            digest = watch.digest() if watch and changes else None
            runner.record(
                "unfit", f"{run.name} did not pass.", name=name, digest=digest, reason=reason
            )
            runner.halt(Stop("failed", reason))
        else:
            runner.record("ready", f"The workload runs. {run.stack}", run=run.name)

    def profile(self, configuration: Configuration) -> Analysis | None:
        """Profile and analyze a configuration, unless that has been done."""
        history, runner = self.history, self._runner
        if history.first_run and not history.profile_of(configuration):
            last = history.iterations[-1] if configuration.levers else None
            name = f"{last.name if last else '00'}-profile"
            if run := runner.measure(name, configuration, profile=True):
                # The analysis can take minutes, and needs no nodes.
                runner.release()
                if problem := run.crash or run.mishap or " ".join(run.not_in_effect):
                    profile = Analysis(run.name, run.levers, problem=f"{name} failed. {problem}")
                else:
                    earlier = (
                        history.profile_of(last.control) if last and last.is_accepted else None
                    )
                    profile = runner.executor.analyze(run, earlier)
                runner.record("profile", f"{name}: {profile}", profile=profile)
        return history.profile_of(configuration)

    def forecast(self) -> str:
        """Say what the rest of the campaign may cost."""
        if self._runner.is_halted:
            return ""
        levers = self.ranking() if self.history.first_run else self.history.untried
        return forecast(self.history, len(levers))

    def screen_next(self) -> bool:
        """Make one screening run of the workload's `search`. False once there is none to make."""
        history, runner = self.history, self._runner
        if runner.is_halted or not (history.first_run and history.needs_screening):
            return False
        settings = screening.next_screening(history)
        # What is left of the node-hours must try a finalist and confirm it.
        reserve = 2 * history.rule.max_pairs + most_final_runs(history)
        if settings is None or not runner.can_afford(1 + reserve):
            levers = screening.finalists(history)
            best = f"The best is {levers[0].change}." if levers else "None beat the original."
            message = f"The search made {len(history.screenings)} runs. {best}"
            runner.record("finalists", message, levers=levers)
            return False
        lever = screening.as_lever(settings)
        name = f"{screening.SEARCH}-{len(history.screenings):03}"
        if run := runner.measure(name, Configuration((lever,) if settings else ())):
            message = f"{run.name} had {lever.change or 'the settings as written'}."
            runner.record("screened", message, run=run.name, settings=settings)
        return bool(run)

    def ranking(self) -> list[Candidate]:
        """Return the untried levers that may run, the most promising first."""
        if not self.history.first_run:
            return []
        return rank_levers(list(filter(self._may_run, self.history.untried)), self.history)

    def begin(self, adviser: Adviser | None = None) -> Iteration | None:
        """Return the unfinished iteration, or else pick a lever and begin the next."""
        history, runner = self.history, self._runner
        if runner.is_halted or history.unfinished:
            return None if runner.is_halted else history.unfinished
        with self.allocation():
            while self.screen_next():
                pass
        if runner.is_halted or not (ranking := self._worth_trying()):
            return None
        pick = ranking[0].pick
        if adviser and len(ranking) > 1:
            adviser.calls = history.adviser_calls
            pick = ask_adviser(adviser, ranking, history)
            runner.record("advice", " ".join(adviser.warnings) or "Asked.", calls=adviser.calls)
        runner.record("pick", f"Trying {pick.lever.id}. {pick.reason}", pick=pick)
        return history.unfinished

    def undecided_trial(self) -> Trial | None:
        """Return the iteration's trial while it needs another pair, and may have one."""
        step = self.history.unfinished
        # One that was cut short may be decided by the pairs that it has.
        if not step or self.settle(step) or self._runner.is_halted:
            return None
        return self.history.trial_of(step)

    def folder_of(self, step: Iteration | None) -> Path | None:
        """Return the folder of an iteration's report."""
        return self.folder / "iterations" / step.name if step else None

    def measure_pair(self, trial: Trial) -> bool:
        """Measure one more pair. False means that the campaign has stopped."""
        reserve = 0 if trial.is_final else most_final_runs(self.history)
        return self._runner.may_start(2 + reserve) and self._runner.measure_pair(trial)

    def settle(self, step: Iteration, outcome: Outcome | None = None) -> Outcome | None:
        """Enter the iteration's verdict in the ledger: `outcome`, or one that it has reached."""
        if not (step.outcome or outcome):
            observes = step.lever.only_observes
            outcome = self._observe(step) if observes else self.history.trial_of(step).outcome
        if outcome and not step.outcome:
            verdict = outcome.verdict.replace("_", " ")
            message = f"{step.lever.id}: {verdict}. {outcome.reason}"
            self._runner.record("verdict", message, outcome=outcome)
        return step.outcome

    def end_iteration(self) -> None:
        """Close the iteration if it is whole, and stop the campaign if it was the last."""
        step = self.history.unfinished
        if step and step.outcome and not self._runner.is_halted:
            self._runner.record("close", f"Iteration {step.number} is done.")
            self._worth_trying()

    def next_check(self) -> Trial | None:
        """Return the final check that needs another pair, if one does and may have it."""
        stop = self.history.stop
        if self._runner.is_halted or (stop and stop.state == "failed"):
            return None
        return self.final_checks.pending

    @property
    def final_checks(self) -> FinalChecks:
        return plan_final_checks(self.history)

    def write_winner(self) -> Path | None:
        """Fill `winner/` with the confirmed configuration and return it; None without a gain."""
        folder, winner = self.folder / WINNER, self.final_checks.winner
        if being_reported.get():
            return folder if winner.levers and folder.exists() else None
        if not winner.levers:
            remove_winner(folder)
            return None
        # The story can be told where the workload is gone, or has had the changes made to it.
        if not (folder.exists() and edited(self.history.sources)):
            try:
                self._runner.executor.write_winner(winner, folder)
            except InputError as error:
                # A full disk has left half a winner.
                if isinstance(error, StorageError):
                    raise
        return folder if folder.exists() else None

    def write_story_so_far(self) -> None:
        """Run the story's notebook on what is known so far. It makes no run."""
        from leverbook.stage import run_stage

        token = being_reported.set(self.history)
        try:
            run_stage("story", {"out": self.folder})
        finally:
            being_reported.reset(token)

    def close(self) -> None:
        """Give back the lock."""
        self._runner.ledger.close()

    def end(self) -> None:
        """Give back the lock, and any job that a killed process left behind."""
        if being_reported.get():
            return
        self.write_winner()
        with suppress(InputError):
            self._runner.executor.release()
        self.close()

    # Their names in the first release, which users' copies of the notebooks call.
    holding_nodes, finale = allocation, final_checks

    def _watch(self, folder: Path, name: str) -> FolderWatch:
        typed = filter(None, (self.history.setup.workload, self.history.setup.site))
        return FolderWatch(folder, self.folder / "runs" / f"{name}.files.json", typed)

    def _why_unmeasurable(self, run: Measurement) -> str | None:
        metric = self.history.setup.rule.metric
        if run.crash:
            return f"The workload fails as it is written; see runs/{run.name}/logs. {run.crash}"
        if run.speed(metric) or (metric == "samples_per_s" and run.speed("step_time_s")):
            return None
        return no_figure(run, metric)

    def _may_run(self, lever: Lever) -> bool:
        history = self.history
        found = [one.id for one in history.finalists if one in history.best.levers]
        reason = (
            (f"{found[0]} was accepted first." if found and lever in history.finalists else None)
            or why_blocked(lever, history.stack)
            or self._runner.executor.obstacle(lever, history.best)
            or why_no_op(lever, self._facts())
            or why_unpromising(lever, history)
        )
        if reason != history.skipped.get(lever.id):
            message = f"{lever.id}: {reason or 'It may run now.'}"
            self._runner.record("skip", message, lever=lever.id, reason=reason)
        return not reason

    def _facts(self) -> dict[str, Any] | None:
        facts = self.history.facts
        # A lever that compiles may give way to one that compiles in another mode.
        if facts and "LEVER_COMPILE" in self.history.best.env:
            return facts | {"compiled": False}
        return facts

    def _worth_trying(self) -> list[Candidate]:
        """Return the ranking, or stop the search and return nothing."""
        history, ranking = self.history, self.ranking()
        budget = history.setup.budget
        recent = history.iterations[-budget.patience :]
        is_stale = len(recent) == budget.patience and not any(step.is_accepted for step in recent)
        reason = None
        if not ranking:
            if history.needs_screening:
                return []
            reason = "No lever is left to try."
        elif len(history.iterations) >= budget.max_iterations:
            reason = f"It has used its {budget.max_iterations}-iteration budget. {HOW_TO_EXTEND}"
        elif is_stale and all(found.stake <= history.rule.min_gain for found in ranking):
            reason = (
                f"It converged: the last {budget.patience} levers gave nothing, and the profile "
                "points at none of the rest."
            )
        if reason:
            self._runner.halt(Stop("finished", reason))
        return ranking if self._runner.may_start(2 * FIRST_LOOK + most_final_runs(history)) else []

    def _observe(self, step: Iteration) -> Outcome | None:
        if not (profile := self.profile(step.candidate)):
            return None
        return Outcome("not_applied" if profile.problem else "diagnostic", str(profile))


def _changes_explained(folder: Path | None, changes: list[str]) -> str | None:
    if not changes:
        return None
    more = f" and {len(changes) - _FILES_NAMED} more" if len(changes) > _FILES_NAMED else ""
    return (
        f"The first run changed {', '.join(changes[:_FILES_NAMED])}{more} in {folder}. A campaign "
        "runs the workload dozens of times, and those runs would resume from or overwrite such "
        "files. Send checkpoints and logs to {run_dir} in the command, or pass --allow-changes."
    )
