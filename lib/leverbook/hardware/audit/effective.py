"""What is in effect on a running node, whatever its BIOS says, and which layer shows it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from leverbook.hardware.nodes.capture import Unknown
from leverbook.hardware.nodes.host import tally
from leverbook.hardware.nodes.node import Node

Clocks = Mapping[str, Any]

# A spinner that got less of its core than this was not alone on it.
MIN_BUSY = 0.9
BOOST_MARGIN = 1.03
# Loaded cores drift apart under power determinism, and hold together under performance.
POWER_SPREAD_MHZ, PERFORMANCE_SPREAD_MHZ = 8, 4


class Effect(NamedTuple):
    value: str
    layer: str


def _fact(name: str, node: Node, _: Clocks | None = None) -> Effect:
    if node.facts[name] is None:
        raise Unknown(node.unknown[name])
    return Effect(str(node.shown(name)), "kernel")


def _flag(node: Node, name: str) -> list[str]:
    """Return the options of a boot flag, which may come several times and hold commas."""
    flags = _fact("kernel_cmdline", node).value.partition(" -- ")[0]
    return ",".join(re.findall(rf"(?<!\S){re.escape(name)}=(\S+)", flags)).split(",")


def _loaded_mhz(clocks: Clocks, load: str) -> list[list[float]]:
    """Return each loaded core's readings, unless there is cause to doubt them."""
    if load not in clocks:
        raise Unknown(clocks.get("error") or "the clocks were not measured")
    cores = clocks[load]
    if not all(text.isdecimal() and int(text) for core in cores for text in core["khz"]):
        raise Unknown("a core's clock could not be read")
    if any(core["busy"] < MIN_BUSY for core in cores):
        raise Unknown("other work shared the measured cores")
    readings = [[int(text) / 1000 for text in core["khz"]] for core in cores]
    if all(mhz == readings[0][0] and mhz % 25 == 0 for core in readings for mhz in core):
        raise Unknown("the kernel reports the clock that it asked for, not a measured one")
    return readings


def _peak_mhz(clocks: Clocks) -> float:
    return max(_loaded_mhz(clocks, "alone")[0])


def _clock(_: Node, clocks: Clocks) -> Effect:
    return Effect(f"{_peak_mhz(clocks):,.0f} MHz", "measurement")


def _base_mhz(clocks: Clocks) -> float:
    # Only under acpi-cpufreq is the maximum the base clock. Elsewhere it is the boost ceiling.
    is_acpi = clocks.get("scaling_driver") == "acpi-cpufreq"
    khz = clocks.get("cpuinfo_max_freq" if is_acpi else "base_frequency")
    return int(khz or 0) / 1000 or int(clocks.get("nominal_freq") or 0)


def _boost(node: Node, clocks: Clocks) -> Effect:
    if node.facts["boost"] is not None:
        layer = "kernel" if node.capture.hwcr is None else "CPU register"
        return Effect(_fact("boost", node).value, layer)
    # A clock above base proves boost. One at base may be throttled, and proves nothing.
    if _base_mhz(clocks) and _peak_mhz(clocks) > BOOST_MARGIN * _base_mhz(clocks):
        return Effect("on", "measurement")
    raise Unknown(node.unknown["boost"])


def determinism_hint(clocks: Clocks) -> str | None:
    """Say what the spread of loaded cores suggests. It varies too much to decide a verdict."""
    try:
        cores = [median(core) for core in _loaded_mhz(clocks, "together")]
    except Unknown:
        return None
    spread = max(cores) - min(cores)
    if len(cores) < 4 or PERFORMANCE_SPREAD_MHZ <= spread <= POWER_SPREAD_MHZ:
        return None
    mode = "power" if spread > POWER_SPREAD_MHZ else "performance"
    return f"loaded cores lie {spread:.1f} MHz apart, which suggests {mode}"


def _nps(node: Node, _: Clocks) -> Effect:
    if node.facts["numa_nodes"] == 1 and (node.facts["sockets"] or 0) > 1:
        raise Unknown("one NUMA node spans the sockets, from NPS0 or a kernel without NUMA")
    if (node.facts["nps"] or 0) > 4:
        raise Unknown("each L3 cache is a NUMA node, which hides it")
    return _fact("nps", node)


def _deep_idle(node: Node, _: Clocks) -> Effect:
    if node.facts["idle_states"] is None and {"0", "1"} & {*_flag(node, "processor.max_cstate")}:
        return Effect("off", "boot flags")
    states = _fact("idle_states", node).value
    return Effect("on" if re.search(r"\bC([2-9]|1\d)", states) else "off", "kernel")


def _iommu(node: Node, _: Clocks) -> Effect:
    options = _flag(node, "iommu")
    if "off" in options + _flag(node, "amd_iommu") + _flag(node, "intel_iommu"):
        return Effect("off", "boot flags")
    if "pt" in options or "1" in _flag(node, "iommu.passthrough"):
        return Effect("pt", "boot flags")
    return Effect("not set", "boot flags")


def _option(flag: str, choices: dict[str, str], node: Node, _: Clocks) -> Effect:
    given = [choices[option] for option in _flag(node, flag) if option in choices]
    return Effect(given[-1] if given else "not set", "boot flags")


def _pcie_aspm(node: Node, _: Clocks) -> Effect:
    if "off" in _flag(node, "pcie_aspm"):
        return Effect("off", "boot flags")
    policy = _fact("aspm_policy", node).value
    if policy == "default":
        return Effect("not set", "boot flags")
    return Effect("off" if policy == "performance" else "on", "kernel")


def _gpu_link(node: Node, _: Clocks) -> Effect:
    if not all(card.link_lanes and card.link_gt_per_s for card in node.gpus):
        raise Unknown("a GPU does not report its link")
    return Effect(tally(f"{c.link_gt_per_s:g} GT/s x{c.link_lanes}" for c in node.gpus), "kernel")


def _variable(name: str, node: Node, _: Clocks | None = None) -> Effect:
    return Effect(node.capture.variables.get(name) or "not set", "environment")


def _kernarg(node: Node, _: Clocks) -> Effect:
    if (given := _variable("HIP_FORCE_DEV_KERNARG", node)).value != "not set":
        return given
    release = [int(part) for part in re.findall(r"\d+", node.facts["rocm"] or "")[:2]]
    if not release:
        raise Unknown("it is not set, and its default depends on a ROCm version that is unknown")
    return Effect("1" if release >= [6, 2] else "0", "ROCm's default")


# Each raises `Unknown`. A knob that is not here shows only in the BIOS.
EFFECTS: dict[str, Callable[[Node, Clocks], Effect]] = {
    "boost": _boost,
    "smt": partial(_fact, "smt"),
    "nps": _nps,
    "governor": partial(_fact, "governor"),
    "clock": _clock,
    "deep_idle": _deep_idle,
    "numa_balancing": partial(_fact, "numa_balancing"),
    "huge_pages": partial(_fact, "huge_pages"),
    "iommu": _iommu,
    "intel_iommu": partial(_option, "intel_iommu", {"on": "on", "off": "off"}),
    "pci_realloc": partial(
        _option, "pci", {"realloc=off": "off", "realloc=on": "on", "realloc": "on"}
    ),
    "pci_bfsort": partial(_option, "pci", {"bfsort": "on", "nobfsort": "off"}),
    "pcie_aspm": _pcie_aspm,
    "gpu_link": _gpu_link,
    "hip_force_dev_kernarg": _kernarg,
    "hsa_override_cpu_affinity_debug": partial(_variable, "HSA_OVERRIDE_CPU_AFFINITY_DEBUG"),
}
