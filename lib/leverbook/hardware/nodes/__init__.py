"""What each node of a run is made of, and how it is set up."""

from leverbook.hardware.nodes.exclude import read_exclude, write_exclude
from leverbook.hardware.nodes.node import Node
from leverbook.hardware.nodes.platform import Platform, read_platform, this_machine

__all__ = ["Node", "Platform", "read_exclude", "read_platform", "this_machine", "write_exclude"]
