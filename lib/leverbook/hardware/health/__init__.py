"""Is a node fit for a job? Judges what the probes on the nodes measured."""

from leverbook.hardware.health.isolation import isolate
from leverbook.hardware.health.judge import faults, judge_health, nodes_to_exclude
from leverbook.hardware.health.limits import Limits
from leverbook.hardware.health.prolog import write_prolog
from leverbook.hardware.health.readings import Reading, pooled

__all__ = [
    "Limits",
    "Reading",
    "faults",
    "isolate",
    "judge_health",
    "nodes_to_exclude",
    "pooled",
    "write_prolog",
]
