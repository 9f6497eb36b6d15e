import json

import pytest

from leverbook import InputError
from leverbook.hardware.nodes import Platform, read_exclude, read_platform
from leverbook.hardware.nodes.exclude import write_exclude
from leverbook.onnode import platform_mode
from leverbook.reports.fingerprint import show_platform
from support.nodes import TUNED_KERNEL, mi300x, node, platform_of, sysfs, with_governor


@pytest.fixture
def epyc(data):
    return sysfs(data, "cpu_epyc7451_2s") | TUNED_KERNEL


def save(folder, host, moment, files, **more):
    (folder / "platform").mkdir(exist_ok=True)
    capture = {"format": 1, "host": host, "files": files, "tools": {}} | more
    (folder / "platform" / f"{host}.{moment}.json").write_text(json.dumps(capture))


def test_twins_raise_no_alert_whatever_they_share(epyc):
    slow = with_governor(epyc, "powersave")
    one = {
        "proc/cmdline": "iommu=pt root=UUID=1 ip=10.0.0.1",
        "proc/meminfo": "MemTotal: 792000000",
    }
    two = {
        "proc/cmdline": "root=UUID=2 ip=10.0.0.2 iommu=pt",
        "proc/meminfo": "MemTotal: 791800000",
    }
    idle = mi300x("0000:05:00.0", current_link_speed="2.5 GT/s PCIe")
    assert platform_of(slow | one | mi300x("0000:05:00.0"), slow | two | idle).alerts() == []


def test_the_odd_node_is_named(epyc):
    assert platform_of(epyc, with_governor(epyc, "powersave"), epyc).alerts() == [
        "Governor differs between nodes: powersave on node02; performance on node[01,03]."
    ]


def test_a_missing_dimm_or_gpu_is_a_disagreement():
    whole = {"proc/meminfo": "MemTotal: 2400000000"} | mi300x("0000:05:00.0")
    whole |= mi300x("0000:06:00.0")
    short = {"proc/meminfo": "MemTotal: 2300000000"} | mi300x("0000:05:00.0")
    alerts = platform_of(whole, whole, short).alerts()
    assert [alert.split(" differs")[0] for alert in alerts] == ["Memory (GiB)", "GPU count"]


def test_unknown_is_no_disagreement_but_a_missing_package_is(epyc):
    nodes = [node(epyc, "a", packages={"torch": "2.13.0"}), node(TUNED_KERNEL, "b")]
    assert Platform(nodes).alerts() == [
        "PyTorch differs between nodes: 2.13.0 on a; not installed on b."
    ]


def test_a_change_during_the_run(epyc, tmp_path):
    for host in ("n1", "n2"):
        save(tmp_path, host, "start", epyc)
    save(tmp_path, "n1", "end", epyc)
    save(tmp_path, "n2", "end", with_governor(epyc, "schedutil"))
    assert read_platform(tmp_path).alerts() == [
        "Governor changed during the run on n2, from performance to schedutil."
    ]


def test_runs_differ_by_their_facts_and_not_by_their_hosts(epyc):
    before = platform_of(epyc)
    assert before.differences(Platform([node(epyc, "other1"), node(epyc, "other2")])) == []
    assert before.differences(Platform()) == []
    assert before.differences(platform_of(epyc | {"proc/sys/kernel/osrelease": "6.9"})) == [
        "Kernel differs between the runs: 6.8.0-79-generic (before), 6.9 (after)."
    ]


def test_bad_captures_become_alerts(tmp_path):
    save(tmp_path, "good", "start", TUNED_KERNEL)
    save(tmp_path, "later", "start", {}, format=2)
    save(tmp_path, "odd", "start", ["not", "a", "map"])
    (tmp_path / "platform/cut.start.json").write_text('{"format": 1, "ho')
    platform = read_platform(tmp_path)
    assert platform.hosts == "good"
    cut, later, odd = platform.alerts()
    assert "damaged" in cut and "upgrade Leverbook" in later and "odd.start.json" in odd
    assert not read_platform(tmp_path / "absent")


@pytest.mark.parametrize(
    ("files", "code", "words"),
    [(mi300x("0000:05:00.0", current_compute_partition="CPX"), 0, ""),
     (mi300x("0000:05:00.0") | mi300x("0000:06:00.0", current_compute_partition="CPX"), 2,
      "are in CPX and SPX"),
     (mi300x("0000:05:00.0"), 2, "are in SPX"), ({}, 2, "no partition mode")],
)  # fmt: skip
def test_a_node_refuses_another_mode(tmp_path, monkeypatch, capsys, files, code, words):
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    save(tmp_path, "n1", "start", files)
    assert platform_mode.main(str(tmp_path / "platform"), "cpx") == code
    assert words in capsys.readouterr().out


def test_the_section_says_whose_platform_it_is_and_escapes_it(capsys):
    files = {"proc/cpuinfo": "model name: <img src=x>"} | mi300x("0000:05:00.0")
    assert show_platform(platform_of(files, files), "job 12") == []
    show_platform(Platform(), "this trace")
    shown = capsys.readouterr().out
    assert (
        "job 12, recorded on node[01-02]: &lt;img src=x&gt;, 1 × AMD Instinct MI300X in SPX"
        in shown
    )
    assert "The platform of this trace was not recorded." in shown


def test_an_exclude_list_reads_back_in_every_form(tmp_path):
    write_exclude(tmp_path, {"node02": "Slow,\nvery.", "gpu-7.rack": "Mount (/a#b)."})
    assert read_exclude(tmp_path) == read_exclude(tmp_path / "exclude.txt")
    assert read_exclude(tmp_path) == ["node02", "gpu-7.rack"]
    assert read_exclude("node[01, 03-04], gpu7") == ["node01", "node03", "node04", "gpu7"]
    (tmp_path / "typed").write_bytes("node[1-2]  # slow\r\n\r\nnode9\r\n".encode("utf-16"))
    assert read_exclude(tmp_path / "typed") == ["node1", "node2", "node9"]
    write_exclude(tmp_path, {})
    assert read_exclude(tmp_path) == read_exclude(None) == []


@pytest.mark.parametrize("given", ["node[01", "$(reboot)", "--all", "gone/exclude.txt", "bad.txt"])
def test_a_bad_exclude_list_is_refused(given):
    with pytest.raises(InputError):
        read_exclude(given)


def test_the_workloads_own_software_outranks_the_hosts(tmp_path):
    for moment in ("start", "end"):
        save(tmp_path, "n1", moment, TUNED_KERNEL, packages={"torch": "1.0"})
    software = {
        "format": 1,
        "packages": {"torch": "2.10"},
        "toolkits": {"opt/rocm/.info/version": "7.2\n"},
    }
    (tmp_path / "platform/n1.software.json").write_text(json.dumps(software))
    platform = read_platform(tmp_path)
    assert [platform.nodes[0].facts[name] for name in ("torch", "rocm")] == ["2.10", "7.2"]
    assert platform.alerts() == []
