"""The folder that a run leaves: its manifest, its journals, its logs and its figures."""

from leverbook.runs.evidence import ran_hook
from leverbook.runs.failure import Blame, Failure
from leverbook.runs.journals import SETTLING_STEPS
from leverbook.runs.logs import compile_pattern
from leverbook.runs.run import MANIFEST, Run, find_script_traces, is_run, read_run

__all__ = [
    "MANIFEST",
    "SETTLING_STEPS",
    "Blame",
    "Failure",
    "Run",
    "compile_pattern",
    "find_script_traces",
    "is_run",
    "ran_hook",
    "read_run",
]
