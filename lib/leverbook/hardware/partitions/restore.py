"""What makes a card come back: the node's lock, the entry mode on disk, and the restore."""

from __future__ import annotations

import fcntl
import os
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
import psutil

from leverbook.errors import InputError
from leverbook.files import read_stored, write_json
from leverbook.hardware.amd_smi import AmdSmiError
from leverbook.hardware.partitions import commands
from leverbook.hardware.partitions.cards import why_busy
from leverbook.hardware.partitions.commands import Node, SetRefusedError, polling
from leverbook.hardware.partitions.processes import interrupts_deferred, stop_benchmarks

T = TypeVar("T")

# A kernel outlives its launcher by a second or two, and only then does its guard begin.
HANDOVER_S = 4.0
RESTORE_PATIENCE_S = 600.0


@dataclass
class RestoreRecord:
    """A card that may be out of its entry mode. The file exists until the card is back."""

    sweep_id: str
    address: str
    entry_mode: str
    sudo: bool
    # A set was sent and never read back, so it may still take effect.
    set_unconfirmed: bool = False
    restoring: bool = False
    problem: str | None = None

    def save(self, node: Node) -> None:
        write_json(record_path(node, self.address), {"format": 1, **asdict(self)})

    def try_to_save(self, node: Node) -> None:
        # A full disk must not keep the card from being put back.
        with suppress(OSError):
            self.save(node)

    def by_hand(self) -> str:
        return f"sudo amd-smi set -g {self.address}.0 --compute-partition {self.entry_mode}"

    def advice(self) -> str:
        return (
            f"Card {self.address} is not back in {self.entry_mode}: "
            f"{self.problem or 'its sweep was killed'}. "
            f"Run `leverbook restore`, or `{self.by_hand()}`."
        )


def record_path(node: Node, address: str) -> Path:
    return Path(node.records, f"{address.replace(':', '-')}.json")


def read_record(node: Node, address: str) -> RestoreRecord | None:
    path = record_path(node, address)
    return read_as(RestoreRecord, path) if path.exists() else None


def read_as(kind: type[T], path: Path) -> T:
    try:
        return msgspec.convert(read_stored(path), kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: is damaged ({error}); move it away.") from None


def all_records(node: Node) -> list[RestoreRecord]:
    return [read_as(RestoreRecord, path) for path in sorted(Path(node.records).glob("[!.]*.json"))]


@contextmanager
def locked(node: Node, patience_s: float = 0) -> Iterator[int]:
    """Hold the node's lock, and yield its descriptor: whoever inherits that holds it too.

    One lock covers all cards, because a set on one renumbers the others under their benchmarks.
    With any patience, also wait for a restore that is under way.
    """
    descriptor = os.open(node.lock, os.O_RDONLY)
    try:
        for waited_s in polling(RESTORE_PATIENCE_S, 0.1):
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if waited_s >= patience_s and not (patience_s and _is_restoring(node)):
                raise _held()
        else:
            raise _held()
        yield descriptor
    finally:
        os.close(descriptor)


def _is_restoring(node: Node) -> bool:
    try:
        return any(record.restoring for record in all_records(node))
    except InputError:  # removed as we read it, so the restore has just ended
        return True


def _held() -> InputError:
    return InputError("Another sweep holds a card of this node; wait for it to end, or stop it.")


def restore_card(
    node: Node, record: RestoreRecord, benchmarks: Collection[psutil.Process] = ()
) -> bool:
    """Stop the benchmarks, then return the card to its entry mode. Never raises.

    On failure the record stays on disk, and its `problem` says what went wrong.
    """
    try:
        record.restoring = True
        record.try_to_save(node)
        try:
            stop_benchmarks(record.sweep_id, benchmarks)
        finally:
            record.problem = _set_entry_mode(node, record)
        if record.problem is None:
            record_path(node, record.address).unlink(missing_ok=True)
            return True
    except Exception as error:
        record.problem = f"{type(error).__name__}: {error}"
    record.restoring = False
    record.try_to_save(node)
    return False


def _needs_set(node: Node, record: RestoreRecord) -> bool:
    return record.set_unconfirmed or not is_in_entry_mode(node, record)


def _set_entry_mode(node: Node, record: RestoreRecord) -> str | None:
    if not _needs_set(node, record):
        return None
    try:
        said = node.request_mode(record.address, record.entry_mode)
    except SetRefusedError as refusal:
        return None if is_in_entry_mode(node, record) else str(refusal)
    if any(is_in_entry_mode(node, record) for _ in polling(commands.SETTLE_S)):
        return None
    return f"the set did not read back (amd-smi said: {said})"


def is_in_entry_mode(node: Node, record: RestoreRecord) -> bool:
    try:
        return node.modes(record.address)[0] == record.entry_mode
    except AmdSmiError:
        return False


def restore_cards(sudo: bool = False, allow_busy: bool = False) -> list[RestoreRecord]:
    """Put back each card that this user's sweeps left changed on this machine.

    Returns their records; one with a `problem` is still changed.
    """
    if not any(commands.records_folder().glob("[!.]*.json")):
        return []
    with locked(commands.real_node(), HANDOVER_S):
        records = all_records(commands.real_node())
        # A restore that stopped half way would leave a card changed, and say nothing of it.
        with suppress(KeyboardInterrupt), interrupts_deferred():
            for record in records:
                _restore(commands.real_node(sudo or record.sudo), record, allow_busy)
    return records


def _restore(node: Node, record: RestoreRecord, allow_busy: bool) -> None:
    stop_benchmarks(record.sweep_id)
    # Time has passed, and somebody else's job may have the card by now.
    unchecked = allow_busy or not _needs_set(node, record)
    if busy := not unchecked and why_busy(node, record.address, patience_s=commands.SETTLE_S):
        record.problem = f"{busy}, and only --allow-busy sets a card that may be in use"
    else:
        restore_card(node, record)


def leftover_advice(node: Node, record: RestoreRecord, mode: str) -> str:
    path = shlex.quote(str(record_path(node, record.address)))
    return (
        f"An earlier sweep left card {record.address} in {mode}, not its entry mode "
        f"{record.entry_mode}; run `leverbook restore`, or delete {path} to keep {mode}."
    )
