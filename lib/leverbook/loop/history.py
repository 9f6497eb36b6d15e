"""A campaign as its ledger tells it. Nothing here is known in any other way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from msgspec import ValidationError, convert

from leverbook.errors import InputError
from leverbook.loop.decision import Decision
from leverbook.loop.ledger import LEDGER, REMEDY, Event
from leverbook.loop.levers import Configuration, Lever
from leverbook.loop.measurement import NOT_RUN, Analysis, Measurement
from leverbook.loop.space import Dimension
from leverbook.loop.stack import Stack
from leverbook.loop.trial import Outcome, Pair, Rule, Trial, Void


@dataclass(frozen=True)
class Budget:
    """When to stop searching. It may change from one start to the next."""

    max_iterations: int = 20
    max_node_hours: float | None = None
    # This many levers in a row without a gain is convergence, unless a claim calls for more.
    patience: int = 6
    # The screening runs of a search. Without it, a third of the grid, within bounds.
    search_runs: int | None = None
    # Try also the levers for which the profile shows nothing to win.
    try_all: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and value is not False and value <= 0:
                raise InputError(f"{name} is {value}; give a number above zero.")


@dataclass(frozen=True)
class WorkloadValues:
    """What levers can change, as the workload file has it. Secrets are only named."""

    settings: dict[str, str | None] = field(default_factory=dict)
    env: dict[str, str | None] = field(default_factory=dict)
    secret_env: list[str] = field(default_factory=list)
    secret_settings: list[str] = field(default_factory=list)
    hooks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Setup:
    """What a campaign was last started with. Without a workload it is the simulated sample."""

    workload: str | None = None
    site: str | None = None
    # A digest of each key of the workload and site that runs must share to be comparable.
    identity: dict[str, str] = field(default_factory=dict)
    written: WorkloadValues = field(default_factory=WorkloadValues)
    catalog: list[Lever] = field(default_factory=list)
    rule: Rule = field(default_factory=Rule)
    budget: Budget = field(default_factory=Budget)
    exclude: list[str] = field(default_factory=list)
    allow_changes: bool = False
    search: list[Dimension] = field(default_factory=list)
    # The catalogs added to the workload's. Levers' secrets are read from them again.
    added_catalogs: list[str] = field(default_factory=list)
    # For the reports: the workload's command with its settings filled in, and no secret.
    command: str | None = None

    def check_same(self, other: Setup, folder: Path) -> None:
        """Refuse a setup whose runs or verdicts could not be set beside this one's."""
        if bool(self.workload) != bool(other.workload):
            subject = self.workload or "the simulated sample"
            raise InputError(
                f"{folder}: holds a campaign on {subject}; name that, or another --out."
            )
        ours, theirs = (setup.identity | vars(setup.rule) for setup in (self, other))
        if changed := [key for key in ours if ours[key] != theirs.get(key)]:
            raise InputError(
                f"{folder}: this campaign began with other values of {', '.join(changed)}, so its "
                "runs would not be comparable; put them back, or start anew with --fresh."
            )


@dataclass(frozen=True)
class Pick:
    lever: Lever
    reason: str
    # As a ratio. None when nothing points at the lever.
    predicted_speedup: float | None = None
    # The patterns and kinds of claim behind it, and the share of the time that they alone gave.
    basis: list[str] = field(default_factory=list)
    uncorrected_share: float | None = None


@dataclass
class Iteration:
    """The trial of one lever against the best configuration before it."""

    number: int
    pick: Pick
    control: Configuration
    outcome: Outcome | None = None
    is_closed: bool = False

    @property
    def lever(self) -> Lever:
        return self.pick.lever

    @property
    def name(self) -> str:
        return f"{self.number:02}-{self.lever.id}"

    @property
    def candidate(self) -> Configuration:
        return self.control.adding(self.lever)

    @property
    def decision(self) -> Decision | None:
        return self.outcome.decision if self.outcome else None

    @property
    def is_accepted(self) -> bool:
        return self.outcome is not None and self.outcome.verdict == "accept"


@dataclass(frozen=True)
class Stop:
    """Why the search ended. The same command goes on from a pause or a failure."""

    state: Literal["finished", "paused", "failed"]
    reason: str


