"""A GPU's memory over time, what held it at the peak, and what would lower that."""

from __future__ import annotations

from typing import Any

import pandas as pd

from leverbook.files import PathLike
from leverbook.postmortem import KINDS, Memory, read_memory, size_text
from leverbook.reports.display import alert, say, show_chart, show_table, tiles

_GIB = 2**30


def show_memory_snapshots(path: PathLike | None) -> dict[str, Any] | None:
    """Show the fullest GPU of the snapshots in a folder, and return its figures; None if none."""
    if not path:
        return None
    evidence = read_memory(path)
    alert(*evidence.warnings)
    show_memory(evidence.memory)
    return evidence.memory.figures() if evidence.memory else None


def show_memory(memory: Memory | None, least_share: float = 0.03) -> None:
    """Show one GPU's memory. A change is listed if it frees `least_share` of the peak."""
    if not memory:
        return
    gpu, growth, shortage = memory.gpu, memory.growth, memory.shortage
    moment = "the peak" if gpu.has_history else "the dump"
    tiles(
        {
            f"in use on GPU {gpu.device} at {moment}": size_text(memory.peak_bytes),
            "reserved by PyTorch": size_text(max(gpu.reserved)),
            "the request that failed": size_text(shortage.requested_bytes) if shortage else None,
            "more in each step": size_text(growth.bytes_per_step) if growth else None,
        }
    )
    held = memory.by_kind()
    parts = [f"{row.kind} {size_text(row.bytes)}" for row in held.itertuples() if row.share >= 0.01]
    say(
        f"At {moment} in `{memory.path.name}`: {', '.join(parts)}." if parts else "",
        f"{size_text(gpu.allocated[0])} was allocated before the history began; its kinds are "
        "inferred from the sizes of the gradients."
        if gpu.has_history and gpu.allocated[0] > 0.01 * memory.peak_bytes
        else "",
        shortage.describe().replace("It asked", "A call asked", 1) if shortage else "",
    )
    if gpu.has_history:
        show_chart(memory_chart(memory.timeline()))
    changes = memory.remedies(least_share)
    columns: dict[str, Any] = {"change": "Change", "gib": ("Frees (GiB)", ",.2f")}
    columns |= {"is_enough": "Covers the request"} if shortage else {}
    show_table(changes.assign(gib=changes["saving_bytes"] / _GIB), columns | {"basis": "Basis"})
    lines = memory.by_line().query("share >= 0.001")
    lines = lines.assign(
        gib=lines["bytes"] / _GIB, where=lines["where"].replace("", "no Python stack")
    )
    columns = {"where": "Allocated at", "kind": "Kind", "gib": (f"At {moment} (GiB)", ",.3f")}
    show_table(lines, columns | {"share": ("Share", ".1%"), "blocks": "Tensors"}, limit=10)


def memory_chart(timeline: pd.DataFrame) -> Any:
    from leverbook.reports.charts import MUTED, PALETTE, alt

    clock, title = (
        ("seconds", "Seconds") if "seconds" in timeline else ("entry", "Allocator events")
    )
    kinds = [kind for kind in KINDS if kind in timeline]
    colours = dict(zip(KINDS, [*PALETTE[:3], *PALETTE[4:8], MUTED], strict=True))
    table = (timeline.groupby(clock)[[*kinds, "reserved"]].last() / _GIB).round(4).reset_index()
    stacked = table.melt(clock, kinds, "kind", "gib")
    stacked["order"] = stacked["kind"].map(kinds.index)
    x = alt.X(f"{clock}:Q", title=title, scale=alt.Scale(nice=False))
    scale = alt.Scale(domain=kinds, range=[colours[kind] for kind in kinds])
    areas = alt.Chart(stacked).mark_area(interpolate="step-after")
    areas = areas.encode(
        x=x,
        y=alt.Y("gib:Q", title="GiB (the dashed line is reserved)"),
        color=alt.Color("kind:N", title=None, scale=scale, legend=alt.Legend(columns=4)),
        order="order:Q",
        tooltip=["kind:N", alt.Tooltip("gib:Q", title="GiB", format=",.2f")],
    )
    line = alt.Chart(table[[clock, "reserved"]])
    line = line.mark_line(interpolate="step-after", strokeDash=[4, 3], color="#566270")
    return areas + line.encode(x=x, y="reserved:Q")
