"""The campaign's logic, on a simulated machine whose runs can be tampered with."""

import itertools
import math
import random
from unittest.mock import Mock

import pytest

from leverbook import InputError
from leverbook.adviser import Adviser
from leverbook.loop import Budget, Rule, caveats, conclusion, result_fields, winning_yaml
from leverbook.loop.final_checks import plan_final_checks
from leverbook.loop.history import History, Setup, WorkloadValues
from leverbook.loop.ledger import Ledger, read_events
from leverbook.loop.levers import read_catalog
from leverbook.loop.measurement import Analysis, Claim
from leverbook.loop.picker import ask_adviser, rank_levers
from leverbook.loop.records import write_lessons
from leverbook.loop.simulation import (
    SAMPLE,
    MemoryLedger,
    sample_executor,
    simulate_campaign,
)
from leverbook.loop.stack import Conditions
from leverbook.reports import story
from support.simulated import Executor, lever, only_with, run_campaign, scaled, verdicts


def test_real_gains_stack_and_the_rest_is_rejected():
    executor = Executor({"big": 2, "small": 1.06, "slow": 0.8}, crashing={"bomb"})
    history, result = run_campaign(["big", "slow", "bomb", "small", "placebo"], executor)
    assert result["accepted"] == ["big", "small"]
    assert result["speedup"]["low"] < 2.12 < result["speedup"]["high"]
    assert verdicts(result) == {
        "big": "accept",
        "slow": "reject",
        "bomb": "failed",
        "small": "accept",
        "placebo": "reject",
    }
    assert [profile.levers for profile in history.profiles] == [[], ["big"], ["big", "small"]]
    assert (result["state"], result["exit_code"]) == ("finished", 0)


def test_pairs_alternate_and_are_never_profiled():
    executor = Executor({"a": 2})
    history, _ = run_campaign(["a"], executor)
    order = [name.rpartition("-")[2] for name in executor.made if name.startswith("confirm")]
    assert order == ["candidate", "control", "control", "candidate"] * 2
    paired = [
        run for pairs in history.pairs.values() for p in pairs for run in (p.control, p.candidate)
    ]
    assert paired and not any(run.profiled for run in paired)


def test_a_large_gain_with_a_wide_interval_is_confirmed_in_the_fewest_pairs():
    factors = itertools.cycle([1, 0.84, 1.23])
    noisy = only_with("a", lambda run: run.name.startswith("01") and scaled(run, next(factors)))
    history, result = run_campaign(["a"], Executor({"a": 3.6}, tamper=noisy))
    assert result["levers"][0]["speedup"]["low"] < 1.4
    assert plan_final_checks(history).speedup.pairs == 4


def test_a_lucky_placebo_is_left_out_at_the_end():
    executor = Executor(
        {"real": 2},
        tamper=lambda run: (
            run.name.startswith("02") and "lucky" in run.levers and scaled(run, 1.05)
        ),
    )
    _, result = run_campaign(["real", "lucky"], executor)
    assert result["accepted"] == ["real"]
    assert verdicts(result)["lucky"] == "dropped"


def test_dropping_a_lever_brings_back_the_one_it_replaced():
    four, eight = (lever(f"w{n}", env={"WORKERS": str(n)}) for n in (4, 8))
    lucky = only_with("w8", lambda run: run.name.startswith("02") and scaled(run, 1.05))
    assert run_campaign([four, eight], Executor({"w4": 2, "w8": 2}, tamper=lucky))[1][
        "accepted"
    ] == ["w4"]
    _, result = run_campaign([four, eight], Executor({"w4": 2, "w8": 3}))
    assert (result["accepted"], verdicts(result)["w4"]) == (["w8"], "replaced")


@pytest.mark.parametrize("alone", [{"not_in_effect": ["No proof."]}, {"crash": "Needs workers."}])
def test_a_lever_that_another_depends_on_survives_being_left_out(alone):
    executor = Executor(
        {"workers": 1.05, "keep": 2}, tamper=lambda run: run.levers == ["keep"] and alone
    )
    history, result = run_campaign(["workers", "keep"], executor)
    assert any(name.startswith("without-workers") for name in history.runs)
    assert (result["accepted"], result["state"]) == (["workers", "keep"], "finished")


