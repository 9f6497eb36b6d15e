"""Plain `python` in a command, from a shell whose environment is not activated."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from leverbook.jobs.interpreter import own_program
from support.workloads import run_script

OURS = str(Path(sys.executable).with_name("python"))


def put_python_on_path(folder, monkeypatch, flags):
    (folder / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" {flags} "$@"\n')
    (folder / "python").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:/usr/bin:/bin")


@pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")
@pytest.mark.parametrize(
    ("command", "script", "flags", "is_replaced"),
    [
        ("python -u train.py", "import os, torch.nn as nn", "-S", True),
        ("python -m train", "from model import Net", "-S", True),
        ("python -m torch.distributed.run train.py", "", "-S", True),
        ("python train.py", "import torch", "", False),
        ("python train.py", "import jax\ntry:\n    import torch\nexcept: pass", "-S", False),
    ],
)
def test_only_a_python_that_is_bound_to_fail_is_replaced(
    tmp_path, monkeypatch, command, script, flags, is_replaced
):
    put_python_on_path(tmp_path, monkeypatch, flags)
    (tmp_path / "train.py").write_text(script)
    (tmp_path / "model.py").write_text("import train\nfrom torch import nn")
    own = own_program(command.split(), tmp_path, {})
    assert (own and own[0]) == (OURS if is_replaced else None)


def test_the_run_says_which_python_it_took(tmp_path, monkeypatch):
    (tmp_path / "bash").symlink_to(shutil.which("bash"))
    monkeypatch.setenv("PATH", str(tmp_path))
    run = run_script(tmp_path, command="python train.py")
    assert (run.state, run.manifest["workload"]["command"][0]) == ("COMPLETED", OURS)
    assert run.warnings[0].startswith("There is no `python` on PATH")
