"""Logging a campaign to the real MLflow."""

from dataclasses import replace

import pytest

from leverbook import InputError
from leverbook.files import write_json
from leverbook.loop import Budget, check_mlflow, conclusion, log_to_mlflow, result_fields
from leverbook.loop.history import History
from leverbook.loop.ledger import Ledger
from leverbook.loop.simulation import SAMPLE, sample_executor, simulate_campaign


@pytest.fixture
def campaign(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    pytest.importorskip("mlflow")
    setup = replace(SAMPLE, budget=Budget(max_iterations=2))
    done = simulate_campaign(setup, sample_executor(History()), Ledger(tmp_path))
    done.close()
    result = {"format": 1, "summary": conclusion(done.history)}
    result |= result_fields(done.history, is_told=True) | {"winner": "winner/run.sh"}
    write_json(tmp_path / "result.json", result)
    (tmp_path / "winner").mkdir()
    (tmp_path / "winner" / "run.sh").touch()
    return result


@pytest.mark.slow
@pytest.mark.long
def test_a_campaign_is_logged_once_however_often_it_is_told(campaign, tmp_path):
    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    said = log_to_mlflow(tmp_path, uri)
    assert said.startswith("Logged") and log_to_mlflow(tmp_path, uri) == said
    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("leverbook").experiment_id])
    by_name = {run.info.run_name: run for run in runs}
    parent, lever = by_name[tmp_path.name], by_name["workers_8"]
    assert len(runs) == 3 and lever.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert parent.data.metrics["speedup"] == campaign["speedup"]["estimate"]
    assert (parent.data.tags["setting.workers"], lever.data.tags["verdict"]) == ("8", "accept")
    assert client.list_artifacts(parent.info.run_id, "winner")[0].path == "winner/run.sh"


@pytest.mark.slow
def test_a_store_that_fails_costs_no_result(campaign, tmp_path):
    said = log_to_mlflow(tmp_path, "no-such-store://me:planted-secret@store")
    assert said.startswith("Nothing was logged") and "planted-secret" not in said


def test_without_the_package_it_is_refused_before_any_run(monkeypatch):
    monkeypatch.setattr("leverbook.loop.tracking.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"leverbook\[mlflow\]"):
        check_mlflow("sqlite:///mlflow.db")
