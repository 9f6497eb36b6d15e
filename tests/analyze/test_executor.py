import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pandas as pd
import pytest

from leverbook import InputError, traces
from leverbook.parallel import Executor
from support import LEVERBOOK, leverbook, read_result
from support.cluster import running_cluster
from support.traces import planted

pytestmark = pytest.mark.slow
WORKER = [sys.executable, "-m", "distributed.cli.dask_worker", "--no-nanny", "--no-dashboard"]
WORKER += ["--host=127.0.0.1", "--nthreads=1"]


def dying_reader():
    """A function that workers get by value, since they cannot import this module."""

    def read(path):
        if path.name == "always" or (path.name == "once" and not path.exists()):
            path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if path.name == "refused":
            raise InputError("no")
        return path.name

    return read


def assert_survives_lost_workers(executor, folder):
    names = ["a", "once", "refused", "always", "b"]
    results = executor.map(dying_reader(), [folder / name for name in names], "Reading")
    assert [results[i] for i in (0, 1, 4)] == ["a", "once", "b"]
    assert str(results[2]) == "no"
    assert "each worker that read it died" in str(results[3])


def test_lost_local_worker_costs_a_retry(tmp_path):
    assert_survives_lost_workers(Executor(workers=2), tmp_path)


def test_a_file_that_a_broken_pool_never_began_still_gets_its_retry(tmp_path):
    (tmp_path / "x").mkdir()
    paths = [tmp_path / "always", tmp_path / "x" / "always", tmp_path / "once"]
    assert Executor(workers=2).map(dying_reader(), paths, "Reading")[2] == "once"


@contextmanager
def dask_with_one_worker(allowed_failures):
    """A shell replaces the worker. Dask's nanny gives up on one that dies as it starts."""
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": None}
    options["scheduler_kwargs"] = {"allowed_failures": allowed_failures}
    with distributed.LocalCluster(**options) as cluster:
        address = cluster.scheduler_address
        command = ["sh", "-c", 'while :; do "$@"; done', "sh", *WORKER, address]
        with subprocess.Popen(command, start_new_session=True) as shell:
            try:
                yield Executor(address)
            finally:
                os.killpg(shell.pid, signal.SIGKILL)


def test_scheduler_address_gives_equal_results_and_survives_lost_workers(tmp_path):
    folder = planted(tmp_path / "job", ranks=3, loader_ms=60)
    with dask_with_one_worker(allowed_failures=1) as executor:
        remote = traces.rank_table(traces.read_recording(folder, executor=executor))
        assert_survives_lost_workers(executor, tmp_path)
    fresh = planted(tmp_path / "again", ranks=3, loader_ms=60)
    pd.testing.assert_frame_equal(remote, traces.rank_table(traces.read_recording(fresh)))


def test_a_file_that_dask_gave_up_on_is_tried_alone(tmp_path):
    with dask_with_one_worker(allowed_failures=0) as executor:
        assert executor.map(dying_reader(), [tmp_path / "once"], "Reading") == ["once"]


def test_a_cluster_whose_last_worker_dies_is_given_up(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("leverbook.parallel.MAX_NO_WORKER_SECONDS", 1)
    options = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster:
        address = cluster.scheduler_address
        with subprocess.Popen([*WORKER, address]) as worker:
            cluster.wait_for_workers(1)
            with pytest.raises(InputError, match="had no worker for 1 s"):
                Executor(address).map(dying_reader(), [tmp_path / "always"], "Reading")
    assert worker.returncode == -signal.SIGKILL


@pytest.mark.long
def test_slurm_gives_the_local_results(tmp_path):
    pytest.importorskip("dask_jobqueue")
    folder = planted(tmp_path / "job", ranks=4, logging_ms=0, late_ms={2: 20})
    options = [
        "--executor",
        "slurm",
        "--set",
        "workers=2",
        "--set",
        "slurm={interface: lo, cores: 1}",
    ]
    with running_cluster("none") as cluster:
        command = [*LEVERBOOK, "analyze", folder, "--out", tmp_path / "slurm", *options]
        cluster.run(*command)
        jobs = cluster.run("squeue", "-h", "-t", "all", "-o", "%j %T").splitlines()
    assert len(jobs) >= 2
    assert not any(job.endswith(("RUNNING", "PENDING")) for job in jobs)
    cold = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert leverbook("analyze", folder, "--out", tmp_path / "local", env=cold).returncode == 0
    assert read_result(tmp_path / "slurm") == read_result(tmp_path / "local")


def test_unknown_executor_is_refused():
    with pytest.raises(InputError, match="use local, slurm"):
        Executor("dask")
