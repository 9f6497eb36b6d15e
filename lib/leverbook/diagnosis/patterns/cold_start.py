"""The recording holds start-up work: first launches, library set-up, compiling and autotuning.

Not a gap that comes back in every step. The job gets no faster; the recording gets truer.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from leverbook.diagnosis.patterns.match import AdviceLimits, Match, Stake, without_host_time
from leverbook.diagnosis.wording import ms
from leverbook.traces import (
    IDLE_KINDS,
    Change,
    Intervals,
    ReplayedJob,
    ReplayedRank,
    Task,
    bounds,
    named,
)

COMPILING = r"dynamo_timed|entire_frame_compile|compile_inner|create_aot_dispatcher|backend_compile"
_ORDINARY_WAITS = r"Synchronize|Memcpy|Query|GraphLaunch"
_SLOW_CALL_NS, _SLOW_OP_NS = 1_000_000, 5_000_000
# A first call is cold when it takes this many times as long as the later ones.
_COLD_RATIO = 10


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    trace, graph = rank.trace, rank.graph
    # An algorithm search times its trial kernels, so it syncs inside the convolution.
    is_timing = (graph.kind == Task.SYNC) & rank.called("(Event|Device)Synchronize")
    searches = rank.outer_ops(is_timing, "^aten::(cudnn_|miopen_)?convolution(_backward)?$")
    slow = pd.concat([_slow_calls(rank), _slow_first_ops(rank)])
    compiling = rank.notes(COMPILING) | rank.ops(COMPILING)
    cold = (Intervals.of(slow) | searches | compiling) & rank.host_window
    cold -= rank.explained_host
    if not cold.total or (rank.steps > 1 and rank.steps_with(cold.start).max() >= rank.steps / 2):
        return None
    # Long gaps among the first calls are set-up too, whatever the host is in.
    idle = rank.idle
    early = (idle.end - idle.start >= _SLOW_OP_NS) & (idle.start < cold.end[-1])
    if cold.total >= limits.min_stake_share * rank.window.total:
        cold |= Intervals(idle.start[early], idle.end[early]) - rank.loader
    trials = rank.issued_in(searches)
    skipped = Change(np.where(trials, 0.1, 1.0), dropped=rank.issued_in(cold))
    spent = (slow["end_ns"] - slow["start_ns"]).groupby(slow["name"].astype(str)).sum()
    # An op is slow for the call inside it, and the call says more.
    in_calls = spent[~spent.index.str.startswith("aten::")]
    names = (in_calls.nlargest(3) if len(in_calls) else spent.nlargest(1)).index.tolist()
    causes = ["compiling"] * bool(compiling.total) + ["autotuning"] * bool(searches.total)
    causes += [f"`{name}`" for name in names]
    return Match(
        "Record again, after a warm-up",
        f"{ms((cold & (idle | rank.spans(trials))).total / 1e6)} of the recording is start-up work "
        f"that does not recur ({', '.join(causes)}), so it says little about a running job.",
        "Let a few steps run before the profiler starts. The job itself needs no change.",
        Stake(IDLE_KINDS, kernels=trials) if rank.has_gpu else Stake(("compute", "host_other")),
        [edit + skipped for edit in without_host_time(rank, cold, 0.85, 1.0, 1.0)],
        "torch.profiler.profile(schedule=torch.profiler.schedule(wait=5, warmup=2, active=5))",
        ops=names,
        where=rank.place_during(cold) if len(trace.frames) else None,
        explains=trials
        | (graph.issue < cold.end[-1]) & np.isin(graph.kind, [Task.TRANSFER, Task.SYNC]),
        explains_host=cold,
    )


def _slow_calls(rank: ReplayedRank) -> pd.DataFrame:
    """Return the runtime calls that hold up an idle GPU; of launches, only a kernel's first."""
    calls, gpu = rank.trace.calls, rank.trace.gpu
    start, end = bounds(calls)
    slow = (end - start >= _SLOW_CALL_NS) & ~named(calls, _ORDINARY_WAITS)
    slow[slow] = rank.idle.within(start[slow], end[slow]) >= _SLOW_CALL_NS
    slow &= rank.explained_host.within(start, end) == 0
    launch = gpu["launch"].to_numpy()
    slow[launch[gpu["name"].duplicated().to_numpy() & (launch >= 0)]] = False
    return calls.loc[slow, ["name", "start_ns", "end_ns"]]


def _slow_first_ops(rank: ReplayedRank) -> pd.DataFrame:
    """Return the first calls of ops that later, with the same inputs, are far quicker."""
    ops = rank.trace.ops
    start, end = bounds(ops)
    codes = ops["name"].array.codes.astype(np.int64) * 2**32 + ops["inputs"].to_numpy()
    long = np.flatnonzero((end - start >= _SLOW_OP_NS) & named(ops, "^aten::(?!.*(item|scalar))"))
    long = long[rank.idle.within(start[long], end[long]) >= _SLOW_OP_NS]
    long = long[rank.loader.within(start[long], end[long]) == 0]
    long = long[rank.explained_host.within(start[long], end[long]) == 0]
    cold = []
    for code in np.unique(codes[long]):
        rows = np.flatnonzero(codes == code)
        first, *later = rows[np.argsort(start[rows])]
        if (
            later
            and first in long
            and (end - start)[first] > _COLD_RATIO * (end - start)[later].max()
        ):
            cold.append(first)
    return ops.iloc[cold][["name", "start_ns", "end_ns"]]
