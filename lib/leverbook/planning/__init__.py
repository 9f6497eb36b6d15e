"""Project memory and step time at any scale, and search for the best parallel layout."""

from leverbook.planning.projection import project

__all__ = ["project"]
