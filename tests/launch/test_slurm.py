"""SLURM's answers that a test cluster does not give on demand, from stand-ins for its commands."""

import itertools
import os
import subprocess
import time
from types import SimpleNamespace

import pytest

from leverbook import jobs
from leverbook.jobs import job_monitor, slurm
from leverbook.jobs.backends import Batch, Job
from support.workloads import run_script

NODES = "n1|batch*|up|1:00:00|idle|8|gpu:mi300x:8(S:0-1)|none"
PURGED = "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"
DISABLED = "echo 'Slurm accounting storage is disabled' >&2; exit 1"


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Put shell bodies on PATH. In them, $name is the job's name and `calls` counts the calls."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setattr(job_monitor, "FIRST_POLL_SECONDS", 0.01)
    prelude = f"""#!/bin/bash
        echo "$*" >>"$0.calls"; calls=$(wc -l <"$0.calls")
        name=$(grep -soh 'leverbook-[0-9a-f]*' {folder}/sbatch.calls | tail -1)
    """

    def install(**bodies):
        defaults = {"sinfo": f"echo '{NODES}'", "sbatch": "echo 7", "scancel": ""}
        for name, body in (defaults | {"squeue": PURGED, "sacct": DISABLED} | bodies).items():
            (folder / name).write_text(f"{prelude}\n{body}\n")
            (folder / name).chmod(0o755)
        (tmp_path / "site.yaml").write_text("resubmits: 0")
        return lambda name: (folder / f"{name}.calls").read_text().splitlines()

    return install


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("12\n", ("12", None)),
        ("12;alpha\n", ("12", "alpha")),
        ("sbatch: 3 projects\n2024\nbalance: 100\n12\nthank you\n", ("12", None)),
        ("Submitted batch job 12\n", ("12", None)),
        ("welcome\n", None),
    ],
)
def test_the_id_is_found_among_a_sites_own_lines(text, expected):
    assert slurm.parse_submission(text) == expected


def test_real_accounting_rows(data):
    rows = [line.split("|") for line in (data / "slurm/sacct.txt").read_text().splitlines()]
    text = "\n".join("|".join([*row[:3], row[6]]) for row in rows if len(row) == 9)
    assert slurm.parse_status(text, "cancel") == slurm.JobStatus(
        "CANCELLED", "6", ["node01", "node02"]
    )
    assert slurm.parse_status(text, "pending").nodes == []
    assert slurm.parse_status(text, "exit42").state == "FAILED"


def test_odd_ids_states_and_host_lists():
    status = slurm.parse_status("12_[3-9%2]|a|CANCELLED+|x7,gpu[008-010],r[1-2]n[01-02]", "a")
    assert (status.job_id, status.state, status.has_ended) == ("12_[3-9%2]", "CANCELLED", True)
    assert status.nodes[:5] == ["x7", "gpu008", "gpu009", "gpu010", "r1n01"]
    assert not slurm.parse_status("12+0|a|SOME_NEW_STATE|", "a").has_ended


def test_typed_gpus_are_counted():
    assert slurm.parse_nodes(NODES)[0].gpus == 8


@pytest.mark.parametrize(
    ("state", "blame", "cause"),
    [
        ("CANCELLED by 1000", "scheduler", "cancelled"),
        ("TIMEOUT", "scheduler", "time_limit"),
        ("DEADLINE", "scheduler", "time_limit"),
        ("PREEMPTED", "scheduler", "preempted"),
        ("OUT_OF_MEMORY", "workload", "out_of_memory"),
        ("NODE_FAIL", "node", "node_failure"),
        ("BOOT_FAIL", "node", "node_failure"),
    ],
)
def test_lagging_accounting_is_awaited_and_nothing_is_submitted_twice(
    tmp_path, commands, state, blame, cause
):
    sacct = f"""
        if ((calls < 3)); then echo 'sacct: error: Problem talking to the database' >&2; exit 1
        elif ((calls < 5)); then :
        elif ((calls < 7)); then echo "7|$name|RUNNING|n1"
        else echo "7|$name|{state}|n1"; fi
    """
    calls = commands(sacct=sacct, sbatch="echo '7;alpha'")
    run = run_script(tmp_path, site=tmp_path / "site.yaml")
    assert (run.state, run.job_id) == (state.split()[0], "7")
    assert (run.failure.blame, run.failure.cause) == (blame, cause)
    assert len(calls("sbatch")) == 1
    assert all("--clusters=alpha" in call for call in calls("sacct") + calls("squeue"))


