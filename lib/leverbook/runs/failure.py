"""The record of why a run failed."""

from dataclasses import dataclass, field
from typing import Literal

Blame = Literal["workload", "node", "scheduler", "site", "instrumentation", "refused"]


@dataclass(frozen=True)
class Failure:
    blame: Blame
    cause: str
    message: str
    nodes: list[str] = field(default_factory=list)
    excerpt: str = ""
