"""Microseconds as written to integer nanoseconds, and the times that cannot be true."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal, DecimalException
from typing import Any

import numpy as np

NO_TIME = np.iinfo(np.int64).min
# A time plus a duration must still fit in 64 bits. This is the year 2116.
_MAX_NS = 2**62
_DAY_NS = 86_400 * 10**9
# Real streams overlap by a few microseconds.
_OVERLAP_TOLERANCE_NS = 1_000_000
_STAMP_NS = 500
_AFTER_RECORDING_NS = 500_000_000


def to_ns(texts: Sequence[Any]) -> np.ndarray:
    """Convert timestamps, as raw JSON text: a float cannot hold nanoseconds since the epoch."""
    joined = b" ".join(texts) + b" "
    if len(texts) and not joined.translate(None, b"0123456789. "):
        for convert in (_equal_widths, _mixed_widths):
            if (values := convert(joined, len(texts))) is not None:
                return np.where(values < _MAX_NS, values.astype(np.int64), NO_TIME)
    return np.fromiter((_one_to_ns(bytes(text)) for text in texts), np.int64, len(texts))


def _equal_widths(joined: bytes, count: int) -> np.ndarray | None:
    """Kineto's own timestamps line up in columns, so they are one matrix product."""
    width = joined.index(b" ") + 1
    point = joined.find(b".", 0, width)
    whole = point if point >= 0 else width - 1
    if len(joined) != count * width or whole > 16 or width - whole > 5:
        return None
    if joined[width - 1 :: width].strip() or joined.count(b".") != count * (point >= 0):
        return None
    if point >= 0 and joined[point::width].strip(b"."):
        return None
    powers = [*range(whole + 2, 2, -1), None, 2, 1, 0][: width - 1]
    weights = np.array([0 if power is None else 10**power for power in [*powers, None]], np.uint64)
    return (np.frombuffer(joined, np.uint8) & 15).reshape(count, width) @ weights


def _mixed_widths(joined: bytes, count: int) -> np.ndarray | None:
    letters = np.frombuffer(joined, np.uint8)
    ends, points = np.flatnonzero(letters == ord(" ")), np.flatnonzero(letters == ord("."))
    decimals = np.zeros(count, np.int64)
    owners = np.searchsorted(ends, points)
    decimals[owners] = ends[owners] - points - 1
    whole = np.diff(ends, prepend=-1) - 1 - decimals - (decimals > 0)
    if decimals.max() > 3 or whole.max() > 16:
        return None
    digits = np.fromstring(joined.replace(b".", b""), np.uint64, sep=" ")
    return digits * (10 ** (3 - decimals)).astype(np.uint64)


def durations_to_ns(values: Sequence[Any]) -> np.ndarray:
    """Convert decoded durations, which are short enough for a float to be exact."""
    try:
        scaled = np.rint(np.fromiter(values, np.float64, len(values)) * 1000)
    except (TypeError, ValueError, OverflowError):
        return np.fromiter((_one_to_ns(str(v).encode()) for v in values), np.int64, len(values))
    return np.where(np.abs(scaled) < _MAX_NS, scaled, NO_TIME).astype(np.int64)


def _one_to_ns(text: bytes) -> int:
    try:
        value = Decimal(text.strip(b'"').decode()) * 1000
        return round(value) if abs(value) < _MAX_NS else NO_TIME
    except (DecimalException, ValueError):
        return NO_TIME


def lost_times(start: np.ndarray, duration: np.ndarray) -> np.ndarray:
    """Mark events with no usable time: absent, negative in length, zero or a day from the rest."""
    lost = (start == NO_TIME) | (duration < 0) | ((start == 0) & (duration == 0))
    timed = start[~lost & (start != 0)]
    if len(timed):
        middle = int(np.median(timed[:: len(timed) // 1000 + 1]))
        lost |= (start < middle - _DAY_NS) | (start > middle + _DAY_NS)
        # Zero is a real time only in a trace that counts from its own start.
        if timed.min() > max(timed.max() - timed.min(), 10**9):
            lost |= start == 0
    return lost


def overruns(
    start: np.ndarray,
    end: np.ndarray,
    stream: np.ndarray,
    correlation: np.ndarray,
    recording_end: int | None,
) -> np.ndarray:
    """Mark GPU events that run far over later work on their stream, or far past the recording."""
    bad = np.zeros(len(start), bool)
    order = np.lexsort((end, start, stream))
    for rows in np.split(order, np.flatnonzero(np.diff(stream[order])) + 1):
        this, following = rows[:-1], rows[1:]
        # An event of no length is only a stamp, which may well fall inside a sound kernel.
        is_stamp = end[following] - start[following] < _STAMP_NS
        later_end = np.where(is_stamp, _MAX_NS, end[following])
        first_later_end = np.minimum.accumulate(later_end[::-1])[::-1]
        overrun = end[this] - first_later_end
        is_far = overrun > np.maximum(_OVERLAP_TOLERANCE_NS, (end[this] - start[this]) // 2)
        # The branches of one graph do run side by side, but not for a hundred times as long.
        is_branch = (correlation[this] == correlation[following]) & (correlation[this] > 0)
        bad[this] = is_far & (~is_branch | (overrun > 100 * _OVERLAP_TOLERANCE_NS))
    return bad | _past_the_recording(start, end, recording_end) if len(start) else bad


def _past_the_recording(
    start: np.ndarray, end: np.ndarray, recording_end: int | None
) -> np.ndarray:
    horizon = int(start.max()) if recording_end is None else max(recording_end, int(start.max()))
    past = end > horizon + max(_AFTER_RECORDING_NS, horizon - int(start.min()))
    if recording_end is None:
        # Nothing says when the recording ended, so the event must also dwarf several others.
        others = (end - start)[~past]
        past &= len(others) >= 5 and end - start > 100 * float(others.max())
    return past
