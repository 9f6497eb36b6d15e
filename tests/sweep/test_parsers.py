"""The two readers, on real captures and on the shapes that amd-smi's source prints."""

import json

import pytest

from leverbook.hardware import amd_smi
from leverbook.hardware.amd_smi import AmdSmiError, PartitionProfile, parse_devices, parse_processes
from leverbook.hardware.rocminfo import parse_agents

IDLE = "No running processes detected"


@pytest.fixture
def smi(data):
    return lambda name: (data / "hardware" / "amd-smi" / name).read_text()


@pytest.fixture
def rocminfo(data):
    return lambda name: parse_agents((data / "hardware" / "rocminfo" / name).read_text())


def test_static_is_read_wrapped_bare_and_as_text(smi):
    (mi210,) = parse_devices(smi("static_mi210_wrapped.json"))
    assert (mi210.name, mi210.arch, mi210.compute_units) == ("AMD Instinct MI210", "gfx90a", 104)
    assert (mi210.card, mi210.mode) == (None, None)
    assert mi210.vram_gib == pytest.approx(64, abs=0.1)

    (radeon,) = parse_devices(smi("static_rx6600_list.json"))
    assert (radeon.card, radeon.compute_units, radeon.mode) == ("0000:0b:00", None, None)
    assert radeon.vram_gib == 8176 / 1024

    (mi350x,) = parse_devices(smi("static_mi350x_128cu.txt"))
    assert (mi350x.card, mi350x.compute_units, mi350x.pci_id) == ("0000:05:00", 128, "0x75a0")
    assert (mi350x.name, mi350x.driver) == ("AMD Instinct MI350X", "6.18.3")


def test_partitions_that_share_an_address_are_one_card(smi):
    modes = amd_smi.card_modes(parse_devices(smi("static_partitioned_list.fixture.json")))
    assert (modes["0000:c5:00"], modes["0000:c8:00"]) == ("SPX", "CPX")


@pytest.mark.parametrize("name", ["list_e_cpx_rocm6.4.0.txt", "list_e_cpx_rocm6.4.1.txt"])
def test_partitions_that_differ_in_pci_function_are_one_card(smi, name):
    devices = parse_devices(smi(name), smi("partition_current_dpx_secondary_na.txt"))
    assert [(d.partition_id, d.kfd_node, d.mode) for d in devices] == [(0, 2, "DPX"), (1, 3, None)]
    assert amd_smi.card_modes(devices) == {"0000:0c:00": "DPX"}


@pytest.mark.parametrize(
    ("name", "rows", "memory_mode"),
    [
        ("partition_current_cpx_old.txt", 11, "NPS1"),
        ("partition_current_cpx_rocm6.4.0.txt", 11, "NPS1"),
        ("static_partition_mi300x_cpx_nps4.txt", 64, "NPS4"),
    ],
)
def test_the_current_mode_is_read_from_each_text_form(smi, name, rows, memory_mode):
    devices = parse_devices(smi(name))
    assert [(d.mode, d.memory_mode) for d in devices] == [("CPX", memory_mode)] * rows
    assert devices[8].partition_id == 0


def test_versions(smi):
    assert amd_smi.parse_version(smi("version_rocm6.3.3.txt")) == {
        "tool": "24.7.1+8dc45db",
        "library": "25.1.0.0",
        "rocm": "6.3.3",
        "driver": None,
    }
    inbox = amd_smi.parse_version(smi("version_rocm6.4.0_inbox_driver.txt"))
    assert inbox["driver"].startswith("Linuxversion6.8.0") and inbox["driver"].endswith("UTC2025")
    seven = amd_smi.parse_version(smi("version_rocm7.0.2.json"))
    assert (seven["tool"], seven["rocm"], seven["driver"]) == ("26.2.0+021c61fc", "7.0.2", "6.16.6")


def test_power(smi):
    assert amd_smi.parse_power_w(smi("metric_power_rocm6.1.json")) == {0: 10}
    assert amd_smi.parse_power_w(smi("metric_rx6600_list.json")) == {0: 6}
    unknown = ["N/A", {"socket_power": "N/A"}, {"socket_power": {"value": "N/A", "unit": "W"}}]
    rows = [{"gpu": index, "power": power} for index, power in enumerate(unknown)]
    assert amd_smi.parse_power_w(json.dumps({"gpu_data": rows})) == {0: None, 1: None, 2: None}


