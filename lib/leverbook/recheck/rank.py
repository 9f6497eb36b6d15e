"""One rank's shares of time, derived again."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from leverbook.errors import InputError
from leverbook.recheck.arithmetic import beyond_roofline
from leverbook.recheck.events import Events, read_events
from leverbook.recheck.links import launches_of, owners_of
from leverbook.recheck.stakes import StakeParts, find_parts, ops_in
from leverbook.recheck.surroundings import helpers_of
from leverbook.recheck.sweep import Spans, Sweep
from leverbook.recheck.waiting import Collective, list_collectives

_LOADER = (
    r"^(enumerate\(DataLoader\)|leverbook::loader$)|(dataloader[\w]*|\]\.(val|test|predict))_next$"
    "|(?i:^(data[-_ ]?load(|er|ing)|(get|load|next|fetch)[-_ ]?(batch|data)|batch-generator)$)"
)
_COMM = (
    "nccl|rccl|cross_device_reduce|multimem_all_|deep_ep|msccl|(nv|roc)shmem|quickreduce"
    "|mori::|symmetric_memory::barrier|userbuffers|int(er|ra)node::|internode_ll::|hybrid_ep"
    r"|^(?!triton_)([^<(]|\(anonymous namespace\))*(?<!warp)(?<!block)(?<!sm)"
    "(all_?(reduce|gather|to_?all)|reduce_?scatter)"
)
_STEP = r"^ProfilerStep#\d{1,18}$"
_CLOCK_SLACK_NS = 20_000


@dataclass
class RankFigures:
    window_ns: int
    shares: dict[str, float]
    exposed_comm: Spans
    collectives: list[Collective]
    stakes: dict[str, StakeParts] = field(default_factory=dict)
    # The share of the modelled ops that the recheck cannot count, by family.
    uncounted: dict[str, float] = field(default_factory=dict)


def recheck_rank(trace: Mapping[str, Any], basis: Mapping[str, Any]) -> RankFigures:
    """Derive the shares of one entry of the basis's `traces`."""
    path = Path(trace["file"])
    stakes = {
        name: stake
        for name, stake in basis.get("stakes", {}).items()
        if stake["rank"] == trace["rank"]
    }
    events = read_events(
        path,
        {*basis["ops"], *helpers_of(basis["ops"]), *ops_in(stakes)},
        trace.get("gpu_id"),
        trace.get("steps", ()),
    )
    gpu, steps = events.where("kernel fill copy"), events.where("note", _STEP)
    steps = steps[np.argsort(events.start[steps])]
    if not len(gpu):
        return _host_only(path, events, steps, stakes)

    comm = events.where(
        "kernel",
        "(?i)" + "|".join([_COMM, *map(re.escape, filter(str.strip, basis["comm_kernels"]))]),
    )
    compute, copies = np.setdiff1d(events.where("kernel fill"), comm), events.where("copy")
    launch = launches_of(events, gpu)
    launched = launch[gpu][launch[gpu] >= 0]
    feeders = np.unique(events.track[launched if len(launched) else events.where("op")])
    host = events.where("op call")
    window = _gpu_window(events, gpu, steps)
    sweep = Sweep(
        {
            "window": window,
            "recording": _hull((events.start, events.end)),
            "kernels": events.spans(compute),
            "communication": events.spans(comm),
            "transfer": events.spans(copies),
            "dataloader": _loading(events, steps),
            "host_sync": _drained(events, gpu, launch, feeders),
            "host_dispatch": events.spans(host[np.isin(events.track[host], feeders)]),
        }
    )
    order = ["kernels", "communication", "transfer", "dataloader", "host_sync", "host_dispatch"]
    op = owners_of(events, events.where("op"), np.unique(launched))
    figures = _figures(sweep, order, list_collectives(events, comm, launch, op, steps))
    figures.stakes = _stakes(stakes, sweep, order, events, gpu, op[launch])
    if trace["peak"] is not None:
        peak = basis["peaks"][trace["peak"]]
        beyond = beyond_roofline(events, compute, gpu, op[launch], basis["ops"], peak, window)
        if (path.parent / "capture_traces").is_dir() or len(events.where("call", "BeginCapture")):
            replayed = compute[np.isin(launch[compute], events.where("call", "GraphLaunch"))]
            beyond.uncounted["graph replay"] += (events.end - events.start)[replayed].sum()
        figures.shares |= {
            side: float(ns) / figures.window_ns for side, ns in beyond.counted.items()
        }
        figures.uncounted = {name: ns / figures.window_ns for name, ns in beyond.uncounted.items()}
    return figures


def _figures(sweep: Sweep, order: list[str], collectives: list[Collective]) -> RankFigures:
    window_ns = max(sweep.total(sweep.open["window"]), 1)
    slices = sweep.first_fit(order, "window")
    slices["host_other"] = slices.pop("rest")
    del slices["kernels"]
    shares = {kind: sweep.total(chosen) / window_ns for kind, chosen in slices.items()}
    return RankFigures(window_ns, shares, sweep.spans(slices["communication"]), collectives)


def _stakes(
    stakes: Mapping[str, Any],
    sweep: Sweep,
    order: list[str],
    events: Events,
    gpu: np.ndarray,
    op_of: np.ndarray,
) -> dict[str, StakeParts]:
    """A step can start before the GPU's span does, so these go by the whole recording."""
    if not stakes:
        return {}
    slices = sweep.first_fit(order, "recording")
    slices["host_other"], slices["compute"] = slices.pop("rest"), slices.pop("kernels")
    wanted = {kind for stake in stakes.values() for kind in stake["kinds"]}
    kinds = {kind: sweep.spans(slices[kind]) for kind in wanted & slices.keys()}
    return {name: find_parts(stake, events, gpu, op_of, kinds) for name, stake in stakes.items()}


