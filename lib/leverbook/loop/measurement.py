"""What the loop knows of a run, and what it asks of whatever makes runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from leverbook.loop.levers import Configuration, Lever
from leverbook.loop.stack import Stack

Metric = Literal["samples_per_s", "step_time_s", "energy_per_sample_j"]
FOM_LABELS = {
    "samples_per_s": "samples/s",
    "step_time_s": "step time (s)",
    "epoch_time_s": "epoch time (s)",
    "matrix_tflops": "matrix TFLOP/s a GPU",
    "energy_j": "energy (J)",
    "energy_per_sample_j": "joules a sample",
    "mean_power_w": "mean power (W)",
    "final_loss": "final loss",
}


@dataclass(frozen=True)
class HookChange:
    """What a hook says that it changed, as in `num_workers` to `4` on a `DataLoader`."""

    name: str
    value: str
    subject: str = ""
    # The script's own line that led there.
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Measurement:
    """One run."""

    name: str
    levers: list[str]
    profiled: bool = False
    hosts: list[str] = field(default_factory=list)
    job_id: str | None = None
    node_hours: float = 0.0
    stack: Stack = field(default_factory=Stack)
    foms: dict[str, float | None] = field(default_factory=dict)
    # Why a figure is missing.
    unknown: dict[str, str] = field(default_factory=dict)
    steps: int | None = None
    samples_per_step: float | None = None
    # The workload's `samples_per_step` with its settings filled in.
    samples_formula: str | None = None
    # What the loader was seen to give: its batch, and all ranks' samples for the first step.
    loader_batch: int | None = None
    samples_drawn: int | None = None
    # The share of the timed steps that batches fetched during the warm-up could have fed.
    prefetched_share: float = 0.0
    # Whether it was ended after a set number of steps, and not by its own script.
    cut_short: bool = False
    # Samples seen (steps, without a sample count), and the loss there; None if not finite.
    losses: list[tuple[float, float | None]] = field(default_factory=list)
    # A failure of the workload, and one of anything else. Only the first can be a lever's fault.
    crash: str | None = None
    mishap: str | None = None
    # Whether the mishap is that the machine is not as the workload demands.
    was_refused: bool = False
    # Whether it is that the scheduler would not take a job, which may pass.
    was_turned_away: bool = False
    not_in_effect: list[str] = field(default_factory=list)
    out_of_memory: bool = False
    # From the start of the command to its end.
    seconds: float | None = None
    # What the job was seen to have and use; `targets.py` reads it.
    facts: dict[str, Any] | None = None
    hook_changes: list[HookChange] = field(default_factory=list)
    # The second witness: the samples and tokens really consumed, by a clock that ignores steps.
    consumed_per_s: float | None = None
    tokens_per_s: float | None = None
    # The samples that it counted in a step, whatever the workload states.
    consumed_per_step: float | None = None
    # Whether the workload's samples_per_step is not what was consumed, as when it counts tokens.
    counts_own_unit: bool = False
    # What decides how many steps are counted, and how many samples in each.
    step_rule: str | None = None
    optimizer_calls: float | None = None
    replicas: int | None = None

    @property
    def state(self) -> str:
        if self.mishap or self.crash:
            return "lost" if self.mishap else "crashed"
        return "not_applied" if self.not_in_effect else "profiled" if self.profiled else "timed"

    def speed(self, metric: Metric) -> float | None:
        """Return the metric so that higher is better, or None if the run gave none."""
        value = self.foms.get(metric)
        if not value or self.crash or self.mishap:
            return None
        return value if metric == "samples_per_s" else 1 / value


# The other half of a pair that ended with its first run.
NOT_RUN = Measurement("", [])


@dataclass(frozen=True)
class Claim:
    kind: str
    share: float | None
    verdict: str


@dataclass(frozen=True)
class Advice:
    """One change that the analysis advises, with the share of a step that it would save."""

    pattern: str
    share: float
    title: str
    where: str | None = None
    levers: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Analysis:
    """What the analysis of one profiled run found. Reports are relative to the campaign."""

    run: str
    levers: list[str]
    claims: list[Claim] = field(default_factory=list)
    matrix_tflops: float | None = None
    report: str | None = None
    # The report that compares it with the profile before it.
    comparison: str | None = None
    # Why there are no claims.
    problem: str | None = None
    advice: list[Advice] = field(default_factory=list)
    has_trace: bool = False

    def __str__(self) -> str:
        from leverbook.diagnosis import CLAIM_KINDS

        claims = [
            f"{share:.0%} to {CLAIM_KINDS[kind].phrase if kind in CLAIM_KINDS else kind}"
            for kind, share in self.shares().items()
            if share >= 0.005
        ]
        found = f"The job loses time: {', and '.join(claims)}." if claims else None
        if not (found or self.has_trace):
            found = "The run gave no PyTorch trace, so nothing points at any lever."
        return self.problem or found or "The profile shows no time that could be won back."

    def shares(self, verdict: str = "verified") -> dict[str, float]:
        """Return the time at stake by kind of claim, the largest first."""
        shares: dict[str, float] = {}
        for claim in self.claims:
            if claim.verdict == verdict and claim.share:
                shares[claim.kind] = shares.get(claim.kind, 0) + claim.share
        return dict(sorted(shares.items(), key=lambda item: -item[1]))


class Executor(Protocol):
    """Makes runs. The same name gives the same run, whether it has ended or is under way."""

    # Where the workload's own files are, if it has any.
    workload_folder: Path | None
    # The nodes found broken, each with the reason.
    bad_nodes: dict[str, str]

    def preflight(self) -> None:
        """Raise InputError if no run could succeed."""

    def obstacle(self, lever: Lever, best: Configuration) -> str | None:
        """Say why adding the lever to `best` could not change the job."""

    def sources(self) -> dict[str, str]:
        """Return a digest of each file that the job's code is in."""

    def run(self, name: str, configuration: Configuration, profile: bool) -> Measurement: ...

    def write_winner(self, configuration: Configuration, folder: Path) -> None:
        """Write what runs the configuration without Leverbook."""

    def differences(self, first: Measurement, second: Measurement) -> list[str]:
        """Say how the platforms of two runs differ."""

    def analyze(self, run: Measurement, earlier: Analysis | None) -> Analysis: ...

    def release(self) -> None: ...
