"""What a notebook's cell sends to the person or the program that runs it."""

from __future__ import annotations

import re
import sys
from typing import Any

# JupyterLab draws this type offline, and nbformat accepts an object only under "+json".
CHART_TYPE = "application/vnd.vegalite.v5+json"
# Marks that would turn the rest of a sentence around.
_DIRECTION_MARKS = re.compile("[\u202a-\u202e\u2066-\u2069]")


def progress(message: str) -> None:
    """Tell the person waiting what is happening. Reports leave this out."""
    print(message, file=sys.stderr, flush=True)


def glue(name: str, value: Any) -> None:
    """Store a JSON value as a scrap, without the seconds that importing scrapbook takes."""
    encoder = "text" if isinstance(value, str) else "json"
    scrap = {"name": name, "data": value, "encoder": encoder, "version": 1}
    show_bundle(
        {f"application/scrapbook.scrap.{encoder}+json": scrap},
        {"scrapbook": {"name": name, "data": True, "display": False}},
    )


def show_html(html: str, text: str) -> None:
    html = _DIRECTION_MARKS.sub("\N{REPLACEMENT CHARACTER}", html)
    # The two classes stop JupyterLab from reading dollar signs as mathematics.
    wrapped = f'<div class="lb tex2jax_ignore mathjax_ignore">{html}</div>'
    show_bundle({"text/html": wrapped, "text/plain": text})


def show_bundle(bundle: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
    from IPython.display import display

    display(bundle, metadata=metadata, raw=True)
