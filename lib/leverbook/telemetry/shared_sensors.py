"""Count each card's power once, though its partitions or dies may all report it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from leverbook.telemetry.series import Device, Identity, Series, listing, natural_order

ByMetric = dict[str, dict[Device, list[Series]]]

# The most partitions that a card has in each of AMD's compute modes.
_PARTITIONS = {"DPX": 2, "TPX": 3, "QPX": 4, "CPX": 8}
# A node holds at most this many whole MI300-class cards, and twice as many GPUs of any kind.
_CARDS_PER_NODE = 8


def drop_repeated_power(
    series: ByMetric, identities: Mapping[Device, Identity], warnings: list[str]
) -> frozenset[Device]:
    """Remove power that reads 0 W or repeats another GPU's. Return the GPUs that share a sensor."""
    power, energy = series.get("power_w", {}), series.get("energy_j", {})
    live = {device: parts[0] for device, parts in power.items() if parts[0].values.any()}
    hosts: dict[str, dict[Device, Identity]] = defaultdict(dict)
    devices = {device for of_metric in series.values() for device in of_metric if device[1]}
    for device in sorted(devices, key=lambda device: natural_order(device[1])):
        hosts[device[0]][device] = identities.get(device, Identity())
    sharing, guessed = set(), []
    for host, gpus in hosts.items():
        cards, is_guess = _cards(gpus, live)
        guessed += [host] * is_guess
        for card in cards:
            sensor = max(card, key=lambda device: (device in live, device in energy))
            sharing |= set(card) - {sensor}
        if len(cards) == len(gpus):
            sharing |= _second_dies(gpus, live, set(energy))
    if guessed:
        warnings.append(
            f"The GPUs of {listing(guessed)} repeat each other's power, so they were read as "
            "partitions and each card counts once. Log the PCI address to be sure."
        )
    for device in sharing:
        energy.pop(device, None)
    for device in power.keys() - (live.keys() - sharing):
        del power[device]
    return frozenset(sharing)


def _cards(
    gpus: Mapping[Device, Identity], power: Mapping[Device, Series]
) -> tuple[list[list[Device]], bool]:
    """Group a host's GPUs, in order, by card. Also tell if only their readings showed that."""
    cards: list[list[Device]] = []
    by_key: dict[str, list[Device]] = {}
    is_guess = False
    for device, own in gpus.items():
        # MIG instances are named after their card, as in 0.1 and 0.2.
        keys = [key for key in (own.pci, device[1].partition(".")[0]) if key]
        card = next((by_key[key] for key in keys if key in by_key), None)
        if card is None and not own.pci:
            twin = by_key.get(own.serial) or by_key.get(own.uuid)
            last = cards[-1] if cards else []
            may_be_mi300 = "MI3" in own.model.upper() or (own.smi_order and not own.model)
            most_whole = _CARDS_PER_NODE * (1 if may_be_mi300 else 2)
            is_crowded = not own.partition_mode and len(gpus) > most_whole
            size = _PARTITIONS.get("CPX" if is_crowded else own.partition_mode, 1)
            if twin and (own.partition or _adds_nothing(device, twin[0], power)):
                card = twin
            elif last and own.partition and not (own.serial and gpus[last[0]].serial):
                card = last
            elif 0 < len(last) < size and _adds_nothing(device, last[0], power):
                card, is_guess = last, is_guess or (is_crowded and device in power)
        if card is None:
            cards.append(card := [])
        card.append(device)
        by_key |= dict.fromkeys(filter(None, [*keys, own.serial, own.uuid]), card)
    return cards, is_guess


def _adds_nothing(device: Device, first: Device, power: Mapping[Device, Series]) -> bool:
    """Tell if a GPU reports no power, or what `first` reports, give or take a watt or two."""
    if first not in power or device not in power:
        return first in power
    own, other = power[device], power[first]
    apart_w = np.abs(own.values - np.interp(own.times_s, other.times_s, other.values))
    return bool(np.median(apart_w) <= 2)


def _second_dies(
    gpus: Mapping[Device, Identity], power: Mapping[Device, Series], has_energy: set[Device]
) -> set[Device]:
    """An MI250 module shows as two GPUs, and the even one reports the power of both."""
    first_dies = {
        (host, gpu): (host, str(int(gpu) - 1))
        for host, gpu in gpus
        if gpu.isdecimal() and len(gpu) < 9 and int(gpu) % 2
    }
    watts = {device: power[device].values.mean() for device in gpus if device in power}
    # Exports often lose the model. Its sign is a host on which no odd GPU draws power.
    odd_are_silent = not first_dies.keys() & watts.keys()
    second_dies = set()
    for device, first_die in first_dies.items():
        own_w, first_w = watts.get(device, 0.0), watts.get(first_die, 0.0)
        if "MI250" in gpus[device].model.upper():
            repeats = abs(own_w - first_w) < 0.01 * first_w
            is_second = (not own_w or repeats) and bool(first_w or first_die in has_energy)
        else:
            is_second = odd_are_silent and first_w > 0
        if is_second:
            second_dies.add(device)
    return second_dies
