"""XLA's `trace.json.gz`: Chrome's format, in which planes are processes and lines are threads."""

from __future__ import annotations

import re
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from leverbook.traces.raw.formats import xla
from leverbook.traces.raw.formats.records import Numbering, Records, select
from leverbook.traces.raw.formats.unpack import cut_off
from leverbook.traces.raw.scan import Scan
from leverbook.traces.raw.times import durations_to_ns

SIGN = re.compile(rb'"name"\s*:\s*"[^"]{0,200}(?:/host:CPU|/device:[GT]PU:\d)')
# XLA's exporter keeps this many events, and drops the later ones.
_EXPORTER_LIMIT = 1_000_000

_Args: Any = msgspec.defstruct(
    "_Args",
    [
        (name, str | int | float | None, None)
        for name in (*xla.STATS, "correlation_id", "long_name")
    ],
    gc=False,
)
_STATS, _NO_ARGS = attrgetter(*xla.STATS), _Args()


class _Event(Struct, gc=False):
    ph: str | None = None
    name: str = ""
    pid: int = 0
    tid: int = 0
    ts: float = 0
    dur: float = 0
    args: _Args | None = None


def read(records: Records) -> None:
    events, tracks = xla.Events(), Numbering()
    planes: dict[int, str] = {}
    lines: dict[tuple[int, int], str] = {}
    batches, spans = [], []
    scan = Scan(records.path, _Event)
    for batch in scan:
        spans += [event for event in batch if event.ph == "X"]
        for event in (event for event in batch if event.ph == "M"):
            label = str((event.args or _NO_ARGS).name)
            if event.name == "process_name":
                planes[event.pid] = label
            elif event.name == "thread_name":
                lines[event.pid, event.tid] = label
        if len(spans) >= 2**14:
            batches.append(_columns(spans, events.kinds, tracks))
            spans = []
    batches.append(_columns(spans, events.kinds, tracks))
    if scan.damage["truncated"] or scan.damage["gzip"]:
        # A GPU's streams are written one after another, so a part of the file is no timeline.
        raise cut_off(records.path, "it ends before its list of events does")
    records.damage.update(scan.damage)
    if sum(len(batch["start"]) for batch in batches) == _EXPORTER_LIMIT:
        records.warnings.append(
            "It has exactly the million events that XLA keeps in JSON, so the end of the "
            "recording is probably missing; give the .xplane.pb file instead."
        )
    events.has_tpu = any("TPU" in name for name in planes.values())
    places = [
        _place(events, planes.get(pid, ""), lines.get((pid, tid), ""), number)
        for number, (pid, tid) in enumerate(tracks)
    ]
    gpu_of, lane_of = np.array(places, np.int32).reshape(-1, 2).T
    while batches:
        columns = batches.pop()
        gpus, columns["lane"] = gpu_of[columns["lane"]], lane_of[columns["lane"]]
        for gpu in np.unique(gpus[gpus >= -1]).tolist():
            events.batches.setdefault(gpu, []).append(select(columns, gpus == gpu))
    xla.add_events(records, events)


def _place(events: xla.Events, plane: str, line: str, number: int) -> tuple[int, int]:
    """Return a track's GPU and stream, -1 and its thread, or -2 for one that is not wanted."""
    if on_gpu := xla.GPU_PLANE.search(plane):
        return int(on_gpu[1]) if xla.is_work(line) else -2, xla.stream_number(line)
    events.thread_names[number] = line
    return -1 if xla.HOST_PLANE.search(plane) else -2, number


def _columns(spans: list[_Event], kinds: Numbering, tracks: Numbering) -> dict[str, np.ndarray]:
    args = [span.args or _NO_ARGS for span in spans]
    # An event with a short name for display keeps its own as `long_name`.
    names = [a.long_name or span.name for a, span in zip(args, spans, strict=True)]
    start = durations_to_ns([span.ts for span in spans])
    return {
        "start": start,
        "end": start + durations_to_ns([span.dur for span in spans]),
        "kind": kinds.encode(zip(map(str, names), map(_STATS, args), strict=True)),
        "correlation": np.array([int(a.correlation_id or 0) for a in args], np.int64),
        "lane": tracks.encode([(span.pid, span.tid) for span in spans]),
    }
