"""Judge each reading against the site's limit and against its peers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import median, median_high, median_low
from typing import TYPE_CHECKING, Any

from leverbook.hardware.health.limits import Limits
from leverbook.hardware.health.readings import Reading
from leverbook.onnode.probe import MEASURES

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ["host", "check", "label", "part", "typical", "best", "unit", "limit"]
COLUMNS += ["verdict", "blames_node", "reason"]
# With enough peers, their own scatter widens the tolerance: three robust standard deviations.
MIN_PEERS_FOR_SCATTER = 4
DEVIATIONS = 3 * 1.4826


def judge_health(readings: Sequence[Reading], limits: Limits, tolerance: float) -> pd.DataFrame:
    """Return a row for each reading, with a verdict: pass, fail, measured or skipped.

    A part is slow only if its *best* sample is worse than its peers' *typical* one by more than
    `tolerance`. So the noisier the machines, the more it takes to blame one. `measured` means
    that there was neither a limit nor a peer.
    """
    import pandas as pd

    alike = defaultdict(list)
    for reading in readings:
        alike[reading.check, reading.hardware].append(reading)
    rows = []
    for reading in readings:
        measure, group = MEASURES[reading.check], alike[reading.check, reading.hardware]
        row = {"host": reading.host, "check": reading.check, "part": reading.part}
        row |= {"label": measure.label, "unit": measure.unit}
        rows.append(row | _verdict(reading, group, limits.of(reading.check), tolerance))
    table = pd.DataFrame(rows, columns=COLUMNS)
    return table.assign(blames_node=table.blames_node.eq(True))


def _verdict(
    reading: Reading, group: list[Reading], limit: float | None, tolerance: float
) -> dict[str, Any]:
    if reading.skipped and (limit is None or not reading.samples):
        return {"verdict": "skipped", "reason": reading.skipped}
    if reading.error:
        same = [other for other in group if other.part == reading.part]
        if reading.check == "mount" and len(same) > 1 and all(other.error for other in same):
            reason = f"{reading.error} on every node, so check the path"
            return {"verdict": "fail", "reason": reason}
        return {"verdict": "fail", "blames_node": reading.blames_node, "reason": reading.error}
    if not reading.samples:
        return {"verdict": "pass"}
    measure = MEASURES[reading.check]
    best, peers = measure.best(reading.samples), _peers(reading, group)
    row: dict[str, Any] = {"typical": median(reading.samples), "best": best, "limit": limit}
    faults = []
    if limit is not None and measure.is_worse(best, limit):
        faults.append(f"the site's limit is {limit:g}")
    if peers:
        middle, bar = _bar(reading.check, peers, tolerance)
        if measure.is_worse(best, bar):
            faults.append(f"its peers have {middle:.4g}")
    if faults:
        reason = f"{best:.4g} {measure.unit} at best, where {' and '.join(faults)}"
        return row | {"verdict": "fail", "blames_node": True, "reason": reason}
    return row | {"verdict": "pass" if peers or limit is not None else "measured"}


def _peers(reading: Reading, group: list[Reading]) -> list[float]:
    """Return the typical values of like parts on other nodes, or else on this one."""
    others = [other for other in group if other.samples and other is not reading]
    elsewhere = [other for other in others if other.host != reading.host]
    if reading.check == "memory":
        # DIMMs may be spread unevenly over NUMA nodes, and alike on every machine.
        elsewhere = [other for other in elsewhere if other.part == reading.part]
    return [median(other.samples) for other in elsewhere or others]


def _bar(check: str, peers: list[float], tolerance: float) -> tuple[float, float]:
    """Return the peers' middle value, and the worst value that is still normal beside it."""
    lower_is_better = MEASURES[check].lower_is_better
    middle = median_high(peers) if lower_is_better else median_low(peers)
    if check == "gpus":
        return middle, middle
    margin = tolerance * middle
    if len(peers) >= MIN_PEERS_FOR_SCATTER:
        margin = max(margin, DEVIATIONS * median(abs(peer - middle) for peer in peers))
    return middle, middle + margin if lower_is_better else middle - margin


def faults(health: pd.DataFrame) -> pd.DataFrame:
    """Return the failed rows, each with a sentence in `fault`."""
    failed = health[health.verdict == "fail"]
    subjects = (f"{r.label} ({r.part})" if r.part else r.label for r in failed.itertuples())
    return failed.assign(fault=[f"{s}: {r}." for s, r in zip(subjects, failed.reason, strict=True)])


def nodes_to_exclude(health: pd.DataFrame) -> dict[str, str]:
    """Return each node that a failure was pinned on, with the reasons."""
    blamed = faults(health[health.blames_node])
    return {str(host): " ".join(rows.fault) for host, rows in blamed.groupby("host")}
