"""The post-mortem's answer, charts and tables, and the Memory section of other reports."""

from leverbook.reports.postmortem.answer import result_fields, show_answer
from leverbook.reports.postmortem.memory import show_memory, show_memory_snapshots
from leverbook.reports.postmortem.ranks import call_chart, show_ranks, show_stacks

__all__ = [
    "call_chart",
    "result_fields",
    "show_answer",
    "show_memory",
    "show_memory_snapshots",
    "show_ranks",
    "show_stacks",
]
