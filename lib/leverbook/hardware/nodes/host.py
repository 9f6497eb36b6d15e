"""Facts about the CPU, the kernel and the software. Each function gives one, or `Unknown`."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable

from leverbook.hardware import amd_smi
from leverbook.hardware.nodes.capture import Capture, Unknown, pairs

NOT_INSTALLED = "not installed"
_CPU = "sys/devices/system/cpu"
_BOOST_OFF_BIT = 25
_VENDORS = {"AuthenticAMD": "AMD", "GenuineIntel": "Intel"}
_EPYC_SERIES = {"7001": "Naples", "7002": "Rome", "7003": "Milan", "8004": "Siena"}
_EPYC_SERIES |= {"9004": "Genoa", "9005": "Turin"}
# Family, first and last model. Cloud parts have no series in their name, but they have these.
_EPYC_MODELS = [
    (23, 0x00, 0x0F, "7001"),
    (23, 0x30, 0x3F, "7002"),
    (25, 0x00, 0x0F, "7003"),
    (25, 0x30, 0x3F, "7003"),
    (25, 0x10, 0x1F, "9004"),
    (26, 0x00, 0x1F, "9005"),
]
# The other flags mostly name one node's disks and addresses, so they differ by design.
_TUNING_FLAG = re.compile(
    r"(\w*iommu|pci|numa|\w*hugepage|mitigations|nosmt|isolcpus|nohz|rcu_nocbs|idle|intel_idle"
    r"|processor\.|\w+_pstate|cpufreq|cpuidle|amdgpu\.|nvidia|ttm\.|amdttm\.|preempt|maxcpus"
    r"|spectre|nospectre|nopti|pti=|mem_encrypt|clocksource|tsc=)"
)


def tally(values: Iterable[object]) -> str:
    """Return the value that all share, or how many have each: `7 × SPX, 1 × CPX`."""
    counts = sorted(Counter(map(str, values)).items(), key=lambda item: (-item[1], item[0]))
    return counts[0][0] if len(counts) == 1 else ", ".join(f"{n} × {v}" for v, n in counts)


def _lscpu(capture: Capture, name: str, otherwise: str) -> str:
    value = pairs(capture.tools.get("lscpu", "")).get(name, "-")
    if value in ("", "-"):
        raise Unknown(otherwise)
    return value


def _cpuinfo(capture: Capture, name: str, lscpu_name: str) -> str:
    value = pairs(capture.get("proc/cpuinfo") or "").get(name)
    return value or _lscpu(capture, lscpu_name, f"/proc/cpuinfo has no '{name}'")


def cpu_model(capture: Capture) -> str:
    return _cpuinfo(capture, "model name", "Model name")


def cpu_vendor(capture: Capture) -> str:
    vendor = _cpuinfo(capture, "vendor_id", "Vendor ID")
    return _VENDORS.get(vendor, vendor)


def cpu_generation(capture: Capture) -> str:
    name = cpu_model(capture)
    if "EPYC" not in name:
        raise Unknown("generations are known for EPYC only")
    number = re.search(r"EPYC (\d)\w\w(\d)", name)
    series = f"{number[1]}00{number[2]}" if number else None
    if series not in _EPYC_SERIES:
        family = int(_cpuinfo(capture, "cpu family", "CPU family"))
        model = int(_cpuinfo(capture, "model", "Model"))
        fitting = (
            s for f, first, last, s in _EPYC_MODELS if f == family and first <= model <= last
        )
        if (series := next(fitting, None)) is None:
            raise Unknown(f"family {family}, model {model} is not a known EPYC generation")
    return f"{_EPYC_SERIES[series]} ({series})"


def microcode(capture: Capture) -> str:
    return _cpuinfo(capture, "microcode", "Microcode version")


def sockets(capture: Capture) -> int:
    packages = set(capture.matching(f"{_CPU}/cpu*/topology/physical_package_id").values())
    return len(packages) or int(_lscpu(capture, "Socket(s)", "sysfs has no CPU topology"))


def cores(capture: Capture) -> int:
    packages = capture.matching(f"{_CPU}/cpu*/topology/physical_package_id")
    ids = capture.matching(f"{_CPU}/cpu*/topology/core_id")
    found = {(packages[cpu], ids[cpu]) for cpu in packages.keys() & ids.keys()}
    return len(found) or sockets(capture) * int(
        _lscpu(capture, "Core(s) per socket", "sysfs has no CPU topology")
    )


def smt(capture: Capture) -> bool:
    if active := capture.get(f"{_CPU}/smt/active"):
        return active == "1"
    return int(_lscpu(capture, "Thread(s) per core", f"/{_CPU}/smt/active is missing")) > 1


def _numa_cpus(capture: Capture) -> list[int]:
    """Count each NUMA node's CPUs. Nodes of GPU or CXL memory have none, and are left out."""
    maps = capture.matching("sys/devices/system/node/node*/cpumap")
    counts = (int(maps[n].replace(",", ""), 16).bit_count() for n in sorted(maps, key=int))
    return [count for count in counts if count]


