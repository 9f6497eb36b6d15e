"""What a campaign spends its runs on, and what it refuses to call a gain, on simulated runs."""

import json
from contextlib import suppress
from dataclasses import replace
from unittest.mock import Mock

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leverbook import InputError
from leverbook.files import shipped
from leverbook.loop import Budget, Rule, allocator, reopen_campaign, result_fields, write_lessons
from leverbook.loop.cost import forecast
from leverbook.loop.history import History, Setup
from leverbook.loop.ledger import Ledger
from leverbook.loop.levers import Configuration, read_catalog
from leverbook.loop.measurement import Advice
from leverbook.loop.picker import why_blocked
from leverbook.loop.reading import prefetch_bias
from leverbook.loop.simulation import SAMPLE, sample_executor, simulate_campaign
from leverbook.loop.sources import edited, source_digests
from leverbook.loop.stack import Stack
from leverbook.loop.targets import why_no_op
from leverbook.reports import story
from leverbook.reports.charts import chart_spec
from support.mutations import mutated_json
from support.simulated import Executor, lever, run_campaign, scaled, verdicts

SHIPPED = {one.id: one for one in read_catalog(shipped("parameters", "levers", "pytorch.yaml"))}
CUDA, HIP, NEW = allocator.VARIABLES


class Advising(Executor):
    """Its profiles advise `advice`, a share of the step for each pattern."""

    def __init__(self, advice, *args, **options):
        super().__init__(*args, **options)
        self.advice = [Advice(pattern, share, pattern) for pattern, share in advice.items()]

    def analyze(self, run, earlier):
        return replace(super().analyze(run, earlier), advice=self.advice, has_trace=True)


def test_advice_orders_the_levers_and_rules_out_those_with_nothing_to_win():
    levers = [lever(name, fixes=[name]) for name in ("small", "absent", "large")] + ["own"]
    executor = Advising({"small": 0.1, "large": 0.4})
    _, result = run_campaign(levers, executor)
    assert list(verdicts(result).items())[2:] == [("own", "reject"), ("absent", "skipped")]
    assert result["levers"][0]["id"] == "large"
    assert result["levers"][0]["predicted_speedup"] == pytest.approx(1 / 0.6)
    assert not any("absent" in name for name in executor.made)
    _, result = run_campaign(levers, executor, budget=Budget(try_all=True))
    assert verdicts(result)["absent"] == "reject"


def test_a_lever_that_is_slow_to_start_waits_for_a_cheaper_one():
    levers = [lever("compile", fixes=["a"], startup_s=120), lever("cheap", fixes=["b"])]
    executor = Advising({"a": 0.3, "b": 0.1}, tamper=lambda run: {"seconds": 10})
    assert list(verdicts(run_campaign(levers, executor)[1])) == ["cheap", "compile"]
    executor = Advising({"a": 0.05, "b": 0.05}, tamper=lambda run: {"seconds": 10})
    assert verdicts(run_campaign(levers, executor)[1]) == {"cheap": "reject", "compile": "skipped"}


def test_a_miss_lowers_the_predictions_that_share_its_basis():
    levers = [lever("a1", fixes=["a"]), lever("a2", fixes=["a"]), lever("b", fixes=["b"])]
    history, result = run_campaign(levers, Advising({"a": 0.3, "b": 0.2}))
    assert list(verdicts(result)) == ["a1", "b", "a2"]
    assert result["levers"][2]["predicted_speedup"] < 1.12
    assert "correct that" in result["levers"][2]["picked_because"]
    drawn = chart_spec(story.prediction_chart(history))["datasets"].values()
    assert {row.get("lever") for rows in drawn for row in rows} >= {"a1", "a2", "b"}


def test_each_pattern_that_a_hook_or_a_variable_can_mend_has_a_lever():
    fixed = {pattern for one in SHIPPED.values() for pattern in one.fixes}
    assert fixed >= {
        *("slow_loader", "launch_bound", "pageable_copy", "allocator_churn", "unfused_attention"),
        *("unfused_chain", "unfused_optimizer", "layout_transposes", "fp32_matmul", "slow_kernel"),
        *("inefficient_gemm", "small_collectives", "exposed_collectives", "host_stall"),
    }


