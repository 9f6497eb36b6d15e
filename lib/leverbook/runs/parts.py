"""Where the profiled steps went: by phase, by module and by line of the user's script."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from leverbook.runs.journals import Journal

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class StepBreakdown:
    """Times are in ms for one step, and a `share` is of the profiled step."""

    step_ms: float
    # `rank`, `phase`, `ms`.
    by_rank: pd.DataFrame
    # `phase`, `ms`, `share`: the mean over the ranks, as the rest are.
    phases: pd.DataFrame
    # `module`, `kind`, `forward_ms`, `backward_ms`, `ms`, `share`, each with the modules within
    # it, and `own_ms` without them.
    modules: pd.DataFrame
    # `line`, `function`, `phase`, `ms`, `share`, by the host's clock.
    lines: pd.DataFrame


def step_breakdown(journals: Sequence[Journal]) -> StepBreakdown | None:
    import pandas as pd

    events = {journal.rank: event for journal in journals if (event := journal.last("parts"))}
    parts, lines = (
        pd.DataFrame(
            [
                (rank, *row[:3], row[3] * 1000 / event["steps"])
                for rank, event in events.items()
                for row in event[key]
            ],
            columns=["rank", *columns, "ms"],
        )
        for key, columns in (
            ("parts", ["phase", "module", "kind"]),
            ("lines", ["line", "function", "phase"]),
        )
    )
    if not (total_ms := float(parts["ms"].sum())) > 0:
        return None

    def averaged(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
        sums = table.groupby(keys, as_index=False).sum(numeric_only=True)
        times = {name: sums[name] / len(events) for name in sums if name.endswith("ms")}
        means = sums[keys].assign(**times, share=sums["ms"] / total_ms)
        return means.sort_values("ms", ascending=False, ignore_index=True)

    return StepBreakdown(
        step_ms=total_ms / len(events),
        by_rank=parts.groupby(["rank", "phase"], as_index=False)["ms"].sum(),
        phases=averaged(parts, ["phase"]),
        modules=averaged(_with_inner_modules(parts.dropna(subset="module")), ["module", "kind"]),
        lines=averaged(lines, ["line", "function", "phase"]),
    )


def _with_inner_modules(parts: pd.DataFrame) -> pd.DataFrame:
    """Count each module's time for the modules around it too. Their names are its prefixes."""
    import pandas as pd

    kinds = dict(zip(parts["module"], parts["kind"].fillna(""), strict=True))
    # The modules of a lone model are named without it.
    roots = [name for name, kind in kinds.items() if name.partition("#")[0] == kind]
    rows = []
    for phase, name, ms in parts[["phase", "module", "ms"]].itertuples(index=False):
        words = name.split(".")
        around = {".".join(words[:end]) for end in range(1, len(words) + 1)}
        for outer in (around & kinds.keys()) | set(roots if len(roots) == 1 else ()):
            times = (ms * (phase == "forward"), ms * (phase == "backward"), ms)
            rows.append((outer, kinds[outer], *times, ms * (outer == name)))
    times_ms = ["forward_ms", "backward_ms", "ms", "own_ms"]
    table = pd.DataFrame(rows, columns=["module", "kind", *times_ms])
    return table.astype(dict.fromkeys(times_ms, float))
