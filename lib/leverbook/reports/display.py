"""Show results in a notebook and its report. Whatever text is passed in stays text."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from html import escape
from itertools import accumulate
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from urllib.parse import quote

from leverbook.stage import CHART_TYPE, show_bundle, show_html

if TYPE_CHECKING:
    import pandas as pd

Tone = Literal["good", "warn", "bad", "neutral"]

MAX_TABLE_ROWS = 2048
MAX_TABLE_BYTES = 600_000
_ROW_PIXELS = 31
LONG_TEXT_CHARS = 110
UNKNOWN = "–"
_BACKTICKS = re.compile(r"`([^`\n]+)`")
_NEGATIVE_ZERO = re.compile(r"^[-+](?=0(\.0*)?%?$)")


class Link(NamedTuple):
    """A table's cell that leads to `address`: a path relative to the report, or `#id`."""

    text: str
    address: str


def say(*sentences: str) -> None:
    """Show a paragraph."""
    if text := " ".join(filter(None, sentences)):
        show_html(f"<p>{prose(text)}</p>", text)


def alert(*sentences: str, tone: Tone = "warn") -> None:
    """Show each sentence as a notice. With none, show nothing."""
    if sentences:
        notices = (f'<p class="lb-alert lb-{tone}">{prose(text)}</p>' for text in sentences)
        show_html("".join(notices), "\n".join(sentences))


def headline(
    answer: str, points: Iterable[str | tuple[str, str]] = (), tone: Tone = "neutral"
) -> None:
    """Show a stage's answer. A point is a sentence, or a bold lead and the text after it."""
    pairs = _pairs(points)
    show_html(
        f'<div class="lb-headline lb-{tone}"><h2>{prose(answer)}</h2>{_bullets(pairs)}</div>',
        "\n".join([answer, *(f"- {lead} {text}" for lead, text in pairs)]),
    )


def tiles(figures: Mapping[str, str | None]) -> None:
    """Show a row of labelled figures, leaving out those that are None."""
    known = {label: value for label, value in figures.items() if value is not None}
    cells = "".join(
        f"<div><b>{escape(value)}</b> <span>{escape(label)}</span></div>"
        for label, value in known.items()
    )
    show_html(f'<div class="lb-tiles">{cells}</div>', str(known))


def show_code(text: str, title: str | None = None) -> None:
    """Show preformatted text, folded under `title` if one is given."""
    show_html(_folded(f"<pre>{escape(text)}</pre>", title), text)


def show_list(title: str, items: Iterable[str | tuple[str, str]]) -> None:
    """Show points, as `headline` takes them, folded under a title; nothing if there are none."""
    if points := _pairs(items):
        show_html(_folded(_bullets(points), title), "\n".join(map(" ".join, points)))


def show_links(links: Mapping[str, str]) -> None:
    """Show labelled links to files, given relative to the report."""
    anchors = (f'<a href="./{quote(path)}">{escape(label)}</a>' for label, path in links.items())
    show_html(f"<p>{' · '.join(anchors)}</p>", "\n".join(links.values()))


def show_table(
    table: pd.DataFrame,
    columns: Mapping[str, str | tuple[str, str]] | None = None,
    *,
    limit: int = 15,
    title: str | None = None,
) -> None:
    """Show a table, folded under `title` if one is given; nothing if it is empty.

    About `limit` rows are in view and the rest scroll. In a report it can be sorted and searched.
    `columns` picks the columns and gives each a label, or a label and a format such as ".1%".
    """
    if table.empty:
        return
    chosen = {
        name: (look, "") if isinstance(look, str) else look
        for name, look in (columns or {name: str(name) for name in table.columns}).items()
    }
    top = table.head(MAX_TABLE_ROWS)
    header, cells = [], []
    for name, (label, spec) in chosen.items():
        values = top[name].tolist()
        is_number = any(_is_number(value) for value in values)
        style = ' class="lb-number"' if is_number else ""
        header.append(f"<th{style}>{escape(label)}</th>")
        orders = [_sort_key(value) if is_number else "" for value in values]
        texts = [_cell(value, spec) for value in values]
        cells.append([f"<td{style}{o}>{text}</td>" for o, text in zip(orders, texts, strict=True)])
    rows = [f"<tr>{''.join(row)}</tr>" for row in zip(*cells, strict=True)]
    fitting = sum(size <= MAX_TABLE_BYTES for size in accumulate(map(len, rows)))
    rows = rows[: max(fitting, limit)]
    html = f"<table><thead><tr>{''.join(header)}</tr></thead><tbody>{''.join(rows)}</tbody></table>"
    height = f' style="max-height:{_ROW_PIXELS * (limit + 1.5):.0f}px"' if len(rows) > limit else ""
    html = f'<div class="lb-table"{height}>{html}</div>'
    if len(table) > len(rows):
        html += (
            f'<p class="lb-note">To keep this page small, only the first {len(rows):,} of '
            f"{len(table):,} rows are here. The full tables are in the tables folder.</p>"
        )
    show_html(_folded(html, title), f"A table of {len(table):,} rows")


def show_chart(chart: Any) -> None:
    """Show an Altair chart; nothing if it is None."""
    if chart is not None:
        from leverbook.reports.charts import chart_spec

        show_bundle(
            {CHART_TYPE: chart_spec(chart), "text/plain": "A chart; trust the notebook to see it"}
        )


def format_number(value: float) -> str:
    """Format with three significant digits or more, and no exponent in everyday ranges."""
    if value == 0:
        return "0"
    if isinstance(value, Integral) or abs(value) >= 1000:
        return f"{value:,.0f}"
    if abs(value) < 1e-4:
        return f"{value:.1e}"
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _sort_key(value: Any) -> str:
    return f' data-order="{value:.10g}"' if _is_number(value) else ' data-order=""'


def prose(text: str) -> str:
    """Escape a sentence, and set what it has between backticks as code."""
    return _BACKTICKS.sub(r"<code>\1</code>", escape(text))


def _cell(value: Any, spec: str) -> str:
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return UNKNOWN
    if isinstance(value, Link):
        address = value.address if value.address[0] == "#" else f"./{value.address}"
        return f'<a href="{escape(address)}">{escape(value.text)}</a>'
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        if not math.isfinite(value):
            return UNKNOWN
        return _NEGATIVE_ZERO.sub("", format(value, spec)) if spec else format_number(value)
    text = str(value)
    is_sentence = text.endswith((".", "?"))
    if len(text) <= LONG_TEXT_CHARS or is_sentence:
        return prose(text)
    return _folded(f"<code>{escape(text)}</code>", text[: LONG_TEXT_CHARS - 20] + "…")


def _pairs(points: Iterable[str | tuple[str, str]]) -> list[tuple[str, str]]:
    return [("", point) if isinstance(point, str) else point for point in points]


def _bullets(pairs: list[tuple[str, str]]) -> str:
    items = ""
    for lead, text in pairs:
        first, *more = prose(text).split("\n")
        items += f"<li><b>{prose(lead)}</b> {first}{''.join(f'<div>{m}</div>' for m in more)}</li>"
    return f"<ul>{items}</ul>" if items else ""


def _folded(html: str, title: str | None) -> str:
    return f"<details><summary>{escape(title)}</summary>{html}</details>" if title else html
