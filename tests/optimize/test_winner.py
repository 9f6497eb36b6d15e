"""Campaigns on real processes that need no PyTorch, and the `winner/` that they leave."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import yaml

from leverbook import InputError, loop
from leverbook.jobs import load_site, load_workload, placeholder_values, read_run
from leverbook.loop.executor import JobExecutor, read_setup
from leverbook.loop.history import History
from leverbook.loop.ledger import read_events
from leverbook.loop.levers import Configuration
from support import LEVERBOOK, leverbook, read_result
from support.workloads import wait_for, write_workload

pytestmark = pytest.mark.slow

# It prints its pace and does not wait it out, so a busy machine cannot change a verdict.
SCRIPT = """
import builtins, json, os, sys, time
seen = {"argv": sys.argv[1:], "env": dict(os.environ), "hooked": hasattr(builtins, "hooked")}
os.write(1, f"seen {json.dumps(seen)}\\n".encode())
if "HANG" in os.environ:
    time.sleep(600)
is_fast = sys.argv[1:3] == ["2", "1"] or os.environ.get("COMET_API_KEY", "").endswith("-comet")
for step in range(1, 9):
    os.write(1, f"step {step} | {2 if is_fast else 4} ms\\n".encode())
"""
KEYS = {
    "command": "{python} train.py {a} {b}",
    "settings": {"a": 0, "b": 0},
    "log_pattern": r"step (?P<step>\d+) \| (?P<step_time_ms>\S+) ms",
    "samples_per_step": 8,
    "warmup_steps": 2,
    "profile": False,
}


def workload(folder, **keys):
    return write_workload(folder, SCRIPT, **KEYS | keys)


def write_winner(folder, site=None, **keys):
    """Write `winner/` for the workload with all its levers, without measuring anything."""
    setup = read_setup(str(workload(folder, **keys)), site, [], [])
    executor = JobExecutor(setup, History(), folder / "campaign", print)
    executor.write_winner(Configuration(tuple(setup.catalog)), folder / "campaign" / "winner")
    return folder / "campaign" / "winner"


def run_alone(winner, *arguments, **env):
    """Run `run.sh` with a Python that has no packages. Return it, and what each rank saw."""
    env = {"PATH": os.defpath, "RUN_PYTHON": os.path.realpath(sys.executable)} | env
    command = [winner / "run.sh", *arguments]
    done = subprocess.run(command, cwd=winner.parent, env=env, capture_output=True, text=True)
    return done, [json.loads(line[5:]) for line in done.stdout.splitlines() if line[:5] == "seen "]


def test_the_script_passes_every_value_as_it_is_and_starts_each_rank(tmp_path):
    odd = """it's "$HOME" `id`; *\nsecond line"""
    (tmp_path / "hook.py").write_text("import builtins\nbuiltins.hooked = True")
    lever = {"id": "a", "settings": {"a": odd}, "hook": "../hook.py"}
    lever["env"] = {"ODD": odd, "GONE": None, "PYTORCH_CUDA_ALLOC_CONF": "b:2"}
    winner = write_winner(
        tmp_path,
        command="{python} train.py {a} {run_dir}",
        env={"PYTORCH_HIP_ALLOC_CONF": "a:1"},
        ranks_per_node=2,
        levers=[lever],
    )
    (tmp_path / "hook.py").unlink()
    done, ranks = run_alone(winner, "more", GONE="1")
    assert done.returncode == 0, done.stderr
    assert sorted((one["env"]["RANK"], one["env"]["WORLD_SIZE"]) for one in ranks) == [
        ("0", "2"),
        ("1", "2"),
    ]
    first, env = ranks[0], ranks[0]["env"]
    assert (first["argv"], first["hooked"]) == ([odd, env["RUN_DIR"], "more"], True)
    assert (env["ODD"], "GONE" in env, env["PYTORCH_HIP_ALLOC_CONF"]) == (odd, False, "a:1,b:2")
    assert "builtins.hooked = True" in (winner / "changes.md").read_text()
    again = load_workload(winner / "workload.yaml")
    assert (again.settings["a"], again.hooks[0].exists()) == (odd, True)


def test_the_script_fails_when_a_rank_or_a_hook_does(tmp_path):
    (tmp_path / "hook.py").write_text("import os\nassert os.environ['RANK'] == '0'")
    winner = write_winner(tmp_path, ranks_per_node=2, levers=[{"id": "a", "hook": "../hook.py"}])
    done, _ = run_alone(winner)
    assert done.returncode and "AssertionError" in done.stderr
    assert run_alone(winner, RUN_PYTHON="no-such-python")[0].returncode == 127


