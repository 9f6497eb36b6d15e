"""Where in the program the time goes, and how much of it has a model."""

from __future__ import annotations

import pandas as pd

from leverbook.reports.analysis.work_charts import bar_chart
from leverbook.reports.display import say, show_chart, show_table
from leverbook.traces import Recording, breakdown, kernel_table, modelled_share, stacked

# Less than this share without a model is not worth a remedy.
_SLIGHT = 0.1
_TIMES = {"ms": "ms", "share": ("Share", ".1%")}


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
    if "GraphLaunch" in op:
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


def show_breakdowns(recording: Recording) -> dict[str, pd.DataFrame]:
    """Show the time by phase, annotation and module. Return the three tables by name."""
    phases, annotations, modules = (
        breakdown(recording, key) for key in ("phase", "annotation", "module")
    )
    if (phases["ms"] > 0).sum() > 1:
        show_chart(bar_chart(phases.rename(columns={"launches": "calls"}), "phase"))
    if (modules["module"] != "").any():
        shown = modules.replace({"module": {"": "(outside any module)"}})
        show_table(shown, {"module": "Module"} | _TIMES, limit=10)
    elif len(modules) and recording.shown[0].source.profiler == "PyTorch":
        say("The trace names no modules. To see them, record it with `with_stack=True`.")
    if (annotations["annotation"] != "").any():
        shown = annotations.replace({"annotation": {"": "(outside any annotation)"}})
        show_table(shown, {"annotation": "Annotation"} | _TIMES, title="By annotation")
    return {"phases": phases, "annotations": annotations, "modules": modules}


def show_kernels(recording: Recording) -> pd.DataFrame:
    """Show each kernel with its op, shape, module and phase, folded. Return the table."""
    table = kernel_table(recording)
    texts = {"kernel": "Kernel", "op": "Op", "shape": "Inputs", "module": "Module"}
    columns: dict[str, str | tuple[str, str]] = {
        key: label for key, label in texts.items() if (table[key] != "").any()
    }
    columns |= {"phase": "Phase", **_TIMES}
    if table["efficiency"].notna().any():
        columns["efficiency"] = ("Of attainable", ".0%")
    show_table(table, columns, title="By kernel, op, shape and module")
    return table
