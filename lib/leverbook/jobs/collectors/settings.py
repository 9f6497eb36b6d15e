"""The `telemetry` key of a site file."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from leverbook.errors import InputError

SHORTEST_INTERVAL_S = 0.01
# How many counters the shader block of a CDNA GPU takes at once, as rocprofiler-compute has it.
SQ_COUNTERS_AT_ONCE = 8


@dataclass(frozen=True)
class TelemetrySettings:
    collector: Literal["auto", "omnistat", "sampler", "none"] = "auto"
    interval_s: float = 1.0
    omnistat: str | None = None
    victoria_metrics: str | None = None
    # Not Omnistat's 8001, which a site's own exporter may hold.
    port: int = 8101
    rocm_path: str = "/opt/rocm"
    # One set of counter names, or a list of sets.
    counters: list[str | list[str]] = field(default_factory=list)
    counter_mode: Literal["constant", "gpu-id", "periodic"] | None = None
    kernel_trace: bool = False
    kernel_trace_library: str | None = None

    @property
    def counter_sets(self) -> list[list[str]]:
        names = [item for item in self.counters if isinstance(item, str)]
        sets = [item for item in self.counters if isinstance(item, list)]
        return [counters for counters in [names, *sets] if counters]

    @property
    def mode(self) -> str:
        return self.counter_mode or ("gpu-id" if len(self.counter_sets) > 1 else "constant")

    @property
    def needs_omnistat(self) -> bool:
        return bool(self.counter_sets or self.kernel_trace)

    @property
    def asks_for_omnistat(self) -> bool:
        return self.collector == "omnistat" or bool(self.omnistat) or self.needs_omnistat

    def check(self, source: str) -> None:
        """Refuse settings that would cost a job and give no data; `source` names their file."""
        if problem := self._general_problem() or self._counter_problem() or self._trace_problem():
            raise InputError(f"{source}: telemetry.{problem}")

    def _general_problem(self) -> str | None:
        if self.interval_s < SHORTEST_INTERVAL_S:
            return f"interval_s is {self.interval_s:g}; give {SHORTEST_INTERVAL_S} or more."
        if not 1024 <= self.port <= 65535:
            return f"port is {self.port}; choose one from 1024 to 65535."
        if not is_plain_path(self.rocm_path):
            return "rocm_path has spaces or signs that Omnistat cannot take; give a plain path."
        if self.needs_omnistat and self.collector in ("sampler", "none"):
            return (
                f"collector is {self.collector}, and counters and kernel tracing need Omnistat; "
                "set it to omnistat, or turn those off."
            )
        return None

    def _counter_problem(self) -> str | None:
        sets = self.counter_sets
        for counters in sets:
            if odd := [name for name in counters if not re.fullmatch(r"\w+", name, re.ASCII)]:
                return f"counters has {odd[0]!r}, which is no counter's name; list them one by one."
            if {"FETCH_SIZE", "WRITE_SIZE"} <= set(counters):
                return (
                    "counters has FETCH_SIZE and WRITE_SIZE in one set, and a GPU cannot count "
                    "both at once; put them in two sets, as [[FETCH_SIZE], [WRITE_SIZE]]."
                )
            if (count := sum(name.startswith("SQ_") for name in counters)) > SQ_COUNTERS_AT_ONCE:
                return (
                    f"counters has {count} SQ_ counters in one set, and a GPU counts "
                    f"{SQ_COUNTERS_AT_ONCE} at once; split the set."
                )
        if sets and (self.mode == "constant") != (len(sets) == 1):
            needed = "one set" if self.mode == "constant" else "two or more sets"
            return f"counter_mode {self.mode} takes {needed} of counters; change one of the two."
        return None

    def _trace_problem(self) -> str | None:
        library = self.kernel_trace_library
        if self.kernel_trace and not (library and Path(library).is_file()):
            state = f"{library} does not exist" if library else "is not set"
            return (
                f"kernel_trace_library {state}, and kernel tracing was asked for; build "
                "libomnistat_trace.so as docs/collecting.md says, and give its path."
            )
        return None


def is_plain_path(path: str) -> bool:
    """Tell if Omnistat, which puts paths into shell commands unquoted, can take this one."""
    return bool(re.fullmatch(r"[\w+:,./-]+", path))
