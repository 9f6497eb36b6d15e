"""Notice that a run has stopped making progress."""

from __future__ import annotations

import contextlib
import os
import time

from .rank import OUTPUT_LOG


class ProgressWatch:
    """A run makes progress while any rank steps or prints."""

    def __init__(self, folder: str, interval_s: float) -> None:
        self._folder, self._interval_s = folder, interval_s
        self._written = 0
        self._grew_at = self._looked_at = time.monotonic()

    def quiet_seconds(self) -> float:
        """Return for how long nothing had been written at the last look."""
        # Seldom: on a parallel file system each look costs a call for every rank.
        if (now := time.monotonic()) - self._looked_at >= self._interval_s:
            self._looked_at, size = now, self._bytes_written()
            if size != self._written:
                self._written, self._grew_at = size, now
        return self._looked_at - self._grew_at

    def _bytes_written(self) -> int:
        total = 0
        for name, prefixes in (("ranks", ("",)), ("logs", ("rank-", OUTPUT_LOG))):
            for entry in os.scandir(os.path.join(self._folder, name)):
                if entry.name.startswith(prefixes):
                    with contextlib.suppress(FileNotFoundError):
                        total += entry.stat().st_size
        return total
