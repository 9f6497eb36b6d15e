"""Every result under a folder, as one table and a trend."""

from leverbook.reports.history.results import pick_result, read_history
from leverbook.reports.history.views import (
    history_summary,
    pair_picker,
    show_history,
    terminal_table,
    trend_chart,
)

__all__ = [
    "history_summary",
    "pair_picker",
    "pick_result",
    "read_history",
    "show_history",
    "terminal_table",
    "trend_chart",
]
