"""Whole campaigns through the command line, with real processes, PyTorch and SLURM."""

import csv
import json
import os
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest
import yaml

from leverbook import InputError
from leverbook.jobs import example_workload
from leverbook.loop import Budget, Rule, open_campaign
from leverbook.loop.folders import UNREPORTED
from leverbook.loop.ledger import read_events
from leverbook.loop.levers import read_catalog
from support import LEVERBOOK, ROOT, leverbook, read_result
from support.browser import open_report
from support.cluster import running_cluster

pytestmark = pytest.mark.slow
GAIN = {"id": "workers_4", "settings": {"workers": 4}, "helps": ["dataloader"]}


def copy_example(name, folder, **keys):
    path = shutil.copytree(example_workload(name).parent, folder / name) / "workload.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | keys))
    return path


def kill_during(run, arguments, cwd, env=None):
    """Start a campaign, and kill it once the run of that name has begun."""
    with (cwd / "killed.log").open("w") as log:
        command = [*LEVERBOOK, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=cwd, env=os.environ | (env or {}), stderr=log)
    try:
        deadline = time.monotonic() + 600
        while not list(cwd.glob(f"outputs/*/runs/{run}/outcome.json")):
            assert process.poll() is None and time.monotonic() < deadline, (
                cwd / "killed.log"
            ).read_text()
            time.sleep(0.05)
    finally:
        process.kill()
        process.wait()


