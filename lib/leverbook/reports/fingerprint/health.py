"""The health check and the audit, as tables, charts and sentences."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leverbook.files import write_text
from leverbook.hardware.nodes import Platform
from leverbook.reports.display import say, show_chart, show_code, show_links, show_table
from leverbook.text.hosts import collect_hosts

if TYPE_CHECKING:
    import pandas as pd

NOTE_FILE = "note-for-administrator.txt"
MAX_NAMED_NODES = 40
MAX_POINTS = 4000
_VERDICTS = ["fail", "unknown", "pass", "measured", "recorded", "skipped", "not applicable"]


def by_nodes(table: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Merge the rows that agree in `columns`, and name their hosts in `nodes`."""
    hosts = table.groupby(columns, dropna=False, sort=False).host
    return hosts.agg(collect_hosts).rename("nodes").reset_index()


def worst_first(table: pd.DataFrame, columns: Mapping[str, str]) -> pd.DataFrame:
    """Return `columns` under their labels, with like nodes merged and failures on top."""
    merged = by_nodes(table, list(columns))
    if table.host.nunique() > 1:
        merged["nodes"] = merged.nodes.replace(collect_hosts(table.host), "all")
    ordered = merged.sort_values("verdict", key=lambda v: v.map(_VERDICTS.index), kind="stable")
    return ordered[["nodes", *columns]].rename(columns={"nodes": "Nodes", **columns})


def health_chart(health: pd.DataFrame, check: str) -> Any:
    """Draw one check: a point for each NUMA node or GPU, and a line to its best sample."""
    from leverbook.reports.charts import BAD, PALETTE, WARN, WIDTH, alt

    rows = health[(health.check == check) & health.typical.notna()]
    if len(rows) < 2:
        return None
    rows = rows.assign(failed=rows.verdict == "fail").sort_values("failed", kind="stable")
    # On a large cluster, only the nodes that failed keep a line of their own.
    if rows.host.nunique() > MAX_NAMED_NODES:
        named = rows.host[rows.failed].unique()[:MAX_NAMED_NODES]
        rows = rows.assign(line=rows.host.where(rows.host.isin(named), "the others"))
    else:
        rows = rows.assign(line=rows.host if rows.host.nunique() > 1 else rows.part)
    first = rows.iloc[0]
    columns = ["line", "host", "part", "typical", "best", "failed"]
    base = alt.Chart(rows[columns].tail(MAX_POINTS)).encode(
        x=alt.X("typical:Q", title=first.unit, scale=alt.Scale(zero=True)),
        y=alt.Y("line:N", title=None),
        color=alt.Color(
            "failed:N", legend=None, scale=alt.Scale(domain=[False, True], range=[PALETTE[0], BAD])
        ),
        tooltip=["host:N", "part:N"]
        + [alt.Tooltip(f"{name}:Q", format=".4~r") for name in ("typical", "best")],
    )
    layers = [base.mark_rule().encode(x2="best:Q"), base.mark_circle(size=90, opacity=0.8)]
    if rows.limit.notna().any():
        limit = alt.Chart(rows[["limit"]].head(1)).mark_rule(color=WARN, strokeDash=[4, 3])
        layers.append(limit.encode(x="limit:Q", tooltip=["limit:Q"]))
    return alt.layer(*layers).properties(width=WIDTH, title=first.label)


def show_health(checks: pd.DataFrame) -> None:
    """Show a chart of each measured rate, then every check with the failures on top."""
    for check in ("memory", "launch", "gemm", "collective"):
        show_chart(health_chart(checks, check))
    outcomes = {"label": "Check", "part": "Part", "verdict": "Verdict", "reason": "Why"}
    show_table(worst_first(checks, outcomes).fillna(""), limit=40)
    figures = {"host": "Node", "label": "Check", "part": "Part", "typical": "Typical"}
    figures |= {"best": "Best", "limit": "Limit", "unit": "Unit"}
    rates = checks.dropna(subset="typical")
    show_table(rates, figures, limit=200, title="Every rate" if len(rates) > 8 else None)
    if (checks.verdict == "measured").any():
        say(
            "A rate that is only `measured` had nothing to be compared with. Check several nodes "
            "together, or set limits under `health:` in the site file."
        )


def show_audit(findings: pd.DataFrame, profile: str, read_bios: bool) -> None:
    """Show each setting beside what the profile wants, with the wrong ones on top."""
    say(
        f"The settings are compared with the `{profile}` profile.",
        "" if read_bios else "To read the BIOS too, add `--bmc-host` and `--bmc-user`.",
    )
    columns = {"label": "Setting", "verdict": "Verdict", "wanted": "Wanted"}
    columns |= {"effective": "In effect", "layer": "Read from"}
    columns |= ({"bios_value": "BIOS value"} if read_bios else {}) | {"note": "Note"}
    applies = findings.verdict != "not applicable"
    show_table(worst_first(findings[applies], columns).fillna({"Note": ""}), limit=200)
    reasons = {name: columns[name] for name in ("label", "verdict", "note")}
    show_table(worst_first(findings[~applies], reasons), limit=200, title="Not applicable")


def show_actions(excluded: Collection[str], note: str | None) -> None:
    """Show the flag that avoids the faulty nodes, and the note for the administrator."""
    if excluded:
        say("To keep jobs off the faulty nodes, add this to `launch` or `optimize`:")
        show_code(f"--exclude {','.join(excluded)}")
        show_links({"The exclude list": "exclude.txt"})
    if note:
        say(f"Send this to the cluster's administrator. It is also saved as `{NOTE_FILE}`.")
        show_code(note)


def fault_sentences(failed: pd.DataFrame) -> list[tuple[str, str]]:
    """Return the nodes and the sentence of each distinct fault."""
    return [(f"{row.nodes}:", row.fault) for row in by_nodes(failed, ["fault"]).itertuples()]


def knob_sentences(findings: pd.DataFrame) -> list[tuple[str, str]]:
    """Return the nodes and a sentence for each knob that is wrong, with its remedy."""
    wrong = findings[findings.verdict == "fail"]
    return [
        (f"{r.nodes}:", f"{r.label} is {r.effective}, and should be {r.wanted}. {r.remedy}")
        for r in by_nodes(wrong, ["label", "effective", "wanted", "remedy"]).itertuples()
    ]


def unresolved_sentence(findings: pd.DataFrame) -> str | None:
    """Name the wanted knobs that could not be judged."""
    labels = findings.label[findings.wanted.notna() & (findings.verdict == "unknown")].unique()
    return f"These settings could not be checked: {', '.join(labels)}." if len(labels) else None


def write_note(folder: Path, platform: Platform, points: list[tuple[str, str]]) -> str | None:
    """Write a message for a ticket about `points` and the nodes' differences, if there are any."""
    items = [f"- {nodes} {sentence}" for nodes, sentence in points]
    items += [f"- {alert}" for alert in platform.alerts()]
    if not items:
        (folder / NOTE_FILE).unlink(missing_ok=True)
        return None
    opening = f"Leverbook found the following on {time.strftime('%Y-%m-%d at %H:%M %Z')}."
    closing = [f"Nodes that answered: {platform.hosts}."] if platform else []
    text = "\n".join([opening, "", *items, "", *closing]).rstrip() + "\n"
    write_text(folder / NOTE_FILE, text)
    return text
