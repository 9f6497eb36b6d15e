"""A made-up machine with known answers: the notebooks' sample, and the test of the method."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from leverbook.loop.campaign import Campaign
from leverbook.loop.history import History, Setup
from leverbook.loop.ledger import Event
from leverbook.loop.levers import Configuration, Lever
from leverbook.loop.measurement import Analysis, Claim, Executor, Measurement
from leverbook.loop.pairs import EventLog, Runner
from leverbook.loop.stack import Stack

_STEPS, _SAMPLES_PER_STEP, _STEP_TIME_S, _POWER_W = 40, 256, 0.5, 4800


@dataclass
class SimulatedExecutor:
    """Runs whose speed is the product of their levers' true speed-ups, times log-normal noise."""

    speedups: dict[str, float] = field(default_factory=dict)
    crashing: frozenset[str] = frozenset()
    # The share of the original's time that each kind of claim has.
    shares: dict[str, float] = field(default_factory=dict)
    spread: float = 0.02
    # The machine's speed swings by this fraction over some dozens of runs.
    drift: float = 0.0
    # How often a run is slowed, by 10% to 40%.
    outlier_rate: float = 0.0
    # The true speed-up of some settings, or None where they run out of memory.
    surface: Callable[[dict[str, str | None]], float | None] = lambda _: 1.0
    seed: int = 0
    runs_made: int = 0
    workload_folder: Path | None = None
    bad_nodes: dict[str, str] = field(default_factory=dict)
    _saved: dict[str, dict[str, float]] = field(default_factory=dict)

    def preflight(self) -> None:
        pass

    def obstacle(self, lever: Lever, best: Configuration) -> str | None:
        return None

    def sources(self) -> dict[str, str]:
        return {}

    def write_winner(self, configuration: Configuration, folder: Path) -> None:
        pass

    def run(self, name: str, configuration: Configuration, profile: bool) -> Measurement:
        self.runs_made += 1
        known: dict[str, Any] = {"name": name, "levers": configuration.ids, "profiled": profile}
        known |= {"hosts": ["simulated"], "stack": Stack(gpu="simulated GPU", nodes="1")}
        speedup = self.surface(configuration.settings)
        if not speedup or self.crashing & set(configuration.ids):
            crash = "It ran out of memory."
            return Measurement(**known, node_hours=0.001, crash=crash, out_of_memory=True)
        chance = random.Random(f"{self.seed} {name}")
        step_time_s = _STEP_TIME_S * self._time_left(name, configuration) / self._luck(chance)
        step_time_s /= speedup
        losses = [
            (float(step * _SAMPLES_PER_STEP), chance.gauss(1, 0.01) * 4 / math.sqrt(step))
            for step in range(8, _STEPS + 1, 8)
        ]
        power_w = _POWER_W * (_STEP_TIME_S / step_time_s) ** 0.3
        return Measurement(
            **known,
            node_hours=_STEPS * step_time_s / 3600,
            foms={
                "samples_per_s": _SAMPLES_PER_STEP / step_time_s,
                "step_time_s": step_time_s,
                "epoch_time_s": _STEPS * step_time_s,
                "energy_j": power_w * _STEPS * step_time_s,
                "energy_per_sample_j": power_w * step_time_s / _SAMPLES_PER_STEP,
                "mean_power_w": power_w,
                "final_loss": losses[-1][1],
            },
            steps=_STEPS,
            samples_per_step=_SAMPLES_PER_STEP,
            losses=list(losses),
        )

    def differences(self, first: Measurement, second: Measurement) -> list[str]:
        return []

    def analyze(self, run: Measurement, earlier: Analysis | None) -> Analysis:
        saved = self._saved.get(run.name, {})
        left = 1 - sum(saved.values())
        claims = [
            Claim(kind, max(0, share - saved.get(kind, 0)) / left, "verified")
            for kind, share in self.shares.items()
        ]
        return Analysis(run.name, run.levers, claims)

    def release(self) -> None:
        pass

    def _time_left(self, name: str, configuration: Configuration) -> float:
        left, saved = 1.0, self._saved.setdefault(name, {})
        for lever in configuration.in_force:
            gain = left * (1 - 1 / self.speedups.get(lever.id, 1))
            kind = next(iter(lever.helps), "")
            saved[kind] = saved.get(kind, 0) + gain
            left -= gain
        return left

    def _luck(self, chance: random.Random) -> float:
        swing = self.drift * math.sin(self.runs_made / 8 + self.seed)
        outlier = chance.uniform(0.6, 0.9) if chance.random() < self.outlier_rate else 1
        return math.exp(chance.gauss(swing, self.spread)) * outlier


class MemoryLedger:
    """A ledger for campaigns that nobody will resume."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def append(self, kind: str, message: str, /, **fields: Any) -> Event:
        self.events.append({"event": kind, **fields})
        return self.events[-1]

    def stop_requested(self) -> bool:
        return False

    def close(self) -> None:
        pass


def simulate_campaign(
    setup: Setup,
    executor: Executor,
    ledger: EventLog | None = None,
    folder: Path = Path(),
    listen: Callable[[History, str, str], None] = lambda *_: None,
) -> Campaign:
    """Run a whole campaign in this process, in the order of the two notebooks."""
    runner = Runner(ledger or MemoryLedger(), lambda _: executor, listen)
    runner.record("start", "A simulated campaign.", setup=setup)
    campaign = Campaign(folder, runner)
    history = campaign.history
    campaign.check_workload()
    campaign.profile(history.best)
    while campaign.begin():
        while trial := campaign.undecided_trial():
            campaign.measure_pair(trial)
        campaign.profile(history.best)
        campaign.end_iteration()
    # The story is a new process, which has not been halted.
    runner.is_halted = False
    while check := campaign.next_check():
        campaign.measure_pair(check)
    return campaign


_SAMPLE_LEVERS = [
    Lever("workers_8", "Load in 8 processes.", {"workers": "8"}, helps=["dataloader"]),
    Lever("fused_adam", "Fuse the optimizer's kernels.", {"fused": "1"}, helps=["host_dispatch"]),
    Lever("batch_512", "Double the batch.", {"batch": "512"}, helps=["host_dispatch"], risk="high"),
    Lever("channels_112", env={"NCCL_MIN_NCHANNELS": "112"}, helps=["communication"]),
    Lever("high_priority", env={"TORCH_NCCL_HIGH_PRIORITY": "1"}, helps=["communication"]),
    Lever("compile", settings={"compile": "1"}, status="blocked", evidence="It does not trace."),
]
SAMPLE = Setup(catalog=_SAMPLE_LEVERS)


def sample_executor(history: History) -> SimulatedExecutor:
    """Return the machine of the notebooks' sample."""
    return SimulatedExecutor(
        speedups={"workers_8": 1.55, "fused_adam": 1.07, "channels_112": 0.91},
        crashing=frozenset({"batch_512"}),
        shares={"dataloader": 0.38, "communication": 0.09, "host_dispatch": 0.07},
        spread=0.012,
        drift=0.02,
        runs_made=len(history.runs),
    )
