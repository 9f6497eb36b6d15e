"""Against a real three-node SLURM, with accounting off unless a test says otherwise."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from leverbook import InputError, jobs
from leverbook.jobs import job_monitor
from leverbook.jobs.drafting import draft_site
from support import LEVERBOOK, ROOT, leverbook, read_result
from support.cluster import running_cluster
from support.workloads import SAYS_UNTIL_IT_BEGINS, WAITS, run_script, wait_for, write_workload

pytestmark = pytest.mark.slow
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")


@pytest.fixture(scope="module")
def quiet_cluster():
    with running_cluster("none") as cluster:
        yield cluster


@pytest.fixture
def cluster(quiet_cluster, monkeypatch):
    monkeypatch.setattr(job_monitor, "LONGEST_POLL_SECONDS", 1.0)
    (quiet_cluster.folder / "calls.log").unlink(missing_ok=True)
    # Through the tests' own monkeypatch, so that a change of theirs to PATH is undone first.
    for name, value in quiet_cluster.env.items():
        monkeypatch.setenv(name, value)
    yield quiet_cluster
    quiet_cluster.run("scancel", "--partition=batch")
    quiet_cluster.run("scontrol", "update", "nodename=node[01-03]", "state=resume", check=False)


@pytest.fixture
def unmount(cluster, tmp_path):
    """Hide a folder's contents on one node, as a lost mount does."""
    hidden = []

    def hide(node, folder):
        cluster.on_node(node, "mount", "-t", "tmpfs", "none", folder)
        hidden.append((node, folder))

    yield hide
    for node, folder in hidden:
        cluster.on_node(node, "umount", folder)


def submissions(cluster):
    return [call for call in cluster.calls() if call.startswith("sbatch")]


def scheduler_says(cluster, job_id, field="State"):
    return cluster.run("squeue", "-h", "-t", "all", "-j", job_id, "-O", f"{field}:40").strip()


def began(folder, ranks=2):
    path = folder / "work/began"
    return lambda: path.exists() and len(path.read_text().split()) >= ranks


def two_node_example(tmp_path):
    """The shipped script as it is, on two nodes."""
    folder = shutil.copytree(jobs.example_workload("ddp").parent, tmp_path / "ddp")
    # So slow that on a busy machine the loader still outweighs all else.
    text = (folder / "workload.yaml").read_text().replace("read_ms: 2", "read_ms: 15")
    (folder / "workload.yaml").write_text(text.replace("nodes: 1", "nodes: 2\ntime: 5m"))
    return folder / "workload.yaml"


def assert_blames_the_loader(run, out):
    done = leverbook("analyze", run, "--out", out)
    assert done.returncode == 0, done.stderr
    analysis = read_result(out)
    assert [rank["rank"] for rank in analysis["ranks"]] == [0, 1]
    first = analysis["claims"][0]
    assert (first["kind"], first["verdict"]) == ("dataloader", "verified")
    assert analysis["foms"]["samples_per_s"] == jobs.read_run(run).foms["samples_per_s"]


