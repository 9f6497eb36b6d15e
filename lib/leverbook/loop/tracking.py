"""Log a campaign's results to MLflow: one run for the campaign, and one below it for each lever."""

from __future__ import annotations

import hashlib
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from leverbook.errors import InputError
from leverbook.files import read_stored
from leverbook.redaction import hide, learn_secrets

EXPERIMENT = "leverbook"
_ARTIFACTS = ("report.html", "result.json", "foms.csv", "learned.yaml")


def check_mlflow(uri: str | None) -> None:
    """Refuse, before any run is made, an MLflow address that nothing here could log to."""
    learn_secrets(uri or "")
    if uri and not find_spec("mlflow"):
        raise InputError(
            "--mlflow needs MLflow; install it with `pip install 'leverbook[mlflow]'`."
        )


def log_to_mlflow(folder: Path, uri: str) -> str:
    """Log the campaign in `folder`, over what was logged of it before. Return what happened."""
    check_mlflow(uri)
    try:
        run_id = _log(folder, uri)
    # The client raises whatever its store does, and the campaign's own results are safe.
    except Exception as error:
        reason = hide(" ".join(str(error).split()))[:300]
        return f"Nothing was logged to MLflow ({reason}); run story.ipynb with `mlflow` again."
    return f"Logged to MLflow as run {run_id}."


def _log(folder: Path, uri: str) -> str:
    from mlflow import MlflowClient

    result, client = read_stored(folder / "result.json"), MlflowClient(uri)
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
    known = client.get_experiment_by_name(name)
    experiment = known.experiment_id if known else client.create_experiment(name)
    with (folder / "ledger.jsonl").open("rb") as ledger:
        campaign = hashlib.sha256(bytes(folder) + ledger.readline()).hexdigest()[:16]

    def log(title: str, key: str, tags: dict[str, Any], figures: dict[str, Any]) -> str:
        earlier = client.search_runs([experiment], f"tags.leverbook_key = '{campaign}{key}'")
        run = earlier[0] if earlier else client.create_run(experiment, run_name=title)
        run_id: str = run.info.run_id
        # Tags and not parameters, which could not change when the campaign is extended.
        for tag, value in {"leverbook_key": f"{campaign}{key}", **tags}.items():
            client.set_tag(run_id, tag, str(value))
        for figure, value in figures.items():
            if value is not None:
                client.log_metric(run_id, figure, value)
        client.set_terminated(run_id)
        return run_id

    tags = {"summary": result["summary"], "accepted": ", ".join(result["accepted"])}
    tags |= {f"setting.{key}": value for key, value in result["best_settings"].items()}
    figures = _speedup(result) | {"node_hours": result["node_hours"]}
    parent = log(folder.name, "", tags | {"state": result["state"]}, figures)
    for lever in (one for one in result["levers"] if "iteration" in one):
        tags = {
            "mlflow.parentRunId": parent,
            "verdict": lever["verdict"],
            "reason": lever["reason"],
        }
        figures = _speedup(lever) | {"predicted_speedup": lever["predicted_speedup"]}
        log(lever["id"], f"-{lever['iteration']}", tags, figures)
    for path in (folder / name for name in _ARTIFACTS):
        if path.exists():
            client.log_artifact(parent, str(path))
    if result["winner"]:
        client.log_artifacts(parent, str(folder / "winner"), "winner")
    return parent


def _speedup(record: dict[str, Any]) -> dict[str, float | None]:
    ratios = record["speedup"] or {}
    names = {"speedup": "estimate", "speedup_low": "low", "speedup_high": "high"}
    return {name: ratios.get(key) for name, key in names.items()}
