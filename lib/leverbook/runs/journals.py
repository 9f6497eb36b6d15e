"""Read what each rank wrote about itself, and work out the pace of its timed steps."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median
from typing import Any

# After a profile, while its ranks write their traces and the others wait.
SETTLING_STEPS = 1


@dataclass
class Journal:
    rank: int
    events: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))
    # When each step ended, in seconds since the epoch.
    ends: list[float] = field(default_factory=list)
    losses: dict[int, float] = field(default_factory=dict)
    epoch_ends: list[int] = field(default_factory=list)
    script_profiles: list[list[Any]] = field(default_factory=list)

    def last(self, event: str) -> dict[str, Any]:
        return self.events[event][-1] if self.events[event] else {}

    def seconds(self, steps: Sequence[int]) -> float:
        """Return how long consecutive steps took, by the host's clock."""
        return self.ends[steps[-1] - 1] - self.ends[steps[0] - 2]

    @property
    def seen(self) -> dict[str, Any]:
        """What the training process saw, or failing that, what the command was given."""
        return self.last("training") or self.last("launched")


@dataclass(frozen=True)
class Timing:
    steps: list[int]
    step_time_s: float
    window: tuple[float, float]


def read_journals(folder: Path) -> list[Journal]:
    paths = [path for path in (folder / "ranks").glob("*.jsonl") if path.stem.isdigit()]
    return [_read(path) for path in sorted(paths, key=lambda path: int(path.stem))]


def _read(path: Path) -> Journal:
    journal = Journal(int(path.stem))
    with path.open("rb") as file:
        for line in file:
            try:
                event = json.loads(line)
            except ValueError:
                # A rank that is killed leaves half a line.
                continue
            if event["event"] == "training" and journal.ends:
                # A second process trained under this rank; its count starts anew.
                journal.ends, journal.losses, journal.epoch_ends = [], {}, []
            if event["event"] != "steps":
                journal.events[event["event"]].append(event)
                continue
            if event["first"] == len(journal.ends) + 1:
                journal.ends += event["ends"]
            for step, loss in event["losses"]:
                journal.losses[step] = journal.losses.get(step, 0.0) + loss
            journal.epoch_ends += event["epoch_ends"]
            journal.script_profiles = event["script_profiles"]
    return journal


def profiled_steps(journals: Sequence[Journal], schedule: Mapping[str, Any]) -> set[int]:
    """Return the steps in which a profiler, ours or the script's, worked on any rank."""
    done = max((len(journal.ends) for journal in journals), default=0)
    spans = [span for journal in journals for span in journal.script_profiles]
    if ours := schedule["profile"]:
        spans.append([ours["first"] - 1, ours["last"]])
    return {step for first, last in spans for step in range(first, min(last or done, done) + 1)}


def time_steps(
    journals: Sequence[Journal], schedule: Mapping[str, Any], warmup_steps: int
) -> Timing | None:
    """Return the slowest rank's pace over the timed steps that every rank finished."""
    trainers = [journal for journal in journals if journal.ends]
    if not trainers:
        return None
    done = min(len(journal.ends) for journal in trainers)
    # A run of unknown length may end before a late profile, or soon after it.
    after = schedule["timed_after"] if schedule["timed_last"] else max(1, warmup_steps)
    window = range(after + 1, min(done, schedule["timed_last"] or done) + 1)
    profiled = profiled_steps(trainers, schedule)
    disturbed = {step + after for step in profiled for after in range(SETTLING_STEPS + 1)}
    # One unbroken stretch, so that telemetry can cover exactly the same steps.
    stretches = groupby(window, key=disturbed.__contains__)
    clean = [list(stretch) for is_disturbed, stretch in stretches if not is_disturbed]
    if not (steps := max(clean, key=len, default=[])):
        return None

    def seconds(journal: Journal) -> float:
        on_device = journal.last("end").get("device_seconds")
        if on_device and (steps[0], steps[-1]) == (schedule["timed_after"] + 1, len(journal.ends)):
            return on_device
        return journal.seconds(steps)

    start = min(journal.ends[steps[0] - 2] for journal in trainers)
    end = max(journal.ends[steps[-1] - 1] for journal in trainers)
    return Timing(steps, max(map(seconds, trainers)) / len(steps), (start, end))


def steps_per_epoch(journals: Sequence[Journal]) -> float | None:
    """Return the steps between starts of the training loader, if it was started again."""
    ends = next((journal.epoch_ends for journal in journals if journal.epoch_ends), [])
    lengths = [after - before for before, after in pairwise([0, *ends]) if after > before]
    return median(lengths) if lengths else None
