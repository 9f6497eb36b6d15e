"""What a notebook's cell sends to the person or the program that runs it."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from leverbook.files import shipped
from leverbook.redaction import hide

# JupyterLab draws this type offline, and nbformat accepts an object only under "+json".
CHART_TYPE = "application/vnd.vegalite.v5+json"
# In an output's metadata.
NOT_IN_REPORT = "leverbook_not_in_report"
MAX_PRINTED_WARNINGS = 8
# Marks that would turn the rest of a sentence around.
_DIRECTION_MARKS = re.compile("[\u202a-\u202e\u2066-\u2069]")


def progress(message: str) -> None:
    """Tell the person waiting what is happening. Reports leave this out."""
    print(hide(message), file=sys.stderr, flush=True)


def glue(name: str, value: Any) -> None:
    """Store a JSON value as a scrap, without the seconds that importing scrapbook takes."""
    encoder = "text" if isinstance(value, str) else "json"
    scrap = {"name": name, "data": value, "encoder": encoder, "version": 1}
    show_bundle(
        {f"application/scrapbook.scrap.{encoder}+json": scrap},
        {"scrapbook": {"name": name, "data": True, "display": False}},
    )


def show_html(html: str, text: str, metadata: dict[str, Any] | None = None) -> None:
    html = _DIRECTION_MARKS.sub("\N{REPLACEMENT CHARACTER}", html)
    # The two classes stop JupyterLab from reading dollar signs as mathematics.
    wrapped = f'<div class="lb tex2jax_ignore mathjax_ignore">{html}</div>'
    show_bundle({"text/html": wrapped, "text/plain": text}, metadata)


def show_bundle(bundle: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
    from IPython.display import display

    display(bundle, metadata=metadata, raw=True)


def show_styles() -> None:
    """Make results look in JupyterLab as they do in a report."""
    css = shipped("templates", "outputs.css").read_text(encoding="utf-8")
    show_bundle({"text/html": f"<style>{css}</style>", "text/plain": ""}, {NOT_IN_REPORT: True})


def show_answer_and_link(summary: str, report: Path) -> None:
    link = f'<a href="{quote(os.path.relpath(report))}">{escape(str(report))}</a>'
    html = f'<p class="lb-alert lb-neutral"><b>{escape(summary)}</b><br>Report: {link}</p>'
    show_html(html, f"{summary}\nReport: {report}", {NOT_IN_REPORT: True})


def warning_lines(result: Mapping[str, Any]) -> list[str]:
    warnings = result["warnings"]
    lines = [f"warning: {printable(warning)}" for warning in warnings[:MAX_PRINTED_WARNINGS]]
    if len(warnings) > MAX_PRINTED_WARNINGS:
        lines.append(f"{len(warnings) - MAX_PRINTED_WARNINGS} more are in result.json.")
    return lines


def answer_lines(result: Mapping[str, Any], report: Path) -> list[str]:
    return [printable(result["summary"]), f"Report: {report}"]


def printable(text: str) -> str:
    """Keep secrets, and the control characters in users' text, away from the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in hide(text))
