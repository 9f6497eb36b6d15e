"""What is wrong with a trace, and whether it can still carry a verdict."""

from __future__ import annotations

from collections import Counter

import numpy as np

from leverbook.traces.activity import analysis_window
from leverbook.traces.devices import POOLED
from leverbook.traces.intervals import Intervals, bounds, enclosing
from leverbook.traces.link import GRAPH_LAUNCH, KERNEL_LAUNCH, launched_earlier
from leverbook.traces.model import NS_PER_MS, Trace, is_kind, named, pick
from leverbook.traces.steps import stale_events, step_warnings

# With more than this share of the GPU's events lost, idle time means nothing.
MAX_LOST_SHARE = 0.05
OTHER_ACCELERATOR = "the work ran on an accelerator other than an AMD or NVIDIA GPU"
RECORD_AGAIN = (
    "Record again with both ProfilerActivity.CPU and CUDA, a warm-up step before the active ones "
    "and torch.cuda.synchronize() before the profiler stops; on ROCm 7.0, upgrade first."
)
# A launch takes microseconds to start on an idle GPU, and the two clocks can be a few ms apart.
MIN_STALL_NS = 10 * NS_PER_MS
MAX_STALLED_SHARE = 0.5
RECORD_ALONE = (
    "Record again over several steps, with torch.cuda.synchronize() before the profiler starts "
    "and no other process on the GPU."
)
_RECORD_CAPTURE = (
    "To see its ops, profile the graph's capture with record_shapes=True, and put that trace in a "
    "folder named capture_traces beside this one."
)
_NO_CAPTURE_FITS = (
    "No one captured graph fits those kernels; put the capture of the same run and batch size, "
    "and no other, in capture_traces."
)
# From this share of compute time, running side by side changes how the tables read.
_NOTABLE_OVERLAP = 0.1
COPY_AGAIN = "Copy the file again; or record again, with fewer steps, and let the export finish."

_DAMAGE = {
    "truncated": "The file is truncated, so the result is partial: only whole events were kept",
    "gzip": "The gzip data is cut off or corrupt; only what came before the damage was read",
    "header": "The text around the events is damaged; the rank or device may be missing",
    "second_trace": "More events follow the end of the trace and were ignored",
    "encoding": "Bytes that are not UTF-8 were replaced in {events}",
    "escape": "Unescaped backslashes, quotes, line breaks or control characters were "
    "repaired in {events}",
    "no_value": "A key with an empty value was read as null in {events}",
    "not_a_number": "A bare inf or nan was read as missing in {events}",
    "comma": "A stray comma was removed from {events}",
    "args": "Damaged arguments were dropped, and the times kept, for {events}",
    "unreadable": "Unreadable text was skipped in place of about {events}",
    "gpu_time": "Dropped {events} on the GPU with a zero or impossible timestamp, "
    "so idle time is an upper bound",
    "overrun": "Dropped {events} on the GPU with an impossible duration that ran far over "
    "later work, so idle time is an upper bound",
    "host_time": "Dropped {events} on the host with a zero or impossible timestamp",
}


def check_health(
    trace: Trace, damage: Counter[str], event_count: int, other_categories: Counter[str]
) -> None:
    """Fill in the trace's `warnings` and `withheld`."""
    warnings = [
        text.format(events=_events(damage[fault])) + "."
        for fault, text in _DAMAGE.items()
        if damage[fault]
    ]
    dropped = damage["gpu_time"] + damage["overrun"]
    is_cut = bool(damage["truncated"])
    if trace.gpu.empty:
        reason = _without_gpu(trace, other_categories, is_cut, warnings)
    else:
        reason = _lost_launches(trace, dropped, is_cut, warnings)
        if is_cut:
            reason = _lost_with_the_end(trace) or reason
        warnings += _unattributed(trace) + _scope(trace)
    warnings += step_warnings(trace)
    timed = [trace.gpu] if len(trace.gpu) else [trace.ops, trace.annotations, trace.calls]
    if not any(
        (table["end_ns"].to_numpy() > table["start_ns"].to_numpy()).any() for table in timed
    ):
        reason = reason or "none of its ops or kernels takes any time"
    if dropped > MAX_LOST_SHARE * (dropped + len(trace.gpu)):
        reason = f"{dropped:,} of {dropped + len(trace.gpu):,} GPU events had unusable times"
    if damage["unreadable"] > MAX_LOST_SHARE * event_count:
        reason = f"{damage['unreadable']:,} of its events were unreadable"
    remedy = COPY_AGAIN if is_cut or damage["unreadable"] else RECORD_AGAIN
    if reason == OTHER_ACCELERATOR:
        remedy = "Only the host's ops are shown; use the vendor's profiler for the device."
    if not reason and (reason := _stalls(trace, warnings)):
        remedy = RECORD_ALONE
    if reason:
        remedy = trace.source.record_again or remedy
        trace.withheld = reason
        warnings.append(f"The verdict is withheld, because {reason}. {remedy}")
    trace.warnings = [f"{trace.path.name}: {warning}" for warning in warnings]


