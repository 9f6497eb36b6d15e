"""The folder that a run leaves: its manifest, its journals, its logs and its figures."""

from leverbook.runs.evidence import ran_hook
from leverbook.runs.failure import Blame, Failure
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

__all__ = [
    "MANIFEST",
    "RUN_FOLDERS",
    "SETTLING_STEPS",
    "UNFINISHED",
    "Blame",
    "Failure",
    "Manifest",
    "ProfiledSteps",
    "Run",
    "Schedule",
    "SiteRecord",
    "WorkloadRecord",
    "compile_pattern",
    "create_run",
    "find_script_traces",
    "is_run",
    "ran_hook",
    "read_run",
]
