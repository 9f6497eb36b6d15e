"""What every notebook uses: its parameters, its folder, and ways to show a result."""

from leverbook.reports import _startup  # noqa: F401
from leverbook.reports.display import (
    alert,
    headline,
    progress,
    say,
    show_chart,
    show_code,
    show_links,
    show_list,
    show_table,
    tiles,
)
from leverbook.reports.parameters import check_parameters
from leverbook.reports.stage import Stage

__all__ = [
    "Stage",
    "alert",
    "check_parameters",
    "headline",
    "progress",
    "say",
    "show_chart",
    "show_code",
    "show_links",
    "show_list",
    "show_table",
    "tiles",
]
