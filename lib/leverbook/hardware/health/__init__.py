"""Is a node fit for a job? Judges what the probes on the nodes measured."""

from leverbook.hardware.health.judge import faults, judge_health, nodes_to_exclude
from leverbook.hardware.health.readings import pooled

__all__ = ["faults", "judge_health", "nodes_to_exclude", "pooled"]
