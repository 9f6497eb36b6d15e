"""Record the profiled steps with rocprofv3 or Nsight Systems, in place of PyTorch's profiler.

The tool starts the job and waits. Inside the job, `MarkedSteps` turns it on for the chosen steps.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import Any

TOOLS = ("rocprofv3", "nsys")
_ROCTX = "librocprofiler-sdk-roctx.so"


def command_prefix(tool: str, folder: str) -> list[str]:
    """Return the words to put before one task's command, so that it records into `folder`.

    Both tools follow child processes, and fill in the host and process of each file's name.
    """
    if tool == "rocprofv3":
        return [
            "rocprofv3",
            "--runtime-trace",
            "--selected-regions",
            *("--output-format", "rocpd"),
            *("--output-directory", folder),
            *("--output-file", "%hostname%_%pid%"),
            "--",
        ]
    if tool == "nsys":
        return [
            "nsys",
            "profile",
            "--trace=cuda,nvtx",
            # By default a graph is one record, without its kernels.
            "--cuda-graph-trace=node",
            "--sample=none",
            "--cpuctxsw=none",
            "--capture-range=cudaProfilerApi",
            # By default the job is ended with the capture.
            "--capture-range-end=stop",
            "--export=sqlite",
            "--force-overwrite=true",
            "--output=" + os.path.join(folder.replace("%", "%%"), "%h_%p"),
        ]
    raise ValueError(f"{tool} is not one of {', '.join(TOOLS)}")


class MarkedSteps:
    """Starts, steps and stops as `torch.profiler.profile` does: one warm-up step, then `steps`."""

    on_trace_ready = None

    def __init__(self, torch: Any, tool: str, rank: int, steps: int) -> None:
        self._torch, self._tool, self._rank, self._steps = torch, tool, rank, steps
        self._number = 0
        self._recording = contextlib.ExitStack()
        self._range: int | None = None

    def start(self) -> None:
        """The warm-up step is not recorded."""

    def step(self) -> None:
        self._close_step()
        self._number += 1
        if self._number == 1:
            self._begin()
        if self._number <= self._steps:
            # A step ends inside the optimizer's own range, so a pushed range would not nest.
            self._range = self._torch.cuda.nvtx.range_start(f"ProfilerStep#{self._number}")

    def stop(self) -> None:
        self._close_step()
        self._recording.close()

    def _close_step(self) -> None:
        ended, self._range = self._range, None
        if ended is not None:
            self._torch.cuda.nvtx.range_end(ended)

    def _begin(self) -> None:
        cuda, on_exit = self._torch.cuda, self._recording.callback
        if self._tool == "nsys":
            cuda.profiler.start()
            on_exit(cuda.profiler.stop)
        else:
            # Thread 0 stands for all threads.
            roctx, everyone = ctypes.CDLL(_ROCTX), ctypes.c_uint64(0)
            roctx.roctxProfilerResume(everyone)
            on_exit(roctx.roctxProfilerPause, everyone)
        on_exit(cuda.synchronize)
        # Neither tool has a field for the rank. On ROCm, PyTorch's NVTX calls go to ROCTx.
        cuda.nvtx.range_push(f"leverbook rank {self._rank}")
        cuda.nvtx.range_pop()
        self._recording.enter_context(self._torch.autograd.profiler.emit_nvtx(record_shapes=True))