def test_profiles_are_sparse_starred_and_empty_without_root(smi):
    assert amd_smi.parse_profiles(smi("partition_accelerator_noroot_rocm6.4.txt")) == []
    keys = ("gpu_id", "accelerator_type", "num_partitions", "memory_partition_caps")
    rows = [(0, "SPX*", 1, "NPS1"), ("", "", "", ""), ("", "CPX", 4, "NPS1,NPS4")]
    text = json.dumps({"partition_profiles": [dict(zip(keys, row, strict=True)) for row in rows]})
    assert amd_smi.parse_profiles(text) == [
        PartitionProfile("SPX", 1, ("NPS1",)),
        PartitionProfile("CPX", 4, ("NPS1", "NPS4")),
    ]


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("set_cpx_ok.txt", None),
        ("set_err_busy.txt", "BUSY"),
        ("set_err_no_perm.txt", "NO_PERM"),
        ("set_err_setting_unavailable.txt", "SETTING_UNAVAILABLE"),
    ],
)
def test_a_set_is_judged_by_the_status_name(smi, name, status):
    assert amd_smi.error_status(smi(name)) == status


def test_text_around_the_json_is_ignored(smi):
    text = smi("static_rx6600_list.json")
    noisy = f"\x1b[33m[WARNING] not in {{render}}\x1b[0m\nGPU: busy?\n{text}\nLegend:\n* = Current"
    assert parse_devices(noisy) == parse_devices(text)


def test_an_error_printed_as_json_is_an_error():
    with pytest.raises(AmdSmiError) as raised:
        parse_devices('{"error": "2 | AMDSMI_STATUS_NOT_SUPPORTED - no", "code": 2}')
    assert raised.value.status == "NOT_SUPPORTED"


def test_processes_without_memory_are_live_and_the_idle_marker_is_not(smi):
    busy = parse_processes(smi("process_busy_rocm6.2.json"), [0])
    assert busy == {420157: "TransferBench", 420315: "rvs"}
    assert parse_processes(smi("process_idle.fixture.json"), [0]) == {}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"process_list": IDLE}, {}),
        ({"process_list": [IDLE]}, {}),
        ({"process_list": [{"name": "a", "pid": 7}]}, {7: "a"}),
        ({"process_list": [{"process_info": {"name": "", "pid": 7}}]}, {7: "unnamed"}),
        ({"process_info": {"name": "a", "pid": 7}}, {7: "a"}),
    ],
)
def test_every_known_process_shape(row, expected):
    other_card = {"gpu": 1, "process_list": "N/A"}
    assert parse_processes(json.dumps([{"gpu": 0, **row}, other_card]), [0]) == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "3",
        IDLE,
        "[]",
        "{}",
        '{"error": "driver not loaded", "code": -1}',
        '{"gpus": [{"gpu": 0, "process_list": []}]}',
        '[{"gpu": 0}]',
        '[{"gpu": 1, "process_list": []}]',
        '[{"gpu": 0, "process_list": []}, {"process_list": [{"pid": 7}]}]',
        '[{"gpu": 0, "process_list": "N/A"}]',
        '[{"gpu": 0, "process_list": [{"process_info": "Permission denied"}]}]',
        '[{"gpu": 0, "process_list": [{"process_info": {"name": "a"}}]}]',
        '[{"gpu": 0, "process_list": []}, 4]',
        '[\n{"gpu": 0, "process_list": []},\n{"gpu": 0, "proc',
    ],
)
def test_unknown_process_output_never_passes_for_idle(text):
    with pytest.raises(AmdSmiError):
        parse_processes(text, [0])


def test_cpu_agents_are_not_counted_nor_their_units_borrowed(rocminfo):
    agents = rocminfo("mi300x_8gpu_spx.txt")
    assert [(a.index, a.arch, a.compute_units) for a in agents] == [
        (index, "gfx942", 304) for index in range(8)
    ]
    assert (agents[0].slot, agents[7].slot, agents[0].pci_id) == ("1b:00", "dd:00", "0x74a1")
    assert agents[0].memory_gib == pytest.approx(192, abs=0.1)


def test_partitions_share_a_slot_and_have_their_own_memory(rocminfo):
    agents = rocminfo("mi300x_cpx_2agents.txt")
    assert [(a.slot, a.partition_id, a.compute_units, a.kfd_node) for a in agents] == [
        ("05:00", 0, 38, 2),
        ("05:00", 1, 38, 3),
    ]
    assert agents[1].memory_gib == 25163776 / 2**20


def test_the_partition_number_may_be_in_the_top_bits():
    (agent,) = parse_agents(f"Agent 1\n  Device Type: GPU\n  BDFID: {3 << 28 | 1280}\n")
    assert (agent.slot, agent.partition_id) == ("05:00", 3)


def test_old_partial_and_confined_rocminfo(rocminfo):
    assert [a.compute_units for a in rocminfo("vega20_8gpu_old_format.txt")] == [60] * 8
    (gcd,) = rocminfo("mi250x_1gcd_slurm.txt")
    assert (gcd.index, gcd.slot, gcd.name) == (0, "d1:00", "AMD Instinct MI250X")
    (fragment,) = rocminfo("mi355x_agent_fragment.txt")
    assert (fragment.arch, fragment.compute_units, fragment.memory_gib) == ("gfx950", 256, None)
    assert parse_agents("ROCk module is NOT loaded, possibly no GPU devices") == []
