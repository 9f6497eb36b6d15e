"""Advice on real traces: model-labelled cases, before-and-after pairs, and jobs of many ranks."""

import json
import statistics

import pytest

from support import SHARED_DATA
from support.pipelines import write_pipeline
from support.traces import analyzed, by_pattern


def listed(name):
    path = SHARED_DATA / name
    return json.loads(path.read_text()) if path.exists() else {}


CASES = {case["id"]: case for case in listed("advice/cases.json")}


@pytest.mark.parametrize("name", CASES or ["absent"])
def test_case(data, tmp_path, name):
    case, path = CASES[name], data / "advice" / CASES[name]["trace"]
    if "captures" in case:
        (captures := tmp_path / "capture_traces").mkdir()
        for capture in case["captures"]:
            (captures / capture).symlink_to(data / "advice" / capture)
        (tmp_path / path.name).symlink_to(path)
        path = tmp_path / path.name
    result, what_if = analyzed(path)
    savings = {pattern: entry["saving_ms"] for pattern, entry in by_pattern(result).items()}
    for wanted in case["must_say"]:
        assert wanted["pattern"] in list(savings)[:5]
        assert 0 < savings[wanted["pattern"]] <= 1.1 * wanted["stake_ms"]
    for unwanted in case["must_not_say"]:
        assert savings.get(unwanted["pattern"], 0) <= 0.02 * case["step_ms"]
    exempt = {allowed["pattern"]: 1.1 * allowed["stake_ms"] for allowed in case.get("may_say", [])}
    for pattern, saving in savings.items():
        assert saving <= exempt.get(pattern, case.get("max_saving_share", 1) * case["step_ms"])
    assert result["modelled_share"] >= (case["min_modelled_share"] or 0)
    assert {entry["verdict"] for entry in result["advice"]} <= {"verified"}
    if what_if.job:
        assert what_if.unchanged_ms.mean() == pytest.approx(what_if.job.recorded_ms, rel=0.01)


def test_savings_agree_with_real_pairs(data):
    errors = []
    for pair in listed("trace-pairs/expected.json").values():
        if pair["scored"]:
            result, _ = analyzed(data / "trace-pairs" / pair["before"], verify=False)
            saving = by_pattern(result).get(pair["pattern"], {"saving_ms": 0})["saving_ms"]
            assert (saving == 0) == pair["null"]
            errors.append(abs(pair["before_ms"] - saving - pair["after_ms"]) / pair["before_ms"])
    assert statistics.median(errors) <= 0.05
    assert max(errors) <= 0.15


def test_faster_kernels_are_not_promised_to_a_gpu_that_is_mostly_idle(data):
    result, _ = analyzed(data / "trace-pairs/t4_amp/before.json.gz", verify=False)
    assert result["advice"][0]["pattern"] == "slow_loader"
    assert "fp32_matmul" not in by_pattern(result)


def test_a_rank_that_is_late_in_a_single_step_is_named_but_not_blamed(data):
    result, _ = analyzed(data / "ranks/dlrm_8_ranks")
    expected = listed("ranks/expected.json")["dlrm_8_ranks"]["ranks"]
    for rank, wanted in zip(result["ranks"], expected, strict=True):
        assert rank["timeline_ms"] == pytest.approx(wanted["timeline_ms"], abs=0.002)
    waiting = result["claims"][0]
    assert (result["diagnosis"], waiting["rank"]) == ("straggler", None)
    assert "Rank 7 is late most" in waiting["finding"]
    assert "exposed_collectives" not in by_pattern(result)


def test_expert_traffic_that_compute_hides_gets_next_to_no_saving(data):
    result, _ = analyzed(data / "ranks/deepseek_v3_rank0_of_64.json.gz")
    expected = listed("ranks/expected.json")["deepseek_v3_rank0_of_64.json.gz"]
    wanted = expected["timeline_ms_with_expert_kernels_as_communication"]
    assert result["ranks"][0]["timeline_ms"] == pytest.approx(wanted, abs=0.002)
    assert all(entry["share"] < 0.03 for entry in result["advice"])
    assert result["diagnosis"] == "unknown"


@pytest.mark.parametrize(
    ("name", "title", "late_ranks"),
    [
        ("last_stage_too_long", "Rebalance the pipeline's stages", range(6, 8)),
        pytest.param(
            "one_slow_worker", "Stop rank 0 from holding up the others", [0], marks=pytest.mark.long
        ),
        pytest.param(
            "uneven_sequences",
            "Even out the ranks' work, and rebalance the stages",
            range(32, 64),
            marks=pytest.mark.long,
        ),
    ],
)
def test_pipeline_slowdown_agrees_with_the_published_one(data, tmp_path, name, title, late_ranks):
    result, what_if = analyzed(write_pipeline(data / f"ranks/pipeline/{name}.parquet", tmp_path))
    slowdown = what_if.unchanged_ms.mean() / what_if.job.step_ms(what_if.even_ranks()).mean()
    published = listed("ranks/expected.json")[f"pipeline/{name}.parquet"]["slowdown"]
    assert slowdown == pytest.approx(published, rel=0.05)
    best = result["advice"][0]
    assert (result["diagnosis"], best["title"], best["verdict"]) == ("straggler", title, "verified")
    assert best["rank"] in late_ranks
    assert ("pipeline_bubble" in by_pattern(result)) or name == "one_slow_worker"
