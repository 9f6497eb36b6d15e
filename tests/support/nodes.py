"""Nodes for tests: real sysfs captures, with synthetic files where the captures have none."""

import json

from leverbook.hardware.nodes import Platform
from leverbook.hardware.nodes.capture import Capture
from leverbook.hardware.nodes.node import parse_node

CPU = "sys/devices/system/cpu"
TUNED_KERNEL = {
    "proc/cmdline": "root=/dev/sda1 iommu=pt pci=realloc=off,bfsort pcie_aspm=off\n",
    "proc/sys/kernel/osrelease": "6.8.0-79-generic\n",
    "proc/sys/kernel/numa_balancing": "0\n",
    f"{CPU}/cpu0/cpuidle/state2/disable": "1\n",
}


def sysfs(data, *names):
    maps = (json.loads((data / "hardware/sysfs" / f"{name}.json").read_text()) for name in names)
    return {path: text for files in maps for path, text in files.items()}


def pci_device(address, **files):
    return {f"sys/bus/pci/devices/{address}/{name}": f"{text}\n" for name, text in files.items()}


def mi300x(address, **files):
    own = {"class": "0x120000", "vendor": "0x1002", "device": "0x74a1"}
    own |= {"current_link_width": 16, "current_link_speed": "32.0 GT/s PCIe"}
    return pci_device(address, **own | {"current_compute_partition": "SPX"} | files)


def with_governor(files, governor):
    return {p: f"{governor}\n" if p.endswith("scaling_governor") else t for p, t in files.items()}


def node(files=None, host="node01", **parts):
    return parse_node(Capture(host, files=files or {}, **parts))


def platform_of(*file_maps):
    return Platform([node(files, f"node{n:02}") for n, files in enumerate(file_maps, 1)])


def write_root(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return root