def _events(count: int) -> str:
    return f"{count:,} event{'' if count == 1 else 's'}"


def _without_gpu(
    trace: Trace, other_categories: Counter[str], is_cut: bool, warnings: list[str]
) -> str | None:
    warnings.append("There are no GPU events, so only the host is reported.")
    if launches := int(named(trace.calls, KERNEL_LAUNCH).sum()):
        return f"{launches:,} kernels were launched and none was recorded"
    if any(name.startswith(("mtia", "xpu", "hpu", "privateuse")) for name in other_categories):
        return OTHER_ACCELERATOR
    # Kineto writes a thread at a time, and the GPU's events last.
    return "the file is cut off before any GPU events and some of the host's" if is_cut else None


def _lost_with_the_end(trace: Trace) -> str | None:
    """A cut takes launches with their kernels. The ops, written first, show how much is gone."""
    ops, calls = trace.ops, trace.calls
    launch, op = trace.gpu["launch"].to_numpy(), trace.gpu["op"].to_numpy()
    if not (op >= 0).any():
        return "the file is cut off, and nothing shows how much of the GPU's work is missing"
    last_launch = int(bounds(calls)[0][launch[launch >= 0]].max())
    has_work = np.bincount(op[op >= 0], minlength=len(ops)) > 0
    alike = ops.groupby(["name", "inputs"], observed=True).ngroup().to_numpy()
    should_have = np.isin(alike, alike[has_work])
    is_later = bounds(ops)[0] > last_launch
    if (should_have & is_later).any() or is_later.mean() > MAX_LOST_SHARE:
        trace.recorded_until_ns = last_launch
    lost_share = max(1 - has_work.sum() / should_have.sum(), is_later.mean())
    if lost_share > MAX_LOST_SHARE:
        return f"the file is cut off, and the GPU work of about {lost_share:.0%} of its ops is lost"
    return None


def _lost_launches(trace: Trace, dropped: int, is_cut: bool, warnings: list[str]) -> str | None:
    calls, gpu = trace.calls, trace.gpu
    start, end = bounds(calls)
    launch = gpu["launch"].to_numpy()
    answered = np.zeros(len(calls), bool)
    answered[launch[launch >= 0]] = True
    is_launch = named(calls, KERNEL_LAUNCH) & ~_captured(trace)
    lost = is_launch & ~answered
    threads = calls["thread"].to_numpy()
    # A driver call and the runtime call around it are one launch.
    for thread in np.unique(threads[lost]):
        here = threads == thread
        lost[here] &= Intervals.of(calls, answered & here).within(start[here], end[here]) == 0
    orphans = int(((launch < 0) & ~launched_earlier(trace)).sum())
    missing, launches = max(int(lost.sum()) - orphans - dropped, 0), int(is_launch.sum())
    if not missing:
        return None
    warnings.append(f"{missing:,} of {launches:,} kernel launches have no GPU event.")

    # Work still queued when the recording stopped leaves no hole in the timeline.
    last_answered = start[answered].max() if answered.any() and not is_cut else start.max() + 1
    holes = min(missing, int((lost & (start < last_answered)).sum()))
    if answered.any() and (lost & (start > start[answered].max())).any():
        trace.recorded_until_ns = int(start[answered].max())
    if holes > MAX_LOST_SHARE * launches or missing > launches / 2:
        return f"the GPU events of {missing:,} of {launches:,} kernel launches are missing"
    notes = trace.annotations[named(trace.annotations, "^nccl:")]
    is_collective = enclosing(notes, threads, start, end) >= 0
    is_collective |= pick(named(trace.ops, "^record_param_comms"), calls["op"].to_numpy(), 0) == 1
    recorded = is_kind(gpu, "communication").sum()
    if (trace.world_size or 1) > 1 and not recorded and holes > 1 and answered.any():
        # Older traces do not label collectives. Losses at the very start have another cause.
        is_collective |= (start > start[answered].min()) & (start < last_answered)
    if (lost & is_collective).sum() > recorded:
        return "the stream that carries its collectives is missing"
    return None


