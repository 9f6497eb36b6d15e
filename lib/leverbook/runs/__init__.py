"""The folder that a run leaves: its manifest, its journals, its logs and its figures."""

from leverbook.runs.error_logs.first_error import (
    CHECK_KILLER,
    LESS_HOST_MEMORY,
    MAX_RANKS,
    first_error,
    hosts_of_ranks,
    stopped_by_scheduler,
)
from leverbook.runs.error_logs.scan import LogScan, read_pieces, scan_logs
from leverbook.runs.error_logs.timeouts import RECORD_NEXT_TIME, SAME_CALLS
from leverbook.runs.evidence import ran_hook
from leverbook.runs.failure import Blame, Failure
from leverbook.runs.finding import (
    Finding,
    Frame,
    minority,
    name_ranks,
    rank_list,
    sentence,
    user_frame,
)
from leverbook.runs.journals import SETTLING_STEPS
from leverbook.runs.logs import compile_pattern
from leverbook.runs.manifest import (
    MANIFEST,
    RUN_FOLDERS,
    UNFINISHED,
    Manifest,
    ProfiledSteps,
    Schedule,
    SiteRecord,
    WorkloadRecord,
    create_run,
)
from leverbook.runs.run import Run, find_script_traces, is_run, read_run
from leverbook.runs.samples import Witness

__all__ = [
    "CHECK_KILLER",
    "LESS_HOST_MEMORY",
    "MANIFEST",
    "MAX_RANKS",
    "RECORD_NEXT_TIME",
    "RUN_FOLDERS",
    "SAME_CALLS",
    "SETTLING_STEPS",
    "UNFINISHED",
    "Blame",
    "Failure",
    "Finding",
    "Frame",
    "LogScan",
    "Manifest",
    "ProfiledSteps",
    "Run",
    "Schedule",
    "SiteRecord",
    "Witness",
    "WorkloadRecord",
    "compile_pattern",
    "create_run",
    "find_script_traces",
    "first_error",
    "hosts_of_ranks",
    "is_run",
    "minority",
    "name_ranks",
    "ran_hook",
    "rank_list",
    "read_pieces",
    "read_run",
    "scan_logs",
    "sentence",
    "stopped_by_scheduler",
    "user_frame",
]
