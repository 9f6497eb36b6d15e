"""PCI devices as sysfs shows them: their links, and the network cards among them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from leverbook.hardware.nodes.capture import Capture, pairs

DEVICES = "sys/bus/pci/devices"
# A device whose link is down or virtual reports a width of 0, 63 or 255.
_LANES = (1, 2, 4, 8, 12, 16, 32)


@dataclass(frozen=True)
class Nic:
    address: str
    name: str | None
    driver: str | None
    firmware: str | None
    is_up: bool | None
    gbit_per_s: float | None
    numa_node: int | None
    link_lanes: int | None
    link_gt_per_s: float | None


def addresses(capture: Capture, *classes: str) -> list[str]:
    """Return the devices whose class code starts with one of `classes`."""
    codes = capture.matching(f"{DEVICES}/*/class")
    return sorted(address for address, code in codes.items() if code.startswith(classes))


def number(text: str | None) -> float | None:
    """Return the number that `16.0 GT/s PCIe` starts with. Sysfs writes -1 for unknown."""
    found = re.match(r"\d+(\.\d+)?", text or "")
    return float(found[0]) if found else None


def whole(text: str | None) -> int | None:
    return None if (value := number(text)) is None else int(value)


def link(capture: Capture, address: str) -> tuple[int | None, float | None]:
    """Return the lanes and GT/s of the weakest hop to the CPU.

    An Instinct card has a switch inside, so its own entry always reads full width.
    """
    hops = [f"{DEVICES}/{hop}" for hop in [*capture.bridges.get(address, []), address]]
    lanes = (whole(capture.get(f"{hop}/current_link_width")) for hop in hops)
    speeds = (number(capture.get(f"{hop}/current_link_speed")) for hop in hops)
    return (
        min((n for n in lanes if n and n in _LANES), default=None),
        min(filter(None, speeds), default=None),
    )


def read_nics(capture: Capture) -> list[Nic]:
    return [_nic(capture, address) for address in addresses(capture, "0x02")]


def _nic(capture: Capture, address: str) -> Nic:
    def first(pattern: str) -> tuple[str | None, str | None]:
        found = capture.matching(f"{DEVICES}/{address}/{pattern}")
        return min(found.items()) if found else (None, None)

    rdma_name, firmware = first("infiniband/*/fw_ver")
    interface, state = first("net/*/operstate")
    state = first("infiniband/*/ports/*/state")[1] or state
    mbit_per_s = number(first("net/*/speed")[1])
    lanes, gt_per_s = link(capture, address)
    return Nic(
        address=address,
        name=rdma_name or interface,
        driver=pairs(capture.get(f"{DEVICES}/{address}/uevent") or "", "=").get("DRIVER"),
        firmware=firmware,
        is_up=None if state in (None, "unknown") else state in ("up", "4: ACTIVE"),
        gbit_per_s=number(first("infiniband/*/ports/*/rate")[1])
        or (mbit_per_s / 1000 if mbit_per_s else None),
        numa_node=whole(capture.get(f"{DEVICES}/{address}/numa_node")),
        link_lanes=lanes,
        link_gt_per_s=gt_per_s,
    )
