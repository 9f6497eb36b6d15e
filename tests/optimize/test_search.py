"""Searching settings together, on simulated surfaces whose best point is known."""

import re
from dataclasses import replace

import pytest
from hypothesis import given

from leverbook import InputError
from leverbook.loop import conclusion, result_fields, screened_runs
from leverbook.loop.history import History
from leverbook.loop.ledger import Ledger, read_events
from leverbook.loop.search import Screened, Search
from leverbook.loop.simulation import simulate_campaign
from leverbook.loop.space import read_space
from leverbook.reports import story
from leverbook.reports.charts import chart_spec
from leverbook.schema import parse_yaml
from support.mutations import mutated_bytes
from support.simulated import SURFACES, search_campaign, search_rates, useless_search_rate

pytestmark = pytest.mark.slow


def space(text):
    return read_space(parse_yaml(text, "w.yaml"), dict.fromkeys(["a", "b", "batch"]), "w.yaml")


def searched(*surface, **options):
    history = simulate_campaign(*search_campaign(*surface, **options)).history
    return history, result_fields(history, is_told=True)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("[64, 8, 16, 8]", "8 16 64"),
        ("[fp32, bf16]", "fp32 bf16"),
        ("[1e-3, 1e-4]", "1e-4 1e-3"),
        ("{low: 0, high: 3}", "0 1 2 3"),
        ("{low: 8, high: 30, step: 8}", "8 16 24"),
        ("{low: 0.1, high: 0.3, step: 0.1}", "0.1 0.2 0.3"),
        ("{low: 16, high: 100, log: true}", "16 32 64 100"),
        ("{low: 16, high: 64, log: true}", "16 32 64"),
    ],
)
def test_lists_and_ranges(text, values):
    assert space(f"a: {text}")[0].values == values.split()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("bach: [1, 2]", "did you mean 'batch'"),
        ("a: 4", "two values or more"),
        ("a: {low: 4, high: 1}", "above its `low`"),
        ("a: {min: 1, max: 4}", "unknown key"),
        ("a: {low: 1}", "high' is missing"),
        ("a: {low: 0, high: 8, log: true}", "above zero"),
        ("a: {low: 0, high: 8, step: 0}", "`step`"),
        ("a: {low: 0, high: 1e12}", "over 100,000 values"),
        ("[a, b]", "a mapping"),
    ],
)
def test_a_bad_search_is_refused_by_name(text, words):
    with pytest.raises(InputError, match=f"w.yaml.*{re.escape(words)}"):
        space(text)


SAMPLE = "a: {low: 0.5, high: 16, step: 2}\nb: {low: 1, high: 64, log: true}\nbatch: [16, 32, x]"


@given(mutated_bytes(SAMPLE))
def test_a_mutated_search_is_read_or_refused(data):
    try:
        found = space(data.decode(errors="replace"))
    except InputError:
        return
    assert all(dimension.values for dimension in found)


@pytest.mark.parametrize("size", [2, 3, 6])
def test_a_single_point_where_two_settings_win_together_is_found(size):
    values = list(range(size))
    best = {"a": size - 1, "b": size // 2}
    _, result = searched({"a": values, "b": values}, {"a": 0, "b": 0}, lambda **s: 1 + (s == best))
    assert result["best_settings"] == best
    assert result["speedup"]["low"] < 2 < result["speedup"]["high"]
    assert [lever["verdict"] for lever in result["levers"]].count("accept") == 1


@pytest.mark.parametrize("name", SURFACES)
def test_a_third_of_the_grid_comes_within_three_percent_of_its_best(name):
    rates = search_rates(name, spread=0.01, campaigns=1)
    assert rates.near_best == 1
    assert rates.screening_runs <= rates.grid / 3


def test_the_largest_batch_that_fits_is_one_line():
    history, result = searched(
        {"batch": {"low": 1, "high": 4096}},
        {"batch": 8},
        lambda batch: batch if batch <= 700 else None,
        spread=0.002,
    )
    assert 690 <= result["best_settings"]["batch"] <= 700
    failed = [int(run.settings["batch"]) for run in screened_runs(history) if run.out_of_memory]
    assert failed == sorted(failed, reverse=True) and len(history.screenings) <= 25


def test_a_memory_bound_holds_only_where_it_was_met():
    def ran(batch, b, fits=True):
        return Screened({"batch": str(batch), "b": str(b)}, 1.5 if fits else None, None, not fits)

    runs = [ran(64, 1, fits=False), ran(64, 3, fits=False), ran(32, 3)]
    search = Search(space("batch: [16, 32, 64, 128]\nb: [1, 2, 3, 4]"), runs, {}, 0.02)
    assert [search.cannot_fit({"batch": "128", "b": b}) for b in "234"] == [True, True, False]
    assert not search.cannot_fit({"batch": "32", "b": "2"})


def test_a_point_that_harms_the_loss_is_no_finalist():
    setup, executor = search_campaign({"a": [0, 1, 2]}, {"a": 0}, lambda a: 1 + a)
    run = executor.run

    def harmful(name, configuration, profile):
        made = run(name, configuration, profile)
        factor = 2 if configuration.settings == {"a": "2"} else 1
        return replace(made, losses=[(seen, loss * factor) for seen, loss in made.losses])

    executor.run = harmful
    history = simulate_campaign(setup, executor).history
    assert [step.lever.settings for step in history.iterations] == [{"a": "1"}]
    assert "loss" in story.search_table(history).Problem[1]
    assert len(chart_spec(story.search_chart(history))["concat"]) == 1


def test_a_useless_search_seldom_claims_a_gain_however_lucky_its_best_point():
    assert useless_search_rate({"a": [0, 1, 2], "b": [0, 1, 2]}, 0.1, 150) <= 0.02


def test_a_search_that_finds_nothing_says_so():
    history, result = searched({"a": [0, 1, 2]}, {"a": 0}, lambda a: 1 - a / 10)
    assert (result["speedup"], result["best_settings"]) == (None, {"a": 0})
    assert "none of 2 screening runs" in conclusion(history)


def test_the_node_hours_leave_room_to_confirm_what_was_screened():
    history, result = searched(*SURFACES["A diagonal ridge"], max_node_hours=0.25)
    assert result["speedup"] and result["node_hours"] <= 0.25 and len(history.screenings) < 30


def test_a_kill_during_the_search_loses_and_repeats_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)

    def finish():
        surface = SURFACES["Workers and batch, with a memory limit"]
        setup, executor = search_campaign(*surface, search_runs=20)
        simulate_campaign(setup, executor, Ledger(tmp_path)).close()
        history = History(read_events(tmp_path))
        return executor.runs_made, history.screenings, result_fields(history, is_told=True)

    runs, *expected = finish()
    lines = (tmp_path / "ledger.jsonl").read_bytes().splitlines(keepends=True)
    for kept in (6, 7, 22, 23, 40, 47):
        (tmp_path / "ledger.jsonl").write_bytes(b"".join(lines[:kept]) + lines[kept][:30])
        done = len(History(read_events(tmp_path)).runs)
        made, *found = finish()
        assert (done + made, found) == (runs, expected)
