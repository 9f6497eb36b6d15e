"""What every notebook uses: its parameters, its folder, and ways to show a result."""

from leverbook.reports.display import (
    alert,
    headline,
    say,
    show_chart,
    show_code,
    show_links,
    show_list,
    show_table,
    tiles,
)
from leverbook.stage import Stage, check_parameters, progress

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
