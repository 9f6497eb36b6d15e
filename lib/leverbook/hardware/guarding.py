"""A detached process that undoes a change to a machine when its maker dies without doing so.

`finally` does not run in a kernel that is killed, or whose launcher is. A guard reads a pipe from
the kernel, and the pipe closes however the kernel ends.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import msgspec

T = TypeVar("T")

_DISMISSED = "done"


@contextmanager
def guard_running(
    watch: Callable[[], None], arguments: object, keep_open: tuple[int, ...] = ()
) -> Iterator[int]:
    """Run `watch` in a guard, and yield the pipe to it once it has called `detach`.

    The guard also waits for any command that inherits the pipe. `arguments` shows in `ps`.
    """
    program = f"from {watch.__module__} import {watch.__name__} as watch; watch()"
    reading, writing = os.pipe()
    try:
        try:
            starter = subprocess.run(
                [sys.executable, "-P", "-c", program, msgspec.json.encode(arguments)],
                stdin=reading,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=keep_open,
                start_new_session=True,
            )
        finally:
            os.close(reading)
        if starter.returncode:
            raise RuntimeError(f"the guard did not start: {starter.stderr.decode()}")
        yield writing
    finally:
        os.close(writing)


def tell(pipe: int, line: str) -> None:
    # If only the guard was killed, its maker can still undo the change itself.
    with suppress(BrokenPipeError):
        os.write(pipe, f"{line}\n".encode())


def dismiss(pipe: int) -> None:
    tell(pipe, _DISMISSED)


def detach(kind: type[T]) -> T:
    """Become a guard, and return its arguments."""
    arguments = msgspec.json.decode(sys.argv[1], type=kind)
    # A scheduler signals every process of a job, and leaves some time before it kills them.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    # The second fork leaves the kernel's process tree, so that killing the tree spares us.
    if os.fork():
        os._exit(0)
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    return arguments


def until_abandoned() -> Iterator[str]:
    """Yield what a guard is told, until its maker has died. A guard that is dismissed exits."""
    for line in sys.stdin:
        if line.strip() == _DISMISSED:
            raise SystemExit
        yield line