def numa_nodes(capture: Capture) -> int:
    return len(_numa_cpus(capture)) or int(
        _lscpu(capture, "NUMA node(s)", "sysfs lists no NUMA nodes")
    )


def cpus_per_numa_node(capture: Capture) -> str:
    if counts := _numa_cpus(capture):
        return tally(counts)
    raise Unknown("sysfs lists no NUMA nodes")


def nps(capture: Capture) -> int:
    per_socket, rest = divmod(numa_nodes(capture), sockets(capture))
    if rest:
        raise Unknown(f"{numa_nodes(capture)} NUMA nodes do not divide among the sockets")
    return per_socket


def memory_gib(capture: Capture) -> float:
    return round(int(pairs(capture.text("proc/meminfo"))["MemTotal"].split()[0]) / 2**20, 1)


def governor(capture: Capture) -> str:
    if governors := capture.matching(f"{_CPU}/cpu*/cpufreq/scaling_governor"):
        return tally(governors.values())
    raise Unknown("the kernel does not control the CPU's frequency here")


def boost(capture: Capture) -> bool:
    if capture.hwcr is not None:
        return not capture.hwcr >> _BOOST_OFF_BIT & 1
    if flag := capture.get(f"{_CPU}/cpufreq/boost") or capture.get(f"{_CPU}/cpu0/cpufreq/boost"):
        return flag == "1"
    if flag := capture.get(f"{_CPU}/intel_pstate/no_turbo"):
        return flag == "0"
    return _lscpu(capture, "Frequency boost", "the kernel shows no boost switch") == "enabled"


def idle_states(capture: Capture) -> str:
    names = capture.matching(f"{_CPU}/cpu0/cpuidle/state*/name")
    disabled = capture.matching(f"{_CPU}/cpu0/cpuidle/state*/disable")
    if not names:
        raise Unknown("the kernel lists no idle states")
    return ", ".join(names[n] for n in sorted(names, key=int) if disabled.get(n) != "1") or "none"


def system(capture: Capture) -> str:
    return " ".join(capture.text(f"sys/class/dmi/id/{n}") for n in ("sys_vendor", "product_name"))


def operating_system(capture: Capture) -> str:
    return pairs(capture.text("etc/os-release"), "=")["PRETTY_NAME"].strip("\"'")


def kernel_flags(capture: Capture) -> str:
    # What follows a lone `--` is for init.
    flags = capture.text("proc/cmdline").partition(" -- ")[0].split()
    return " ".join(sorted(set(filter(_TUNING_FLAG.match, flags)))) or "none"


def numa_balancing(capture: Capture) -> bool:
    return capture.text("proc/sys/kernel/numa_balancing") != "0"


def selected(capture: Capture, path: str) -> str:
    """Return the choice in brackets, as in `always [madvise] never`."""
    return capture.text(path).split("[")[1].split("]")[0]


def _variable(capture: Capture, *names: str) -> str | None:
    return next(filter(None, (capture.variables.get(name, "").strip() for name in names)), None)


def _installed(version: str | None) -> str:
    if not version:
        raise Unknown(NOT_INSTALLED)
    return version


def _torch_says(capture: Capture, name: str) -> str | None:
    source = capture.packages.get("torch/version.py", "")
    found = re.search(rf"^{name}\b[^=\n]*= *['\"](.+)['\"]", source, re.MULTILINE)
    return found[1] if found else None


def rocm(capture: Capture) -> str:
    return _installed(
        _variable(capture, "ROCM_VERSION", "HIP_VERSION")
        or capture.toolkits.get("opt/rocm/.info/version", "").strip()
        or capture.toolkits.get("opt/rocm/.info/version-utils", "").strip()
        or amd_smi.parse_version(capture.tools.get("amd-smi version", ""))["rocm"]
        or _torch_says(capture, "hip")
    )


def cuda(capture: Capture) -> str:
    toolkit = capture.toolkits.get("usr/local/cuda/version.json")
    return _installed(
        _variable(capture, "CUDA_VERSION")
        or _torch_says(capture, "cuda")
        or (toolkit and json.loads(toolkit)["cuda"]["version"])
    )


def torch(capture: Capture) -> str:
    return _installed(_torch_says(capture, "__version__") or capture.packages.get("torch"))


def vllm(capture: Capture) -> str:
    return _installed(_variable(capture, "VLLM_VERSION") or capture.packages.get("vllm"))


def sglang(capture: Capture) -> str:
    declared = _variable(capture, "SGLANG_VERSION", "SGL_VERSION")
    return _installed(declared or capture.packages.get("sglang"))


def aiter(capture: Capture) -> str:
    declared = _variable(capture, "AITER_COMMIT", "AITER_VERSION")
    return _installed(
        declared or capture.packages.get("amd_aiter") or capture.packages.get("aiter")
    )
