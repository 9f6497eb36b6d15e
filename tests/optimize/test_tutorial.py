"""The tutorial's own script and commands. `test_unedited_scripts.py` times winners."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, read_result

pytestmark = pytest.mark.slow


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)


def final_loss(output):
    return re.search(r"trained in \S+ s, to a loss of (\S+)", output)[1]


@pytest.mark.timeout(1500)
def test_it_leads_from_a_slow_script_to_a_confirmed_gain(tmp_path):
    pytest.importorskip("torch")
    (script,), (run, optimize, winner, patch) = blocks("python"), blocks("sh")
    work = tmp_path / "work"
    work.mkdir()
    (work / "train.py").write_text(script)

    def typed(commands, **env):
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(
            ["bash", "-ec", commands],
            cwd=work,
            env=os.environ | env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    loss = final_loss(typed(run))
    assert read_result(work / "first")["advice"][0]["pattern"] == "slow_loader"

    assert "95% interval" in typed(optimize)
    result = read_result(work / "tuned")
    (tried,) = (lever for lever in result["levers"] if lever["verdict"] != "skipped")
    assert result["accepted"] == [tried["id"]] and tried["id"].startswith("loader_workers_")
    assert "advice" in tried["picked_because"]
    assert result["speedup"]["low"] > 1 and result["speedup"]["estimate"] > 1.5
    assert (work / "train.py").read_text() == script

    (tmp_path / "leverbook.py").write_text("raise ImportError('it is not installed')")
    said = typed(winner, PYTHONPATH=str(tmp_path))
    assert "lever: num_workers=" in said and final_loss(said) == loss
    assert f"DataLoader(SlowFiles(), batch_size=8, num_workers={tried['id'][-1]})" in typed(patch)
