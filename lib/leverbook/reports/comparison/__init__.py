"""Showing the difference between two runs."""

from leverbook.reports.comparison.answer import (
    describe_noise,
    show_change,
    show_changes,
    show_sides,
)
from leverbook.reports.comparison.waterfall import labelled, steps_chart, waterfall_chart

__all__ = [
    "describe_noise",
    "labelled",
    "show_change",
    "show_changes",
    "show_sides",
    "steps_chart",
    "waterfall_chart",
]
