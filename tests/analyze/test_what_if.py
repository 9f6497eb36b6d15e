"""The replay's answers to a user's own questions, and the recheck of advice."""

import pytest

from leverbook import InputError, diagnosis, recheck
from support.program import record
from support.traces import analyzed, by_pattern, planted

pytestmark = pytest.mark.slow


def saving_share(what_if, edit):
    return what_if.table({"question": edit})["share"].item()


def test_faster_kernels_help_a_busy_gpu_and_a_faster_host_does_not(tmp_path):
    _, what_if = analyzed(record(tmp_path / "t.json", lambda p, n: p.products(40)), verify=False)
    assert saving_share(what_if, what_if.kernels_faster("nvjet", 2)) == pytest.approx(0.5, abs=0.01)
    assert saving_share(what_if, what_if.no_host_cost()) == pytest.approx(0, abs=0.01)
    assert what_if.kernels_faster("flash", 2) is what_if.network_faster(2) is None
    for names, times in (("(", 2), ("nvjet", 0.5)):
        with pytest.raises(InputError):
            what_if.kernels_faster(names, times)


def test_a_sync_that_leads_the_step_does_not_hold_the_replay(tmp_path):
    def step(p, n):
        p.wait("DeviceSynchronize")
        p.products(40)

    _, what_if = analyzed(record(tmp_path / "t.json", step), verify=False)
    assert saving_share(what_if, what_if.kernels_faster("", 1e6)) > 0.9


def test_time_blocked_on_a_full_queue_is_not_the_hosts(tmp_path):
    _, what_if = analyzed(record(tmp_path / "t.json", lambda p, n: p.products(700), 6), False)
    assert saving_share(what_if, what_if.kernels_faster("", 2)) == pytest.approx(0.5, abs=0.02)


def test_two_changes_that_remove_one_wait_do_not_add_up(tmp_path):
    def step(p, n):
        p.products(40)
        p.item()
        p.now += 3500

    result, what_if = analyzed(record(tmp_path / "t.json", step), verify=False)
    edits = [entry.edit for entry in diagnosis.advise(what_if)]
    assert by_pattern(result).keys() == {"host_stall", "blocking_sync"}
    together = saving_share(what_if, what_if.together(edits))
    assert together == pytest.approx(1 / 3, abs=0.03)
    assert sum(entry["share"] for entry in result["advice"]) > together + 0.1


def test_a_timed_run_prices_the_step_without_the_profiler(tmp_path):
    def step(p, n):
        p.load(4000)
        p.products(40)
        p.item()

    result, _ = analyzed(record(tmp_path / "t.json", step), verify=False, timed_step_s=0.009)
    assert result["advice"][0]["step_ms"] == pytest.approx(9)
    assert result["advice"][0]["saving_ms"] < 4


def test_a_late_rank_is_priced_across_the_ranks(tmp_path):
    job = {"ranks": 4, "logging_ms": 0}
    ill, before = analyzed(planted(tmp_path / "ill", late_ms={1: 20}, **job))
    _, after = analyzed(planted(tmp_path / "cured", **job), verify=False)
    late = by_pattern(ill)["straggler"]
    assert (late["rank"], late["verdict"]) == (1, "verified")
    assert late["saving_ms"] == pytest.approx(before.step_ms - after.step_ms, rel=0.1)


def test_a_faster_network_saves_the_transfer(tmp_path):
    _, before = analyzed(planted(tmp_path / "slow", ranks=2, all_reduce_ms=24), verify=False)
    _, after = analyzed(planted(tmp_path / "fast", ranks=2, all_reduce_ms=12), verify=False)
    share = saving_share(before, before.network_faster(2))
    assert share == pytest.approx(1 - after.step_ms / before.step_ms, abs=0.02)


def test_advice_with_a_wrong_stake_or_too_large_a_saving_is_refuted(tmp_path):
    result, _ = analyzed(planted(tmp_path, loader_ms=60), verify=False)
    advice, again = result["advice"][0], recheck.rederive(result["basis"])

    def verdict(**changes):
        return recheck.judge_advice(advice | changes, again, 0.01)["verdict"]

    too_much = advice["stake_ms"] + 0.02 * advice["step_ms"]
    assert verdict() == "verified"
    assert verdict(stake_ms=too_much) == verdict(saving_ms=too_much) == "refuted"
    assert verdict(pattern="unheard_of") == "inconclusive"


def test_a_failed_run_is_never_healthy(tmp_path):
    result, what_if = analyzed(record(tmp_path / "t.json", lambda p, n: p.products(40)))
    assert result["diagnosis"] == "healthy"
    why = diagnosis.coverage.why_unknown(what_if.job.recording, "Rank 0 exited with code 1.")
    assert diagnosis.diagnose_result(result | {"why_unknown": why}) == "unknown"