def test_a_gain_that_fresh_pairs_do_not_confirm_is_no_gain():
    lucky = only_with("a", lambda run: run.name.startswith("01") and scaled(run, 2))
    history, result = run_campaign(["a"], Executor(tamper=lucky))
    assert (result["accepted"], result["speedup"]) == ([], None)
    assert conclusion(history).startswith("No gain was shown")
    assert winning_yaml(history) is None


@pytest.mark.parametrize(
    ("change", "verdict", "words"),
    [
        ({"not_in_effect": ["A was not set."]}, "not_applied", "A was not set."),
        ({"foms": {}}, "not_applied", "gave no samples/s"),
        ({"steps": 20}, "reject", "less work"),
        ({"steps": 39}, "reject", "less work"),
        ({"samples_per_step": 128}, "reject", "less work"),
        ({"losses": []}, "not_applied", "showed no loss"),
        ({"losses": [(10.0, 1.0), (10240.0, None)]}, "reject", "diverged"),
        ({"losses": [(10.0, 4.0), (10240.0, 2.0)]}, "reject", "harms the loss"),
    ],
)
def test_a_fast_run_that_fails_a_guard_is_no_gain(change, verdict, words):
    _, result = run_campaign(["a"], Executor({"a": 2}, tamper=only_with("a", change)))
    assert (result["accepted"], verdicts(result)["a"]) == ([], verdict)
    assert words in result["levers"][0]["reason"]


def test_a_doubled_batch_is_judged_on_samples_though_its_epoch_is_longer():
    def doubled(run):
        foms = {"samples_per_s": 1.276, "step_time_s": 1.568, "epoch_time_s": 1.568}
        return {"samples_per_step": 512, "foms": {k: run.foms[k] * v for k, v in foms.items()}}

    assert run_campaign(["batch"], Executor(tamper=only_with("batch", doubled)))[1]["accepted"]
    by_step = Rule(metric="step_time_s")
    assert not run_campaign(["batch"], Executor(tamper=only_with("batch", doubled)), rule=by_step)[
        1
    ]["accepted"]


def test_a_smaller_step_is_no_gain_in_step_time():
    halved = only_with("a", {"samples_per_step": 128, "cut_short": True})
    _, result = run_campaign(["a"], Executor({"a": 2}, tamper=halved), rule=Rule("step_time_s"))
    assert "less work" in result["levers"][0]["reason"]


# Each side is the filled-in samples_per_step, the loader's batch, and its batches for a step.
@pytest.mark.parametrize(
    ("control", "candidate", "verdict"),
    [
        pytest.param(("16", 16, 1), ("16", 8, 1), "not_applied", id="uncounted batch"),
        pytest.param(("16", 16, 4), ("16", 16, 1), "not_applied", id="uncounted accumulation"),
        pytest.param(("16", 16, 1), ("64", 16, 1), "not_applied", id="ignored batch"),
        pytest.param(("16", 16, 2), ("32", 16, 2), "not_applied", id="ignored, fetching ahead"),
        pytest.param(("16", 16, 1), ("64", 32, 1), "not_applied", id="clamped batch"),
        pytest.param(("16 * 1", 16, 1), ("16 * 4", 16, 1), "not_applied", id="ignored factor"),
        pytest.param(("16", 16, 1), ("8 * 2", 8, 2), "accept", id="traded"),
        pytest.param(("16 * 1", 16, 2), ("16 * 4", 16, 5), "accept", id="accumulated"),
        pytest.param(("16", 16, 1), ("16", 16, 2), "accept", id="a prefetcher"),
        pytest.param(("16 * 64", 16, 1), ("16 * 128", 16, 1), "accept", id="tokens"),
    ],
)
def test_samples_that_the_loader_did_not_give_are_no_gain(control, candidate, verdict):
    def batches(run):
        formula, batch, count = candidate if run.levers else control
        return {
            "samples_formula": formula,
            "samples_per_step": math.prod(map(int, formula.split("*"))),
            "loader_batch": batch,
            "samples_drawn": batch * count,
            "losses": [],
        }

    assert verdicts(run_campaign(["a"], Executor({"a": 2}, tamper=batches))[1]) == {"a": verdict}


