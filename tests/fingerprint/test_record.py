import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leverbook.hardware.nodes import read_platform, this_machine
from leverbook.hardware.nodes.node import FACTS
from leverbook.onnode import platform_capture
from support.amd_node import CARD, StandInNode
from support.nodes import CPU, TUNED_KERNEL, mi300x, node, pci_device, sysfs, write_root


def picked(found, wanted):
    return {name: found.facts[name] for name in wanted}


def captured(monkeypatch, root, files):
    monkeypatch.setenv("LEVERBOOK_SYSROOT", str(write_root(root, files)))
    return this_machine().nodes[0]


def stand_in(monkeypatch, folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def test_this_machine_agrees_with_other_witnesses():
    import psutil

    (found,) = this_machine().nodes
    lscpu = subprocess.run(["lscpu"], capture_output=True, text=True, env={"LC_ALL": "C"}).stdout
    assert found.facts["cpu_model"] in lscpu
    assert found.facts["kernel"] == os.uname().release
    assert found.facts["cores"] == psutil.cpu_count(logical=False)
    assert found.facts["memory_gib"] == pytest.approx(
        psutil.virtual_memory().total / 2**30, abs=0.1
    )
    assert {name for name in FACTS if found.facts[name] is None} == set(found.unknown)


def test_the_capture_runs_alone_and_imports_no_framework(tmp_path):
    command = [sys.executable, "-X", "importtime", platform_capture.__file__]
    done = subprocess.run(
        [*command, tmp_path / "platform", "start"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert not {"torch", "numpy", "leverbook"} & set(done.stderr.split())
    assert read_platform(tmp_path).nodes[0].facts["kernel"] == os.uname().release


def test_a_real_two_socket_epyc_through_the_capture(data, tmp_path, monkeypatch):
    wanted = {"cpu_model": "AMD EPYC 7451 24-Core Processor", "cpu_generation": "Naples (7001)"}
    wanted |= {"sockets": 2, "cores": 48, "smt": True, "numa_nodes": 8, "nps": 4, "boost": True}
    wanted |= {"governor": "performance", "idle_states": "POLL, C1, C2", "kernel": None}
    found = captured(monkeypatch, tmp_path, sysfs(data, "cpu_epyc7451_2s"))
    assert picked(found, wanted) == wanted
    assert found.unknown["kernel"] == "/proc/sys/kernel/osrelease is missing"


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("epyc7451_2s", ["Naples (7001)", 2, 48, True, 4, True]),
        ("epyc7532_1s_nps2", ["Rome (7002)", 1, 32, True, 2, None]),
        ("epyc9275f_2s_head", ["Turin (9005)", 2, 48, True, None, True]),
    ],
)
def test_lscpu_stands_in_for_sysfs(data, name, wanted):
    found = node(tools={"lscpu": (data / f"hardware/lscpu/{name}.txt").read_text()})
    names = ["cpu_generation", "sockets", "cores", "smt", "nps", "boost"]
    assert list(picked(found, names).values()) == wanted


@pytest.mark.parametrize(
    ("model", "ids", "generation"),
    [
        ("AMD EPYC 9575F 64-Core", "", "Turin (9005)"),
        ("AMD EPYC 9755 128-Core", "", "Turin (9005)"),
        ("AMD EPYC 9654P", "", "Genoa (9004)"),
        ("AMD EPYC 74F3", "", "Milan (7003)"),
        ("AMD EPYC 7A53", "", "Milan (7003)"),
        ("AMD EPYC", "cpu family: 25\nmodel: 17", "Genoa (9004)"),
        ("AMD EPYC", "cpu family: 30\nmodel: 1", None),
        ("Intel(R) Xeon(R) Platinum 8470", "", None),
    ],
)
def test_generation(model, ids, generation):
    found = node({"proc/cpuinfo": f"model name\t: {model}\n{ids}"})
    assert found.facts["cpu_generation"] == generation


@pytest.mark.parametrize(
    ("name", "model", "arch", "mode", "partitions", "compute_units"),
    [
        ("kfd_mi210_8gpu", "MI210", "gfx90a", None, [1] * 8, 104),
        ("kfd_mi300x_cpx", "MI300X", "gfx942", "CPX", [8] * 7 + [7], 38),
        ("kfd_mi308x_cpx", "MI308X", "gfx942", "CPX", [4] * 8, 20),
    ],
)
def test_partitions_are_counted_as_their_cards(
    data, tmp_path, monkeypatch, name, model, arch, mode, partitions, compute_units
):
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx1100")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0")
    found = captured(monkeypatch, tmp_path, sysfs(data, name))
    names = ["gpu_count", "gpu_model", "gpu_arch", "gpu_compute_partition"]
    assert list(picked(found, names).values()) == [8, f"AMD Instinct {model}", arch, mode]
    assert [card.partitions for card in found.gpus] == partitions
    assert {card.compute_units for card in found.gpus} == {compute_units}


