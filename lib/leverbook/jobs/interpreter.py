"""Use Leverbook's own Python where the `python` or `torchrun` on PATH could only fail."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

_PROGRAMS = ("python", "python3", "torchrun")
_IMPORT = re.compile(r"^(?:from\s+(\w+)|import\s+([\w., ]+))", re.M)
_LACKS_TORCH = 7
_ASK = f"import importlib.util as u, sys; sys.exit(0 if u.find_spec('torch') else {_LACKS_TORCH})"


def own_program(
    argv: Sequence[str], folder: Path, env: Mapping[str, str | None]
) -> tuple[str, str] | None:
    """Return the program to run in place of the command's first word, and why."""
    name = argv[0]
    ours = Path(sys.executable).with_name(name) if name in _PROGRAMS else None
    if not ours or not ours.exists() or "PATH" in env:
        return None
    if not (found := shutil.which(name)):
        return str(ours), f"There is no `{name}` on PATH"
    if Path(found) == ours or name == "torchrun" or not find_spec("torch"):
        return None
    python_path = env.get("PYTHONPATH", os.environ.get("PYTHONPATH")) or ""
    if _needs_torch(argv, folder) and _lacks_torch(found, folder, python_path):
        return str(ours), f"The `{name}` on PATH ({found}) has no PyTorch"
    return None


def _needs_torch(argv: Sequence[str], folder: Path) -> bool:
    """Whether the script, or a module beside it that it imports, imports torch outright."""
    target = next((word for word in argv[1:] if not word.startswith("-")), "")
    is_module = "-m" in argv[1 : list(argv).index(target)] if target else False
    script = folder / (f"{target.replace('.', '/')}.py" if is_module else target)
    if is_module and target.startswith("torch."):
        return True
    waiting, seen = [script], {script}
    while waiting:
        with suppress(OSError):
            for found in _IMPORT.finditer(waiting.pop().read_text("utf-8-sig", "replace")):
                names = re.findall(r"(?:^|,)\s*(\w+)", found[1] or found[2])
                if "torch" in names:
                    return True
                modules = {script.with_name(f"{name}.py") for name in names} - seen
                waiting += modules
                seen |= modules
    return False


@functools.cache
def _lacks_torch(python: str, folder: Path, python_path: str) -> bool:
    env = {**os.environ, "PYTHONPATH": python_path}
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(
            [python, "-c", _ASK], cwd=folder, env=env, input=b"", capture_output=True, timeout=60
        )
        return done.returncode == _LACKS_TORCH
    return False
