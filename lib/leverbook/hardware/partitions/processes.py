"""Stop everything that a sweep's benchmarks started, and nothing else."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil

# Benchmarks inherit this variable, so that those which detach themselves are still found.
MARK = "LEVERBOOK_SWEEP_ID"
GRACE_S = 5.0


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Let the block finish, then deliver a Ctrl-C, SIGTERM or SIGHUP that came meanwhile."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    earlier = {
        number: signal.signal(number, lambda caught, _: received.append(caught))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        for caught in dict.fromkeys(received):
            signal.raise_signal(caught)


def identify(pids: Iterable[int]) -> list[psutil.Process]:
    """Note which processes have these pids now, since a pid is given out again."""
    found = []
    for pid in pids:
        with suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found


def stop_benchmarks(sweep_id: str, leaders: Collection[psutil.Process] = ()) -> None:
    """End what carries `sweep_id`, the sessions of `leaders`, and the descendants of both."""
    sessions = [p.pid for p in leaders if p.is_running() or not psutil.pid_exists(p.pid)]
    known: set[psutil.Process] = set()
    for number in (signal.SIGTERM, signal.SIGKILL):
        signalled: set[psutil.Process] = set()
        deadline = time.monotonic() + GRACE_S
        while time.monotonic() < deadline:
            known = {p for p in known | _family(sweep_id, sessions) if _is_alive(p)}
            if not known:
                return
            for process in known - signalled:
                with suppress(psutil.Error):
                    process.send_signal(number)
            signalled |= known
            time.sleep(0.05)


def _family(sweep_id: str, sessions: Collection[int]) -> set[psutil.Process]:
    # Servers that retitle themselves overwrite their environment, but keep their session.
    session_of, ours = {}, set(sessions)
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            session_of[process] = os.getsid(process.pid)
            if process.environ().get(MARK) == sweep_id:
                ours.add(session_of[process])
    ours.discard(os.getsid(0))
    family = {process for process, session in session_of.items() if session in ours}
    for process in list(family):
        with suppress(psutil.Error):
            family.update(process.children(recursive=True))
    return family


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