def test_the_script_takes_secrets_from_the_environment(tmp_path):
    winner = write_winner(
        tmp_path,
        command="{python} train.py --api-key=planted-flag",
        env={"WANDB_API_KEY": "planted-wandb"},
        levers=[{"id": "a", "env": {"COMET_API_KEY": "planted-comet"}}],
    )
    assert not [path for path in winner.iterdir() if "planted" in path.read_text()]
    done, _ = run_alone(winner)
    assert done.returncode and "export it first" in done.stderr
    _, (seen,) = run_alone(winner, WANDB_API_KEY="w", COMET_API_KEY="c", SECRET_1="a b")
    assert (seen["argv"], seen["env"]["COMET_API_KEY"]) == (["--api-key=a b"], "c")


def test_a_secret_in_a_word_with_braces_stays_out_of_the_winner(tmp_path):
    command = "{python} train.py https://me:planted-password@host/{a}"
    winner = write_winner(tmp_path, command=command, levers=[{"id": "a", "settings": {"a": 2}}])
    assert not [path for path in winner.iterdir() if "planted" in path.read_text()]
    assert run_alone(winner, SECRET_1="me:p")[1][0]["argv"] == ["https://me:p@host/2"]


def test_the_secrets_in_a_sites_setup_come_from_the_environment(tmp_path):
    setup = ['export HF_TOKEN="planted token"', "export INDEX='https://me:planted-too@host'"]
    setup.append('export MIRROR="https://me:$HF_TOKEN@host"')
    (site := tmp_path / "site.yaml").write_text(json.dumps({"scheduler": "local", "setup": setup}))
    winner = write_winner(tmp_path, str(site), levers=[{"id": "a", "settings": {"a": 2}}])
    assert not [path for path in winner.iterdir() if "planted" in path.read_text()]
    _, (seen,) = run_alone(winner, HF_TOKEN="a b", SECRET_2="me:p")
    assert (seen["env"]["HF_TOKEN"], seen["env"]["INDEX"]) == ("a b", "https://me:p@host")
    assert seen["env"]["MIRROR"] == "https://me:a b@host"


def test_a_winner_is_kept_when_its_secret_is_no_longer_exported(tmp_path, monkeypatch):
    keys = {"env": {"HF_TOKEN": "${HF_TOKEN}"}, "levers": [{"id": "a", "settings": {"a": 2}}]}
    monkeypatch.setenv("HF_TOKEN", "planted-token")
    winner = write_winner(tmp_path, **keys)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match="export HF_TOKEN"):
        write_winner(tmp_path, **keys)
    assert (winner / "run.sh").exists()


def test_the_script_finds_its_hooks_by_a_relative_path(tmp_path):
    (tmp_path / "hook.py").write_text("import builtins\nbuiltins.hooked = True")
    winner = write_winner(tmp_path, levers=[{"id": "a", "hook": "../hook.py"}])
    env = {"PATH": os.defpath, "CDPATH": ".", "RUN_PYTHON": os.path.realpath(sys.executable)}
    assert b'"hooked": true' in subprocess.check_output(
        ["winner/run.sh"], cwd=winner.parent, env=env
    )


def opened(path, folder):
    return loop.open_campaign(
        str(path), None, str(folder), rule=loop.Rule(max_pairs=4), budget=loop.Budget()
    )


def test_a_resumed_lever_gets_its_secret_from_its_file_again(tmp_path):
    path = workload(tmp_path, levers=[{"id": "a", "env": {"COMET_API_KEY": "planted-comet"}}])
    campaign = opened(path, tmp_path / "campaign")
    with campaign.allocation():
        campaign.check_workload()
        campaign.begin()
    campaign.close()
    assert "planted" not in (campaign.folder / "ledger.jsonl").read_text()
    campaign = opened(path, campaign.folder)
    with campaign.allocation():
        campaign.measure_pair(trial := campaign.undecided_trial())
    campaign.close()
    assert trial.gains == [pytest.approx(2)]


@pytest.mark.parametrize("command", ["bash job.sh", "env PYTHONPATH=src {python} train.py"])
def test_a_hook_survives_a_command_that_overwrites_the_path(tmp_path, command):
    (tmp_path / "hook.py").write_text("import builtins\nbuiltins.hooked = True")
    path = workload(tmp_path, command=command, levers=[{"id": "a", "hook": "../hook.py"}])
    path.with_name("job.sh").write_text(f"export PYTHONPATH=src\n{sys.executable} train.py\n")
    setup = read_setup(str(path), None, [], [])
    executor = JobExecutor(setup, History(), tmp_path / "campaign", print)
    try:
        executor.run("final", Configuration(tuple(setup.catalog), as_shipped=True), profile=False)
    finally:
        executor.release()
    first_line = read_run(tmp_path / "campaign/runs/final").logs[0].read_text().splitlines()[0]
    timed = json.loads(first_line.removeprefix("seen "))
    _, (alone,) = run_alone(tmp_path / "campaign/job/finalist")
    assert timed["hooked"] and alone["hooked"] and alone["env"]["PYTHONPATH"].endswith("hooks:src")
    assert timed["env"]["LEVERBOOK_CODE"] in timed["env"]["PYTHONPATH"].split(":")


