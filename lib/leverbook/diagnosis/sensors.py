"""An analysis's telemetry with its tables. Without telemetry, every answer is empty."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from leverbook import telemetry as measure
from leverbook.diagnosis.claims import Claim
from leverbook.diagnosis.correlation import Correlation, correlate
from leverbook.diagnosis.inputs import Inputs
from leverbook.diagnosis.telemetry import TelemetryLimits, telemetry_basis, telemetry_claims
from leverbook.diagnosis.witnesses import Statement, compare_witnesses
from leverbook.errors import InputError
from leverbook.traces import Recording


class Sensors:
    """`telemetry` is None where there is none. The other attributes exist only where there is."""

    def __init__(
        self, telemetry: measure.Telemetry | None, samples: float | None = None, *warnings: str
    ) -> None:
        self.telemetry, self.warnings = telemetry, list(warnings)
        self.foms: dict[str, float] = {}
        self.tables: dict[str, pd.DataFrame] = {}
        self.statements: list[Statement] = []
        self.correlation: Correlation | None = None
        if telemetry is None:
            return
        self.gpus, self.gaps = measure.gpu_usage(telemetry), measure.find_gaps(telemetry)
        self.hosts = measure.host_usage(telemetry, self.gpus)
        self.energy = measure.measure_energy(telemetry, samples)
        self.counters = measure.measure_counters(telemetry)
        self.kernels = measure.top_kernels(telemetry)
        self.warnings += measure.data_warnings(telemetry, self.gpus, self.gaps)
        self.warnings += [*self.energy.warnings, *self.counters.warnings]
        self.warnings += measure.start_up_note(telemetry) + measure.dropped_kernels(telemetry)
        self._measured = self.energy.foms | self.counters.foms
        self.foms = {name: value for name, value in self._measured.items() if value is not None}
        self.tables = {"gpus": self.gpus, "hosts": self.hosts, "gaps": self.gaps}
        self.tables |= {"energy": self.energy.gpus, "counters": self.counters.gpus}
        self.tables |= {"kernel_trace": self.kernels}

    def find_outliers(self, of_gpus: Mapping[str, float], of_hosts: Mapping[str, float]) -> None:
        """Add the tables of outliers, given the least distance from the median that matters."""
        if self.telemetry:
            self.tables["gpu_outliers"] = measure.find_outliers(self.gpus, of_gpus)
            self.tables["host_outliers"] = measure.find_outliers(self.hosts, of_hosts)

    def claims(self, limits: TelemetryLimits, recording: Recording) -> list[Claim]:
        return telemetry_claims(self.gpus, self.hosts, limits, recording) if self.telemetry else []

    def compare_with(
        self,
        recording: Recording,
        claims: Sequence[Claim],
        inputs: Inputs,
        comm_kernels: Sequence[str],
        ranks: int,
    ) -> None:
        """Line the first `ranks` traces up with the samples, and say where the two agree."""
        if not self.telemetry:
            return
        run = inputs.run
        places = run.ranks.set_index("rank")["gpu"].dropna().to_dict() if run else None
        self.correlation = correlate(
            self.telemetry, self.counters, recording.shown[:ranks], places, comm_kernels
        )
        self.tables["kernel_correlation"] = windows = self.correlation.table
        self.statements = compare_witnesses(recording, claims, self.gpus, self.hosts, windows)

    def record(self, foms: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the `telemetry` field of `result.json`."""
        if not self.telemetry:
            return None
        unknown = self.energy.unknown | self.counters.unknown
        return telemetry_basis(self.telemetry, self.counters.mode) | {
            "measured": [name for name in self._measured if name not in unknown],
            "unknown": {name: reason for name, reason in unknown.items() if foms[name] is None},
            "agreement": [statement._asdict() for statement in self.statements],
            "correlation_notes": self.correlation.notes if self.correlation else [],
        }


def read_sensors(
    inputs: Inputs,
    recording: Recording,
    keep_in: Path,
    job: str | None = None,
    window: list[Any] | None = None,
    samples: float | None = None,
    **reading: Any,
) -> Sensors:
    """Read the telemetry that was named, or a run's own. If a run's is damaged, only warn."""
    if source := inputs.telemetry or measure.collected_in(inputs.run):
        try:
            telemetry = measure.read_telemetry(
                source, job, window=window, run=inputs.run, keep_in=keep_in, **reading
            )
        except InputError as refusal:
            if inputs.telemetry or job or window or not len(recording):
                raise
            return Sensors(None, None, f"The run's telemetry was left out. {refusal}")
        return Sensors(telemetry, samples)
    if not len(recording):
        raise InputError(
            f"{inputs.path}: has neither traces nor telemetry; see why in its report.html."
        )
    if job or window:
        raise InputError("job and window: pick from telemetry, and there is none; add --telemetry.")
    return Sensors(None)
