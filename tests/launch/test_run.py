"""`leverbook run`: a command as it was typed."""

import itertools
import json
import os
import pty
import signal
import subprocess
import sys
import textwrap
import zlib
from importlib.util import find_spec
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leverbook import InputError, jobs
from leverbook.jobs import child, foreground, hang_watch, requests
from leverbook.reports.launch import describe_job
from leverbook.runs import Run
from support import LEVERBOOK, leverbook, read_result
from support.mutations import mutated_json
from support.workloads import SAYS_UNTIL_IT_BEGINS, WAITS, run_script, wait_for

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")
ONE_STEP = "import torch\ntorch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1).step()"
# For what needs a terminal or signals, and no report.
WITHOUT_REPORT = """
import sys
from leverbook import jobs
run = jobs.run_command(jobs.command_workload(sys.argv[2:]), sys.argv[1], has_terminal=True)
print(run.state, run.failure and run.failure.cause)
"""


def run_python(folder, script, *arguments, **keys):
    (folder / "train.py").write_text(textwrap.dedent(script))
    workload = jobs.command_workload([sys.executable, "train.py", *arguments], folder, **keys)
    return jobs.run_command(workload, folder / "run")


@pytest.mark.slow
def test_the_command_keeps_its_words_environment_and_streams(tmp_path):
    script = """if True:
        import json, os, sys, zlib
        sums = {name: zlib.crc32(os.fsencode(value)) for name, value in os.environ.items()}
        print(json.dumps([sys.argv[1:], sums, os.getcwd(), input()]))
        print("to stderr", file=sys.stderr)
    """
    words = ["--steps", "a b", "{epoch}", "{{x}}", "${nodes}", "", "--", "-h"]
    command = [*LEVERBOOK, "run", "--", sys.executable, "-c", script, *words]
    done = subprocess.run(command, cwd=tmp_path, input="typed\n", capture_output=True, text=True)
    argv, env, cwd, typed = json.loads(done.stdout.splitlines()[0])
    assert (argv, cwd, typed) == (words, str(tmp_path), "typed")
    ours = {name: zlib.crc32(os.fsencode(value)) for name, value in os.environ.items()}
    changed = {name for name in {*env, *ours} if env.get(name) != ours.get(name)}
    assert {name for name in changed if not name.startswith("LEVERBOOK_")} <= {
        "PYTHONPATH",
        "LC_CTYPE",
        "LINES",
        "COLUMNS",
    }
    [folder] = tmp_path.glob("outputs/run-*")
    assert done.stderr.startswith("to stderr\n")
    assert "to stderr\n" in (folder / "logs/output.log").read_text()
    result = read_result(folder)
    assert (done.returncode, result["stage"], result["state"]) == (1, "run", "COMPLETED")
    assert "no process was seen to import PyTorch" in done.stderr
    workload = jobs.load_workload(folder / "workload.yaml")
    again = requests.run_request(foreground._plan(workload, folder), [])
    assert (again.argv[3:], again.cwd, again.once_per) == (words, str(tmp_path), "job")


@pytest.mark.parametrize("cut", range(1, 16, 3))
def test_a_secret_is_hidden_wherever_the_output_is_cut(cut):
    printed = b"key hunter2x, hun"
    shown = child.without_secrets([printed[:cut], printed[cut:], b""], [b"hunter2x"])
    assert b"".join(shown) == b"key ********, hun"


def test_a_command_in_a_terminal_sees_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", WITHOUT_REPORT, tmp_path, "sh", "-c", "[ -t 1 ] && echo yes"]
    subprocess.run(command, stdout=theirs, stderr=theirs, check=True)
    assert os.read(ours, 1000) == b"yes\r\nCOMPLETED None\r\n"
    assert (tmp_path / "logs/output.log").read_bytes() == b"yes\n"


@pytest.mark.parametrize(
    ("number", "ending"),
    [
        (signal.SIGUSR1, "COMPLETED None"),
        (signal.SIGINT, "CANCELLED interrupted"),
        (signal.SIGTERM, "CANCELLED cancelled"),
    ],
)
@pytest.mark.slow
def test_signals_reach_the_command(tmp_path, number, ending):
    script = "import os, signal, sys, time\nsignal.signal(signal.SIGUSR1, lambda *_: sys.exit())\n"
    script += "print(os.getpid(), flush=True); time.sleep(600)"
    command = [sys.executable, "-c", WITHOUT_REPORT, tmp_path, sys.executable, "-c", script]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as ours:
        pid = int(ours.stdout.readline())
        ours.send_signal(number)
        assert ours.stdout.read().strip() == ending
    assert not psutil.pid_exists(pid)