class History:
    """The state after a sequence of events."""

    def __init__(self, events: Iterable[Event] = (), source: object = LEDGER) -> None:
        self.setup = Setup()
        # The run that showed the workload fit for a campaign, and the refusals before it.
        self.first_run: Measurement | None = None
        self.refusals: list[Event] = []
        self.runs: dict[str, Measurement] = {}
        self.pairs: dict[str, list[Pair]] = defaultdict(list)
        self.profiles: list[Analysis] = []
        self.iterations: list[Iteration] = []
        self.skipped: dict[str, str | None] = {}
        self.bad_nodes: dict[str, str] = {}
        self.adviser_calls = 0
        self.stop: Stop | None = None
        self.node_hours = 0.0
        self.sources: dict[str, str] = {}
        self.screenings: list[tuple[dict[str, str | None], Measurement]] = []
        self.finalists: list[Lever] = []
        self._screened_for: object = None
        for line, event in enumerate(events, 1):
            if event.get("line", line) != line:
                raise InputError(f"{source}: lacks a line before line {line}; {REMEDY}.")
            try:
                self.apply(event)
            except InputError:
                raise
            except (LookupError, TypeError, ValidationError):
                raise InputError(
                    f"{source}, line {line}: does not follow from the lines before it, so one is "
                    f"missing or damaged; {REMEDY}."
                ) from None

    def apply(self, event: Event) -> None:
        match event["event"]:
            case "start":
                self.setup, self.stop = convert(event["setup"], Setup), None
            case "run":
                run = convert(event["run"], Measurement)
                self.runs[run.name] = run
                self.node_hours += run.node_hours
            case "ready":
                self.first_run = self.runs[event["run"]]
            case "sources":
                self.sources = convert(event["sources"], dict[str, str])
            case "screened":
                settings = convert(event["settings"], dict[str, str | None])
                self.screenings.append((settings, self.runs[event["run"]]))
            case "finalists":
                self.finalists = convert(event["levers"], list[Lever])
                self._screened_for = self._search_terms
            case "unfit":
                self.refusals.append(event)
            case "profile":
                self.profiles.append(convert(event["profile"], Analysis))
            case "advice":
                self.adviser_calls = event["calls"]
            case "pick":
                pick = convert(event["pick"], Pick)
                self.iterations.append(Iteration(len(self.iterations) + 1, pick, self.best))
            case "pair":
                runs = self.runs.get(event["control"], NOT_RUN), self.runs[event["candidate"]]
                self.pairs[event["trial"]].append(Pair(*runs, convert(event["void"], Void | None)))
            case "verdict":
                self.iterations[-1].outcome = convert(event["outcome"], Outcome)
            case "close":
                self.iterations[-1].is_closed = True
            case "skip":
                self.skipped[event["lever"]] = event["reason"]
            case "bad_node":
                self.bad_nodes[event["host"]] = event["reason"]
            case "stop":
                self.stop = convert(event["stop"], Stop)

    @property
    def rule(self) -> Rule:
        """The rule in force: a workload that does not count its samples is judged on steps."""
        rule, first = self.setup.rule, self.first_run
        if rule.metric == "samples_per_s" and first and not first.speed(rule.metric):
            return replace(rule, metric="step_time_s")
        return rule

    @property
    def stack(self) -> Stack:
        return self.first_run.stack if self.first_run else Stack()

    @property
    def best(self) -> Configuration:
        return Configuration(tuple(step.lever for step in self.iterations if step.is_accepted))

    @property
    def unfinished(self) -> Iteration | None:
        return next((step for step in self.iterations[-1:] if not step.is_closed), None)

    @property
    def untried(self) -> list[Lever]:
        tried = {step.lever.id for step in self.iterations}
        return [lever for lever in [*self.finalists, *self.setup.catalog] if lever.id not in tried]

    @property
    def needs_screening(self) -> bool:
        return bool(self.setup.search) and self._screened_for != self._search_terms

    @property
    def _search_terms(self) -> object:
        return self.setup.search, self.setup.budget.search_runs

    def timed_runs(self, configuration: Configuration) -> list[Measurement]:
        """Return the runs of a configuration that succeeded without the profiler."""
        ids = configuration.ids
        return [run for run in self.runs.values() if run.levers == ids and run.state == "timed"]

    @property
    def facts(self) -> dict[str, Any] | None:
        """What the best configuration's job was last seen to have."""
        return next((run.facts for run in reversed(self.timed_runs(self.best))), None)

    @property
    def longest_run_s(self) -> float:
        """The longest that a timed run of the original or of the best has taken; 0 if unknown."""
        runs = self.timed_runs(Configuration()) + self.timed_runs(self.best)
        return max((run.seconds or 0 for run in runs), default=0)

    @property
    def hours_a_run(self) -> float:
        """The node-hours of a typical run that succeeds."""
        costs = [run.node_hours for run in self.runs.values() if not (run.crash or run.mishap)]
        return sum(costs) / len(costs) if costs else 0.0

    def profile_of(self, configuration: Configuration) -> Analysis | None:
        return next((p for p in self.profiles if p.levers == configuration.ids), None)

    def trial_of(self, step: Iteration) -> Trial:
        return Trial(
            step.name,
            step.control,
            step.candidate,
            self.rule,
            self.pairs[step.name],
            is_diagnostic=step.lever.diagnostic,
            originals=self.timed_runs(Configuration()) if step.control.levers else [],
        )