@pytest.mark.parametrize(
    ("tool", "file", "wanted"),
    [
        ("rocminfo", "mi300x_8gpu_spx.txt", {"count": 8, "arch": "gfx942"}),
        ("rocminfo", "mi300x_cpx_2agents.txt", {"count": 1, "arch": "gfx942"}),
        ("rocminfo", "mi250x_1gcd_slurm.txt", {"count": 1, "arch": "gfx90a"}),
        ("rocminfo", "mi355x_agent_fragment.txt", {"model": "AMD Instinct MI355X"}),
        ("rocminfo", "vega20_8gpu_old_format.txt", {"count": 8, "arch": "gfx906"}),
        ("amd-smi static", "static_mi210_wrapped.json", {"count": 1, "arch": "gfx90a"}),
        ("amd-smi static", "static_mi350x_128cu.txt", {"arch": "gfx950", "driver": "6.18.3"}),
        ("amd-smi static", "static_rx6600_list.json", {"count": 1, "arch": None}),
        (
            "amd-smi static",
            "static_partition_mi300x_cpx_nps4.txt",
            {"count": 8, "compute_partition": "CPX", "memory_partition": "NPS4"},
        ),
        (
            "amd-smi static",
            "static_partitioned_list.fixture.json",
            {"count": 4, "compute_partition": "2 × SPX, 1 × CPX, 1 × DPX"},
        ),
        ("amd-smi list", "list_e_cpx_rocm6.4.0.txt", {"count": 1}),
        ("amd-smi list", "list_e_cpx_rocm6.4.1.txt", {"count": 1}),
        ("amd-smi partition", "partition_current_cpx_old.txt", {"compute_partition": "CPX"}),
        ("amd-smi partition", "partition_current_cpx_rocm6.4.0.txt", {"count": 2}),
        (
            "amd-smi partition",
            "partition_current_dpx_secondary_na.txt",
            {"count": 1, "compute_partition": "DPX", "memory_partition": "NPS2"},
        ),
        (
            "rocm-smi",
            "concise_mi300x_8gpu.txt",
            {"count": 8, "arch": "gfx942", "compute_partition": "SPX", "power_cap_w": 750},
        ),
        (
            "nvidia-smi",
            "a100_sxm4_q_x.xml",
            {"arch": "sm_80", "compute_partition": "MIG", "driver": "535.54.03", "link_lanes": 16},
        ),
    ],
)
def test_each_tool_capture(data, tool, file, wanted):
    found = node(tools={tool: (data / "hardware" / tool.split()[0] / file).read_text()})
    assert {name: found.facts[f"gpu_{name}"] for name in wanted} == wanted


@pytest.mark.parametrize("version", ["6.3.3", "6.4.0", "7.0.2"])
def test_rocm_version_from_amd_smi(data, version):
    (path,) = (data / "hardware/amd-smi").glob(f"version_rocm{version}*")
    assert node(tools={"amd-smi version": path.read_text()}).facts["rocm"] == version


def test_tools_run_without_the_masks(data, tmp_path, monkeypatch):
    listing = data / "hardware/rocminfo/mi300x_8gpu_spx.txt"
    masks = "$ROCR_VISIBLE_DEVICES$HSA_OVERRIDE_GFX_VERSION"
    stand_in(monkeypatch, tmp_path, "rocminfo", f'[ -z "{masks}" ] && cat "{listing}"')
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "9.0.10")
    found = captured(monkeypatch, tmp_path / "root", {"proc/cpuinfo": "model name: x"})
    assert picked(found, ["gpu_count", "gpu_arch"]) == {"gpu_count": 8, "gpu_arch": "gfx942"}


def test_amd_tools_are_joined_into_one_partitioned_card(tmp_path, monkeypatch):
    for name, value in StandInNode(tmp_path / "node", cards={CARD: "CPX"}).env.items():
        monkeypatch.setenv(name, value)
    found = captured(monkeypatch, tmp_path / "root", {"proc/cpuinfo": "model name: x"})
    (card,) = (card for card in found.gpus if card.address == CARD)
    assert (card.arch, card.compute_partition, card.partitions) == ("gfx950", "CPX", 8)
    assert card.compute_units == 32


def test_a_tool_that_hangs_costs_only_its_facts(tmp_path, monkeypatch):
    stand_in(monkeypatch, tmp_path, "nvidia-smi", "exec sleep 60")
    monkeypatch.setattr(platform_capture, "TOOL_TIMEOUT_S", 0)
    found = captured(monkeypatch, tmp_path / "root", TUNED_KERNEL)
    assert found.facts["gpu_count"] is None
    assert "nvidia-smi: no answer" in found.unknown["gpu_count"]
    assert found.facts["kernel"] == "6.8.0-79-generic"


