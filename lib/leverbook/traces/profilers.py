"""Read any profiler's recording, recognised by its content, as one trace for each GPU."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from leverbook.errors import InputError
from leverbook.files import PathLike
from leverbook.traces import cache, read
from leverbook.traces.converted import convert
from leverbook.traces.model import Trace, named
from leverbook.traces.raw import NotATrace, Scan, files_of, format_of


def read_traces(path: PathLike, comm_kernels: Sequence[str] = ()) -> list[Trace]:
    """Return a trace for each GPU that did work in a recording."""
    file = Path(path)
    if file.is_dir():
        raise InputError(f"{file}: is a folder; name one trace file.")
    if file_format := format_of(file):
        extra = [comm_kernels] if isinstance(comm_kernels, str) else comm_kernels
        return convert(file, file_format, extra)
    return [_from_pytorch(read.read_trace(file, comm_kernels))]


def read_trace(
    path: PathLike, comm_kernels: Sequence[str] = (), gpu_id: str | None = None
) -> Trace:
    """Read a recording of PyTorch's profiler, rocprofv3, RPD, Nsight Systems or XLA.

    What can be mended is mended, and said in `.warnings`. A kernel whose name holds one of
    `comm_kernels`, in any case, also counts as communication. Of a file with several GPUs this
    gives the one that `gpu_id` names, or else the first that ran kernels.
    """
    traces = read_traces(path, comm_kernels)
    ids = [trace.source.gpu_id for trace in traces]
    if gpu_id is not None and str(gpu_id) not in ids:
        raise InputError(f"{path}: has no GPU {gpu_id}; choose among {', '.join(map(str, ids))}.")
    if gpu_id is not None:
        return traces[ids.index(str(gpu_id))]
    trace = first_working(traces)
    if len(traces) > 1:
        trace.warnings.append(
            f"{trace.path.name}: This is GPU {trace.source.gpu_id} of the {len(traces)} in the "
            f"file; choose another with gpu_id ({', '.join(map(str, ids))})."
        )
    return trace


def first_working(traces: list[Trace]) -> Trace:
    return next((trace for trace in traces if not trace.withheld), traces[0])


def recording_identity(path: Path) -> str | None:
    """As the cache's, for a recording that may lie in several files."""
    with suppress(InputError, OSError):
        parts = [cache.identity(file) for file in (path, *files_of(path))]
        return None if None in parts else " ".join(map(str, parts))
    return None


def _from_pytorch(trace: Trace) -> Trace:
    """Many tools write Chrome's format. Their events would all pass for time on the host."""
    is_known = (
        len(trace.gpu) + len(trace.calls) + len(trace.frames) > 0
        or trace.declared_rank is not None
        or trace.device.name
        or named(trace.ops, r"^(?:aten|autograd|torch|c10d|prim|profiler)::|Backward").any()
        or named(trace.annotations, r"^(?:ProfilerStep#|Optimizer\.|enumerate\(DataLoader)").any()
        or b'"schemaVersion"' in Scan(trace.path, dict).check_start()
    )
    if not is_known:
        raise NotATrace(
            f"{trace.path}: is in Chrome's trace format, but from no profiler that Leverbook "
            "knows; give a recording of PyTorch's profiler, rocprofv3, RPD, Nsight Systems or JAX."
        )
    return trace