def test_what_the_command_leaves_running_is_left_alone(tmp_path):
    script = "import subprocess; print(subprocess.Popen(['sleep', '600']).pid)"
    daemon = psutil.Process(int(run_python(tmp_path, script).logs[0].read_text()))
    assert daemon.status() == psutil.STATUS_SLEEPING
    daemon.kill()


@pytest.mark.slow
def test_a_stall_ends_the_command_with_its_stack(tmp_path):
    (tmp_path / "train.py").write_text(WAITS)
    words = [*SAYS_UNTIL_IT_BEGINS, sys.executable, "train.py", tmp_path]
    run = jobs.run_command(jobs.command_workload(words, tmp_path, stall_time="3s"), tmp_path / "a")
    assert (run.state, run.failure.cause) == ("FAILED", "stalled")
    assert "train.py" in (run.folder / "stacks/rank-0.txt").read_text()
    wait_for(lambda: not psutil.pid_exists(int(run.logs[0].read_text().split()[0])))


@needs_torch
@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.long
def test_ranks_that_hang_are_ended_early_and_ranks_at_work_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(hang_watch, "HANG_SECONDS", 3.0)
    script = """
        import sys, time, torch, torch.distributed as dist, torch.multiprocessing as mp

        def main(rank):
            dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
            if rank == 1:
                for _ in range(50):
                    with open("/dev/null", "wb") as checkpoint:
                        checkpoint.write(bytes(2 << 20))
                    time.sleep(0.1)
                # As on a GPU: no bytes and no new memory, but one function after another.
                for layer in range(50):
                    exec(f"def layer_{layer}(): time.sleep(0.1)\\nlayer_{layer}()")
                open("saved", "w")
                time.sleep(600)
            dist.barrier()

        mp.start_processes(main, nprocs=2, start_method="fork")
    """
    run = run_python(tmp_path, script, str(tmp_path / "store"))
    assert (run.failure.cause, (tmp_path / "saved").exists()) == ("stalled", True)
    assert len(list(run.folder.glob("dumps/collectives-rank-*"))) == 2


@pytest.mark.parametrize(
    ("words", "env", "keys", "said"),
    [
        ([], {}, {}, "no command"),
        (["no-such-program"], {}, {}, "activate its environment"),
        (["train.py"], {}, {}, "write `python train.py`"),
        (["python train.py"], {}, {}, "leave out the quotes"),
        ([sys.executable, "trian.py"], {}, {}, "trian.py, which is not in"),
        (["sbatch", "job.sh"], {}, {}, "inside it"),
        (["true"], {}, {"steps": 0}, "at least 1"),
        (["true"], {}, {"samples_per_step": -1.0}, "positive number"),
        (["true"], {}, {"step": "generate"}, "module:function"),
        (["true"], {}, {"profiler": "vtune"}, "one of torch, rocprofv3"),
        (["true"], {}, {"profiler": "nsys"}, "nsys is not on PATH"),
        (["true"], {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}, {}, "run -- srun"),
    ],
)
def test_what_cannot_run_is_refused(tmp_path, monkeypatch, words, env, keys, said):
    (tmp_path / "train.py").touch()
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=said):
        jobs.command_workload(words, tmp_path, **keys)


