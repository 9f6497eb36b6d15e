"""The byte-level reader and its repairs: all that the analysis shares with its recheck."""

from leverbook.traces.raw.scan import NotATrace, Scan
from leverbook.traces.raw.times import NO_TIME, lost_times, overruns, to_ns

__all__ = ["NO_TIME", "NotATrace", "Scan", "lost_times", "overruns", "to_ns"]
