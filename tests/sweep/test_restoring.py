"""The card comes back: the record, the lock, the guard and `restore`, without a notebook."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner

from leverbook import InputError
from leverbook.commands.restore import command as restore_command
from leverbook.hardware.partitions import Sweep, restore
from leverbook.hardware.partitions.commands import real_node
from leverbook.hardware.partitions.processes import identify, stop_benchmarks
from leverbook.hardware.partitions.sweep import close_abandoned
from support import LEVERBOOK, ROOT
from support.amd_node import CARD, plan, run_sweep, wait_until

pytestmark = pytest.mark.slow

SWEEP = """
import sys, types, pathlib
from support.amd_node import run_sweep
run_sweep(types.SimpleNamespace(folder=pathlib.Path(sys.argv[1])), "SPX,DPX")
"""


@pytest.fixture
def start_sweep():
    children = []

    def start(node):
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
        children.append(psutil.Popen([sys.executable, "-c", SWEEP, node.folder], env=environment))
        return children[-1]

    yield start
    for child in children:
        if child.poll() is None:
            child.kill()
            child.wait()


def guard_of(node):
    """Find the guard of this test's own sweep, by the id in its record."""
    sweep_id = json.loads(node.records()[0].read_text())["sweep_id"]
    commands = {p: " ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"])}
    (guard,) = [process for process, command in commands.items() if sweep_id in command]
    return guard


def leave_changed(node, mode="CPX"):
    node.put(CARD, mode)
    restore.RestoreRecord("gone", CARD, "SPX", sudo=False).save(real_node())


def run_restore(*flags):
    result = CliRunner().invoke(
        restore_command, flags, standalone_mode=False, catch_exceptions=False
    )
    return result.return_value, result.output


def test_the_entry_mode_is_on_disk_before_the_first_set_and_is_what_comes_back(stand_in):
    node = stand_in(cards={CARD: "QPX"})
    sweep, _ = run_sweep(node, "SPX", gpu=2)
    assert node.log("sets")[0]["records"] == ["0000-05-00.json"]
    assert (node.modes_set(), node.records(), sweep.not_restored) == (["SPX", "QPX"], [], None)


def test_a_record_that_cannot_be_written_leaves_the_card_alone(stand_in):
    node = stand_in()
    (node.folder / "state").write_text("a file")
    with pytest.raises(InputError, match="cannot keep its records"):
        run_sweep(node)
    assert node.log("sets") == []


def test_a_folder_of_the_users_is_not_cleared(stand_in):
    node = stand_in()
    (node.folder / "out" / "runs").mkdir(parents=True)
    with pytest.raises(InputError, match="runs is in the way"):
        run_sweep(node)
    assert (node.folder / "out" / "runs").exists() and node.records() == []


@pytest.mark.parametrize(("stuck", "code"), [({}, 4), ({"SPX": ["NO_PERM"]}, 3)])
@pytest.mark.long_after_first
def test_an_unexpected_error_ends_the_loop_and_keeps_finished_modes(stand_in, stuck, code):
    node = stand_in(set=stuck)
    sweep = plan(node, "DPX,QPX")
    with sweep.holding_card() as held:
        with held.trying("DPX"):
            held.run_benchmark(held.switch_to("DPX"))
        with held.trying("QPX"):
            raise ZeroDivisionError
    assert [trial.status for trial in sweep.trials] == ["measured", "unmeasured"]
    assert "ZeroDivisionError" in sweep.fault
    assert (sweep.exit_code(True), node.mode()) == (code, "DPX" if stuck else "SPX")


def test_a_restore_that_does_not_read_back_is_not_believed(stand_in):
    node = stand_in(set={"SPX": ["STAGED", "OK"]})
    sweep, _ = run_sweep(node, "DPX")
    assert "`leverbook restore`" in sweep.not_restored
    assert f"amd-smi set -g {CARD}.0 --compute-partition SPX" in sweep.not_restored
    assert run_restore() == (0, f"Card {CARD} is back in SPX.\n")
    assert (node.mode(), node.records()) == ("SPX", [])
    assert Sweep.load(sweep.folder).not_restored is None


def test_the_restore_tries_the_set_even_when_nothing_can_be_read(stand_in):
    node = stand_in()
    sweep = plan(node, "DPX")
    with sweep.holding_card() as held:
        held.switch_to("DPX")
        node.change(replies={"list": "Segmentation fault"})
    assert node.mode() == "SPX"
    assert "did not read back" in sweep.not_restored


def test_two_sweeps_cannot_share_a_node_and_restore_does_not_cut_in(stand_in):
    node = stand_in()
    first, second = plan(node), plan(node)
    with first.holding_card() as held:
        held.switch_to("DPX")
        for attempt in (second.holding_card().__enter__, lambda: plan(node, gpu=5), run_restore):
            with pytest.raises(InputError, match="Another sweep holds"):
                attempt()
    assert (first.state, node.modes_set()) == ("finished", ["DPX", "SPX"])
    assert plan(node).card.entry_mode == "SPX"


