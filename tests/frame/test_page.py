"""A report's tables and charts, in a real browser."""

import json

import pandas as pd
import pytest

from leverbook.reports import say, show_chart, show_table
from leverbook.reports.charts import alt
from leverbook.stage import output, write_report
from support.browser import WIDTHS, cut_off, open_report

pytestmark = pytest.mark.slow


@pytest.fixture
def report(tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda data, **_: shown.append({"data": data}))
    times = [None, *(1.5**n for n in range(1, 60))]
    table = pd.DataFrame({"op": [f"<op{n}>" for n in range(60)], "ms": times})
    show_table(table)
    show_table(pd.DataFrame({"n": range(5000)}), title="Many")
    long = table.assign(op=table["op"] + "x" * 90)
    show_chart(alt.Chart(long).mark_bar().encode(x="ms", y="op").properties(width=900))
    say("Run `leverbook plan`.")
    assert output.CHART_TYPE in shown[2]["data"]
    cell = {"cell_type": "code", "source": "", "outputs": shown}
    (tmp_path / "a.ipynb").write_text(json.dumps({"cells": [cell]}))
    write_report([tmp_path / "a.ipynb"], tmp_path / "report.html")
    return tmp_path / "report.html"


def test_a_table_is_sorted_searched_and_seen_whole(report, browser):
    page = open_report(browser, report)
    box, tools = page.locator(".lb-table").first, page.locator(".lb-tools").first
    ops = box.locator("tbody tr td:first-child")
    assert ops.count() == 60 and box.bounding_box()["height"] < 600
    tools.get_by_text("Show all").click()
    assert box.bounding_box()["height"] > 1500

    for _ in range(2):
        box.get_by_text("ms", exact=True).click()
    page.wait_for_selector("th.dt-ordering-desc")
    assert ops.all_inner_texts()[:3] == ["<op59>", "<op58>", "<op57>"]
    tools.get_by_role("searchbox").fill("op47")
    assert ops.all_inner_texts() == ["<op47>"] and "1 of 60 rows" in tools.inner_text()

    assert page.get_by_text("only the first 2,048 of 5,000 rows").count() == 1
    assert page.locator("p code").inner_text() == "leverbook plan"
    assert not [width for width in WIDTHS if cut_off(page, width)]
