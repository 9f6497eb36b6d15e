"""Who starts the ranks, and keeping our code on Python's path whatever a wrapper does."""

import json
import os
import shutil
import subprocess
import sys
import venv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leverbook import jobs
from leverbook.files import shipped
from leverbook.jobs.script import stage_code
from leverbook.onnode.job_environment import keep_code_in, run_variables, with_code
from support.workloads import run_script

BATCH = """#!/bin/bash
#SBATCH --nodes=2   # was: srun
module load deepspeed
LAUNCHER="torchrun \\
  --nproc_per_node 8"
$LAUNCHER train.py --strategy srun
"""
FILES = {
    "job.sbatch": BATCH,
    "windows.sh": BATCH.replace("\n", "\r\n"),
    "spread.sh": "cd /x && time srun --label bash $HERE/job.sbatch\n",
    "ranks.sh": "srun python train.py\n",
    "plain.sh": "echo use srun or torchrun\npip install accelerate deepspeed\npython train.py\n",
    "loop.sh": "source loop.sh\n",
    "launch": "#!/usr/bin/env bash\nexec accelerate launch train.py\n",
    "spawns.py": "os.environ['RANK'] = str(rank)\nmp.spawn(main, nprocs=2)\n",
    "either.py": "if os.environ.get('LOCAL_RANK') is None:\n    mp.spawn(main)\n",
}


@pytest.mark.parametrize(
    ("command", "started_per", "tasks"),
    [
        ("python train.py --launcher torchrun", "rank", 4),
        ("python -m train --strategy deepspeed --launcher srun", "rank", 4),
        ("{python} -m torch.distributed.run train.py", "node", 1),
        ("uv run --frozen torchrun train.py", "node", 1),
        ("accelerate launch train.py", "node", 1),
        ("deepspeed --no_ssh --node_rank 0 train.py", "node", 1),
        ("deepspeed train.py", "job", 4),
        ("mpirun -np 4 python train.py", "job", 4),
        ("bash job.sbatch", "node", 1),
        ("bash -e windows.sh", "node", 1),
        ("./launch", "node", 1),
        ("bash spread.sh", "job", 1),
        ("bash ranks.sh", "job", 4),
        ("bash -lc 'source env.sh; torchrun train.py'", "node", 1),
        ("bash plain.sh", "rank", 4),
        ("bash loop.sh", "rank", 4),
        ("python spawns.py", "node", 1),
        ("python either.py", "rank", 4),
    ],
)
def test_a_command_with_its_own_launcher_is_not_started_for_each_rank(
    tmp_path, command, started_per, tasks
):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text, newline="")
    workload = jobs.Workload(command, ranks_per_node=4, directory=str(tmp_path))
    assert (workload.started_per, workload.tasks_per_node) == (started_per, tasks)
    assert workload.changed(once_per="rank").started_per == "rank"


@given(cut=st.integers(0, len(BATCH)), noise=st.binary(max_size=30))
def test_any_script_gives_an_answer(tmp_path, cut, noise):
    (tmp_path / "job.sh").write_bytes(BATCH[:cut].encode() + noise + BATCH[cut:].encode())
    workload = jobs.Workload("bash job.sh", directory=str(tmp_path))
    assert workload.started_per in ("process", "node", "job")


def test_a_lone_process_is_not_made_a_rank(tmp_path):
    script = "import json, os; print(json.dumps(list(os.environ)))"
    run = run_script(tmp_path, script, env={"LOCAL_RANK": None})
    added = set(json.loads(run.logs[0].read_text())) - set(os.environ)
    names = [name for name in added if not name.startswith("LEVERBOOK_")]
    assert not [name for name in names if any(w in name for w in ("RANK", "WORLD", "MASTER"))]


def test_a_lone_process_that_needs_to_be_a_rank_is_started_again_as_one(tmp_path):
    run = run_script(tmp_path, "import os; print(os.environ['LOCAL_RANK'], os.environ['RANK'])")
    assert (run.state, run.logs[0].read_text()) == ("COMPLETED", "0 0\n")
    assert "once_per: rank" in run.warnings[0]


