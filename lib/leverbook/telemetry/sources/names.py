"""What each exporter and SMI tool calls the metrics that we use. A new exporter is new rows."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from leverbook.hardware import card_address
from leverbook.telemetry.series import Floats, Identity, Series, without_port

KIB, MIB = 2.0**10, 2.0**20
# NVML's reasons for lowering clocks that mean trouble: hardware slowdown, the two thermal ones
# and the power brake. Running at the power cap is what a busy GPU is meant to do.
SLOWDOWN_BITS = 0x08 | 0x20 | 0x40 | 0x80


class Name(NamedTuple):
    pattern: str
    metric: str
    scale: float = 1.0
    # The labels that tell apart one device's series.
    parts: tuple[str, ...] = ()
    # A label, and a word that it must hold.
    only: tuple[str, str] | None = None
    bits: int = 0


# Of two names for one metric, the earlier is preferred.
_OMNISTAT = [
    Name("rocm_utilization_percentage", "utilization_pct"),
    Name("rocm_average_socket_power_watts", "power_w"),
    Name("rocm_power_cap_watts", "power_cap_w"),
    Name("rocm_energy_joules", "energy_j"),
    Name("rocm_vram_used_percentage", "memory_used_pct"),
    Name("rocm_vram_total_bytes", "memory_total_bytes"),
    Name("rocm_vram_busy_percentage", "memory_busy_pct"),
    Name("rocm_sclk_clock_mhz", "clock_mhz"),
    Name("rocm_mclk_clock_mhz", "memory_clock_mhz"),
    Name("rocm_temperature(_edge)?_celsius", "temperature_c", parts=("location",)),
    Name("rocm_temperature_(memory|hbm)_celsius", "memory_temperature_c", parts=("location",)),
    Name("rocm_throttle_events", "throttle_events"),
    Name("rocm_ras_.+_correctable_count", "correctable_errors", parts=("__name__",)),
    Name("rocm_ras_.+_(uncorrectable|deferred)_count", "uncorrectable_errors", parts=("__name__",)),
    Name("rocm_xgmi_total_read_kilobytes", "xgmi_read_bytes", KIB),
    Name("rocm_xgmi_total_write_kilobytes", "xgmi_write_bytes", KIB),
    Name("rocm_version_info", "identity"),
    Name("omnistat_hardware_counter", "counter", parts=("name",)),
    Name("omnistat_rocprofiler", "counter", parts=("counter",)),
    Name("omnistat_kernel_dispatch_count", "kernel_calls", parts=("kernel",)),
    Name("omnistat_kernel_total_duration_ns", "kernel_time_s", 1e-9, ("kernel",)),
    Name("omnistat_kernel_dropped_dispatches", "kernels_dropped"),
    Name("omnistat_host_cpu_aggregate_core_utilization", "cpu_busy_cores"),
    Name("omnistat_host_cpu_num_logical_cores", "cpu_cores"),
    Name("omnistat_host_mem_total_bytes", "host_memory_total_bytes"),
    Name("omnistat_host_mem_available_bytes", "host_memory_available_bytes"),
    # The figures for each process include network file systems; the local ones do not.
    Name("omnistat_host_io_read_total_bytes", "io_read_bytes", parts=("pid", "cmd")),
    Name("omnistat_host_io_write_total_bytes", "io_write_bytes", parts=("pid", "cmd")),
    Name("omnistat_host_io_read_local_total_bytes", "io_read_bytes"),
    Name("omnistat_host_io_write_local_total_bytes", "io_write_bytes"),
    Name("omnistat_network_rx_bytes", "network_rx_bytes", parts=("device_class", "interface")),
    Name("omnistat_network_tx_bytes", "network_tx_bytes", parts=("device_class", "interface")),
    Name("omnistat_vendor_energy_joules", "node_energy_j"),
    Name("omnistat_fom", "figure_of_merit", parts=("name",)),
    Name("(rms|slurm)job_info", "job", parts=("nodes",)),
    Name("(rms|slurm)job_annotations", "marker", parts=("marker",)),
]
_DCGM = [
    Name("DCGM_FI_DEV_GPU_UTIL", "utilization_pct"),
    # The only utilization that a MIG instance has.
    Name("DCGM_FI_PROF_GR_ENGINE_ACTIVE", "utilization_pct", 100),
    Name("DCGM_FI_DEV_POWER_USAGE", "power_w"),
    Name("DCGM_FI_DEV_POWER_USAGE_INSTANT", "power_w"),
    Name("DCGM_FI_DEV_POWER_MGMT_LIMIT", "power_cap_w"),
    Name("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "energy_j", 1e-3),
    Name("DCGM_FI_DEV_FB_USED", "memory_used_bytes", MIB),
    Name("DCGM_FI_DEV_FB_FREE", "memory_free_bytes", MIB),
    Name("DCGM_FI_DEV_MEM_COPY_UTIL", "memory_busy_pct"),
    Name("DCGM_FI_PROF_DRAM_ACTIVE", "memory_busy_pct", 100),
    Name("DCGM_FI_DEV_SM_CLOCK", "clock_mhz"),
    Name("DCGM_FI_DEV_MEM_CLOCK", "memory_clock_mhz"),
    Name("DCGM_FI_DEV_GPU_TEMP", "temperature_c"),
    Name("DCGM_FI_DEV_MEMORY_TEMP", "memory_temperature_c"),
    Name("DCGM_FI_DEV_(CLOCK_THROTTLE|CLOCKS_EVENT)_REASONS", "throttled", bits=SLOWDOWN_BITS),
    Name("DCGM_FI_DEV_ECC_SBE_VOL_TOTAL", "correctable_errors"),
    Name("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", "uncorrectable_errors"),
    Name("DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", "uncorrectable_errors"),
    Name("DCGM_FI_DEV_XID_ERRORS", "xid"),
    Name("DCGM_EXP_XID_ERRORS_COUNT", "xid", parts=("xid",)),
]
# AMD's device-metrics-exporter, whose names take a prefix that the site chooses.
_AMD = [
    Name("(.+_)?gpu_gfx_activity", "utilization_pct"),
    Name("(amd_)?gpu_usage", "utilization_pct"),
    Name("(.+_)?gpu_power_usage", "power_w"),
    Name("(.+_)?gpu_package_power", "power_w"),
    Name("(.+_)?gpu_average_package_power", "power_w"),
    Name("(.+_)?gpu_energy_consumed", "energy_j", 1e-6),
    Name("(.+_)?gpu_used_vram", "memory_used_bytes", MIB),
    Name("(.+_)?gpu_total_(vram|memory)", "memory_total_bytes", MIB),
    Name("(.+_)?gpu_umc_activity", "memory_busy_pct"),
    Name("(.+_)?gpu_clock", "clock_mhz", parts=("clock_index",), only=("clock_type", "system")),
    Name("(.+_)?gpu_clock", "memory_clock_mhz", only=("clock_type", "memory")),
    Name("(.+_)?gpu_junction_temperature", "temperature_c"),
    Name("(.+_)?gpu_edge_temperature", "temperature_c"),
    Name("(.+_)?gpu_memory_temperature", "memory_temperature_c"),
    Name("(.+_)?gpu_ecc_correct_total", "correctable_errors"),
    Name("(.+_)?gpu_ecc_uncorrect_total", "uncorrectable_errors"),
]
EXPORTED = (*_OMNISTAT, *_DCGM, *_AMD)

# Columns of nvidia-smi's, amd-smi's and rocm-smi's logs, in lower case, without units, and with
# underscores for spaces.
_REASONS = r"clocks_(throttle|event)_reasons\."
COLUMNS = (
    Name(r"utilization\.gpu|gfx_activity_percent|gpu_use(_percent)?", "utilization_pct"),
    Name("gfx(_activity|_usage|_util|%)?", "utilization_pct"),
    Name(r"power\.draw|(\w+_)?socket_power|power_w(atts)?", "power_w"),
    Name("(current_socket|average)_graphics_package_power", "power_w"),
    Name(r"power\.draw\.(average|instant)", "power_w"),
    Name(r"(enforced\.)?power\.limit|power_cap_watts", "power_cap_w"),
    Name("max_power|pwr_cap|max_graphics_package_power", "power_cap_w"),
    Name("power(_usage)?", "power_w"),
    Name("total_energy_consumption", "energy_j"),
    Name("accumulated_energy", "energy_j", 1e-6),
    Name(r"memory\.used|used_vram|vram_used", "memory_used_bytes", MIB),
    Name(r"memory\.total|total_vram|vram_total", "memory_total_bytes", MIB),
    Name(r"memory\.free", "memory_free_bytes", MIB),
    Name("vram_used_bytes|vram_total_used_memory", "memory_used_bytes"),
    Name("vram_total_bytes|vram_total_memory", "memory_total_bytes"),
    Name("gpu_memory_allocated", "memory_used_pct"),
    Name(r"utilization\.memory|umc_activity|mem(_util|%)", "memory_busy_pct"),
    Name("gpu_memory_(use|read/write_activity)", "memory_busy_pct"),
    Name(r"clocks\.(current\.)?sm|gfx(_0)?_cl(k|ock)|sclk_clock_speed", "clock_mhz"),
    Name(r"clocks\.(current\.graphics|gr)", "clock_mhz"),
    Name(r"clocks\.(current\.memory|mem)|mem_(0_clk|clock)|mclk_clock_speed", "memory_clock_mhz"),
    Name(r"temperature\.gpu|hotspot(_temperature)?|temp_junction_celsius", "temperature_c"),
    Name(r"gpu_t(emp)?|temperature_\(sensor_junction\)", "temperature_c"),
    Name(r"edge|temp_edge_celsius|temperature_\(sensor_edge\)", "temperature_c"),
    Name(r"mem_t(emp)?|temperature_\(sensor_memory\)", "memory_temperature_c"),
    Name(r"temperature\.memory|mem|memory_temperature", "memory_temperature_c"),
    Name(_REASONS + "active", "throttled", bits=SLOWDOWN_BITS),
    Name(_REASONS + r"(hw_\w*|sw_thermal_)slowdown", "throttled", parts=("__name__",)),
    Name("throttle_status", "throttled"),
    Name(r"ecc\.errors\.corrected\.volatile\.total|total_correctable_count", "correctable_errors"),
    Name(
        r"ecc\.errors\.uncorrected\.volatile\.total|total_uncorrectable_count",
        "uncorrectable_errors",
    ),
    Name("single_(bit_)?ecc", "correctable_errors"),
    Name("double_(bit_)?ecc", "uncorrectable_errors"),
)

# Labels, each list in order of preference.
HOST_LABELS = ("Hostname", "hostname", "instance")
GPU_LABELS = ("card", "gpu", "gpu_id", "GPU_UUID", "gpu_uuid", "UUID")
MODEL_LABELS = ("modelName", "card_model")
UUID_LABELS = ("UUID", "gpu_uuid", "GPU_UUID")
SERIAL_LABELS = ("serial", "serial_number", "SERIAL_NUMBER")
JOB_LABELS = ("jobid", "hpc_job", "job_id")
# The series in which a server tells where and when a job ran, by the label that holds its id.
JOB_SERIES = (
    ("jobid", "(rms|slurm)job_info"),
    ("hpc_job", "DCGM_FI_DEV_GPU_UTIL"),
    ("hpc_job", "DCGM_FI_PROF_GR_ENGINE_ACTIVE"),
    ("job_id", "(.+_)?gpu_gfx_activity"),
)
UNNAMED_HOST = "host"
# A sensor with no reading can give all ones instead: 65,535 from amd-smi, or near 2**63 in DCGM.
_POSSIBLE = {
    "utilization_pct": (0, 101),
    "memory_busy_pct": (0, 101),
    "power_w": (0, 10_000),
    "xid": (0, 10_000),
    "clock_mhz": (0, 30_000),
    "memory_clock_mhz": (0, 30_000),
    "temperature_c": (-50, 250),
    "memory_temperature_c": (-50, 250),
}
_ANY_NUMBER = (-9e18, 9e18)
# What tools print for a GPU that has no UUID or serial number.
_NO_ID = re.compile(r"(0x)?[0f-]*|\[.*\]|n/?a|none|unknown|(?!GPU-).*-0{12}", re.IGNORECASE)


def look_up(labels: Mapping[str, str], *, column: bool = False) -> tuple[int, Name] | None:
    """Return the preference and the row for a series, or None if we have no use for it."""
    for preference, name in _rows_matching(labels.get("__name__", ""), column):
        if not name.only or name.only[1] in labels.get(name.only[0], "").lower():
            return preference, name
    return None


@lru_cache(maxsize=4096)
def _rows_matching(text: str, column: bool) -> list[tuple[int, Name]]:
    rows = enumerate(COLUMNS, len(EXPORTED)) if column else enumerate(EXPORTED)
    return [
        (number, name) for number, name in rows if re.fullmatch(name.pattern, text, re.IGNORECASE)
    ]


def named_series(
    labels: Mapping[str, str], row: tuple[int, Name], times_s: Floats, values: Floats
) -> Series:
    """Put samples under our name and unit, leaving out those that hold no possible reading."""
    preference, name = row
    lowest, highest = _POSSIBLE.get(name.metric, _ANY_NUMBER)
    possible = (values >= lowest / name.scale) & (values <= highest / name.scale)
    if not (possible := possible & (np.abs(values) <= _ANY_NUMBER[1])).all():
        times_s, values = times_s[possible], values[possible]
    if name.bits:
        values = (values.astype(np.int64) & name.bits).astype(float)
    if name.metric == "throttled":
        values = (values > 0).astype(float)
    if name.metric == "xid" and re.fullmatch("[0-9]{1,4}", code := labels.get("xid", "")):
        values = np.where(values > 0, float(code), 0.0)
    identity, gpu = _identity(labels, name), first_label(labels, GPU_LABELS)
    if gpu and (instance := labels.get("GPU_I_ID") or identity.partition):
        gpu += f".{instance}"
    return Series(
        name.metric,
        host_of(labels),
        gpu,
        " ".join(labels.get(label, "") for label in name.parts).strip(),
        times_s,
        values if name.scale == 1 else values * name.scale,
        preference,
        identity,
        first_label(labels, JOB_LABELS),
    )


def _identity(labels: Mapping[str, str], name: Name) -> Identity:
    uuid, serial = first_label(labels, UUID_LABELS), first_label(labels, SERIAL_LABELS)
    partition = labels.get("gpu_partition_id", "")
    return Identity(
        model=first_label(labels, ("type",) if name.metric == "identity" else MODEL_LABELS),
        uuid="" if _NO_ID.fullmatch(uuid) else uuid,
        serial="" if _NO_ID.fullmatch(serial) else serial,
        pci=card_address(labels.get("pci_bus_id")) or "",
        partition_mode=labels.get("gpu_compute_partition_type", "").upper(),
        partition=int(partition) if re.fullmatch("[0-9]{1,3}", partition) else 0,
        smi_order="gpu_id" in labels,
    )


def host_of(labels: Mapping[str, str]) -> str:
    return without_port(first_label(labels, HOST_LABELS)) or UNNAMED_HOST


def first_label(labels: Mapping[str, str], names: tuple[str, ...]) -> str:
    return next((labels[name] for name in names if labels.get(name)), "")
