"""A sweep of one card. It is written to its folder at every step, so it outlives its kernel."""

from __future__ import annotations

import os
import secrets
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from leverbook.errors import Exit, InputError
from leverbook.files import PathLike, set_aside, write_json
from leverbook.hardware.amd_smi import AmdSmiError
from leverbook.hardware.partitions import cards, restore
from leverbook.hardware.partitions.benchmark import Benchmark
from leverbook.hardware.partitions.cards import Card
from leverbook.hardware.partitions.commands import Node
from leverbook.hardware.partitions.guard import Guard, guarded
from leverbook.hardware.partitions.processes import interrupts_deferred, stop_benchmarks
from leverbook.hardware.partitions.restore import RestoreRecord
from leverbook.hardware.partitions.trials import RUNS, HeldCard, Trial, plan_trial
from leverbook.onnode import platform_capture

JOURNAL = "measurements.json"
PLATFORM = "platform"
# Our own rocminfo may still be listed as a process for a moment.
BUSY_GRACE_S = 2.0


@dataclass
class Sweep:
    folder: str
    node: Node
    card: Card
    benchmark: Benchmark
    trials: list[Trial]
    warnings: list[str]
    sweep_id: str = field(default_factory=lambda: secrets.token_hex(8))
    state: Literal["planned", "running", "finished", "interrupted", "killed", "fault"] = "planned"
    fault: str | None = None  # a traceback
    not_restored: str | None = None  # why, and what to do

    @classmethod
    def plan(
        cls, folder: PathLike, node: Node, gpu: int, modes: list[str] | None, benchmark: Benchmark
    ) -> Sweep:
        """Read the card and decide which modes can be tried. This changes nothing."""
        warnings = benchmark.check()
        with restore.locked(node):
            card = cards.inspect_card(node, gpu)
            leftovers = restore.all_records(node)
        for record in leftovers:
            if record.address != card.address:
                warnings.append(record.advice())
            elif record.entry_mode != card.entry_mode:
                raise InputError(restore.leftover_advice(node, record, card.entry_mode))
            else:
                warnings.append("An earlier sweep of this card was cut off, but left it unchanged.")
        trials = [plan_trial(card, mode, benchmark) for mode in cards.choose_modes(card, modes)]
        if os.geteuid() and not (node.sudo or node.simulated):
            warnings.append("Setting a mode usually takes root, and --sudo was not given.")
        return cls(str(Path(folder).absolute()), node, card, benchmark, trials, warnings)

    @classmethod
    def stored(cls, folder: PathLike) -> Sweep:
        """Read the sweep in `folder` as it last wrote itself."""
        if not (path := Path(folder, JOURNAL)).is_file():
            raise InputError(f"{folder}: has no {JOURNAL}; give --out the folder of a sweep.")
        sweep = restore.read_as(cls, path)
        sweep.folder = str(path.parent.absolute())
        return sweep

    @classmethod
    def load(cls, folder: PathLike) -> Sweep:
        """Read the sweep that ran in `folder`, and find out how it ended. This changes nothing."""
        sweep = cls.stored(folder)
        if sweep.state == "running":
            if os.path.exists(sweep.node.lock):
                with restore.locked(sweep.node, restore.HANDOVER_S):
                    pass
            sweep._end("killed")
        if sweep.state == "killed" or sweep.not_restored:
            sweep.not_restored = sweep._why_not_restored()
        return sweep

    @property
    def planned_modes(self) -> list[str]:
        return [trial.mode for trial in self.trials if trial.status == "planned"]

    def exit_code(self, anything_measured: bool) -> Exit:
        if self.not_restored:
            return Exit.MACHINE_CHANGED
        if self.state in ("fault", "killed"):
            return Exit.OUR_FAULT
        if self.state == "planned":
            return Exit.DONE if self.planned_modes else Exit.BAD_ANSWER
        return Exit.DONE if anything_measured and self.state == "finished" else Exit.BAD_ANSWER

    def open_record(self) -> RestoreRecord | None:
        """Return this sweep's record, which exists while its card may be changed."""
        record = restore.read_record(self.node, self.card.address)
        return record if record and record.sweep_id == self.sweep_id else None

    @contextmanager
    def holding_card(self, allow_busy: bool = False) -> Iterator[HeldCard]:
        """Take the card, and put it back however the block ends.

        An interrupt or an unexpected error ends the block and is kept in `state`, not raised,
        so that what was measured is still reported.
        """
        with ExitStack() as stack:
            lock = stack.enter_context(restore.locked(self.node))
            self._require_as_planned(allow_busy)
            record = RestoreRecord(
                self.sweep_id, self.card.address, self.card.entry_mode, self.node.sudo
            )
            guard = stack.enter_context(guarded(self.node, record, lock))
            self._begin(record, guard)
            try:
                yield HeldCard(self, record, guard, allow_busy)
                self._end("finished")
            except KeyboardInterrupt:
                self._end("interrupted")
            except Exception:
                self.fault = traceback.format_exc()
                self._end("fault")
            with suppress(KeyboardInterrupt), interrupts_deferred():
                self.not_restored = (
                    None if restore.restore_card(self.node, record) else record.advice()
                )
                with suppress(OSError):
                    self.save()
                guard.dismiss()

    def save(self) -> None:
        write_json(Path(self.folder, JOURNAL), {"format": 1, **asdict(self)})

    def _why_not_restored(self) -> str | None:
        if record := self.open_record():
            return record.advice()
        # Only a restore removes a record from its folder. A container takes the folder with it.
        if self.node.simulated or os.path.isdir(self.node.records):
            return None
        record = RestoreRecord(
            self.sweep_id, self.card.address, self.card.entry_mode, self.node.sudo
        )
        if restore.is_in_entry_mode(self.node, record):
            return None
        return (
            f"Card {record.address} is not known to be back in {record.entry_mode}, and its record "
            f"in {self.node.records} is out of reach. On its node, run `{record.by_hand()}`."
        )

    def _require_as_planned(self, allow_busy: bool) -> None:
        node, card = self.node, self.card
        try:
            mode = node.modes(card.address)[0]
        except AmdSmiError:
            mode = None
        if mode != card.entry_mode:
            raise InputError(f"Card {card.address} no longer reads {card.entry_mode}; start again.")
        if earlier := restore.read_record(node, card.address):
            stop_benchmarks(earlier.sweep_id)
        if allow_busy:
            return
        if busy := cards.why_busy(node, card.address, card.entry_partitions, BUSY_GRACE_S):
            raise InputError(
                f"Card {card.address} was left alone: {busy}; make sure that it is idle, or pass "
                "--allow-busy."
            )

    def _begin(self, record: RestoreRecord, guard: Guard) -> None:
        folder = Path(self.folder)
        try:
            _keep_earlier_sweep(folder)
            if not self.node.simulated:
                platform_capture.save(str(folder / PLATFORM), "start")
            record.save(self.node)
            self.state = "running"
            self.save()
        except OSError as error:
            with suppress(OSError):
                restore.record_path(self.node, record.address).unlink()
            guard.dismiss()
            raise InputError(
                f"The sweep cannot keep its records ({error}), so the card was left alone; choose "
                "another --out or XDG_STATE_HOME."
            ) from None

    def _end(self, state: Literal["finished", "interrupted", "killed", "fault"]) -> None:
        self.state = state
        for trial in self.trials:
            if trial.status == "planned":
                trial.status, trial.reason = "unmeasured", "The sweep ended before this mode did."


