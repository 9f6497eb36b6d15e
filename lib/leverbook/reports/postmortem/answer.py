"""The first screen of a post-mortem, and its fields in `result.json`."""

from __future__ import annotations

from typing import Any

from leverbook.postmortem import Evidence
from leverbook.reports.display import headline
from leverbook.runs import Finding, name_ranks

# For each cause: the title, and who is to blame.
_CAUSES = {
    "hang": ("The job hung", None),
    "collective_mismatch": ("The ranks' collectives do not match", "script"),
    "gpu_out_of_memory": ("The job ran out of GPU memory", "script"),
    "host_out_of_memory": ("The job ran out of host memory", "script"),
    "hardware": ("The hardware failed", "node"),
    "network": ("The network failed", "network"),
    "time_limit": ("The job ran out of time", "scheduler"),
    "preempted": ("The job was preempted", "scheduler"),
    "script_error": ("The script failed", "script"),
    "none": ("Nothing failed", None),
    "unknown": ("The cause is unknown", None),
}


def show_answer(finding: Finding, evidence: Evidence) -> str:
    """Show the cause, the rank, the line and the remedy; return them as the summary."""
    title = "A process was killed" if finding.basis == "killed" else _CAUSES[finding.cause][0]
    hosts = sorted(set(_hosts(finding, evidence).values()))
    if finding.ranks:
        title += ": probably " if finding.basis == "missing_dump" else ": "
        title += name_ranks(finding.ranks)
        title += f" on {', '.join(hosts)}" if 0 < len(hosts) < 4 else ""
    message = finding.message
    if finding.where and str(finding.where) not in message:
        message += f"\nThe line is {finding.where}."
    points = [("What happened.", message), ("What to do.", finding.remedy)]
    if finding.suspect_hosts:
        nodes = ", ".join(finding.suspect_hosts)
        points.append(("Suspect nodes.", f"`exclude.txt` lists {nodes}; give it to `--exclude`."))
    points.append(("Evidence.", f"{evidence.description}, from `{evidence.path}`."))
    tone = {"none": "good", "unknown": "warn"}.get(finding.cause, "bad")
    headline(title, [point for point in points if point[1]], tone)  # type: ignore[arg-type]
    return "\n".join(filter(None, [f"{title}.", message, finding.remedy]))


def result_fields(finding: Finding, evidence: Evidence) -> dict[str, Any]:
    """Return what a post-mortem adds to `result.json`."""
    return {
        "cause": finding.cause,
        "culprit_ranks": finding.ranks,
        "culprit_hosts": _hosts(finding, evidence),
        "blame": _CAUSES[finding.cause][1],
        "explanation": finding.message,
        "where": finding.where and finding.where._asdict(),
        "remedy": finding.remedy or None,
        "suspect_nodes": finding.suspect_hosts,
        "memory": evidence.memory and evidence.memory.figures(),
    }


def _hosts(finding: Finding, evidence: Evidence) -> dict[int, str]:
    return {rank: host for rank, host in evidence.hosts.items() if rank in finding.ranks}
