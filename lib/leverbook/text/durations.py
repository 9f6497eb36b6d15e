"""Durations as SLURM writes them, and as people do."""

from __future__ import annotations

import math
import re

from leverbook.errors import InputError

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_WITH_UNIT = re.compile(
    r"(\d{1,9}(?:\.\d+)?) ?(s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?)"
)
_SLURM = re.compile(r"(?:(\d{1,6})-)?(\d{1,9}(?::\d{1,9}){0,2})")


def seconds(text: str) -> float | None:
    """Read `90s`, `2h` or one of SLURM's six forms. A word, such as `infinite`, gives None."""
    text = text.strip().lower()
    if found := _WITH_UNIT.fullmatch(text):
        return float(found[1]) * _UNITS[found[2][0]]
    if not (found := _SLURM.fullmatch(text)):
        return None
    parts = [int(part) for part in found[2].split(":")]
    # One or two fields start at the minutes, unless a day comes first.
    scales = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(p * s for p, s in zip(parts, scales, strict=False))


def check_duration(text: str | None, source: object, key: str) -> None:
    if text is not None and seconds(text) is None:
        raise InputError(
            f"{source}: '{key}' must be a duration, not {text!r:.80}; write 00:30:00, 90s or 2h."
        )


def clock(duration_s: float) -> str:
    minutes, second = divmod(math.ceil(duration_s), 60)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{second:02d}"
