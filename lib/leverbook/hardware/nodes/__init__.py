"""What each node of a run is made of, and how it is set up."""

from leverbook.hardware.nodes.exclude import read_exclude, write_exclude
from leverbook.hardware.nodes.node import FACTS, Node
from leverbook.hardware.nodes.platform import (
    Platform,
    groups,
    read_platform,
    this_machine,
)

__all__ = [
    "FACTS",
    "Node",
    "Platform",
    "groups",
    "read_exclude",
    "read_platform",
    "this_machine",
    "write_exclude",
]
