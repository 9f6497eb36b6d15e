"""Claims about where a job's time goes, and their ranking."""

from leverbook.diagnosis.changes import (
    IDLE,
    UNPROFILED,
    Comparison,
    Gate,
    Side,
    compare_runs,
    unlike_sides,
)
from leverbook.diagnosis.claims import Claim, diagnose, rank_claims
from leverbook.diagnosis.correlation import correlate
from leverbook.diagnosis.kinds import CLAIM_KINDS
from leverbook.diagnosis.sample import sample_telemetry
from leverbook.diagnosis.telemetry import TelemetryLimits, telemetry_basis, telemetry_claims
from leverbook.diagnosis.traces import claim_basis, sample_result, trace_claims
from leverbook.diagnosis.witnesses import Statement, compare_witnesses

__all__ = [
    "CLAIM_KINDS",
    "IDLE",
    "UNPROFILED",
    "Claim",
    "Comparison",
    "Gate",
    "Side",
    "Statement",
    "TelemetryLimits",
    "claim_basis",
    "compare_runs",
    "compare_witnesses",
    "correlate",
    "diagnose",
    "rank_claims",
    "sample_result",
    "sample_telemetry",
    "telemetry_basis",
    "telemetry_claims",
    "trace_claims",
    "unlike_sides",
]
