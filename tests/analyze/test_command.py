import csv
import json
import shutil
import subprocess
import sys

import pytest
import scrapbook

from leverbook.stage.html import write_report
from leverbook.traces.synthetic import SyntheticJob, simulate
from support import ROOT, leverbook, read_result
from support.browser import open_report

pytestmark = pytest.mark.slow

HOSTILE = "=1+1</script><img src=x onerror=\"document.title='hit'\">**b** $x$ {{7*7}} [a](b)"


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    home = tmp_path_factory.mktemp("demo")
    done = leverbook("analyze", cwd=home)
    assert done.returncode == 0, done.stderr
    (folder,) = (home / "outputs").iterdir()
    assert str(folder / "report.html") in done.stdout
    return folder


def test_sample_result_follows_the_contract(sample):
    result = read_result(sample)
    assert (result["stage"], result["diagnosis"]) == ("analyze", "dataloader")
    assert [rank["rank"] for rank in result["ranks"]] == [0, 1, 2, 3]
    assert set(result["ranks"][0]["timeline_ms"]) == {
        "span",
        "busy",
        "compute",
        "exposed_comm",
        "exposed_memcpy",
        "idle",
    }
    shares = [claim["share"] for claim in result["claims"] if claim["share"] is not None]
    assert shares == sorted(shares, reverse=True)
    assert {one["verdict"] for one in result["claims"] + result["advice"]} == {"verified"}
    savings = [entry["saving_ms"] for entry in result["advice"]]
    assert savings == sorted(savings, reverse=True)
    assert result["advice"][0]["pattern"] == "slow_loader"
    assert result["foms"]["step_time_s"] == pytest.approx(0.61, abs=0.01)
    scraps = scrapbook.read_notebooks(str(sample))["verify"].scraps.data_dict
    assert (scraps["diagnosis"], scraps["step_time_s"]) == (
        "dataloader",
        result["foms"]["step_time_s"],
    )


def test_report_answers_on_the_first_screen_and_is_interactive(sample, browser):
    page = open_report(browser, sample / "report.html")
    answer = page.locator(".lb-headline")
    assert answer.inner_text().startswith("Synthetic sample, not your data. Load batches in par")
    assert "num_workers" in answer.inner_text() and "data.py(31)" in answer.inner_text()
    assert "The other ranks wait for rank 2" in answer.inner_text()
    assert answer.bounding_box()["y"] + answer.bounding_box()["height"] < 850
    assert "synthetic" in page.inner_text("#answer")
    assert "check_parameters" not in page.inner_text("body")
    page.locator("#answer .lb-chart .mark-rect path").first.hover(position={"x": 20, "y": 8})
    assert "Compute" in page.inner_text("#vg-tooltip-element")
    answer.get_by_text("Details").first.click()
    assert page.locator("#advice-slow_loader").bounding_box()["y"] < 200
    assert page.get_by_text("Rank 2, step").count() == 1


def test_tampered_claim_is_refuted_and_shown_apart(sample, tmp_path, browser):
    folder = shutil.copytree(sample, tmp_path / "copy")
    result = read_result(folder)
    result["claims"][0]["share"] += 0.015
    (folder / "result.json").write_text(json.dumps(result))
    notebook = ROOT / "notebooks" / "verify.ipynb"
    command = [
        sys.executable,
        "-m",
        "papermill",
        notebook,
        folder / "verify.ipynb",
        "-p",
        "out",
        folder,
    ]
    subprocess.run(command, check=True, capture_output=True)
    result = read_result(folder)
    assert [claim["verdict"] for claim in result["claims"][:2]] == ["refuted", "verified"]
    assert result["diagnosis"] == result["claims"][1]["kind"]
    write_report([folder / "analyze.ipynb", folder / "verify.ipynb"], folder / "report.html")
    page = open_report(browser, folder / "report.html")
    assert "Data loader:" not in page.inner_text(".lb-headline")
    assert "Refuted" in page.inner_text("#answer .lb-bad")


def test_text_from_a_trace_stays_text(tmp_path, browser):
    (trace,) = simulate(SyntheticJob(python_ms=70, device_name=HOSTILE))
    trace["host_name"] = HOSTILE
    for event in trace["traceEvents"]:
        if event.get("cat") in ("kernel", "python_function") or event["name"] == "aten::add":
            event["name"] = HOSTILE + "x" * 300 * (event["cat"] == "kernel")
    path, out = tmp_path / "it's {a} <b>.json", tmp_path / "out {x} $HOME"
    path.write_text(json.dumps(trace))
    done = leverbook("analyze", path, "--out", out)
    assert done.returncode == 0, done.stderr
    page = open_report(browser, out / "report.html")
    assert HOSTILE in page.inner_text(".lb-headline")
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 1360
    cells = [
        cell
        for table in (out / "tables").iterdir()
        for row in csv.reader(table.open(newline=""))
        for cell in row
    ]
    assert f"'{HOSTILE}" in cells
    assert not any(cell.startswith("=") for cell in cells)


@pytest.mark.parametrize(
    ("name", "diagnosis", "words"),
    [
        ("traces/cpu_ddp_workers0", "dataloader", "all_reduce"),
        ("traces/mi300x_resnet_ddp.json.gz", "communication", "This is a subset, 1 of 8 ranks"),
        ("damaged-traces/missing_stream.json", "withheld", "Record again"),
    ],
)
@pytest.mark.long_after_first
def test_real_trace_gives_a_report(data, tmp_path, browser, name, diagnosis, words):
    done = leverbook("analyze", data / name, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert read_result(tmp_path)["diagnosis"] == diagnosis
    assert words in open_report(browser, tmp_path / "report.html").inner_text("main")


@pytest.mark.long
def test_unusable_file_is_one_sentence_and_leaves_nothing(tmp_path):
    (tmp_path / "empty.json").touch()
    done = leverbook("analyze", "empty.json", "--out", "out", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "empty.json: is empty" in done.stderr
    assert not (tmp_path / "out").exists()
