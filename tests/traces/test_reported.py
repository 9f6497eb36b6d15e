"""Situations that users of other tools have reported, each with its right answer."""

import json
import re
import subprocess
import sys
from functools import reduce

import pandas as pd
import pytest

from leverbook import diagnosis, recheck, traces
from leverbook.files import plain
from support import SHARED_DATA

NAMES = sorted(path.parent.name for path in SHARED_DATA.glob("reported/trace/*/case.json"))
NO_MODEL = pytest.mark.xfail(
    reason="It expects `healthy` of a trace in which no kernel has a model.", strict=True
)
CASES = [
    pytest.param(name, marks=[NO_MODEL] * (name == "zero_length_kernel"))
    for name in NAMES or ["absent"]
]


def holds(check, result, table):
    if "refusal" in check:
        return False
    if "warning" in check:
        return any(re.search(check["warning"], text, re.I) for text in result["warnings"])
    if "field" in check:
        keys = [int(key) if key.isdecimal() else key for key in check["field"].split(".")]
        value = reduce(lambda part, key: part[key], keys, result)
    else:
        rows = result["claims"] if check["rows"] == "claims" else table(check["rows"])
        for column, pattern in check["where"].items():
            rows = [row for row in rows if re.search(pattern, str(row.get(column)), re.I)]
        cells = [row.get(check.get("column")) for row in rows]
        take = {"count": len, "sum": sum, "first": lambda cells: cells[0] if cells else "absent"}
        value = take[check["take"]](cells)
    if value is None and check.get("or_null"):
        return True
    if "is" in check:
        return value == check["is"]
    if "near" in check:
        return value == pytest.approx(check["near"], rel=check["within"])
    if "matches" in check or "does_not_match" in check:
        found = re.search(check.get("matches") or check["does_not_match"], value, re.I)
        return value != "absent" and bool(found) == ("matches" in check)
    return check.get("min", value) <= value <= check.get("max", value)


def load_case(data, name):
    folder = data / "reported" / "trace" / name
    case = json.loads((folder / "case.json").read_text())
    return case, case["run"][1].format(case=folder)


def assert_right(case, result, table):
    outcomes = [[holds(c, result, table) for c in checks] for checks in case["passes_if_any"]]
    assert any(map(all, outcomes)), f"{case['right']} The checks gave {outcomes}."


def analyzed(path):
    """Return the result and the tables, as the two notebooks make them."""
    recording = traces.read_recording(path)
    matched = traces.match_collectives(recording)
    claims = diagnosis.trace_claims(recording, matched, replay=False)
    advice = diagnosis.advise(diagnosis.WhatIf(recording, matched))
    result = plain(
        diagnosis.analysis_result(diagnosis.find_inputs(path, None), recording, claims, advice)
    )
    again = recheck.rederive(result["basis"])
    result["claims"] = [recheck.judge(claim, again, 0.01) for claim in result["claims"]]
    result["advice"] = [recheck.judge_advice(entry, again, 0.01) for entry in result["advice"]]
    work = traces.work_table(recording)
    tables = {
        "tables/ops.csv": traces.work_by(work, "op"),
        "tables/kernels.csv": traces.work_by(work, "kernel", "category"),
        "tables/roofline.csv": traces.roofline_table(recording),
    }
    final = {"diagnosis": diagnosis.diagnose_result(result), "warnings": recording.warnings}
    return result | final, tables


@pytest.mark.parametrize("name", CASES)
def test_reported_case(data, name):
    case, path = load_case(data, name)
    result, tables = analyzed(path)
    assert_right(case, result, lambda file: tables[file].to_dict("records"))
    assert all(each["verdict"] != "refuted" for each in result["claims"] + result["advice"])


def test_a_kernel_of_no_length_spoils_nothing_but_proves_no_health(data):
    case, path = load_case(data, "zero_length_kernel")
    result, _ = analyzed(path)
    assert [holds(check, result, None) for check in case["passes_if_any"][0][:2]] == [True, True]
    assert (result["withheld"], result["diagnosis"]) == (None, "unknown")


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_reported_case_through_the_command(data, tmp_path, name):
    case, path = load_case(data, name)
    command = [sys.executable, "-m", "leverbook", "analyze", path, "--out", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    result = json.loads((tmp_path / "result.json").read_text())
    assert_right(case, result, lambda file: pd.read_csv(tmp_path / file).to_dict("records"))
