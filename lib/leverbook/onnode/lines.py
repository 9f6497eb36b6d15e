"""Find the line of the user's own code that is running, and sample it while steps are profiled."""

from __future__ import annotations

import functools
import json
import os
import re
import shutil
import sys
import threading
import time
from typing import Any, Callable

SAMPLE_SECONDS = 0.002
MAX_SAMPLES = 100_000
_HEAD_BYTES = 1 << 20
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# By name too, since these may be installed from a checkout.
_LIBRARIES = re.compile(
    r"(leverbook|leverbook_onnode|sitecustomize|torch|transformers|accelerate|deepspeed"
    r"|lightning|pytorch_lightning)(\.|$)"
)


@functools.lru_cache(maxsize=4096)
def _is_users(path: str, module: str) -> bool:
    is_installed = "site-packages" in path or "dist-packages" in path
    is_pythons = path.startswith(("<frozen", _STANDARD_LIBRARY))
    is_generated = "torchinductor" in path or path.startswith(("<eval", "<string", "<run_path"))
    return not (is_installed or is_pythons or is_generated or _LIBRARIES.match(module))


def users_line(frame: Any) -> tuple[str, int, str] | None:
    """Return the file, line and function of the innermost frame that is not a library's."""
    while frame is not None:
        code = frame.f_code
        if _is_users(code.co_filename, str(frame.f_globals.get("__name__"))):
            function = re.sub(r"^torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", code.co_name)
            return code.co_filename, frame.f_lineno or code.co_firstlineno, function
        frame = frame.f_back
    return None


def short_path(path: str) -> str:
    here = os.getcwd() + os.sep
    return path[len(here) :] if path.startswith(here) else path


def calling_line() -> str | None:
    line = users_line(sys._getframe())
    return line and f"{short_path(line[0])}:{line[1]}"


class LineSampler:
    """Samples one thread from another, which costs far less than PyTorch's own stacks."""

    def __init__(self, current_part: Callable[[], str]) -> None:
        # When each stretch began, its line, its part of the step, and whether it begins that part.
        self._changes: list[tuple[int, Any, str, bool]] = []
        self._current_part = current_part
        self._target, self._native_id = threading.get_ident(), threading.get_native_id()
        self._is_done = False
        # Otherwise a line that holds the interpreter's lock for under 5 ms is never seen.
        self._switch_seconds = sys.getswitchinterval()
        sys.setswitchinterval(min(self._switch_seconds, SAMPLE_SECONDS / 4))
        self.sample(begins_part=True)
        self._thread = threading.Thread(target=self._run, name="leverbook-lines", daemon=True)
        self._thread.start()

    def sample(self, begins_part: bool = False) -> None:
        if len(self._changes) < MAX_SAMPLES and not self._is_done:
            line = users_line(sys._current_frames().get(self._target))
            seen = line, self._current_part(), begins_part
            if begins_part or seen != self._changes[-1][1:]:
                self._changes.append((time.time_ns(), *seen))

    def _run(self) -> None:
        while not self._is_done:
            time.sleep(SAMPLE_SECONDS)
            self.sample()

    def stop(self) -> None:
        if not self._is_done:
            self._is_done, ended = True, time.time_ns()
            self._thread.join()
            sys.setswitchinterval(self._switch_seconds)
            if len(self._changes) < MAX_SAMPLES:
                self._changes.append((ended, None, "", True))

    def _stretches(self) -> list[tuple[int, int, Any, str]]:
        """A part's first moments go to its first sample, if it lasted long enough to have one."""
        changes, stretches = sorted(self._changes, key=lambda change: change[0]), []
        for (start, line, part, begins_part), after in zip(changes, changes[1:]):
            line = after[1] if begins_part and not after[3] else line
            stretches += [(start, after[0], line, part)] if line else []
        return stretches

    def totals(self) -> list[list[Any]]:
        """Return the place, function, part of the step and seconds of the costliest lines."""
        seconds: dict[tuple[str, str, str], float] = {}
        for start, end, (path, number, function), part in self._stretches():
            key = f"{short_path(path)}:{number}", function, part
            seconds[key] = seconds.get(key, 0.0) + (end - start) / 1e9
        return [[*key, seconds[key]] for key in sorted(seconds, key=lambda k: -seconds[k])[:50]]

    def add_to_trace(self, path: str) -> None:
        """Put the samples in a PyTorch trace, named as its own Python frames are."""
        with open(path, "rb") as source:
            source.seek(max(0, os.path.getsize(path) - 4096))
            tail = source.read()
            source.seek(0)
            head = source.read(_HEAD_BYTES)
            events = re.search(rb'"traceEvents"\s*:\s*\[(?=\s*\{)', head)
            base = re.search(rb'"baseTimeNanoseconds"\s*:\s*(\d+)', head + tail)
            if not events:
                return
            with open(path + ".lines", "wb") as target:
                target.write(head[: events.end()])
                target.writelines(self._events(int(base[1]) if base else 0))
                target.write(head[events.end() :])
                shutil.copyfileobj(source, target)
        os.replace(path + ".lines", path)

    def _events(self, base_ns: int) -> list[bytes]:
        merged: list[list[Any]] = []
        for start, end, line, _ in self._stretches():
            if merged and merged[-1][1:] == [start, line]:
                merged[-1][1] = end
            else:
                merged.append([start, end, line])
        events = (
            {
                "ph": "X",
                "cat": "python_function",
                "name": f"{short_path(path)}({number}): {function}",
                "pid": os.getpid(),
                "tid": self._native_id,
                "ts": (start - base_ns) // 1000,
                "dur": (end - base_ns) // 1000 - (start - base_ns) // 1000,
                "args": {"sampled": True},
            }
            for start, end, (path, number, function) in merged
        )
        return [f"\n  {json.dumps(event)},".encode() for event in events]
