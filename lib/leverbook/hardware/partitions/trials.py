"""One mode's trial: plan it, set it, and run the benchmark in it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from leverbook.hardware.amd_smi import AmdSmiError
from leverbook.hardware.partitions import cards, commands
from leverbook.hardware.partitions.benchmark import Benchmark, Run
from leverbook.hardware.partitions.cards import Card, Layout
from leverbook.hardware.partitions.commands import ModeError, Node, SetRefusedError, polling
from leverbook.hardware.partitions.guard import Guard
from leverbook.hardware.partitions.restore import RestoreRecord

RUNS = "runs"


@dataclass
class Trial:
    """One mode: what is planned for it, and then what happened."""

    mode: str
    partitions: int | None
    partition_gib: float | None
    status: Literal["planned", "skipped", "unmeasured", "measured"] = "planned"
    reason: str | None = None
    runs: list[Run] = field(default_factory=list)


class _Sweep(Protocol):
    folder: str
    node: Node
    card: Card
    benchmark: Benchmark
    trials: list[Trial]
    sweep_id: str

    def save(self) -> None: ...


class _DoesNotFitError(ModeError):
    pass


@dataclass
class HeldCard:
    """The card while a sweep has it. Nothing else can change a mode."""

    sweep: _Sweep
    record: RestoreRecord
    guard: Guard
    allow_busy: bool

    @contextmanager
    def trying(self, mode: str) -> Iterator[None]:
        """Count the mode as measured if the block ends well; an expected failure ends only it."""
        trial = self._trial(mode)
        try:
            yield
            trial.status = "measured"
        except _DoesNotFitError as error:
            trial.status, trial.reason = "skipped", str(error)
        except (ModeError, AmdSmiError) as error:
            text = f"amd-smi failed: {error}" if isinstance(error, AmdSmiError) else str(error)
            opening = (
                text if text.startswith(("amd-smi", "rocminfo")) else text[0].upper() + text[1:]
            )
            trial.status, trial.reason = "unmeasured", f"{opening.rstrip('.')}."
        self.sweep.save()

    def switch_to(self, mode: str) -> Layout:
        """Set a mode, unless the card is in it, and return its partitions once it reads back."""
        node, card, benchmark = self.sweep.node, self.sweep.card, self.sweep.benchmark
        if node.modes(card.address)[0] != mode or self.record.set_unconfirmed:
            layout = self._set(mode)
        else:
            layout = cards.read_back(node, card, mode)
        trial = self._trial(mode)
        trial.partitions = len(layout.partitions)
        sizes = [partition.memory_gib for partition in layout.partitions if partition.memory_gib]
        trial.partition_gib = min(sizes, default=trial.partition_gib)
        # The forecast divided the card evenly; this is what the partitions really have.
        if reason := _shortfall(benchmark, trial):
            raise _DoesNotFitError(reason)
        return layout

    def run_benchmark(self, layout: Layout) -> None:
        """Run the benchmark once on all partitions, and add the run to its mode."""
        sweep, trial = self.sweep, self._trial(layout.mode)
        folder = Path(sweep.folder, RUNS, layout.mode, f"repeat{len(trial.runs) + 1}")
        index = sweep.node.indices(sweep.card.address)[0]
        run = sweep.benchmark.run(
            layout, folder, sweep.sweep_id, self.guard, lambda: sweep.node.power_w(index)
        )
        self._require_unchanged(layout)
        trial.runs.append(run)

    def _require_unchanged(self, layout: Layout) -> None:
        """One failed reading does not throw away a run that may have taken an hour."""
        for _ in polling(commands.SETTLE_S):
            with suppress(AmdSmiError, ModeError):
                if agents := tuple(self.sweep.node.agents(self.sweep.card.address)):
                    if agents != layout.partitions:
                        break
                    return
        else:
            raise ModeError("the card could not be read after the run; see the kernel's log")
        raise ModeError("something else repartitioned this node during the run")

    def _set(self, mode: str) -> Layout:
        node, card = self.sweep.node, self.sweep.card
        if not self.allow_busy and (
            busy := cards.why_busy(node, card.address, patience_s=commands.BUSY_PATIENCE_S)
        ):
            raise ModeError(f"the card was not set: {busy}")
        was_unconfirmed = self.record.set_unconfirmed
        self._note_unconfirmed(True)
        try:
            said = node.request_mode(card.address, mode, (self.guard.pipe, self.guard.lock))
        except SetRefusedError:
            self._note_unconfirmed(was_unconfirmed)
            raise
        try:
            layout = cards.read_back(node, card, mode)
        except ModeError as error:
            raise ModeError(f"after the set, {error} (amd-smi said: {said})") from None
        self._note_unconfirmed(False)
        return layout

    def _note_unconfirmed(self, unconfirmed: bool) -> None:
        self.record.set_unconfirmed = unconfirmed
        self.record.save(self.sweep.node)

    def _trial(self, mode: str) -> Trial:
        return next(trial for trial in self.sweep.trials if trial.mode == mode)


def plan_trial(card: Card, mode: str, benchmark: Benchmark) -> Trial:
    count = card.expected_partitions(mode)
    trial = Trial(mode, count, card.memory_gib / count if card.memory_gib and count else None)
    if reason := cards.memory_conflict(card, mode) or _shortfall(benchmark, trial):
        trial.status, trial.reason = "skipped", reason
    return trial


def _shortfall(benchmark: Benchmark, trial: Trial) -> str | None:
    streams = benchmark.streams_per_partition
    return cards.shortfall(streams, benchmark.per_stream_gib, trial.partition_gib)
