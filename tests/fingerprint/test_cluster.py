"""On a real three-node SLURM cluster, with faults planted on single nodes."""

import os
import shutil
import subprocess

import pytest

from leverbook import InputError
from leverbook.hardware.health import judge_health, nodes_to_exclude, pooled
from leverbook.hardware.nodes import read_exclude, read_platform
from leverbook.jobs import NodeProbe, Workload, launch, load_site
from support import leverbook, read_result
from support.browser import open_report
from support.cluster import running_cluster
from support.nodes import TUNED_KERNEL, mi300x, sysfs, with_governor, write_root

pytestmark = pytest.mark.slow

NODES = ["node01", "node02", "node03"]
# Preloaded on every node, it slows large copies on node02 alone.
SLOW_MEMORY = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
void *memmove(void *to, const void *from, size_t size) {
    static void *(*real)(void *, const void *, size_t);
    if (!real) real = dlsym(RTLD_NEXT, "memmove");
    if (size > 1 << 24 && !strcmp(getenv("SLURMD_NODENAME"), "node02")) usleep(size / 250);
    return real(to, from, size);
}
"""


@pytest.fixture(scope="module")
def cluster():
    with running_cluster("none") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def sysroot(cluster, data, tmp_path_factory):
    """One path that shows a real EPYC's sysfs on every node, with node03's governor changed."""
    folder = tmp_path_factory.mktemp("roots")
    files = sysfs(data, "cpu_epyc7451_2s") | TUNED_KERNEL | mi300x("0000:05:00.0")
    usual = write_root(folder / "usual", files)
    odd = write_root(folder / "odd", with_governor(files, "powersave"))
    cluster.on_node("node03", "mount", "--bind", odd, usual)
    return usual


@pytest.fixture(scope="module")
def planted(cluster, sysroot, tmp_path_factory):
    pytest.importorskip("torch")
    if not shutil.which("gcc"):
        pytest.skip("planting slow memory needs gcc")
    folder = tmp_path_factory.mktemp("planted")
    command = ["gcc", "-shared", "-fPIC", "-fno-builtin", "-x", "c", "-", "-o", folder / "slow.so"]
    subprocess.run(command, input=SLOW_MEMORY, text=True, check=True)
    env = {"LEVERBOOK_SYSROOT": str(sysroot), "LD_PRELOAD": str(folder / "slow.so")}
    site = cluster.site(folder, env=env, network={"interface": "lo"})
    done = leverbook(
        *("fingerprint", "--site", site, "--health", "--out", folder / "out"),
        env=cluster.env,
    )
    assert done.returncode == 1, done.stderr
    return folder / "out"


@pytest.mark.long
def test_the_slow_node_and_the_odd_governor_are_each_named(planted):
    result = read_result(planted)
    assert [node["host"] for node in result["nodes"]] == NODES
    assert result["exclude"] == read_exclude(planted) == ["node02"]
    assert result["warnings"][0] == (
        "Governor differs between nodes: powersave on node03; performance on node[01-02]."
    )
    verdicts = {(row["host"], row["check"]): row["verdict"] for row in result["health"]}
    assert [verdicts[host, "memory"] for host in NODES] == ["pass", "fail", "pass"]
    assert [verdicts[host, "startup"] for host in NODES] == ["pass"] * 3
    note = (planted / "note-for-administrator.txt").read_text()
    assert "node02: Memory bandwidth" in note and "powersave on node03" in note


@pytest.mark.long
def test_the_report_leads_with_the_node_to_exclude(planted, browser):
    page = open_report(browser, planted / "report.html")
    assert "Exclude node02." in page.locator(".lb-headline h2").inner_text()
    assert page.locator(".lb-chart").count() == 1


def test_slurm_reads_the_exclude_list(planted, cluster):
    exclude = f"--exclude={planted / 'exclude.txt'}"
    assert sorted(cluster.run("srun", "-N2", exclude, "hostname").split()) == ["node01", "node03"]


def test_healthy_nodes_are_recorded_and_none_is_blamed(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("BMC_PASSWORD", "not-for-the-job")
    site = load_site(cluster.site(tmp_path, setup=[f"env >{tmp_path}/env"]))
    with cluster.entered(), NodeProbe(site, None, tmp_path, exclusive=True) as probe:
        platform, readings = probe.record(), probe.check_mounts()
        readings += pooled(probe.measure(), probe.measure())
    assert [node.host for node in platform.nodes] == NODES
    assert {node.facts["kernel"] for node in platform.nodes} == {os.uname().release}
    assert platform.alerts() == probe.warnings == probe.silent == []
    assert nodes_to_exclude(judge_health(readings, probe.limits, 0.15)) == {}
    assert "not-for-the-job" not in (tmp_path / "env").read_text()
    assert os.environ["BMC_PASSWORD"] == "not-for-the-job"
    assert cluster.run("squeue", "-h", "-t", "RUNNING") == ""


@pytest.mark.long
def test_a_node_that_cannot_join_is_isolated(cluster, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif os.uname().nodename == 'node03': os.environ['GLOO_SOCKET_IFNAME'] = 'none0'"
    )
    keys = {"env": {"PYTHONPATH": str(tmp_path)}, "network": {"interface": "lo"}}
    site = load_site(cluster.site(tmp_path, health={"startup_timeout_s": 3}, **keys))
    with cluster.entered(), NodeProbe(site, "node[01-03]", tmp_path, exclusive=False) as probe:
        excluded = nodes_to_exclude(judge_health(probe.check_startup(), probe.limits, 0.15))
    assert list(excluded) == ["node03"] and "none0" in excluded["node03"]


def test_broken_mounts_are_pinned_on_their_nodes(cluster, tmp_path):
    scratch, out = tmp_path / "scratch", tmp_path / "out"
    for node, folder, options in (("node03", out, "rw"), ("node02", scratch, "ro")):
        folder.mkdir()
        cluster.on_node(node, "mount", "-t", "tmpfs", "-o", options, "none", folder)
    site = load_site(cluster.site(tmp_path, health={"writable": [str(scratch)]}))
    with cluster.entered(), NodeProbe(site, 3, out, exclusive=False) as probe:
        readings = probe.check_mounts() + probe.silent
    excluded = nodes_to_exclude(judge_health(readings, probe.limits, 0.15))
    assert list(excluded) == ["node02", "node03"]
    assert excluded["node02"] == f"Mount ({scratch}): Read-only file system."


@pytest.mark.long
def test_a_launched_job_records_each_node_and_its_changes(cluster, sysroot, tmp_path):
    setting = sysroot / "proc/sys/kernel/numa_balancing"
    change = f'[ "$(hostname)" != node03 ] || echo 1 >{setting}'
    workload = Workload(command=["sh", "-c", change], nodes=3, partition_mode="SPX")
    site = load_site(cluster.site(tmp_path, setup=[f"export LEVERBOOK_SYSROOT={sysroot}"]))
    try:
        with cluster.entered():
            run = launch(workload, site, tmp_path / "run", profile=False)
            refused = launch(workload.changed(partition_mode="CPX"), site, tmp_path / "refused")
    finally:
        cluster.on_node("node03", "sh", "-c", f"echo 0 >{setting}")
    platform = read_platform(run.folder)
    assert [node.host for node in platform.nodes + platform.at_end] == NODES * 2
    assert "NUMA balancing changed during the run on node03, from off to on." in run.warnings
    assert refused.failure.blame == "refused" and "are in SPX" in refused.failure.message


# Last, since SLURM takes a while to trust a resumed node.
def test_a_drained_node_is_left_out_and_an_unknown_one_refused(cluster, tmp_path):
    site = load_site(cluster.site(tmp_path))
    cluster.run("scontrol", "update", "nodename=node02", "state=drain", "reason=fan")
    try:
        with cluster.entered():
            probe = NodeProbe(site, "node[01-03]", tmp_path, exclusive=False)
            assert probe.hosts == ["node01", "node03"]
            assert probe.warnings == ["node02 was left out, since SLURM has it drained (fan)."]
            with pytest.raises(InputError, match="no node 'node09'"):
                NodeProbe(site, "node09", tmp_path, exclusive=False).record()
    finally:
        cluster.run("scontrol", "update", "nodename=node02", "state=resume")
