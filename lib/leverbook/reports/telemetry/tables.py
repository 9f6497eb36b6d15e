"""Tables and sentences about telemetry."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from leverbook.reports.display import Tone, alert, format_number, say, show_table, tiles

if TYPE_CHECKING:
    from leverbook.diagnosis import Statement
    from leverbook.telemetry import Counters, Energy, Telemetry

DEVICES_LISTED = 64
LABELS = {
    "utilization_pct": "Utilization (%)",
    "power_w": "Power (W)",
    "peak_memory_gib": "Peak memory (GiB)",
    "peak_memory_pct": "Peak memory (%)",
    "memory_busy_pct": "Memory busy (%)",
    "clock_mhz": "Clock (MHz)",
    "busy_clock_mhz": "Clock when busy (MHz)",
    "memory_clock_mhz": "Memory clock (MHz)",
    "peak_temperature_c": "Peak temperature (°C)",
    "peak_memory_temperature_c": "Peak memory temperature (°C)",
    "throttle_events": "Throttle events",
    "correctable_errors": "Corrected errors",
    "uncorrectable_errors": "Uncorrected errors",
    "xid_errors": "Xid errors",
    "xgmi_read_gb_per_s": "xGMI read (GB/s)",
    "xgmi_write_gb_per_s": "xGMI write (GB/s)",
    "cpu_busy_pct": "CPUs busy (%)",
    "iowait_pct": "CPUs waiting for I/O (%)",
    "io_read_mb_per_s": "Storage read (MB/s)",
    "io_write_mb_per_s": "Storage write (MB/s)",
    "network_rx_mb_per_s": "Network in (MB/s)",
    "network_tx_mb_per_s": "Network out (MB/s)",
    "node_energy_j": "Whole node's energy (J)",
    "matrix_tflops": "Matrix TFLOP/s",
    "vector_tflops": "Vector TFLOP/s",
    "hbm_read_gb_per_s": "HBM read (GB/s)",
    "hbm_write_gb_per_s": "HBM write (GB/s)",
}


def show_devices(usage: pd.DataFrame, noun: str) -> None:
    """Show each figure's range over the devices, naming its ends, and folded, every device."""
    known = {name: label for name, label in LABELS.items() if name in usage and usage[name].count()}
    if not known:
        return
    table = usage.set_index("name")[list(known)]
    if len(table) == 1:
        one = pd.DataFrame({"figure": list(known.values()), "value": table.iloc[0].to_numpy()})
        show_table(one, {"figure": table.index[0], "value": "Value"})
        return
    median, lowest, highest = table.median(), table.min(), table.max()
    noticeable = 0.01 * highest
    ranges = {"Figure": pd.Series(known), "Median": median}
    ranges |= {
        "Lowest": lowest,
        "lowest_on": table.idxmin().where(median - lowest > noticeable, ""),
    }
    ranges |= {
        "Highest": highest,
        "highest_on": table.idxmax().where(highest - median > noticeable, ""),
    }
    labels = {name: "On" if name.endswith("_on") else name for name in ranges}
    show_table(pd.DataFrame(ranges), labels | {"Figure": f"Over {len(table):,} {noun}s"})
    show_table(usage, {"name": "Name"} | known, limit=DEVICES_LISTED, title=f"Each {noun}")


def show_outliers(outliers: pd.DataFrame) -> None:
    columns: dict[str, Any] = {"name": "Outlier", "figure": "Figure", "value": "Value"}
    columns |= {"median": "Median", "difference": ("Difference", "+.0%")}
    show_table(outliers.assign(figure=outliers.figure.map(LABELS)), columns, limit=12)


def describe_source(telemetry: Telemetry, gpus: pd.DataFrame) -> str:
    """Say what was sampled, how often, and which time the figures cover."""
    models = " and ".join(sorted({telemetry.models.get(gpu, "") for gpu in telemetry.gpus} - {""}))
    what = _count(len(telemetry.hosts), "host")
    if len(gpus):
        what = f"{_count(len(gpus), 'GPU')}{f' ({models})' if models else ''} on {what}"
    text = f"Job {telemetry.job}: {what}" if telemetry.job else what
    if not telemetry.interval_s > 0:
        return f"{text}, sampled once."
    text += (
        f", sampled every {telemetry.interval_s:.2g} s. Figures cover {telemetry.window_name}: "
        f"{_duration(telemetry.window.seconds)}, from {telemetry.window}."
    )
    if len(gpus) and (unused := (~gpus.used).sum()):
        text += f" {_count(unused, 'GPU')} did no work, and count in energy but not in idle time."
    return text


