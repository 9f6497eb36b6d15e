"""One `leverbook run` of real gloo ranks, of which one goes wrong."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from leverbook.onnode.tasks import free_port
from support import LEVERBOOK, leverbook, read_result
from support.cluster import running_cluster

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed"),
]

SCRIPT = """
import datetime, os, re, resource, signal, sys, threading, time

def report_start():
    # Silence counts as a stall, and starting takes long on a busy machine.
    while not os.path.exists("started"):
        os.write(1, b"starting\\n"), time.sleep(1)

threading.Thread(target=report_start, daemon=True).start()
import torch, torch.distributed as dist

def train(rank, fault, world):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    patience = datetime.timedelta(seconds=600)
    dist.init_process_group("gloo", rank=rank, world_size=world, timeout=patience)
    dist.new_group([0, 1])
    if fault == "times_out":
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=5))
    for step in range(8):
        size, now = 1024, fault if (rank, step) == (1, 5) else ""
        while now in ("spins", "times_out"): pass  # spins times_out
        if now == "holds_gil": re.match("(a|aa)+$", "a" * 99 + "b")  # holds_gil
        if now == "raises": {}["label"]  # raises
        if now == "killed": os.kill(os.getpid(), signal.SIGKILL)
        size = {"smaller": 768, "larger": 2048}.get(now, size)
        if now != "skips":
            dist.all_reduce(torch.ones(size))  # skips smaller larger killed
        if rank == 0: print("step", step, "loss 1.0", flush=True), open("started", "w")
    dist.destroy_process_group()

if "RANK" in os.environ or "SLURM_PROCID" in os.environ:
    rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    train(rank, sys.argv[1], int(sys.argv[2]))
else:
    torch.multiprocessing.start_processes(
        train, (sys.argv[1], int(sys.argv[2])), int(sys.argv[2]), start_method="fork"
    )
"""
DDP_SCRIPT = """
import torch, torch.distributed as dist

def train(rank):
    dist.init_process_group("gloo", rank=rank, world_size=3)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(8):
        if (rank, step) == (2, 5):
            continue
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
    dist.destroy_process_group()

torch.optim.SGD([torch.ones(1)], 0.1)  # loads PyTorch's lazy modules once for all ranks
torch.multiprocessing.start_processes(train, nprocs=3, start_method="fork")
"""
# SIGKILL alone does not show who sent it.
CAUSES = {
    "skips": "hang",
    "smaller": "collective_mismatch",
    "larger": "collective_mismatch",
    "spins": "hang",
    "raises": "script_error",
    "killed": "unknown",
    "times_out": "hang",
    "holds_gil": "hang",
}
SRUN = ["srun", "--nodes=3", "--label", "--kill-on-bad-exit=1", sys.executable]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]


def assert_explained(folder, launcher, fault, world=3, env=None, allocation=()):
    (folder / "train.py").write_text(SCRIPT)
    port = str(free_port())
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "PET_MASTER_PORT": port} | (env or {})
    flags = ["--stall-time", "15s"] if fault in ("spins", "holds_gil") else []
    command = [*launcher, "train.py", fault, world]
    words = [*allocation, *LEVERBOOK, "run", "--out", "out", *flags, "--", *map(str, command)]
    done = subprocess.run(words, cwd=folder, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    result = read_result(folder / "out")
    assert (result["cause"], result["culprit_ranks"]) == (CAUSES[fault], [1]), result["summary"]
    line = SCRIPT.splitlines()[result["where"]["line"] - 1]
    assert fault in line.partition("#")[2].split(), result["summary"]
    assert f"train.py:{result['where']['line']}" in (folder / "out/report.html").read_text()
    if fault in ("skips", "spins"):
        assert len(list(folder.glob("out/dumps/collectives-rank-*.pickle"))) == world
    return result


def only(*faults):
    """The five faults, of which CI runs these."""
    five = ("skips", "larger", "spins", "raises", "killed")
    return [pytest.param(f, marks=() if f in faults else pytest.mark.long) for f in five]


@pytest.mark.parametrize("fault", only("skips", "spins", "killed"))
@pytest.mark.long_after_first
def test_ranks_that_the_script_starts(tmp_path, fault):
    assert_explained(tmp_path, [sys.executable], fault)


@pytest.mark.long
@pytest.mark.parametrize("fault", ["smaller", "raises", "killed", "times_out"])
def test_under_torchrun(tmp_path, fault):
    assert_explained(tmp_path, [*TORCHRUN, "--nproc-per-node=3"], fault)


@pytest.mark.long
def test_a_rank_that_holds_the_gil(tmp_path):
    assert_explained(tmp_path, [sys.executable], "holds_gil")


@pytest.mark.long
def test_a_ddp_rank_that_skips_a_batch(tmp_path):
    (tmp_path / "train.py").write_text(DDP_SCRIPT)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    leverbook("run", "--out", "out", "--", sys.executable, "train.py", cwd=tmp_path, env=env)
    result = read_result(tmp_path / "out")
    assert (result["cause"], result["culprit_ranks"]) == ("hang", [2]), result["summary"]
    assert "backward" in DDP_SCRIPT.splitlines()[result["where"]["line"] - 1]


@pytest.mark.long
@pytest.mark.parametrize("fault", ["smaller", "larger"])
def test_of_two_ranks_the_one_that_changed_its_size_is_blamed(tmp_path, fault):
    assert_explained(tmp_path, [sys.executable], fault, world=2)


@pytest.fixture(scope="module")
def cluster():
    with running_cluster("none") as running:
        yield running


@pytest.mark.parametrize("fault", only("larger"))
def test_under_slurm(tmp_path, cluster, fault):
    result = assert_explained(tmp_path, SRUN, fault, env=cluster.env)
    assert result["culprit_hosts"] == {"1": "node02"}


@pytest.mark.long
def test_inside_an_allocation(tmp_path, cluster):
    salloc = [str(cluster.folder / "bin/salloc"), "--nodes=3"]
    result = assert_explained(tmp_path, SRUN, "spins", env=cluster.env, allocation=salloc)
    assert result["culprit_hosts"] == {"1": "node02"}
