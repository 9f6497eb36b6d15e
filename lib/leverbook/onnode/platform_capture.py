"""Save the raw text that describes this node: `platform_capture.py FOLDER start|end`.

It runs twice on every node of every job, so it imports no framework and starts a vendor's tool
only for what sysfs does not say. `leverbook.hardware.nodes` parses the result.
"""

from __future__ import annotations

import glob
import json
import os
import re
import shutil
import subprocess
import sys
import time
from typing import Any

FORMAT = 1
TOOL_TIMEOUT_S = 20
MAX_FILE_CHARS = 16384
# AMD's hardware configuration register, which holds the switch for boost.
HWCR = 0xC0010015

FILES = """
proc/cpuinfo proc/meminfo proc/cmdline etc/os-release
proc/sys/kernel/osrelease proc/sys/kernel/numa_balancing
proc/driver/nvidia/gpus/*/information
sys/devices/system/cpu/smt/active
sys/devices/system/cpu/cpufreq/boost sys/devices/system/cpu/intel_pstate/no_turbo
sys/devices/system/cpu/cpu[0-9]*/topology/physical_package_id
sys/devices/system/cpu/cpu[0-9]*/topology/core_id
sys/devices/system/cpu/cpu[0-9]*/cpufreq/scaling_governor
sys/devices/system/cpu/cpu0/cpufreq/scaling_driver sys/devices/system/cpu/cpu0/cpufreq/boost
sys/devices/system/cpu/cpu0/cpuidle/state*/name sys/devices/system/cpu/cpu0/cpuidle/state*/disable
sys/devices/system/node/node[0-9]*/cpumap
sys/kernel/mm/transparent_hugepage/enabled sys/module/pcie_aspm/parameters/policy
sys/module/amdgpu/version sys/module/nvidia/version
sys/class/dmi/id/sys_vendor sys/class/dmi/id/product_name sys/class/dmi/id/bios_version
sys/class/kfd/kfd/topology/nodes/*/properties
sys/bus/pci/devices/*/class
"""
SOFTWARE_FILES = "opt/rocm/.info/version opt/rocm/.info/version-utils usr/local/cuda/version.json"
DEVICE_FILES = """
vendor device uevent numa_node vbios_version fw_version/*_fw_version
current_compute_partition current_memory_partition power_dpm_force_performance_level
hwmon/hwmon*/power1_cap net/*/operstate net/*/speed
infiniband/*/fw_ver infiniband/*/ports/*/state infiniband/*/ports/*/rate
"""
LINK_FILES = "current_link_speed current_link_width max_link_speed max_link_width"
# Network, display and accelerator devices.
DEVICE_CLASSES = ("0x02", "0x03", "0x12")
VARIABLES = """
ROCM_VERSION HIP_VERSION CUDA_VERSION AITER_COMMIT AITER_VERSION SGLANG_VERSION SGL_VERSION
VLLM_VERSION HIP_FORCE_DEV_KERNARG HSA_OVERRIDE_CPU_AFFINITY_DEBUG
"""
# These would make a tool hide GPUs, or report an architecture that the device does not have.
DISGUISES = re.compile(r"\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|HSA_OVERRIDE_GFX_VERSION\w*")
PACKAGE = re.compile(r"(torch|vllm|sglang|aiter|amd_aiter)-([^-]+?)(-py.*)?\.(dist|egg)-info")
# Network boot puts credentials among the kernel's flags, and reports get passed around.
SECRET_FLAG = re.compile(r"(?i)(?<!\S)([^\s=]*(?:passw|secret|token|key|netroot)[^\s=]*=)\S+")


def host_name() -> str:
    """Return the name that SLURM knows this node by, which an exclude list needs."""
    named = os.environ.get("LEVERBOOK_HOST") or os.environ.get("SLURMD_NODENAME")
    return named or os.uname().nodename


def system_root() -> str:
    """Return the folder that holds the host's `/proc` and `/sys`."""
    return os.environ.get("LEVERBOOK_SYSROOT") or "/"


class _Reader:
    def __init__(self, root: str) -> None:
        self.root = os.path.realpath(root)
        self.files: dict[str, str] = {}
        self.errors: dict[str, str] = {}

    def read(self, patterns: str, under: str = "") -> None:
        base = glob.escape(os.path.join(self.root, under))
        for pattern in patterns.split():
            for path in sorted(glob.glob(os.path.join(base, pattern))):
                name = os.path.relpath(path, self.root)
                try:
                    with open(path, encoding="utf-8", errors="replace") as file:
                        self.files[name] = file.read(MAX_FILE_CHARS)
                except OSError as error:
                    self.errors[name] = error.strerror or str(error)

    def read_devices(self) -> dict[str, list[str]]:
        """Read each GPU and NIC, and return the bridges between it and the CPU."""
        bridges = {}
        for name in [name for name in self.files if name.startswith("sys/bus/pci/devices/")]:
            if not self.files[name].startswith(DEVICE_CLASSES):
                del self.files[name]
                continue
            device = os.path.dirname(name)
            self.read(DEVICE_FILES, device)
            route = os.path.realpath(os.path.join(self.root, device)).split("/")
            *above, own = [p for p in route if re.fullmatch(r"\w+:\w\w:\w\w\.\w", p)] or [""]
            bridges[own] = above
            for address in [*above, own]:
                self.read(LINK_FILES, "sys/bus/pci/devices/" + address)
        return bridges

    def read_hwcr(self) -> int | None:
        if "AuthenticAMD" not in self.files.get("proc/cpuinfo", ""):
            return None
        try:
            with open(os.path.join(self.root, "dev/cpu/0/msr"), "rb", buffering=0) as file:
                value = os.pread(file.fileno(), 8, HWCR)
        except OSError:
            return None
        return int.from_bytes(value, "little") if len(value) == 8 else None


