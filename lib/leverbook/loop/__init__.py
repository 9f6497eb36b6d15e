"""The optimizer: levers, the picker, the decision rule and the ledger."""

from leverbook.loop.decision import Decision, decide
from leverbook.loop.final_checks import FinalChecks, plan_final_checks
from leverbook.loop.folders import UNREPORTED, campaign_folder
from leverbook.loop.history import Budget, History, Iteration
from leverbook.loop.ledger import lock_campaign
from leverbook.loop.measurement import FOM_LABELS, Measurement, Analysis
from leverbook.loop.picker import Candidate
from leverbook.loop.records import (
    caveats,
    conclusion,
    result_fields,
    standing,
    winning_yaml,
    write_lessons,
)
from leverbook.loop.start import open_campaign, reopen_campaign
from leverbook.loop.trial import Rule, Trial, format_interval, format_ratio

__all__ = [
    "FOM_LABELS",
    "UNREPORTED",
    "Budget",
    "Candidate",
    "Decision",
    "FinalChecks",
    "History",
    "Iteration",
    "Measurement",
    "Analysis",
    "Rule",
    "Trial",
    "campaign_folder",
    "caveats",
    "conclusion",
    "decide",
    "format_interval",
    "format_ratio",
    "lock_campaign",
    "open_campaign",
    "plan_final_checks",
    "reopen_campaign",
    "result_fields",
    "standing",
    "winning_yaml",
    "write_lessons",
]