def test_a_lever_that_is_not_in_effect_costs_one_run_and_gives_no_figure():
    executor = Executor({"a": 2}, tamper=only_with("a", {"not_in_effect": ["A was not set."]}))
    history, _ = run_campaign(["a"], executor)
    trial = history.trial_of(history.iterations[0])
    assert [name for name in executor.made if name.startswith("01")] == ["01-a-1-candidate"]
    assert history.runs["01-a-1-candidate"].state == "not_applied"
    assert story.pairs_chart(trial) is None
    assert story.pair_table(trial)[["Speed", "Note"]].values.tolist() == [[None, "A was not set."]]


@pytest.mark.parametrize(("speedup", "warned"), [(1.2, True), (3, False)])
def test_a_gain_that_prefetched_batches_could_explain_is_flagged(speedup, warned):
    executor = Executor({"a": speedup}, tamper=only_with("a", {"prefetched_share": 0.3}))
    history, _ = run_campaign(["a"], executor)
    assert any("warmup_steps" in caveat for caveat in caveats(history)) == warned


@pytest.mark.parametrize(("harm", "least", "most"), [(1, 0.92, 1), (3, 0, 0.04)])
def test_an_unseeded_loss_neither_costs_a_real_gain_nor_hides_harm(harm, least, most):
    chance = random.Random(0)

    def unseeded(run):
        return {"losses": [(1.0, chance.lognormvariate(0, 0.4) * (harm if run.levers else 1))]}

    results = [run_campaign(["a"], Executor({"a": 2}, tamper=unseeded))[1] for _ in range(100)]
    assert least <= sum(bool(result["accepted"]) for result in results) / 100 <= most


@pytest.mark.parametrize(("speedup", "words"), [(0.97, "probably worse"), (0.9, "beyond noise")])
def test_a_loss_is_beyond_noise_only_on_evidence_as_strong_as_a_gains(speedup, words):
    factors = itertools.cycle([0.99, 1, 1.01])
    noisy = only_with("a", lambda run: scaled(run, next(factors)))
    _, result = run_campaign(["a"], Executor({"a": speedup}, spread=0, tamper=noisy))
    assert words in result["levers"][0]["reason"]


def test_void_pairs_of_a_settled_check_do_not_count_against_the_next():
    def crashes(run):
        is_unlucky = run.name.startswith("confirm") and run.name.endswith("-1-control")
        return (run.levers == ["keep"] or is_unlucky) and {"crash": "It failed."}

    _, result = run_campaign(
        ["workers", "keep"], Executor({"workers": 1.05, "keep": 2}, tamper=crashes)
    )
    assert (result["accepted"], result["state"]) == (["workers", "keep"], "finished")


def test_nodes_that_cannot_be_given_back_do_not_end_the_campaign():
    class Unreachable(Executor):
        def release(self):
            raise InputError("sinfo does not answer.")

    _, result = run_campaign(["a"], Unreachable())
    assert verdicts(result) == {"a": "reject"}


def test_loss_is_compared_at_equal_samples_seen():
    def ran_further(loss_at_the_controls_end):
        losses = [
            (7680.0, loss_at_the_controls_end),
            (10240.0, loss_at_the_controls_end),
            (20480.0, 0.1),
        ]
        executor = Executor({"a": 2}, tamper=only_with("a", {"losses": losses}))
        return run_campaign(["a"], executor)[1]["levers"][0]["loss"]

    assert (ran_further(0.68), ran_further(1.0)) == ("held", "worse")


def test_without_a_loss_the_guard_says_not_checked():
    history, result = run_campaign(["a"], Executor({"a": 2}, tamper=lambda run: {"losses": []}))
    assert (result["accepted"], result["levers"][0]["loss"]) == (["a"], "not checked")
    assert any("not checked" in caveat for caveat in caveats(history))


