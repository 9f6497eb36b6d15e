"""Read what `rocminfo` prints: the GPUs as the HSA runtime numbers them."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Agent:
    """A whole card or one partition. What the output does not say is None."""

    index: int  # among the GPUs, as ROCR_VISIBLE_DEVICES counts them
    name: str | None
    arch: str | None
    pci_id: str | None
    slot: str | None  # bus:device; rocminfo prints no PCI domain
    partition_id: int | None
    compute_units: int | None
    memory_gib: float | None
    kfd_node: int | None


def parse_agents(text: str) -> list[Agent]:
    """Return the GPU agents in HSA order. CPU agents have compute units too, and are left out."""
    blocks = re.split(r"^[ \t]*Agent \d+\s*$", text, flags=re.MULTILINE)
    gpus = [block for block in blocks if _field(block, "Device Type") == "GPU"]
    return [_agent(index, block) for index, block in enumerate(gpus)]


def _agent(index: int, block: str) -> Agent:
    bdfid, chip = _number(block, "BDFID"), _number(block, "Chip ID")
    pool_kib = re.search(r"Segment:\s+GLOBAL.*\n\s*Size:\s+(\d+)\S* KB", block)
    return Agent(
        index=index,
        name=_field(block, "Marketing Name"),
        arch=_field(block, "Name"),
        pci_id=None if chip is None else f"{chip:#06x}",
        slot=None if bdfid is None else f"{bdfid >> 8 & 0xFF:02x}:{bdfid >> 3 & 0x1F:02x}",
        # Drivers put the partition in the top four bits or in the PCI function.
        partition_id=None if bdfid is None else bdfid >> 28 or bdfid & 7,
        compute_units=_number(block, "Compute Unit"),
        memory_gib=int(pool_kib[1]) / 2**20 if pool_kib else None,
        kfd_node=_number(block, "Internal Node ID"),
    )


def _field(block: str, name: str) -> str | None:
    """Return the first value only: `Name` comes again under the ISA."""
    match = re.search(rf"^[ \t]*{name}:(.*)", block, re.MULTILINE)
    return match[1].strip() or None if match else None


def _number(block: str, name: str) -> int | None:
    match = re.match(r"\d+", _field(block, name) or "")
    return int(match[0]) if match else None
