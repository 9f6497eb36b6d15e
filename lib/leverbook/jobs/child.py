"""A child process whose output is passed on and logged, and that gets the signals sent to us."""

from __future__ import annotations

import codecs
import math
import os
import select
import signal
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import psutil

from leverbook.onnode.tasks import GRACE_SECONDS
from leverbook.redaction import known_secrets

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Batch scripts have SLURM send these before the time limit, to save a checkpoint.
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
# A daemon that the command started may hold its output open for ever.
DRAIN_SECONDS = 3.0
MAX_LINE_BYTES = 1 << 16


class Child:
    """With `has_terminal` it has our input and output; otherwise it prints to `sys.stderr`."""

    def __init__(
        self, argv: Sequence[str], cwd: str, env: Mapping[str, str], log: Path, has_terminal: bool
    ) -> None:
        self.signals: list[int] = []
        self._log, self._drain_until = log, math.inf
        sinks = _terminal_sinks() if has_terminal else {-1: _text_sink()}
        ends = [_open_stream(descriptor) for descriptor in sinks]
        try:
            self.process = subprocess.Popen(
                argv,
                cwd=cwd,
                env=env,
                stdin=None if has_terminal else subprocess.DEVNULL,
                stdout=ends[0][1],
                stderr=ends[-1][1],
                # As a shell does: PMI and `<(...)` hand over open descriptors.
                close_fds=not has_terminal,
            )
        finally:
            for _, writable in ends:
                os.close(writable)
        self._copiers = [
            threading.Thread(target=self._copy, args=(readable, sink), daemon=True)
            for (readable, _), sink in zip(ends, sinks.values(), strict=True)
        ]
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (*_ENDING, *_PASSED_ON):
                if signal.getsignal(number) is not signal.SIG_IGN:
                    self._handlers[number] = signal.signal(number, self._pass_on)
        for copier in self._copiers:
            copier.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.end()
            self._drain_until = time.monotonic() + DRAIN_SECONDS
            for copier in self._copiers:
                copier.join()
        finally:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)

    def is_running(self) -> bool:
        return self.process.poll() is None

    @property
    def exit_code(self) -> int | None:
        code = self.process.returncode
        return 128 - code if code and code < 0 else code

    @property
    def was_interrupted(self) -> bool:
        return signal.SIGINT in self.signals

    def end(self) -> None:
        """End the command and what it started: first by asking."""
        family = self._family()
        for stop in (psutil.Process.terminate, psutil.Process.kill):
            for process in family:
                with suppress(psutil.Error):
                    stop(process)
            deadline = time.monotonic() + GRACE_SECONDS
            while (family := list(filter(_is_alive, family))) and time.monotonic() < deadline:
                time.sleep(0.05)
        self.process.wait()

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.is_running():
                own = psutil.Process(self.process.pid)
                return [own, *own.children(recursive=True)]
        return []

    def _pass_on(self, number: int, _frame: object) -> None:
        # The same one comes twice where it was sent to a group and also passed on to us.
        if number in _ENDING and (number == signal.SIGINT or number not in self.signals):
            self.signals.append(number)
        if number == signal.SIGINT and _is_in_foreground():
            # The terminal has sent it to the command too.
            return
        with suppress(OSError, psutil.Error):
            # A shell keeps an interrupt to itself, and goes on waiting.
            for process in self._family()[: None if number == signal.SIGINT else 1]:
                if os.getpgid(process.pid) == os.getpgrp():
                    process.send_signal(number)

    def _copy(self, readable: int, sink: Callable[[bytes], object]) -> None:
        """Pass on all at once, and log whole lines, so that two streams do not mix in one."""
        pending = b""
        with open(readable, "rb", 0) as stream, self._log.open("ab", 0) as log:
            for chunk in without_secrets(self._chunks(stream), known_secrets()):
                with suppress(OSError):
                    sink(chunk)
                pending += chunk
                whole = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
                if not chunk or len(pending) > MAX_LINE_BYTES:
                    whole = len(pending)
                # A full disk must not block the command.
                with suppress(OSError):
                    log.write(pending[:whole])
                pending = pending[whole:]

    def _chunks(self, stream: IO[bytes]) -> Iterator[bytes]:
        """Yield the output as it comes, with an empty chunk at each pause and at the end."""
        # A terminal gives an error where a pipe gives its end.
        with suppress(OSError):
            while True:
                is_last = time.monotonic() > self._drain_until
                if not select.select([stream], [], [], 0.25)[0]:
                    is_last, chunk = self._drain_until < math.inf, b""
                elif not (chunk := stream.read(1 << 20)):
                    break
                yield chunk
                if is_last:
                    break
        yield b""


def without_secrets(chunks: Iterable[bytes], secrets: Sequence[bytes]) -> Iterator[bytes]:
    """Overwrite the secrets with stars. What may begin one waits for the next chunk."""
    starts = {secret[:length] for secret in secrets for length in range(1, len(secret))}
    longest, held = max(map(len, starts), default=0), b""
    for chunk in chunks:
        data = held + chunk
        for secret in secrets:
            data = data.replace(secret, b"*" * len(secret))
        ends = (data[-length:] for length in range(min(longest, len(data)), 0, -1))
        held = next((end for end in ends if end in starts), b"") if chunk else b""
        if len(data) > len(held):
            yield data[: len(data) - len(held)]
        if not chunk:
            yield b""


def _terminal_sinks() -> dict[int, Callable[[bytes], object]]:
    def writer(descriptor: int) -> Callable[[bytes], object]:
        def write(data: bytes) -> None:
            while data:
                select.select([], [descriptor], [])
                with suppress(BlockingIOError):
                    data = data[os.write(descriptor, data) :]

        return write

    # Where both go to one place, one stream keeps their order.
    return {n: writer(n) for n in ((1,) if os.path.sameopenfile(1, 2) else (1, 2))}


def _text_sink() -> Callable[[bytes], object]:
    decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
    return lambda data: print(decode(data), end="", file=sys.stderr, flush=True)


def _open_stream(like: int) -> tuple[int, int]:
    """Return a pipe, or a terminal if `like` is one, since programs print to those otherwise."""
    if like < 0 or not os.isatty(like):
        return os.pipe()
    readable, writable = os.openpty()
    termios.tcsetwinsize(writable, termios.tcgetwinsize(like))
    modes = termios.tcgetattr(writable)
    # Our own terminal turns line ends into its own.
    modes[1] &= ~termios.OPOST
    termios.tcsetattr(writable, termios.TCSANOW, modes)
    return readable, writable


def _is_in_foreground() -> bool:
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
