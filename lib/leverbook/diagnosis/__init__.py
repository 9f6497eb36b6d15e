"""Claims about where a job's time goes, and their ranking."""

from leverbook.diagnosis.claims import Claim, diagnose, rank_claims
from leverbook.diagnosis.traces import claim_basis, sample_result, trace_claims

__all__ = ["Claim", "claim_basis", "diagnose", "rank_claims", "sample_result", "trace_claims"]
