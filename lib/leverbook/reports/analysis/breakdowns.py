"""Where in the program the time goes, and how much of it has a model."""

from __future__ import annotations

import pandas as pd

from leverbook.reports.analysis.work_charts import bar_chart
from leverbook.reports.display import say, show_chart, show_table
from leverbook.traces import NO_LAUNCH, Recording, breakdown, kernel_table

_TIMES: dict[str, str | tuple[str, str]] = {"ms": "ms", "share": ("Share", ".1%")}


def show_breakdowns(recording: Recording) -> dict[str, pd.DataFrame]:
    """Show the time by phase, annotation and module. Return the three tables by name."""
    phases, annotations, modules = (
        breakdown(recording, key) for key in ("phase", "annotation", "module")
    )
    if (phases["ms"] > 0).sum() > 1:
        show_chart(bar_chart(phases.rename(columns={"launches": "calls"}), "phase"))
    if _has_names(modules["module"]):
        shown = modules.replace({"module": {"": "(outside any module)"}})
        show_table(shown, {"module": "Module"} | _TIMES, limit=10)
    elif len(modules) and recording.shown[0].source.profiler == "PyTorch":
        say("The trace names no modules. To see them, record it with `with_stack=True`.")
    if _has_names(annotations["annotation"]):
        shown = annotations.replace({"annotation": {"": "(outside any annotation)"}})
        show_table(shown, {"annotation": "Annotation"} | _TIMES, title="By annotation")
    return {"phases": phases, "annotations": annotations, "modules": modules}


def _has_names(places: pd.Series) -> bool:
    return not places.isin(["", NO_LAUNCH]).all()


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
