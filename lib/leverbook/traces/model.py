"""A trace in memory."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

NS_PER_MS = 1e6
# The classes of GPU work, named as the claims about them are.
WORK_KINDS = ("compute", "communication", "transfer")


@dataclass(frozen=True)
class Inputs:
    """What the profiler recorded of an op's arguments: three JSON lists, joined by NULs."""

    raw: bytes

    @cached_property
    def _lists(self) -> list[list[Any]]:
        lists = []
        for text in self.raw.split(b"\0"):
            try:
                value = json.loads(text.decode(errors="replace"))
            except (ValueError, RecursionError):
                value = None
            lists.append(value if isinstance(value, list) else [])
        return lists

    @property
    def dims(self) -> list[Any]:
        return self._lists[0]

    @property
    def types(self) -> list[Any]:
        return self._lists[1]

    @property
    def values(self) -> list[Any]:
        return self._lists[2]

    @property
    def has_values(self) -> bool:
        """Whether the arguments that are not tensors were recorded, as from PyTorch 2.1 on."""
        return not self.raw.endswith(b"null")

    @cached_property
    def shape(self) -> str:
        """The tensors' sizes as people write them: `8944×1024, 1024×2816`."""
        parts = []
        for dims in self.dims:
            if isinstance(dims, list) and dims:
                is_list = isinstance(dims[0], list)
                parts.append(f"{len(dims)} tensors" if is_list else "×".join(map(str, dims)))
        return ", ".join(parts)


@dataclass(frozen=True)
class Device:
    name: str | None = None
    compute_units: int | None = None
    memory_bytes: int | None = None


@dataclass(frozen=True)
class Source:
    """Which profiler made a recording, and what the recording can show."""

    profiler: str = "PyTorch"
    # What the job was written in: PyTorch, JAX, or None where the recording does not show it.
    framework: str | None = field(default="PyTorch", kw_only=True)
    # Which of the file's GPUs this is; None where the file is read as a whole.
    gpu_id: str | None = None
    # The steps were found from the repetition of kernels, and not from markers.
    inferred_steps: bool = False
    # What is absent (launches, ops, shapes, loader, stacks, steps), and how to record it.
    lacks: dict[str, str] = field(default_factory=dict)
    # The rest is for profilers other than PyTorch's: the file's form, what to do if events were
    # lost, and each step's start and end on the file's own clock, with its thread.
    file_format: str | None = None
    record_again: str | None = None
    steps: list[list[int]] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Replayed:
    """What a graph's capture says of each GPU event: a position in `sites` or -1, and its call."""

    site: np.ndarray
    call: np.ndarray
    sites: list[Any]


@dataclass
class Trace:
    """One rank's recording. Times are integer nanoseconds after `origin_ns`.

    `gpu` has a row for every kernel, copy and fill, by start. Its `launch` is a row of `calls`
    and its `op` a row of `ops`, or -1. The host's tables are sorted by thread, then start.
    """

    path: Path
    declared_rank: int | None
    world_size: int | None
    host_name: str | None
    device: Device
    is_synthetic: bool
    origin_ns: int
    gpu: pd.DataFrame = field(repr=False)
    calls: pd.DataFrame = field(repr=False)
    ops: pd.DataFrame = field(repr=False)
    annotations: pd.DataFrame = field(repr=False)
    frames: pd.DataFrame = field(repr=False)
    allocations: pd.DataFrame = field(repr=False)
    # What the `inputs`, `stack` and `collective` columns point into.
    inputs: list[Inputs] = field(repr=False)
    stacks: list[str] = field(repr=False)
    collectives: list[tuple[Any, ...] | None] = field(repr=False)
    warnings: list[str] = field(default_factory=list)
    # Why this trace cannot carry a verdict, if it cannot.
    withheld: str | None = None
    # GPU work that the host launched after this time was not recorded.
    recorded_until_ns: int | None = None
    source: Source = field(default_factory=Source)
    # Hardware counters: their `total`, `calls` and `kernel_ns` by `kernel` and `counter`.
    measured: pd.DataFrame | None = field(default=None, repr=False)
    replayed: Replayed | None = field(default=None, repr=False)

    @property
    def rank(self) -> int:
        return self.declared_rank or 0


def named(events: pd.DataFrame, pattern: str) -> np.ndarray:
    """Mark the events whose name holds a match of `pattern`."""
    names = events["name"].array
    search = re.compile(pattern).search
    matches = np.array([search(name) is not None for name in names.categories], bool)
    return matches[names.codes]


def names_at(events: pd.DataFrame, rows: np.ndarray, absent: str = "") -> np.ndarray:
    """Return the names of the given rows, with `absent` for -1."""
    names = events["name"].array
    return np.append(names.categories.to_numpy(object), absent)[pick(names.codes, rows)]


def pick(values: Any, rows: Any, absent: int = -1) -> np.ndarray:
    """Index by rows in which -1 stands for none."""
    return np.append(np.asarray(values), absent)[rows]


def groups_of(*keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the combinations of whole numbers from -1 up, and give each one's first row."""
    group, room = np.zeros(len(keys[0]), np.int64), 1
    for key in keys:
        size = int(key.max(initial=0)) + 2
        if room * size >= 2**62:
            group, room = pd.factorize(group)[0], len(group)
        group, room = group * size + key + 1, room * size
    group = pd.factorize(group)[0]
    # Groups are numbered as they first appear.
    return group, np.flatnonzero(np.diff(np.maximum.accumulate(group), prepend=-1))


def is_kind(events: pd.DataFrame, kind: str) -> np.ndarray:
    kinds = events["kind"].array
    return kinds.codes == kinds.categories.get_loc(kind)
