"""Run probes in child processes, since a sick node hangs or crashes whatever touches it."""

from __future__ import annotations

import json
import os
import select
import signal
import time
from contextlib import suppress
from typing import Any, Callable, Iterable, NamedTuple, NoReturn

Task = Callable[[], Iterable[Any]]


class Outcome(NamedTuple):
    """What a task yielded, and why it stopped short if it did."""

    values: list[Any]
    error: str | None


def run_children(tasks: list[Task], timeout_s: float) -> list[Outcome]:
    """Run the tasks side by side. Each yields JSON values, which survive a later hang."""
    children: dict[int, int] = {}
    try:
        for task in tasks:
            reader, writer = os.pipe()
            pid = os.fork()
            if pid == 0:
                _be_child(task, writer)
            os.close(writer)
            children[reader] = pid
        output, unfinished = _gather(list(children), timeout_s)
    except BaseException:
        for pid in children.values():
            os.kill(pid, signal.SIGKILL)
        raise
    outcomes = []
    for reader, pid in children.items():
        os.close(reader)
        messages = [json.loads(line) for line in output[reader].split(b"\n")[:-1]]
        error = next((message["error"] for message in messages if "error" in message), None)
        if reader in unfinished:
            # No wait: a process stuck on a dead mount cannot be reaped.
            os.kill(pid, signal.SIGKILL)
            error = error or f"no answer in {timeout_s:g} s"
        else:
            status = os.waitpid(pid, 0)[1]
            error = error or _death(status)
        outcomes.append(Outcome([m["value"] for m in messages if "value" in m], error))
    return outcomes


def _death(status: int) -> str | None:
    if not os.WIFSIGNALED(status):
        return f"exit code {os.WEXITSTATUS(status)}" if status else None
    name = signal.Signals(os.WTERMSIG(status)).name
    return "timed out" if name == "SIGALRM" else f"killed by {name}"


def _be_child(task: Task, writer: int) -> NoReturn:
    try:
        # A child that hangs must not hold the job step's output open.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(nowhere, stream)
        with os.fdopen(writer, "w") as pipe:
            try:
                for value in task():
                    print(json.dumps({"value": value}), file=pipe, flush=True)
            except Exception as error:
                reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
                print(json.dumps({"error": reason.splitlines()[0][:300]}), file=pipe)
    finally:
        os._exit(0)


def _gather(readers: list[int], timeout_s: float) -> tuple[dict[int, bytes], set[int]]:
    output, unfinished = dict.fromkeys(readers, b""), set(readers)
    poll = select.poll()
    for reader in readers:
        poll.register(reader, select.POLLIN)
    deadline = time.monotonic() + timeout_s
    while unfinished and (left_s := deadline - time.monotonic()) > 0:
        for reader, _ in poll.poll(left_s * 1000):
            chunk = b""
            with suppress(OSError):
                chunk = os.read(reader, 1 << 16)
            output[reader] += chunk
            if not chunk:
                poll.unregister(reader)
                unfinished.remove(reader)
    return output, unfinished


def reading(
    check: str,
    part: str = "",
    *,
    samples: Iterable[float] = (),
    hardware: str = "",
    error: str | None = None,
    skipped: str | None = None,
) -> dict[str, Any]:
    """Describe one check of one part. Parts with the same `hardware` are each other's peers."""
    return {
        "check": check,
        "part": part,
        "samples": list(samples),
        "hardware": hardware,
        "error": error,
        "skipped": skipped,
    }
