"""Charts of a sweep. Each is None when there is nothing to draw."""

from __future__ import annotations

from typing import Any

from leverbook.hardware import MODES
from leverbook.hardware.partitions import Comparison
from leverbook.reports.charts import BAD, PALETTE, WIDTH, alt

_INK = "#1c2530"
_COLOURS = dict(zip(MODES, [PALETTE[i] for i in (0, 1, 5, 2, 4)], strict=True))
_MOST_POINTS = 4000


def throughput_chart(comparison: Comparison) -> Any:
    """Each mode's total throughput, with its interval."""
    if not comparison.totals:
        return None
    base = _modes(comparison).encode(y=alt.Y("mode:N", sort=list(comparison.totals), title=None))
    x = alt.X("throughput:Q", title=f"Total throughput ({comparison.unit})")
    bars = base.mark_bar(size=20).encode(x=x.axis(tickCount=8), color=_colour(comparison))
    spans = base.mark_rule(color=_INK, size=2).encode(x="throughput_low:Q", x2="throughput_high:Q")
    return (bars + spans).properties(width=WIDTH, height=alt.Step(32))


def tradeoff_chart(comparison: Comparison, max_latency_ms: float | None = None) -> Any:
    """Total throughput against the worst partition's latency, with the intervals of both."""
    if comparison.modes["latency_ms"].isna().all():
        return None
    base = _modes(comparison).transform_filter("isValid(datum.latency_ms)")
    reach = 1.12 * max(comparison.modes["latency_ms"].max(), max_latency_ms or 0)
    x = alt.X("latency_ms:Q", title="Worst partition's mean latency (ms)")
    x = x.scale(domain=[0, float(reach)], clamp=True).axis(tickCount=8)
    y = alt.Y("throughput:Q", title=f"Total throughput ({comparison.unit})")
    top = 1.12 * comparison.modes[["throughput", "throughput_high"]].max(axis=None)
    points = base.encode(
        x=x, y=y.scale(domain=[0, float(top)]).axis(tickCount=6), color=_colour(comparison)
    )
    layers = [
        points.mark_circle(size=130, opacity=1),
        points.mark_text(dx=9, dy=-11, align="left", fontSize=13, fontWeight=600).encode(
            text="mode:N"
        ),
        points.mark_rule().encode(y="throughput_low:Q", y2="throughput_high:Q"),
        points.mark_rule().encode(x="latency_low_ms:Q", x2="latency_high_ms:Q"),
    ]
    if max_latency_ms is not None:
        limit = alt.Chart({"values": [{"latency_ms": max_latency_ms}]}).encode(x="latency_ms:Q")
        layers += [
            limit.mark_rule(color=BAD, strokeDash=[5, 4]),
            limit.mark_text(color=BAD, text="limit", align="left", dx=5).encode(y=alt.value(8)),
        ]
    return alt.layer(*layers).properties(width=WIDTH, height=300)


def partition_chart(comparison: Comparison) -> Any:
    """How far each partition lies from the mean of its run."""
    readings = comparison.partitions
    runs = readings.groupby(["mode", "repeat"])["throughput"]
    split = readings.assign(deviation=readings["throughput"] / runs.transform("mean") - 1)
    split = split[runs.transform("size") > 1].head(_MOST_POINTS)
    if split.empty:
        return None
    reach = max(0.05, 1.1 * float(split["deviation"].abs().max()))
    x = alt.X("deviation:Q", title="Throughput against the mean of the run's partitions")
    return (
        alt.Chart(split)
        .mark_circle(size=70, opacity=0.6)
        .encode(
            x=x.axis(format="+.0%", tickCount=8).scale(domain=[-reach, reach]),
            y=alt.Y("mode:N", sort=list(comparison.totals), title=None),
            color=_colour(comparison),
            tooltip=[
                "partition:Q",
                "repeat:Q",
                alt.Tooltip("hsa_index:Q", title="HSA index"),
                alt.Tooltip("throughput:Q", format=",.4~r"),
            ],
        )
        .properties(width=WIDTH, height=alt.Step(32))
    )


def _modes(comparison: Comparison) -> Any:
    return alt.Chart(comparison.modes[comparison.modes["status"] == "measured"]).encode(
        tooltip=[
            "mode:N",
            "partitions:Q",
            alt.Tooltip("throughput:Q", title=comparison.unit, format=",.4~r"),
            alt.Tooltip("latency_ms:Q", title="worst latency (ms)", format=",.4~r"),
        ]
    )


def _colour(comparison: Comparison) -> Any:
    modes = list(comparison.totals)
    scale = alt.Scale(domain=modes, range=[_COLOURS[mode] for mode in modes])
    return alt.Color("mode:N", scale=scale, legend=None)