@needs_torch
@pytest.mark.long
def test_an_unmodified_ddp_script_is_launched_timed_profiled_and_analyzed(cluster, tmp_path):
    site, out = cluster.site(tmp_path, cpus_per_rank=2), tmp_path / "run 100%j"
    done = leverbook("launch", two_node_example(tmp_path), "--site", site, "--out", out)
    assert done.returncode == 0, done.stderr
    result, run = read_result(out), jobs.read_run(out)
    assert result["state"] == scheduler_says(cluster, result["job_id"]) == "COMPLETED"
    assert result["foms"]["step_time_s"] > 16 * 0.015
    assert result["foms"]["samples_per_s"] == pytest.approx(32 / result["foms"]["step_time_s"])
    assert run.ranks["host"].tolist() == run.nodes == ["node01", "node02"]
    assert len(list(run.platform_folder.glob("node0[12].end.json"))) == 2
    assert "MPLBACKEND" not in run.manifest["environment"]
    assert_blames_the_loader(out, tmp_path / "analysis")


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A real image with almost nothing in it; this machine's Python is bound in."""
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{ROOT}/.tools/apptainer/bin")
    if not (program := shutil.which("apptainer")):
        pytest.skip("Apptainer is not installed")
    tree = tmp_path / "tree"
    binds = {"/usr", "/etc/ld.so.cache", "/etc/alternatives", sys.prefix, sys.base_prefix}
    binds.add(os.path.realpath(f"{sys.prefix}/lib"))
    for name in ("usr", "etc", "tmp", "dev", "proc"):
        (tree / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (tree / name).symlink_to(f"usr/{name}")
    for command in (
        ["build", "image.sif", "tree"],
        ["overlay", "create", "--size", "64", "--create-dir", "/opt/layer", "overlay.img"],
    ):
        subprocess.run([program, *command], cwd=tmp_path, check=True, capture_output=True)
    return {
        "image": "image.sif",
        "overlay": "overlay.img",
        "binds": [f"{path}:{path}:ro" for path in sorted(binds) if os.path.exists(path)],
        # Root here may lack this capability, and Apptainer asks for all of root's.
        "flags": ["--drop-caps CAP_SYS_RESOURCE"],
        "setup": [f"export PATH={Path(sys.executable).parent}:$PATH PYTHONPATH=/replaced"],
    }


@needs_torch
@pytest.mark.long
def test_the_same_script_inside_apptainer(cluster, tmp_path, container):
    value = "tcp,self $(touch pwned) `id` 'a' \"b\" \\ ;"
    (tmp_path / "hook.py").write_text(
        "import os\n"
        "assert os.environ['APPTAINER_NAME'] == 'image.sif' and os.path.isdir('/opt/layer')\n"
        "assert not os.access('/opt/layer', os.W_OK) and 'EMPTY' not in os.environ\n"
    )
    container["env"] = {"VALUE": value, "EMPTY": ""}
    disk = cluster.folder / "disk"
    site = cluster.site(tmp_path, container=container, local_scratch=str(disk))
    workload = jobs.load_workload(two_node_example(tmp_path)).changed(hook=tmp_path / "hook.py")
    # The nodes of this cluster share one disk, and each real node has its own.
    disk.mkdir()
    for node in ("node01", "node02"):
        cluster.on_node(node, "mount", "-t", "tmpfs", "none", disk)
    run = jobs.launch(workload.changed({"workers": 1}), jobs.load_site(site), tmp_path / "run")
    assert (run.failure, run.warnings) == (None, [])
    assert (run.timed_steps, len(run.traces), run.observed["loader_workers"]) == (24, 2, 1)
    assert run.manifest["environment"]["VALUE"] == value
    assert run.manifest["environment"]["TMPDIR"].startswith(f"{disk}/")
    assert cluster.on_node("node02", "ls", "-A", disk) == ""
    assert not list(tmp_path.rglob("pwned"))
    assert_blames_the_loader(run.folder, tmp_path / "analysis")


def test_a_container_that_cannot_start_is_the_sites_fault(tmp_path, container):
    container["setup"] = ["source /opt/missing/activate"]
    (tmp_path / "site.yaml").write_text(json.dumps({"scheduler": "local", "container": container}))
    failure = run_script(tmp_path, site=tmp_path / "site.yaml").failure
    assert (failure.blame, "/opt/missing/activate" in failure.excerpt) == ("site", True)


def test_ranks_get_their_variables_and_every_gpu_of_their_node(cluster, tmp_path):
    site = cluster.site(tmp_path, gpus_per_node=4, sbatch_flags=['--comment="a; $(b) #c"'])
    run = run_script(tmp_path, site=site, nodes=2, ranks_per_node=2)
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "ROCR_VISIBLE_DEVICES")
    assert [[j.seen["host"], *map(j.seen["env"].get, names)] for j in run.journals] == [
        [f"node0{1 + rank // 2}", str(rank), str(rank % 2), "4", "node01", "0,1,2,3"]
        for rank in range(4)
    ]
    assert scheduler_says(cluster, run.job_id, "Comment") == "a; $(b) #c"


