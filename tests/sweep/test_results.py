"""Reading a partition's figures, and judging the modes."""

import json
import math

import numpy as np
import pytest
from scipy import stats

from leverbook.hardware.partitions import Benchmark, Sweep, choose_mode, compare_modes
from leverbook.hardware.partitions.benchmark import Run
from leverbook.hardware.partitions.cards import Card
from leverbook.hardware.partitions.commands import ModeError, Node
from leverbook.hardware.partitions.power import energy_j
from leverbook.hardware.partitions.ranking import clearly_beats
from leverbook.hardware.partitions.readings import LOG, Reading, read_partition
from leverbook.hardware.partitions.trials import Trial
from leverbook.reports.sweep import answer, cautions, partition_chart, tradeoff_chart

VLLM = {"output_throughput": 434.4, "request_throughput": 0.2, "mean_e2el_ms": 900, "failed": 0}
SGLANG = {"output_throughput": 434.4, "total_throughput": 868.8, "mean_e2e_latency_ms": 900}
TABLE = "Output token throughput (tok/s):   \x1b[1m434.40\x1b[0m  \r\nMean E2EL (ms):  900.00\r\n"


def read(folder, files, *patterns):
    for name, content in ({LOG: ""} | files).items():
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_partition(folder, *patterns)


@pytest.mark.parametrize(
    "files",
    [
        {"vllm-infqps.json": VLLM, "config.json": {"model": "m"}, "broken.json": "{"},
        {"deep/er.json": json.dumps(VLLM, indent=2).encode("utf-16")},
        {"sglang.jsonl": f'{{"output_throughput": 1}}\n{json.dumps(SGLANG)}\n'},
        {"report.json": {"throughput": {"output_throughput": 434.4}, "e2el_mean_ms": 900}},
        {"a.json": VLLM, "copy.json": VLLM},
        {LOG: b"\xff warm-up\n" + TABLE.replace("434", "1").encode() + TABLE.encode()},
    ],
)
def test_results_of_vllm_and_sglang(tmp_path, files):
    reading = read(tmp_path, files)
    assert (reading.throughputs["output_throughput"], reading.latency_ms) == (434.4, 900)


@pytest.mark.parametrize("unusable", [math.nan, "N/A", True])
def test_a_figure_that_is_not_needed_may_be_unusable(tmp_path, unusable):
    result = VLLM | {"mean_e2el_ms": unusable, "request_throughput": unusable}
    assert read(tmp_path, {"r.json": result}) == Reading({"output_throughput": 434.4}, None)


def test_patterns_take_the_last_match_and_outrank_json(tmp_path):
    files = {"r.json": VLLM, LOG: "rate 5 in 9 ms\rrate 1,234.5 in 7 ms\n"}
    assert read(tmp_path, files, r"rate (\S+)", r"(\d+) ms") == Reading({"throughput": 1234.5}, 7)


@pytest.mark.parametrize(
    ("files", "pattern", "message"),
    [
        ({}, None, "left no result"),
        ({"r.json": '{"output_throughput": 43'}, None, "r.json, which is not valid JSON"),
        ({"r.json": {"a": VLLM, "b": SGLANG | {"request_throughput": 1}}}, None, "left no result"),
        ({"r.json": VLLM | {"output_throughput": math.nan}}, None, "not a usable number"),
        ({"r.json": {"throughput": math.inf}}, None, "not a usable number"),
        ({"r.json": {"throughput": True}}, None, "not a usable number"),
        ({"r.json": {"throughput": -1}}, None, "not a usable number"),
        ({"r.json": {"output_throughput": 0}}, None, "throughput of zero"),
        ({"r.json": VLLM | {"failed": 3}}, None, "3 failed requests"),
        ({"a.json": VLLM, "b.json": {"throughput": 1}}, None, r"differ \(a.json, b.json\)"),
        ({LOG: "rate 12,5"}, r"rate (\S+)", "'12,5'"),
        ({"r.json": VLLM}, r"rate (\S+)", "nothing that matches"),
    ],
)
def test_a_doubtful_result_is_no_result(tmp_path, files, pattern, message):
    with pytest.raises(ModeError, match=message):
        read(tmp_path, files, pattern)


def run(*readings, seconds=None):
    return Run(list(range(len(readings))), list(readings), seconds or [1] * len(readings), None)


def measured(mode, totals, latency_ms=None):
    runs = [run(Reading({"throughput": total}, latency_ms)) for total in totals]
    return Trial(mode, 1, None, "measured", runs=runs)


def judge(*trials, limit=None):
    card = Card("0000:05:00", "MI355X", "SPX", 1, "NPS1", 256, 288, ())
    sweep = Sweep("", Node((), (), "", ""), card, Benchmark("true"), list(trials), [])
    sweep.state = "finished"
    comparison = compare_modes(sweep, 0.95)
    return sweep, comparison, choose_mode(comparison, 0.95, 0.01, limit)


