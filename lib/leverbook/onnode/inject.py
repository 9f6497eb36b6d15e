"""Prepare each Python process of a job: stack dumps, the user's hooks, and the watch for steps."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import runpy
import sys
import traceback
from typing import Any

from . import dumps, frameworks
from .faults import OUR_FAULT, fail, give_up, report_fault
from .identity import current_rank, placement
from .records import STACK_SIGNAL, note, read_json
from .watch import Watch

__all__ = ["OUR_FAULT", "install"]

_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate-launch", "accelerate.commands.launch"),
    *("deepspeed", "ds", "deepspeed.launcher.runner", "deepspeed.launcher.launch"),
}


def install() -> None:
    folder, (rank, _, local_rank) = os.environ["LEVERBOOK_RUN"], placement()
    try:
        plan = read_json(os.path.join(folder, "ranks", "plan.json"))
        stacks = os.path.join(folder, "stacks", f"rank-{rank}.txt")
        descriptor = os.open(stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)
        if not faulthandler.is_enabled():
            # A crash in native code otherwise leaves no word of where the script was.
            faulthandler.enable(2)
        with open("/proc/self/cmdline", errors="replace") as file:
            words = file.read().split("\0")
        if os.path.basename(_program(words)) in _LAUNCHERS:
            return
        watch: Watch = Watch(folder, plan, lambda: _on_fault(watch))
        watch.patches.after_import("torch", lambda torch: _torch_imported(torch, folder, plan))
        frameworks.install(watch)
        os.register_at_fork(after_in_child=watch.forked)
    except Exception:
        give_up(folder)
    if _is_helper(words):
        return
    if not local_rank and "LEVERBOOK_HOOKED" not in os.environ:
        _record_software(folder)
    os.environ["LEVERBOOK_HOOKED"] = _mark()
    for path in plan["hooks"]:
        _run_hook(path, folder)
        watch.facts.hooks_run.append(path)


def _on_fault(watch: Watch) -> None:
    """The job may be one that matters, so it goes on, unless it was ours to stop."""
    if watch.plan["stop_after"] is not None:
        give_up(watch.folder)
    report_fault(watch.folder)
    watch.abandon()


def _torch_imported(torch: Any, folder: str, plan: dict[str, Any]) -> None:
    dumps.install(torch, folder, plan)
    note(folder, current_rank(), "torch")


def _program(words: list[str]) -> str:
    """Return the script or module that a Python command line runs."""
    for previous, word in zip(words, words[1:]):
        if not word.startswith("-") and previous not in ("-W", "-X"):
            return word
    return ""


def _mark() -> str:
    return f"{os.environ.get('RANK')} {os.environ.get('LOCAL_RANK')}"


def _is_helper(words: list[str]) -> bool:
    """Tell the programs that a rank starts for itself from those that are ranks in their turn."""
    # A forked child inherits what the hooks did, so a spawned one gets the same.
    if "--multiprocessing-fork" in words or "LEVERBOOK_HOOKED" not in os.environ:
        return False
    # Compilers' workers and multiprocessing's own processes, and not a script that a wrapper runs.
    is_script = _program(words).endswith(".py") and "-packages" not in _program(words)
    return os.environ["LEVERBOOK_HOOKED"] == _mark() and not is_script


def _record_software(folder: str) -> None:
    """Only this process sees the container and the environment that the workload runs in."""
    with contextlib.suppress(Exception):
        from .platform_capture import save

        save(os.path.join(folder, "platform"), "software")


def _run_hook(path: str, folder: str) -> None:
    # Python has not yet put the script's folder on the path.
    near = [os.path.dirname(path), os.getcwd()]
    sys.path[:0] = near
    try:
        runpy.run_path(path, run_name="__main__")
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            traceback.print_exc()
            fail(folder, "hook", f"{path}\n{traceback.format_exc()}")
    for entry in near:
        with contextlib.suppress(ValueError):
            sys.path.remove(entry)
    note(folder, current_rank(), "hook", path=path)
