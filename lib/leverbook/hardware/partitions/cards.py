"""One card: what it is, which modes suit a workload, and how its partitions stand now."""

from __future__ import annotations

import re
from dataclasses import dataclass

from leverbook.errors import InputError
from leverbook.hardware.amd_smi import MODES, AmdSmiError, PartitionProfile
from leverbook.hardware.partitions import commands
from leverbook.hardware.partitions.commands import ModeError, Node, polling
from leverbook.hardware.peaks import identify_gpu
from leverbook.hardware.rocminfo import Agent

_COUNT_IN_NAME = {"SPX": 1, "DPX": 2, "TPX": 3, "QPX": 4}
# CPX makes a partition of each compute die. This only forecasts, for a card whose profiles
# cannot be read; the count that is used is the one that the card shows after the set.
_COMPUTE_DIES = {"MI300A": 6, "MI308X": 4, "MI3(00|25|50|55)X": 8}


@dataclass(frozen=True)
class Card:
    """A whole card as a sweep found it."""

    address: str
    name: str
    entry_mode: str
    entry_partitions: int
    memory_mode: str | None
    compute_units: int
    memory_gib: float | None
    profiles: tuple[PartitionProfile, ...]

    def stated_partitions(self, mode: str) -> int | None:
        """Return a mode's partition count, if the card or the mode's name gives it."""
        offered = (profile.partitions for profile in self.profiles if profile.mode == mode)
        return next(offered, None) or _COUNT_IN_NAME.get(mode)

    def expected_partitions(self, mode: str) -> int | None:
        if mode == self.entry_mode:
            return self.entry_partitions
        dies = (count for model, count in _COMPUTE_DIES.items() if re.search(model, self.name))
        return self.stated_partitions(mode) or next(dies, None)


@dataclass(frozen=True)
class Layout:
    """A card's partitions in a mode that has read back."""

    mode: str
    partitions: tuple[Agent, ...]


def inspect_card(node: Node, gpu: int) -> Card:
    """Read the card that `amd-smi list` shows as number `gpu`, or that has that partition."""
    try:
        addresses = {device.index: device.card for device in node.devices()}
        if not (address := addresses.get(gpu)):
            listed = f"0 to {max(addresses)}" if addresses else "none"
            raise InputError(f"--gpu {gpu}: no such GPU; `amd-smi list` shows {listed}.")
        mode, memory_mode = node.modes(address)
        agents = node.agents(address)
    except AmdSmiError as error:
        raise InputError(f"amd-smi cannot list the cards ({error}); check the driver.") from None
    except ModeError as error:
        raise InputError(f"--gpu {gpu}: {error}; use ROCm 6.3 or later on the host.") from None
    if mode is None:
        raise InputError(
            f"--gpu {gpu}: card {address} reports no partition mode, so it could not be put back; "
            "a sweep needs an MI300 or later, outside a virtual machine."
        )
    if not agents:
        raise InputError(
            f"--gpu {gpu}: rocminfo shows no GPU at {address}; check that this account, job or "
            "container may use the card."
        )
    device = node.describe(address)
    name = agents[0].name or (device and device.name) or "AMD GPU"
    card = Card(
        address=address,
        name=name,
        entry_mode=mode,
        entry_partitions=len(agents),
        memory_mode=memory_mode,
        compute_units=sum(agent.compute_units or 0 for agent in agents),
        memory_gib=_memory_gib(agents, name, device.vram_gib if device else None),
        profiles=tuple(node.profiles(address)),
    )
    if problem := _incomplete(card, agents, card.stated_partitions(mode)):
        raise InputError(f"--gpu {gpu}: card {address} is in {mode}, but {problem}.")
    return card


def _memory_gib(agents: list[Agent], name: str, vram_gib: float | None) -> float | None:
    if all(agent.memory_gib for agent in agents):
        return sum(agent.memory_gib or 0 for agent in agents)
    # For a partition, amd-smi gives its own memory or the card's, depending on the release.
    if len(agents) == 1 and vram_gib:
        return vram_gib
    return model.memory_gb if (model := identify_gpu(name)) else None


