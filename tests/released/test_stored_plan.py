"""A plan that the first release wrote still opens, and planning again keeps its trials."""

import shutil
from pathlib import Path

import pytest

from leverbook import project
from leverbook.loop.levers import read_catalog
from leverbook.planning import load_model
from support import leverbook, read_result

V1 = Path(__file__).parent / "v1"


@pytest.fixture
def plan(tmp_path):
    return shutil.copytree(V1 / "plan", tmp_path / "plan")


def test_its_model_layouts_and_levers_are_read(plan):
    import pandas as pd

    then = read_result(plan)
    for name in ("model.yaml", "export/model.json"):
        assert load_model(str(plan / name)).shape.parameters == then["parameters"]
    assert project(pd.DataFrame(then["layouts"])).fits.all()
    (lever,) = read_catalog(plan / "export" / "levers.yaml")
    assert "--pipeline-model-parallel-size 2" in lever.env["MEGATRON_FLAGS"]


@pytest.mark.slow
@pytest.mark.long
def test_the_released_notebook_plans_again_in_it_and_keeps_its_trials(plan):
    earlier = (plan / "trials.jsonl").read_text()
    done = leverbook(
        *("plan", plan / "model.yaml", "--gpu", "MI300X", "--global-batch", 32, "--out", plan),
        *("--pin", "pp=2,tp=1,schedule=1f1b", "--notebooks", V1 / "notebooks"),
    )
    assert done.returncode == 0, done.stderr
    assert (plan / "trials.jsonl").read_text().startswith(earlier)
    assert read_result(plan)["layouts"][0]["pp"] == 2