@pytest.mark.parametrize(
    ("name", "facts", "words"),
    [
        ("loader_workers_4", {"loader_workers": None}, "no DataLoader"),
        ("loader_workers_4", {"loader_workers": 4}, "already has 4"),
        ("loader_workers_4", {"loader_workers": 16}, "already has 16"),
        ("loader_workers_4", {"loader_workers": 0, "loader_iterable": True}, "iterable"),
        ("loader_workers_4", {"torch": False}, "No PyTorch"),
        ("loader_prefetch_4", {"loader_workers": 0}, "no workers"),
        ("loader_prefetch_4", {"loader_workers": 8, "batches": 38}, "too short to time 32"),
        ("loader_persistent", {"loader_workers": 2, "has_epochs": False}, "second epoch"),
        ("loader_pinned", {"loader_workers": 0, "loader_pin_memory": True}, "already"),
        ("fused_optimizer", {"optimizer": "AdamW", "optimizer_fused": True}, "already fused"),
        ("fused_optimizer", {"optimizer": "Lion"}, "no fused form of Lion"),
        ("ddp_buckets_100", {"ddp": False}, "DistributedDataParallel"),
        ("ddp_buckets_100", {"ddp": True, "ddp_bucket_cap_mb": 100.0}, "that size"),
        ("nccl_high_priority", {"ranks": 1}, "one rank"),
        ("compile", {"compiled": True}, "already compiles"),
        ("bf16_autocast", {"dtype": "bfloat16"}, "is bfloat16"),
        ("channels_last", {"convolutions": False}, "no convolutions"),
        ("sdpa_attention", {"attention": "sdpa"}, "already uses sdpa"),
        ("gc_less_often", {"gc_share": 0.002}, "takes 0.2% of a step"),
        ("one_thread", {"torch_threads": 1}, "one thread"),
    ],
)
def test_a_no_op_is_skipped_with_its_reason_and_an_unknown_is_not(name, facts, words):
    executor = Executor(tamper=lambda run: {"facts": facts})
    plain = replace(SHIPPED[name], when=type(SHIPPED[name].when)())
    _, result = run_campaign([plain], executor)
    assert words in result["levers"][0]["reason"] and len(executor.made) == 2
    assert why_no_op(plain, {}) is None


def test_a_lever_becomes_possible_once_an_accepted_one_gives_it_a_target():
    def workers(run):
        return {"facts": {"loader_workers": 4 * ("loader_workers_4" in run.levers)}}

    levers = [SHIPPED["loader_prefetch_4"], SHIPPED["loader_workers_4"]]
    _, result = run_campaign(levers, Executor({"loader_workers_4": 2}, tamper=workers))
    assert verdicts(result) == {"loader_workers_4": "accept", "loader_prefetch_4": "reject"}


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, {CUDA: "b:2"}),
        ({CUDA: "a:[256:1,512:2], b:1"}, {CUDA: "a:[256:1,512:2],b:2"}),
        ({HIP: "a:1"}, {CUDA: "a:1,b:2", HIP: "a:1,b:2"}),
        ({NEW: "a:1"}, {CUDA: "a:1,b:2", NEW: "a:1,b:2"}),
    ],
)
def test_allocator_options_are_merged_into_the_jobs_own(own, expected):
    assert allocator.merged(own, {CUDA: "b:2"}) == expected


def test_two_allocator_levers_add_up():
    both = Configuration((lever("a", env={CUDA: "a:1"}), lever("b", env={CUDA: "b:2"})))
    assert (both.ids, both.env) == (["a", "b"], {CUDA: "a:1,b:2"})


@pytest.mark.parametrize(
    ("vendor", "rocm", "runs"),
    [("amd", "6.4.43482", False), ("amd", "7.0.5", True), ("nvidia", "", True)],
)
def test_expandable_segments_needs_rocm_7(vendor, rocm, runs):
    stack = Stack("a GPU", vendor, "1", "2.8.0", rocm, "")
    assert (why_blocked(SHIPPED["expandable_segments"], stack) is None) == runs