def choose_modes(card: Card, named: list[str] | None) -> list[str]:
    """Return the modes to try: those named, or else all that the card offers."""
    offered = [profile.mode for profile in card.profiles]
    if not named and not offered:
        raise InputError(
            f"Card {card.address} does not list its modes (that takes root and ROCm 6.4); "
            "name them with --modes, or pass --sudo."
        )
    modes = list(dict.fromkeys(mode.strip().upper() for mode in named or offered))
    for mode in modes:
        if mode not in (offered or MODES):
            raise InputError(
                f"--modes: {card.name} has no mode '{mode}'; choose from "
                f"{', '.join(offered or MODES)}."
            )
    return modes


def memory_conflict(card: Card, mode: str) -> str | None:
    """Say why the card's memory mode, which a sweep leaves alone, rules a mode out."""
    allowed = next((p.memory_modes for p in card.profiles if p.mode == mode), ())
    if mode != card.entry_mode and allowed and card.memory_mode not in (None, *allowed):
        return (
            f"It needs memory mode {' or '.join(allowed)}, and the card is in {card.memory_mode}."
        )
    return None


def shortfall(streams: int, stream_gib: float | None, partition_gib: float | None) -> str | None:
    """Show the sum by which the streams overflow a partition. What is unknown is tried."""
    if not stream_gib or not partition_gib or (need := streams * stream_gib) <= partition_gib:
        return None
    digits = next((d for d in range(4, 17) if f"{need:.{d}g}" != f"{partition_gib:.{d}g}"), 17)
    return (
        f"{streams} × {stream_gib:g} GiB = {need:.{digits}g} GiB of streams do not fit in the "
        f"{partition_gib:.{digits}g} GiB of a partition."
    )


def read_back(node: Node, card: Card, mode: str) -> Layout:
    """Wait until both tools show all of the card in `mode`, and return its partitions."""
    stated, expected = card.stated_partitions(mode), card.expected_partitions(mode)
    problem = None
    for waited_s in polling(commands.SETTLE_S):
        try:
            if (found := node.modes(card.address)[0]) != mode:
                problem = f"the card reads {found or 'no mode'}, not {mode}"
                continue
            agents = node.agents(card.address)
        except (AmdSmiError, ModeError) as error:
            problem = f"the card cannot be read: {error}"
            continue
        problem = _incomplete(card, agents, stated)
        # Without a count to expect, the old partitions could pass for the new ones: wait.
        if not problem and (len(agents) == expected or waited_s >= commands.SETTLE_S / 2):
            return Layout(mode, tuple(agents))
    raise ModeError(problem or "its partitions did not settle")


def _incomplete(card: Card, agents: list[Agent], count: int | None) -> str | None:
    units = sorted({agent.compute_units or 0 for agent in agents})
    if len(units) > 1:
        return f"its partitions differ in compute units ({units}); a change may be under way"
    if not agents or len(agents) != (count or len(agents)):
        return (
            f"rocminfo shows {len(agents)} of its {count or 'expected'} partitions; a container's "
            "device list or the `ast` video driver can hide them"
        )
    if not units[0] or units[0] != card.compute_units // len(agents):
        return (
            f"{len(agents)} partitions of {units[0]} compute units are not the card's "
            f"{card.compute_units}; some may be hidden"
        )
    return None


def why_busy(node: Node, address: str, partitions: int = 1, patience_s: float = 0) -> str | None:
    """Say why the card cannot be taken for idle, or None if every partition of it is."""
    for _ in polling(patience_s):
        try:
            indices = node.indices(address)
            processes = node.processes(indices)
        except AmdSmiError as error:
            return f"amd-smi's list of processes is not understood ({error})"
        if len(indices) < partitions:
            return f"amd-smi lists only {len(indices)} of its {partitions} partitions"
        if not processes:
            return None
    return "it is busy with " + ", ".join(f"{name} (pid {pid})" for pid, name in processes.items())
