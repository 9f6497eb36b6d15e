"""The tables and commands in a sweep's report. Each shows nothing when there is nothing to say."""

from __future__ import annotations

from typing import Any

from leverbook.hardware.partitions import Choice, Comparison, Sweep
from leverbook.reports.display import say, show_code, show_table, tiles


def show_card(sweep: Sweep) -> None:
    """Show the card as the sweep found it, and the benchmark's command."""
    card, simulated = sweep.card, sweep.node.simulated
    tiles(
        {
            "card": card.name.removeprefix("AMD Instinct ") + " (simulated)" * simulated,
            "PCI address": card.address,
            "mode before the sweep": card.entry_mode,
            "memory mode": card.memory_mode,
            "compute units": str(card.compute_units),
            "memory": f"{card.memory_gib:.0f} GiB" if card.memory_gib else None,
        }
    )
    if not simulated:
        show_code(sweep.benchmark.command)


def show_modes(comparison: Comparison) -> None:
    """Show each mode's partitions, and whether it was measured."""
    columns: dict[str, Any] = {"mode": "Mode", "status": "Status", "partitions": "Partitions"}
    columns |= {"compute_units": "CUs each", "partition_gib": ("GiB each", ".1f")}
    columns |= {"repeats": "Runs"} | ({"reason": "Why"} if comparison.modes.reason.count() else {})
    show_table(comparison.modes.fillna({"reason": ""}), columns)


def show_energy(comparison: Comparison) -> None:
    """Show power and energy for each mode in which they could be sampled."""
    measured = comparison.modes[comparison.modes["status"] == "measured"]
    columns = {"mode": "Mode", "power_w": "Mean power (W)", "energy_j": "Energy of a run (J)"}
    columns |= {"per_joule": f"Throughput per watt ({comparison.unit})"}
    show_table(measured.dropna(subset="power_w"), columns)
    if unknown := list(measured["mode"][measured["power_w"].isna()]):
        say(
            f"Unknown for {', '.join(unknown)}: the card reported no power, or the runs were too "
            "short to sample it."
        )


def show_how_to_keep(sweep: Sweep, comparison: Comparison, choice: Choice) -> None:
    """Show the command that sets the winning mode, and the workload file's line for it."""
    if choice.best and len(comparison.totals) > 1:
        target = "ADDRESS" if sweep.node.simulated else f"{sweep.card.address}.0"
        show_code(f"sudo amd-smi set -g {target} --compute-partition {choice.best}")
        show_code(f"partition_mode: {choice.best}  # in the workload file")
