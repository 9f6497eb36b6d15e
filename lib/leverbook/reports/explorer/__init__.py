"""Exploring runs by hand in JupyterLab."""

from leverbook.reports.explorer.outputs import find_outputs, run_table
from leverbook.reports.explorer.widget import Explorer

__all__ = ["Explorer", "find_outputs", "run_table"]
