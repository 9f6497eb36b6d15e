"""What a sweep decides, and refuses, before it changes anything."""

import json

import pytest

from leverbook import InputError
from leverbook.hardware.partitions import Benchmark, find_target
from leverbook.hardware.partitions.cards import shortfall
from support.amd_node import BENCHMARK, CARD, plan, run_sweep

pytestmark = pytest.mark.slow

MI308X = {
    "name": "AMD Instinct MI308X",
    "compute_units": 80,
    "profiles": {"SPX": 1, "DPX": 2, "CPX": 4},
}


def trials(sweep):
    return {trial.mode: trial for trial in sweep.trials}


@pytest.mark.parametrize(
    "state",
    [
        {},
        {"needs_root": True},
        # This release gives each partition the whole card's memory.
        {"release": 6.2, "cards": {CARD: "CPX"}},
    ],
)
def test_two_streams_of_20_7_gib_skip_cpx_on_mi355x(stand_in, state):
    node = stand_in(**state)
    planned = trials(plan(node, "QPX,CPX", per_stream_gib=20.7))
    assert (planned["QPX"].status, planned["CPX"].status) == ("planned", "skipped")
    assert "2 × 20.7 GiB = 41.4 GiB" in planned["CPX"].reason
    assert "36 GiB" in planned["CPX"].reason
    assert node.log("sets") == [] and node.records() == []


def test_the_sum_is_shown_with_enough_digits_and_unknowns_run():
    assert "36 GiB of streams do not fit in the 35.998 GiB" in shortfall(2, 18, 35.998)
    assert shortfall(2, 18, 36) is shortfall(2, None, 36) is shortfall(2, 99, None) is None


def test_modes_and_counts_come_from_the_card(stand_in):
    sweep = plan(stand_in(**MI308X), modes=None)
    assert [(t.mode, t.partitions) for t in sweep.trials] == [("SPX", 1), ("DPX", 2), ("CPX", 4)]


def test_unreadable_profiles_need_named_modes_or_sudo(stand_in):
    node = stand_in(needs_root=True)
    with pytest.raises(InputError, match="name them with --modes"):
        plan(node, modes=None)
    assert plan(node, modes=None, sudo=True).planned_modes == ["SPX", "DPX", "QPX", "CPX"]
    assert plan(node, " cpx,CPX,spx").planned_modes == ["CPX", "SPX"]


def test_a_mode_that_the_memory_mode_rules_out_is_skipped(stand_in):
    sweep = plan(stand_in(memory_mode="NPS2", cards={CARD: "DPX"}), "SPX,QPX")
    assert sweep.planned_modes == ["QPX"]
    assert "needs memory mode NPS1, and the card is in NPS2" in sweep.trials[0].reason


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({}, {"modes": "TPX"}, "no mode 'TPX'; choose from SPX, DPX, QPX, CPX"),
        ({}, {"gpu": 8}, "no such GPU; `amd-smi list` shows 0 to 7"),
        ({"password": True}, {"sudo": True}, "sudo wants a password"),
        ({}, {"gpu": None}, "--gpu is missing"),
        ({}, {"command": None}, "--benchmark-command is missing"),
        ({"replies": {"list": '{"error": "no driver", "code": 34}'}}, {}, "no driver"),
        ({"replies": {"partition": "[]", "static": "[]"}}, {}, "reports no partition mode"),
        ({"hidden": [f"{CARD}.0"]}, {}, "rocminfo shows no GPU"),
        ({"cards": {CARD: "CPX"}, "hidden": [f"{CARD}.7"]}, {}, "7 of its 8 partitions"),
        ({"release": 6.2, "cards": {CARD: "SPX", "0001:05:00": "SPX"}}, {}, "several PCI domains"),
    ],
)
def test_a_card_that_cannot_be_swept_is_refused(stand_in, state, options, message):
    with pytest.raises(InputError, match=message):
        plan(stand_in(**state), **options)


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (" ", {}, "is empty"),
        ("true 'open", {}, "check its quotes"),
        ("true {outputdir}", {}, "did you mean 'output_dir'"),
        ("no-such-benchmark", {}, "is not a program"),
        ("A=1 true", {}, "put `env` before it"),
        ("true", {"per_stream_gib": float("nan")}, "--per-stream-gib nan"),
        ("true", {"per_stream_gib": float("inf")}, "above zero"),
        ("true", {"streams_per_partition": True}, "above zero"),
        ("true", {"timeout_s": 0}, "--timeout 0"),
        ("true", {"base_port": 65535}, "is not a port"),
        ("true", {"throughput_pattern": r"rate \d+"}, "needs one group"),
        ("true", {"latency_pattern": "("}, "not a regular expression"),
    ],
)
def test_a_benchmark_that_could_only_fail_is_refused(command, options, message):
    with pytest.raises(InputError, match=message):
        Benchmark(command, **options).check()


def test_without_amd_smi_a_real_sweep_is_refused(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(InputError, match=r"^amd-smi is not on PATH[^.]*\.$"):
        find_target(0, BENCHMARK, sudo=False)


def test_a_process_on_any_partition_of_the_card_refuses_the_sweep(stand_in):
    node = stand_in(cards={CARD: "CPX", "0000:15:00": "SPX"}, busy={f"{CARD}.5": [4242]})
    with pytest.raises(InputError, match=r"busy with job \(pid 4242\).*--allow-busy"):
        run_sweep(node, "SPX")
    assert node.log("sets") == [] and node.records() == []
    assert run_sweep(node, "SPX", allow_busy=True)[1]["SPX"]["status"] == "measured"


def test_a_process_on_another_card_does_not(stand_in):
    node = stand_in(cards={CARD: "CPX", "0000:15:00": "SPX"}, busy={f"{CARD}.1": [4242]})
    assert run_sweep(node, "DPX", gpu=8)[1]["DPX"]["status"] == "measured"


@pytest.mark.parametrize(
    "reply",
    [
        '{"error": "10 | AMDSMI_STATUS_NO_PERM", "code": 10}',
        json.dumps([{"gpu": 0, "process_list": "No running processes detected"}]),
        "Segmentation fault",
    ],
    ids=["an error", "a partition is missing", "not JSON"],
)
def test_a_process_list_that_is_not_understood_refuses_the_sweep(stand_in, reply):
    node = stand_in(cards={CARD: "DPX"}, replies={"process": reply})
    with pytest.raises(InputError, match="not understood"):
        run_sweep(node, "SPX")
    assert node.log("sets") == []