def test_the_next_sweep_notices_a_card_that_was_left_changed(stand_in):
    node = stand_in()
    leave_changed(node)
    with pytest.raises(
        InputError, match=r"in CPX, not its entry mode SPX; run `leverbook restore`"
    ):
        plan(node)
    assert "is not back in SPX" in plan(node, gpu=8).warnings[0]
    node.put(CARD, "SPX")
    assert "was cut off" in run_sweep(node, "SPX")[0].warnings[0]
    assert node.records() == []


def test_restore_spares_a_job_that_has_since_taken_the_card(stand_in):
    node = stand_in(busy={f"{CARD}.3": [4242]})
    assert run_restore()[0] == 0
    leave_changed(node)
    code, said = run_restore()
    assert (code, node.mode()) == (3, "CPX") and "pid 4242" in said
    assert (run_restore("--allow-busy")[0], node.mode()) == (0, "SPX")


def test_restore_spares_it_also_when_only_a_staged_set_has_to_be_undone(stand_in):
    node = stand_in(busy={f"{CARD}.0": [4242]})
    restore.RestoreRecord("gone", CARD, "SPX", sudo=False, set_unconfirmed=True).save(real_node())
    assert (run_restore()[0], node.log("sets")) == (3, [])


def test_a_signal_does_not_cut_a_restore_short(stand_in):
    node = stand_in(set_seconds=0.7)
    leave_changed(node)
    with subprocess.Popen([*LEVERBOOK, "restore"], stdout=subprocess.DEVNULL) as child:
        wait_until(node.modes_set)
        child.terminate()
    assert (child.returncode, node.mode(), node.records()) == (0, "SPX", [])


def test_restore_under_sudo_says_that_it_sees_only_roots_records(stand_in, monkeypatch):
    node = stand_in()
    monkeypatch.setenv("SUDO_USER", "user_a")
    said = run_restore()[1]
    assert str(node.folder / "state") in said and "`leverbook restore --sudo` as user_a" in said


def test_a_record_that_was_lost_is_no_proof_of_a_restore(stand_in):
    node = stand_in()
    sweep = plan(node)
    sweep.state = "running"
    sweep.save()
    node.put(CARD, "DPX")
    lost = Sweep.load(sweep.folder)
    assert lost.exit_code(True) == 3 and "--compute-partition SPX" in lost.not_restored
    node.put(CARD, "SPX")
    assert Sweep.load(sweep.folder).not_restored is None


def test_a_record_from_a_later_release_is_refused(stand_in):
    node = stand_in()
    leave_changed(node)
    node.records()[0].write_text('{"format": 2}')
    with pytest.raises(InputError, match="upgrade Leverbook"):
        run_restore()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
@pytest.mark.long_after_first
def test_the_guard_stops_the_benchmarks_and_restores(stand_in, start_sweep, number):
    node = stand_in(benchmark={"DPX/0": "hang", "DPX/1": "scrubbed"})
    child = start_sweep(node)
    wait_until(lambda: len(node.log("starts")) == 3)
    guard = guard_of(node)
    assert guard not in child.children(recursive=True)
    if number != signal.SIGKILL:
        guard.send_signal(number)  # as a scheduler does, to every process of a job
    child.send_signal(number)
    wait_until(lambda: not node.records())
    assert (node.mode(), node.log("sets")[-1]["running"]) == ("SPX", [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.long_after_first
def test_a_set_in_flight_ends_before_the_card_is_put_back(stand_in, start_sweep, number):
    node = stand_in(set_seconds=0.7)
    child = start_sweep(node)
    wait_until(node.modes_set)
    child.send_signal(number)
    wait_until(lambda: not node.records())
    assert (node.modes_set(), node.mode()) == (["DPX", "SPX"], "SPX")


@pytest.mark.parametrize("by", ["restore", "the launcher"])
@pytest.mark.long
def test_when_the_guard_dies_too_the_record_is_enough(stand_in, start_sweep, monkeypatch, by):
    monkeypatch.setattr(restore, "HANDOVER_S", 60)
    node = stand_in(benchmark={"DPX": "hang"})
    child = start_sweep(node)
    wait_until(lambda: len(node.log("starts")) == 3)
    guard_of(node).kill()
    child.kill()
    child.wait()
    assert "its sweep was killed" in Sweep.load(node.folder / "out").not_restored
    if by == "restore":
        assert run_restore()[0] == 0
    else:
        close_abandoned(node.folder / "out")
    assert (node.mode(), node.log("sets")[-1]["running"]) == ("SPX", [])
    sweep = Sweep.load(node.folder / "out")
    assert [trial.status for trial in sweep.trials] == ["measured", "unmeasured"]
    assert sweep.not_restored is None


def test_a_stranger_that_was_given_a_benchmarks_pid_is_spared():
    with subprocess.Popen(["sleep", "300"], start_new_session=True) as stranger:
        try:
            ended = SimpleNamespace(pid=stranger.pid, is_running=lambda: False)
            stop_benchmarks("no such sweep", [ended])
            assert stranger.poll() is None
            stop_benchmarks("no such sweep", identify([stranger.pid]))
            assert stranger.poll() == -signal.SIGTERM
        finally:
            stranger.kill()
