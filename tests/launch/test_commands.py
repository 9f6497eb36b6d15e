"""The commands and their reports, as a user runs them."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from leverbook import InputError, jobs
from leverbook.reports.charts import chart_spec
from leverbook.reports.launch import epoch_loss_chart, loss_chart, scaling_warnings, step_chart
from support import leverbook, read_result
from support.browser import open_report
from support.workloads import run_script, write_workload


@pytest.mark.slow
@pytest.mark.long
def test_a_failed_runs_report_shows_the_traceback_as_text(tmp_path, browser):
    workload = write_workload(tmp_path, "raise ValueError('<img src=x onerror=alert(1)>')")
    done = leverbook("launch", workload, "--out", "../run", cwd=workload.parent)
    result = read_result(tmp_path / "run")
    assert (done.returncode, result["state"], result["foms"]["step_time_s"]) == (1, "FAILED", None)
    assert "Traceback" not in done.stderr
    text = open_report(browser, tmp_path / "run/report.html").inner_text("body")
    assert (result["failure"]["blame"], result["cause"]) == ("workload", "script_error")
    assert 'train.py", line 1' in text
    assert "ValueError: <img src=x onerror=alert(1)>" in text


@pytest.mark.slow
@pytest.mark.long
def test_a_pattern_that_matches_nothing_is_a_bad_answer(tmp_path):
    workload = write_workload(
        tmp_path, "print('tps 5')", log_pattern=r"rate (?P<samples_per_s>\S+)"
    )
    done = leverbook("launch", workload, "--out", tmp_path / "run")
    assert (done.returncode, read_result(tmp_path / "run")["state"]) == (1, "COMPLETED")
    assert "`log_pattern` matched no line" in done.stderr


def test_a_dry_run_prints_the_script_and_a_refusal_leaves_nothing(tmp_path):
    (tmp_path / "site.yaml").write_text("partition: gpu")
    done = leverbook("launch", "--site", "site.yaml", "--dry-run", cwd=tmp_path)
    assert done.stdout.startswith("#!/bin/bash\n#SBATCH")
    assert "simulate.py --workers 0" in done.stdout
    (tmp_path / "site.yaml").write_text("partiton: gpu")
    done = leverbook("launch", "--site", "site.yaml", cwd=tmp_path)
    assert (done.returncode, "did you mean 'partition'" in done.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["site.yaml"]


@pytest.mark.slow
def test_a_real_hydragnn_log_gives_figures_and_a_convergence_chart(tmp_path, data):
    logs = [str(data / "hydragnn" / name) for name in ("2rank.stderr", "2rank.stdout")]
    run = run_script(tmp_path, command=["cat", *logs], samples_per_step=8)
    step_s = (1 / 33.08 + 1 / 40.06) / 2
    known = [value for value in run.foms.values() if value is not None]
    assert known == pytest.approx([step_s, 8 / step_s, 14 * step_s, 32.12419891])
    assert run.losses["samples"].tolist() == [112, 224, 336, 448]
    assert len(epoch_loss_chart(run.epoch_losses).data) == 8


def test_a_long_run_is_drawn_from_few_points():
    step = np.arange(1, 200_001)
    steps = pd.DataFrame({"rank": 0, "step": step, "seconds": 0.1, "phase": "timed"})
    for chart in step_chart(steps, 0.1), loss_chart(pd.DataFrame({"step": step, "loss": 1 / step})):
        assert max(map(len, chart_spec(chart)["datasets"].values())) == 1000


@pytest.mark.slow
@pytest.mark.long
def test_scaling_reports_efficiency_and_the_size_that_failed(tmp_path, browser):
    script = """
        import os
        ranks = int(os.environ["WORLD_SIZE"])
        assert ranks < 4
        for step in range(20):
            print(step, 0.75 + 0.25 * ranks)
    """
    pattern = r"^(?P<step>\d+) (?P<step_time_s>\S+)"
    workload = write_workload(tmp_path, script, log_pattern=pattern, samples_per_step=10)
    done = leverbook("scaling", workload, "--nodes", "2,1,4", "--out", tmp_path / "out")
    points = read_result(tmp_path / "out")["points"]
    assert [(p["nodes"], p["samples_per_s"], p["efficiency"]) for p in points] == [
        (1, 10, 1),
        (2, 16, 0.8),
        (4, None, None),
    ]
    assert (done.returncode, "Weak scaling: 80% efficiency at 2 nodes" in done.stdout) == (1, True)
    assert open_report(browser, tmp_path / "out/report.html").locator(".lb-chart").count() == 2


@pytest.mark.parametrize(
    ("samples", "divide", "kind"),
    [
        ("{batch}", None, "weak"),
        ("{batch}", "batch", "strong"),
        ("{batch}/{ranks}", None, "strong"),
    ],
)
def test_scaling_is_named_by_the_work_that_a_step_does(samples, divide, kind):
    workload = jobs.Workload("x", settings={"batch": "12"}, samples_per_step=samples)
    runs = [
        SimpleNamespace(
            manifest=SimpleNamespace(workload=size),
            world_size=size.ranks,
            samples_per_step=size.amount("samples_per_step") * size.ranks,
            state="COMPLETED",
            failure=None,
            foms={},
        )
        for size in jobs.scaled_workloads(workload, jobs.load_site(None), [2, 4, 8], divide)
    ]
    assert jobs.scaling_kind(jobs.scaling_table(runs)) == kind


@pytest.mark.parametrize(
    ("nodes", "divide", "words"),
    [([0], None, "1 or more"), ([1, 5], "batch", "divide evenly"), ([1], "bacth", "mean 'batch'")],
)
def test_an_impossible_study_is_refused_before_any_run(nodes, divide, words):
    workload = jobs.Workload("x", settings={"batch": "12"}, samples_per_step="{batch}")
    with pytest.raises(InputError, match=words):
        jobs.scaled_workloads(workload, jobs.load_site(None), nodes, divide)


def test_a_job_that_does_not_grow_with_its_nodes_has_no_efficiency():
    runs = [
        SimpleNamespace(
            manifest=SimpleNamespace(workload=SimpleNamespace(nodes=nodes)),
            world_size=8,
            samples_per_step=64,
            state="COMPLETED",
            failure=None,
            foms={"samples_per_s": 100},
        )
        for nodes in (1, 2)
    ]
    points = jobs.scaling_table(runs)
    assert points["efficiency"].isna().tolist() == [False, True]
    assert "2 nodes had 8 ranks" in scaling_warnings(points)[0]
    typed = jobs.workload_from_command("torchrun --nproc-per-node 8 train.py")
    with pytest.raises(InputError, match="on one node, however many"):
        jobs.scaled_workloads(typed, jobs.load_site(None), [1, 2])


@pytest.mark.slow
@pytest.mark.long
def test_init_copies_out_and_never_overwrites(tmp_path):
    assert leverbook("init", tmp_path).returncode == 0
    assert jobs.load_site(tmp_path / "site.yaml").scheduler == "local"
    edited = [tmp_path / "notebooks/launch.ipynb", tmp_path / "site.yaml"]
    for path in edited:
        path.write_text("mine")
    (lost := tmp_path / "parameters/workloads/ddp/train.py").unlink()
    done = leverbook("init", tmp_path)
    assert [path.read_text() for path in edited] == ["mine", "mine"]
    assert lost.exists()
    assert f"Kept your {edited[0]}" in done.stdout
    assert leverbook("init", edited[1]).returncode == 2
