"""Try a card's compute-partition modes, and put it back. Nothing else changes a GPU's state."""

from leverbook.hardware.partitions.benchmark import Benchmark, require_positive
from leverbook.hardware.partitions.commands import records_folder
from leverbook.hardware.partitions.ranking import Choice, Comparison, choose_mode, compare_modes
from leverbook.hardware.partitions.restore import restore_cards
from leverbook.hardware.partitions.sweep import Sweep, close_abandoned, sweep_id_in
from leverbook.hardware.partitions.target import find_target

__all__ = [
    "Benchmark",
    "Choice",
    "Comparison",
    "Sweep",
    "choose_mode",
    "close_abandoned",
    "compare_modes",
    "find_target",
    "records_folder",
    "require_positive",
    "restore_cards",
    "sweep_id_in",
]
