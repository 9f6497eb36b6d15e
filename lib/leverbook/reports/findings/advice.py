"""Advice on the page: the change, its place and its price, and the kernels behind it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import pandas as pd

from leverbook.diagnosis import GAPS_KEPT, Advice, WhatIf
from leverbook.reports.display import alert, format_number, prose, say, show_table
from leverbook.stage import show_html
from leverbook.telemetry import listing

Entry = Mapping[str, Any]


def price(entry: Entry) -> str:
    """Write a saving with its range, such as `12.3 ms (9.10 to 14.0), 8%`."""
    saving, low, high = (format_number(entry[f"{k}_ms"]) for k in ("saving", "low", "high"))
    return f"{saving} ms ({low} to {high}), or {entry['share']:.0%}"


def advice_html(entry: Entry, on_top: bool) -> str:
    """Return one piece of advice. On the first screen it links to its kernels further down."""
    verb = "saves" if entry["changes_job"] else "removes"
    first = " and ".join(f"“{title}”" for title in entry["after"])
    once = f", but probably only after {escape(first)}" * bool(first)
    parts = [f"<b>{escape(entry['title'])}</b> {verb} <b>{price(entry)}</b>{once}."]
    if on_top:
        parts[0] += f' <a href="#advice-{escape(entry["pattern"])}">Details</a>'
    parts.append(f"<div>{prose(entry['finding'])}</div>")
    if place := _place(entry):
        parts.append(f"<div><b>Where:</b> {prose(place)}</div>")
    parts.append(f"<div><b>Change:</b> {prose(entry['change'])}</div>")
    if snippet := escape(entry["snippet"] or ""):
        parts.append(f"<div><code>{snippet}</code></div>" if on_top else f"<pre>{snippet}</pre>")
    return "".join(parts)


def _place(entry: Entry) -> str:
    """Name the module and line, or where the trace has none, the ops."""
    if entry["where"]:
        place, comma, rest = entry["where"].partition(", among other")
        return f"`{place}`{comma}{rest}"
    ops = [op for op in entry["ops"] if "::" in op and f"`{op}`" not in entry["finding"]]
    return ", ".join(f"`{op}`" for op in ops[:3]) if entry["changes_job"] else ""


def show_advice(advice: Sequence[Advice], what_if: WhatIf) -> None:
    """Show every piece of advice with its ops, shapes, kernels and modules."""
    alert(*what_if.warnings)
    if what_if.job and not advice:
        say(f"No known pattern would save {what_if.limits.min_saving_share:.0%} of the time.")
    if advice and what_if.job.ranks[0].lacks_stacks:
        say("The trace has no Python stacks. For modules and lines, record with `with_stack=True`.")
    for entry in (one.record() for one in advice):
        lever = f"`leverbook optimize` tries it as the lever `{entry['lever']}`."
        note = f'<p class="lb-note">{prose(lever)}</p>' if entry["lever"] else ""
        show_html(
            f'<div id="advice-{entry["pattern"]}" style="margin-top:20px">'
            f"{advice_html(entry, on_top=False)}{note}</div>",
            f"{entry['title']}: {price(entry)}. {entry['finding']} {entry['change']}",
        )
        rows = pd.DataFrame(entry["evidence"])
        labels = {"op": "Op", "shape": "Inputs", "kernel": "Kernel", "module": "Module"}
        columns: dict[str, str | tuple[str, str]] = {
            name: label for name, label in labels.items() if len(rows) and rows[name].any()
        }
        columns |= {"ms": "ms", "launches": "Launches"}
        show_table(rows, columns, title="Its largest ops, shapes, kernels and modules")


def show_what_if(answers: pd.DataFrame, what_if: WhatIf) -> None:
    """Show the table that `WhatIf.table` gives, and what was replayed for it."""
    job = what_if.job
    if not job:
        return
    unit = "Step" if job.has_steps else "Trace"
    columns: dict[str, str | tuple[str, str]] = {"question": "What if", "saving_ms": "Saves (ms)"}
    show_table(answers, columns | {"share": ("Share", ".0%"), "step_ms": f"{unit} then (ms)"})
    steps, ranks = job.ranks[0].steps, [str(rank.summary.rank) for rank in job.ranks]
    span = f"{steps} steady step{'s' * (steps > 1)}" if job.has_steps else "the whole trace"
    say(
        f"The replay covers {span} of rank{'s' * (len(ranks) > 1)} {listing(ranks, 8)}.",
        f"Unchanged, it gives {format_number(what_if.unchanged_ms.mean())} ms, against "
        f"{format_number(job.recorded_ms)} ms recorded.",
        GAPS_KEPT * ("launches" in job.ranks[0].trace.source.lacks),
    )


def advice_table(advice: Sequence[Entry]) -> pd.DataFrame:
    """Return the advice with one row each."""
    columns = ["pattern", "title", "saving_ms", "low_ms", "high_ms", "stake_ms"]
    columns += ["rechecked_stake_ms", "verdict", "recheck", "where", "change", "lever"]
    return pd.DataFrame([[entry[name] for name in columns] for entry in advice], columns=columns)
