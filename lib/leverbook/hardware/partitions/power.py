"""Sample a card's board power while its benchmarks run."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

Samples = list[tuple[float, float]]  # (seconds since the start, watts)

# Each sample starts amd-smi, which takes CPU time from the benchmark.
LONGEST_INTERVAL_S = 2.0


@contextmanager
def sampling(read_w: Callable[[], float | None]) -> Iterator[Samples]:
    """Collect samples for as long as the block runs: often at first, then every two seconds."""
    samples: Samples = []
    ended, started = threading.Event(), time.monotonic()

    def sample() -> None:
        while True:
            watts, elapsed_s = read_w(), time.monotonic() - started
            if watts and not ended.is_set():
                samples.append((elapsed_s, watts))
            interval_s = max(0.05, elapsed_s / 5) if watts else LONGEST_INTERVAL_S
            if ended.wait(min(interval_s, LONGEST_INTERVAL_S)):
                return

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield samples
    finally:
        ended.set()
        thread.join(LONGEST_INTERVAL_S)


def energy_j(samples: Samples, duration_s: float) -> float | None:
    """Integrate power over a run, if the samples cover at least half of it."""
    within = [(at, watts) for at, watts in samples if at <= duration_s]
    if not within or within[-1][0] - within[0][0] < duration_s / 2:
        return None
    points = [(0.0, within[0][1]), *within, (duration_s, within[-1][1])]
    return sum((t1 - t0) * (w0 + w1) / 2 for (t0, w0), (t1, w1) in pairwise(points))
