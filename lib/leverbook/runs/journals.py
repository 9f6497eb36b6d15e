"""Read what each rank wrote about itself, and work out the pace of its timed steps."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import msgspec

from leverbook.errors import InputError

# After a profile, while its ranks write their traces and the others wait.
SETTLING_STEPS = 1
MAX_JOURNAL_BYTES = 2**30
# Of the rules that find steps, the optimizer's and the frameworks'. Those below it are fall-backs.
TRAINING_LEVEL = 3

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]


class Batch(NamedTuple):
    """A batch that a loader gave for a step. Times are in seconds since the epoch."""

    time: _Amount
    step: _Count
    samples: _Count
    tokens: _Count


class ModelInput(NamedTuple):
    """What the model was given in a step."""

    time: _Amount
    step: _Count
    samples: _Count
    tokens: _Count
    # Over all the models' calls, the samples that were shaped like the loader's.
    samples_of_batch: _Count


class _Steps(msgspec.Struct):
    first: _Count
    ends: list[_Amount]
    losses: list[tuple[_Count, float]]
    epoch_ends: list[_Count]
    script_profiles: list[tuple[_Count, _Count | None]]
    batches: list[Batch] = []
    inputs: list[ModelInput] = []
    pauses: list[tuple[_Count, str, _Amount]] = []
    peak_bytes: _Amount = 0
    optimizer_calls: _Count | None = None


class _Training(msgspec.Struct):
    world_size: _Count
    hooks: list[str] = []
    env: dict[str, str | None] = {}
    observed: dict[str, Any] = {}
    rule: str = ""
    level: _Count = 0
    replicas: _Count | None = None
    gpu: _Count | None = None


class _End(msgspec.Struct):
    device_seconds: _Amount | None = None


class _Parts(msgspec.Struct):
    steps: Annotated[int, msgspec.Meta(ge=1, le=2**53)]
    # The part of the step, the module and its class, and seconds.
    parts: list[tuple[str, str | None, str | None, float]]
    # The line, its function, the part of the step, and seconds.
    lines: list[tuple[str, str, str, float]]


class _Reason(msgspec.Struct):
    reason: str


class _Failure(msgspec.Struct):
    cause: str
    detail: str


class _Hook(msgspec.Struct):
    path: str


class _Event(msgspec.Struct):
    event: str
    pid: int | None = None


_SHAPES: dict[str, type] = {
    "steps": _Steps,
    "training": _Training,
    "end": _End,
    "parts": _Parts,
    "no_trace": _Reason,
    "no_step": _Reason,
    "failure": _Failure,
    "hook": _Hook,
}
_OF_ONE_PROCESS = ("training", "end", "parts", "no_trace")


@dataclass
class Journal:
    rank: int
    events: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))
    # When each step ended, in seconds since the epoch.
    ends: list[float] = field(default_factory=list)
    losses: dict[int, float] = field(default_factory=dict)
    epoch_ends: list[int] = field(default_factory=list)
    script_profiles: list[list[Any]] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    inputs: list[ModelInput] = field(default_factory=list)
    # For each cause, such as "checkpoint", the seconds that it took in each step.
    pauses: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    peak_bytes: float = 0
    optimizer_calls: int | None = None
    # Other processes that took steps of the same kind under this rank, before or after.
    other_processes: int = 0

    def last(self, event: str) -> dict[str, Any]:
        return self.events[event][-1] if self.events[event] else {}

    def seconds(self, steps: Sequence[int]) -> float:
        """Return how long consecutive steps took, by the host's clock."""
        return self.ends[steps[-1] - 1] - self.ends[steps[0] - 2]

    @property
    def seen(self) -> dict[str, Any]:
        """What the training process saw, or failing that, what the command was given."""
        return self.last("training") or self.last("launched")

    @property
    def level(self) -> int:
        return self.last("training").get("level", TRAINING_LEVEL)

    @property
    def world_size(self) -> int:
        return self.last("training").get("world_size", 0)

    def add_steps(self, steps: _Steps) -> None:
        if steps.first == len(self.ends) + 1:
            self.ends += steps.ends
        for step, loss in steps.losses:
            self.losses[step] = self.losses.get(step, 0.0) + loss
        for step, cause, seconds in steps.pauses:
            self.pauses[cause][step] = seconds
        self.epoch_ends += steps.epoch_ends
        self.batches += steps.batches
        self.inputs += steps.inputs
        self.script_profiles = [list(span) for span in steps.script_profiles]
        self.peak_bytes, self.optimizer_calls = steps.peak_bytes, steps.optimizer_calls


