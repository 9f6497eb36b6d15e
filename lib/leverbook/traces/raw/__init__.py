"""The byte-level reader and its repairs: all that the analysis shares with its recheck."""

from leverbook.traces.raw.scan import NotATrace, Scan
from leverbook.traces.raw.times import NO_TIME, durations_to_ns, lost_times, overruns, to_ns

__all__ = ["NO_TIME", "NotATrace", "Scan", "durations_to_ns", "lost_times", "overruns", "to_ns"]
