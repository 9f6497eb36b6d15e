"""Why a job hung, ran out of memory or crashed, and on which rank."""

from leverbook.postmortem.evidence import Evidence, read_evidence, read_memory
from leverbook.postmortem.memory import Memory, size_text
from leverbook.postmortem.memory_kinds import KINDS
from leverbook.postmortem.sample import sample_folder
from leverbook.postmortem.stacks import group_stacks
from leverbook.postmortem.tables import STATES, call_grid, log_table, rank_table
from leverbook.postmortem.verdict import conclude, explain, read_hang, read_logs, read_waits

__all__ = [
    "KINDS",
    "STATES",
    "Evidence",
    "Memory",
    "call_grid",
    "conclude",
    "explain",
    "group_stacks",
    "log_table",
    "rank_table",
    "read_evidence",
    "read_hang",
    "read_logs",
    "read_memory",
    "read_waits",
    "sample_folder",
    "size_text",
]
