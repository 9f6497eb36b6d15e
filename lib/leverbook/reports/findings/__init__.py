"""Claims in plain sentences."""

from leverbook.reports.findings.claims import (
    KIND_LABELS,
    answer_sentence,
    claim_table,
    show_answer,
    show_evidence,
)

__all__ = ["KIND_LABELS", "answer_sentence", "claim_table", "show_answer", "show_evidence"]
