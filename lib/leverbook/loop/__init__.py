"""The optimizer: levers, the picker, the decision rule and the ledger."""

from leverbook.loop.bare_command import workload_file
from leverbook.loop.decision import Decision, decide
from leverbook.loop.final_checks import FinalChecks, plan_final_checks
from leverbook.loop.folders import UNREPORTED, campaign_folder
from leverbook.loop.history import Budget, History, Iteration
from leverbook.loop.ledger import lock_campaign
from leverbook.loop.measurement import FOM_LABELS, Analysis, Measurement
from leverbook.loop.picker import Candidate
from leverbook.loop.records import (
    caveats,
    conclusion,
    final_verdict,
    iteration_fields,
    result_fields,
    winning_yaml,
    write_lessons,
)
from leverbook.loop.screening import screened_runs
from leverbook.loop.start import open_campaign, reopen_campaign
from leverbook.loop.tracking import check_mlflow, log_to_mlflow
from leverbook.loop.trial import Rule, Trial, format_interval, format_ratio
from leverbook.loop.winner import winning_edits

# Their names in the first release.
Finale, Profile = FinalChecks, Analysis

__all__ = [
    "FOM_LABELS",
    "UNREPORTED",
    "Analysis",
    "Budget",
    "Candidate",
    "Decision",
    "FinalChecks",
    "Finale",
    "History",
    "Iteration",
    "Measurement",
    "Profile",
    "Rule",
    "Trial",
    "campaign_folder",
    "caveats",
    "check_mlflow",
    "conclusion",
    "decide",
    "final_verdict",
    "format_interval",
    "format_ratio",
    "iteration_fields",
    "lock_campaign",
    "log_to_mlflow",
    "open_campaign",
    "plan_final_checks",
    "reopen_campaign",
    "result_fields",
    "screened_runs",
    "winning_edits",
    "winning_yaml",
    "workload_file",
    "write_lessons",
]
