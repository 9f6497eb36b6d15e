"""The GPUs' energy over the window, from their counters, checked against their power."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.telemetry.job import Telemetry
from leverbook.telemetry.series import Device, device_name, listing
from leverbook.telemetry.totals import increase, integral
from leverbook.telemetry.usage import active_window

ENERGY_FIGURES = ("energy_j", "mean_power_w", "energy_per_sample_j")
# Sampled power misses bursts, so the counter is trusted through small differences.
NOTED_DIFFERENCE = 0.1
BROKEN_RATIO = 1.5
# With less of the GPUs' time measured than this, the total is called a lower bound.
FULL_COVERAGE = 0.97
# Start-up and shutdown are pointed out when the GPUs work for less of the job than this.
NOTED_ACTIVE_SHARE = 0.9


@dataclass(frozen=True)
class Energy:
    """Totals over all GPUs. One that is None has its reason in `unknown`."""

    gpus: pd.DataFrame = field(repr=False)
    energy_j: float | None
    mean_power_w: float | None
    energy_per_sample_j: float | None
    # The part of all GPUs' time in the window that was measured.
    coverage: float | None
    unknown: dict[str, str]
    warnings: list[str]

    @property
    def foms(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in ENERGY_FIGURES}


def measure_energy(telemetry: Telemetry, samples: float | None = None) -> Energy:
    """Add up the GPUs' energy. `samples` is how many were trained on, if no run says so."""
    if samples is not None and not samples > 0:
        raise InputError(f"samples: is {samples:g}; give how many were trained on, above zero.")
    sensors = [gpu for gpu in telemetry.gpus if gpu not in telemetry.shares_sensor]
    columns = ["name", "energy_j", "seconds", "method", "counter_j", "integrated_j", "ratio"]
    gpus = pd.DataFrame([_of_gpu(telemetry, gpu) for gpu in sensors], columns=columns)
    measured = gpus[gpus.seconds > 0]
    if measured.empty:
        reason = "The telemetry has no two readings of a GPU's power or energy in the window."
        unknown = dict.fromkeys(ENERGY_FIGURES, reason)
        return Energy(gpus, None, None, None, None, unknown, [])
    energy_j = float(measured.energy_j.sum())
    mean_power_w = float((measured.energy_j / measured.seconds).sum())
    reporting = len({host for host, _ in sensors})
    silent_nodes = max(telemetry.nodes, reporting) - reporting
    coverage = float(gpus.seconds.mean() / telemetry.window.seconds)
    coverage *= reporting / (reporting + silent_nodes)
    warnings, unknown = _counter_warnings(measured), {}
    if coverage < FULL_COVERAGE:
        short = list(gpus.name[gpus.seconds < FULL_COVERAGE * telemetry.window.seconds])
        if silent_nodes:
            short.insert(0, f"{silent_nodes} of the job's nodes")
        warnings.append(
            f"Energy is a lower bound: it covers {coverage:.0%} of the GPUs' time, since readings "
            f"are missing for {listing(short)}."
        )
        unknown["energy_per_sample_j"] = "Part of the energy was not measured."
    elif not (samples := samples or telemetry.samples):
        unknown["energy_per_sample_j"] = "Give the number of samples with `--set samples=N`."
    per_sample_j = energy_j / samples if samples and not unknown else None
    return Energy(gpus, energy_j, mean_power_w, per_sample_j, coverage, unknown, warnings)


def start_up_note(telemetry: Telemetry) -> list[str]:
    """Warn if nothing marked the training window and the job began or ended with idle GPUs."""
    active = active_window(telemetry) if telemetry.window == telemetry.span else None
    if not active or active.seconds > NOTED_ACTIVE_SHARE * telemetry.span.seconds:
        return []
    active_j = measure_energy(replace(telemetry, window=active)).energy_j
    start_s, end_s = (edge - telemetry.span.start_s for edge in active)
    used = f", and used {active_j:,.0f} J in that time" if active_j else ""
    return [
        f"The figures include start-up or shutdown. The GPUs work from second {start_s:.0f} to "
        f"{end_s:.0f}{used}; `--set window={start_s:.0f},{end_s:.0f}` leaves the rest out."
    ]


def _of_gpu(telemetry: Telemetry, gpu: Device) -> tuple:
    counter, power = telemetry.one("energy_j", gpu), telemetry.one("power_w", gpu)
    counter_j, counter_s = np.ravel(increase(counter, telemetry.window)) if counter else (0, 0)
    power_j, power_s = np.ravel(integral(power, telemetry.window)) if power else (0, 0)
    ratio = (counter_j / counter_s) / (power_j / power_s) if counter_s and power_j else np.nan
    is_broken = not counter_j or ratio > BROKEN_RATIO or ratio < 1 / BROKEN_RATIO
    chosen: tuple[float, float, str | None]
    if not is_broken and counter_s >= FULL_COVERAGE * power_s:
        chosen = (counter_j, counter_s, "counter")
    else:
        chosen = (power_j, power_s, "power") if power_s else (np.nan, 0.0, None)
    both = (counter_j if counter_s else np.nan, power_j if power_s else np.nan)
    return device_name(*gpu), *chosen, *both, ratio


def _counter_warnings(gpus: pd.DataFrame) -> list[str]:
    differing = gpus[(gpus.ratio - 1).abs() > NOTED_DIFFERENCE]
    outcomes = {"counter": "The counter was used.", "power": "Integrated power was used instead."}
    return [
        f"The energy counter of {listing(list(group.name))} disagrees with integrated power: it "
        f"reads {group.ratio.median():.3g} times as much. {outcomes[method]}"
        for method, group in differing.groupby("method")
    ]
