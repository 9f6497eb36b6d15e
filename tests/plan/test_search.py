import itertools
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from leverbook import InputError, project
from leverbook.loop.levers import read_catalog
from leverbook.planning import megatron, write_exports
from leverbook.planning import search as search_module
from leverbook.planning.exports import megatron_flags, primus_overrides
from leverbook.planning.layouts import AXES, Layout
from leverbook.planning.search import layout_of
from leverbook.planning.tables import complete
from leverbook.reports.plan import schedule_chart, timeline_chart
from support.plans import job_of, search_of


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


@pytest.mark.parametrize(
    "layout",
    [
        Layout(tp=2, sp=True, cp=2, zero=3, recompute="full", fused_loss=True, mbs=2),
        Layout(ep=16, zero=3, recompute="selective"),
        Layout(pp=4, vpp=2, schedule="interleaved", ep=4, recompute="full:3", zero=0),
        Layout(pp=4, first_layers=7, last_layers=5),
        Layout(pp=2, vpp=2, schedule="v-half"),
        Layout(pp=2, vpp=2, schedule="v-half", first_layers=9, last_layers=5),
    ],
)
def test_exports_read_back_as_the_same_layout(tmp_path, layout):
    job = job_of("mixtral-8x7b", gpus=16, global_batch=64, precision="fp8")
    row = search_of(tmp_path, job).simulate([layout]).iloc[0]
    assert layout_of(row) == layout
    words = megatron_flags(job, row)
    assert (words is None) == (layout.schedule == "v-half")
    for values in filter(None, [primus_overrides(job, row), megatron.flag_values(words or [])]):
        arguments = megatron.Arguments(values, "exported")
        assert megatron.read_layout(arguments) == layout
        assert megatron.read_precision(arguments) == "fp8"


def test_sp_is_left_off_where_tp_does_not_divide_the_sequence(tmp_path):
    layouts = search_of(tmp_path, job_of(seq_len=1023), pins=["tp=2", "pp=1"]).first_pass()
    assert len(layouts)
    assert not layouts.sp.any()


def test_exports_meet_what_megatron_and_primus_assert(tmp_path):
    search = search_of(tmp_path, job_of("qwen3-30b-a3b", gpus=16))

    def exported(layout):
        ranked = search.simulate([layout])
        texts = write_exports(search.job, ranked, tmp_path)
        (lever,) = read_catalog(tmp_path / "levers.yaml")
        return primus_overrides(search.job, ranked.iloc[0]), lever.env, texts["megatron.txt"]

    settings, env, flags = exported(Layout(ep=16, zero=3))
    assert (settings["moe_router_dtype"], settings["moe_shared_expert_overlap"]) == ("fp32", False)
    assert env["CUDA_DEVICE_MAX_CONNECTIONS"] != "1"
    assert "CUDA_DEVICE_MAX_CONNECTIONS" in flags
    settings, env, _ = exported(Layout(cp=2, pp=2, vpp=2, schedule="zbv", last_layers=9))
    assert env["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    assert settings["num_layers_per_virtual_pipeline_stage"] is None
    # The V ends on the first stage, which takes the first and the third entry.
    chunks = settings["pipeline_model_parallel_layout"].split("|")
    assert [chunk.count("t") for chunk in chunks] == [13, 13, 9, 13]


def test_the_optimizer_reads_the_catalog_and_each_layout_replaces_the_last(tmp_path):
    search = search_of(tmp_path)
    unrunnable = Layout(pp=2, schedule="zb2p")
    ranked = search.simulate([Layout(tp=2), Layout(pp=4, last_layers=5), unrunnable])
    write_exports(search.job, ranked, tmp_path)
    levers = read_catalog(tmp_path / "levers.yaml")
    assert len(levers) == 2
    assert levers[0].replaces(levers[1])
    ends = "--decoder-first-pipeline-num-layers 9 --decoder-last-pipeline-num-layers 5"
    assert any(ends in lever.env["MEGATRON_FLAGS"] for lever in levers)


def test_exports_survive_the_parsers_of_megatron_and_primus(tmp_path, monkeypatch):
    search = search_of(tmp_path, job_of("qwen3-30b-a3b", gpus=32))
    layout = Layout(pp=2, vpp=2, schedule="interleaved", ep=16, last_layers=9, fused_loss=True)
    write_exports(search.job, search.simulate([layout]), tmp_path)
    (lever,) = read_catalog(tmp_path / "levers.yaml")
    assert "--cross-entropy-fusion-impl native" in lever.env["MEGATRON_FLAGS"]
    # Primus' launcher joins its arguments and evaluates them.
    script = 'set -- $PRIMUS_OVERRIDES; CMD="echo $*"; eval "$CMD"'
    done = subprocess.run(["/bin/sh", "-c", script], env=lever.env, capture_output=True, text=True)
    values = megatron.flag_values(done.stdout.split())
    assert values["pipeline_model_parallel_layout"].count("|") == 3
    assert "\\" not in done.stdout and "None" not in values.values()
    assert int(values["turbo_deepep_num_cu"]) <= 32
    # Only a file can turn off what the user's experiment turns on.
    theirs = "{fp8: hybrid, recompute_granularity: full, decoder_last_pipeline_num_layers: 4}"
    (tmp_path / "mine.yaml").write_text(f"modules: {{pre_trainer: {{overrides: {theirs}}}}}")
    monkeypatch.setenv("PRIMUS_EXPERIMENT", str(tmp_path / "mine.yaml"))
    merged = megatron.read_yaml_arguments(Path(lever.env["PRIMUS_CONFIG"]))
    assert megatron.read_precision(merged) == "bf16"
    assert megatron.read_layout(merged) == replace(layout, first_layers=13)


def test_charts_say_that_a_step_is_shortened_and_how_many_chunks_interleave(tmp_path):
    search = search_of(tmp_path, job_of(seq_len=2048, global_batch=256))
    row = search.simulate([Layout(pp=2, vpp=4, schedule="interleaved")]).iloc[0]
    assert "shortened from 64 micro-batches to 8" in timeline_chart(search.timeline(row)).title
    assert "interleaved ×4" in schedule_chart(search.schedules(row)).to_json(ensure_ascii=False)