def test_energy_decides_on_request():
    def thrifty(run):
        return {"foms": run.foms | {"energy_per_sample_j": run.foms["energy_per_sample_j"] / 2}}

    rule = Rule("energy_per_sample_j")
    _, result = run_campaign(["a"], Executor(tamper=only_with("a", thrifty)), rule=rule)
    assert result["speedup"]["estimate"] == pytest.approx(2, rel=0.02)
    _, result = run_campaign(
        ["a"], Executor(tamper=lambda run: {"foms": {"step_time_s": 1}}), rule=rule
    )
    assert (result["exit_code"], result["stop_reason"]) == (1, "The run gave no joules a sample.")


def test_a_workload_that_counts_no_samples_is_judged_on_steps():
    executor = Executor({"a": 2}, tamper=lambda run: {"foms": run.foms | {"samples_per_s": None}})
    history, result = run_campaign(["a"], executor)
    assert (result["accepted"], result["metric"]) == (["a"], "step_time_s")
    assert any("samples_per_step" in caveat for caveat in caveats(history))


def test_a_pair_on_two_platforms_is_void():
    executor = Executor(
        {"a": 2}, differing=lambda run: run.name == "01-a-1-candidate" or "b" in run.levers
    )
    history, result = run_campaign(["a", "b"], executor)
    assert [bool(pair.void) for pair in history.pairs["01-a"]] == [True, False, False, False]
    assert verdicts(result) == {"a": "accept", "b": "void"}


def test_a_broken_node_does_not_count_against_the_lever(tmp_path):
    def break_a_node(run):
        if run.name == "01-a-2-candidate":
            executor.bad_nodes["node07"] = "It stopped answering."
            return {"mishap": "A node failed."}
        return executor.bad_nodes and {"hosts": ["node08"]}

    executor = Executor({"a": 2}, tamper=break_a_node)
    history, result = run_campaign(["a"], executor)
    assert (result["accepted"], list(result["bad_nodes"])) == (["a"], ["node07"])
    assert history.pairs["01-a"][1].void.cause == "nodes"
    write_lessons(tmp_path, history)
    assert (tmp_path / "exclude.txt").read_text() == "# It stopped answering.\nnode07\n"


@pytest.mark.parametrize("failure", [{"mishap": "sbatch failed."}, {"crash": "The disk is full."}])
def test_when_every_run_fails_no_lever_is_blamed(failure):
    _, result = run_campaign(
        ["a", "b"], Executor(tamper=lambda run: run.name[:2] != "00" and failure)
    )
    assert (result["state"], result["exit_code"]) == ("failed", 1)
    assert verdicts(result) == {"a": "unfinished"}


class TestASchedulerThatTakesNoJobs:
    @pytest.fixture(autouse=True)
    def clock(self, monkeypatch):
        self.slept = []
        monkeypatch.setattr("leverbook.loop.pairs.time", Mock(sleep=self.slept.append))

    def executor(self, until_s, spared="00"):
        def refuse(run):
            is_closed = not run.name.startswith(spared) and sum(self.slept) < until_s
            return is_closed and {"mishap": "QOSMaxSubmitJobPerUserLimit", "was_turned_away": True}

        return Executor({"a": 2}, tamper=refuse)

    def test_is_waited_for_at_growing_intervals(self):
        _, result = run_campaign(["a"], self.executor(until_s=700))
        assert (result["accepted"], sum(self.slept)) == (["a"], 30 + 120 + 600)

    def test_but_not_for_ever(self):
        _, result = run_campaign(["a"], self.executor(until_s=math.inf))
        assert (result["state"], verdicts(result)) == ("failed", {"a": "unfinished"})
        assert "QOSMaxSubmitJobPerUserLimit" in result["stop_reason"]

    def test_nor_before_any_run_has_worked(self):
        _, result = run_campaign(["a"], self.executor(until_s=math.inf, spared=()))
        assert (result["state"], self.slept) == ("failed", [])

    def test_nor_after_a_stop_file(self):
        ledger = MemoryLedger()
        ledger.stop_requested = lambda: len(self.slept) >= 5
        campaign = simulate_campaign(Setup(catalog=[lever("a")]), self.executor(math.inf), ledger)
        assert (campaign.history.stop.state, sum(self.slept)) == ("paused", 5)