def test_a_win_over_a_mode_that_failed_is_not_shown_as_good():
    rivals = [Trial("CPX", 8, None, status, "Why.") for status in ("skipped", "unmeasured")]
    tones = [answer(*judge(measured("SPX", [1, 1]), rival)).tone for rival in rivals]
    assert tones == ["good", "warn"]


def test_throughput_is_summed_on_one_field_and_latency_is_the_worst():
    both, one = {"output_throughput": 500, "request_throughput": 5}, {"request_throughput": 4}
    dpx = Trial("DPX", 2, None, "measured", runs=[run(Reading(both, 10), Reading(one, 30))])
    spx = Trial("SPX", 1, None, "measured", runs=[run(Reading(both, None))])
    _, comparison, _ = judge(dpx, spx, measured("CPX", [99]))
    modes = comparison.modes.set_index("mode")
    assert (comparison.metric, comparison.totals) == (
        "request_throughput",
        {"DPX": [9], "SPX": [5]},
    )
    assert modes.latency_ms["DPX"] == 30 and math.isnan(modes.latency_ms["SPX"])
    assert modes.status["CPX"] == "unmeasured"


def test_the_interval_is_students():
    totals = [100, 104, 99, 103]
    row = judge(measured("SPX", totals))[1].modes.iloc[0]
    expected = stats.ttest_1samp(totals, 0).confidence_interval(0.95)
    assert (row.throughput_low, row.throughput_high) == pytest.approx(tuple(expected))


def test_the_rule_agrees_with_scipys_welch_test_and_seldom_crowns_noise():
    rng = np.random.default_rng(0)
    for leader, rival in zip(
        rng.normal(108, 2, (200, 3)), rng.normal(100, 4, (200, 4)), strict=True
    ):
        test = stats.ttest_ind(leader, rival, equal_var=False, alternative="greater")
        assert clearly_beats(list(leader), list(rival), 0.95, 0) == (test.pvalue < 0.025)
    crowned = 0
    for modes in rng.normal(100, 5, (1000, 2, 3)).tolist():
        rival, leader = sorted(modes, key=sum)
        crowned += clearly_beats(leader, rival, 0.95, 0.01)
    assert crowned <= 50


@pytest.mark.parametrize(
    ("spx", "dpx", "best", "title"),
    [
        ([100, 101, 99], [120, 121, 119], "DPX", "DPX is best: 20.0% more throughput than SPX."),
        ([100, 100], [120, 120], "DPX", "DPX is best"),
        ([100, 110, 90], [105, 115, 95], None, "No clear winner: DPX and SPX"),
        ([100, 100], [100.5, 100.5], None, "No clear winner"),
        ([100], [200], None, "No clear winner"),
    ],
)
def test_a_winner_needs_a_lead_that_is_real_and_worth_having(spx, dpx, best, title):
    judged = judge(measured("SPX", spx), measured("DPX", dpx))
    assert judged[2].best == best
    assert answer(*judged).title.startswith(title)


def test_the_best_mode_under_a_latency_limit():
    trials = [
        measured("SPX", [100, 100], 10),
        measured("DPX", [120, 120], 20),
        measured("QPX", [140, 140], 40),
        measured("CPX", [160, 160]),
    ]
    bests = [judge(*trials, limit=limit)[2].best for limit in (None, 40, 39, 10, 5)]
    assert bests == ["CPX", "QPX", "DPX", "SPX", None]
    judged = judge(*trials, limit=39)
    assert "The latency limit rules out QPX." in answer(*judged).points
    assert cautions(*judged) == ["CPX has no latency to hold to the limit, so it is left out."]


def test_partitions_that_hardly_overlapped_get_a_warning():
    reading = Reading({"throughput": 1}, None)
    trial = Trial("DPX", 2, None, "measured", runs=[run(reading, reading, seconds=[20, 60])])
    assert "may be too high" in cautions(*judge(trial))[0]


def test_with_nothing_measured_there_is_no_best_and_no_chart():
    judged = _, comparison, choice = judge(Trial("CPX", None, None, "unmeasured", "It failed."))
    assert (choice.best, answer(*judged).title) == (None, "No mode was measured.")
    assert tradeoff_chart(comparison) is partition_chart(comparison) is None


def test_energy_weighs_samples_by_time_and_needs_them_to_cover_the_run():
    assert energy_j([(1, 100), (2, 100), (8, 400)], 10) == 200 + 6 * 250 + 2 * 400
    assert energy_j([(1, 100), (2, 100)], 10) is energy_j([], 10) is None