def _keep_earlier_sweep(folder: Path) -> None:
    """Keep an earlier sweep's files, which took hours, where they cannot pass for ours."""
    if (folder / JOURNAL).exists():
        aside = folder / f"earlier-{sweep_id_in(folder) or secrets.token_hex(8)}"
        set_aside(folder, (RUNS, PLATFORM, "tables", "result.json", "report.html", JOURNAL), aside)
    elif (folder / RUNS).exists():
        raise FileExistsError(f"{folder / RUNS} is in the way")


def sweep_id_in(folder: PathLike) -> str | None:
    """Identify the last sweep that took a card with `folder` as its own."""
    with suppress(InputError):
        return Sweep.stored(folder).sweep_id
    return None


def close_abandoned(folder: PathLike, was_interrupted: bool = False) -> None:
    """Wait for the guard of a sweep whose kernel has gone, and do its work if it died too."""
    sweep = Sweep.stored(folder)
    if sweep.state != "running":
        return
    with restore.locked(sweep.node, restore.RESTORE_PATIENCE_S):
        if (record := sweep.open_record()) and not record.problem:
            restore.restore_card(sweep.node, record)
        if was_interrupted:
            sweep._end("interrupted")
            sweep.not_restored = sweep._why_not_restored()
            sweep.save()
