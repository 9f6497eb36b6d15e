"""Telemetry for the embedded sample: what the imagined job's sensors would have read."""

from __future__ import annotations

import hashlib
import inspect
from pathlib import Path

import numpy as np

from leverbook.telemetry import Exported, Floats, SyntheticJob, json_lines
from leverbook.telemetry.sources import write_export
from leverbook.traces import Intervals, load_trace, sample_folder

INTERVAL_S = 0.1
BEFORE_TRACE_S = 3
JOB_S = 75
_GEMM_TFLOPS, _IDLE_W, _GEMM_W, _OTHER_W = 575, 150, 740, 480


def sample_telemetry() -> Path:
    """Return the export that goes with the sample's traces, writing it on first use."""
    folder = sample_folder()
    code = b"".join(Path(path).read_bytes() for path in (__file__, inspect.getfile(SyntheticJob)))
    name = f"{folder.name}-synthetic-{hashlib.sha256(code).hexdigest()[:8]}.jsonl.gz"
    if not (target := folder.with_name(name)).exists():
        series = [s for path in sorted(folder.glob("rank-*")) for s in _of_rank(path)]
        write_export(json_lines(series), target, "the sample")
    return target


def _of_rank(path: Path) -> list[Exported]:
    trace = load_trace(path)
    kernels = trace.gpu[trace.gpu.kind != "transfer"]
    step_ends = kernels.end_ns[kernels.name.str.contains("Adam")]
    first_ns, last_ns = step_ends.min(), step_ends.max()
    samples = np.arange(-1, round(JOB_S / INTERVAL_S) + 1)
    edges_ns = np.rint((samples * INTERVAL_S - BEFORE_TRACE_S) * 1e9).astype(np.int64)

    def share(running: Intervals) -> Floats:
        """Return the kernels' share of each interval; after the trace, its steps repeat."""
        laps, into_lap_ns = np.divmod(edges_ns - first_ns, last_ns - first_ns)
        [lap_ns] = np.diff(running.before(np.array([first_ns, last_ns])))
        repeated = np.diff(laps * lap_ns + running.before(first_ns + into_lap_ns))
        is_traced = edges_ns[1:] < last_ns
        return np.where(is_traced, np.diff(running.before(edges_ns)), repeated) / np.diff(edges_ns)

    busy = share(Intervals.of(kernels))
    gemm = share(Intervals.of(kernels, kernels.name.str.startswith("Cijk").to_numpy(bool)))
    card = str(trace.gpu.device.iloc[0])
    job = SyntheticJob(
        hosts=[str(trace.host_name)],
        gpus=1,
        job="synthetic-sample",
        start_s=trace.origin_ns / 1e9 - BEFORE_TRACE_S,
        seconds=JOB_S,
        interval_s=INTERVAL_S,
        utilization_pct=100 * busy,
        power_w=_IDLE_W * (1 - busy) + _GEMM_W * gemm + _OTHER_W * (busy - gemm),
        matrix_tflops=_GEMM_TFLOPS * gemm,
        vector_tflops=12 * (busy - gemm),
        hbm_read_gb_per_s=700 * gemm + 1500 * (busy - gemm),
        noise=0.01,
    )
    return [
        series._replace(labels=series.labels | {"card": card})
        if "card" in series.labels
        else series
        for series in job.series()
        if "card" in series.labels or card == "0"
    ]