def test_a_script_that_holds_its_launcher_runs_once(tmp_path):
    (tmp_path / "workload").mkdir()
    (tmp_path / "workload/job.sbatch").write_text(
        'torchrun() { echo "$PET_NPROC_PER_NODE ranks, ${RANK-none}"; }\ntorchrun train.py\n'
    )
    run = run_script(tmp_path, command="bash job.sbatch", ranks_per_node=2)
    assert [log.read_text() for log in run.logs] == ["2 ranks, none\n"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Our staged code, and another environment's Python, which has nothing of ours."""
    folder = tmp_path_factory.mktemp("a $job")
    stage_code(folder / "code")
    for name in ("ranks", "stacks", "src"):
        (folder / name).mkdir()
    (folder / "ranks/plan.json").write_text('{"hooks": []}')
    (folder / "src/mine.py").touch()
    (folder / "check.py").write_text(
        "import mine, sys\nprint('leverbook_onnode.inject' in sys.modules)"
    )
    venv.create(folder / "venv", symlinks=True)
    return folder


def started(job, *argv, **env):
    code = str(job / "code")
    env |= {"PATH": f"{job}/venv/bin:{os.defpath}"} | run_variables(str(job), code)
    argv, env = keep_code_in(argv, code), with_code(env, code, True)
    return subprocess.run(argv, cwd=job, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    "script",
    [
        "export PYTHONPATH=src\npython check.py",
        "set -euo pipefail\nunset PYTHONPATH\nexport PYTHONPATH=src\nexec venv/bin/python check.py",
        "PYTHONPATH=src python check.py",
        "A=1 PYTHONPATH=$PWD/src python3 -u check.py | cat",
        "main() { export PYTHONPATH=src; (python check.py); }\nmain",
        "export PYTHONPATH=src\nbash -c 'python check.py' & wait",
        "PYTHONPATH=src exec python check.py",
        "env PYTHONPATH=src python check.py",
        "exec env PYTHONPATH=src python check.py",
        'PY=venv/bin/python\nPYTHONPATH=src "$PY" check.py',
    ],
)
def test_a_bash_wrapper_that_sets_the_python_path_keeps_the_timer(job, script):
    done = started(job, "bash", "-c", script)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_so_does_a_command_that_sets_it_itself(job):
    assert started(job, "env", "PYTHONPATH=src", "python", "check.py").stdout == "True\n"


def test_a_bash_wrapper_behaves_as_it_did(job):
    (job / "modules.sh").write_text("module() { echo loaded $1; }")
    script = """set -x
        module rocm; false; echo $?; true last; echo $_
        PYTHONPATH=src python -c 'exit(3)'; echo $? $(type -t python)
        false | true; echo ${PIPESTATUS[0]}
    """
    env = {"BASH_ENV": "modules.sh", "PATH": f"{job}/venv/bin:{os.defpath}"}
    plain = subprocess.run(["bash", "-c", script], cwd=job, env=env, capture_output=True, text=True)
    done = started(job, "bash", "-c", script, BASH_ENV="modules.sh")
    assert done.stdout == plain.stdout == "loaded rocm\n1\nlast\n3 file\n1\n"
    assert "_leverbook" not in done.stderr


def test_where_leverbook_is_installed_no_wrapper_can_hide_the_timer(job, tmp_path):
    venv.create(tmp_path, symlinks=True)
    shutil.copy(shipped("templates", "leverbook.pth"), next(tmp_path.glob("lib/*/site-packages")))
    script = f"PYTHONPATH=src {tmp_path}/bin/python check.py"
    assert started(job, "sh", "-c", script).stdout == "True\n"
    outside = subprocess.run(["sh", "-c", script], cwd=job, capture_output=True, text=True)
    assert outside.stdout == "False\n"


def test_a_launcher_that_passes_on_only_the_python_path_is_enough(tmp_path):
    line = (
        'env -i PYTHONPATH="$PYTHONPATH" "$0" -c "import os; print(os.environ[\'LEVERBOOK_RUN\'])"'
    )
    run = jobs.run_command(jobs.command_workload(["sh", "-c", line, sys.executable]), tmp_path)
    assert run.logs[0].read_text() == f"{tmp_path}\n"
