"""Judge each knob of each node against a profile."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from leverbook.errors import Exit
from leverbook.hardware.audit.bios import Bios, Setting, read_setting
from leverbook.hardware.audit.effective import EFFECTS, Clocks, Effect, determinism_hint
from leverbook.hardware.audit.profile import Knob, TuningProfile, folded
from leverbook.hardware.nodes import Node, Platform
from leverbook.hardware.nodes.capture import Unknown

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ["host", "knob", "label", "wanted", "bios_attribute", "bios_value", "effective"]
COLUMNS += ["layer", "verdict", "note", "remedy"]


def audit_nodes(
    platform: Platform,
    profile: TuningProfile,
    bioses: Mapping[str, Bios],
    clocks: Mapping[str, Clocks],
) -> pd.DataFrame:
    """Return a row for each node and knob. What Linux shows outranks what the BIOS says.

    The verdict is pass, fail, unknown or not applicable; or recorded, where nothing is wanted.
    """
    import pandas as pd

    rows = []
    for node in platform.nodes:
        bios = bioses.get(node.host)
        settings = {name: _setting(knob, bios) for name, knob in profile.knobs.items()}
        for name, knob in profile.knobs.items():
            wanted = profile.want.get(name, [])
            row = {"host": node.host, "knob": name, "label": knob.label, "remedy": None}
            row |= {"wanted": " or ".join(wanted) or None}
            row |= {"bios_attribute": settings[name].attribute, "bios_value": settings[name].text}
            if reason := _exemption(knob, node):
                row |= {"verdict": "not applicable", "note": _sentence([reason])}
            else:
                row |= _judged(name, wanted, node, settings, clocks.get(node.host, {}))
            rows.append(row | ({"remedy": knob.remedy} if row["verdict"] == "fail" else {}))
    return pd.DataFrame(rows, columns=COLUMNS)


def audit_exit_code(findings: pd.DataFrame, incomplete: bool = False) -> Exit:
    """Return 1 if a knob is wrong, else 2 if a wanted one is unresolved, else 0.

    An audit is `incomplete`, and so unresolved, when a node or its BMC did not answer.
    """
    verdicts = set(findings.verdict[findings.wanted.notna()])
    if "fail" in verdicts:
        return Exit.BAD_ANSWER
    return Exit.REFUSED if incomplete or "unknown" in verdicts else Exit.DONE


def _setting(knob: Knob, bios: Bios | None) -> Setting:
    if not knob.bios:
        return Setting()
    return read_setting(knob, bios) if bios else Setting(doubt="the BIOS was not read")


def _exemption(knob: Knob, node: Node) -> str | None:
    vendor = node.facts["cpu_vendor"]
    match knob.needs:
        case "amd_cpu" | "intel_cpu" if vendor and f"{vendor.lower()}_cpu" != knob.needs:
            return f"the CPU is {vendor}'s"
        case "amd_gpu" if all(card.vendor != "AMD" for card in node.gpus):
            return "there is no AMD GPU"
        case "mi300_gpu" if all(card.arch not in ("gfx942", "gfx950") for card in node.gpus):
            return "there is no GPU of the MI300 or MI350 series"
    return None


def _judged(
    name: str, wanted: list[str], node: Node, settings: Mapping[str, Setting], clocks: Clocks
) -> dict[str, Any]:
    setting, effect, notes = settings[name], None, []
    if name == "nps" and settings["l3_as_numa"].value == "on":
        notes.append("each L3 cache is a NUMA node, which hides it from Linux")
    elif name in EFFECTS:
        try:
            effect = EFFECTS[name](node, clocks)
        except Unknown as reason:
            notes.append(str(reason))
    if setting.value and (effect is None or effect.value == "not set"):
        effect = Effect(setting.value, "BIOS")
    if effect is None:
        hint = determinism_hint(clocks) if name == "determinism" else None
        return {"verdict": "unknown", "note": _sentence([*notes, setting.doubt, hint])}
    overruled = setting.value and setting.value != effect.value
    note = f"The BIOS says {setting.value}, which is not in effect." if overruled else None
    is_wanted = folded(effect.value) in map(folded, wanted)
    verdict = "recorded" if not wanted else "pass" if is_wanted else "fail"
    return {"effective": effect.value, "layer": effect.layer, "verdict": verdict, "note": note}


def _sentence(clauses: list[str | None]) -> str:
    text = "; ".join(filter(None, clauses))
    return f"{text[:1].upper()}{text[1:]}."
