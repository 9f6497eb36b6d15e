import os
import random
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leverbook.hardware.health import judge_health, nodes_to_exclude, pooled
from leverbook.hardware.health.isolation import isolate
from leverbook.hardware.health.limits import Limits
from leverbook.hardware.health.prolog import write_prolog
from leverbook.hardware.health.readings import Reading
from leverbook.jobs import node_probe
from leverbook.onnode import probe_cpu, probe_torch
from leverbook.onnode.probe_children import run_children
from support.nodes import CPU, pci_device, sysfs, write_root

pytestmark = pytest.mark.slow


def judged(readings, **limits):
    return judge_health(readings, Limits(**limits), tolerance=0.15)


def test_an_answer_that_was_cut_short_is_no_answer():
    outputs = [
        SimpleNamespace(stdout=node_probe.MARK + text, exit_code=0) for text in ("[1]", "[1")
    ]
    assert list(map(node_probe._answer, outputs)) == [[1], None]


def memory(host, *samples, part="NUMA 0", hardware="48 cores"):
    return Reading(host, "memory", part, list(samples), hardware)


def test_a_slow_node_is_named_by_its_peers():
    health = judged([memory("a", 220, 221), memory("b", 178, 179), memory("c", 219, 222)])
    assert nodes_to_exclude(health) == {
        "b": "Memory bandwidth (NUMA 0): 179 GB/s at best, where its peers have 220.5."
    }


def test_a_limit_catches_what_peers_share():
    readings = [memory("a", 179), memory("b", 180)]
    assert not nodes_to_exclude(judged(readings))
    assert list(nodes_to_exclude(judged(readings, min_memory_gb_per_s=200))) == ["a", "b"]


def test_without_a_limit_or_a_peer_nothing_passes_or_fails():
    health = judged([memory("a", 220), memory("b", 20, hardware="2 cores")])
    assert list(health.verdict) == ["measured", "measured"]


def test_uneven_numa_nodes_are_compared_with_their_likes():
    layout = {"NUMA 0": 200, "NUMA 1": 200, "NUMA 2": 100}
    readings = [memory(host, rate, part=part) for host in "abc" for part, rate in layout.items()]
    assert set(judged(readings).verdict) == {"pass"}


def test_one_slow_gpu_is_not_hidden_by_the_other_seven():
    readings = [Reading("a", "launch", f"GPU {n}", [6.5 if n == 5 else 3.6]) for n in range(8)]
    health = judged(readings)
    assert list(health.part[health.verdict == "fail"]) == ["GPU 5"]


def test_one_missing_gpu_is_past_any_tolerance():
    readings = [
        Reading(host, "gpus", samples=[n]) for host, n in zip("abc", (8, 7, 8), strict=True)
    ]
    assert list(nodes_to_exclude(judged(readings))) == ["b"]


def test_a_second_round_clears_a_passing_slowdown():
    first = [memory("a", 220), memory("b", 100), memory("c", 220)]
    assert not nodes_to_exclude(judged(pooled(first, [memory("b", 218)])))


def test_a_path_missing_everywhere_blames_no_node():
    def mounts(path, errors):
        return [Reading(host, "mount", path, error=e) for host, e in zip("ab", errors, strict=True)]

    health = judged(mounts("/typo", ["missing", "missing"]) + mounts("/data", [None, "I/O error"]))
    assert list(health.verdict) == ["fail", "fail", "pass", "fail"]
    assert nodes_to_exclude(health) == {"b": "Mount (/data): I/O error."}


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.3])
def test_noise_blames_no_one_and_does_not_hide_a_bad_node(noise):
    draw = random.Random(7)

    def measured(host, rate):
        return memory(host, *(rate * draw.lognormvariate(0, noise) for _ in range(16)))

    readings = [measured(f"n{n}", draw.gauss(200, 4)) for n in range(300)]
    assert list(nodes_to_exclude(judged([*readings, measured("bad", 50)]))) == ["bad"]


@given(st.integers(2, 70), st.data())
def test_isolation_names_exactly_the_faulty_nodes(count, data):
    hosts = [f"n{n}" for n in range(count)]
    bad = data.draw(st.sets(st.sampled_from(hosts), min_size=1, max_size=min(3, count - 1)))
    attempts = []

    def starts(group):
        attempts.append(group)
        return not bad & set(group)

    assert set(isolate(hosts, starts)) == bad
    assert len(attempts) <= 8 + 2 * len(bad) * count.bit_length()


def test_isolation_blames_no_one_for_a_common_or_passing_fault():
    assert isolate(["a", "b", "c"], lambda group: len(group) == 1) is None
    assert isolate(["a", "b", "c"], lambda group: False) is None
    assert isolate(["a", "b", "c", "d"], lambda group: True) == []


