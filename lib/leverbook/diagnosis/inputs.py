"""What an analysis is of: traces, a run folder, telemetry, or with none of them the sample."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leverbook.diagnosis.sample import sample_telemetry
from leverbook.errors import InputError
from leverbook.runs import Run, is_run, read_run
from leverbook.telemetry import TELEMETRY_FOMS
from leverbook.traces import Recording, matrix_tflops, sample_folder


@dataclass
class Inputs:
    path: str | None
    telemetry: str | None
    run: Run | None = None
    is_sample: bool = False

    @property
    def traces(self) -> str | list[Path]:
        return self.run.traces if self.run else self.path or []

    @property
    def hosts(self) -> dict[int, str] | None:
        ranks = self.run.ranks if self.run else None
        return None if ranks is None else dict(zip(ranks["rank"], ranks["host"], strict=True))

    @property
    def timed_step_s(self) -> float | None:
        """A run's step time with the profiler off."""
        return self.run.foms.get("step_time_s") if self.run else None

    @property
    def failure(self) -> str | None:
        """Why the run failed, if it is a run and did."""
        return self.run.failure.message if self.run and self.run.failure else None

    def foms(self, recording: Recording) -> dict[str, Any]:
        """Return the headline figures of the traces. A run's own, being unprofiled, come first."""
        timed = self.run.foms if self.run else {}
        return {
            "step_time_s": recording.step_time_s,
            "samples_per_s": None,
            **dict.fromkeys(TELEMETRY_FOMS),
            "matrix_tflops": matrix_tflops(recording),
            "traced_step_time_s": recording.step_time_s,
        } | {name: value for name, value in timed.items() if value is not None}


def find_inputs(path: str | None, telemetry: str | None) -> Inputs:
    """Return what to analyze. Only when neither is given is that the synthetic sample."""
    if path is None and telemetry is None:
        return Inputs(str(sample_folder()), str(sample_telemetry()), is_sample=True)
    if not (path or "").strip() and not (telemetry or "").strip():
        raise InputError("path: is empty; name a trace, or leave it out to see the sample.")
    if not path:
        return Inputs(None, telemetry)
    path = str(Path(path).expanduser().absolute())
    return Inputs(path, telemetry, read_run(path) if is_run(path) else None)
