"""Showing nodes: their platform, their health and their tuning."""

from leverbook.reports.fingerprint.health import (
    by_nodes,
    fault_sentences,
    health_chart,
    knob_sentences,
    write_note,
)
from leverbook.reports.fingerprint.platform import outline, show_devices, show_platform

__all__ = [
    "by_nodes",
    "fault_sentences",
    "health_chart",
    "knob_sentences",
    "outline",
    "show_devices",
    "show_platform",
    "write_note",
]
