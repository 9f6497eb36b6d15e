"""Show results in a notebook and its report. Whatever text is passed in stays text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from html import escape
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import quote

from leverbook.stage import CHART_TYPE, show_bundle, show_html

if TYPE_CHECKING:
    import pandas as pd

Tone = Literal["good", "warn", "bad", "neutral"]

LONG_TEXT_CHARS = 110
UNKNOWN = "–"


def say(*sentences: str) -> None:
    """Show a paragraph."""
    if text := " ".join(filter(None, sentences)):
        show_html(f"<p>{escape(text)}</p>", text)


def alert(*sentences: str, tone: Tone = "warn") -> None:
    """Show each sentence as a notice. With none, show nothing."""
    if sentences:
        notices = (f'<p class="lb-alert lb-{tone}">{escape(text)}</p>' for text in sentences)
        show_html("".join(notices), "\n".join(sentences))


def headline(
    answer: str, points: Iterable[str | tuple[str, str]] = (), tone: Tone = "neutral"
) -> None:
    """Show a stage's answer. A point is a sentence, or a bold lead and the text after it."""
    pairs = _pairs(points)
    show_html(
        f'<div class="lb-headline lb-{tone}"><h2>{escape(answer)}</h2>{_bullets(pairs)}</div>',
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
    limit: int = 25,
    title: str | None = None,
) -> None:
    """Show the first `limit` rows, folded under `title` if one is given; nothing if empty.

    `columns` picks the columns and gives each a label, or a label and a format such as ".1%".
    """
    if table.empty:
        return
    chosen = {
        name: (look, "") if isinstance(look, str) else look
        for name, look in (columns or {name: str(name) for name in table.columns}).items()
    }
    top = table.head(limit)
    header, cells = [], []
    for name, (label, spec) in chosen.items():
        values = top[name].tolist()
        is_number = any(isinstance(v, Real) and not isinstance(v, bool) and v == v for v in values)
        style = ' class="lb-number"' if is_number else ""
        header.append(f"<th{style}>{escape(label)}</th>")
        cells.append([f"<td{style}>{_cell(value, spec)}</td>" for value in values])
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in zip(*cells, strict=True))
    html = f"<table><thead><tr>{''.join(header)}</tr></thead><tbody>{body}</tbody></table>"
    html = f'<div class="lb-table">{html}</div>'
    if len(table) > limit:
        html += f'<p class="lb-note">The first {limit:,} of {len(table):,} rows.</p>'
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
    if isinstance(value, Integral) or abs(value) >= 1000 or value == 0:
        return f"{value:,.0f}"
    if abs(value) < 1e-4:
        return f"{value:.1e}"
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def _cell(value: Any, spec: str) -> str:
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return UNKNOWN
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        if not math.isfinite(value):
            return UNKNOWN
        return format(value, spec) if spec else format_number(value)
    text = str(value)
    is_sentence = text.endswith((".", "?"))
    if len(text) <= LONG_TEXT_CHARS or is_sentence:
        return escape(text)
    return _folded(f"<code>{escape(text)}</code>", text[: LONG_TEXT_CHARS - 20] + "…")


def _pairs(points: Iterable[str | tuple[str, str]]) -> list[tuple[str, str]]:
    return [("", point) if isinstance(point, str) else point for point in points]


def _bullets(pairs: list[tuple[str, str]]) -> str:
    items = ""
    for lead, text in pairs:
        first, *more = escape(text).split("\n")
        items += f"<li><b>{escape(lead)}</b> {first}{''.join(f'<div>{m}</div>' for m in more)}</li>"
    return f"<ul>{items}</ul>" if items else ""


def _folded(html: str, title: str | None) -> str:
    return f"<details><summary>{escape(title)}</summary>{html}</details>" if title else html
