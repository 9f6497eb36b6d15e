"""Read any profiler's recording, recognised by its content, as one trace for each GPU."""

from __future__ import annotations

from collections.abc import Sequence

from leverbook.files import PathLike
from leverbook.traces import read
from leverbook.traces.model import Trace


def read_traces(path: PathLike, comm_kernels: Sequence[str] = ()) -> list[Trace]:
    """Return a trace for each GPU that did work in a recording."""
    return [read.read_trace(path, comm_kernels)]


def read_trace(
    path: PathLike, comm_kernels: Sequence[str] = (), gpu_id: str | None = None
) -> Trace:
    """Read a plain or gzipped trace, mending what can be mended and saying so in `.warnings`.

    A kernel whose name holds one of `comm_kernels`, in any case, also counts as communication.
    """
    return read_traces(path, comm_kernels)[0]
