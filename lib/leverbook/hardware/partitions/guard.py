"""A detached process that puts the card back when the sweep dies without doing so.

`finally` does not run in a kernel that is killed, or whose papermill is. The guard has the node's
lock and reads a pipe from the sweep; the pipe closes however the sweep ends.
"""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import msgspec

from leverbook.errors import InputError
from leverbook.hardware.partitions.custody import Record, put_back, read_record
from leverbook.hardware.partitions.node import Node
from leverbook.hardware.partitions.processes import identify

_DISMISSED = "done"
_PROGRAM = f"from {__name__} import watch; watch()"


@dataclass(frozen=True)
class Guard:
    pipe: int
    lock: int

    def watch_benchmarks(self, pids: Iterable[int]) -> None:
        """Name the benchmarks that are running now."""
        self._tell(" ".join(map(str, pids)))

    def dismiss(self) -> None:
        """Let the guard go, and free the lock now, not when it has exited."""
        self._tell(_DISMISSED)
        fcntl.flock(self.lock, fcntl.LOCK_UN)

    def _tell(self, line: str) -> None:
        # If only the guard was killed, the sweep can still restore the card itself.
        with suppress(BrokenPipeError):
            os.write(self.pipe, f"{line}\n".encode())


@contextmanager
def guarded(node: Node, record: Record, lock: int) -> Iterator[Guard]:
    """Enter the block only once the guard is running."""
    reading, writing = os.pipe()
    try:
        try:
            starter = subprocess.run(
                [sys.executable, "-P", "-c", _PROGRAM, msgspec.json.encode((node, record))],
                stdin=reading,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=(lock,),
                start_new_session=True,
            )
        finally:
            os.close(reading)
        if starter.returncode:
            raise RuntimeError(f"the guard did not start: {starter.stderr.decode()}")
        yield Guard(writing, lock)
    finally:
        os.close(writing)


def watch() -> None:
    """Be the guard."""
    node, record = msgspec.json.decode(sys.argv[1], type=tuple[Node, Record])
    # A scheduler signals every process of a job, and leaves some time before it kills them.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    # The second fork leaves the sweep's process tree, so that killing the tree spares us.
    if os.fork():
        os._exit(0)
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    benchmarks = []
    for line in sys.stdin:
        if line.strip() == _DISMISSED:
            return
        benchmarks = identify(map(int, line.split()))
    with suppress(InputError):
        record = read_record(node, record.address) or record
    put_back(node, record, benchmarks)