def test_gpus_and_nics_by_pci_device_in_every_domain(tmp_path, monkeypatch):
    devices = tmp_path / "sys/bus/pci/devices"
    route = tmp_path / "sys/devices/pci0001:00/0001:00:01.1/0001:05:00.0"
    route.mkdir(parents=True)
    devices.mkdir(parents=True)
    for hop in (route, route.parent):
        (devices / hop.name).symlink_to(hop)
    nic = {"class": "0x020700", "uevent": "DRIVER=mlx5_core", "infiniband/mlx5_0/fw_ver": "28.39"}
    nic |= {"infiniband/mlx5_0/ports/1/state": "4: ACTIVE"}
    nic |= {"infiniband/mlx5_0/ports/1/rate": "400 Gb/sec (4X NDR)"}
    firmware = {"fw_version/smc_fw_version": "0x00556f00", "fw_version/uvd_fw_version": "0x0"}
    files = mi300x("0000:05:00.0", **firmware) | mi300x("0001:05:00.0")
    files |= pci_device("0001:00:01.1", current_link_width=8, **{"class": "0x060400"})
    files |= pci_device("0000:03:00.0", vendor="0x1a03", **{"class": "0x030000"})
    found = captured(monkeypatch, tmp_path, files | pci_device("0000:41:00.0", **nic))
    assert [(c.address, c.link_lanes) for c in found.gpus] == [
        ("0000:05:00", 16),
        ("0001:05:00", 8),
    ]
    wanted = {"gpu_arch": "gfx942", "gpu_firmware": "smc 0x00556f00", "nics_up": 1}
    wanted |= {"nic_driver": "mlx5_core", "nic_firmware": "28.39", "nic_gbit_per_s": 400}
    assert picked(found, wanted) == wanted


def test_the_cpu_register_outranks_sysfs():
    assert node({f"{CPU}/cpufreq/boost": "1"}, hwcr=1 << 25).facts["boost"] is False


def test_memory_only_numa_nodes_do_not_count(data):
    files = sysfs(data, "cpu_epyc7451_2s") | {"sys/devices/system/node/node8/cpumap": "0,0,0"}
    assert node(files).facts["nps"] == 4


def test_versions_come_from_variables_and_metadata(tmp_path, monkeypatch):
    for name in ("sglang-0.5.1.dist-info", "amd_aiter-0.1.5.dist-info", "vllm_flash-9.dist-info"):
        (tmp_path / name).mkdir()
    write_root(tmp_path, {"torch/version.py": "__version__ = '2.10+rocm'\nhip: str = '7.2.2'\n"})
    (tmp_path / "other/lib/python3.12/site-packages/vllm-0.11.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("VLLM_VENV_ROOT", str(tmp_path / "other"))
    monkeypatch.setenv("AITER_COMMIT", "abc123")
    wanted = {"torch": "2.10+rocm", "rocm": "7.2.2", "cuda": None, "sglang": "0.5.1"}
    wanted |= {"vllm": "0.11.0", "aiter": "abc123"}
    assert picked(captured(monkeypatch, tmp_path / "root", TUNED_KERNEL), wanted) == wanted


def test_boot_credentials_are_not_captured(tmp_path, monkeypatch):
    flags = {"proc/cmdline": "netroot=iscsi:me:hunter2@host rd.iscsi.password=hunter2 iommu=pt"}
    found = captured(monkeypatch, tmp_path, flags)
    assert "hunter2" not in json.dumps(found.capture.files)
    assert found.facts["kernel_flags"] == "iommu=pt"


HEALTHY = TUNED_KERNEL | mi300x("0000:05:00.0", **{"hwmon/hwmon1/power1_cap": 750_000_000})
HEALTHY |= {"proc/meminfo": "MemTotal: 1048576 kB", "sys/devices/system/node/node0/cpumap": "f"}
HEALTHY |= mi300x("0000:05:00.0", **{"fw_version/smc_fw_version": "0x1"})
HEALTHY |= {"sys/class/kfd/kfd/topology/nodes/0/properties": "simd_count 0"}


@given(
    st.sampled_from(sorted(p for p in HEALTHY if not p.endswith(("class", "vendor")))), st.text()
)
def test_a_garbled_file_costs_only_its_own_facts(path, garbage):
    whole, damaged = node(HEALTHY), node(HEALTHY | {path: garbage})
    assert damaged.facts["gpu_count"] == 1
    assert sum(whole.facts[name] != damaged.facts[name] for name in FACTS) <= 2