def _stalls(trace: Trace, warnings: list[str]) -> str | None:
    """A GPU that shows nothing while launched work waits is not waiting for the host."""
    launch = trace.gpu["launch"].to_numpy()
    if not (launch >= 0).any():
        return None
    launched, begun = bounds(trace.calls)[1][launch[launch >= 0]], bounds(trace.gpu)[0][launch >= 0]
    # A lag that every event has is an offset between the clocks.
    launched = launched + max((begun - launched).min(), 0)
    is_late = begun - launched >= MIN_STALL_NS
    window = analysis_window(trace)
    gaps = (Intervals.covering(launched[is_late], begun[is_late]) & window) - Intervals.of(
        trace.gpu
    )
    lengths = gaps.end - gaps.start
    stalled_ns = lengths[lengths >= MIN_STALL_NS].sum()
    share = stalled_ns / window.total
    if share > MAX_STALLED_SHARE:
        return f"for {share:.0%} of the time the GPU was held by something that the trace lacks"
    if share > MAX_LOST_SHARE:
        warnings.append(
            f"For {stalled_ns / NS_PER_MS:,.0f} ms ({share:.0%}) the GPU shows nothing although "
            "launched work was waiting. That counts as idle, but the host may not be the cause: "
            "look for lost events, or another process on the GPU."
        )
    return None


def _captured(trace: Trace) -> np.ndarray:
    """Mark the calls made while a graph was being captured: they run nothing."""
    start = bounds(trace.calls)[0]
    begun, ended = (
        np.searchsorted(np.sort(start[named(trace.calls, name)]), start)
        for name in ("StreamBeginCapture", "StreamEndCapture")
    )
    return begun > ended


def _unattributed(trace: Trace) -> list[str]:
    gpu, calls = trace.gpu, trace.calls
    launch, ids = gpu["launch"].to_numpy(), gpu["correlation"].to_numpy()
    start, end = bounds(gpu)
    warnings = []
    replayed = pick(named(calls, GRAPH_LAUNCH), launch, 0) == 1
    if trace.replayed:
        replayed &= trace.replayed.site < 0
    if replayed.any():
        ns = int((end - start)[replayed].sum())
        warnings.append(
            f"{ns / NS_PER_MS:,.3f} ms of GPU work ({ns / max((end - start).sum(), 1):.0%}) ran "
            "under a graph replay and has no op; it is classified by kernel name."
            + f" {_NO_CAPTURE_FITS if trace.replayed else _RECORD_CAPTURE}"
            * (trace.source.profiler == "PyTorch")
        )
    if len(calls) and (unlinked := int((ids <= 0).sum())):
        warnings.append(
            f"{_events(unlinked)} on the GPU with correlation id 0 or none cannot be tied to a "
            "launch or op, but still count in the timeline."
        )
    launch_ids = calls["correlation"].to_numpy()[
        named(calls, KERNEL_LAUNCH) & ~named(calls, "^cu[A-Z]")
    ]
    launch_ids = launch_ids[launch_ids > 0]
    if repeats := len(launch_ids) - len(np.unique(launch_ids)):
        warnings.append(
            f"{repeats:,} launches repeat a correlation id; each GPU event went to the last "
            "launch before it."
        )
    return warnings


def _overlap(trace: Trace) -> float:
    start, end = (times[is_kind(trace.gpu, "compute")] for times in bounds(trace.gpu))
    return (end - start).sum() / max(Intervals.covering(start, end).total, 1) - 1


def _scope(trace: Trace) -> list[str]:
    warnings = []
    if (stale := stale_events(trace)).any():
        lengths = np.subtract(*bounds(trace.gpu)[::-1])
        warnings.append(
            f"{_events(int(stale.sum()))} on the GPU ran outside the profiled steps, long before "
            f"the first. That is {lengths[stale].sum() / max(lengths.sum(), 1):.0%} of its work, "
            "which is in the overall timeline, but not in the steps or the findings."
        )
    if (devices := len(trace.gpu["device"].cat.categories)) > 1:
        warnings.append(f"{devices} {POOLED}")
    elif (overlap := _overlap(trace)) > _NOTABLE_OVERLAP:
        warnings.append(
            f"Kernels run at the same time on several streams, so their lengths add up to "
            f"{1 + overlap:.0%} of the compute time. Shares and the roofline divide that time "
            "evenly among them; the times in ms are their whole lengths."
        )
    if (trace.world_size or 1) > 1 and not is_kind(trace.gpu, "communication").any():
        warnings.append(
            f"The job has {trace.world_size:,} ranks, but no communication kernel was recognised; "
            "if it has its own, name them with --comm-kernel."
        )
    return warnings
