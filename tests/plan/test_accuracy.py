"""Held-out folds of each target. The benchmarks plan_accuracy and plan_defaults score them all.

A goal that is missed is an expected failure at the goal's own figure.
"""

import sys

import pandas as pd
import pytest

from leverbook import project
from leverbook.planning import calibrate, load_anchors
from leverbook.planning.layouts import Layout
from leverbook.planning.search import Search
from support import ROOT
from support.plans import job_of

pytestmark = pytest.mark.slow

missed = pytest.mark.xfail(strict=True, raises=AssertionError, reason="docs/plan-accuracy.md")


@pytest.fixture(scope="module")
def measured(data):
    return pd.read_csv(data / "training-runs" / "measured.csv")


def held_out(rows, query):
    unseen = rows.query(query)
    return unseen, project(unseen.loc[:, "layers":"microbatches"], rows.drop(unseen.index))


def error(projected, actual):
    assert projected[actual.notna()].notna().all()
    return (projected / actual - 1).abs().dropna()


@pytest.mark.parametrize("study", ["korthikanti2022", "llm_foundry", "torchtitan"])
def test_unanchored_step_time(measured, study):
    rows = measured[measured.group == study]
    assert error(project(rows).step_time_s, rows.step_time_s).median() <= 0.12


@pytest.fixture(scope="module")
def aleph_alpha(measured):
    rows = measured.query("group == 'aleph_alpha' and kernel in ['flash2', 'flash2+rms']")
    rows = rows[rows.status != "failed"]
    return {fold: held_out(rows, fold) for fold in ("gpus == 64", "layers == 60")}


@pytest.mark.parametrize("fold", ["gpus == 64", "layers == 60"])
def test_anchored_step_time_and_fit(aleph_alpha, fold):
    unseen, projected = aleph_alpha[fold]
    failed = unseen.status == "oom"
    assert error(projected.step_time_s, unseen.step_time_s).median() <= 0.05
    assert (projected.fits != failed).mean() >= 0.92
    assert projected.fits[failed].mean() <= 0.03


@pytest.mark.parametrize("fold", ["gpus == 64", pytest.param("layers == 60", marks=missed)])
def test_nine_in_ten_anchored_step_times_are_within_15_per_cent(aleph_alpha, fold):
    unseen, projected = aleph_alpha[fold]
    assert error(projected.step_time_s, unseen.step_time_s).quantile(0.9) <= 0.15


@pytest.mark.parametrize(
    ("study", "held"),
    [
        pytest.param("maxtext_mi355x", "mbs", marks=pytest.mark.long),
        pytest.param("primus_validation", "gpus", marks=pytest.mark.long),
        pytest.param("megatron_bridge", "model", marks=[missed, pytest.mark.long]),
        pytest.param("moe_model_zoo", "pp", marks=[missed, pytest.mark.long]),
    ],
)
def test_experts_and_amd_anchored_and_left_out_of_the_defaults(data, monkeypatch, study, held):
    monkeypatch.setattr(sys, "path", [str(ROOT / "benchmarks"), *sys.path])
    from bench_plan_defaults import blind_errors, read_runs

    query = "gpus > 0" if study == "primus_validation" else "experts > 0"
    assert blind_errors(read_runs(), study, query, held, "group").median() <= 0.08


def test_more_padding_of_experts_than_any_anchor_had_is_foreseen(data, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "benchmarks"), *sys.path])
    from bench_plan_accuracy import read_runs

    rows = read_runs().query("group == 'maxtext_mi355x' and status == 'ok'")
    unseen = rows[rows.capacity_factor > 1.5]
    projected = project(unseen, rows.drop(unseen.index))
    assert error(projected.step_time_s, unseen.step_time_s).median() <= 0.08


def test_anchored_step_time_under_fsdp(measured):
    unseen, projected = held_out(measured[measured.group == "llm_foundry"], "hidden == 5120")
    assert error(projected.step_time_s, unseen.step_time_s).median() <= 0.07


def test_anchored_step_time_and_memory_at_another_gpu_count(measured):
    rows = measured.query("group == 'ultrascale' and pp == 1")
    unseen, projected = held_out(rows, "gpus == 32")
    assert error(projected.memory_gb, unseen.peak_mem_gb).median() <= 0.05
    unseen, projected = held_out(rows.query("tp <= 8 and gpus <= 128"), "gpus == 32")
    assert error(projected.step_time_s, unseen.step_time_s).median() <= 0.10


def test_every_published_row_gets_a_figure_or_a_reason(measured):
    projected = project(measured)
    assert ((projected.step_time_s > 0) | (projected.note != "")).all()
    assert projected.step_time_s[measured.step_time_s.notna()].notna().mean() > 0.99


def test_a_plan_and_project_agree_where_the_anchors_need_two_fits(tmp_path):
    """The anchors are synthetic: pipelines of any depth run five times as fast as modelled."""
    job = job_of(gpus=8, seq_len=2048, global_batch=128)
    layouts = [Layout(pp=p, tp=t, mbs=m) for p in (1, 2) for t in (1, 2, 4) for m in (1, 2, 4, 8)]
    rows = Search(job, calibrate(job, None), tmp_path / "trials.jsonl").simulate(layouts)
    rows["step_time_s"] /= 1 + 4 * (rows.pp > 1)
    rows.to_csv(tmp_path / "runs.csv", index=False)
    calibration = calibrate(job, load_anchors([str(tmp_path / "runs.csv")], job)[0])
    assert len(calibration.by_kind) == 2
    pins = ["pp=1,2", "tp=2", "cp=1", "mbs=2", "schedule=1f1b", "recompute=none"]
    planned = Search(job, calibration, tmp_path / "trials.jsonl", pins).first_pass()
    projected = project(job.rows(planned), rows)
    for figure in ("step_time_s", "memory_high_gb"):
        assert projected[figure].tolist() == pytest.approx(planned[figure].tolist(), rel=1e-3)
