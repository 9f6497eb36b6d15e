"""The sweep's guard: it has the node's lock, stops the benchmarks and puts the card back."""

from __future__ import annotations

import fcntl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from leverbook.errors import InputError
from leverbook.hardware import guarding
from leverbook.hardware.partitions.commands import Node
from leverbook.hardware.partitions.processes import identify
from leverbook.hardware.partitions.restore import RestoreRecord, read_record, restore_card


@dataclass(frozen=True)
class Guard:
    pipe: int
    lock: int

    def watch_benchmarks(self, pids: Iterable[int]) -> None:
        """Name the benchmarks that are running now."""
        guarding.tell(self.pipe, " ".join(map(str, pids)))

    def dismiss(self) -> None:
        """Let the guard go, and free the lock now, not when it has exited."""
        guarding.dismiss(self.pipe)
        fcntl.flock(self.lock, fcntl.LOCK_UN)


@contextmanager
def guarded(node: Node, record: RestoreRecord, lock: int) -> Iterator[Guard]:
    """Enter the block only once the guard is running."""
    with guarding.guard_running(watch, (node, record), keep_open=(lock,)) as pipe:
        yield Guard(pipe, lock)


def watch() -> None:
    """Be the guard."""
    node, record = guarding.detach(tuple[Node, RestoreRecord])
    benchmarks = []
    for line in guarding.until_abandoned():
        benchmarks = identify(map(int, line.split()))
    with suppress(InputError):
        record = read_record(node, record.address) or record
    restore_card(node, record, benchmarks)
