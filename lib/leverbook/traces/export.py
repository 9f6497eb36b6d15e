"""Write chosen ranks and steps as one trace on one clock, for Perfetto."""

from __future__ import annotations

import gzip
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.files import PathLike, replacing
from leverbook.traces.discovery import EXPORT_MARK, is_export
from leverbook.traces.intervals import Intervals, bounds
from leverbook.traces.model import NS_PER_MS, Trace, is_kind, names_at, pick
from leverbook.traces.ranks import clock_offsets, match_collectives
from leverbook.traces.recording import Recording
from leverbook.traces.steps import host_steps
from leverbook.traces.summary import Summary

_Event = dict[str, Any]
_HOST_TABLES = {
    "annotations": "user_annotation",
    "frames": "python_function",
    "ops": "cpu_op",
    "calls": "cuda_runtime",
}
# Room between ranks' process ids, so that each rank's tracks stay together.
_PROCESSES_PER_RANK = 100


def export_aligned(
    recording: Recording,
    path: PathLike,
    ranks: Sequence[int] = (),
    steps: Sequence[int] = (),
    python_frames: bool = False,
) -> list[str]:
    """Write the given ranks and steps (default: all), gzipped for a `.gz`; return warnings."""
    target = Path(path)
    if _is_a_recorded_trace(target):
        raise InputError(f"{target}: is a recorded trace, and would be lost; choose another name.")
    chosen = [recording.rank(rank) for rank in dict.fromkeys(ranks)] or recording.summaries
    for summary in chosen:
        if missing := set(steps) - set(summary.steps["step"]):
            known = ", ".join(map(str, summary.steps["step"][:20])) or "none"
            raise InputError(f"{summary.path}: has no step {min(missing)}; its steps are {known}.")
    offsets = clock_offsets(recording, match_collectives(recording)).dropna(subset="offset_ms")
    # The GPUs of one file are on one clock already.
    files = offsets["rank"].map({summary.rank: summary.path for summary in recording.summaries})
    offset_ms = offsets["offset_ms"].groupby(files).median().to_dict()
    origins = [s.origin_ns - round(offset_ms.get(s.path, 0) * NS_PER_MS) for s in chosen]
    opener: Any = gzip.open if target.suffix == ".gz" else open
    try:
        with replacing(target) as scratch, opener(scratch, "wt", encoding="ascii") as file:
            separator = f'{{{EXPORT_MARK}, "displayTimeUnit": "ms", "traceEvents": [\n'
            for summary, origin in zip(chosen, origins, strict=True):
                for event in _rank_events(summary, origin - min(origins), steps, python_frames):
                    file.write(separator + json.dumps(event))
                    separator = ",\n"
            file.write("\n]}\n")
    except OSError as error:
        raise InputError(
            f"{target}: cannot be written ({error.strerror}); choose another."
        ) from None
    unaligned = [str(s.rank) for s in chosen if s.path not in offset_ms]
    if unaligned and len({summary.path for summary in chosen}) > 1:
        return [
            f"No collective ties rank {', '.join(unaligned)} to the rest: each keeps its own clock."
        ]
    return []


def _is_a_recorded_trace(path: Path) -> bool:
    try:
        return not is_export(path)
    except InputError:
        return False


def _rank_events(
    summary: Summary, shift_ns: int, steps: Sequence[int], frames: bool
) -> Iterator[_Event]:
    trace = summary.load()
    host_pid = summary.rank * _PROCESSES_PER_RANK + 1
    label = f"rank {summary.rank}" + (f" ({summary.host})" if summary.host else "")
    numbers, host_start, host_end = host_steps(trace)
    wanted = np.isin(numbers, steps)
    gpu_start, gpu_end = (times[wanted] for times in bounds(summary.steps))

    def during(table: pd.DataFrame, begins: np.ndarray, ends: np.ndarray) -> np.ndarray:
        start, end = bounds(table)
        if not steps:
            return np.arange(len(table))
        return np.flatnonzero(
            Intervals.covering(begins, ends).within(start, np.maximum(end, start + 1)) > 0
        )

    def spans(table: pd.DataFrame, rows: np.ndarray) -> Iterator[_Event]:
        start, end = (times[rows] for times in bounds(table))
        times = zip(
            ((start + shift_ns) / 1e3).tolist(), ((end - start) / 1e3).tolist(), strict=True
        )
        for name, (ts, dur) in zip(names_at(table, rows), times, strict=True):
            yield {"ph": "X", "name": name, "ts": ts, "dur": dur}

    yield _label("process_name", host_pid, 0, f"{label} host")
    kept_calls = np.zeros(len(trace.calls), bool)
    for name, category in _HOST_TABLES.items():
        if name == "frames" and not frames:
            continue
        table = getattr(trace, name)
        rows = during(table, host_start[wanted], host_end[wanted])
        if name == "calls":
            kept_calls[rows] = True
        inputs = (
            table["inputs"].to_numpy()[rows].tolist() if "inputs" in table else [-1] * len(rows)
        )
        threads = table["thread"].to_numpy()[rows].tolist()
        for event, thread, index in zip(spans(table, rows), threads, inputs, strict=True):
            shape = trace.inputs[index].shape if index >= 0 else ""
            place = {"cat": category, "pid": host_pid, "tid": _thread_id(summary, thread)}
            yield event | place | ({"args": {"shape": shape}} if shape else {})

    rows = during(trace.gpu, gpu_start, gpu_end)
    yield from _gpu_events(
        trace, summary, rows, spans(trace.gpu, rows), kept_calls, shift_ns, label
    )


def _gpu_events(
    trace: Trace,
    summary: Summary,
    rows: np.ndarray,
    spans: Iterator[_Event],
    kept_calls: np.ndarray,
    shift_ns: int,
    label: str,
) -> Iterator[_Event]:
    gpu, host_pid = trace.gpu.iloc[rows], summary.rank * _PROCESSES_PER_RANK + 1
    pids = host_pid + 1 + gpu["device"].array.codes.astype(int)
    tids = _thread_id(summary, gpu["track"].to_numpy(int))
    tracks = set(zip(pids.tolist(), tids.tolist(), gpu["device"], gpu["stream"], strict=True))
    for pid, tid, device, stream in sorted(tracks):
        yield _label("process_name", pid, 0, f"{label} GPU {device}")
        yield _label("thread_name", pid, tid, f"stream {stream}")
    launch = gpu["launch"].to_numpy()
    is_linked = pick(kept_calls, launch, 0) == 1
    launched_us = (pick(trace.calls["start_ns"], launch) + shift_ns) / 1e3
    launcher = _thread_id(summary, pick(trace.calls["thread"], launch))
    categories = np.where(is_kind(gpu, "transfer"), "gpu_memcpy", "kernel")
    for i, event in enumerate(spans):
        place = {"pid": int(pids[i]), "tid": int(tids[i])}
        yield event | place | {"cat": str(categories[i])}
        if is_linked[i]:
            flow = {"cat": "ac2g", "name": "ac2g", "id": summary.rank * 2**32 + int(rows[i])}
            yield flow | {"ph": "s", "pid": host_pid, "tid": int(launcher[i]), "ts": launched_us[i]}
            yield flow | place | {"ph": "f", "bp": "e", "ts": event["ts"]}


def _thread_id(summary: Summary, track: Any) -> Any:
    """Perfetto wants thread ids that are unique across processes, and unlike their ids."""
    return 10**8 + summary.rank * 10**4 + track


def _label(what: str, pid: int, tid: int, name: str) -> _Event:
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}}
