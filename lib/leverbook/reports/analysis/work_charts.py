"""Charts of ops and kernels."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from leverbook.reports.charts import MUTED, WIDTH, alt
from leverbook.traces import Recording

MAX_BARS = 14
MAX_ROOFLINE_POINTS = 300


def bar_chart(table: pd.DataFrame, key: str) -> Any:
    """The largest rows of a table from `work_by`."""
    rows = table[table["ms"] > 0].head(MAX_BARS)[[key, "ms", "share", "calls"]]
    if rows.empty:
        return None
    base = alt.Chart(rows).encode(
        x=alt.X("ms:Q", title="ms", axis=alt.Axis(tickCount=8)),
        y=alt.Y(f"{key}:N", title=None, sort=None),
        tooltip=[
            f"{key}:N",
            alt.Tooltip("ms:Q", format=",.3f"),
            alt.Tooltip("calls:Q", format=",.0f"),
        ],
    )
    shares = base.mark_text(align="left", dx=4, color="#566270").encode(
        text=alt.Text("share:Q", format=".1%")
    )
    return (base.mark_bar() + shares).properties(width=WIDTH, height=22 * len(rows))


def roofline_chart(recording: Recording, modelled: pd.DataFrame) -> Any:
    """Each op and shape against the device's limits, for the type that takes most time."""
    is_notable = modelled["gpu_ms"] >= modelled["gpu_ms"].sum() / 1000
    rows = modelled[is_notable & (modelled["flops_per_call"] > 0)].head(MAX_ROOFLINE_POINTS)
    if rows.empty:
        return None
    rows = rows.assign(intensity=rows["flops_per_call"] / rows["bytes_per_call"])
    log = alt.Scale(type="log", nice=False, padding=16)
    x = alt.X(
        "intensity:Q",
        title="FLOP per byte",
        scale=log,
        axis=alt.Axis(values=_decades(rows["intensity"]), format="~r"),
    )
    y = alt.Y(
        "tflops_per_s:Q",
        title="TFLOP/s",
        scale=log,
        axis=alt.Axis(values=_decades(rows["tflops_per_s"]), format="~r"),
    )
    shown = ["op", "shape", "family", "dtype", "intensity", "tflops_per_s", "tb_per_s", "gpu_ms"]
    chart: Any = (
        alt.Chart(rows[shown])
        .mark_circle(opacity=0.75)
        .encode(
            x=x,
            y=y,
            color=alt.Color("family:N", title=None),
            size=alt.Size("gpu_ms:Q", legend=None, scale=alt.Scale(range=[25, 700])),
            tooltip=[
                "op:N",
                "shape:N",
                "dtype:N",
                alt.Tooltip("gpu_ms:Q", title="ms", format=",.3f"),
                alt.Tooltip("tflops_per_s:Q", title="TFLOP/s", format=",.3~r"),
                alt.Tooltip("tb_per_s:Q", title="TB/s", format=".3~r"),
            ],
        )
    )
    peak = recording.shown[0].peak
    limits = rows.groupby(["dtype", "peak_tflops"])["gpu_ms"].sum()
    if peak and len(limits):
        dtype, tflops = limits.idxmax()
        roofs = {
            f"Peak ({dtype})": (tflops, peak.memory_tb_per_s),
            "Attainable": (tflops * peak.attainable_share(dtype), peak.attainable_tb_per_s),
        }
        low, high = (
            rows["intensity"].min(),
            max(rows["intensity"].max(), 3 * tflops / peak.memory_tb_per_s),
        )
        points = [
            {"roof": name, "intensity": at, "tflops_per_s": min(top, at * bandwidth)}
            for name, (top, bandwidth) in roofs.items()
            for at in (min(low, top / bandwidth), top / bandwidth, high)
        ]
        lines = alt.Chart(pd.DataFrame(points)).mark_line(color=MUTED)
        chart = (
            lines.encode(
                x=x, y=y, strokeDash=alt.StrokeDash("roof:N", title=None, sort=list(roofs))
            )
            + chart
        )
    return chart.properties(width=WIDTH + 100, height=320)


def _decades(values: pd.Series) -> list[float]:
    return [10.0**power for power in range(int(np.floor(np.log10(values.min()))), 6)]
