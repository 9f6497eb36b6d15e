"""What rocprofv3's hardware counters measured of each kernel."""

from __future__ import annotations

import pandas as pd

from leverbook.reports.analysis.tables import filled_columns
from leverbook.reports.analysis.work_charts import roofline_chart
from leverbook.reports.display import format_number, say, show_chart, show_table
from leverbook.traces import Recording, category_of, counter_table, measured_table

_CALLS: dict[str, str | tuple[str, str]] = {
    "kernel": "Kernel",
    "calls": ("Calls", ",.0f"),
    "kernel_us": "µs a call",
}
_COLUMNS: dict[str, str | tuple[str, str]] = {
    **_CALLS,
    "time_share": ("Share", ".1%"),
    "gflop": "GFLOP, measured",
    "modelled_gflop": "GFLOP, modelled",
    "read_mb": "MB read",
    "written_mb": "MB written",
    "modelled_mb": "MB, modelled",
    "tflops_per_s": "TFLOP/s",
    "tb_per_s": "TB/s",
    "bound": "Bound by",
    "roofline_share": ("Of attainable", ".0%"),
}
_UNCOUNTED = {
    "flops_per_call": ("FLOPs", "the `SQ_INSTS_VALU_MFMA_MOPS_` counter of your data type"),
    "read_bytes": ("bytes read", "`FETCH_SIZE`"),
    "written_bytes": ("bytes written", "`WRITE_SIZE`"),
}


def show_measured(recording: Recording) -> dict[str, pd.DataFrame]:
    """Show the roofline from hardware counters, and return its tables. Without any, do nothing."""
    if not recording.counter_runs:
        return {}
    table, counters = measured_table(recording), counter_table(recording)
    say(*_gaps(table))
    points = table.assign(
        op=table["kernel"].map(_short),
        shape="",
        family=[category_of("", kernel) for kernel in table["kernel"]],
        gpu_ms=table["calls"] * table["kernel_us"] / 1e3,
        bytes_per_call=table[["read_bytes", "written_bytes"]].sum(axis=1),
    )
    show_chart(roofline_chart(recording, points[points["bytes_per_call"] > 0]))
    shown = table.assign(
        gflop=table["flops_per_call"] / 1e9,
        modelled_gflop=table["modelled_flops"] / 1e9,
        read_mb=table["read_bytes"] / 1e6,
        written_mb=table["written_bytes"] / 1e6,
        modelled_mb=table["modelled_bytes"] / 1e6,
        bound=table["bound"].replace("memory_bandwidth", "memory"),
    )
    show_table(shown, filled_columns(shown, _COLUMNS), limit=10)
    labels = {name: _CALLS.get(name, name) for name in counters}
    show_table(counters, labels, title="Every counter, as the mean of a call")
    return {"kernel_roofline": table, "kernel_counters": counters}


def describe_measured(recording: Recording) -> str:
    """Say what the kernel with the most time reached; nothing without counters."""
    if not recording.counter_runs:
        return ""
    table = measured_table(recording)
    top = table.iloc[0]
    rates = [
        f"{format_number(top[key])} {unit}"
        for key, unit in (("tflops_per_s", "TFLOP/s"), ("tb_per_s", "TB/s"))
        if top[key] > 0
    ]
    reach = f" and reaches {' and '.join(rates)}" if rates else ""
    share = top["roofline_share"]
    roofline = f", which is {share:.0%} of what is attainable" if share > 0 else ""
    return (
        f"Hardware counters measured {len(table):,} kernel{'s' * (len(table) > 1)}. The largest, "
        f"`{_short(top['kernel'])}`, takes {top['time_share']:.0%} of the time{reach}{roofline}."
    )


def _short(kernel: str) -> str:
    name = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    return (name.partition("<")[0].partition("(")[0] or name)[:60]


def _gaps(table: pd.DataFrame) -> list[str]:
    missing = [words for key, words in _UNCOUNTED.items() if table[key].isna().all()]
    gaps = []
    if missing:
        what, how = (" and ".join(column) for column in zip(*missing, strict=True))
        gaps.append(
            f"The {what} were not counted, so the rates leave them out; "
            f"add a pass of `rocprofv3 --pmc` with {how}."
        )
    if len(missing) < len(_UNCOUNTED) and table["roofline_share"].isna().all():
        gaps.append(
            "No peak is known for this GPU. Name it with `--gpu`, "
            "or set `peak_tflops` and `peak_tb_per_s`."
        )
    return gaps
