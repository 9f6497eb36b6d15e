"""Whether enough of a run is understood to call it healthy."""

from __future__ import annotations

import re

from leverbook.traces import Recording, modelled_share, stacked

MIN_MODELLED_SHARE = 0.5
# Less than this share without a model is not worth a remedy.
_SLIGHT = 0.1


def why_unknown(
    recording: Recording, failure: str | None = None, min_modelled_share: float = MIN_MODELLED_SHARE
) -> str | None:
    """Return why the run cannot be called healthy and how to learn more, or None if it can."""
    if failure:
        return "The run failed, so its steps may not be typical."
    if not recording.judged:
        return None
    first = recording.judged[0]
    if remedy := first.source.lacks.get("launches"):
        return remedy
    if not recording.has_gpu:
        if not len(first.work):
            return "No op was recorded. Add `ProfilerActivity.CPU`."
        return (
            "Only the CPU was recorded, and its ops have no roofline, so slow ones cannot be "
            "found. If the job uses a GPU, record it with `ProfilerActivity.CUDA` too."
        )
    if (share := modelled_share(recording)) is None:
        return "The trace holds no compute kernel."
    if share < min_modelled_share:
        return describe_coverage(recording)
    if not first.peak:
        return (
            f"No peak is known for {first.device.name or 'this unnamed GPU'}, so slow kernels "
            "cannot be found. Name it with `--gpu`, or set `peak_tflops` and `peak_tb_per_s`."
        )
    return None


def describe_coverage(recording: Recording) -> str:
    """Say what share of the kernels' time has a model, and how to raise it."""
    if (share := modelled_share(recording)) is None:
        return ""
    covered = f"{share:.0%} of" if share >= 0.005 else "None of"
    covered += " the compute kernels' time has a model of its FLOPs or bytes."
    if share > 1 - _SLIGHT:
        return covered
    source = recording.shown[0].source
    if lacking := source.lacks.get("shapes") or source.lacks.get("ops"):
        return f"{covered} {lacking}"
    work = stacked(recording.shown, "work")
    rest = work[(work["kind"] == "compute") & (work["family"] == "")]
    op = str(rest.groupby("op")["kernel_ms"].sum().idxmax())
    if re.search("GraphLaunch|^Graphed|^CompiledFunction|CUDAGraph", op):
        return (
            f"{covered} Much of the rest is replayed by a graph: put a trace of its capture, with "
            "shapes, in a folder named `capture_traces` beside this trace."
        )
    if op.startswith("("):
        return (
            f"{covered} Much of the rest has no recorded launch: record both ProfilerActivity.CPU "
            "and CUDA, and call `torch.cuda.synchronize()` before the profiler starts."
        )
    if (work["shape"] == "").all():
        return f"{covered} The trace has no shapes: record it with `record_shapes=True`."
    if "Launch" in op:
        op = str(rest[rest["op"] == op].groupby("kernel")["kernel_ms"].sum().idxmax())[:80]
    return f"{covered} The largest without one is `{op}`; `--op-models` takes a model of your own."
