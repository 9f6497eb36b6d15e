"""Charts of telemetry. None grows with the number of GPUs, beyond one cell for each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from leverbook.reports.charts import BAD, FULL_WIDTH, MUTED, PALETTE, alt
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
    drawn = {metric: table for metric, table in timelines.items() if table.notna().any(axis=None)}
    if not drawn:
        return None
    known = {name for table in drawn.values() if len(table) > 1 for name in table.index}
    names = [name for name in dict.fromkeys(picked) if name in known][:MOST_LINES]
    unit, unit_s = ("minutes", 60) if telemetry.span.seconds > 600 else ("seconds", 1)
    rows = pd.concat([_panel_rows(metric, table, names) for metric, table in drawn.items()])
    last = telemetry.span.seconds / unit_s
    x = alt.X(
        "time:Q",
        title=f"{unit} since the first sample",
        scale={"domain": [0, last], "nice": False},
        axis={"grid": False, "tickCount": 10},
    )
    y: dict[str, Any] = {"title": None, "axis": {"tickCount": 3, "minExtent": 44}}
    colours = {"domain": ["median", *names], "range": _LINE_COLOURS}
    band = alt.Chart().transform_filter("datum.device == 'median'")
    layers = [
        band.mark_area(color=MUTED, opacity=0.4).encode(
            x, alt.Y("lowest:Q", **y), alt.Y2("highest:Q"), tooltip=["lowest:Q", "highest:Q"]
        ),
        alt.Chart()
        .mark_line(strokeWidth=1.6)
        .encode(
            x,
            alt.Y("value:Q", **y),
            alt.Color("device:N", title=None, scale=colours),
            tooltip=["device:N", "time:Q", "value:Q"],
        ),
    ]
    for edge_s in set(telemetry.window) - set(telemetry.span):
        if 0 < (edge := float(edge_s - telemetry.span.start_s) / unit_s) < last:
            once = alt.Chart().transform_sample(1)
            layers.append(once.mark_rule(strokeDash=[4, 3], color="gray").encode(alt.XDatum(edge)))
    heading = {"labelOrient": "top", "labelAnchor": "start", "labelPadding": 4}
    panel = alt.Row("panel:N", title=None, sort=list(rows.panel.unique()), header=heading)
    return (
        alt.layer(*layers, data=rows.assign(time=rows.time / unit_s).round(3))
        .properties(width=FULL_WIDTH, height=80)
        .facet(row=panel, spacing=14)
        .resolve_scale(y="independent")
    )


def _panel_rows(metric: str, table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    title, per_unit = _PANELS.get(metric, (metric, 1))
    table = table / per_unit
    lines = {"median": {"value": table.median(), "lowest": table.min(), "highest": table.max()}}
    lines |= {name: {"value": table.loc[name]} for name in names if name in table.index}
    rows = pd.concat({k: pd.DataFrame(v) for k, v in lines.items()}, names=["device", "time"])
    return rows.reset_index().assign(panel=title)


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
    labels: dict[str, Any] = {
        "labelAngle": 0 if hosts <= 8 else -45,
        "labelOverlap": "greedy",
        "ticks": False,
    }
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