def test_children_that_hang_crash_or_raise_keep_what_they_found():
    def ending(act):
        yield 1
        act()

    acts = [int, lambda: time.sleep(60), lambda: os.kill(os.getpid(), 9), lambda: os.stat("/no/")]
    outcomes = run_children([lambda act=act: ending(act) for act in acts], 1)
    assert [outcome.values for outcome in outcomes] == [[1]] * 4
    assert [outcome.error for outcome in outcomes] == [
        None,
        "no answer in 1 s",
        "killed by SIGKILL",
        "No such file or directory",
    ]


def test_bandwidth_counts_only_the_time_when_all_cores_copy():
    alone_first = [0.0, 0.01, 0.02, 0.03, *(0.04 + 0.1 * n for n in range(11))]
    late = [0.04 + 0.05 * n for n in range(30)]
    rates = probe_cpu.bandwidths([alone_first, late], 10**9)
    assert rates == pytest.approx([2 * (10 + 20)] * probe_cpu.WINDOWS)
    assert probe_cpu.bandwidths([[0, 1], [2, 3]], 10**9) == []


def test_one_thread_of_each_allowed_core_is_used(data, tmp_path, monkeypatch):
    monkeypatch.setenv(
        "LEVERBOOK_SYSROOT", str(write_root(tmp_path, sysfs(data, "cpu_epyc7451_2s")))
    )
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {*range(8), 48, 49, 95})
    assert probe_cpu.cores_by_numa_node() == {0: [0, 1, 2, 3, 4, 5], 1: [6, 7], 7: [95]}


def test_each_spinner_reads_its_own_core(tmp_path, monkeypatch):
    cpus = sorted(os.sched_getaffinity(0))
    files = {f"{CPU}/cpu{cpu}/cpufreq/scaling_cur_freq": str(3_000_000 + cpu) for cpu in cpus}
    monkeypatch.setenv("LEVERBOOK_SYSROOT", str(write_root(tmp_path, files)))
    monkeypatch.setattr(probe_cpu, "CLOCK_SETTLE_S", 0.02)
    monkeypatch.setattr(probe_cpu, "CLOCK_GAP_S", 0.01)
    cores = probe_cpu.probe_clocks()["together"]
    assert len(cores) == min(4, len(cpus))
    assert all(core["khz"] == [str(3_000_000 + core["cpu"])] * 4 for core in cores)
    monkeypatch.setattr(os, "sched_setaffinity", lambda *_: os.close(-1))
    assert "could not be loaded" in probe_cpu.probe_clocks()["error"]


def test_device_probes_with_cpus_for_gpus():
    pytest.importorskip("torch")
    script = f"""if True:
        import torch
        from {probe_torch.__name__} import Sizes, probe_devices
        for devices in (["cpu", "cpu"], ["cuda:99"]):
            for r in probe_devices(devices, Sizes(50, 32, 2, 4096, 2)):
                print(r["check"], r["part"], sum(s > 0 for s in r["samples"]), bool(r["error"]))
    """
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert done.stdout.splitlines() == [
        "launch GPU 0 5 False",
        "gemm GPU 0 5 False",
        "collective  5 False",
        "launch GPU 1 5 False",
        "gemm GPU 1 5 False",
        "launch GPU 0 0 True",
    ]


@pytest.mark.long
def test_the_prolog_runs_alone_with_no_environment(tmp_path):
    if not os.path.exists("/usr/bin/python3"):
        pytest.skip("the prolog's interpreter, /usr/bin/python3, is absent")
    write_prolog(tmp_path / "prolog", Limits(writable=[str(tmp_path)], min_memory_gb_per_s=0.001))

    def prolog(*flags):
        done = subprocess.run([tmp_path / "prolog", *flags], env={}, capture_output=True, text=True)
        return done.returncode, done.stdout

    code, output = prolog()
    assert code == 0 and "ok memory NUMA" in output and f"ok mount {tmp_path}" in output
    code, output = prolog("--readable=/no/such", "--min-memory-gb-per-s=1e6")
    assert code == 1 and "FAIL mount /no/such" in output and "FAIL memory" in output
    assert prolog("--min-gpus=many")[0] == 2


def test_cards_without_a_driver_count_as_missing(tmp_path, monkeypatch):
    if os.path.exists("/dev/kfd") or os.path.exists("/dev/nvidiactl"):
        pytest.skip("this machine has a GPU driver")
    monkeypatch.setenv("LEVERBOOK_SYSROOT", str(tmp_path))
    bare = Reading("cpu", **probe_torch.probe_gpus()[0])
    write_root(tmp_path, pci_device("0000:05:00.0", uevent="PCI_CLASS=120000\nPCI_ID=1002:74A1"))
    dead = Reading("dead", **probe_torch.probe_gpus()[0])
    readings = [bare, dead, Reading("good", "gpus", samples=[8], hardware="1002:74A1")]
    assert list(judged(readings).verdict) == ["skipped", "fail", "pass"]
    assert list(judged(readings, min_gpus=8).verdict) == ["fail", "fail", "pass"]
