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
    """Costs the sampled thread about 1%, where PyTorch's own stacks can double a step."""

    def __init__(self, current_part: Callable[[], str]) -> None:
        # When each stretch began, its line, and the part of the step that it was in.
        self._changes: list[tuple[int, Any, str]] = []
        self._current_part = current_part
        self._target, self._native_id = threading.get_ident(), threading.get_native_id()
        self._is_done = False
        self._thread = threading.Thread(target=self._sample, name="leverbook-lines", daemon=True)
        self._thread.start()

    def _sample(self) -> None:
        last = None
        while not self._is_done and len(self._changes) < MAX_SAMPLES:
            seen = users_line(sys._current_frames().get(self._target)), self._current_part()
            if seen != last:
                self._changes.append((time.time_ns(), *seen))
                last = seen
            time.sleep(SAMPLE_SECONDS)
        self._changes.append((time.time_ns(), None, ""))

    def stop(self) -> None:
        self._is_done = True
        self._thread.join()

    def _stretches(self) -> list[tuple[int, int, Any, str]]:
        pairs = zip(self._changes, self._changes[1:])
        return [(start, after[0], line, part) for (start, line, part), after in pairs if line]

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
                target.write(head[: events.start()] + b'"leverbook_sampled_lines": 1,\n')
                target.write(events[0])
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
