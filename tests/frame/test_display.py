import pandas as pd
import pytest

from leverbook.reports import say, show_table
from leverbook.stage import output


@pytest.fixture
def shown(monkeypatch):
    pages = []
    monkeypatch.setattr(output, "show_bundle", lambda bundle, _: pages.append(bundle["text/html"]))
    return pages


def test_text_cannot_add_markup_or_reverse_a_sentence(shown):
    say("in <b>\u202eop: 12 ms")
    assert "in &lt;b&gt;\ufffdop: 12 ms" in shown[0]


def test_unknown_figures_are_not_shown_as_zero(shown):
    show_table(pd.DataFrame({"share": [0.125, None, 0.0]}), {"share": ("Share", ".1%")})
    assert [cell.partition(">")[2] for cell in shown[0].split("<td")[1:]][1].startswith("–<")
    assert ">12.5%<" in shown[0]
    assert ">0.0%<" in shown[0]
