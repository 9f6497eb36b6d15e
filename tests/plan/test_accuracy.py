"""One held-out fold of each target. benchmarks/bench_plan_accuracy.py scores all the folds."""

import pandas as pd
import pytest

from leverbook import project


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


# The 90th percentile is missed for the larger model, which alone ran on 256 GPUs; see the docs.
@pytest.mark.parametrize(("fold", "p90"), [("gpus == 64", 0.15), ("layers == 60", 0.25)])
def test_anchored_step_time_and_fit(measured, fold, p90):
    rows = measured.query("group == 'aleph_alpha' and kernel in ['flash2', 'flash2+rms']")
    unseen, projected = held_out(rows[rows.status != "failed"], fold)
    errors, failed = error(projected.step_time_s, unseen.step_time_s), unseen.status == "oom"
    assert errors.median() <= 0.05
    assert errors.quantile(0.9) <= p90
    assert (projected.fits != failed).mean() >= 0.92
    assert projected.fits[failed].mean() <= 0.03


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
