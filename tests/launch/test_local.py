"""Runs on this machine. The scripts need no PyTorch, so each takes under a second."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from leverbook import InputError, jobs
from leverbook.jobs import launching
from leverbook.jobs.sidecars import Sidecar
from support.workloads import SAYS_UNTIL_IT_BEGINS, WAITS, run_script, wait_for, write_workload

pytestmark = pytest.mark.slow
ECHOES = """
import json, os, sys
with open(f"{sys.argv[1]}/{os.environ.get('RANK', 0)}.json", "w") as file:
    json.dump({"argv": sys.argv[2:], "env": dict(os.environ), "cwd": os.getcwd()}, file)
"""
HOSTILE = """a b,"c" 'd' $HOME $(touch pwned) `id`; e\\ \n{f} é"""


def echoed(run, rank=0):
    return json.loads((run.folder / "work" / f"{rank}.json").read_text())


def test_values_reach_every_rank_unchanged_with_its_rank_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("INHERITED", "1")
    run = run_script(
        tmp_path,
        ECHOES,
        command="{python} train.py {run_dir} {value} --x={value}",
        ranks_per_node=3,
        settings={"value": HOSTILE},
        env={"DIRECT": HOSTILE, "FILLED": "{value}", "INHERITED": None},
    )
    assert run.state == "COMPLETED"
    for rank in range(3):
        seen = echoed(run, rank)
        env = seen["env"]
        assert (seen["argv"], seen["cwd"]) == ([HOSTILE, f"--x={HOSTILE}"], f"{tmp_path}/workload")
        assert (env["DIRECT"], env["FILLED"], env.get("INHERITED")) == (HOSTILE, HOSTILE, None)
        assert (env["RANK"], env["LOCAL_RANK"], env["WORLD_SIZE"]) == (str(rank), str(rank), "3")
        assert (env["MASTER_ADDR"], env["MASTER_PORT"]) == (
            "127.0.0.1",
            echoed(run)["env"]["MASTER_PORT"],
        )
    assert not list(tmp_path.rglob("pwned"))
    assert sorted(os.listdir(tmp_path / "workload")) == ["train.py", "workload.yaml"]
    assert set(run.foms.values()) == {None}
    assert "Nothing was timed: no process was seen to import PyTorch" in run.warnings[0]


def test_secrets_reach_the_job_and_no_file_of_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "s3cret-from-the-shell")
    monkeypatch.setenv("PROXY", "http://me:s3cret-in-a-url@proxy:80")
    script = """
        import os, sys
        given = [*map(os.environ.get, ["AWS_SECRET_ACCESS_KEY", "PROXY", "HF_TOKEN"]), *sys.argv]
        sys.exit(sum("s3cret" in value for value in given))
    """
    site = tmp_path / "site.yaml"
    site.write_text(
        "scheduler: local\nsetup: ['export A_KEY=\"s3cret b\"; : login --token s3cret']"
    )
    run = run_script(
        tmp_path,
        script,
        site,
        command="{python} train.py --api-key s3cret-flag --login={wandb_token} --max-tokens 5",
        settings={"wandb_token": "s3cret-setting"},
        env={"HF_TOKEN": "s3cret-from-the-file", "TOKENIZERS_PARALLELISM": "false"},
    )
    assert run.manifest["exit_code"] == 5
    assert [p for p in run.folder.rglob("*") if p.is_file() and b"s3cret" in p.read_bytes()] == []
    assert run.manifest["environment"]["TOKENIZERS_PARALLELISM"] == "false"
    assert run.manifest["workload"]["command"][-2:] == ["--max-tokens", "5"]


def test_an_existing_sitecustomize_still_runs(tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/sitecustomize.py").write_text("MARK = 'theirs'")
    script = "import sys; assert sys.modules['sitecustomize'].MARK == 'theirs'"
    assert run_script(tmp_path, script, env={"PYTHONPATH": f"{tmp_path}/theirs"}).failure is None


def test_a_hook_runs_first_on_every_rank_and_not_in_helpers(tmp_path):
    (tmp_path / "hook.py").write_text("import builtins; builtins.HOOKED = 1; print('hook ran')")
    script = "import subprocess, sys; HOOKED; subprocess.run([sys.executable, '-c', ''])"
    run = run_script(tmp_path, script, hook="../hook.py", ranks_per_node=2)
    assert [log.read_text() for log in run.logs] == ["hook ran\n"] * 2
    assert run.not_in_effect(hook=tmp_path / "hook.py") == []


def test_a_hook_that_raises_fails_the_run_before_training(tmp_path):
    (tmp_path / "hook.py").write_text("raise KeyError('no such layer')")
    run = run_script(tmp_path, "print('trained')", hook="../hook.py")
    assert (run.state, run.failure.cause) == ("FAILED", "hook")
    assert "no such layer" in run.failure.message
    assert "trained" not in run.logs[0].read_text()


def test_a_hook_that_never_ran_fails_the_run(tmp_path):
    (tmp_path / "hook.py").touch()
    run = run_script(tmp_path, command="{python} -S train.py", hook="../hook.py")
    assert (run.failure.blame, run.failure.cause) == ("instrumentation", "hook")


@pytest.mark.parametrize(
    ("line", "cause", "words"),
    [
        ("raise ValueError('bad shape')", "error", "Rank 1 raised ValueError: bad shape"),
        ("raise RuntimeError('HIP out of memory. Tried')", "out_of_memory", "Rank 1 ran out of"),
        ("os.kill(os.getpid(), 9)", "error", "killed (SIGKILL)"),
        ("print('no such flag'); sys.exit(42)", "error", "42. Rank 1 last printed: no such flag"),
    ],
)
def test_the_rank_that_failed_first_is_the_cause(tmp_path, line, cause, words):
    script = f"""
        import os, pathlib, sys, time, traceback
        mark = pathlib.Path(sys.argv[1], "echoed")
        if os.environ["RANK"] == "0":
            try:
                raise RuntimeError("Connection closed by peer")
            except RuntimeError:
                traceback.print_exc()
            mark.touch()
            time.sleep(600)
        while not mark.exists():
            time.sleep(0.02)
        {line}
    """
    run = run_script(tmp_path, script, ranks_per_node=2)
    assert (run.state, run.failure.blame, run.failure.cause) == ("FAILED", "workload", cause)
    assert words in run.failure.message
    assert len(run.manifest["jobs"]) == 1
    assert run.started < run.ended
    assert run.manifest["environment"]["WORLD_SIZE"] == "2"


def test_a_fault_in_the_injected_code_is_ours(tmp_path):
    (tmp_path / "workload").mkdir()
    (tmp_path / "workload/torch.py").write_text("# Not the torch that we know.")
    run = run_script(tmp_path, "import torch")
    assert (run.failure.blame, run.failure.cause) == ("instrumentation", "fault")


def test_a_stalled_run_is_ended_with_every_ranks_stack(tmp_path):
    command = [*SAYS_UNTIL_IT_BEGINS, "{python}", "train.py", "{run_dir}"]
    run = run_script(tmp_path, WAITS, command=command, ranks_per_node=2, stall_time="3s")
    assert (run.state, run.failure.cause) == ("FAILED", "stalled")
    for rank in (0, 1):
        assert "train.py" in (run.folder / f"stacks/rank-{rank}.txt").read_text()
    assert not any(psutil.pid_exists(int(log.read_text().split()[0])) for log in run.logs)


def test_a_run_that_prints_is_not_stalled_but_has_a_time_limit(tmp_path):
    command = "sh -c 'while sleep 0.1; do echo alive; done'"
    run = run_script(tmp_path, command=command, stall_time="3s", time="5s")
    assert (run.state, run.failure.cause) == ("TIMEOUT", "time_limit")


def test_what_a_script_leaves_running_is_ended(tmp_path):
    script = (
        "import subprocess; print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"
    )
    pid = int(run_script(tmp_path, script).logs[0].read_text())
    wait_for(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")


@pytest.mark.parametrize(("line", "cause"), [("export FROM_SETUP=1", None), ("false", "setup")])
def test_setup_lines_run_first_and_must_succeed(tmp_path, line, cause):
    (tmp_path / "site.yaml").write_text(f"scheduler: local\nsetup: ['{line}']")
    run = run_script(tmp_path, "import os; os.environ['FROM_SETUP']", tmp_path / "site.yaml")
    assert (run.failure and run.failure.cause) == cause


def test_a_long_scratch_path_does_not_break_the_sockets_of_loader_workers(tmp_path):
    (tmp_path / "site.yaml").write_text(f"scheduler: local\nlocal_scratch: {'long' * 20}")
    script = "from multiprocessing.connection import Listener; Listener(family='AF_UNIX').close()"
    assert run_script(tmp_path, script, tmp_path / "site.yaml").failure is None


def test_sidecars_surround_a_run_that_fails(tmp_path, monkeypatch):
    def says(word):
        return [["sh", "-c", f"echo {word} >>order"]]

    beside = [["sh", "-c", "trap 'echo stopped >>order; exit' TERM; : >up; sleep 600 & wait"]]
    planned = [
        Sidecar("a", before=says("before"), beside=beside, after=says("after"), env={"A": "1"}),
        Sidecar("b", before=[["false"]], files={"b.conf": "job @JOB_ID@"}),
    ]
    monkeypatch.setattr("leverbook.jobs.run_setup.plan_sidecars", lambda plan: planned)
    script = """
        import os, sys, time
        os.chdir(sys.argv[1] + "/..")
        while not os.path.exists("up"):
            time.sleep(0.02)
        os.system("echo ran$A >>order")
        sys.exit(1)
    """
    run = run_script(tmp_path, script)
    assert (run.folder / "order").read_text().split() == ["before", "ran1", "after", "stopped"]
    assert (run.folder / "b.conf").read_text() == f"job {run.job_id}"
    assert any("b did not start" in warning for warning in run.warnings)


def test_a_partition_mode_that_cannot_be_confirmed_refuses_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("LEVERBOOK_SYSROOT", str(tmp_path))
    run = run_script(tmp_path, "print('trained')", partition_mode="CPX")
    assert (run.failure.blame, run.logs) == ("refused", [])
    assert "CPX" in run.failure.message


def test_one_allocation_serves_many_runs_and_repeats_none(tmp_path):
    keys = {"settings": {"n": 1, "idle": 1}, "env": {"N": "{n}"}}
    workload = jobs.load_workload(write_workload(tmp_path, ECHOES, **keys))
    with jobs.allocate(workload, jobs.load_site(None), tmp_path / "job") as allocation:
        first = allocation.run(workload, tmp_path / "a")
        second = allocation.run(workload.changed({"n": 2, "idle": 2}, {"X": "y"}), tmp_path / "b")
        assert allocation.run(workload, tmp_path / "a").started == first.started
        [output] = allocation.on_each_node(["sh", "-c", "echo $WORLD_SIZE; exit 3"])
        [late] = allocation.on_each_node(["sleep", "600"], timeout_s=0.2)
        allocation.release()
        third = allocation.run(workload, tmp_path / "c")
    assert first.job_id == second.job_id != third.job_id
    assert [job["state"] for job in allocation.jobs] == ["COMPLETED"] * 2
    assert (output.exit_code, output.stdout, late.exit_code) == (3, "1\n", None)
    assert echoed(second)["env"]["N"] == "2"
    assert second.not_in_effect({"n": 2}, {"X": "y"}) == []
    assert "uses the setting idle" in second.not_in_effect({"idle": 2})[0]
    assert len(first.not_in_effect({"n": 2}, {"X": "y"}, "hook.py")) == 3


def test_an_earlier_run_is_kept_and_a_users_folder_is_left_alone(tmp_path):
    first, second = run_script(tmp_path, "print(1)"), run_script(tmp_path, "print(2)")
    earlier = jobs.read_run(second.folder / "earlier/1")
    assert (earlier.job_id, earlier.logs[0].read_text()) == (first.job_id, "1\n")
    assert second.logs[0].read_text() == "2\n"
    (tmp_path / "mine/logs").mkdir(parents=True)
    (tmp_path / "mine/logs/notes").touch()
    with pytest.raises(InputError, match="'logs' of yours"):
        jobs.launch(jobs.Workload([sys.executable]), jobs.load_site(None), tmp_path / "mine")


def test_a_folder_has_one_launcher(tmp_path, monkeypatch):
    monkeypatch.setattr(launching, "LOCK_SECONDS", 0.1)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(run_script, tmp_path, WAITS)
        wait_for((tmp_path / "run/work/began").exists)
        try:
            with pytest.raises(InputError, match="another launcher"):
                run_script(tmp_path, WAITS)
            with pytest.raises(InputError, match="unfinished run of another workload"):
                run_script(tmp_path, WAITS, ranks_per_node=2)
        finally:
            (tmp_path / "run/work/go").touch()
        assert first.result().state == "COMPLETED"


def test_a_run_folder_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "ranks").mkdir()
    (tmp_path / "manifest.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="upgrade Leverbook"):
        jobs.read_run(tmp_path)


def test_setup_starts_at_the_site_file_and_a_sourced_file_is_judged_by_its_end(tmp_path):
    (tmp_path / "modules.sh").write_text("grep -q rocm /dev/null\nexport LOADED=yes\n")
    (tmp_path / "site.yaml").write_text("scheduler: local\nsetup: source ./modules.sh")
    assert run_script(tmp_path, site=tmp_path / "site.yaml").manifest["environment"]["LOADED"]


def test_a_crash_in_native_code_says_where_the_script_was(tmp_path):
    script = "import os, resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\nos.abort()"
    failure = run_script(tmp_path, script).failure
    assert "train.py:3" in failure.message
    assert failure.excerpt.startswith("Fatal Python error: Aborted")


@pytest.mark.parametrize(
    ("printed", "words"),
    [
        ("[rank3]: Traceback (most recent call last):\n[rank3]: KeyError: 1", "Rank 3 raised"),
        ("no data\nUSDT:2026-01-01 profiler_stop", "last printed: no data"),
    ],
)
def test_the_message_names_the_rank_and_skips_the_profilers_lines(tmp_path, printed, words):
    assert words in run_script(tmp_path, f"raise SystemExit({printed!r})").failure.message
