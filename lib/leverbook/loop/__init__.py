"""The optimizer: levers, the picker, the decision rule and the ledger."""

from leverbook.loop.decision import decide
from leverbook.loop.history import Budget
from leverbook.loop.opening import open_campaign, reopen_campaign
from leverbook.loop.records import caveats, conclusion, result_fields, winning_yaml, write_lessons
from leverbook.loop.trial import Rule

__all__ = [
    "Budget",
    "Rule",
    "caveats",
    "conclusion",
    "decide",
    "open_campaign",
    "reopen_campaign",
    "result_fields",
    "winning_yaml",
    "write_lessons",
]
