"""Charts of telemetry. None grows with the number of GPUs, beyond one cell for each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from leverbook.reports.analysis.time_charts import FULL_WIDTH
from leverbook.reports.charts import BAD, MUTED, PALETTE, alt
from leverbook.reports.telemetry.tables import LABELS

if TYPE_CHECKING:
    from leverbook.telemetry import Telemetry

MOST_LINES = 4
FEWEST_CELLS, MOST_CELLS = 16, 4096
MOST_KERNELS = 5
_PANELS = {
    "utilization_pct": ("GPU utilization (%)", 1),
    "power_w": ("Power (W)", 1),
    "clock_mhz": ("Clock (MHz)", 1),
    "temperature_c": ("Temperature (°C)", 1),
    "xgmi_read_bytes": ("xGMI read (GB/s)", 1e9),
    "cpu_busy_cores": ("Busy CPU cores", 1),
    "io_read_bytes": ("Storage read (MB/s)", 1e6),
    "network_rx_bytes": ("Network in (MB/s)", 1e6),
}
_LINE_COLOURS = [PALETTE[0], BAD, PALETTE[1], PALETTE[4], PALETTE[2]]


def fleet_chart(
    telemetry: Telemetry, timelines: Mapping[str, pd.DataFrame], picked: Iterable[str] = ()
) -> Any:
    """Draw a panel for each metric: the median device, the range, and the `picked` devices."""
    drawn = {}
    for metric, table in timelines.items():
        title, unit = _PANELS.get(metric, (metric, 1))
        if table.notna().any(axis=None):
            drawn[title] = table / unit
    if not drawn:
        return None
    known = {name for table in drawn.values() if len(table) > 1 for name in table.index}
    names = [name for name in dict.fromkeys(picked) if name in known][:MOST_LINES]
    last_s = telemetry.span.seconds
    window_s = [edge - telemetry.span.start_s for edge in telemetry.window]
    unit, unit_s = ("minutes", 60) if last_s > 600 else ("seconds", 1)
    marks = [edge / unit_s for edge in window_s if 0.01 * last_s < edge < 0.99 * last_s]
    panels = [
        _panel(
            title,
            table.rename(columns=lambda moment: round(moment / unit_s, 3)),
            names,
            marks,
            alt.X(
                "time:Q",
                title=f"{unit} since the first sample" if number == len(drawn) else None,
                scale={"domain": [0, last_s / unit_s], "nice": False},
                axis={"grid": False, "tickCount": 10},
            ),
        )
        for number, (title, table) in enumerate(drawn.items(), 1)
    ]
    return alt.vconcat(*panels, spacing=10)


def _panel(title: str, table: pd.DataFrame, names: list[str], marks: list[float], x: Any) -> Any:
    band = pd.DataFrame({"lowest": table.min(), "highest": table.max(), "sampled": table.count()})
    lines = pd.concat(
        [table.median().to_frame("median").T, table.loc[table.index.intersection(names)]]
    )
    lines = lines.rename_axis("device").reset_index().melt("device", var_name="time")
    axis = {"title": None, "axis": {"tickCount": 3, "minExtent": 44}}
    colour = alt.Color(
        "device:N", title=None, scale={"domain": ["median", *names], "range": _LINE_COLOURS}
    )
    layers = [
        alt.Chart(band.round(2).rename_axis("time").reset_index())
        .mark_area(color=MUTED, opacity=0.4)
        .encode(x, alt.Y("lowest:Q", **axis), alt.Y2("highest:Q"))
        .encode(tooltip=["time:Q", "lowest:Q", "highest:Q", "sampled:Q"]),
        alt.Chart(lines.round(2))
        .mark_line(strokeWidth=1.6)
        .encode(x, alt.Y("value:Q", **axis), colour, tooltip=["device:N", "time:Q", "value:Q"]),
    ]
    if marks:
        rules = alt.Chart(pd.DataFrame({"time": marks})).mark_rule(strokeDash=[4, 3], color="gray")
        layers.append(rules.encode(x))
    heading = {"text": title, "fontSize": 12, "fontWeight": 500}
    return alt.layer(*layers).properties(width=FULL_WIDTH, height=80, title=heading)


def gpu_map(gpus: pd.DataFrame, outliers: pd.DataFrame) -> Any:
    """Draw a cell for each GPU, with hosts across, coloured by the first outlier's figure."""
    if outliers.empty or len(gpus) < FEWEST_CELLS:
        return None
    column = outliers.figure.iloc[0]
    title = LABELS[column]
    cells = gpus[["name", "host", "gpu", column]].rename(columns={column: "value"})
    if len(cells) > MOST_CELLS:
        distance = (cells.value - cells.value.median()).abs().groupby(cells.host).max()
        oddest = distance.nlargest(MOST_CELLS // cells.gpu.nunique()).index
        cells, title = cells[cells.host.isin(oddest)], f"{title}, on the hosts that differ most"
    hosts = cells.host.nunique()
    labels = {"labelAngle": 0 if hosts <= 8 else -45, "labelOverlap": "greedy", "ticks": False}
    if hosts > 32:
        labels["values"] = list(cells.host.unique()[:: hosts // 16])
    # Centred on the median, so that ordinary GPUs fade and outliers on either side show.
    median = float(cells.value.median())
    reach = float((cells.value - median).abs().max())
    scale: dict[str, Any] = {
        "range": [PALETTE[0], "#eef1f4", BAD],
        "domain": [median - reach, median, median + reach],
    }
    scale["interpolate"] = "rgb"
    return (
        alt.Chart(cells.round(1), title=title)
        .mark_rect(stroke="white", strokeWidth=1 if hosts <= 64 else 0)
        .encode(
            alt.X("host:N", title=None, sort=None, axis=labels),
            alt.Y("gpu:N", title="GPU", sort=None, axis={"labelOverlap": True}),
            alt.Color("value:Q", title=None, scale=scale, legend={"orient": "right"}),
            tooltip=["name:N", "value:Q"],
        )
        .properties(
            width=min(FULL_WIDTH - 60, 80 * hosts), height=min(260, 18 * cells.gpu.nunique())
        )
    )


def correlation_chart(table: pd.DataFrame) -> Any:
    """Draw the first rank's windows: power and rates, coloured by the dominant kernel."""
    if table.empty:
        return None
    rows = table[table["rank"] == table["rank"].iloc[0]]
    figures = {
        "power_w": "W",
        "matrix_tflops": "matrix TFLOP/s",
        "hbm_read_gb_per_s": "HBM read GB/s",
    }
    figures = {column: unit for column, unit in figures.items() if rows[column].notna().any()}
    kernels = rows.top_kernel.fillna("no kernel").str[:60]
    common = kernels.value_counts().index[:MOST_KERNELS]
    start_s = (rows.start - rows.start.iloc[0]).dt.total_seconds()
    bars = rows[[*figures, "top_share"]].assign(
        start=start_s,
        end=start_s + rows.seconds,
        kernel=kernels.where(kernels.isin(common), "other"),
    )
    panels = [
        alt.Chart(bars.round(3))
        .mark_rect(stroke="white", strokeWidth=0.5)
        .encode(
            alt.X(
                "start:Q",
                title="seconds" if number == len(figures) else None,
                scale={"nice": False},
                axis={"tickCount": 10},
            ),
            alt.X2("end:Q"),
            alt.Y(f"{column}:Q", title=unit, axis={"tickCount": 3, "minExtent": 44}),
            alt.Y2(datum=0),
            alt.Color("kernel:N", title=None, legend={"columns": 2, "labelLimit": 340}),
            tooltip=["kernel:N", alt.Tooltip("top_share:Q", format=".0%"), f"{column}:Q"],
        )
        .properties(width=FULL_WIDTH, height=90)
        for number, (column, unit) in enumerate(figures.items(), 1)
    ]
    title = f"Rank {rows['rank'].iloc[0]} on {rows.name.iloc[0]}, by each window's dominant kernel"
    return alt.vconcat(*panels, spacing=10, title=title) if panels else None
