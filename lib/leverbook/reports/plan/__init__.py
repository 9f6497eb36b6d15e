"""The charts and sentences of a plan."""

from leverbook.reports.plan.charts import (
    breakdown_chart,
    frontier_chart,
    memory_chart,
    schedule_chart,
    timeline_chart,
)
from leverbook.reports.plan.words import (
    describe_job,
    held_back,
    how_far_to_trust,
    main_points,
    verdict,
    why_it_wins,
)

__all__ = [
    "breakdown_chart",
    "describe_job",
    "frontier_chart",
    "held_back",
    "how_far_to_trust",
    "main_points",
    "memory_chart",
    "schedule_chart",
    "timeline_chart",
    "verdict",
    "why_it_wins",
]
