"""Try a card's compute-partition modes, and put it back. Nothing else changes a GPU's state."""

from leverbook.hardware.partitions.benchmark import Benchmark, require_positive
from leverbook.hardware.partitions.ranking import choose_mode, compare_modes
from leverbook.hardware.partitions.sweep import Sweep
from leverbook.hardware.partitions.target import find_target

__all__ = ["Benchmark", "Sweep", "choose_mode", "compare_modes", "find_target", "require_positive"]
