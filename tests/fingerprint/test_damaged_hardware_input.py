"""Damaged output and files give a result or a sentence, never a traceback. All is synthetic."""

import json
from contextlib import suppress

import pytest
from hypothesis import given

from leverbook import InputError
from leverbook.hardware import amd_smi
from leverbook.hardware.audit import load_profile
from leverbook.hardware.nodes import read_exclude, read_platform
from leverbook.hardware.partitions import stand_in
from leverbook.hardware.partitions.commands import ModeError
from leverbook.hardware.partitions.readings import LOG, read_partition
from leverbook.hardware.rocminfo import parse_agents
from support.mutations import mutated_bytes, mutated_json

NODE = stand_in.MI355X_NODE | {"cards": {"0000:05:00": "DPX"}}
COMMANDS = ["list", "static -g 0 --asic --vram --bus", "metric -g 0 --power", "process"]
ANSWERS = [stand_in.amd_smi(NODE, [*command.split(), "--json"]) for command in COMMANDS]
ANSWERS += [stand_in.amd_smi(NODE, ["partition", flag, "-g", "0"]) for flag in ("-c", "-a")]
PARSERS = [
    amd_smi.parse_devices,
    amd_smi.parse_version,
    amd_smi.parse_power_w,
    amd_smi.parse_profiles,
    lambda text: amd_smi.parse_processes(text, [0]),
]
PROFILE = "extends: os\nwant: {smt: 'off', nps: [1, 4]}\nsynonyms: {apbdis: {bios: [CPU042]}}\n"
CAPTURE = {
    "format": 1,
    "host": "n1",
    "files": {"proc/cpuinfo": "processor: 0\nmodel name: EPYC", "proc/meminfo": "MemTotal: 9 kB"},
    "tools": {"amd-smi static": json.dumps(ANSWERS[1])},
    "packages": {"torch": "2.9"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@given(mutated_json(ANSWERS), mutated_bytes(json.dumps(ANSWERS[1])))
def test_amd_smi(answers, damaged):
    for text in [*map(json.dumps, answers), damaged.decode(errors="replace")]:
        for parse in PARSERS:
            with suppress(amd_smi.AmdSmiError):
                assert isinstance(parse(text), list | dict)


@given(mutated_bytes(stand_in.rocminfo(NODE, stand_in.devices(NODE))))
def test_rocminfo(content):
    agents = parse_agents(content.decode(errors="replace"))
    assert [agent.index for agent in agents] == list(range(len(agents)))


@given(result=mutated_bytes('{"throughput": 12.5, "latency_ms": 3}'), log=mutated_bytes("rate: 7"))
def test_a_benchmarks_result(folder, result, log):
    (folder / "benchmark").mkdir(exist_ok=True)
    (folder / "benchmark" / "result.json").write_bytes(result)
    (folder / "benchmark" / LOG).write_bytes(log)
    for pattern in (None, r"rate: (\S+)"):
        with suppress(ModeError):
            assert min(read_partition(folder / "benchmark", pattern).throughputs.values()) > 0


@given(profile=mutated_bytes(PROFILE), hosts=mutated_bytes("# slow\nnode[01-03]\ngpu7\n"))
def test_a_profile_and_an_exclude_list(folder, profile, hosts):
    (folder / "mine.yaml").write_bytes(profile)
    (folder / "exclude.txt").write_bytes(hosts)
    with suppress(InputError):
        assert load_profile(str(folder / "mine.yaml")).want
    with suppress(InputError):
        assert all(host.strip() == host != "" for host in read_exclude(folder / "exclude.txt"))


@given(
    content=mutated_json(CAPTURE).map(json.dumps).map(str.encode)
    | mutated_bytes(json.dumps(CAPTURE))
)
def test_a_nodes_capture(folder, content):
    (folder / "platform").mkdir(exist_ok=True)
    (folder / "platform" / "n1.start.json").write_bytes(content)
    platform = read_platform(folder)
    assert len(platform.records()) + len(platform.alerts()) == 1
