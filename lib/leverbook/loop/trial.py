"""One comparison of two configurations: its pairs of runs, and what they show."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from leverbook.errors import InputError
from leverbook.loop.decision import MAX_PAIRS, MIN_GAIN, Decision, check_rule, confirm, decide
from leverbook.loop.guards import (
    LossCheck,
    check_loss,
    gain_not_in_samples,
    has_diverged,
    less_work,
    loss_is_missing,
    miscounted,
    overstated,
    pair_not_in_samples,
)
from leverbook.loop.levers import Configuration
from leverbook.loop.measurement import FOM_LABELS, Measurement, Metric
from leverbook.schema import convert

Verdict = Literal["accept", "reject", "inconclusive", "failed", "not_applied", "void", "diagnostic"]
MAX_VOID_PAIRS = 3


@dataclass(frozen=True)
class Rule:
    """What counts as a gain. It is fixed for a campaign once its first run has passed."""

    metric: Metric = "samples_per_s"
    min_gain: float = MIN_GAIN
    max_pairs: int = MAX_PAIRS
    loss_tolerance: float = 0.1

    def __post_init__(self) -> None:
        object.__setattr__(self, "metric", convert(self.metric, Metric, "The rule", "metric"))
        check_rule(self.min_gain, self.max_pairs)
        if self.loss_tolerance < 0:
            raise InputError("loss_tolerance is negative; give a fraction, such as 0.1 for 10%.")


@dataclass(frozen=True)
class Void:
    """Why a pair does not count."""

    cause: Literal["control", "nodes", "platform", "crash"]
    reason: str


@dataclass(frozen=True)
class Pair:
    control: Measurement
    candidate: Measurement
    void: Void | None = None

    def gain(self, metric: Metric) -> float | None:
        """Return the candidate's speed over the control's, if both runs are measurements."""
        before, after = self.control.speed(metric), self.candidate.speed(metric)
        return after / before if before and after and not self.candidate.not_in_effect else None


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reason: str
    # None when the timings say nothing: after a crash, or when the work was not the same.
    decision: Decision | None = None
    loss: LossCheck = field(default_factory=LossCheck)


@dataclass(frozen=True)
class Trial:
    """A comparison, finished or not. `pairs` is the ledger's own list, and grows with it."""

    name: str
    control: Configuration
    candidate: Configuration
    rule: Rule
    pairs: list[Pair]
    # A number of pairs settled beforehand, in place of the sequential rule.
    planned_pairs: int | None = None
    is_diagnostic: bool = False
    is_final: bool = False
    # Runs of the workload as written, where the control has levers. Loss is held against both.
    originals: list[Measurement] = field(default_factory=list)

    @property
    def leaves_out(self) -> bool:
        """Whether the control lacks a lever on which its other levers may depend."""
        return self.is_final and bool(self.control.levers)

    @property
    def counted(self) -> list[Pair]:
        return [pair for pair in self.pairs if not pair.void]

    @property
    def gains(self) -> list[float]:
        """The candidate's speed over the control's, in each pair that counts and has both."""
        return [gain for pair in self.counted if (gain := pair.gain(self.rule.metric))]

    @property
    def decision(self) -> Decision:
        after = self.gains
        before = [1.0] * len(after)
        if self.planned_pairs:
            return confirm(before, after, self.planned_pairs, self.rule.max_pairs)
        return decide(before, after, min_gain=self.rule.min_gain, max_pairs=self.rule.max_pairs)

    @property
    def outcome(self) -> Outcome | None:
        """The verdict, or None while another pair is needed."""
        return self.check() or self.decide()

    def check(self) -> Outcome | None:
        """Return the verdict that a failed guard forces, whatever the timings say."""
        counted = self.counted
        # A flaw ends a trial, so only the latest pair can have one.
        if counted and (flaw := forced_verdict(counted[-1], self.rule.metric)):
            return flaw
        voids = [p.void.reason for p in self.pairs if p.void and p.void.cause == "platform"]
        if len(voids) >= MAX_VOID_PAIRS:
            return Outcome("void", f"{len(voids)} pairs were void. {voids[-1]}")
        needed = [p for p in self.pairs if p.control.crash and not p.candidate.crash]
        if self.leaves_out and len(needed) == MAX_VOID_PAIRS - 1:
            return Outcome("accept", f"The others fail without it. {needed[-1].control.crash}")
        last = counted[-1] if counted and not self.is_diagnostic else None
        if last and has_diverged(last.control, last.candidate):
            return Outcome("reject", "The training diverged.", loss=LossCheck("worse"))
        return None

    def decide(self) -> Outcome | None:
        """Return the verdict of the timings and the loss, or None while they need another pair."""
        runs = [(pair.control, pair.candidate) for pair in self.counted]
        decision = self.decision
        if decision.verdict == "continue":
            return None
        loss = check_loss(runs, self.rule.loss_tolerance)
        if self.is_diagnostic:
            return Outcome("diagnostic", self._explain(decision), decision, loss)
        if loss.status == "worse":
            return Outcome("reject", "It harms the loss, whatever its speed.", decision, loss)
        if decision.verdict == "accept":
            if doubt := gain_not_in_samples(runs, self.rule.metric) or overstated(runs):
                return Outcome("not_applied", doubt)
            against = list(zip(self.originals, (run for _, run in runs), strict=False))
            if (total := check_loss(against, self.rule.loss_tolerance)).status == "worse":
                reason = "With the levers before it, it harms the loss against the original's."
                return Outcome("reject", reason, decision, total)
        is_in_doubt = decision.verdict == "accept" and loss.status == "unclear"
        if is_in_doubt and decision.pairs < self.rule.max_pairs:
            return None
        return Outcome(decision.verdict, self._explain(decision), decision, loss)

    def _explain(self, decision: Decision) -> str:
        assert decision.low and decision.high and decision.detectable
        measured = f"Measured {format_interval(decision)} in {decision.pairs} pairs"
        if decision.verdict == "accept":
            return f"{measured}: a gain beyond noise."
        if decision.high < 1:
            return (
                f"{measured}: {'worse beyond noise' if decision.is_slower else 'probably worse'}."
            )
        if decision.verdict == "reject":
            return f"{measured}: a gain of {self.rule.min_gain * 100:g}% is ruled out."
        visible = format_ratio(max(decision.detectable, 1 + self.rule.min_gain))
        return (
            f"{measured}: undecided. With runs that vary by {decision.spread:.1%}, "
            f"a gain of {visible} or more would probably have shown."
        )


