"""The one chart theme. Modules that draw take `alt` from here, so that it is in force."""

from __future__ import annotations

from typing import Any

import altair as alt

from leverbook.files import plain
from leverbook.stage import CHART_TYPE

__all__ = ["BAD", "GOOD", "MUTED", "PALETTE", "WARN", "WIDTH", "alt", "chart_spec"]

# Fixed, because a "container" width sends JupyterLab into a redraw loop.
WIDTH = 720
FULL_WIDTH = 940
PALETTE = [
    "#2f6db5",
    "#e8871e",
    "#2a9d8f",
    "#c8403c",
    "#8661c1",
    "#c9a227",
    "#d672a8",
    "#5bb5e0",
    "#8c6d52",
    "#7f8a96",
]
GOOD, WARN, BAD, MUTED = "#23865a", "#c77700", "#c8403c", "#aab3bd"
_INK, _SOFT_INK, _RULE = "#1c2530", "#2f3a46", "#e6eaee"
_FONT = "system-ui, -apple-system, 'Segoe UI', Roboto, 'Helvetica Neue', Arial, sans-serif"


@alt.theme.register("leverbook", enable=True)
def _theme() -> Any:
    text = {"labelColor": _SOFT_INK, "labelFontSize": 12.5, "titleColor": _SOFT_INK}
    text |= {"titleFontSize": 12, "titleFontWeight": 500}
    return {
        "config": {
            "font": _FONT,
            "background": "white",
            "view": {"continuousWidth": WIDTH, "continuousHeight": 240, "stroke": None},
            "mark": {"color": PALETTE[0]},
            "range": {"category": PALETTE},
            "axis": {**text, "gridColor": _RULE, "domainColor": MUTED, "tickColor": MUTED},
            "axisY": {"labelLimit": 300},
            "legend": {**text, "orient": "top", "labelLimit": 260},
            "header": text,
            "title": {"anchor": "start", "color": _INK, "fontSize": 14, "fontWeight": 600},
        }
    }


def chart_spec(chart: Any) -> dict[str, Any]:
    """Return a chart as strict JSON, without Altair's slow check against the schema."""
    return _for_jupyterlab(chart.to_dict(validate=False))


def _for_jupyterlab(spec: dict[str, Any]) -> dict[str, Any]:
    return plain(spec) | {"$schema": "https://vega.github.io/schema/vega-lite/v5.json"}


def _render(spec: dict[str, Any], **_: Any) -> Any:
    return {CHART_TYPE: _for_jupyterlab(spec), "text/plain": "A chart"}


alt.utils.schemapi.disable_debug_mode()
alt.renderers.register("leverbook", _render)
alt.renderers.enable("leverbook")
