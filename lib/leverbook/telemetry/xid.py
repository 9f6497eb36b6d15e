"""NVIDIA's Xid errors, from the gauge in which DCGM keeps the last one's code."""

from __future__ import annotations

import numpy as np

from leverbook.telemetry.job import Telemetry
from leverbook.telemetry.series import Device
from leverbook.telemetry.totals import gap_limit_s

# The codes that NVIDIA's Kubernetes plugin blames on the program, and not on the GPU.
APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
_MEANINGS = {
    13: "an exception in a kernel",
    31: "a bad memory address",
    48: "a double-bit memory error",
    63: "a memory row was remapped",
    64: "a memory row could not be remapped",
    74: "an NVLink error",
    79: "the GPU fell off the bus",
    92: "many single-bit memory errors",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "the GPU's firmware timed out",
}


def new_xids(telemetry: Telemetry, gpu: Device) -> list[int]:
    """Return the codes that a GPU raised during the job.

    The gauge is never reset, so a code that is there from the start is left over from before.
    """
    sampled_s, codes = telemetry.heartbeats[gpu].times_s, []
    for gauge in telemetry.of("xid").get(gpu, ()):
        # Until a GPU's first error the exporter may leave the series out.
        appears = gauge.times_s[0] - sampled_s[0] > gap_limit_s(sampled_s)
        changed = np.diff(gauge.values, prepend=0 if appears else gauge.values[0]) != 0
        codes += [int(code) for code in gauge.values[changed] if code > 0]
    return codes


def describe_xids(codes: list[int]) -> str:
    """Name each code once, with its meaning where it is a common one."""
    return ", ".join(
        f"Xid {code} ({_MEANINGS[code]})" if code in _MEANINGS else f"Xid {code}"
        for code in dict.fromkeys(codes)
    )