@needs_torch
@pytest.mark.long
def test_torchrun_spans_the_nodes(cluster, tmp_path):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        print("ranks:", int(total))
        dist.destroy_process_group()
    """
    command = "{python} -m torch.distributed.run train.py"
    run = run_script(tmp_path, script, cluster.site(tmp_path), command=command, nodes=2)
    assert [log.read_text().count("ranks: 2") for log in run.logs] == [1, 1]


def test_a_broken_mount_ends_as_exit_42_and_the_job_runs_elsewhere(cluster, tmp_path, unmount):
    (tmp_path / "shared/data").mkdir(parents=True)
    unmount("node02", tmp_path / "shared")
    site = cluster.site(tmp_path, paths={"data": "shared/data"})
    run = run_script(tmp_path, site=site, nodes=2)
    assert (run.state, run.nodes) == ("COMPLETED", ["node01", "node03"])
    assert run.manifest["bad_nodes"] == {"node02": f"cannot read {tmp_path}/shared/data"}
    first = run.manifest["jobs"][0]["job_id"]
    assert "ExitCode=42:0" in cluster.run("scontrol", "show", "job", first)
    assert "--exclude=node02" in submissions(cluster)[1]
    assert (run.folder / "exclude.txt").read_text().endswith("\nnode02\n")


@pytest.mark.long
def test_a_misspelt_path_is_blamed_on_the_site_and_not_on_nodes(cluster, tmp_path):
    run = run_script(tmp_path, site=cluster.site(tmp_path, paths={"data": "nowhere"}))
    assert (run.failure.blame, run.manifest["bad_nodes"]) == ("site", {})
    assert f"{tmp_path}/nowhere is on no node" in run.failure.message
    assert len(submissions(cluster)) == 1


@pytest.mark.long
def test_resubmission_is_bounded(cluster, tmp_path, unmount):
    (tmp_path / "shared/data").mkdir(parents=True)
    for node in "node01", "node02":
        unmount(node, tmp_path / "shared")
    site = cluster.site(tmp_path, paths={"data": "shared/data"}, resubmits=1)
    run = run_script(tmp_path, site=site)
    assert (run.state, run.failure.blame, run.failure.cause) == ("FAILED", "node", "broken_nodes")
    assert (len(submissions(cluster)), list(run.manifest["bad_nodes"])) == (2, ["node01", "node02"])


@pytest.mark.long
def test_a_first_node_that_cannot_even_write_the_log_is_broken(cluster, tmp_path, unmount):
    unmount("node01", tmp_path)
    run = run_script(tmp_path, site=cluster.site(tmp_path))
    assert (run.state, list(run.manifest["bad_nodes"])) == ("COMPLETED", ["node01"])


@pytest.mark.long
def test_a_silent_node_is_broken(cluster, tmp_path):
    # On node02, reading this blocks for ever, as a dead NFS server makes it.
    (tmp_path / "data").write_text("x")
    os.mkfifo(tmp_path / "pipe")
    cluster.on_node("node02", "mount", "--bind", tmp_path / "pipe", tmp_path / "data")
    site = cluster.site(tmp_path, paths={"data": "data"}, probe_time="20s", resubmits=0)
    run = run_script(tmp_path, site=site, nodes=2)
    assert run.manifest["bad_nodes"] == {"node02": "did not answer"}


def test_a_job_that_would_wait_for_ever_is_refused(cluster, tmp_path):
    cluster.run("scontrol", "update", "nodename=node03", "state=drain", "reason=ECC errors")
    for site, keys, words in [
        ({}, {"nodes": 3}, "2 usable nodes.*node03 is drain.*ECC errors"),
        ({}, {"time": "2h"}, "allows 01:00:00"),
        ({"partition": "bacth"}, {}, "did you mean 'batch'"),
        ({"exclude": "node09"}, {}, "no node 'node09'"),
    ]:
        with pytest.raises(InputError, match=words):
            run_script(tmp_path, site=cluster.site(tmp_path, **site), **keys)
    assert submissions(cluster) == []
    run = run_script(tmp_path, site=cluster.site(tmp_path, gpus_per_node=8))
    assert (run.failure.cause, "not available" in run.failure.message) == ("rejected", True)


@pytest.mark.parametrize(
    ("event", "state", "blame"),
    [
        (["scancel", "--partition=batch"], "CANCELLED", "scheduler"),
        (["scontrol", "update", "nodename=node02", "state=down", "reason=x"], "NODE_FAIL", "node"),
    ],
)
def test_a_job_ended_from_outside(cluster, tmp_path, event, state, blame):
    with ThreadPoolExecutor() as pool:
        launched = pool.submit(run_script, tmp_path, WAITS, cluster.site(tmp_path), nodes=2)
        wait_for(began(tmp_path / "run"))
        cluster.run(*event)
        run = launched.result()
    assert (run.state, run.failure.blame, len(submissions(cluster))) == (state, blame, 1)
    assert run.failure.nodes == (["node02"] if blame == "node" else [])


def test_a_stall_dumps_the_stacks_of_every_node(cluster, tmp_path):
    command = [*SAYS_UNTIL_IT_BEGINS, "{python}", "train.py", "{run_dir}"]
    site = cluster.site(tmp_path)
    run = run_script(tmp_path, WAITS, site, command=command, nodes=2, stall_time="6s")
    assert run.failure.cause == "stalled"
    for rank, node in enumerate(run.nodes):
        stack = (run.folder / f"stacks/rank-{rank}.txt").read_text()
        assert node in stack
        assert "train.py" in stack


def start_launcher(cluster, tmp_path):
    workload = write_workload(tmp_path, WAITS, nodes=2)
    command = [*LEVERBOOK, "launch", workload, "--site", cluster.site(tmp_path)]
    launcher = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    folder = wait_for(lambda: next(tmp_path.glob("outputs/launch-*"), None))
    wait_for(began(folder))
    return launcher, folder


@pytest.mark.long
def test_ctrl_c_cancels_the_job_and_says_so(cluster, tmp_path):
    launcher, folder = start_launcher(cluster, tmp_path)
    launcher.send_signal(signal.SIGINT)
    said, result = launcher.communicate()[0], read_result(folder)
    assert (launcher.returncode, result["state"]) == (1, "CANCELLED")
    assert f"job {result['job_id']} was cancelled" in said
    wait_for(lambda: scheduler_says(cluster, result["job_id"]) == "CANCELLED")
    assert len(list(folder.glob("platform/*.end.json"))) == 2


@pytest.mark.long
def test_a_killed_launcher_finds_its_job_again(cluster, tmp_path):
    launcher, folder = start_launcher(cluster, tmp_path)
    for process in [*psutil.Process(launcher.pid).children(), launcher]:
        process.kill()
    launcher.communicate()
    # As if it had died before sbatch answered.
    record = json.loads((folder / "job/allocation.json").read_text())
    job_id, record["jobs"][0]["job_id"] = record["jobs"][0]["job_id"], None
    (folder / "job/allocation.json").write_text(json.dumps(record))

    again = subprocess.Popen(launcher.args, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    assert any("Found job" in line for line in again.stderr)
    (folder / "work/go").touch()
    again.communicate()
    assert (read_result(folder)["state"], read_result(folder)["job_id"]) == ("COMPLETED", job_id)
    assert sorted((folder / "work/began").read_text().split()) == ["0", "1"]
    assert len(submissions(cluster)) == len(list(tmp_path.glob("outputs/*"))) == 1


def test_inside_salloc_nothing_is_submitted_or_cancelled(cluster, tmp_path):
    program = """if True:
        import os, sys
        from leverbook import jobs
        run = jobs.launch(jobs.load_workload(sys.argv[1]), jobs.load_site(None), sys.argv[2])
        print(run.state, run.job_id == os.environ["SLURM_JOB_ID"], *run.ranks["host"], flush=True)
        os.system("squeue -h -o %T")
    """
    workload = write_workload(tmp_path, nodes=2)
    inside = [sys.executable, "-c", program, workload, tmp_path / "run"]
    said = cluster.run("salloc", "--nodelist=node[02-03]", "-N2", *inside)
    assert said.split() == ["COMPLETED", "True", "node02", "node03", "RUNNING"]


def test_a_drafted_site_has_what_the_cluster_shows(cluster, tmp_path):
    (tmp_path / "sys/class/infiniband/ionic_0").mkdir(parents=True)
    (tmp_path / "proc/net").mkdir(parents=True)
    (tmp_path / "proc/net/route").write_text("Iface Destination\nib0 0000A8C0\neno1 00000000\n")
    (tmp_path / "site.yaml").write_text(text := draft_site(tmp_path))
    site = jobs.load_site(tmp_path / "site.yaml")
    assert (site.partition, site.gpus_per_node, site.cpus_per_rank) == ("batch", 4, 2)
    assert (site.network.hcas, 'interface: "eno1"' in text) == (["ionic_0"], True)


@pytest.mark.long
def test_with_accounting_one_job_serves_several_runs(tmp_path):
    script = "import os, time; time.sleep(600 * (os.environ['RANK'] == '0')); exit(3)"
    workload = jobs.load_workload(write_workload(tmp_path, script, nodes=2))
    with running_cluster("dbd") as cluster, cluster.entered():
        site = jobs.load_site(cluster.site(tmp_path))
        with jobs.allocate(workload, site, tmp_path / "job", time_s=1e6, exclude=["node01"]) as job:
            failed = job.run(workload, tmp_path / "a")
            passed = job.run(workload.changed(command="true"), tmp_path / "b")
            names = [output.stdout for output in job.on_each_node(["hostname"])]
        assert (failed.state, failed.manifest["exit_code"]) == ("FAILED", 3)
        assert (passed.state, passed.job_id) == ("COMPLETED", failed.job_id)
        assert names == ["node02\n", "node03\n"]

        # With the controller's memory of the job gone, accounting answers.
        (cluster.folder / "bin/squeue").write_text("#!/bin/sh\nexit 0")
        name = json.loads((tmp_path / "job/allocation.json").read_text())["jobs"][0]["name"]
        status = wait_for(lambda: (s := job_monitor.slurm.status(name, None)).has_ended and s)
        assert (status.state, status.job_id, status.nodes) == ("COMPLETED", "1", passed.nodes)


# Each sample costs 15 ms, and the script times its own later steps.
SLEEPS = """
import os, time, torch, torch.distributed as dist
rank = int(os.environ["SLURM_PROCID"])
assert "RANK" not in os.environ
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer, ends = torch.optim.SGD(model.parameters(), lr=0.01), []