def show_totals(
    telemetry: Telemetry, gpus: pd.DataFrame, energy: Energy, counters: Counters
) -> None:
    """Show telemetry's headline figures."""
    if len(gpus):
        used = gpus[gpus.used] if gpus.used.any() else gpus
        utilization, tflops = used.utilization_pct.mean(), counters.foms["matrix_tflops"]
        tiles(
            {
                f"utilization of {_count(len(used), 'GPU')}": f"{utilization:.0f}%"
                if utilization >= 0
                else None,
                f"of GPU energy in {_duration(telemetry.window.seconds)}": _si(
                    energy.energy_j, "J"
                ),
                "mean power of all GPUs": _si(energy.mean_power_w, "W"),
                "a sample": _si(energy.energy_per_sample_j, "J"),
                "matrix TFLOP/s a GPU, by counters": None
                if tflops is None
                else format_number(tflops),
            }
        )


def show_energy(telemetry: Telemetry, energy: Energy) -> None:
    if not telemetry.gpus:
        return
    if energy.energy_j is None:
        say(energy.unknown["energy_j"])
        return
    counted = energy.gpus[energy.gpus.method == "counter"]
    sentences = [
        f"The GPUs used {_si(energy.energy_j, 'J')} ({format_number(energy.energy_j / 3.6e6)} kWh)."
    ]
    if len(counted):
        sentences.append(f"For {len(counted):,} of {len(energy.gpus):,} that is from a counter.")
    else:
        sentences.append("With no counter to use, that is integrated power.")
    if counted.ratio.count():
        apart = (counted.ratio - 1).abs().max()
        sentences.append(f"Integrated power is within {apart:.1%} of each.")
    if telemetry.shares_sensor:
        sentences.append(
            "The partitions or dies of a card share a power sensor, which counts once."
        )
    if reason := energy.unknown.get("energy_per_sample_j"):
        sentences.append(f"Energy per sample is unknown. {reason}")
    say(*sentences)
    columns = {"name": "GPU", "energy_j": "Energy (J)", "method": "From", "counter_j": "Counter"}
    columns |= {"integrated_j": "Integrated power", "seconds": "Seconds measured"}
    show_table(energy.gpus, columns, limit=DEVICES_LISTED, title="Each GPU")


def show_counters(counters: Counters) -> None:
    if counters.by_counter.empty:
        return
    spread = " Each counter's GPUs stand for the rest." if counters.mode == "gpu-id" else ""
    unknown = [LABELS[figure] for figure in counters.unknown]
    say(
        f"The counters were sampled in {counters.mode} mode.{spread}",
        f"Not counted, and so unknown: {', '.join(unknown)}." if unknown else "",
    )
    rates = counters.by_counter.assign(figure=counters.by_counter.figure.map(LABELS))
    show_table(
        rates, {"figure": "Figure", "counter": "Counter", "rate": "Mean a GPU", "gpus": "GPUs"}
    )
    known = {name: LABELS[name] for name in counters.foms if name not in counters.unknown}
    show_table(counters.gpus, {"name": "GPU"} | known, limit=DEVICES_LISTED, title="Each GPU")


def show_windows(windows: pd.DataFrame) -> None:
    """Show the start of the kernel correlation table."""
    if windows.empty:
        return
    columns: dict[str, Any] = {"rank": "Rank", "time": "From (UTC)"}
    columns |= {"top_kernel": "Dominant kernel", "top_share": ("Fills", ".0%")}
    columns |= {"busy_share": ("All kernels", ".0%")}
    figures = (
        "power_w",
        "matrix_tflops",
        "vector_tflops",
        "hbm_read_gb_per_s",
        "hbm_write_gb_per_s",
    )
    columns |= {name: LABELS[name] for name in figures if windows[name].count()}
    times = windows.start.dt.strftime("%H:%M:%S.%f").str[:-3]
    show_table(windows.assign(time=times), columns, limit=40, title="Each window")


def show_statements(statements: Sequence[Statement]) -> None:
    tones: Mapping[bool | None, Tone] = {True: "good", False: "warn", None: "neutral"}
    for agrees, sentence in statements:
        alert(sentence, tone=tones[agrees])


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * int(number != 1)}"


def _duration(seconds: float) -> str:
    return f"{seconds / 60:,.0f} min" if seconds >= 600 else f"{format_number(seconds)} s"


def _si(value: float | None, unit: str) -> str | None:
    if value is None:
        return None
    for prefix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= size:
            return f"{format_number(value / size)} {prefix}{unit}"
    return f"{format_number(value)} {unit}"
