"""The guards that every stage has. A new stage is found from the command table."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest

from leverbook import InputError
from leverbook.reports.history import read_history
from leverbook.runs import is_run, read_run
from leverbook.stage import lock_folder
from support import LEVERBOOK, ROOT, leverbook, read_result
from support.browser import WIDTHS, cut_off, open_report
from support.stages import MARK, case, stage_names

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=stage_names())
def stage(request, tmp_path_factory):
    """A stage that has run once through the command line."""
    home = tmp_path_factory.mktemp(request.param)
    made = case(request.param, home)
    arguments = [request.param, "-f", home / "parameters.yaml", "--out"]

    def run(out):
        return leverbook(*arguments, out, cwd=home, env=made.env)

    done = run(home / "out")
    assert done.returncode == made.exit_code, done.stderr
    return SimpleNamespace(
        case=made, home=home, out=home / "out", arguments=arguments, run=run, done=done
    )


def holding_a_secret(folder):
    def content(path):
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()

    files = [path for path in folder.rglob("*") if path.is_file()]
    return [str(path.relative_to(folder)) for path in files if MARK.encode() in content(path)]


def assert_is_a_refusal(done, words):
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    assert words in done.stderr


def test_no_secret_is_written_or_printed(stage):
    assert MARK not in stage.done.stdout + stage.done.stderr
    assert holding_a_secret(stage.out) == []


@pytest.mark.long_after_first
def test_the_report_fits_and_is_finished(stage, browser):
    page = open_report(browser, stage.out / "report.html")
    assert page.locator("#answer .lb-headline").count()
    assert not [width for width in WIDTHS if cut_off(page, width)]
    prose = " ".join(page.locator("main :is(p, li, h2, td)").all_text_contents())
    assert not [flaw for flaw in ("`", "-0.000", " nan ", "None") if flaw in prose]
    page.close()


def test_a_second_writer_is_refused(stage):
    before = (stage.out / "result.json").read_bytes()
    lock = lock_folder(stage.out)
    try:
        assert_is_a_refusal(stage.run(stage.out), "another process")
    finally:
        lock.release()
    assert (stage.out / "result.json").read_bytes() == before


def test_an_unwritable_folder_is_refused(stage):
    # Root may write anywhere, unless it gives up that right.
    as_a_user = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override"]
    (stage.home / "read-only").mkdir(mode=0o555)
    command = [*as_a_user, *LEVERBOOK, *stage.arguments, stage.home / "read-only"]
    env = os.environ | stage.case.env
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=stage.home)
    assert_is_a_refusal(done, "read-only: cannot be written (permission denied)")


def test_a_missing_field_is_a_sentence_to_whatever_reads_the_folder(stage, tmp_path):
    folder = shutil.copytree(stage.out, tmp_path / "copy", symlinks=True)
    for path in folder.glob("*.json"):
        whole = json.loads(path.read_text())
        for name in whole:
            path.write_text(json.dumps({k: v for k, v in whole.items() if k != name}))
            with suppress(InputError):
                assert len(read_history(folder)) <= 1
                assert not is_run(folder) or read_run(folder).foms is not None
        path.write_text(json.dumps(whole))


@pytest.mark.long
@pytest.mark.parametrize("damage", ["cut short", "a field missing"])
def test_running_again_on_damaged_files_works_or_says_what_does(stage, damage):
    folder = shutil.copytree(stage.out, stage.home / damage, symlinks=True)
    for path in [*folder.glob("*.json"), *folder.glob("*.jsonl")]:
        text = path.read_text()
        if damage == "cut short":
            path.write_text(text[: len(text) // 2])
        elif path.suffix == ".jsonl":
            path.write_text("".join(text.splitlines(True)[1:]))
        else:
            path.write_text(json.dumps(dict(list(json.loads(text).items())[:3])))
    done = stage.run(folder)
    if done.returncode == 2:
        assert_is_a_refusal(done, "--fresh")
        done = leverbook(*stage.arguments, folder, "--fresh", cwd=stage.home, env=stage.case.env)
    assert done.returncode == stage.case.exit_code, done.stderr
    assert read_result(folder).keys() == read_result(stage.out).keys()


def test_a_result_that_is_cut_short_does_not_keep_the_stage_out(stage):
    from leverbook.stage import stage_folder

    folder = stage.home / "cut"
    folder.mkdir()
    text = (stage.out / "result.json").read_text()
    (folder / "result.json").write_text(text[: len(text) // 2])
    assert stage_folder(stage.arguments[0], folder) == folder


@pytest.mark.long
def test_bare_papermill_leaves_the_same_folder(stage):
    out, env = stage.home / "bare", os.environ | stage.case.env

    def papermill(name, *parameters):
        notebook = ROOT / "notebooks" / f"{name}.ipynb"
        command = [sys.executable, "-m", "papermill", notebook, "x.ipynb", "-r", "out", out]
        options = {"capture_output": True, "text": True, "env": env, "cwd": stage.home}
        done = subprocess.run([*command, *parameters], **options)
        assert done.returncode == 0, done.stderr
        assert "report.html" in done.stderr and MARK not in done.stderr

    papermill(stage.case.notebook, "-f", "parameters.yaml")
    if stage.case.then:
        papermill(stage.case.then, "-r", "workload", stage.case.parameters["workload"])
    assert holding_a_secret(out) == []
    ours, theirs = read_result(stage.out), read_result(out)
    assert ours.keys() == theirs.keys()
    assert stage.case.measured or ours == theirs
    visible = [{path.name for path in folder.glob("[!.]*")} for folder in (stage.out, out)]
    assert visible[0] == visible[1]
