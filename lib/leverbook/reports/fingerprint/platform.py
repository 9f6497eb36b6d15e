"""The platform section that every report carries."""

from __future__ import annotations

from typing import TYPE_CHECKING

from leverbook.hardware.health import nodes_to_exclude
from leverbook.hardware.nodes import FACTS, Platform, groups
from leverbook.reports.display import alert, say, show_table
from leverbook.reports.fingerprint.health import by_nodes
from leverbook.text.hosts import collect_hosts

if TYPE_CHECKING:
    import pandas as pd

_LINK_COLUMNS = {"numa_node": "NUMA", "link_lanes": "Lanes", "link_gt_per_s": "GT/s"}
_GPU_COLUMNS = {"address": "Address", "model": "Model", "arch": "Architecture"}
_GPU_COLUMNS |= {"compute_partition": "Mode", "memory_partition": "Memory mode"}
_GPU_COLUMNS |= {"partitions": "Partitions", "compute_units": "CUs each", **_LINK_COLUMNS}
_NIC_COLUMNS = {"address": "Address", "name": "Name", "driver": "Driver", "firmware": "Firmware"}
_NIC_COLUMNS |= {"is_up": "Up", "gbit_per_s": "Gbit/s", **_LINK_COLUMNS}


def show_platform(platform: Platform, whose: str, *, folded: bool = True) -> list[str]:
    """Show whose platform this is, its alerts and its facts, and return the alerts.

    `whose` completes "Platform of …", as in "job 12" or "the baseline run".
    """
    alerts = platform.alerts()
    if not platform:
        say(f"The platform of {whose} was not recorded.")
        alert(*alerts)
        return alerts
    say(f"Platform of {whose}, recorded on {platform.hosts}: {outline(platform)}.", _gaps(platform))
    alert(*alerts)
    known, unknown = _tables(platform)
    show_table(known, limit=len(FACTS), title="Everything recorded" if folded else None)
    show_table(unknown, limit=len(FACTS), title=f"What could not be read ({len(unknown)})")
    return alerts


def show_devices(platform: Platform) -> None:
    """Show each GPU and NIC, merging the nodes that have the same one in the same slot."""
    import pandas as pd

    for kind, title, columns in (("gpus", "GPUs", _GPU_COLUMNS), ("nics", "NICs", _NIC_COLUMNS)):
        rows = [{"host": n.host, **vars(d)} for n in platform.nodes for d in getattr(n, kind)]
        if rows:
            table = by_nodes(pd.DataFrame(rows), list(columns))
            looks = {name: (label, "g") for name, label in columns.items()}
            show_table(
                table, {"nodes": "Nodes", **looks}, limit=100, title=f"{title} by PCI device"
            )


def outline(platform: Platform) -> str:
    """Describe the nodes in a line."""

    def value(name: str) -> str:
        return " or ".join(groups(platform.nodes, name))

    def part(template: str, name: str) -> str | None:
        return template.format(value(name)) if any(n.facts[name] for n in platform.nodes) else None

    count = value("gpu_count")
    gpus = value("gpu_model") if "×" in value("gpu_model") else f"{count} × {value('gpu_model')}"
    parts = [
        part("{}", "cpu_model"),
        "no GPU"
        if count == "0"
        else count and gpus + (part(" in {}", "gpu_compute_partition") or ""),
        part("Linux {}", "kernel"),
        part("ROCm {}", "rocm"),
        part("CUDA {}", "cuda"),
        part("PyTorch {}", "torch"),
    ]
    return ", ".join(filter(None, parts)) or "nothing could be read"


def platform_sentence(platform: Platform, briefly: bool) -> str:
    """Name the nodes, say whether they are alike and, unless `briefly`, what they are."""
    count = len(platform.nodes)
    if not count:
        return "No node answered."
    if alerts := platform.alerts():
        if differing := [text.partition(" differs")[0] for text in alerts if " differs " in text]:
            more = f", and {len(differing) - 3} more" if len(differing) > 3 else ""
            return f"The nodes {platform.hosts} differ: {', '.join(differing[:3])}{more}."
        return f"The record of {platform.hosts} has warnings."
    if briefly:
        return f"Checked {f'{count} nodes,' if count > 1 else 'node'} {platform.hosts}."
    who = f"The {count} nodes {platform.hosts} are alike" if count > 1 else f"Node {platform.hosts}"
    return f"{who}: {outline(platform)}."


def answer(platform: Platform, checks: pd.DataFrame | None, findings: pd.DataFrame | None) -> str:
    """Return the headline, from the health checks and the audit's findings where they ran."""
    verdicts = []
    if platform and checks is not None:
        if excluded := nodes_to_exclude(checks):
            verdicts.append(f"Exclude {','.join(excluded)}.")
        else:
            verdicts.append(
                f"{'A' if (checks.verdict == 'fail').any() else 'No'} health check failed."
            )
    if platform and findings is not None:
        wanted = findings[findings.wanted.notna()]
        wrong, unknown = (wanted.knob[wanted.verdict == v].nunique() for v in ("fail", "unknown"))
        verdicts.append(
            f"{wrong or 'No'} setting{'s' * (wrong > 1)} should change"
            + (f"; {unknown} could not be checked." if unknown else ".")
        )
    return " ".join([platform_sentence(platform, briefly=bool(verdicts)), *verdicts])


def next_steps(platform: Platform, health: bool, audit: bool) -> list[str]:
    """Say what the nodes are, unless the headline does, and what was not checked."""
    steps = [f"{outline(platform)}."] * (health or audit)
    if not health:
        steps.append("Health was not checked; add `--health` to probe memory, GPUs and mounts.")
    if not audit:
        steps.append(
            "Tuning was not checked; add `--audit` to compare it with the vendor's advice."
        )
    return steps


def _gaps(platform: Platform) -> str:
    silent = {node.host for node in platform.nodes} - {node.host for node in platform.at_end}
    if platform.at_end and silent:
        return f"There is no record of {collect_hosts(silent)} at the end."
    return ""


def _tables(platform: Platform) -> tuple[pd.DataFrame, pd.DataFrame]:
    import pandas as pd

    known, unknown = [], []
    for name, fact in FACTS.items():
        found = groups(platform.nodes, name)
        everywhere = [len(hosts) for hosts in found.values()] == [len(platform.nodes)]
        sides = [
            v if everywhere else f"{v} on {collect_hosts(hosts)}" for v, hosts in found.items()
        ]
        if sides:
            known.append({"Fact": fact.label, "Value": "; ".join(sides)})
        if lacking := [node for node in platform.nodes if node.shown(name) is None]:
            reasons = "; ".join(dict.fromkeys(node.unknown[name] for node in lacking))
            hosts = collect_hosts(node.host for node in lacking)
            unknown.append({"Fact": fact.label, "Nodes": hosts, "Reason": reasons})
    return pd.DataFrame(known), pd.DataFrame(unknown)
