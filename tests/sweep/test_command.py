"""`leverbook sweep` and its notebook, as a user runs them."""

import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from support import LEVERBOOK, ROOT, leverbook, read_result
from support.amd_node import BENCHMARK, CARD, wait_until
from support.browser import open_report

pytestmark = pytest.mark.slow


def arguments(node, modes):
    card = ["--gpu", "0", "--modes", modes, "--benchmark-command", BENCHMARK]
    return ["sweep", *card, "--out", str(node.folder / "out")]


def statuses(result):
    return {row["mode"]: (row["status"], row["throughput"]) for row in result["modes"]}


def test_a_whole_sweep_and_a_second_look_at_it(stand_in, browser):
    node = stand_in(gain={"DPX": 1.2, "QPX": 1.5}, benchmark={"CPX/5": "fail"})
    done = leverbook(*arguments(node, "SPX,DPX,QPX,CPX"), "--repeats", 2)
    assert done.returncode == 0, done.stderr
    result = read_result(node.folder / "out")
    assert (result["entry_mode"], result["restored"], result["best"]) == ("SPX", True, "QPX")
    assert statuses(result) == {
        "SPX": ("measured", 2560),
        "DPX": ("measured", 3072),
        "QPX": ("measured", 3840),
        "CPX": ("unmeasured", None),
    }
    assert (node.mode(), result["simulated"]) == ("SPX", False)

    calls = node.log("calls")
    done = leverbook(
        "sweep", "--report-only", "--max-latency-ms", 2500, "--out", node.folder / "out"
    )
    assert (done.returncode, read_result(node.folder / "out")["best"]) == (0, "DPX")
    assert node.log("calls") == calls
    page = open_report(browser, node.folder / "out" / "report.html")
    assert page.locator(".lb-chart").count() == 3
    text = page.inner_text("body")
    for phrase in ("DPX is best within 2,500 ms", "out of memory <b>", "partition_mode: DPX"):
        assert phrase in text
    assert "the node at entry" in text and "imulated" not in text.replace("Simulated CPU", "")


@pytest.mark.long
def test_the_default_is_simulated_and_reaches_no_tool_on_path(stand_in):
    node = stand_in()
    done = leverbook("sweep", "--sudo", "--repeats", 2, "--modes", "SPX,QPX", cwd=node.folder)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Simulated. QPX is best")
    assert "from SPX to QPX gives 2" in done.stdout and "times the latency" in done.stdout
    result = read_result(next((node.folder / "outputs").iterdir()))
    assert result["simulated"] and "simulated" in result["warnings"][0]
    assert node.log("calls") == []


@pytest.mark.long
def test_the_example_file_is_a_dry_run_that_changes_nothing(stand_in):
    node = stand_in(busy={f"{CARD}.0": [4242]})
    example = ROOT / "parameters" / "sweep.yaml"
    done = leverbook(*arguments(node, "SPX,CPX"), "-f", example)
    assert done.returncode == 0, done.stderr
    assert "2 × 20.7 GiB = 41.4 GiB" in done.stdout
    result = read_result(node.folder / "out")
    assert statuses(result) == {"SPX": ("planned", None), "CPX": ("skipped", None)}
    assert node.log("sets") == node.log("starts") == [] and not (node.folder / "state").exists()


@pytest.mark.long
def test_a_busy_card_is_exit_2_in_one_line_and_leaves_nothing(stand_in):
    node = stand_in(busy={f"{CARD}.0": [4242]})
    done = leverbook(*arguments(node, "CPX"))
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert node.log("sets") == [] and not (node.folder / "out").exists()


def test_a_card_that_is_left_changed_is_exit_3_until_it_is_restored(stand_in):
    node = stand_in(set={"SPX": ["NO_PERM", "OK"]})
    done = leverbook(*arguments(node, "DPX"), "--repeats", 1)
    result = read_result(node.folder / "out")
    assert (done.returncode, result["restored"]) == (3, False)
    assert "leverbook restore" in done.stdout and statuses(result)["DPX"] == ("measured", 2560)
    assert (leverbook("restore").returncode, node.mode()) == (0, "SPX")


def interrupt(node, command, victim, number):
    """Start a sweep, signal it while DPX hangs, and return its exit code once the card is back."""
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as launcher:
        try:
            wait_until(lambda: len(node.log("starts")) == 3)
            (kernel,) = launcher.children()
            victims = {"kernel": [kernel], "launcher": [launcher]}
            victims["all"] = [launcher, *launcher.children(recursive=True)]
            for process in victims[victim]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            code = launcher.wait(120)
        finally:
            if launcher.poll() is None:
                launcher.kill()
    wait_until(lambda: not node.records())
    assert (node.modes_set(), node.mode()) == (["DPX", "SPX"], "SPX")
    assert node.log("sets")[-1]["running"] == []
    return code


@pytest.mark.parametrize(
    ("victim", "number", "code"),
    [
        ("launcher", signal.SIGINT, 1),
        ("launcher", signal.SIGTERM, 1),
        ("all", signal.SIGTERM, 1),
        ("kernel", signal.SIGKILL, 4),
    ],
)
@pytest.mark.long_after_first
def test_a_signal_ends_with_the_card_back_and_finished_modes_reported(
    stand_in, victim, number, code
):
    node = stand_in(benchmark={"DPX": "hang"})
    command = [*LEVERBOOK, *arguments(node, "SPX,DPX,QPX"), "--repeats", "1"]
    assert interrupt(node, command, victim, number) == code
    result = read_result(node.folder / "out")
    assert result["restored"] and (node.folder / "out" / "report.html").exists()
    unmeasured = ("unmeasured", None)
    assert statuses(result) == {"SPX": ("measured", 2560), "DPX": unmeasured, "QPX": unmeasured}


@pytest.mark.long
def test_killing_bare_papermill_ends_with_the_card_back(stand_in, tmp_path):
    node = stand_in(benchmark={"DPX": "hang"})
    notebooks = [ROOT / "notebooks" / "sweep.ipynb", tmp_path / "executed.ipynb"]
    values = f"{{gpu: 0, modes: [SPX, DPX], repeats: 1, benchmark_command: '{BENCHMARK}'}}"
    command = [sys.executable, "-m", "papermill", *notebooks, "-y", values]
    interrupt(node, [*command, "-r", "out", tmp_path / "out"], "launcher", signal.SIGTERM)
    assert '"measured"' in (tmp_path / "out" / "measurements.json").read_text()
