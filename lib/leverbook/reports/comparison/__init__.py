"""Showing the difference between two runs."""

from leverbook.reports.comparison.waterfall import labelled, show_change, waterfall_chart

__all__ = ["labelled", "show_change", "waterfall_chart"]
