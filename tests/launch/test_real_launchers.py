"""Two real ranks under each launcher, and the workload file that `run` leaves, started again."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from leverbook import jobs
from leverbook.onnode.tasks import free_port
from support import ROOT

pytestmark = pytest.mark.slow
SCRIPTS = ROOT / "tests/steps/scripts"
BATCH_SCRIPT = """#!/bin/bash
#SBATCH --nodes=1
set -euo pipefail
export PYTHONPATH=$PWD
torchrun --master-port "$1" --nproc-per-node 2 "${@:2}"
"""
# accelerate leaves several CPU ranks to mpirun, and starts them itself only if told of GPUs.
COMMANDS = {
    "torch": "bash job.sbatch PORT SCRIPTS/plain.py .",
    "accelerate": "accelerate launch --multi_gpu --num_processes 2 --main_process_port PORT "
    "--no_python env ACCELERATE_USE_CPU=true python SCRIPTS/with_accelerate.py . --accumulate 2",
    "deepspeed": "deepspeed --num_accelerators 2 --master_port PORT --no_local_rank "
    "SCRIPTS/with_deepspeed.py . --stage 2 --accumulate 2",
    "lightning": "python SCRIPTS/with_lightning.py . --devices 2 --accumulate 2",
}


@pytest.fixture
def command(request, tmp_path, monkeypatch):
    if not find_spec(request.param):
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for name, value in {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "job.sbatch").write_text(BATCH_SCRIPT)
    words = COMMANDS[request.param].replace("PORT", str(free_port())).split()
    return [word.replace("SCRIPTS", str(SCRIPTS)) for word in words]


def assert_timed_once(run, folder):
    assert (run.failure, run.world_size, len(run.traces), run.warnings) == (None, 2, 2, [])
    ticks = [json.loads(line) for line in (folder / "clock-0.jsonl").read_text().splitlines()]
    assert len(ticks) == run.steps_done
    timed = run.steps.query("phase == 'timed'")["step"]
    (began, before), (ended, after) = ticks[timed.min() - 2], ticks[timed.max() - 1]
    own_rate = 2 * (after - before) / (ended - began)
    assert run.foms["samples_per_s"] == pytest.approx(own_rate, rel=0.05)


@pytest.mark.long
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("command", ["torch", "accelerate", "deepspeed"], indirect=True)
def test_run_finds_the_ranks_and_leaves_a_workload_that_starts_them_again(command, tmp_path):
    run = jobs.run_command(jobs.command_workload(command, tmp_path), tmp_path / "run")
    assert_timed_once(run, tmp_path)
    (tmp_path / "clock-0.jsonl").unlink()
    workload = jobs.load_workload(run.folder / "workload.yaml")
    assert (workload.nodes, workload.ranks_per_node) == (1, 2)
    assert_timed_once(jobs.launch(workload, jobs.load_site(None), tmp_path / "again"), tmp_path)


@pytest.mark.parametrize(
    ("command", "ranks"),
    [("torch", 2), pytest.param("lightning", 1, marks=pytest.mark.long)],
    indirect=["command"],
)
def test_launch_lets_a_command_start_its_own_ranks(command, ranks, tmp_path):
    workload = jobs.Workload(command, ranks_per_node=ranks, directory=str(tmp_path))
    assert_timed_once(jobs.launch(workload, jobs.load_site(None), tmp_path / "run"), tmp_path)
