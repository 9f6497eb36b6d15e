"""Running a notebook: its parameters, its folder, and the HTML page made from it."""

from leverbook.stage import _startup  # noqa: F401
from leverbook.stage.folder import lock_folder, stage_folder
from leverbook.stage.html import write_report
from leverbook.stage.notebooks import declared_parameters, find_notebook
from leverbook.stage.output import (
    CHART_TYPE,
    answer_lines,
    printable,
    progress,
    show_bundle,
    show_html,
    warning_lines,
)
from leverbook.stage.parameters import check_parameters, convert_parameters
from leverbook.stage.provenance import Provenance
from leverbook.stage.result import Stage
from leverbook.stage.runner import run_notebook, run_stage

__all__ = [
    "CHART_TYPE",
    "Provenance",
    "Stage",
    "answer_lines",
    "check_parameters",
    "convert_parameters",
    "declared_parameters",
    "find_notebook",
    "lock_folder",
    "printable",
    "progress",
    "run_notebook",
    "run_stage",
    "show_bundle",
    "show_html",
    "stage_folder",
    "warning_lines",
    "write_report",
]