def _hull(spans: Spans) -> Spans:
    return spans[0].min(keepdims=True), spans[1].max(keepdims=True)


def _gpu_window(events: Events, gpu: np.ndarray, steps: np.ndarray) -> Spans:
    """The GPU's span, less what ended more than a step before the first step.

    Where the steps' numbers jump, the time in between was not recorded, and is left out too.
    """
    if not len(steps):
        return _hull(events.spans(gpu))
    begin, end = events.spans(steps)
    recent = gpu[events.end[gpu] - begin[0] >= -(end - begin).mean()]
    gpu = recent if len(recent) else gpu
    numbers = np.array([int(events.of(row).name.split("#")[1]) for row in steps])
    jumps = (numbers[1:] != numbers[:-1] + 1) & (100 * (begin[1:] - end[:-1]) > (end - begin)[:-1])
    cycle = np.searchsorted(begin[1:][jumps], events.end[gpu], side="right")
    hulls = [_hull(events.spans(gpu[cycle == one])) for one in np.unique(cycle)]
    return np.concatenate([h[0] for h in hulls]), np.concatenate([h[1] for h in hulls])


def _main_track(events: Events, steps: np.ndarray) -> int:
    marks = steps if len(steps) else events.where("op")
    marks = marks if len(marks) else events.where("note call")
    return int(np.bincount(events.track[marks]).argmax())


def _loading(events: Events, steps: np.ndarray) -> Spans:
    """The main thread's time in a loader, and another thread's while the main one runs no op."""
    loads = events.where("note", _LOADER)
    if not len(loads) or (is_own := events.track[loads] == _main_track(events, steps)).all():
        return events.spans(loads)
    ops = events.where("op")
    rows = {"own": loads[is_own], "other": loads[~is_own]}
    rows["ops"] = ops[events.track[ops] == _main_track(events, steps)]
    sweep = Sweep({name: events.spans(chosen) for name, chosen in rows.items()})
    return sweep.spans(sweep.open["own"] | sweep.open["other"] & ~sweep.open["ops"])


def _drained(events: Events, gpu: np.ndarray, launch: np.ndarray, feeders: np.ndarray) -> Spans:
    """Each blocking call, and after it as much of the gap as the call spent waiting on the GPU."""
    busy = Sweep({"gpu": events.spans(gpu)})
    # A clock of whole microseconds gives some copies no length, and those end no gap.
    lasting = gpu[events.end[gpu] > events.start[gpu]]
    gpu = lasting if len(lasting) else gpu
    origin = busy.edges[0]
    worked = np.append(0, np.cumsum(busy.lengths * busy.open["gpu"]))
    starts = np.sort(events.start[gpu])
    latest_end = np.maximum.accumulate(events.end[gpu][np.argsort(events.start[gpu])])

    def waited_ns(calls: np.ndarray) -> np.ndarray:
        before, after = (
            np.interp(t - origin, busy.edges - origin, worked) for t in events.spans(calls)
        )
        return np.rint(after - before).astype(np.int64)

    to_host, frees = events.where("copy", "DtoH"), events.where("call", "(cuda|hip)Free$")
    held = np.concatenate(
        [
            np.setdiff1d(events.where("call", "Memcpy"), events.where("call", "Async")),
            events.where("call", "Synchronize"),
            frees[waited_ns(frees) > 0],
            launch[events.where("copy", "Pageable")],
            launch[to_host[events.end[to_host] <= events.end[launch[to_host]]]],
        ]
    )
    calls = np.unique(held[(held >= 0) & np.isin(events.track[held], feeders)])
    begin, returned = events.spans(calls)
    begun = np.searchsorted(starts, returned)
    is_empty = (begun == 0) | (latest_end[begun - 1] <= returned + _CLOCK_SLACK_NS)
    gap = np.append(starts, latest_end[-1])[begun] - returned
    return begin, returned + is_empty * np.clip(gap, 0, waited_ns(calls))


def _host_only(
    path: Path, events: Events, steps: np.ndarray, stakes: Mapping[str, Any]
) -> RankFigures:
    everything, ops = events.where("op note call"), events.where("op")
    if not len(everything):
        raise InputError(f"{path}: holds no ops or annotations; record with ProfilerActivity.CPU.")
    on_main = ops[events.track[ops] == _main_track(events, steps)]
    gloo = events.where("note", "^gloo:")
    sweep = Sweep(
        {
            "window": events.spans(steps) if len(steps) else _hull(events.spans(everything)),
            "recording": _hull((events.start, events.end)),
            "dataloader": _loading(events, steps),
            "kernels": events.spans(
                np.setdiff1d(on_main, events.where("op", "c10d|^record_param_comms"))
            ),
            "communication": events.spans(gloo),
        }
    )
    itself, nothing = np.arange(len(events.start)), np.full(len(events.start) + 1, -1)
    collectives = list_collectives(events, gloo, itself, nothing, steps)
    order = ["dataloader", "kernels", "communication"]
    figures = _figures(sweep, order, collectives)
    figures.stakes = _stakes(stakes, sweep, order, events, itself[:0], nothing)
    return figures
