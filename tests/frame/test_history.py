import json

import pytest

from leverbook import InputError
from leverbook.reports import history
from support import leverbook, read_result
from support.browser import open_report
from support.traces import planted


def store(folder, day, stage="launch", commit=None, command=None, **fields):
    folder.mkdir(parents=True)
    result = {"format": 1, "stage": stage, "summary": f"Day {day}.", "warnings": [], **fields}
    made = {"format": 1, "created": f"2026-03-{day:02}T12:00:00+00:00", "commit": commit}
    (folder / "result.json").write_text(json.dumps(result))
    (folder / "provenance.json").write_text(json.dumps(made))
    if command:
        workload = {"name": "gpt", "command": command}
        (folder / "manifest.json").write_text(json.dumps({"format": 1, "workload": workload}))


@pytest.fixture
def results(tmp_path):
    command = ["/venv/bin/python", "train.py", "--name", "a b"]
    store(tmp_path / "z", 1, commit="abc1234", command=command, foms={"step_time_s": 0.2})
    store(tmp_path / "march" / "a", 9, command=command, foms={"step_time_s": 0.25})
    store(tmp_path / "tuned", 5, "optimize", speedup={"estimate": 1.5})
    store(tmp_path / "tuned" / "profiles" / "inner", 5, "analyze")
    store(tmp_path / "cut", 3)
    (tmp_path / "cut" / "result.json").write_text('{"format": 1, "sta')
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "result.json").write_text('{"accuracy": 0.9}')
    return tmp_path


def test_each_result_is_one_row_and_the_newest_is_first(results):
    table = history.read_history(results)
    assert table[["number", "folder", "stage"]].values.tolist() == [
        [4, "march/a", "launch"],
        [3, "tuned", "optimize"],
        [2, "cut", "unreadable"],
        [1, "z", "launch"],
    ]
    assert table.iloc[3][["command", "commit"]].tolist() == [
        "python train.py --name 'a b'",
        "abc1234",
    ]
    assert table["speedup"][1] == 1.5
    assert "250 ms in march/a, and 200 ms the time before (+25.0%)" in str(
        history.history_summary(table, "x")
    )


def test_a_result_is_picked_by_number_or_folder(results):
    table = history.read_history(results)
    assert {history.pick_result(table, results, c) for c in ("4", "march/a/")} == {
        str(results / "march" / "a")
    }
    with pytest.raises(InputError, match="no trace to compare"):
        history.pick_result(table, results, "tuned")
    with pytest.raises(InputError, match="did you mean 'tuned'"):
        history.pick_result(table, results, "tune")


def test_an_empty_folder_has_an_empty_history(tmp_path):
    table = history.read_history(tmp_path / "nothing")
    assert history.trend_chart(table) is None
    assert "no results" in history.history_summary(table, "outputs")[0]


@pytest.mark.slow
@pytest.mark.long
def test_the_command_lists_draws_and_compares(results, tmp_path_factory, browser):
    for day, name, wait_ms in ((20, "slow", 60), (21, "fast", 0)):
        traces = planted(tmp_path_factory.mktemp(name), ranks=1, loader_ms=wait_ms)
        store(results / name, day, "analyze", path=str(traces))
    out = results / "out"
    done = leverbook("history", results, "--before", "slow", "--after", "6", "--out", out)
    assert done.returncode == 0, done.stderr
    assert "abc1234" in done.stdout and len(read_result(out)["results"]) == 6
    assert read_result(out / "compare")["step_time_ratio"] < 0.8
    page = open_report(browser, out / "report.html")
    assert page.locator(".lb-chart").count() == 1
    assert (
        page.get_by_role("link", name="march/a")
        .get_attribute("href")
        .endswith("../march/a/report.html")
    )
