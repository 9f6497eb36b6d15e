"""Showing nodes: their platform, their health and their tuning."""

from leverbook.reports.fingerprint.platform import show_platform

__all__ = ["show_platform"]
