"""Link GPU events to launches through a dictionary, and launches to ops by painting."""

from __future__ import annotations

import numpy as np

from leverbook.recheck.events import Events

_CLOCK_SLACK_NS = 20_000


def launches_of(events: Events, gpu: np.ndarray) -> np.ndarray:
    """Return, for every event, the call that launched it, or -1."""
    by_id: dict[int, int] = {}
    enqueuing = events.where("call", "Launch|Memcpy|Memset")
    # Latest first, and real launches last, so that the earliest launch with an id is what stays.
    for calls in (events.where("call"), enqueuing[np.argsort(-events.start[enqueuing])]):
        by_id.update(zip(events.correlation[calls].tolist(), calls.tolist(), strict=True))
    launch = np.full(len(events.start), -1)
    # Replayed in order of time, so that a repeated id means its most recent launch.
    rows = np.append(enqueuing, gpu)
    is_gpu = np.arange(len(rows)) >= len(enqueuing)
    order = np.argsort(events.start[rows] + is_gpu * _CLOCK_SLACK_NS, kind="stable")
    rows, is_gpu = rows[order], is_gpu[order]
    found = []
    for row, number, on_gpu in zip(
        rows.tolist(), events.correlation[rows].tolist(), is_gpu.tolist(), strict=True
    ):
        if on_gpu:
            found.append(by_id.get(number, -1) if number > 0 else -1)
        else:
            by_id[number] = row
    launch[rows[is_gpu]] = found
    return launch


def owners_of(events: Events, spans: np.ndarray, calls: np.ndarray) -> np.ndarray:
    """Return, for every event and then for -1, the innermost of `spans` around it, or -1.

    Only `calls` are answered. Each span paints the calls inside it, the longest span first.
    """
    owner = np.full(len(events.start) + 1, -1)
    for track in np.unique(events.track[calls]):
        mine = calls[events.track[calls] == track]
        mine = mine[np.argsort(events.start[mine], kind="stable")]
        around = spans[events.track[spans] == track]
        around = around[np.argsort(events.start[around] - events.end[around], kind="stable")]
        first = np.searchsorted(events.start[mine], events.start[around], side="left")
        past = np.searchsorted(
            np.maximum.accumulate(events.end[mine]), events.end[around], side="right"
        )
        paint, holds = np.full(len(mine), -1), past > first
        for span, low, high in zip(
            around[holds].tolist(), first[holds].tolist(), past[holds].tolist(), strict=True
        ):
            paint[low:high] = span
        owner[mine] = paint
    return owner
