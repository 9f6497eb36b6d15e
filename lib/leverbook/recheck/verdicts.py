"""Derive the shares of all ranks again, and hold each claim against them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from leverbook.errors import InputError
from leverbook.parallel import Executor
from leverbook.recheck.rank import RankFigures, recheck_rank
from leverbook.recheck.stakes import total_ms
from leverbook.recheck.sweep import Sweep
from leverbook.recheck.waiting import find_waiting


@dataclass
class Rederived:
    shares: dict[str, float] = field(default_factory=dict)
    # How much waiting each rank caused.
    caused_ns: Counter[int] = field(default_factory=Counter)
    # Why there are no shares, if there are none.
    obstacle: str = "There is no trace to derive it from."
    # The share of its time that each rank waited.
    waiting: dict[int, float] = field(default_factory=dict)
    # The time at stake in each pattern.
    stakes_ms: dict[str, float] = field(default_factory=dict)
    # The share of the modelled ops that the recheck cannot count, by family.
    uncounted: dict[str, float] = field(default_factory=dict)


def rederive(basis: Mapping[str, Any], executor: Executor | None = None) -> Rederived:
    """Return each kind's share, as the mean over the raw traces that `basis` lists."""
    by_file: dict[Path, list[Any]] = {}
    for trace in basis["traces"]:
        by_file.setdefault(Path(trace["file"]), []).append(trace)
    subject = {key: basis[key] for key in ("ops", "comm_kernels", "peaks")}
    subject["stakes"] = basis.get("stakes", {})
    task = partial(_recheck_file, by_file=by_file, basis=subject)
    ranks: dict[int, RankFigures] = {}
    for of_file in (executor or Executor()).map(task, list(by_file), "Rechecking"):
        if isinstance(of_file, InputError):
            return Rederived(obstacle=f"A trace could not be read again: {of_file}")
        ranks |= of_file
    waits, caused = find_waiting({rank: figures.collectives for rank, figures in ranks.items()})
    totals: dict[str, float] = {}
    stakes_ms, waiting = {}, {}
    for rank, figures in ranks.items():
        sweep = Sweep({"waiting": waits[rank], "exposed": figures.exposed_comm})
        is_waiting = sweep.open["waiting"] & sweep.open["exposed"]
        for name, parts in figures.stakes.items():
            stakes_ms[name] = total_ms(basis["stakes"][name], parts, sweep.spans(is_waiting))
        waiting[rank] = sweep.total(is_waiting) / figures.window_ns
        shares = figures.shares | {"straggler": waiting[rank]}
        shares["communication"] -= waiting[rank]
        for kind, share in shares.items():
            totals[kind] = totals.get(kind, 0) + share / len(ranks)
    uncounted: dict[str, float] = {}
    for figures in ranks.values():
        for family, share in figures.uncounted.items():
            uncounted[family] = uncounted.get(family, 0) + share / len(ranks)
    return Rederived(totals, caused, waiting=waiting, stakes_ms=stakes_ms, uncounted=uncounted)


def _recheck_file(
    path: Path, by_file: Mapping[Path, list[Any]], basis: Mapping[str, Any]
) -> dict[int, RankFigures]:
    """One file can hold several GPUs, each a rank."""
    return {trace["rank"]: recheck_rank(trace, basis) for trace in by_file[path]}


def judge(claim: Mapping[str, Any], again: Rederived, tolerance: float) -> dict[str, Any]:
    """Return the claim with its verdict. `tolerance` is in the unit of a share."""

    def verdict(word: str, why: str) -> dict[str, Any]:
        return {**claim, "verdict": word, "recheck": why, "rechecked_share": share}

    share = again.shares.get(claim["kind"])
    if not again.shares:
        return verdict("inconclusive", again.obstacle)
    if share is None or claim["share"] is None:
        return verdict("inconclusive", "The traces give no second figure for it.")
    unexplained = claim["share"] - share - tolerance
    is_roofline = claim["kind"] in ("compute", "memory_bandwidth")
    if is_roofline and 0 < unexplained <= sum(again.uncounted.values()):
        family = max(again.uncounted, key=again.uncounted.__getitem__).replace("_", " ")
        return verdict(
            "inconclusive",
            f"The raw traces give {share:.1%}. The rest may lie in ops that the recheck has no "
            f"count of its own for, chiefly of the family '{family}'.",
        )
    if abs(share - claim["share"]) > tolerance:
        return verdict("refuted", f"The raw traces give {share:.1%}, not {claim['share']:.1%}.")
    if doubt := claim.get("details", {}).get("doubt"):
        return verdict("inconclusive", doubt)
    if claim["kind"] == "straggler" and claim.get("rank") is not None:
        blame: Mapping[int, float] = again.caused_ns
        if claim.get("details", {}).get("pipeline"):
            # In a pipeline every rank waits, and the one that sets the pace waits least.
            longest = max(again.waiting.values())
            blame = {rank: longest - waited for rank, waited in again.waiting.items()}
        latest = max(blame, key=blame.__getitem__, default=-1)
        if blame.get(claim["rank"], 0) < 0.9 * blame.get(latest, 0):
            return verdict("refuted", f"The raw traces make rank {latest} the late one.")
    return verdict("verified", f"The raw traces give {share:.1%}.")


def judge_advice(advice: Mapping[str, Any], again: Rederived, tolerance: float) -> dict[str, Any]:
    """Return the advice with the verdict on its time at stake. `tolerance` is a share of a step."""

    def verdict(word: str, why: str) -> dict[str, Any]:
        return {**advice, "verdict": word, "recheck": why, "rechecked_stake_ms": stake_ms}

    if (stake_ms := again.stakes_ms.get(advice["pattern"])) is None:
        return verdict("inconclusive", again.obstacle)
    slack_ms = tolerance * advice["step_ms"]
    found = f"The raw traces have {stake_ms:,.2f} ms at stake"
    if abs(stake_ms - advice["stake_ms"]) > slack_ms:
        return verdict("refuted", f"{found}, not {advice['stake_ms']:,.2f} ms.")
    if advice["saving_ms"] > stake_ms + slack_ms:
        return verdict("refuted", f"{found}, which is less than the saving.")
    return verdict("verified", f"{found}.")