@dataclass(frozen=True)
class Timing:
    steps: list[int]
    step_time_s: float
    window: tuple[float, float]


def read_journals(folder: Path) -> list[Journal]:
    """Return a journal for each rank, with the steps of the job's main work.

    A command may run several programs: one that prepares data, then the training, then a test.
    The main one is that with the most steps by the highest rule.
    """
    paths = [path for path in (folder / "ranks").glob("*.jsonl") if path.stem.isdecimal()]
    files = [_read(path) for path in sorted(paths, key=lambda path: int(path.stem))]
    stepping = [process for _, processes in files for process in processes if process.ends]
    main = max(stepping, key=lambda one: (one.level, len(one.ends), one.ends[0]), default=None)
    journals, beside = [], []
    for common, processes in files:
        alike = [one for one in processes if main and one.ends and one.level == main.level]
        # Without steps, the last process may still tell why it has none.
        journal = common if main or not processes else processes[-1]
        if main and (peers := [one for one in alike if one.world_size == main.world_size]):
            journal = min(peers, key=lambda one: abs(one.ends[0] - main.ends[0]))
            # Processes that run side by side and share no group, as mp.spawn starts them.
            if main.world_size == 1:
                beside += [one for one in peers if one is not journal and _overlap(one, journal)]
            journal.other_processes = (
                len(alike) - 1 - sum(one.rank == common.rank for one in beside)
            )
        for name, events in common.events.items():
            journal.events.setdefault(name, events)
        journals.append(journal)
    for journal in beside:
        journal.rank = journals[-1].rank + 1
        journals.append(journal)
    return journals


def _overlap(one: Journal, other: Journal) -> bool:
    return one.ends[0] < other.ends[-1] and other.ends[0] < one.ends[-1]


def _read(path: Path) -> tuple[Journal, list[Journal]]:
    """Return the events of the rank as a whole, and a journal for each process that took steps."""
    common = Journal(int(path.stem))
    by_pid: dict[int | None, Journal] = {}
    for event, checked in _events(path):
        name, pid = event["event"], event.get("pid")
        if name == "training":
            # A process starts its count anew when a higher rule finds its steps.
            by_pid[pid] = Journal(common.rank)
        if name == "steps":
            by_pid.setdefault(pid, Journal(common.rank)).add_steps(checked)
        else:
            (by_pid.get(pid, common) if name in _OF_ONE_PROCESS else common).events[name] += [event]
    return common, list(by_pid.values())


def _events(path: Path) -> Iterator[tuple[dict[str, Any], Any]]:
    if path.stat().st_size > MAX_JOURNAL_BYTES:
        raise InputError(
            f"{path}: is over {MAX_JOURNAL_BYTES >> 20:,} MiB; time fewer steps, with `steps`."
        )
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                event = json.loads(line)
            except (ValueError, RecursionError):
                # A rank that is killed leaves half a line.
                continue
            try:
                shape = _SHAPES.get(msgspec.convert(event, _Event).event, _Event)
                yield event, msgspec.convert(event, shape)
            except (msgspec.ValidationError, OverflowError) as error:
                raise InputError(
                    f"{path}, line {number}: is damaged ({str(error).replace('$.', '')}); "
                    "remove that line, or run the job again."
                ) from None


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
    slowest = max(map(seconds, trainers))
    return Timing(steps, slowest / len(steps), (start, end)) if slowest > 0 else None


def steps_per_epoch(journals: Sequence[Journal]) -> float | None:
    """Return the steps between starts of the training loader, if it was started again."""
    ends = next((journal.epoch_ends for journal in journals if journal.epoch_ends), [])
    lengths = [after - before for before, after in pairwise([0, *ends]) if after > before]
    return median(lengths) if lengths else None
