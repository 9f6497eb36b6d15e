import json
from unittest.mock import Mock

import pytest

from leverbook import read_trace, traces
from leverbook.reports.explorer import Explorer, run_table
from leverbook.stage.output import CHART_TYPE
from leverbook.stage.runner import run_notebook
from leverbook.traces.views import TraceViews
from support import ROOT, leverbook
from support.lab import running_lab
from support.traces import launched, planted, write


def test_drill_down_follows_the_controls(tmp_path):
    explorer = Explorer(
        [planted(tmp_path / "job", ranks=2), tmp_path / "gone"], traces.read_recording
    )
    whole = explorer.table().set_index("category")
    explorer.rank.value, explorer.step.value = 1, 3
    assert explorer.table().set_index("category")["calls"]["GEMM"] == whole["calls"]["GEMM"] / 4
    for level, choice in (
        ("category", "GEMM"),
        ("op", "aten::mm"),
        ("shape", "16384×2048, 2048×6144"),
    ):
        assert choice in explorer.table()[level].tolist()
        explorer.drill[level].value = choice
    assert explorer.table()[["kernel", "calls"]].values.tolist() == [
        ["Cijk_Ailk_Bljk_BBS_BH_MT256x192x64", 4]
    ]
    explorer.drill["category"].value = "Communication"
    assert explorer.table()["kernel"].tolist() == ["ncclDevKernel_Generic"]

    step = explorer.timeline()
    explorer.zoom.value = (0, 10)
    assert 0 < len(explorer.timeline()) < len(step) / 5
    explorer.run.index = 1
    explorer.run.index = 0
    assert explorer.timeline().equals(step)


def test_thinned_timeline_keeps_every_event_and_all_idle_time(tmp_path):
    events = [e for i in range(9000) for e in launched("k", 10 * i + 1, 10 * i + 5, 7, i + 1)]
    views = TraceViews(read_trace(write(tmp_path / "t.json", events)))
    bars = views.timeline(*views.window_ms())
    kernels = bars[bars["kind"] == "compute"]
    assert len(bars) <= 3000
    assert kernels["events"].sum() == 9000
    assert (kernels["end_ms"] - kernels["start_ms"]).sum() == pytest.approx(63)


def test_host_only_trace_can_be_explored(data):
    explorer = Explorer([data / "traces" / "cpu_ddp_workers0"], traces.read_recording)
    explorer.step.index = 2
    assert "GEMM" in explorer.table()["category"].tolist()
    assert "dataloader" in explorer.timeline()["kind"].tolist()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    job = planted(folder / "job", ranks=2, loader_ms=60)
    assert leverbook("analyze", job, "--out", "outputs/first", cwd=folder).returncode == 0
    return folder


@pytest.mark.slow
@pytest.mark.long
def test_run_table_gathers_the_scraps(home, tmp_path):
    (row,) = run_table(home / "outputs").to_dict("records")
    assert (row["run"], row["stage"], row["diagnosis"]) == ("first", "analyze", "dataloader")
    assert run_table(tmp_path).empty


@pytest.mark.slow
@pytest.mark.long
def test_without_a_browser_the_widgets_are_filled_and_ask_nothing_back(tmp_path, monkeypatch):
    # A reply that nbclient sends while it waits for a cell can make it miss the cell's end.
    monkeypatch.setattr("nbclient.output_widget.OutputWidget.send", replies := Mock())
    run_notebook(ROOT / "notebooks" / "explore.ipynb", tmp_path / "x.ipynb", {"out": str(tmp_path)})
    saved = json.dumps(json.loads((tmp_path / "x.ipynb").read_text())["metadata"]["widgets"])
    assert CHART_TYPE in saved and "GEMM" in saved
    assert not replies.called


@pytest.fixture
def lab(home):
    with running_lab(home) as address:
        yield address


@pytest.mark.slow
@pytest.mark.long
def test_changing_a_widget_in_jupyterlab_changes_the_chart(lab, home, browser):
    page = browser.new_page(viewport={"width": 1400, "height": 3600})
    page.set_default_timeout(120_000)
    page.goto(f"{lab}/?token=t")
    page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
    page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells'); }")

    def wait_for_a_new_chart():
        page.wait_for_function(
            """() => {
                const chart = document.querySelector('.widget-output canvas');
                const picture = chart && chart.toDataURL();
                return picture && picture !== window.drawn && (window.drawn = picture);
            }""",
        )

    wait_for_a_new_chart()
    page.get_by_label("Step", exact=True).select_option(index=2)
    wait_for_a_new_chart()
    page.get_by_label("Category", exact=True).select_option(label="GEMM")
    page.locator(".widget-output td", has_text="aten::mm").wait_for()
    page.screenshot(path=home / "explore.png")

    page.evaluate(
        "() => { jupyterapp.commands.execute('docmanager:open', "
        "{path: 'outputs/first/analyze.ipynb'}); }"
    )
    # JupyterLab hides the cells that are off the screen, but draws their charts.
    charts = page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-RenderedVegaCommon5 canvas")
    charts.nth(1).wait_for(state="attached")
    assert page.get_by_text("trust the notebook").count() == 0