def _wanted_tools(reader: _Reader) -> dict[str, list[str]]:
    tools = {"nvidia-smi": ["nvidia-smi", "-q", "-x"]}
    if "model name" not in reader.files.get("proc/cpuinfo", ""):
        tools["lscpu"] = ["lscpu", *(["--sysroot", reader.root] if reader.root != "/" else [])]
    if not any(re.search(r"simd_count [1-9]", text) for text in reader.files.values()):
        tools["rocminfo"] = ["rocminfo"]
        tools["amd-smi static"] = ["amd-smi", "static", "--json"]
        tools["amd-smi list"] = ["amd-smi", "list", "--json"]
        tools["amd-smi partition"] = ["amd-smi", "partition", "-c", "--json"]
        tools["amd-smi version"] = ["amd-smi", "version", "--json"]
        tools["rocm-smi"] = ["rocm-smi"]
    return tools


def _run_tools(tools: dict[str, list[str]], errors: dict[str, str]) -> dict[str, str]:
    env = {k: v for k, v in os.environ.items() if not DISGUISES.fullmatch(k)}
    env["LC_ALL"] = "C"
    rocm = os.path.join(env.get("ROCM_PATH", "/opt/rocm"), "bin")
    running, outputs = {}, {}
    for name, (program, *arguments) in tools.items():
        found = shutil.which(program) or shutil.which(program, path=rocm)
        if found:
            try:
                running[name] = subprocess.Popen(
                    [found, *arguments],
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
            except OSError as error:
                errors[name] = error.strerror or str(error)
    deadline = time.monotonic() + TOOL_TIMEOUT_S
    for name, child in running.items():
        try:
            output = child.communicate(timeout=max(0.5, deadline - time.monotonic()))[0]
        except subprocess.TimeoutExpired:
            # No wait: a tool stuck in a wedged driver cannot be reaped.
            child.kill()
            errors[name] = f"no answer in {TOOL_TIMEOUT_S} s"
            continue
        if child.returncode:
            errors[name] = f"exit code {child.returncode}"
        else:
            outputs[name] = output.decode("utf-8", "replace")
    return outputs


def _packages() -> dict[str, str]:
    """Find versions from the names of metadata folders, the first on the path winning."""
    folders = list(sys.path)
    if os.environ.get("VLLM_VENV_ROOT"):
        folders += glob.glob(glob.escape(os.environ["VLLM_VENV_ROOT"]) + "/lib/*/site-packages")
    found: dict[str, str] = {}
    for folder in folders:
        try:
            for match in filter(None, map(PACKAGE.fullmatch, sorted(os.listdir(folder)))):
                found.setdefault(match[1], match[2])
            # Only this file says which ROCm or CUDA a build of PyTorch brings.
            with open(os.path.join(folder, "torch", "version.py"), errors="replace") as file:
                found.setdefault("torch/version.py", file.read(MAX_FILE_CHARS))
        except OSError:
            continue
    return found


def gpu_boards() -> str:
    """Return the PCI ids of the kinds of GPU in this node, which tell like nodes from unlike."""
    reader = _Reader(system_root())
    reader.read("sys/bus/pci/devices/*/uevent")
    pattern = r"PCI_CLASS=(?:3|12)\w{4}\nPCI_ID=((?:1002|10DE):\w+)"
    return " ".join(sorted(set(re.findall(pattern, "\n".join(reader.files.values())))))


def software() -> dict[str, Any]:
    """Return the part of a capture that depends on the process: its container and its Python."""
    reader = _Reader(system_root())
    reader.read(SOFTWARE_FILES)
    return {
        "format": FORMAT,
        "host": host_name(),
        "toolkits": reader.files,
        "variables": {name: os.environ[name] for name in VARIABLES.split() if name in os.environ},
        "python": sys.executable,
        "packages": _packages(),
    }


def capture() -> dict[str, Any]:
    """Return what this node says about itself. A source that fails is noted under `errors`."""
    reader = _Reader(system_root())
    reader.read(FILES)
    bridges = reader.read_devices()
    files = reader.files
    if "proc/cpuinfo" in files:
        files["proc/cpuinfo"] = files["proc/cpuinfo"].split("\n\n")[0]
    if "proc/cmdline" in files:
        files["proc/cmdline"] = SECRET_FLAG.sub(r"\1…", files["proc/cmdline"])
    return {
        **software(),
        "taken_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "files": files,
        "bridges": bridges,
        "hwcr": reader.read_hwcr(),
        "tools": _run_tools(_wanted_tools(reader), reader.errors),
        "errors": reader.errors,
    }


def save(folder: str, moment: str) -> None:
    """Write `FOLDER/HOST.MOMENT.json`. A rank saves the moment `software`, which it alone knows."""
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, f"{host_name()}.{moment}.json")
    scratch = f"{path}.{os.getpid()}.part"
    with open(scratch, "w", encoding="utf-8") as file:
        json.dump(software() if moment == "software" else capture(), file)
    os.replace(scratch, path)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[2] not in ("start", "end"):
        sys.exit(__doc__)
    save(sys.argv[1], sys.argv[2])