def test_the_completion_log_answers_where_there_is_no_database(tmp_path, commands):
    commands(sacct=f'[ "$1" = -c ] && echo "7|$name|TIMEOUT|n1" || {{ {DISABLED}; }}')
    assert run_script(tmp_path, site=tmp_path / "site.yaml").state == "TIMEOUT"


def test_a_purged_job_with_no_accounting_is_read_from_its_own_log(tmp_path, commands):
    line = (
        "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"
    )
    commands(sbatch=f"echo '{line}' >job.log; echo 7")
    assert run_script(tmp_path, site=tmp_path / "site.yaml").state == "TIMEOUT"


def test_a_job_whose_id_cannot_be_read_is_never_submitted_again(tmp_path, commands, monkeypatch):
    monkeypatch.setattr(job_monitor, "SUBMISSION_SECONDS", 0)
    monkeypatch.setitem(job_monitor.PATIENCE_SECONDS, slurm.GONE, 0.2)
    calls = commands(sbatch="echo 'Your job is number seven'", squeue="")
    run = run_script(tmp_path, site=tmp_path / "site.yaml")
    assert (run.failure.cause, len(calls("sbatch"))) == ("lost", 1)


def test_an_sbatch_that_timed_out_is_looked_up_by_name(tmp_path, commands, monkeypatch):
    """The time that sbatch took says nothing about how soon its job will show."""
    monkeypatch.setattr(job_monitor, "SUBMISSION_SECONDS", 600)
    clock = itertools.count(0, 1000)
    times = {"time": lambda: next(clock), "monotonic": time.monotonic, "sleep": time.sleep}
    monkeypatch.setattr(job_monitor, "time", SimpleNamespace(**times))
    calls = commands(
        sbatch="echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1",
        squeue='((calls > 2)) && echo "9|$name|PREEMPTED|n1|None"; true',
    )
    run = run_script(tmp_path, site=tmp_path / "site.yaml")
    assert (run.job_id, run.state, len(calls("sbatch"))) == ("9", "PREEMPTED", 1)


def test_the_sbatch_of_a_killed_launcher_is_awaited(tmp_path, commands):
    commands(squeue="")
    job = Job(f"leverbook-{os.getpid()}", "sbatch", tmp_path, 0, "login")
    argv = ["sh", "-c", "echo; read line", f"--job-name={job.name}"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sbatch:
        sbatch.stdout.readline()
        assert Batch().status(job).state == slurm.UNKNOWN
    assert Batch().status(job).state == slurm.GONE


def test_a_silent_scheduler_is_never_taken_for_a_failed_job(tmp_path, commands, monkeypatch):
    monkeypatch.setitem(job_monitor.PATIENCE_SECONDS, slurm.UNKNOWN, 0.3)
    calls = commands(squeue="echo 'Unable to contact slurm controller' >&2; exit 1")
    run = run_script(tmp_path, site=tmp_path / "site.yaml")
    assert (run.failure.cause, len(calls("sbatch"))) == ("lost", 1)


def test_a_job_that_can_never_start_is_cancelled(tmp_path, commands):
    calls = commands(squeue='echo "7|$name|PENDING||QOSMaxWallDurationPerJobLimit"')
    run = run_script(tmp_path, site=tmp_path / "site.yaml")
    assert "QOSMaxWallDurationPerJobLimit" in run.failure.message
    assert len(calls("scancel")) == 1


def test_hours_in_the_queue_cost_one_question_a_minute(tmp_path, commands, monkeypatch):
    commands()
    clock, asked = [0.0], []

    def status(name, job_id, cluster):
        asked.append(clock[0])
        return slurm.JobStatus("PENDING" if clock[0] < 7200 else "CANCELLED", job_id)

    class Time:
        time = monotonic = staticmethod(lambda: clock[0])
        sleep = staticmethod(lambda seconds: clock.__setitem__(0, clock[0] + seconds))

    monkeypatch.setattr(job_monitor, "time", Time)
    monkeypatch.setattr(job_monitor, "FIRST_POLL_SECONDS", 2.0)
    monkeypatch.setattr(slurm, "status", status)
    site = jobs.load_site(tmp_path / "site.yaml")
    with pytest.raises(jobs.AllocationError):
        jobs.allocate(jobs.Workload("true"), site, tmp_path / "job").wait()
    assert len(asked) < 120 + 10
