"""Running a notebook: its parameters, its folder, and the HTML page made from it."""

from leverbook.stage import _startup  # noqa: F401
from leverbook.stage.folder import Stage, stage_folder
from leverbook.stage.html import write_report
from leverbook.stage.output import CHART_TYPE, progress, show_bundle, show_html
from leverbook.stage.parameters import check_parameters, convert_parameters, declared_parameters
from leverbook.stage.runner import run_notebook

__all__ = [
    "CHART_TYPE",
    "Stage",
    "check_parameters",
    "convert_parameters",
    "declared_parameters",
    "progress",
    "run_notebook",
    "show_bundle",
    "show_html",
    "stage_folder",
    "write_report",
]
