"""The tables and charts of an iteration's report, and of a campaign's story."""

from leverbook.reports.story.charts import pairs_chart, progression_chart, shift_chart
from leverbook.reports.story.tables import (
    check_table,
    fom_table,
    iteration_links,
    lever_table,
    pair_table,
    ranking_table,
    untried_table,
)

__all__ = [
    "check_table",
    "fom_table",
    "iteration_links",
    "lever_table",
    "pair_table",
    "pairs_chart",
    "progression_chart",
    "ranking_table",
    "shift_chart",
    "untried_table",
]
