"""How a hook says what it changed, and at which line of the script. A `proof` looks for that."""

import os
import sys
import sysconfig

_HOOKS = os.path.dirname(os.path.abspath(__file__))
_LIBRARIES = ("site-packages", "dist-packages", "leverbook_onnode")
_said = set()


def changed(name, value, subject="", variable=None):
    """Print a change once. `variable` is the changed object, where the script has a name for it."""
    frame, through_trainer = script_frame()
    if through_trainer:
        subject = "Trainer"
    elif frame is not None and variable is not None:
        names = {**frame.f_globals, **frame.f_locals}
        subject = next((key for key, held in names.items() if held is variable), subject)
    place = f", {os.path.abspath(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
    _say(f"lever: {name}={value} ({subject}{place})")


def unchanged(why):
    """Print why the hook left something as it was."""
    _say(f"lever: unchanged: {why}")


def script_frame():
    """Return the innermost frame of the user's own code, and whether it called a Trainer."""
    frame, through_trainer = sys._getframe(1), False
    while frame is not None:
        path = frame.f_code.co_filename
        through_trainer |= path.endswith(os.path.join("transformers", "trainer.py"))
        is_library = any(part in path.split(os.sep) for part in _LIBRARIES)
        is_ours = os.path.dirname(os.path.abspath(path)) == _HOOKS or "sitecustomize" in path
        is_python = path.startswith(("<", sysconfig.get_path("stdlib")))
        if not (is_library or is_ours or is_python):
            return frame, through_trainer
        frame = frame.f_back
    return None, through_trainer


def _say(line):
    if line not in _said:
        _said.add(line)
        # On a line of its own, whatever a progress bar has left unfinished.
        print(f"\n{line}\n", end="", flush=True)
