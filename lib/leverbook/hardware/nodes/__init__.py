"""What each node of a run is made of, and how it is set up."""

from leverbook.hardware.nodes.exclude import expand_hosts, read_exclude, write_exclude
from leverbook.hardware.nodes.node import FACTS, Node
from leverbook.hardware.nodes.platform import (
    Platform,
    groups,
    read_platform,
    short_hosts,
    this_machine,
)

__all__ = [
    "FACTS",
    "Node",
    "Platform",
    "expand_hosts",
    "groups",
    "read_exclude",
    "read_platform",
    "short_hosts",
    "this_machine",
    "write_exclude",
]
