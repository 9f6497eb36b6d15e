"""Take apart the trace of a process that drives several GPUs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from leverbook.traces.intervals import Intervals, bounds
from leverbook.traces.model import Replayed, Trace, is_kind

# A GPU with less of the kernels' time than this was only touched, as by a stray tensor.
MIN_GPU_SHARE = 0.01
_NOTABLE_TURNS_SHARE = 0.2
POOLED = "GPUs are pooled: time is idle only when all of them are."


def split_by_gpu(trace: Trace) -> list[Trace]:
    """Return a trace for each GPU that did work. They share the host's tables."""
    devices = trace.gpu["device"].array
    if len(devices.categories) < 2 or trace.source.gpu_id is not None:
        return [trace]
    start, end = bounds(trace.gpu)
    busy = np.bincount(devices.codes, (end - start) * ~is_kind(trace.gpu, "transfer"))
    used = np.flatnonzero(busy > MIN_GPU_SHARE * busy.sum())
    if len(used) < 2:
        return [trace]
    ids = sorted(devices.categories[used], key=lambda name: (len(name), name))
    return [_one_gpu(trace, gpu_id) for gpu_id in ids]


def _one_gpu(trace: Trace, gpu_id: str) -> Trace:
    is_mine = (trace.gpu["device"] == gpu_id).to_numpy()
    gpu = trace.gpu[is_mine].reset_index(drop=True)
    for column in ("device", "stream"):
        gpu[column] = gpu[column].cat.remove_unused_categories()
    warnings = [warning for warning in trace.warnings if not warning.endswith(POOLED)]
    everything = Intervals.of(trace.gpu)
    share = (everything - Intervals.of(gpu)).total / (everything.end[-1] - everything.start[0])
    if share > _NOTABLE_TURNS_SHARE:
        warnings.append(
            f"{trace.path.name}: GPU {gpu_id} is idle for {share:.0%} of the time while another "
            "GPU of the same process works. If they hold parts of one model, that is their "
            "taking turns and not the host's fault: split the batch and pipeline its parts."
        )
    replayed = trace.replayed
    return replace(
        trace,
        gpu=gpu,
        warnings=warnings,
        source=replace(trace.source, gpu_id=gpu_id),
        replayed=replayed
        and Replayed(replayed.site[is_mine], replayed.call[is_mine], replayed.sites),
    )