def test_a_workload_that_fails_as_written_ends_the_campaign():
    executor = Executor(tamper=lambda run: {"crash": "No module named x."})
    _, result = run_campaign(["a"], executor)
    assert (result["exit_code"], len(executor.made)) == (1, 1)
    assert "No module named x." in result["stop_reason"]


def test_without_a_profile_the_catalogs_order_is_followed():
    executor = Executor({"b": 2}, tamper=lambda run: run.profiled and {"mishap": "No trace."})
    history, result = run_campaign(["a", "b"], executor)
    assert (list(verdicts(result)), result["accepted"]) == (["a", "b"], ["b"])
    assert any("No trace." in caveat for caveat in caveats(history))


def test_levers_are_picked_by_time_at_stake_risk_and_record():
    levers = [
        lever("unrelated", helps=["transfer"]),
        lever("minor", helps=["communication"]),
        lever("regressed", helps=["dataloader"], status="regressed"),
        lever("risky", helps=["dataloader"], risk="high"),
        lever("major", helps=["dataloader"]),
        lever("planned", predicted_speedup=1.5),
    ]
    history, result = run_campaign(
        levers, Executor(shares={"dataloader": 0.5, "communication": 0.15})
    )
    assert result["levers"][0]["id"] == "major"
    history.iterations = []
    order = [found.pick.lever.id for found in rank_levers(levers, history)]
    assert order == ["major", "planned", "risky", "minor", "regressed", "unrelated"]
    assert result["levers"][0]["predicted_speedup"] == pytest.approx(2)
    assert "data loader (50.0%)" in result["levers"][0]["picked_because"]


def test_only_verified_claims_count():
    history = History()
    history.profiles = [
        Analysis("run", [], [Claim("compute", 0.9, "refuted"), Claim("transfer", 0.1, "verified")])
    ]
    ranking = rank_levers([lever("a", helps=["compute"]), lever("b", helps=["transfer"])], history)
    assert [found.stake for found in ranking] == [0.1, 0]


def test_a_blocked_lever_is_never_run_on_its_stack():
    here, elsewhere = Conditions(gpu=["simulated"], rocm="7.2"), Conditions(gpu=["MI355X"])
    levers = [
        lever("here", status="blocked", stack=here, evidence="It faults."),
        lever("elsewhere", status="blocked", stack=elsewhere),
        lever("wide", when=Conditions(nodes=">=8")),
    ]
    executor = Executor({"here": 2, "elsewhere": 2})
    _, result = run_campaign(levers, executor)
    assert verdicts(result) == {"elsewhere": "accept", "here": "skipped", "wide": "skipped"}
    assert result["levers"][1]["reason"].endswith("It faults.")
    assert not any("-here" in name or "wide" in name for name in executor.made)


@pytest.mark.parametrize(("gain", "second"), [(1.8, "gemm"), (1.0, "loader")])
def test_a_diagnostic_steers_the_next_pick_and_is_never_accepted(gain, second):
    levers = [lever("fp32", helps=["compute"], diagnostic=True), lever("gemm", helps=["compute"])]
    levers.append(lever("loader", helps=["dataloader"]))
    executor = Executor({"fp32": gain}, shares={"compute": 0.3, "dataloader": 0.2})
    _, result = run_campaign(levers, executor)
    assert list(verdicts(result))[:2] == ["fp32", second]
    assert (verdicts(result)["fp32"], result["accepted"]) == ("diagnostic", [])


def test_a_tracing_diagnostic_is_one_profiled_run_whose_claims_are_used():
    class Tracing(Executor):
        def analyze(self, run, earlier):
            return Analysis(
                run.name,
                run.levers,
                [Claim("host_dispatch", 0.4, "verified" if run.levers else "inconclusive")],
            )

    levers = ["other", lever("fuse", helps=["host_dispatch"]), lever("trace", diagnostic=True)]
    executor = Tracing()
    _, result = run_campaign(levers, executor)
    assert list(verdicts(result)) == ["trace", "fuse", "other"]
    assert [name for name in executor.made if "trace" in name] == ["01-trace-profile"]