def forced_verdict(pair: Pair, metric: Metric) -> Outcome | None:
    """Return the verdict that one pair forces, if its candidate failed or broke a guard."""
    run = pair.candidate
    if run.crash:
        return Outcome("failed", f"It failed where the run beside it did not. {run.crash}")
    if run.not_in_effect:
        return Outcome("not_applied", f"It did not take effect. {run.not_in_effect[0]}")
    if mismatch := miscounted(pair.control, run):
        return Outcome("not_applied", mismatch)
    if shortfall := less_work(pair.control, run, metric):
        return Outcome("reject", f"It did less work, which is no gain. {shortfall}")
    if not run.speed(metric):
        return Outcome("not_applied", no_figure(run, metric))
    if doubt := loss_is_missing(pair.control, run) or pair_not_in_samples(
        pair.control, run, metric
    ):
        return Outcome("not_applied", doubt)
    return None


def no_figure(run: Measurement, metric: Metric) -> str:
    """Say that a run lacks the metric, and why."""
    return f"The run gave no {FOM_LABELS[metric]}. {run.unknown.get(metric, '')}".strip()


def format_ratio(ratio: float, as_factor: bool = False) -> str:
    """Write a speed-up as a percentage, or as a factor when it is large."""
    return f"{ratio:.2f}×" if as_factor or ratio >= 1.5 else f"{ratio - 1:+.1%}"


def format_interval(decision: Decision, label: str = "") -> str:
    """Write a decision's estimate and bounds in one unit."""
    assert decision.estimate and decision.low and decision.high
    estimate, low, high = (
        format_ratio(ratio, as_factor=decision.high >= 1.5)
        for ratio in (decision.estimate, decision.low, decision.high)
    )
    return f"{estimate} ({label}{low} to {high})"
