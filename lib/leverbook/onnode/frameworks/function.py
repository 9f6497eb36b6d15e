"""`step: module:function`: each call of the user's own function is a step."""

from __future__ import annotations

import inspect
import os
import sys
from typing import Any

from ..identity import current_rank
from ..models import batch_among
from ..patches import Hook
from ..records import note
from ..watch import NAMED, Watch

_MAIN = ("__main__", "__mp_main__")


class _Globals:
    """A module's names, as attributes."""


def watch_function(watch: Watch, text: str) -> None:
    module, _, name = text.partition(":")
    if module.endswith(".py"):
        module = module[:-3].replace(os.sep, ".")
    step = _NamedStep(watch, text, name.split("."))
    if module not in _MAIN or watch.plan.get("is_late"):
        watch.patches.after_import(module, step.wrap_in)
    if not watch.plan.get("is_late") and _may_be_main(module):
        step.await_definition(module)


def _may_be_main(module: str) -> bool:
    with open("/proc/self/cmdline", errors="replace") as file:
        words = file.read().split("\0")
    scripts = {os.path.basename(word)[:-3] for word in words if word.endswith(".py")}
    is_named = module in words or module.rpartition(".")[2] in scripts
    return is_named or module in _MAIN or "--multiprocessing-fork" in words


class _NamedStep:
    def __init__(self, watch: Watch, text: str, names: list[str]) -> None:
        self._watch, self._text, self._names = watch, text, names
        self._running: list[object] = []

    def wrap_in(self, owner: Any) -> None:
        """Wrap the function, or note why it cannot be a step."""
        for name in self._names[:-1]:
            owner = getattr(owner, name, None)
        function = getattr(owner, self._names[-1], None)
        inner = inspect.unwrap(function) if callable(function) else None
        lazy = (
            inspect.isgeneratorfunction,
            inspect.iscoroutinefunction,
            inspect.isasyncgenfunction,
        )
        if function is None:
            problem = "does not exist"
        elif inspect.isclass(function) or not inspect.isroutine(inner):
            problem = "is not a function"
        elif any(is_lazy(inner) for is_lazy in lazy):
            problem = "returns before its work is done, as a generator or coroutine does"
        else:
            self._watch.patches.wrap(owner, self._names[-1], self._call, unless=self._running)
            return
        note(self._watch.folder, current_rank(), "no_step", reason=f"`{self._text}` {problem}")

    def _call(self, *args: Any, **kwargs: Any) -> Hook:
        self._watch.samples.add_input(self, batch_among(args, kwargs), 1)
        self._running.append(None)
        try:
            yield
        finally:
            self._running.pop()
        self._watch.end_step(NAMED, f"the calls of {self._text}")

    def await_definition(self, module: str) -> None:
        """The script is never imported, so follow its lines until it has defined the function."""

        def is_script(names: dict[str, Any]) -> bool:
            stem = os.path.splitext(os.path.basename(names.get("__file__") or ""))[0]
            spec_name = getattr(names.get("__spec__"), "name", None)
            return module in (*_MAIN, spec_name) or module.rpartition(".")[2] == stem

        def on_call(frame: Any, event: str, value: Any) -> Any:
            names = frame.f_globals
            is_main = frame.f_code.co_name == "<module>" and names.get("__name__") in _MAIN
            return on_line if is_main and is_script(names) else None

        def on_line(frame: Any, event: str, value: Any) -> Any:
            if self._names[0] not in frame.f_globals:
                return on_line
            sys.settrace(None)
            frame.f_trace, owner = None, _Globals()
            owner.__dict__ = frame.f_globals
            self.wrap_in(owner)
            return None

        sys.settrace(on_call)