def witnessed(speedup, **fields):
    def tamper(run):
        known = {"consumed_per_s": 512 * (speedup if run.levers else 1)} if speedup else {}
        return known | {name: sides[bool(run.levers)] for name, sides in fields.items()}

    return tamper


@pytest.mark.parametrize(
    ("claimed", "tamper", "verdict"),
    [
        pytest.param(1.9, witnessed(1.0), "not_applied", id="the optimizer called twice a step"),
        pytest.param(1.1, witnessed(1.0), "not_applied", id="a small false gain"),
        pytest.param(3.0, witnessed(1.5), "not_applied", id="a real gain, overstated"),
        pytest.param(1.5, witnessed(1.45, optimizer_calls=(1, 2)), "accept", id="a real gain"),
        pytest.param(2.0, witnessed(None, optimizer_calls=(1, 2)), "not_applied", id="no witness"),
        pytest.param(2.0, witnessed(None, replicas=(1, 2)), "not_applied", id="replicas"),
        pytest.param(2.0, witnessed(None, step_rule=("a", "b")), "not_applied", id="another rule"),
        pytest.param(2.0, witnessed(None, consumed_per_s=(9, None)), "not_applied", id="lost"),
        pytest.param(
            1.8,
            witnessed(1.5, samples_per_step=(64, 64), consumed_per_step=(60, 50)),
            "not_applied",
            id="a real gain, with a stated count that did not shrink",
        ),
        pytest.param(
            1.5,
            witnessed(1.5, samples_per_step=(64, 64), consumed_per_step=(32, 32)),
            "accept",
            id="a stated count that is as wrong on both sides",
        ),
        pytest.param(
            1.5,
            witnessed(0.75, counts_own_unit=(True, True), tokens_per_s=(100, 150)),
            "accept",
            id="longer sequences, counted in tokens",
        ),
    ],
)
@pytest.mark.parametrize("metric", ["samples_per_s", "step_time_s"])
def test_a_gain_needs_its_second_witness(claimed, tamper, verdict, metric):
    _, result = run_campaign(["a"], Executor({"a": claimed}, tamper=tamper), rule=Rule(metric))
    assert (verdicts(result)["a"], bool(result["speedup"])) == (verdict, verdict == "accept")


def test_small_rises_in_loss_do_not_add_up_and_sink_the_final_check():
    def rising(run):
        return {"losses": [(seen, loss * 1.07 ** len(run.levers)) for seen, loss in run.losses]}

    _, result = run_campaign(["a", "b"], Executor({"a": 2, "b": 1.5}, tamper=rising))
    assert (result["accepted"], verdicts(result)["b"]) == (["a"], "reject")
    assert "original's" in result["levers"][1]["reason"]


@pytest.mark.parametrize(
    ("workers", "timed", "slowdown", "in_doubt"),
    [(0, 5, 1, 0), (2, 5, 1, 0), (4, 5, 1, 0.6), (16, 5, 1, 1), (4, 11, 11 / 8, 0)],
)
def test_batches_fetched_in_the_warm_up_make_no_gain(workers, timed, slowdown, in_doubt):
    numbers = pd.Series(range(6, 6 + timed))
    steps = {"rank": 0, "step": numbers, "phase": "timed", "seconds": numbers > 2 * workers}
    run = Mock(observed={"loader_workers": workers}, timed_steps=timed, steps=pd.DataFrame(steps))
    assert prefetch_bias(run) == pytest.approx((slowdown, in_doubt))


def test_the_forecast_bounds_the_runs_that_follow():
    campaign = simulate_campaign(Setup(), Executor(dict.fromkeys("abc", 1.03), spread=0.01))
    campaign.history.setup = Setup(catalog=[lever(name) for name in "abc"])
    assert "For 3 levers, expect 18 to 99 runs: 6 min to 33 min" in campaign.forecast()
    history, _ = run_campaign("abc", Executor(dict.fromkeys("abc", 1.03), spread=0.01))
    assert 18 <= len(history.runs) - 2 <= 99
    assert forecast(history, 0).endswith("There is no further lever to begin.")


