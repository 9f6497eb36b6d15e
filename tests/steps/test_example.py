"""The example with a pretrained model, which is downloaded from the Hugging Face hub."""

import sys
from importlib.util import find_spec

import pytest

from leverbook import jobs
from support import leverbook, read_result


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not find_spec("transformers"), reason="transformers is not installed")
def test_distilgpt2_is_measured_with_nothing_stated(tmp_path):
    script = jobs.example_workload("distilgpt2").with_name("train.py")
    flags = ["--padding", "longest", "--batch", "1", "--accumulate", "2"]
    command = [sys.executable, script, *flags]
    done = leverbook("run", "--out", tmp_path, "--steps", "5", "--", *command, timeout=1700)
    assert done.returncode == 0, done.stderr
    result = read_result(tmp_path)
    assert (result["samples_per_step"], result["timed_steps"]) == (2, 5)
    assert "Trainer" in result["step_rule"]
    assert 5 < result["foms"]["tokens_per_s"] / result["foms"]["samples_per_s"] < 64
    assert "transformer.h.0" in (tmp_path / "tables" / "step_modules.csv").read_text()
