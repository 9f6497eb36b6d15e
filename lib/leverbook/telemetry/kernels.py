"""The kernels that Omnistat's kernel-trace collector saw."""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.telemetry.job import Telemetry


def top_kernels(telemetry: Telemetry) -> pd.DataFrame:
    """Return what Omnistat's kernel trace saw in the window, over all GPUs, largest first."""
    totals = {
        column: _kernel_totals(telemetry, metric)
        for column, metric in {"gpu_s": "kernel_time_s", "calls": "kernel_calls"}.items()
    }
    table = pd.DataFrame(totals, dtype=float).rename_axis("kernel").reset_index()
    table = table[table.gpu_s > 0].sort_values("gpu_s", ascending=False, ignore_index=True)
    return table.assign(
        mean_us=1e6 * table.gpu_s / table.calls.where(table.calls > 0),
        share=table.gpu_s / table.gpu_s.sum(),
    )


def dropped_kernels(telemetry: Telemetry) -> list[str]:
    """Warn if the kernel trace lost dispatches."""
    lost = sum(_kernel_totals(telemetry, "kernels_dropped").values())
    return (
        [f"The kernel trace dropped {lost:,.0f} dispatches, so its totals are low."] if lost else []
    )


def _kernel_totals(telemetry: Telemetry, metric: str) -> dict[str, float]:
    totals: dict[str, float] = {}
    start_s, end_s = telemetry.window
    for parts in telemetry.of(metric).values():
        for series in parts:
            # A series begins with the kernel's first work, and begins again with each process.
            steps = np.diff(series.values, prepend=0.0)
            steps = np.where(steps < 0, series.values, steps)
            inside = (series.times_s >= start_s) & (series.times_s <= end_s)
            totals[series.part] = totals.get(series.part, 0.0) + steps[inside].sum()
    return totals
