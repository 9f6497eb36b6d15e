"""Run All in a real JupyterLab gives what the command line gives."""

import json
from contextlib import contextmanager

import pytest

from support import leverbook, read_result
from support.browser import WIDTHS, cut_off
from support.lab import running_lab
from support.stages import case, stage_names
from support.traces import planted

pytestmark = pytest.mark.slow

RUN = """async ([command, cell]) => {
    const notebook = jupyterapp.shell.currentWidget.content;
    if (cell !== null) notebook.activeCellIndex = cell < 0 ? notebook.widgets.length + cell : cell;
    await jupyterapp.commands.execute(command);
    const outputs = [...notebook.model.cells].flatMap((one) => one.outputs?.toJSON() ?? []);
    return outputs.filter((one) => one.output_type === "error").map((one) => one.traceback);
}"""
# Typed into the parameters cell, and not saved.
TYPE = """(lines) => {
    const cells = [...jupyterapp.shell.currentWidget.content.model.cells];
    const cell = cells.find((one) => one.getMetadata("tags")?.includes("parameters")).sharedModel;
    cell.setSource(cell.getSource() + "\\n" + lines);
}"""


@contextmanager
def opened(browser, home, notebook, env=None):
    assert leverbook("init", home).returncode == 0
    with running_lab(home, env) as address:
        page = browser.new_page(viewport={"width": 1440, "height": 1000})
        page.set_default_timeout(300_000)
        page.goto(f"{address}/lab/tree/notebooks/{notebook}.ipynb?token=t")
        page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
        yield page
        page.close()


def run_all(page, **parameters):
    page.evaluate(TYPE, "".join(f"{name} = {value!r}\n" for name, value in parameters.items()))
    assert page.evaluate(RUN, ["notebook:run-all-cells", None]) == []


def test_run_all_on_my_trace_shows_the_verified_answer_and_can_be_repeated(browser, tmp_path):
    slow = planted(tmp_path / "slow", ranks=1, loader_ms=60)
    assert leverbook("analyze", slow, "--out", tmp_path / "ours").returncode == 0
    with opened(browser, tmp_path, "analyze") as page:
        run_all(page, path=str(slow))
        (folder,) = (tmp_path / "outputs").iterdir()
        assert read_result(folder) == read_result(tmp_path / "ours")
        assert read_result(folder)["claims"][0]["verdict"] == "verified"
        assert str(slow) in json.dumps(
            json.loads((folder / "analyze.ipynb").read_text())["cells"][:3]
        )
        link = page.get_by_role("link", name=str(folder / "report.html"))
        link.wait_for(state="attached")
        page.screenshot(path=tmp_path / "end.png")

        assert page.evaluate(RUN, ["notebook:run-cell", -1]) == []
        assert read_result(folder) == read_result(tmp_path / "ours")

        page.evaluate(
            """() => {
                const notebook = jupyterapp.shell.currentWidget.content;
                const shown = (cell) => JSON.stringify(cell.model.outputs?.toJSON() ?? "");
                const has = (cell) => shown(cell).includes("vegalite");
                return notebook.scrollToItem(notebook.widgets.findIndex(has));
            }"""
        )
        page.locator(".jp-OutputArea .marks").first.wait_for()
        assert not [w for w in WIDTHS if cut_off(page, w, ".jp-OutputArea .marks", ".jp-Cell")]

        run_all(page, path=str(planted(tmp_path / "quick", ranks=1, logging_ms=40)))
        (second,) = set((tmp_path / "outputs").iterdir()) - {folder}
        assert read_result(folder)["diagnosis"] == "dataloader" != read_result(second)["diagnosis"]
        assert str(slow) not in (second / "report.html").read_text()


@pytest.mark.long
@pytest.mark.parametrize("stage", sorted(set(stage_names()) - {"analyze"}))
def test_run_all_leaves_what_the_command_line_leaves(browser, tmp_path, stage):
    (tmp_path / "input").mkdir()
    made, ours, theirs = case(stage, tmp_path / "input"), tmp_path / "ours", tmp_path / "theirs"
    file = tmp_path / "input" / "parameters.yaml"
    assert leverbook(stage, "-f", file, "--out", ours, env=made.env).returncode == made.exit_code
    with opened(browser, tmp_path, made.notebook, made.env) as page:
        run_all(page, **made.parameters, out=str(theirs))
        assert page.evaluate(RUN, ["notebook:run-cell", -1]) == []
    if made.then:
        with opened(browser, tmp_path, made.then, made.env) as page:
            run_all(page, workload=made.parameters["workload"], out=str(theirs))
    assert read_result(ours).keys() == read_result(theirs).keys()
    assert made.measured or read_result(ours) == read_result(theirs)
    assert "lb-headline" in (theirs / "report.html").read_text().partition("<main>")[2]
