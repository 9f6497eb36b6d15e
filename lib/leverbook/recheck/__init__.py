"""The second derivation of every claim.

It shares only the byte-level readers and their repairs with the analysis. It links, classifies
and sums by methods of its own, and keeps no cache.
"""

from leverbook.recheck.telemetry import SecondReading, judge_figures, judge_telemetry
from leverbook.recheck.verdicts import judge, judge_advice, rederive

__all__ = ["SecondReading", "judge", "judge_advice", "judge_figures", "judge_telemetry", "rederive"]
