"""The cases in `reported/telemetry`, judged by their own checks."""

import json
import re

import pandas as pd
import pytest

from leverbook.telemetry import gpu_usage, measure_energy, read_telemetry
from support import SHARED_DATA, leverbook, read_result
from support.telemetry import judged, read_again

CASES = sorted((SHARED_DATA / "reported" / "telemetry").glob("*/case.json"))
each_case = pytest.mark.parametrize("case", CASES, ids=lambda path: path.parent.name)


def found(check, result):
    if "field" in check:
        section, name = check["field"].split(".")
        return result[section][name]
    where = check.get("where", {}).items()
    rows = [r for r in result[check["rows"]] if all(re.search(p, r[key]) for key, p in where)]
    if check["take"] == "count":
        return len(rows)
    return {"sum": sum, "max": max}[check["take"]](row[check["column"]] for row in rows)


def assert_right(case, result):
    """Insist on the first list of checks: the right figure, where a refusal would pass too."""
    for check in json.loads(case.read_text())["passes_if_any"][0]:
        value = found(check, result)
        if "near" in check:
            assert value == pytest.approx(check["near"], rel=check["within"]), check
        else:
            assert check.get("min", check.get("is")) <= value, check
            assert value <= check.get("max", check.get("is", value)), check


def arguments_of(case):
    return [word.format(case=case.parent) for word in json.loads(case.read_text())["run"]]


@each_case
def test_a_reported_case_has_the_right_figures(case):
    _, _, source, *settings = arguments_of(case)
    telemetry = read_telemetry(source)
    energy = measure_energy(telemetry, float(settings[1].split("=")[1]) if settings else None)
    gpus = gpu_usage(telemetry).to_dict("records")
    assert_right(case, {"foms": energy.foms, "claims": judged(telemetry), "tables/gpus.csv": gpus})
    assert read_again(telemetry).energy_j == pytest.approx(energy.energy_j, rel=0.002)


@pytest.mark.long
@each_case
def test_a_reported_case_through_the_command_line(case, tmp_path):
    done = leverbook(*arguments_of(case), "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    gpus = pd.read_csv(tmp_path / "tables" / "gpus.csv").to_dict("records")
    assert_right(case, read_result(tmp_path) | {"tables/gpus.csv": gpus})
