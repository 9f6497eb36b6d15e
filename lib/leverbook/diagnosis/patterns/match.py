"""What a pattern reports of one rank, and the thresholds that patterns share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from leverbook.diagnosis.wording import ms
from leverbook.traces import Change, Intervals, ReplayedRank

_LONGEST_NAME = 60


@dataclass(frozen=True)
class AdviceLimits:
    """The thresholds that decide which advice is given. Shares are fractions of a step."""

    # Advice must have this much time at stake, and save this much in the replay.
    min_stake_share: float = 0.03
    min_saving_share: float = 0.01
    # A kernel is slow below this part of its attainable roofline.
    slow_below: float = 0.6
    # Host work between two launches is a stall from this length, and no longer launch overhead.
    stall_ms: float = 1.0
    # Collectives are small below this size, and too many from this count a step.
    small_collective_mib: float = 2.0
    many_collectives: int = 16
    # The profiler distorts a trace in which ops that only touch metadata take this long.
    slow_metadata_us: float = 5.0
    # A batch from a worker takes up to this long to hand over. Longer waits are for the worker.
    handover_ms: float = 2.0


@dataclass(frozen=True)
class Stake:
    """The time in a pattern, put so that the recheck can measure it again: a union of parts."""

    # Kinds of claim.
    kinds: tuple[str, ...] = ()
    # Idle time inside the ops, calls and annotations whose names hold a match of this.
    inside: str | None = None
    # These tasks' kernels, with all others of the same name, op and sizes.
    kernels: np.ndarray | None = None


@dataclass
class Match:
    title: str
    finding: str
    change: str
    stake: Stake
    # The change at its least, its expected and its most.
    edits: Sequence[Change]
    snippet: str | None = None
    levers: Sequence[str] = ()
    # The kernels or calls that the advice is about. They name its ops and its place.
    tasks: np.ndarray | None = None
    ops: Sequence[str] = ()
    where: str | None = None
    # What later patterns must leave alone.
    explains: np.ndarray | None = None
    explains_host: Intervals | None = None
    # A tighter ceiling on the saving than the stake, over the whole window.
    at_most_ns: float = np.inf
    # The saving should be alike in every step, so one stray step must not raise it.
    is_steady: bool = False
    rank: int | None = None
    # True where this sets the pace whatever else is changed, as workers that cannot keep up do.
    sets_pace: bool = False


def shortened(tasks: np.ndarray, *kept: float | np.ndarray) -> list[Change]:
    """Return an edit for each part of their length that the tasks may keep."""
    return [Change(kept=np.where(tasks, np.minimum(part, 1), 1.0)) for part in kept]


def without_host_time(rank: ReplayedRank, time: Intervals, *saved: float) -> list[Change]:
    """Return an edit for each part of some host time that may be saved."""
    in_gaps = rank.graph.host_time_in(time)
    inline = rank.is_compute & rank.graph.blocks & rank.issued_in(time)
    return [Change(np.where(inline, 1 - part, 1.0), in_gaps * part) for part in saved]


def without_launches(rank: ReplayedRank, tasks: np.ndarray) -> Change:
    """Return the edit that saves the host's ordinary cost of issuing the tasks."""
    gap = rank.graph.gap
    usual_ns = np.quantile(gap[tasks], 0.9) if tasks.any() else 0
    return Change(host_saved_ns=np.where(tasks, np.minimum(gap, usual_ns), 0))


def faster_network(rank: ReplayedRank, tasks: np.ndarray, kept: float) -> Change:
    """Return the edit that shortens the transfers of collectives, and not their waiting."""
    transfer_ns = np.zeros(len(rank.graph))
    transfer_ns[rank.collectives.index] = rank.collectives["transfer_ns"]
    share = np.minimum(transfer_ns / np.maximum(rank.graph.length, 1), 1)
    return Change(kept=1 - tasks * share * (1 - kept))


def a_step(rank: ReplayedRank, total_ns: float) -> str:
    """Write a total over the window as time a step, or as it is where there are no steps."""
    return ms(rank.step_ms(total_ns)) + per_step(rank)


def spent(rank: ReplayedRank, total_ns: float) -> str:
    """As `a_step`, for a sentence that has said "a step" already."""
    return ms(rank.step_ms(total_ns))


def per_step(rank: ReplayedRank) -> str:
    return " a step" if len(rank.graph.window.steps) else ""


def count(rank: ReplayedRank, number: float) -> str:
    """Write a count over the window as a count a step."""
    mean = number / rank.steps
    return f"{mean:,.0f}" if mean >= 0.95 else f"{mean:.1g}"


def counted(rank: ReplayedRank, number: float, one: str, several: str = "") -> str:
    """Write a count with its noun, such as `1 copy a step` or `3 copies a step`."""
    figure = count(rank, number)
    return f"{figure} {one if figure == '1' else several or one + 's'}{per_step(rank)}"


def how_often(rank: ReplayedRank, number: float) -> str:
    figure = count(rank, number)
    return ("once" if figure == "1" else f"{figure} times") + per_step(rank)


def costliest(rank: ReplayedRank, tasks: np.ndarray) -> str:
    """Name the op and shape that take most of the tasks' time, or without an op the kernel."""
    rows = rank.largest(tasks)
    op, shape = rows.groupby(["op", "shape"], sort=False)["ms"].sum().idxmax()
    if "Launch" in op or op.startswith("("):
        return f"`{short_kernel(rows['kernel'].iloc[0])}`"
    sizes = ", ".join(dict.fromkeys(shape.split(", ")[:3]))
    return f"`{short_op(op)}`" + f" of {sizes}" * bool(shape)


def short_kernel(name: str) -> str:
    bare = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return bare if len(bare) <= _LONGEST_NAME else bare[: _LONGEST_NAME - 1] + "…"


def short_op(name: str) -> str:
    return name.removeprefix("aten::")
