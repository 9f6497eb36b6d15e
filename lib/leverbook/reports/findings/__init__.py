"""Claims and advice in plain sentences."""

from leverbook.reports.findings.advice import advice_table, show_advice, show_what_if
from leverbook.reports.findings.answer import answer_sentence, show_answer
from leverbook.reports.findings.claims import KIND_LABELS, claim_table, show_evidence, show_verdicts

__all__ = [
    "KIND_LABELS",
    "advice_table",
    "answer_sentence",
    "claim_table",
    "show_advice",
    "show_answer",
    "show_evidence",
    "show_verdicts",
    "show_what_if",
]
