"""A node's GPUs, one for each PCI device however it is partitioned or masked.

Sysfs is asked first. The vendors' tools fill its gaps, or stand in where a container hides it.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from xml.etree import ElementTree

from leverbook.hardware import amd_smi
from leverbook.hardware.nodes import pci
from leverbook.hardware.nodes.capture import Capture, pairs
from leverbook.hardware.peaks import identify_gpu
from leverbook.hardware.rocminfo import parse_agents

_VENDORS = {"0x1002": "AMD", "0x10de": "NVIDIA"}
_AMD_BOARDS = {
    "0x740f": ("MI210", "gfx90a"),
    "0x7408": ("MI250X", "gfx90a"),
    "0x740c": ("MI250X or MI250", "gfx90a"),
    "0x74a0": ("MI300A", "gfx942"),
    "0x74a1": ("MI300X", "gfx942"),
    "0x74a2": ("MI308X", "gfx942"),
    "0x74a5": ("MI325X", "gfx942"),
    "0x75a0": ("MI350X", "gfx950"),
    "0x75a3": ("MI355X", "gfx950"),
}
_MODES = {1: "SPX", 2: "DPX", 3: "TPX", 4: "QPX"}
_GT_PER_S = {"1": 2.5, "2": 5.0, "3": 8.0, "4": 16.0, "5": 32.0, "6": 64.0}


@dataclass(frozen=True)
class Card:
    """What no source says is None."""

    address: str | None = None  # domain:bus:device, or bus:device from rocminfo
    vendor: str | None = None
    pci_id: str | None = None
    model: str | None = None
    arch: str | None = None
    compute_partition: str | None = None
    memory_partition: str | None = None
    partitions: int | None = None
    compute_units: int | None = None  # of one partition
    driver: str | None = None
    vbios: str | None = None
    firmware: str | None = None
    power_cap_w: float | None = None
    performance_level: str | None = None
    numa_node: int | None = None
    link_lanes: int | None = None
    link_gt_per_s: float | None = None


def read_cards(capture: Capture) -> list[Card]:
    """List the cards of the first source that has any, completed from the other sources."""
    readers = (_pci, _kfd, _amd_smi, _rocminfo, _rocm_smi, _nvidia_smi, _nvidia_driver)
    sources = []
    for reader in readers:
        # A garbled source must not take the others with it.
        with suppress(ValueError, LookupError, ArithmeticError, ElementTree.ParseError):
            sources.append(list(reader(capture)))
    cards, *others = [source for source in sources if source] or [[]]
    for other in others:
        cards = [_completed(card, other) for card in cards]
    return [_named(card) for card in cards]


def _completed(card: Card, others: list[Card]) -> Card:
    """Take each missing value on which all the entries that could be this card agree."""
    candidates = [other for other in others if _could_be(card, other)]
    found = {}
    for name in (field.name for field in fields(Card) if field.name != "address"):
        values = {getattr(candidate, name) for candidate in candidates}
        if getattr(card, name) is None and len(values) == 1:
            found[name] = values.pop()
    return replace(card, **found)


def _could_be(card: Card, other: Card) -> bool:
    short, long = sorted([card.address or "", other.address or ""], key=len)
    return card.vendor == other.vendor and long.endswith(short)


def _named(card: Card) -> Card:
    if card.vendor == "AMD" and card.pci_id in _AMD_BOARDS:
        board, arch = _AMD_BOARDS[card.pci_id]
        return replace(card, model=f"AMD Instinct {board}", arch=card.arch or arch)
    if card.vendor == "NVIDIA" and (known := identify_gpu(card.model)):
        return replace(card, arch=known.arch)
    return replace(card, model=card.model or (card.pci_id and f"{card.vendor} {card.pci_id}"))


def _pci(capture: Capture) -> Iterator[Card]:
    for address in pci.addresses(capture, "0x03", "0x12"):
        device = f"{pci.DEVICES}/{address}"
        if vendor := _VENDORS.get(capture.get(f"{device}/vendor") or ""):
            firmware = capture.matching(f"{device}/fw_version/*_fw_version")
            loaded = [
                f"{name} {text}" for name, text in sorted(firmware.items()) if text.strip("0x")
            ]
            caps = map(pci.number, capture.matching(f"{device}/hwmon/*/power1_cap").values())
            lanes, gt_per_s = pci.link(capture, address)
            module = "amdgpu" if vendor == "AMD" else "nvidia"
            yield Card(
                address=amd_smi.card_address(address),
                vendor=vendor,
                pci_id=capture.get(f"{device}/device"),
                compute_partition=capture.get(f"{device}/current_compute_partition"),
                memory_partition=capture.get(f"{device}/current_memory_partition"),
                driver=capture.get(f"sys/module/{module}/version"),
                vbios=capture.get(f"{device}/vbios_version"),
                firmware=", ".join(loaded) or None,
                power_cap_w=next((microwatts / 1e6 for microwatts in caps if microwatts), None),
                performance_level=capture.get(f"{device}/power_dpm_force_performance_level"),
                numa_node=pci.whole(capture.get(f"{device}/numa_node")),
                link_lanes=lanes,
                link_gt_per_s=gt_per_s,
            )


def _kfd(capture: Capture) -> Iterator[Card]:
    by_card = defaultdict(list)
    for text in capture.matching("sys/class/kfd/kfd/topology/nodes/*/properties").values():
        node = {name: int(value) for name, value in pairs(text, " ").items()}
        if node["simd_count"]:
            bus, device = node["location_id"] >> 8 & 0xFF, node["location_id"] >> 3 & 0x1F
            by_card[f"{node.get('domain', 0):04x}:{bus:02x}:{device:02x}"].append(node)
    for address, nodes in sorted(by_card.items()):
        first, target = nodes[0], nodes[0].get("gfx_target_version")
        yield Card(
            address=address,
            vendor="AMD",
            pci_id=f"{first['device_id']:#06x}",
            arch=f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}" if target else None,
            compute_partition=_mode_from_dies(len(nodes), first.get("num_xcc", 1)),
            partitions=len(nodes),
            compute_units=first["simd_count"] // first["simd_per_cu"],
            driver=capture.get("sys/module/amdgpu/version"),
        )


def _mode_from_dies(partitions: int, dies_each: int) -> str | None:
    """CPX is a partition for each die, however many there are. One die cannot be partitioned."""
    if dies_each == 1:
        return "CPX" if partitions > 1 else None
    return _MODES.get(partitions)


def _amd_smi(capture: Capture) -> Iterator[Card]:
    understood = []
    for name in ("amd-smi static", "amd-smi list", "amd-smi partition"):
        with suppress(amd_smi.AmdSmiError):
            amd_smi.parse_rows(capture.tools.get(name, ""))
            understood.append(capture.tools[name])
    by_card: dict[object, list[amd_smi.Device]] = defaultdict(list)
    key: object = None
    for device in amd_smi.parse_devices(*understood):
        # Without addresses, a card's partitions are the rows up to the next partition 0.
        key = device.card or (key if device.partition_id else device.index)
        by_card[key].append(device)
    for devices in by_card.values():
        first = devices[0]
        yield Card(
            address=first.card,
            vendor="AMD",
            pci_id=first.pci_id,
            model=first.name,
            arch=first.arch,
            compute_partition=first.mode,
            memory_partition=first.memory_mode,
            partitions=len(devices),
            compute_units=first.compute_units,
            # The kernel's own driver has no version, and amd-smi gives the kernel's banner.
            driver=None if "Linux" in (first.driver or "") else first.driver,
        )


def _rocminfo(capture: Capture) -> Iterator[Card]:
    by_card = defaultdict(list)
    seen: Counter[object] = Counter()
    for agent in parse_agents(capture.tools.get("rocminfo", "")):
        # No domain is printed, so a slot and partition that come again are another card.
        seen[agent.slot, agent.partition_id] += 1
        by_card[agent.slot, seen[agent.slot, agent.partition_id]].append(agent)
    for first, *rest in by_card.values():
        yield Card(
            address=first.slot,
            vendor="AMD",
            pci_id=first.pci_id,
            model=first.name,
            arch=first.arch,
            partitions=1 + len(rest),
            compute_units=first.compute_units,
        )


def _rocm_smi(capture: Capture) -> Iterator[Card]:
    row = r"(?m)^\d+ +\d+ +(0x\w{4}),.*? (NPS\d|N/A), (\wPX|N/A)(?:, 0)? .* (\w+) +([\d.]+)W +\S+%"
    for pci_id, memory, compute, level, cap in re.findall(row, capture.tools.get("rocm-smi", "")):
        yield Card(
            vendor="AMD",
            pci_id=pci_id,
            compute_partition=_stated(compute),
            memory_partition=_stated(memory),
            performance_level=level,
            power_cap_w=float(cap) or None,
        )


def _stated(text: str | None) -> str | None:
    return None if text in ("", "N/A") else text


def _nvidia_smi(capture: Capture) -> Iterator[Card]:
    log = ElementTree.fromstring(capture.tools["nvidia-smi"])
    for gpu in log.findall("gpu"):
        cap = gpu.findtext(".//current_power_limit") or gpu.findtext(".//power_limit")
        uses_mig = gpu.findtext("mig_mode/current_mig") == "Enabled"
        yield Card(
            address=amd_smi.card_address(gpu.get("id")),
            vendor="NVIDIA",
            pci_id=f"0x{gpu.findtext('pci/pci_device_id', '')[:4].lower()}",
            model=_stated(gpu.findtext("product_name")),
            arch=_stated(gpu.findtext("product_architecture")),
            compute_partition="MIG" if uses_mig else "no MIG",
            partitions=len(gpu.findall("mig_devices/mig_device")) if uses_mig else 1,
            driver=log.findtext("driver_version"),
            vbios=_stated(gpu.findtext("vbios_version")),
            firmware=_stated(gpu.findtext("gsp_firmware_version")),
            power_cap_w=pci.number(cap),
            link_lanes=pci.whole(gpu.findtext(".//current_link_width")),
            link_gt_per_s=_GT_PER_S.get(gpu.findtext(".//current_link_gen", "")),
        )


def _nvidia_driver(capture: Capture) -> Iterator[Card]:
    for address, text in sorted(capture.matching("proc/driver/nvidia/gpus/*/information").items()):
        yield Card(
            address=amd_smi.card_address(address),
            vendor="NVIDIA",
            model=pairs(text).get("Model"),
            vbios=pairs(text).get("Video BIOS"),
        )