def runs_of(folder):
    with (folder / "foms.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def assert_found_the_gain_and_repeated_nothing(folder):
    result, runs = read_result(folder), runs_of(folder)
    assert (result["accepted"], result["state"]) == (["workers_4"], "finished")
    assert result["speedup"]["estimate"] >= 2
    assert 1 < result["speedup"]["low"] < result["speedup"]["high"]
    assert [lever["verdict"] for lever in result["levers"]] == ["accept", "failed"]
    assert "lost" not in {run["state"] for run in runs}
    names = [event["run"]["name"] for event in read_events(folder) if event["event"] == "run"]
    assert sorted(names) == sorted(path.name for path in folder.glob("runs/*/"))


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    """The PyTorch example without its placebo, killed in its first iteration and resumed."""
    if not find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    home = tmp_path_factory.mktemp("local")
    levers = yaml.safe_load(example_workload("ddp").read_text())["levers"][:2]
    # Slower storage keeps the gain large on a busy machine.
    settings = {"workers": 0, "batch": 16, "read_ms": 4}
    workload = copy_example("ddp", home, levers=levers, settings=settings)
    kill_during("01-workers_4-2-control", ["optimize", workload], home)
    ended = leverbook("optimize", workload, cwd=home, timeout=1500)
    assert ended.returncode == 0, ended.stderr
    (folder,) = home.glob("outputs/*")
    return folder


@pytest.mark.long
def test_a_killed_campaign_finds_the_gain_and_survives_the_crash(campaign):
    assert_found_the_gain_and_repeated_nothing(campaign)
    learned = {lever.id: lever.status for lever in read_catalog(campaign / "learned.yaml")}
    assert learned == {"workers_4": "accepted", "batch_8192": "blocked"}


@pytest.mark.long
def test_the_winner_shows_the_gain_by_its_own_clock(campaign, tmp_path):
    def seconds(*flags):
        command = [campaign / "winner/run.sh", "--epochs=1", "--samples=1024", *flags]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
            times = [time.monotonic() for line in process.stdout if line.startswith(b"epoch")]
        assert process.returncode == 0
        return times[-1] - times[0]

    assert seconds("--workers=0") > 1.5 * seconds()


@pytest.mark.long
def test_the_pick_came_from_the_profile_and_the_loss_was_checked(campaign):
    gain = read_result(campaign)["levers"][0]
    assert "data loader" in gain["picked_because"]
    assert gain["predicted_speedup"] >= 2
    assert gain["loss"] == "held"


@pytest.mark.long
def test_the_story_draws_and_its_links_lead_somewhere(campaign, browser):
    page = open_report(browser, campaign / "report.html")
    text = page.inner_text("body")
    assert "95% interval" in text and "workers: '4'" in text
    assert page.locator(".lb-chart").count() == 4
    links = {
        link.inner_text(): link.get_attribute("href")
        for link in page.locator("a[href^='./']").all()
    }
    assert {
        "This iteration",
        "Analysis after",
        "What changed",
        "Log of the failure",
    } <= links.keys()
    assert all((campaign / target).exists() for target in links.values())
    page = open_report(browser, campaign / "iterations" / "01-workers_4" / "report.html")
    page.click("text=The whole campaign")
    assert page.url == (campaign / "report.html").as_uri()


@pytest.mark.long
def test_on_slurm_it_finds_its_job_again_and_keeps_each_iteration_on_one(tmp_path):
    crash = {"id": "words", "settings": {"batch": "0.5"}}
    workload = copy_example("demo", tmp_path, nodes=2, levers=[GAIN, crash])
    with running_cluster() as cluster:
        arguments = ["optimize", workload, "--site", cluster.site(tmp_path), "--exclude", "node01"]
        kill_during("01-workers_4-2-control", arguments, tmp_path, cluster.env)
        ended = leverbook(*arguments, cwd=tmp_path, env=cluster.env, timeout=1500)
        assert ended.returncode == 0, ended.stderr
        assert not cluster.run("squeue", "--noheader", "--states=PENDING,RUNNING")
    (folder,) = tmp_path.glob("outputs/*")
    assert_found_the_gain_and_repeated_nothing(folder)
    runs = runs_of(folder)
    assert len({run["job_id"] for run in runs if run["run"].startswith("01-")}) == 1
    assert {run["hosts"] for run in runs} == {"node02 node03"}


@pytest.mark.long
def test_papermill_alone_advances_one_iteration_at_a_time(tmp_path):
    for iterations, verdict in enumerate(("workers_8: accepted", "channels_112: rejected"), 1):
        notebook, out = ROOT / "notebooks" / "iter.ipynb", tmp_path / "campaign"
        command = [
            sys.executable,
            "-m",
            "papermill",
            notebook,
            tmp_path / "ran.ipynb",
            "-r",
            "out",
            out,
        ]
        told = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        result = read_result(out)
        assert result["summary"] in told and verdict in told
        assert sum("iteration" in lever for lever in result["levers"]) == iterations
        assert (result["state"], result["accepted"]) == ("running", [])


@pytest.mark.long
def test_a_workload_that_checkpoints_beside_itself_is_run_once(tmp_path):
    workload = copy_example("demo", tmp_path)
    with workload.with_name("simulate.py").open("a") as script:
        script.write("open('<b>last.pt', 'a').write('x')\n")
    ended = leverbook("optimize", "workload.yaml", cwd=workload.parent)
    assert ended.returncode == 1
    assert "changed <b>last.pt in" in ended.stdout and "--allow-changes" in ended.stdout
    assert workload.with_name("<b>last.pt").read_text() == "x"
    assert "<b>last" not in next(workload.parent.glob("outputs/*/report.html")).read_text()


@pytest.mark.long
def test_a_refused_campaign_leaves_nothing_behind(tmp_path):
    workload = copy_example("demo", tmp_path, levers=[GAIN | {"helps": ["loader"]}])
    ended = leverbook("optimize", workload, "--out", tmp_path / "out")
    assert (ended.returncode, "did you mean 'dataloader'" in ended.stderr) == (2, True)
    assert not (tmp_path / "out").exists()


class TestStarting:
    @pytest.fixture
    def opened(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        campaigns = []

        def opened(workload, rule=None, **options):
            campaigns.append(
                open_campaign(str(workload), rule=rule or Rule(), budget=Budget(), **options)
            )
            with campaigns[-1].allocation():
                campaigns[-1].check_workload()
            return campaigns[-1]

        yield opened
        for campaign in campaigns:
            campaign.close()

    def test_a_lever_must_prove_itself_in_the_job(self, opened, tmp_path):
        (tmp_path / "hook.py").write_text("print('hooked')")
        (tmp_path / "raises.py").write_text("raise OSError('no such kernel')")
        levers = [
            {"id": "silent", "hook": "../hook.py", "proof": "^fused$"},
            {"id": "raises", "hook": "../raises.py"},
            {"id": "refused", "env": {"OMNISTAT_KERNEL_TRACE": 1}},
            {"id": "typo", "settings": {"worker": 4}},
            {"id": "same", "settings": {"workers": 0}},
        ]
        campaign = opened(copy_example("demo", tmp_path, levers=levers))
        with campaign.allocation():
            while step := campaign.begin():
                campaign.measure_pair(campaign.history.trial_of(step))
                assert campaign.settle(step)
                campaign.end_iteration()
        outcomes = [step.outcome for step in campaign.history.iterations]
        assert [found.verdict for found in outcomes] == ["not_applied", "failed", "not_applied"]
        assert "no such kernel" in outcomes[1].reason
        assert campaign.history.skipped == {
            "typo": "The workload's command and env do not use {worker}.",
            "same": "The workload already has it.",
        }

    def test_it_resumes_only_what_is_comparable_and_fresh_keeps_the_old(self, opened, tmp_path):
        workload = copy_example("demo", tmp_path, env={"HF_TOKEN": "hf_secretsecret"})
        folder = opened(workload).folder
        assert "secretsecret" not in (folder / "ledger.jsonl").read_text()
        with pytest.raises(InputError, match="other values of min_gain"):
            opened(workload, Rule(min_gain=0.05))
        workload.write_text(workload.read_text() + "time: 10m\n")
        assert opened(workload).folder == folder
        workload.write_text(workload.read_text().replace("batch: 16", "batch: 8"))
        with pytest.raises(InputError, match=r"other values of settings.*--fresh"):
            opened(workload)
        assert opened(workload, out=str(folder), fresh=True).folder == folder
        assert read_events(folder / "earlier" / "1")
        result = {"format": 1, "stage": "optimize", "state": "finished"}
        (folder / "result.json").write_text(json.dumps(result))
        (folder / UNREPORTED).touch()
        assert opened(workload).folder == folder
        (folder / UNREPORTED).unlink()
        assert opened(workload).folder != folder

    def test_a_partition_mode_that_does_not_hold_is_refused_at_once(self, opened, tmp_path):
        with pytest.raises(InputError, match="CPX"):
            opened(copy_example("demo", tmp_path, partition_mode="CPX"))
        assert len(list(tmp_path.glob("outputs/*/runs/*/"))) == 1

    @pytest.mark.long
    def test_a_second_command_is_turned_away(self, opened, tmp_path):
        workload = copy_example("demo", tmp_path)
        folder = opened(workload).folder
        ended = leverbook("optimize", workload, "--out", folder, "--fresh")
        assert (ended.returncode, "another process" in ended.stderr) == (2, True)
        assert (folder / "ledger.jsonl").exists()
