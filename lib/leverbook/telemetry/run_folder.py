"""The telemetry that `launch` left in a run folder."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from leverbook.errors import InputError
from leverbook.telemetry.counters import FIGURES, measure_counters
from leverbook.telemetry.energy import ENERGY_FIGURES, FULL_COVERAGE, measure_energy
from leverbook.telemetry.reading import read_telemetry

if TYPE_CHECKING:
    from leverbook.runs import Run

TELEMETRY_FOMS = (*ENERGY_FIGURES, *FIGURES)


def collected_in(run: Run | None) -> Path | None:
    """Return a run's telemetry folder, if a collector left samples in it."""
    if run and any(run.telemetry_folder.glob("*.jsonl*")):
        return run.telemetry_folder
    return None


def run_foms(run: Run) -> dict[str, float | None]:
    """Return energy, power and counter rates over a run's timed steps; None where unknown."""
    unknown: dict[str, float | None] = dict.fromkeys(TELEMETRY_FOMS)
    try:
        telemetry = read_telemetry(run.telemetry_folder, run=run)
    except InputError:
        return unknown
    if list(telemetry.window) != list(run.window or ()):
        return unknown
    energy = measure_energy(telemetry)
    # Runs are compared by these figures, and a lower bound would look like a saving.
    is_whole = (energy.coverage or 0) >= FULL_COVERAGE
    return unknown | (energy.foms if is_whole else {}) | measure_counters(telemetry).foms
