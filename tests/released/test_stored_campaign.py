"""A campaign that the first release began, and that was killed in its second pair, resumes."""

import shutil
from pathlib import Path

import pytest

from leverbook.loop.ledger import read_events
from support import leverbook, read_result

V1 = Path(__file__).parent / "v1"


@pytest.mark.slow
def test_it_resumes_and_repeats_no_run(tmp_path):
    home = shutil.copytree(V1 / "campaign", tmp_path / "project")
    for path in home.rglob("*.json*"):
        path.write_text(path.read_text().replace("@HOME@", str(home)))
    folder = home / "campaign"
    before = read_events(folder)

    done = leverbook("optimize", "work/workload.yaml", "--out", folder, cwd=home)
    assert done.returncode == 0, done.stderr
    events, result = read_events(folder), read_result(folder)
    names = [event["run"]["name"] for event in events if event["event"] == "run"]
    assert events[: len(before)] == before and len(names) == len(set(names))
    assert [lever["id"] for lever in result["levers"]] == ["workers_4", "tracked"]
    assert (result["accepted"][0], result["best_settings"]["workers"]) == ("workers_4", 4)
    assert "--workers 4" in (folder / "winner" / "run.sh").read_text()
    # That release wrote the lever's secret in its ledger.
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert [path.name for path in files if b"planted-comet" in path.read_bytes()] == [
        "ledger.jsonl"
    ]
