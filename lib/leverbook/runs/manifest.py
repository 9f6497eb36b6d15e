"""A run's manifest: what was asked for, and what became of the job."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import msgspec

from leverbook.errors import InputError
from leverbook.files import plain, write_json
from leverbook.runs.failure import Failure

FORMAT = 1
MANIFEST = "manifest.json"
UNFINISHED = "UNFINISHED"
RUN_FOLDERS = ("logs", "ranks", "stacks", "telemetry", "traces", "work")


@dataclass(frozen=True)
class WorkloadRecord:
    """The workload as it was run: its placeholders filled in and its secrets hidden."""

    path: str
    name: str
    command: list[str]
    nodes: int = 1
    ranks: int = 1
    settings: dict[str, str | None] = field(default_factory=dict)
    unused_settings: list[str] = field(default_factory=list)
    env: dict[str, str | None] = field(default_factory=dict)
    # The variables that each setting goes into.
    env_from: dict[str, list[str]] = field(default_factory=dict)
    hooks: list[str] = field(default_factory=list)
    samples_per_step: int | float | None = None
    steps_per_epoch: int | float | None = None
    warmup_steps: int = 5
    step: str | None = None
    log_pattern: str | None = None
    traces: str | None = None
    time: str | None = None
    stall_time: str = "30m"
    needs_gpu: bool = False
    partition_mode: str | None = None
    memory_history: bool = False
    # Where the command ran. Without it, in the folder of `path`.
    directory: str | None = None
    once_per: str = "rank"


@dataclass(frozen=True)
class SiteRecord:
    path: str | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    reservation: str | None = None
    constraint: str | None = None
    gpus_per_node: int = 0
    image: str | None = None


@dataclass(frozen=True)
class ProfiledSteps:
    first: int
    last: int
    ranks: list[int]
    stacks: bool = False
    tool: str = "torch"


@dataclass(frozen=True)
class Schedule:
    """Which steps are timed and which are profiled. Steps count from 1, and none is both."""

    timed_after: int
    timed_last: int | None = None
    stop_after: int | None = None
    profile: ProfiledSteps | None = None


@dataclass(frozen=True)
class Manifest(Mapping[str, Any]):
    """What `manifest.json` holds. Indexed by name, it gives a field as that file has it."""

    workload: WorkloadRecord
    schedule: Schedule
    format: int = FORMAT
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    # Of the workload and the site, to know the same run again.
    digest: str = ""
    state: str = UNFINISHED
    submitted: float = field(default_factory=time.time)
    site: SiteRecord = field(default_factory=SiteRecord)
    is_profiled: bool = False
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The rest is known once the run has ended.
    back_end: str = "local"
    jobs: list[dict[str, str | None]] = field(default_factory=list)
    bad_nodes: dict[str, str] = field(default_factory=dict)
    job_id: str | None = None
    nodes: list[str] = field(default_factory=list)
    started: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    failure: Failure | None = None
    versions: dict[str, str | None] = field(default_factory=dict)
    environment: dict[str, str | None] | None = None
    script_traces: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        if name not in self.__dataclass_fields__:
            raise KeyError(name)
        return plain(getattr(self, name))

    def __iter__(self) -> Iterator[str]:
        return (one.name for one in fields(self))

    def __len__(self) -> int:
        return len(fields(self))


def parse_manifest(stored: Mapping[str, Any], source: object) -> Manifest:
    """Check the fields of a stored manifest. `source` names it in errors."""
    try:
        if "state" not in stored:
            raise msgspec.ValidationError("Object missing required field `state`")
        return msgspec.convert(plain(stored), Manifest)
    except msgspec.ValidationError as error:
        cause = str(error).replace("Object missing required field", "it lacks").replace("$.", "")
        raise InputError(
            f"{source}: is damaged ({cause}); restore it, or run the job again into a new folder."
        ) from None


def create_run(folder: Path, manifest: Manifest) -> None:
    """Make a run folder, with the plan that each rank reads as it starts."""
    workload = manifest["workload"]
    for_ranks = {key: workload[key] for key in ("hooks", "needs_gpu", "step", "memory_history")}
    try:
        for name in RUN_FOLDERS:
            (folder / name).mkdir(parents=True, exist_ok=True)
        write_json(folder / "ranks" / "plan.json", manifest["schedule"] | for_ranks)
        write_json(folder / MANIFEST, manifest)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be written ({error.strerror}); choose another."
        ) from None
