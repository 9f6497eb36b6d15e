"""Work that another release began, and job records that were damaged."""

import json
import shutil
import socket
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leverbook import InputError, jobs
from leverbook.jobs import job_monitor
from support import ROOT
from support.mutations import mutated_json

# The first release queued this run, and was killed before its job began.
UNFINISHED = ROOT / "tests/released/v1/unfinished"
WORKLOAD = jobs.Workload(["printenv", "RANK"], ranks_per_node=2, path=Path("/workload.yaml"))


@pytest.mark.slow
def test_a_run_that_the_first_release_queued_is_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(job_monitor, "SUBMISSION_SECONDS", 0)
    folder = shutil.copytree(UNFINISHED, tmp_path / "unfinished")
    for name in ("logs", "stacks", "job/1"):
        (folder / name).mkdir()
    for path in folder.rglob("*.json"):
        text = path.read_text().replace("/project", str(tmp_path))
        path.write_text(text.replace('"HOST"', json.dumps(socket.gethostname())))
    run = jobs.launch(WORKLOAD, jobs.load_site(None), folder)
    assert (run.state, [log.read_text() for log in run.logs]) == ("COMPLETED", ["0\n", "1\n"])
    assert run.manifest.id == json.loads((UNFINISHED / "manifest.json").read_text())["id"]
    assert list(run.platform_folder.glob("*.end.json"))


@pytest.mark.slow
@pytest.mark.parametrize("is_outdated", [False, True])
def test_a_job_that_waits_for_work_is_used_only_if_it_runs_our_code(tmp_path, is_outdated):
    site = jobs.load_site(None)
    with jobs.allocate(WORKLOAD, site, tmp_path / "job") as abandoned:
        abandoned.wait()
        if is_outdated:
            (tmp_path / "job/code/leverbook_onnode/rank.py").write_text("raise KeyError")
        with jobs.allocate(WORKLOAD, site, tmp_path / "job") as resumed:
            assert resumed.run(WORKLOAD, tmp_path / "run").state == "COMPLETED"
    assert [job["state"] for job in resumed.jobs] == ["COMPLETED"] * (1 + is_outdated)


@given(data=st.data())
def test_a_damaged_record_of_jobs_opens_or_is_refused(tmp_path, data):
    stored = json.loads((UNFINISHED / "job/allocation.json").read_text())
    (tmp_path / "allocation.json").write_text(json.dumps(data.draw(mutated_json(stored))))
    try:
        assert len(jobs.allocate(WORKLOAD, jobs.load_site(None), tmp_path).jobs) <= 1
    except InputError as error:
        assert "allocation.json" in str(error)
