"""Get runs and pairs of runs into the ledger, each exactly once."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

from leverbook.errors import InputError
from leverbook.loop.history import History, Stop
from leverbook.loop.ledger import Event
from leverbook.loop.levers import Configuration
from leverbook.loop.measurement import FOM_LABELS, NOT_RUN, Executor, Measurement
from leverbook.loop.sources import edited
from leverbook.loop.trial import MAX_VOID_PAIRS, Pair, Trial, Void, format_ratio, no_figure

MAX_MISHAPS = 3
# A full queue limit or a restarting controller passes in minutes, and nobody is there to retry.
SCHEDULER_WAITS_S = (30, 120, 600, 1800)
# Without --out, a finished campaign is followed by a new one.
HOW_TO_EXTEND = "To extend it, raise the budget and name its folder with --out."


class EventLog(Protocol):
    """The part of a ledger that running needs."""

    events: list[Event]

    def append(self, kind: str, message: str, /, **fields: Any) -> Event: ...

    def stop_requested(self) -> bool: ...

    def close(self) -> None: ...


class Runner:
    """Once halted, it starts nothing, and its methods return None or False."""

    def __init__(
        self,
        ledger: EventLog,
        make_executor: Callable[[History], Executor],
        listen: Callable[[History, str, str], None],
        history: History | None = None,
    ) -> None:
        self.ledger = ledger
        self.history = history or History(ledger.events)
        self.is_halted = False
        self._make_executor, self._listen = make_executor, listen
        self._voids_in_a_row = 0
        self._has_nodes = False

    @cached_property
    def executor(self) -> Executor:
        # On demand, so that a finished campaign's story needs neither workload nor cluster.
        return self._make_executor(self.history)

    def record(self, kind: str, message: str, /, **fields: Any) -> None:
        self.history.apply(self.ledger.append(kind, message, **fields))
        self._listen(self.history, kind, message)

    def halt(self, stop: Stop) -> None:
        self.is_halted = True
        self.record("stop", stop.reason, stop=stop)

    def release(self) -> None:
        """Give back the nodes that this process used. A killed one's job is left to be found."""
        if self._has_nodes:
            self._has_nodes = False
            # A scheduler that cannot be reached has already failed a run, and said why.
            with suppress(InputError):
                self.executor.release()

    def can_afford(self, runs: int) -> bool:
        history, limit = self.history, self.history.setup.budget.max_node_hours
        return not limit or history.node_hours + runs * history.hours_a_run <= limit

    def may_start(self, runs: int) -> bool:
        """Tell whether the user and the budget allow this many more runs; halt if not."""
        if self.is_halted:
            return False
        history, limit = self.history, self.history.setup.budget.max_node_hours
        if self.ledger.stop_requested():
            self.halt(Stop("paused", "A STOP file paused it; remove the file to go on."))
        elif change := edited(history.sources):
            self.halt(Stop("failed", change))
        elif not self.can_afford(runs):
            needed = history.node_hours + runs * history.hours_a_run
            reason = (
                f"It has used {history.node_hours:.3g} of its {limit:g} node-hours, and needs "
                f"{needed * 1.1:.2g} or more to go on and still confirm a gain. {HOW_TO_EXTEND}"
            )
            self.halt(Stop("finished", reason))
        return not self.is_halted

    def measure(
        self, name: str, configuration: Configuration, profile: bool = False
    ) -> Measurement | None:
        """Return the run of this name, making it if need be, and again after a mishap."""
        mishaps = 0
        # Until a run has worked, a refusal is more likely a fault in the site file.
        waits_s = list(SCHEDULER_WAITS_S if self.history.first_run else ())
        for attempt in itertools.count(1):
            label = name if attempt == 1 else f"{name}.{attempt}"
            if label not in self.history.runs:
                if not self.may_start(1):
                    break
                executor, self._has_nodes = self.executor, True
                run = executor.run(label, configuration, profile)
                if change := edited(self.history.sources):
                    run = replace(run, crash=None, mishap=change)
                self._record_run(run)
                if run.was_turned_away and waits_s:
                    self._wait(waits_s.pop(0))
                else:
                    mishaps += 1
            run = self.history.runs[label]
            # Profiling is a help, not a need: its failure must not end the campaign.
            if not run.mishap or (profile and mishaps == MAX_MISHAPS):
                return run
            if mishaps == MAX_MISHAPS:
                reason = f"Run after run failed, through no lever's fault. {run.mishap}"
                self.halt(Stop("failed", reason))
        return None

    def _wait(self, seconds: int) -> None:
        self.record("wait", f"Asking the scheduler again in {seconds} s.")
        for _ in range(seconds):
            if self.ledger.stop_requested():
                return
            time.sleep(1)

    def measure_pair(self, trial: Trial) -> bool:
        """Add one pair to a trial. Which side goes first alternates, so that drift cancels."""
        sides = [("candidate", trial.candidate), ("control", trial.control)]
        runs = {}
        for side, configuration in sides[:: -1 if len(trial.counted) % 2 else 1]:
            run = self.measure(f"{trial.name}-{len(trial.pairs) + 1}-{side}", configuration)
            if run is None:
                return False
            runs[side] = run
            if side == "candidate" and run.not_in_effect:
                # No run beside it could make that a measurement.
                break
        control, candidate = runs.get("control", NOT_RUN), runs["candidate"]
        pair = Pair(control, candidate, self._void(trial, control, candidate))
        gain = pair.gain(trial.rule.metric)
        result = f"void. {pair.void.reason}" if pair.void else gain and format_ratio(gain)
        self.record(
            "pair",
            f"{trial.name}, pair {len(trial.pairs) + 1}: {result or 'no figure'}",
            trial=trial.name,
            control=control.name,
            candidate=candidate.name,
            void=pair.void,
        )
        self._count_void(trial, pair.void)
        return not self.is_halted

    def _count_void(self, trial: Trial, void: Void | None) -> None:
        """Halt when pairs keep failing for a reason that gives the trial no verdict."""
        if not void or void.cause == "platform" or trial.outcome:
            self._voids_in_a_row = 0
            return
        self._voids_in_a_row += 1
        if self._voids_in_a_row == MAX_VOID_PAIRS:
            self.halt(Stop("failed", f"{MAX_VOID_PAIRS} pairs in a row were void. {void.reason}"))

    def _void(self, trial: Trial, control: Measurement, candidate: Measurement) -> Void | None:
        metric = trial.rule.metric
        if candidate.not_in_effect:
            return None
        if not control.speed(metric) or (control.not_in_effect and not trial.leaves_out):
            cause = control.crash or " ".join(control.not_in_effect) or no_figure(control, metric)
            return Void("control", f"The run without the lever failed. {cause}")
        if sorted(control.hosts) != sorted(candidate.hosts):
            return Void("nodes", "The two runs were on different nodes.")
        if candidate.crash:
            # By the final checks these levers have run many times, so one crash is forgiven.
            is_forgiven = trial.is_final and not any(pair.candidate.crash for pair in trial.pairs)
            return Void("crash", candidate.crash) if is_forgiven else None
        if differences := self.executor.differences(control, candidate):
            return Void("platform", differences[0])
        return None

    def _record_run(self, run: Measurement) -> None:
        for host, reason in self.executor.bad_nodes.items():
            if host not in self.history.bad_nodes:
                self.record("bad_node", f"{host} is excluded: {reason}", host=host, reason=reason)
        known = next((name for name in FOM_LABELS if run.foms.get(name)), None)
        figure = f"{run.foms[known]:,.5g} {FOM_LABELS[known]}" if known else "no figure"
        problem = run.crash or run.mishap or next(iter(run.not_in_effect), None)
        self.record("run", f"{run.name}: {problem or figure}", run=run)
        if run.was_refused:
            raise InputError(run.mishap)