class TestAnEditedScript:
    @pytest.fixture
    def files(self, tmp_path):
        texts = {
            "job.sh": "python -m pkg.main --config=conf.yaml",
            "pkg/main.py": "import os\nfrom . import (\n model)\nfrom data.sets import load",
            "pkg/model.py": "",
            "data/sets.py": "",
            "conf.yaml": "",
            "plot.py": "",
        }
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return source_digests(["bash", "job.sh"], tmp_path, with_configs=True)

    def test_the_files_in_use_are_watched_and_no_other(self, files, tmp_path):
        watched = {name.removeprefix(f"{tmp_path}/") for name in files}
        assert watched == {"job.sh", "pkg/main.py", "pkg/model.py", "data/sets.py", "conf.yaml"}
        (tmp_path / "job.sh").touch()
        assert edited(files) is None

    def test_it_stops_the_campaign_and_the_run_under_way_is_made_again(self, files, tmp_path):
        def edit(run):
            if run.name == "01-a-2-candidate":
                (tmp_path / "pkg" / "model.py").write_text("half the layers")
                return scaled(run, 2)
            return None

        def go_on():
            executor = Executor(tamper=edit)
            executor.sources = lambda: files
            campaign = simulate_campaign(Setup(catalog=[lever("a")]), executor, Ledger(tmp_path))
            campaign.close()
            return result_fields(campaign.history, is_told=True)

        stopped = go_on()
        assert stopped["exit_code"] == 1 and "model.py changed" in stopped["stop_reason"]
        (tmp_path / "pkg" / "model.py").write_text("")
        assert verdicts(go_on()) == {"a": "reject"}


def test_a_levers_secrets_are_only_named_in_what_is_written(tmp_path):
    env = {"COMET_API_KEY": "planted-key-1", "STORE": "https://me:planted@host/x", "N": "1"}
    secret = lever("a", env=env, settings={"api_key": "planted-key-2", "token_budget": "4096"})
    history, result = run_campaign([secret], Executor({"a": 2}))
    write_lessons(tmp_path, history)
    written = (tmp_path / "learned.yaml").read_text()
    assert "planted" not in written + json.dumps(result) + story.lever_table(history).to_csv()
    (learned,) = read_catalog(tmp_path / "learned.yaml")
    assert learned.env == {
        "COMET_API_KEY": "${COMET_API_KEY}",
        "STORE": "${STORE_SECRET}",
        "N": "1",
    }
    assert result["best_settings"] == {"api_key": "${API_KEY}", "token_budget": 4096}


class TestADamagedLedger:
    @pytest.fixture(scope="class")
    @staticmethod
    def lines(tmp_path_factory):
        folder = tmp_path_factory.mktemp("whole")
        setup = replace(SAMPLE, budget=Budget(max_iterations=2))
        simulate_campaign(setup, sample_executor(History()), Ledger(folder)).close()
        return (folder / "ledger.jsonl").read_text().splitlines(keepends=True)

    def read(self, folder, lines):
        (folder / "ledger.jsonl").write_text("".join(lines))
        campaign = reopen_campaign(None, None, str(folder))
        campaign.close()
        return result_fields(campaign.history, is_told=True)

    def test_any_missing_line_gets_a_sentence(self, lines, tmp_path):
        for lost in range(len(lines) - 1):
            with pytest.raises(InputError, match=r"ledger.jsonl: lacks a line.*--fresh"):
                self.read(tmp_path, lines[:lost] + lines[lost + 1 :])

    @given(st.data())
    def test_the_first_releases_unnumbered_lines_give_a_result_or_a_sentence(
        self, lines, tmp_path, data
    ):
        events = [json.loads(line) for line in lines]
        for event in events:
            del event["line"]
        at = data.draw(st.integers(0, len(events) - 1))
        events[at : at + 1] = data.draw(st.lists(mutated_json(events[at]), max_size=1))
        with suppress(InputError):
            assert "accepted" in self.read(tmp_path, [json.dumps(e) + "\n" for e in events])
