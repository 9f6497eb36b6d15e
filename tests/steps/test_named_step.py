"""`step: module:function`, and jobs in which no step can be found. None of them needs PyTorch."""

import pytest

from support.workloads import run_script

pytestmark = pytest.mark.slow
SCRIPT = """
import numpy

class Engine:
    def answer(self, batch, depth=2):
        return depth and self.answer(batch, depth - 1)

def serve(batch):
    return Engine().answer(batch)

def stream():
    yield

for _ in map(serve, (numpy.ones((6, 3)) for _ in range(20))):
    list(stream())
"""


@pytest.mark.parametrize("step", ["train:serve", "train.py:Engine.answer", "numpy:ones"])
def test_each_outermost_call_is_a_step(tmp_path, step):
    run = run_script(tmp_path, SCRIPT, step=step, profile=False)
    assert (run.failure, run.steps_done, run.timed_steps) == (None, 20, 15)
    assert run.samples_per_step == (None if step == "numpy:ones" else 6)
    assert step in run.step_rule


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (None, "name the function that makes one step"),
        ("train:srve", "`train:srve` was never called"),
        ("numpy:onse", "`numpy:onse` does not exist"),
        ("train:stream", "returns before its work is done"),
    ],
)
def test_a_job_with_no_step_says_what_to_set(tmp_path, step, reason):
    run = run_script(tmp_path, SCRIPT, step=step)
    assert run.foms["step_time_s"] is None
    assert reason in run.unknown["step_time_s"]


def test_a_fault_of_the_timer_is_reported_and_the_job_goes_on(tmp_path):
    script = "import leverbook_onnode.timer as timer\ndel timer.StepTimer.step\n"
    run = run_script(tmp_path, script + SCRIPT + "print('finished')", step="train:serve")
    assert (run.failure.blame, run.manifest.exit_code) == ("instrumentation", 0)
    assert "finished" in run.logs[0].read_text()