@pytest.mark.parametrize(
    ("reply", "chosen"),
    [('{"lever": "b", "reason": "Why not."}', "b"), ('{"lever": "rm"}', "a"), (OSError, "a")],
)
def test_the_adviser_may_only_choose_among_the_ranked_levers(reply, chosen, monkeypatch):
    # The adviser's own tests cover the service, whose client takes seconds to import.
    monkeypatch.setattr(Adviser, "_complete", Mock(side_effect=[reply]))
    history, adviser = History(), Adviser("openai/test")
    pick = ask_adviser(adviser, rank_levers([lever("a"), lever("b")], history), history)
    assert (pick.lever.id, bool(adviser.warnings)) == (chosen, chosen == "a")


def test_the_iteration_budget_still_confirms():
    _, result = run_campaign(["a", "b"], Executor({"a": 2}), budget=Budget(max_iterations=1))
    assert (result["accepted"], result["untried"]) == (["a"], ["b"])
    assert "--out" in result["stop_reason"]


@pytest.mark.parametrize("hours", [0.02, 0.15, 0.3, 0.5])
def test_the_node_hour_budget_is_kept_and_leaves_room_to_confirm(hours):
    executor = Executor(dict.fromkeys("abcdefghij", 1.05))
    history, result = run_campaign("abcdefghij", executor, budget=Budget(max_node_hours=hours))
    assert result["node_hours"] <= hours
    assert "node-hours" in result["stop_reason"] and "--out" in result["stop_reason"]
    assert result["accepted"] == history.best.ids
    assert bool(result["accepted"]) == (hours > 0.02)


def test_it_converges_unless_a_claim_points_at_what_is_left():
    levers = [lever(name, helps=["compute"]) for name in "abc"] + ["d"]
    _, result = run_campaign(levers, Executor(shares={"compute": 0.3}), budget=Budget(patience=2))
    assert result["untried"] == ["d"]
    assert "converged" in result["stop_reason"]


def test_a_stop_file_pauses_after_the_run_under_way(tmp_path):
    stop = tmp_path / "STOP"
    executor = Executor(
        {"a": 2}, tamper=lambda run: run.name == "02-b-1-candidate" and stop.touch()
    )

    def go_on():
        campaign = simulate_campaign(
            Setup(catalog=[lever("a"), lever("b")]), executor, Ledger(tmp_path)
        )
        campaign.close()
        return result_fields(campaign.history, is_told=True)

    paused = go_on()
    assert executor.made[-1] == "02-b-1-candidate"
    assert (paused["state"], paused["accepted"], paused["exit_code"]) == ("paused", [], 0)
    assert verdicts(paused) == {"a": "provisional", "b": "unfinished"}
    stop.unlink()
    assert go_on()["accepted"] == ["a"]
    assert len(executor.made) == len(set(executor.made))


def test_killed_after_any_byte_it_loses_and_repeats_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    setup = Setup(catalog=[lever("a"), lever("bomb"), lever("b")])

    def finish(folder):
        executor = Executor({"a": 2, "b": 1.05}, crashing={"bomb"})
        campaign = simulate_campaign(setup, executor, Ledger(folder))
        campaign.close()
        return executor.made, result_fields(History(read_events(folder)), is_told=True)

    all_runs, expected = finish(tmp_path)
    lines = (tmp_path / "ledger.jsonl").read_bytes().splitlines(keepends=True)
    for kept, torn in enumerate(lines):
        (tmp_path / "ledger.jsonl").write_bytes(b"".join(lines[:kept]) + torn[: kept % 3 * 20])
        done = list(History(read_events(tmp_path)).runs)
        made, result = finish(tmp_path)
        assert (done + made, result) == (all_runs, expected)


@pytest.mark.parametrize(("line", "words"), [("{oops", "damaged"), ('{"format": 2}', "upgrade")])
def test_a_ledger_that_cannot_be_trusted_is_refused_untouched(tmp_path, line, words):
    (tmp_path / "ledger.jsonl").write_text(f"{line}\ntorn")
    with pytest.raises(InputError, match=f"ledger.jsonl.*{words}"):
        Ledger(tmp_path)
    assert (tmp_path / "ledger.jsonl").read_text() == f"{line}\ntorn"


