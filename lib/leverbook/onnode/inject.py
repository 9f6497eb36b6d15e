"""Prepare each Python process of a rank: stack dumps, the user's hooks, and a wait for torch."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib.util
import os
import runpy
import sys
import traceback
from typing import Any, Callable, NoReturn

from .records import STACK_SIGNAL, note, read_json

OUR_FAULT = "leverbook: the step timer failed"
_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate"}


def install() -> None:
    folder, rank = os.environ["LEVERBOOK_RUN"], os.environ.get("RANK", "0")
    try:
        plan = read_json(os.path.join(folder, "ranks", "plan.json"))
        stacks = os.path.join(folder, "stacks", f"rank-{rank}.txt")
        descriptor = os.open(stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)
        if not faulthandler.is_enabled():
            # A crash in native code otherwise leaves no word of where the script was.
            faulthandler.enable(2)
        hooks_run: list[str] = []
        _after_import("torch", lambda torch: _watch(torch, folder, plan, hooks_run))
    except Exception:
        give_up(folder, rank)
    if _may_train():
        if os.environ.get("LOCAL_RANK") == "0" and "LEVERBOOK_HOOKED" not in os.environ:
            _record_software(folder)
        os.environ["LEVERBOOK_HOOKED"] = rank
        for path in plan["hooks"]:
            _run_hook(path, folder, rank)
            hooks_run.append(path)


def give_up(folder: str, rank: object) -> NoReturn:
    """End the process over the exception being handled, and say that the fault is ours."""
    print(f"{OUR_FAULT}\n{traceback.format_exc()}", file=sys.stderr)
    fail(folder, rank, "instrumentation", traceback.format_exc())


def fail(folder: str, rank: object, cause: str, detail: str) -> NoReturn:
    # Not an exception: Python would print it and go on, and so would many a script.
    with contextlib.suppress(OSError):
        note(folder, rank, "failure", cause=cause, detail=detail)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(1)


def _may_train() -> bool:
    """Tell a rank's own process from the launcher above it and the helpers below it."""
    with open("/proc/self/cmdline", errors="replace") as file:
        words = file.read().split("\0")
    if _LAUNCHERS & {os.path.basename(word) for word in words[:4]}:
        return False
    # A forked child inherits what the hooks did, so a spawned one gets the same.
    is_spawned = "--multiprocessing-fork" in words
    return is_spawned or os.environ.get("LEVERBOOK_HOOKED") != os.environ.get("RANK", "0")


def _record_software(folder: str) -> None:
    """Only this process sees the container and the environment that the workload runs in."""
    with contextlib.suppress(Exception):
        from .platform_capture import save

        save(os.path.join(folder, "platform"), "software")


def _run_hook(path: str, folder: str, rank: str) -> None:
    # Python has not yet put the script's folder on the path.
    near = [os.path.dirname(path), os.getcwd()]
    sys.path[:0] = near
    try:
        runpy.run_path(path, run_name="__main__")
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            traceback.print_exc()
            fail(folder, rank, "hook", f"{path}\n{traceback.format_exc()}")
    for entry in near:
        with contextlib.suppress(ValueError):
            sys.path.remove(entry)
    note(folder, rank, "hook", path=path)


def _watch(torch: Any, folder: str, plan: dict[str, Any], hooks_run: list[str]) -> None:
    try:
        from .watch import Watch

        Watch(torch, folder, plan, hooks_run).install()
    except Exception:
        give_up(folder, os.environ.get("RANK", "0"))


def _after_import(name: str, action: Callable[[Any], None]) -> None:
    """Call `action` on a module once the script has imported it. We never import it first."""

    class Finder:
        is_searching = False

        def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
            if fullname != name or self.is_searching:
                return None
            self.is_searching = True
            try:
                spec: Any = importlib.util.find_spec(name)
            finally:
                self.is_searching = False
            if spec is not None and spec.loader is not None:
                execute = spec.loader.exec_module

                def execute_then_act(module: Any) -> None:
                    execute(module)
                    if module.__name__ == name and self in sys.meta_path:
                        sys.meta_path.remove(self)
                        action(module)

                spec.loader.exec_module = execute_then_act
            return spec

    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, Finder())
