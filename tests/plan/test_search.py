import itertools
import json

import pandas as pd
import pytest

from leverbook import InputError, project
from leverbook.planning import search as search_module
from leverbook.planning.layouts import AXES, Layout
from leverbook.planning.tables import complete
from leverbook.reports.plan import schedule_chart, timeline_chart
from support.plans import job_of, search_of

pytestmark = pytest.mark.slow


def test_the_first_pass_holds_exactly_the_legal_layouts(tmp_path):
    axes = {"tp": [1, 2, 3], "pp": [1, 2, 4], "cp": [1, 4], "ep": [1, 4], "mbs": [1, 4]}
    axes |= {"schedule": ["1f1b", "interleaved", "zbv"], "vpp": [1, 2], "sp": [False, True]}
    axes |= {"recompute": ["none", "full"], "zero": [1], "last_layers": [0], "fused_loss": [True]}
    job = job_of("mixtral-8x7b", gpus=16, global_batch=8)
    pins = [f"{axis}={','.join(map(str, values))}" for axis, values in axes.items()]
    found = search_of(tmp_path, job, pins=pins).first_pass()
    every = pd.DataFrame(itertools.product(*axes.values()), columns=list(axes))
    legal = every[complete(every.assign(**job.columns)).problem == ""]
    assert 50 < len(legal) < len(every)
    assert sorted(found[list(axes)].to_numpy().tolist()) == sorted(legal.to_numpy().tolist())


def test_finalists_fit_within_the_margin_and_project_agrees(tmp_path):
    search = search_of(tmp_path, memory_margin=0.8)
    layouts = search.first_pass()
    assert not layouts.duplicated(list(AXES)).any()
    assert 0 < layouts.fits.sum() < len(layouts)
    ranked = search.simulate(search.finalists(layouts, 3))
    assert ranked.step_time_s.is_monotonic_increasing
    assert (ranked.memory_high_gb <= 0.2 * 192).all()
    projected = project(ranked)
    assert list(projected.memory_gb) == pytest.approx(list(ranked.memory_gb))
    assert projected.step_time_s[0] == pytest.approx(ranked.step_time_s[0], rel=0.03)
    assert search.memory_by_stage(ranked.iloc[0]).total.max() == pytest.approx(ranked.memory_gb[0])


@pytest.mark.parametrize(
    ("pins", "cause"),
    [
        (["tp=3"], "with tp=3 is legal .* must divide the GPUs"),
        (["ep=2"], "1 for a dense model"),
        (["mbs=5"], "must divide the global batch"),
        (["pp=1", "schedule=zbv"], "needs pp above 1"),
        (["pp=2", "schedule=zbv", "recompute=full"], "cannot recompute"),
        (["pp=2", "schedule=zb1p", "recompute=selective"], "cannot recompute"),
        (["pp=2", "zero=3"], "FSDP needs pp = 1"),
        (["tp=2", "dp=8"], "dp must be the GPUs"),
        (["tpp=2"], "did you mean 'tp'"),
        (["2"], "not AXIS=VALUE"),
        (["tp="], "whole number"),
        (["tp=0"], "from 1 to"),
        (["recompute=half"], "full:N"),
    ],
)
def test_an_illegal_pin_is_refused_with_its_rule(tmp_path, pins, cause):
    with pytest.raises(InputError, match=cause):
        search_of(tmp_path, pins=pins).first_pass()


def test_pins_survive_being_split_at_their_commas(tmp_path):
    assert search_of(tmp_path, pins=["TP = 1", "2", "sp=true"]).pins == {"tp": [1, 2], "sp": [True]}


def test_a_search_resumes_after_a_torn_line_and_only_for_the_same_job(tmp_path, monkeypatch):
    first, second = Layout(pp=2), Layout(pp=4)
    expected = search_of(tmp_path).simulate([first, second])
    history = tmp_path / "trials.jsonl"
    history.write_text(history.read_text()[:-40])
    simulated, real = [], search_module.simulated_parts
    monkeypatch.setattr(
        search_module, "simulated_parts", lambda row, k: simulated.append(row.pp[0]) or real(row, k)
    )
    pd.testing.assert_frame_equal(search_of(tmp_path).simulate([first, second]), expected)
    assert simulated == [4]
    assert search_of(tmp_path).resumed == 2
    assert search_of(tmp_path, job_of(gpu="H100")).resumed == 0
    history.write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="later release"):
        search_of(tmp_path)


def test_sp_is_left_off_where_tp_does_not_divide_the_sequence(tmp_path):
    layouts = search_of(tmp_path, job_of(seq_len=1023), pins=["tp=2", "pp=1"]).first_pass()
    assert len(layouts)
    assert not layouts.sp.any()


def test_charts_say_that_a_step_is_shortened_and_how_many_chunks_interleave(tmp_path):
    search = search_of(tmp_path, job_of(seq_len=2048, global_batch=256))
    row = search.simulate([Layout(pp=2, vpp=4, schedule="interleaved")]).iloc[0]
    assert "shortened from 64 micro-batches to 8" in timeline_chart(search.timeline(row)).title
    assert "interleaved ×4" in schedule_chart(search.schedules(row)).to_json(ensure_ascii=False)


def test_a_layouts_name_says_what_its_numbers_count(tmp_path):
    (name,) = search_of(tmp_path).simulate([Layout(pp=2, recompute="full:3", last_layers=1)]).layout
    assert "recompute 3 layers of each stage" in name
    assert name.endswith("1 layer in the last stage")