def test_the_next_campaign_loads_what_this_one_learned(tmp_path):
    write_lessons(tmp_path, simulate_campaign(SAMPLE, sample_executor(History())).history)
    learned = read_catalog(tmp_path / "learned.yaml")
    assert {found.id: found.status for found in learned} == {
        "workers_8": "accepted",
        "fused_adam": "accepted",
        "batch_512": "blocked",
        "channels_112": "regressed",
        "high_priority": "no_gain",
        "compile": "blocked",
    }
    assert "out of memory" in learned[2].evidence
    _, result = run_campaign(learned, sample_executor(History()))
    assert list(verdicts(result))[:2] == ["workers_8", "fused_adam"]
    assert verdicts(result)["batch_512"] == "skipped"


def test_the_winning_keys_are_whole_and_hold_no_secret():
    written = WorkloadValues({"batch": "16"}, {"KEPT": "010"}, ["HF_TOKEN"], ["api_key"])
    history, _ = run_campaign(
        [lever("a", settings={"workers": "4"})], Executor({"a": 2}), written=written
    )
    assert winning_yaml(history).splitlines() == [
        "# Keep your own api_key under settings.",
        "# Keep your own HF_TOKEN under env.",
        "settings:",
        "  batch: '16'",
        "  workers: '4'",
        "env:",
        "  KEPT: '010'",
        "  A: '1'",
    ]


class TestCheckpoints:
    @pytest.fixture
    def attempt(self, tmp_path):
        self.work = tmp_path / "work"
        (self.work / "outputs" / "campaign").mkdir(parents=True)
        (self.work / "train.py").write_text("")

        def attempt(writes, mishap=None, **setup):
            def write(run):
                (self.work / writes).parent.mkdir(parents=True, exist_ok=True)
                (self.work / writes).write_text(run.name)
                return {"mishap": mishap}

            folder = self.work / "outputs" / "campaign"
            executor = Executor(tamper=write, workload_folder=self.work)
            campaign = simulate_campaign(Setup(**setup), executor, Ledger(folder), folder)
            campaign.close()
            return len(executor.made), campaign.history.stop

        return attempt

    @pytest.mark.parametrize("file", ["ckpt/last.pt", "train.py"])
    def test_a_first_run_that_writes_beside_the_workload_is_the_last(self, attempt, file):
        runs, stop = attempt(file)
        assert (runs, stop.state) == (1, "failed")
        assert file in stop.reason and "{run_dir}" in stop.reason
        assert attempt(file) == (0, stop)

    def test_it_goes_on_once_mended_or_allowed(self, attempt):
        attempt("last.pt")
        (self.work / "train.py").write_text("mended, but not well")
        assert attempt("last.pt")[0] == 1
        assert attempt("last.pt", allow_changes=True)[1].state == "finished"

    def test_what_the_user_mends_between_starts_is_no_change(self, attempt):
        assert attempt(".cache/x", mishap="sbatch failed.")[1].state == "failed"
        (self.work / "train.py").write_text("mended")
        assert attempt(".cache/x")[1].state == "finished"

    def test_what_a_lost_run_wrote_is_not_forgotten(self, attempt):
        attempt("last.pt", mishap="A node failed.")
        assert "last.pt" in attempt(".cache/x")[1].reason

    def test_the_workload_file_may_be_edited_while_the_run_waits(self, attempt):
        assert attempt("w.yaml", workload=str(self.work / "w.yaml"))[1].state == "finished"

    def test_a_link_to_scratch_space_is_followed(self, attempt, tmp_path):
        (tmp_path / "scratch").mkdir()
        (self.work / "ckpt").symlink_to(tmp_path / "scratch")
        (self.work / "loop").symlink_to(self.work)
        assert "ckpt/last.pt" in attempt("ckpt/last.pt")[1].reason

    @pytest.mark.parametrize("file", ["__pycache__/m.pyc", ".cache/x/y", "outputs/campaign/runs/x"])
    def test_caches_and_the_campaign_itself_are_no_change(self, attempt, file):
        assert attempt(file)[1].state == "finished"

    def test_our_own_redirected_output_is_no_change(self, attempt):
        with (self.work / "optimize.log").open("w"):
            assert attempt("optimize.log")[1].state == "finished"
