"""`torch.compile` compiles again in steps that should be steady. The first time is a cold start."""

from __future__ import annotations

from leverbook.diagnosis.patterns.cold_start import COMPILING
from leverbook.diagnosis.patterns.match import AdviceLimits, Match, Stake, a_step, without_host_time
from leverbook.traces import ReplayedJob, ReplayedRank


def find(rank: ReplayedRank, job: ReplayedJob, limits: AdviceLimits) -> Match | None:
    compiling = (rank.notes(COMPILING) | rank.ops(COMPILING)) & rank.host_window
    steps = rank.steps_with(compiling.start)
    if rank.steps < 2 or not (steps >= rank.steps / 2).any():
        return None
    return Match(
        "Stop recompiling",
        f"`torch.compile` compiles again in {len(steps)} of {rank.steps} steps, which takes "
        f"{a_step(rank, compiling.total)}.",
        "See which guard fails with `TORCH_LOGS=recompiles`. If a size varies, pad it or mark it "
        "as dynamic.",
        Stake(inside=COMPILING),
        without_host_time(rank, compiling, 0.7, 1.0, 1.0),
        "torch._dynamo.mark_dynamic(batch, 1)",
        where=rank.place_during(compiling),
        explains_host=compiling,
    )