class Slow(torch.utils.data.Dataset):
    __len__ = lambda self: 8 * 50
    __getitem__ = lambda self, _: time.sleep(0.015) or torch.ones(4)

for batch in torch.utils.data.DataLoader(Slow(), batch_size=8):
    model(batch).square().mean().backward()
    optimizer.step()
    ends.append(time.perf_counter())
print("own clock", (ends[-1] - ends[8]) / (len(ends) - 9), flush=True)
dist.destroy_process_group()
"""


@needs_torch
def test_run_is_a_line_in_the_users_own_batch_script(cluster, tmp_path):
    (tmp_path / "train.py").write_text(SLEEPS)
    (tmp_path / "job.sbatch").write_text(
        "#!/bin/bash\n#SBATCH --nodes=3\n#SBATCH --output=job.out\nexport GLOO_SOCKET_IFNAME=lo\n"
        f"{shlex.join(LEVERBOOK)} run --out run -- srun -N2 -n2 {sys.executable} train.py\n"
    )
    cluster.run("sbatch", "--wait", f"--chdir={tmp_path}", tmp_path / "job.sbatch", check=False)
    printed = (tmp_path / "job.out").read_text()
    assert f"Report: {tmp_path}/run/report.html" in printed
    result, run = read_result(tmp_path / "run"), jobs.read_run(tmp_path / "run")
    assert (result["exit_code"], result["nodes"]) == (0, ["node01", "node02"])
    assert scheduler_says(cluster, result["job_id"]) == "COMPLETED"
    own_s = max(map(float, re.findall(r"own clock ([\d.]+)", printed)))
    assert result["foms"]["step_time_s"] == pytest.approx(own_s, rel=0.05)
    assert result["foms"]["samples_per_s"] == pytest.approx(16 / own_s, rel=0.05)
    assert [(r["rank"], r["host"]) for r in result["ranks"]] == [(0, "node01"), (1, "node02")]
    assert result["claims"][0]["kind"] == "dataloader"
    sampled = sorted(path.name for path in run.telemetry_folder.glob("*.proc.jsonl"))
    assert sampled == ["node01.proc.jsonl", "node02.proc.jsonl"]
    workload = jobs.load_workload(run.folder / "workload.yaml")
    assert (workload.nodes, workload.ranks_per_node, workload.folder) == (2, 1, tmp_path)


@pytest.mark.parametrize(
    ("line", "tasks"), [pytest.param("srun sh", 4, marks=pytest.mark.long), ("srun torchrun", 2)]
)
def test_a_batch_script_with_its_own_srun_is_launched_once(cluster, tmp_path, line, tasks):
    write_workload(tmp_path)
    (tmp_path / "workload/job.sbatch").write_text(f"PATH=$PATH:$PWD\n{line} task.py\n")
    for name in ("torchrun", "task.py"):
        (tmp_path / "workload" / name).write_text("#!/bin/sh\necho task $SLURM_PROCID ${RANK-}\n")
        (tmp_path / "workload" / name).chmod(0o755)
    keys = {"nodes": 2, "ranks_per_node": 2, "env": {"PATH": f"{tmp_path}/workload:{os.defpath}"}}
    run = run_script(tmp_path, site=cluster.site(tmp_path), command="bash job.sbatch", **keys)
    said = sorted(re.findall("^task.*", run.logs[0].read_text(), re.M))
    assert (run.state, said) == ("COMPLETED", [f"task {number}" for number in range(tasks)])


def test_pyxis_gets_its_flags_on_the_ranks_step_alone(cluster, tmp_path, monkeypatch):
    """SLURM is real. In place of the plugin, a wrapper takes its flags away from srun."""
    (tmp_path / "srun").write_text(
        '#!/bin/bash\nfor word; do case $word in --container-*) export PYXIS="$PYXIS $word";;\n'
        f'*) kept+=("$word");; esac; done\nexec {shutil.which("srun")} "${{kept[@]}}"\n'
    )
    (tmp_path / "srun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "image.sqsh").touch()
    container = {"runtime": "pyxis", "image": "image.sqsh", "setup": "export INSIDE=yes"}
    script = "import os; print(*map(os.environ.get, ['RANK', 'INSIDE', 'PYXIS']))"
    run = run_script(tmp_path, script, cluster.site(tmp_path, container=container), nodes=2)
    assert run.logs[1].read_text().split()[:3] == [
        "1",
        "yes",
        f"--container-image={tmp_path}/image.sqsh",
    ]


def test_an_salloc_with_too_few_cpus_is_refused_for_that(cluster, tmp_path):
    program = """if True:
        import sys
        from leverbook import InputError, jobs
        try:
            jobs.launch(jobs.load_workload(sys.argv[1]), jobs.load_site(sys.argv[2]), sys.argv[3])
        except InputError as error:
            print(error)
    """
    files = (
        write_workload(tmp_path, nodes=2, ranks_per_node=2),
        cluster.site(tmp_path, cpus_per_rank=3),
    )
    said = cluster.run("salloc", "-N2", sys.executable, "-c", program, *files, tmp_path / "run")
    assert "needs 6 CPUs on each node, and the allocation that you are in has 1 on node01" in said
    assert "--ntasks-per-node=2 --cpus-per-task=3" in said
