"""Claims about where a job's time goes, advice on what to change, and what it would save."""

from leverbook.diagnosis.advice import Advice, advise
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
from leverbook.diagnosis.coverage import describe_coverage
from leverbook.diagnosis.inputs import find_inputs
from leverbook.diagnosis.kinds import CLAIM_KINDS
from leverbook.diagnosis.patterns import PATTERNS, AdviceLimits
from leverbook.diagnosis.result import (
    analysis_result,
    diagnose_result,
    latest_analysis,
    sample_result,
)
from leverbook.diagnosis.rewording import GAPS_KEPT
from leverbook.diagnosis.sample import sample_telemetry
from leverbook.diagnosis.sensors import Sensors, read_sensors
from leverbook.diagnosis.telemetry import TelemetryLimits, telemetry_basis, telemetry_claims
from leverbook.diagnosis.traces import claim_basis, trace_claims
from leverbook.diagnosis.what_if import WhatIf
from leverbook.diagnosis.witnesses import Statement, compare_witnesses

__all__ = [
    "CLAIM_KINDS",
    "GAPS_KEPT",
    "IDLE",
    "PATTERNS",
    "UNPROFILED",
    "Advice",
    "AdviceLimits",
    "Claim",
    "Comparison",
    "Gate",
    "Sensors",
    "Side",
    "Statement",
    "TelemetryLimits",
    "WhatIf",
    "advise",
    "analysis_result",
    "claim_basis",
    "compare_runs",
    "compare_witnesses",
    "correlate",
    "describe_coverage",
    "diagnose",
    "diagnose_result",
    "find_inputs",
    "latest_analysis",
    "rank_claims",
    "read_sensors",
    "sample_result",
    "sample_telemetry",
    "telemetry_basis",
    "telemetry_claims",
    "trace_claims",
    "unlike_sides",
]
