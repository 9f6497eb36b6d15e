"""Showing nodes: their platform, their health and their tuning."""

from leverbook.reports.fingerprint.health import (
    fault_sentences,
    health_chart,
    knob_sentences,
    show_actions,
    show_audit,
    show_health,
    unresolved_sentence,
    worst_first,
    write_note,
)
from leverbook.reports.fingerprint.platform import (
    answer,
    next_steps,
    outline,
    platform_sentence,
    show_devices,
    show_platform,
)

__all__ = [
    "answer",
    "fault_sentences",
    "health_chart",
    "knob_sentences",
    "next_steps",
    "outline",
    "platform_sentence",
    "show_actions",
    "show_audit",
    "show_devices",
    "show_health",
    "show_platform",
    "unresolved_sentence",
    "worst_first",
    "write_note",
]
