"""One node at one moment: every fact, or the reason why it is unknown."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from leverbook.hardware.nodes import host
from leverbook.hardware.nodes.capture import Capture, Unknown
from leverbook.hardware.nodes.cards import Card, read_cards
from leverbook.hardware.nodes.pci import Nic, read_nics

Value = str | int | float | bool


@dataclass(frozen=True)
class Fact:
    label: str
    # False for what differs between healthy twins, or merely repeats another fact.
    compared: bool = True


def _file(path: str) -> Callable[[Capture], str]:
    return lambda capture: capture.text(path)


def _choice(path: str) -> Callable[[Capture], str]:
    return partial(host.selected, path=path)


_HOST_FACTS: dict[str, tuple[Fact, Callable[[Capture], Value]]] = {
    "cpu_model": (Fact("CPU"), host.cpu_model),
    "cpu_vendor": (Fact("CPU vendor", compared=False), host.cpu_vendor),
    "cpu_generation": (Fact("CPU generation", compared=False), host.cpu_generation),
    "sockets": (Fact("Socket count"), host.sockets),
    "cores": (Fact("Core count"), host.cores),
    "smt": (Fact("SMT"), host.smt),
    "numa_nodes": (Fact("NUMA node count"), host.numa_nodes),
    "nps": (Fact("NUMA nodes per socket", compared=False), host.nps),
    "cpus_per_numa_node": (Fact("CPUs per NUMA node", compared=False), host.cpus_per_numa_node),
    "memory_gib": (Fact("Memory (GiB)"), host.memory_gib),
    "governor": (Fact("Governor"), host.governor),
    "cpufreq_driver": (
        Fact("Frequency driver"),
        _file("sys/devices/system/cpu/cpu0/cpufreq/scaling_driver"),
    ),
    "boost": (Fact("Boost"), host.boost),
    "idle_states": (Fact("Idle state list"), host.idle_states),
    "system": (Fact("System"), host.system),
    "bios": (Fact("BIOS version"), _file("sys/class/dmi/id/bios_version")),
    "microcode": (Fact("Microcode"), host.microcode),
    "os": (Fact("Operating system"), host.operating_system),
    "kernel": (Fact("Kernel"), _file("proc/sys/kernel/osrelease")),
    "kernel_flags": (Fact("Kernel tuning"), host.kernel_flags),
    "kernel_cmdline": (Fact("Kernel command line", compared=False), _file("proc/cmdline")),
    "numa_balancing": (Fact("NUMA balancing"), host.numa_balancing),
    "huge_pages": (Fact("Huge page mode"), _choice("sys/kernel/mm/transparent_hugepage/enabled")),
    "aspm_policy": (Fact("PCIe ASPM policy"), _choice("sys/module/pcie_aspm/parameters/policy")),
    "rocm": (Fact("ROCm"), host.rocm),
    "cuda": (Fact("CUDA"), host.cuda),
    "torch": (Fact("PyTorch"), host.torch),
    "vllm": (Fact("vLLM"), host.vllm),
    "sglang": (Fact("SGLang"), host.sglang),
    "aiter": (Fact("aiter"), host.aiter),
}
# Each sums up the attribute of that name, without its prefix, over the node's devices.
_GPU_FACTS = {
    "gpu_model": Fact("GPU"),
    "gpu_arch": Fact("GPU architecture", compared=False),
    "gpu_compute_partition": Fact("Compute partition"),
    "gpu_memory_partition": Fact("Memory partition"),
    "gpu_driver": Fact("GPU driver"),
    "gpu_vbios": Fact("GPU VBIOS"),
    "gpu_firmware": Fact("GPU firmware"),
    "gpu_power_cap_w": Fact("GPU power cap (W)"),
    "gpu_performance_level": Fact("GPU performance level"),
    "gpu_link_lanes": Fact("GPU PCIe width"),
    # An idle card slows its link to save power.
    "gpu_link_gt_per_s": Fact("GPU PCIe speed (GT/s)", compared=False),
}
_NIC_FACTS = {
    "nic_driver": Fact("NIC driver"),
    "nic_firmware": Fact("NIC firmware"),
    "nic_gbit_per_s": Fact("NIC speed (Gbit/s)"),
    "nic_link_lanes": Fact("NIC PCIe width"),
}
FACTS: dict[str, Fact] = {
    **{name: fact for name, (fact, _) in _HOST_FACTS.items()},
    "gpu_count": Fact("GPU count"),
    **_GPU_FACTS,
    "nics_up": Fact("Active NIC count"),
    **_NIC_FACTS,
}


@dataclass(frozen=True)
class Node:
    """`facts` has every name in `FACTS`. Where one is None, `unknown` says why."""

    host: str
    facts: dict[str, Any]
    unknown: dict[str, str]
    gpus: list[Card]
    nics: list[Nic]
    capture: Capture

    def record(self) -> dict[str, Any]:
        """Return the node as `result.json` holds it."""
        details = {"gpus": self.gpus, "nics": self.nics, "unknown": self.unknown}
        return {"host": self.host, **self.facts, "python": self.capture.python, **details}

    def shown(self, name: str) -> str | None:
        """Return a fact as text. That a package is absent is something known."""
        if self.unknown.get(name) == host.NOT_INSTALLED:
            return host.NOT_INSTALLED
        value = self.facts[name]
        if isinstance(value, bool):
            return "on" if value else "off"
        return None if value is None else _text(value)


def parse_node(capture: Capture) -> Node:
    """Work out each fact on its own, so that one bad file costs one fact."""
    gpus, nics = read_cards(capture), read_nics(capture)
    readers: dict[str, Callable[[], Value]] = {
        **{name: partial(read, capture) for name, (_, read) in _HOST_FACTS.items()},
        "gpu_count": partial(_gpu_count, capture, gpus),
        **{name: partial(_across, gpus, name, capture) for name in _GPU_FACTS},
        "nics_up": partial(_nics_up, nics),
        **{name: partial(_across, nics, name, capture) for name in _NIC_FACTS},
    }
    facts: dict[str, Any] = dict.fromkeys(FACTS)
    unknown = {}
    for name, read in readers.items():
        try:
            facts[name] = read()
        except Unknown as reason:
            unknown[name] = str(reason)
        except (ValueError, LookupError, TypeError):
            unknown[name] = "its source is not in the expected form"
    return Node(capture.host, facts, unknown, gpus, nics, capture)


def _text(value: Value) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _failed_tools(capture: Capture) -> str:
    return "; ".join(f"{name}: {why}" for name, why in capture.errors.items() if "/" not in name)


def _gpu_count(capture: Capture, gpus: list[Card]) -> int:
    if not gpus and not capture.matching("sys/bus/pci/devices/*/class") and _failed_tools(capture):
        raise Unknown(_failed_tools(capture))
    return len(gpus)


def _nics_up(nics: list[Nic]) -> int:
    if all(nic.is_up is None for nic in nics):
        raise Unknown("no NIC reports its state" if nics else "no NIC was found")
    return sum(bool(nic.is_up) for nic in nics)


def _across(devices: list[Card] | list[Nic], name: str, capture: Capture) -> Value:
    kind, _, attribute = name.partition("_")
    values = [value for device in devices if (value := getattr(device, attribute)) is not None]
    if not values:
        reason = f"no {kind.upper()} {'reports it' if devices else 'was found'}"
        failures = _failed_tools(capture) if kind == "gpu" else ""
        raise Unknown(f"{reason} ({failures})" if failures else reason)
    return values[0] if len(set(values)) == 1 else host.tally(map(_text, values))