def test_a_refusal_leaves_nothing_and_a_users_workload_file_is_kept(tmp_path):
    done = leverbook("run", "--steps", "many", "--", "true", cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    (tmp_path / "workload.yaml").write_text("mine")
    with pytest.raises(InputError, match="yaml' of yours"):
        jobs.run_command(jobs.command_workload("true"), tmp_path)


def test_the_workload_file_names_a_secret_and_does_not_hold_it(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    words = [
        "HF_TOKEN=hunter2hunter2",
        "echo",
        "--api-key",
        "0123456789abcdef",
        "--password=swordf1sh",
    ]
    run = jobs.run_command(jobs.command_workload(words), tmp_path)
    ours = [p for p in tmp_path.rglob("*") if p.is_file() and p not in run.logs]
    assert not [p for p in ours for s in (b"hunter2", b"swordf1sh") if s in p.read_bytes()]
    workload = jobs.load_workload(tmp_path / "workload.yaml")
    with pytest.raises(InputError, match="export SECRET_2"):
        requests.run_request(foreground._plan(workload, tmp_path), [])
    monkeypatch.setenv("SECRET_2", "swordf1sh")
    monkeypatch.setenv("HF_TOKEN", "hunter2hunter2")
    again = requests.run_request(foreground._plan(workload, tmp_path), [])
    assert (again.argv, again.env["HF_TOKEN"]) == (words[1:], "hunter2hunter2")


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Stand-ins that say how they were called, and start the program that follows their flags."""
    for name in ("nsys", "rocprofv3", "srun"):
        (tmp_path / name).write_text(
            f'#!/bin/sh\necho "{name} $*"\n'
            'while case $1 in nsys|rocprofv3|sh) false;; esac; do shift; done\nexec "$@"\n'
        )
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")


@pytest.mark.slow
@pytest.mark.long
def test_an_srun_from_a_login_node_is_not_said_to_run_on_this_machine(tmp_path, monkeypatch):
    def job_line(*words):
        run = jobs.run_command(jobs.command_workload(words, profiler="none"), tmp_path / "run")
        return dict(describe_job(run).to_numpy())["Job"]

    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    (srun := tmp_path / "srun").write_text('#!/bin/sh\nSLURM_JOB_ID=77 exec "$@"\n')
    srun.chmod(0o755)
    (script := tmp_path / "train.py").write_text(ONE_STEP)
    assert job_line(srun, "true") == "Started by srun, COMPLETED"
    assert job_line("true").startswith("On this machine")
    if find_spec("torch"):
        assert job_line(srun, sys.executable, script) == "SLURM job 77, COMPLETED"


def test_an_outside_profiler_goes_inside_srun(tmp_path, tools):
    words = ["srun", "-p", "test", "-N", "2", "sh", "-c", "echo trained"]
    run = jobs.run_command(jobs.command_workload(words, profiler="rocprofv3"), tmp_path / "run")
    srun, tool, last = run.logs[0].read_text().splitlines()
    assert (srun, last) == (f"srun -p test -N 2 {tool}", "trained")
    assert f"--output-directory {run.folder}/traces" in tool
    assert (
        json.loads((run.folder / "ranks/plan.json").read_text())["profile"]["tool"] == "rocprofv3"
    )
    (tmp_path / "job.sh").write_text("srun python train.py")
    with pytest.raises(InputError, match="cannot follow"):
        jobs.command_workload("bash job.sh", tmp_path, profiler="nsys")


def test_an_outside_profiler_records_only_the_chosen_ranks(tmp_path, tools):
    profile = {"tool": "nsys", "ranks": [1]}
    run = run_script(tmp_path, command="sh -c :", ranks_per_node=2, profile=profile)
    assert [log.read_text()[:12] for log in run.logs] == ["", "nsys profile"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    run = jobs.run_command(jobs.command_workload("false"), tmp_path_factory.mktemp("run"))
    return (run.folder / "manifest.json").read_text()


def test_the_manifest_is_a_record_and_still_reads_as_its_file(tmp_path, stored):
    manifest = Run(tmp_path, json.loads(stored)).manifest
    assert (manifest.workload.command, manifest.failure.cause) == (["false"], "error")
    assert dict(manifest) == json.loads(stored)
    lacking = json.loads(stored)
    del lacking["workload"]["command"]
    with pytest.raises(InputError, match=r"manifest.json: is damaged \(it lacks `command`"):
        Run(tmp_path, lacking)


@given(data=st.data())
def test_a_damaged_manifest_opens_or_is_refused(tmp_path, stored, data):
    manifest = data.draw(mutated_json(json.loads(stored)))
    (tmp_path / "ranks").mkdir(exist_ok=True)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    try:
        assert jobs.read_run(tmp_path).foms["step_time_s"] is None
    except InputError as error:
        assert "manifest.json" in str(error)


@pytest.mark.parametrize(
    ("bytes_a_look", "ranks_in_sight", "waiting", "ended_after_s"),
    [(0, 2, 1, 120), (0, 1, 1, 1830), (0, 2, 0, 1830), (1 << 30, 2, 1, None)],
)
def test_a_quiet_job_is_ended_only_without_signs_of_life(
    tmp_path, stored, bytes_a_look, ranks_in_sight, waiting, ended_after_s
):
    for name in ("ranks", "dumps"):
        (tmp_path / name).mkdir()
    for rank in (0, 1):
        (tmp_path / f"dumps/process-rank-{rank}.json").touch()
    (tmp_path / "manifest.json").write_text(stored)
    written = itertools.count(0, bytes_a_look)

    def sum_of(order):
        if order == "positions":
            return {"ranks": ranks_in_sight, "waiting_ranks": waiting, "checksum": 7}
        return {"bytes": next(written), "page_faults": 0, "waiting_for_disk": 0}

    watch = hang_watch.HangWatch(tmp_path, SimpleNamespace(sum_of=sum_of), 1800)
    assert next(filter(watch.hangs, range(0, 7200, 15)), None) == ended_after_s
