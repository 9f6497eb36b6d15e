"""What users stored with the first release still opens, and their copies of its notebooks run.

`v1/folders` was written by that release, on synthetic input. Its paths were changed to /project,
and the large files that nothing reads were left out.
"""

import shutil
import sys
from pathlib import Path

import pytest

from leverbook.hardware.partitions import Sweep, compare_modes
from leverbook.jobs import example_workload, load_workload, read_run
from leverbook.reports import history
from support import leverbook, read_result

V1 = Path(__file__).parent / "v1"


@pytest.fixture
def project(tmp_path):
    home = shutil.copytree(V1 / "folders", tmp_path / "project")
    for path in home.rglob("*.json"):
        path.write_text(path.read_text().replace("/project", str(home)))
    return home


def test_a_run_gives_the_figures_that_it_gave_then(project):
    run, then = read_run(project / "run"), read_result(project / "run")
    assert (run.state, run.job_id) == ("COMPLETED", then["job_id"])
    for name in ("step_time_s", "samples_per_s"):
        assert run.foms[name] == pytest.approx(then["foms"][name])
    assert load_workload(project / "job" / "workload.yaml").settings["batch"] == "16"


def test_a_sweep_gives_the_figures_that_it_gave_then(project):
    modes = compare_modes(Sweep.load(project / "sweep"), 0.95).modes
    then = read_result(project / "sweep")["modes"]
    assert modes["throughput"].tolist() == pytest.approx([mode["throughput"] for mode in then])


def test_history_lists_them(project):
    table = history.read_history(project).set_index("folder")
    assert table["stage"].to_dict() == {"analysis": "analyze", "run": "launch", "sweep": "sweep"}
    assert table["command"]["run"].endswith("simulate.py --workers 0 --batch 16")


@pytest.mark.slow
def test_an_analysis_is_verified_again(project):
    from leverbook.stage import find_notebook, run_notebook

    folder = project / "analysis"
    then = read_result(folder)
    run_notebook(find_notebook("verify"), folder / "verify.ipynb", {"out": str(folder)})
    now = read_result(folder)
    assert now["diagnosis"] == then["diagnosis"] == "dataloader"
    assert (now["claims"][0]["verdict"], now["ranks"]) == ("verified", then["ranks"])


LONG = pytest.mark.long


@LONG
def test_run_verifies_with_a_copy_of_the_released_analyze_notebook(project):
    pytest.importorskip("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = ["--steps=8", *torchrun, example_workload("ddp").with_name("train.py")]
    done = leverbook("run", "--notebooks", V1 / "notebooks", "--out=new", *command, cwd=project)
    assert done.returncode == 0, done.stderr
    assert read_result(project / "new")["claims"][0]["verdict"] == "verified"


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "analyze",
        "compare traces traces",
        "launch job/workload.yaml",
        "plan",
        "optimize --max-iterations 1",
        pytest.param("analyze run", marks=LONG),
        pytest.param("scaling", marks=LONG),
        pytest.param("fingerprint", marks=LONG),
        pytest.param("sweep --modes SPX,DPX --repeats 2", marks=LONG),
    ],
)
@pytest.mark.long_after_first
def test_a_copy_of_a_released_notebook_runs(project, arguments):
    done = leverbook(*arguments.split(), "--notebooks", V1 / "notebooks", "--out=new", cwd=project)
    assert done.returncode == 0, done.stderr
    assert read_result(project / "new")["summary"] in done.stdout
    assert "lb-headline" in (project / "new" / "report.html").read_text().partition("<main>")[2]