@pytest.mark.long
def test_a_lever_that_hangs_is_ended_long_before_the_stall_time(tmp_path, monkeypatch):
    monkeypatch.setattr("leverbook.loop.executor.LEAST_HANG_S", 1)
    path = workload(tmp_path, stall_time="30m", levers=[{"id": "a", "env": {"HANG": 1}}])
    campaign = opened(path, tmp_path / "campaign")
    with campaign.allocation():
        campaign.check_workload()
        step = campaign.begin()
        campaign.measure_pair(campaign.undecided_trial())
    outcome = campaign.settle(step)
    campaign.close()
    assert outcome.verdict == "failed" and "It hung" in outcome.reason


def test_a_command_gets_a_workload_file_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "A=1 python train.py --name {epoch} --to {run_dir}/x"
    path = loop.workload_file(None, command, steps=None)
    job = load_workload(path)
    assert (job.folder, job.env, job.steps) == (tmp_path, {"A": "1"}, 30)
    assert job.words[2:] == ["--name", "{{epoch}}", "--to", "{run_dir}/x"]
    assert loop.workload_file(None, command) == path != loop.workload_file(None, command, steps=9)
    with pytest.raises(InputError, match="`steps` goes with a command"):
        loop.workload_file(path, None, steps=9)


def test_a_commands_secrets_reach_the_job_and_not_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    path = loop.workload_file(None, "HF_TOKEN=planted-env python train.py --api-key=planted-{x}")
    job = load_workload(path)
    assert "planted" not in job.path.read_text() and os.environ["HF_TOKEN"] == "planted-env"
    assert "planted-{x}" in placeholder_values(job, load_site(None), tmp_path).values()


def kill_when(condition, *arguments, cwd):
    """SIGKILL a campaign once the condition holds, and wait for its kernel to end by itself."""
    process = psutil.Popen([*LEVERBOOK, *map(str, arguments)], cwd=cwd)
    try:
        wait_for(lambda: process.poll() is not None or condition(), 300)
        kernels = process.children()
    finally:
        process.kill()
        process.wait()
    assert kernels
    wait_for(lambda: not any(map(is_alive, kernels)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.long
def test_settings_that_only_win_together_are_found_across_a_kill(tmp_path):
    path, out = workload(tmp_path, search={"a": {"low": 0, "high": 2}, "b": [0, 1]}), tmp_path / "c"
    arguments = ["optimize", path, "--out", out]
    kill_when((out / "runs" / "search-003").exists, *arguments, cwd=tmp_path)
    done = leverbook(*arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    result, events = read_result(out), read_events(out)
    assert result["best_settings"] == {"a": 2, "b": 1}
    assert result["speedup"]["estimate"] == pytest.approx(2)
    screened = [str(event["settings"]) for event in events if event["event"] == "screened"]
    names = [event["run"]["name"] for event in events if event["event"] == "run"]
    assert len(screened) == len(set(screened)) == 6
    assert sorted(names) == sorted(path.name for path in out.glob("runs/*/"))
    assert run_alone(out / "winner")[1][0]["argv"] == ["2", "1"]
    confirmed = next(out.glob("runs/confirm-*-candidate/manifest.json")).read_text()
    assert "run.sh" in confirmed
    assert (out / "winner/run.sh").read_text() == (out / "job/finalist/run.sh").read_text()


def test_starting_anew_ends_the_job_that_a_killed_campaign_left(tmp_path):
    path = workload(tmp_path, env={"HANG": 1})

    def seen():
        logs = tmp_path.glob("outputs/*/runs/*/logs/rank-0.log")
        return any("seen" in log.read_text() for log in logs)

    kill_when(seen, "optimize", path, cwd=tmp_path)
    (record,) = tmp_path.glob("outputs/*/job/allocation.json")
    job = psutil.Process(int(json.loads(record.read_text())["jobs"][0]["job_id"].split("-")[1]))
    family = [job, *job.children(recursive=True)]
    path.write_text(yaml.safe_dump(KEYS))
    options = {"rule": loop.Rule(), "budget": loop.Budget(), "fresh": True}
    loop.open_campaign(str(path), None, str(record.parents[1]), **options).close()
    wait_for(lambda: not any(map(is_alive, family)))
