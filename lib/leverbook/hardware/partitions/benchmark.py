"""The user's benchmark, run on every partition of a card at once."""

from __future__ import annotations

import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from leverbook.errors import InputError
from leverbook.hardware.partitions import power
from leverbook.hardware.partitions.cards import Layout
from leverbook.hardware.partitions.commands import ModeError, unmasked_environment
from leverbook.hardware.partitions.guard import Guard
from leverbook.hardware.partitions.processes import (
    MARK,
    identify,
    interrupts_deferred,
    stop_benchmarks,
)
from leverbook.hardware.partitions.readings import LOG, Reading, read_partition
from leverbook.redaction import hide
from leverbook.schema import suggest
from leverbook.text import placeholders

PLACEHOLDERS = (
    "cu",
    "device",
    "mode",
    "output_dir",
    "partition_index",
    "partitions",
    "port",
    "run_dir",
)
_SHELL_WORDS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>&1"}
_MOST_PARTITIONS = 8


@dataclass(frozen=True)
class Run:
    """One run of all the partitions, each of which ended well and left a result."""

    hsa_indices: list[int]
    readings: list[Reading]
    seconds: list[float]
    energy_j: float | None


@dataclass(frozen=True)
class Benchmark:
    """A command, what it puts on each partition, and where its figures are found."""

    command: str
    streams_per_partition: int = 2
    per_stream_gib: float | None = None
    timeout_s: float = 3600
    base_port: int = 8000
    throughput_pattern: str | None = None
    latency_pattern: str | None = None

    def check(self) -> list[str]:
        """Refuse what could only fail after the card has been changed; return warnings."""
        require_positive(
            streams_per_partition=self.streams_per_partition,
            per_stream_gib=self.per_stream_gib,
            timeout=self.timeout_s,
        )
        if not 0 < self.base_port <= 2**16 - _MOST_PARTITIONS:
            raise InputError(f"--base-port {self.base_port}: is not a port; try 8000.")
        _check_pattern("--throughput-pattern", self.throughput_pattern)
        _check_pattern("--latency-pattern", self.latency_pattern)
        words = self._fill({name: f"{{{name}}}" for name in PLACEHOLDERS})
        if "{" not in words[0] and not shutil.which(words[0]):
            remedy = "put `env` before it" if "=" in words[0] else "check its path and permissions"
            raise InputError(f"--benchmark-command: '{words[0]}' is not a program; {remedy}.")
        return [
            f"No shell runs the benchmark, so '{word}' is passed to it as an argument."
            for word in sorted(_SHELL_WORDS.intersection(words))
        ]

    def run(
        self,
        layout: Layout,
        folder: Path,
        sweep_id: str,
        guard: Guard,
        read_w: Callable[[], float | None],
    ) -> Run:
        """Start every partition, then wait for all. Nothing that they start outlives this."""
        folders = [folder / f"partition{index}" for index in range(len(layout.partitions))]
        children: list[subprocess.Popen[bytes]] = []
        leaders = []
        try:
            with power.sampling(read_w) as samples:
                started = time.monotonic()
                with interrupts_deferred():
                    for index, own in enumerate(folders):
                        children.append(self._start(layout, index, own, sweep_id))
                        leaders += identify([children[-1].pid])
                        guard.watch_benchmarks(child.pid for child in children)
                seconds = self._wait(children, folders, started)
        finally:
            with interrupts_deferred():
                stop_benchmarks(sweep_id, leaders)
                for child in children:
                    child.poll()
                guard.watch_benchmarks([])
        return Run(
            hsa_indices=[partition.index for partition in layout.partitions],
            readings=[self._read(index, own) for index, own in enumerate(folders)],
            seconds=seconds,
            energy_j=power.energy_j(samples, max(seconds)),
        )

    def _start(
        self, layout: Layout, index: int, folder: Path, sweep_id: str
    ) -> subprocess.Popen[bytes]:
        partition, count = layout.partitions[index], len(layout.partitions)
        values = {
            "cu": partition.compute_units,
            "device": 0,  # the mask leaves one device
            "mode": layout.mode,
            "output_dir": folder,
            "partition_index": index,
            "partitions": count,
            "port": self.base_port + index,
            "run_dir": folder,
        }
        described = {
            "MODE": layout.mode,
            "COUNT": count,
            "INDEX": index,
            "CU": partition.compute_units,
            "STREAMS_PER_PARTITION": self.streams_per_partition,
            "TOTAL_STREAMS": count * self.streams_per_partition,
            "PORT": values["port"],
            "OUTPUT_DIR": folder,
        }
        environment = unmasked_environment()
        environment |= {f"LEVERBOOK_PARTITION_{k}": str(value) for k, value in described.items()}
        environment |= {"ROCR_VISIBLE_DEVICES": str(partition.index), MARK: sweep_id}
        try:
            folder.mkdir(parents=True)
            with (folder / LOG).open("wb") as log:
                return subprocess.Popen(
                    self._fill({name: str(value) for name, value in values.items()}),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    env=environment,
                    start_new_session=True,
                )
        except OSError as error:
            raise ModeError(f"partition {index} could not be started ({error})") from None

    def _wait(
        self, children: list[subprocess.Popen[bytes]], folders: list[Path], started: float
    ) -> list[float]:
        """Return each partition's seconds. The first failure ends the wait: the run is lost."""
        seconds: dict[int, float] = {}
        while True:
            elapsed_s = time.monotonic() - started
            for index, child in enumerate(children):
                if (code := child.poll()) == 0:
                    seconds.setdefault(index, elapsed_s)
                elif code:
                    how = f"exited with {code}" if code > 0 else f"was killed by signal {-code}"
                    raise ModeError(f"partition {index} {how}{_last_line(folders[index])}")
            if not (running := [str(i) for i in range(len(children)) if i not in seconds]):
                return [seconds[index] for index in range(len(children))]
            if elapsed_s > self.timeout_s:
                which = f"partition{'s' * (len(running) > 1)} {', '.join(running)}"
                raise ModeError(f"{which} timed out after {self.timeout_s:g} s")
            time.sleep(0.02)

    def _read(self, index: int, folder: Path) -> Reading:
        try:
            return read_partition(folder, self.throughput_pattern, self.latency_pattern)
        except ModeError as error:
            raise ModeError(f"partition {index} {error}") from None
        except OSError as error:
            raise ModeError(f"partition {index}'s results cannot be read ({error})") from None

    def _fill(self, values: dict[str, str]) -> list[str]:
        """Split first, so that a value with spaces or quotes stays within its word."""
        try:
            words = shlex.split(self.command.replace("\\\n", " "))
        except ValueError as error:
            raise InputError(f"--benchmark-command: {error}; check its quotes.") from None
        if not words:
            raise InputError("--benchmark-command: is empty; give the command for one partition.")
        for name in filter(str.isidentifier, placeholders.unknown_names(self.command, values)):
            raise InputError(
                f"--benchmark-command: {{{name}}} is not a placeholder (double its braces to keep "
                f"it as text); {suggest(name, values)}"
            )
        return [placeholders.fill(w, values, is_strict=True, after_dollar=False) for w in words]


def require_positive(**parameters: float | None) -> None:
    """Refuse a parameter that is given and is not a finite number above zero."""
    for name, value in parameters.items():
        if value is not None and (isinstance(value, bool) or not 0 < value < float("inf")):
            raise InputError(f"--{name.replace('_', '-')} {value}: must be a number above zero.")


def _check_pattern(flag: str, pattern: str | None) -> None:
    try:
        if pattern is not None and re.compile(pattern).groups != 1:
            raise InputError(f"{flag}: needs one group, around the number, as in 'rate: (\\S+)'.")
    except re.error as error:
        raise InputError(f"{flag}: is not a regular expression ({error}); correct it.") from None


def _last_line(folder: Path) -> str:
    try:
        with (folder / LOG).open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - 2000))
            lines = hide(log.read().decode(errors="replace")).strip().splitlines()
    except OSError:
        return ""
    return f" after printing: {lines[-1][-200:]}" if lines else ""
