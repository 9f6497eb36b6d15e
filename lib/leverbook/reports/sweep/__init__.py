"""The charts and the words of a partition sweep's report."""

from leverbook.reports.sweep.charts import partition_chart, throughput_chart, tradeoff_chart
from leverbook.reports.sweep.tables import show_card, show_energy, show_how_to_keep, show_modes
from leverbook.reports.sweep.words import answer, cautions

__all__ = [
    "answer",
    "cautions",
    "partition_chart",
    "show_card",
    "show_energy",
    "show_how_to_keep",
    "show_modes",
    "throughput_chart",
    "tradeoff_chart",
]
