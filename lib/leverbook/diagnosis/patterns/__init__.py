"""Slow patterns in a trace. A new one is a module with a `find`, and a row in `PATTERNS`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from leverbook.diagnosis.patterns import (
    allocator_churn,
    blocking_sync,
    cold_start,
    exposed_collectives,
    exposed_copy,
    fp32_matmul,
    host_stall,
    inefficient_gemm,
    launch_bound,
    layout_transposes,
    pageable_copy,
    pipeline_bubble,
    profiler_overhead,
    recompilation,
    slow_kernel,
    slow_loader,
    small_collectives,
    straggler,
    tf32_matmul,
    unfused_attention,
    unfused_chain,
    unfused_optimizer,
)
from leverbook.diagnosis.patterns.match import AdviceLimits, Match
from leverbook.traces import ReplayedJob, ReplayedRank


class Pattern(NamedTuple):
    find: Callable[[ReplayedRank, ReplayedJob, AdviceLimits], Match | None]
    # The kind of claim that its time mostly falls under.
    kind: str
    # What it removes: work of the `host`, which the profiler inflates; a fault of the `recording`
    # and not of the job; or anything else.
    side: Literal["host", "recording", "other"] = "other"


# The most specific first: each leaves alone what an earlier one has explained.
PATTERNS = {
    "allocator_churn": Pattern(allocator_churn.find, "host_sync"),
    "recompilation": Pattern(recompilation.find, "host_other"),
    "cold_start": Pattern(cold_start.find, "host_dispatch", "recording"),
    "profiler_overhead": Pattern(profiler_overhead.find, "host_dispatch", "recording"),
    "slow_loader": Pattern(slow_loader.find, "dataloader"),
    "pageable_copy": Pattern(pageable_copy.find, "transfer"),
    "exposed_copy": Pattern(exposed_copy.find, "transfer"),
    "blocking_sync": Pattern(blocking_sync.find, "host_sync"),
    "host_stall": Pattern(host_stall.find, "host_other", "host"),
    "launch_bound": Pattern(launch_bound.find, "host_dispatch", "host"),
    "unfused_optimizer": Pattern(unfused_optimizer.find, "memory_bandwidth"),
    "unfused_attention": Pattern(unfused_attention.find, "memory_bandwidth"),
    "layout_transposes": Pattern(layout_transposes.find, "memory_bandwidth"),
    "fp32_matmul": Pattern(fp32_matmul.find, "compute"),
    "unfused_chain": Pattern(unfused_chain.find, "memory_bandwidth"),
    "inefficient_gemm": Pattern(inefficient_gemm.find, "compute"),
    "tf32_matmul": Pattern(tf32_matmul.find, "compute"),
    "slow_kernel": Pattern(slow_kernel.find, "compute"),
    "straggler": Pattern(straggler.find, "straggler"),
    "pipeline_bubble": Pattern(pipeline_bubble.find, "straggler"),
    "small_collectives": Pattern(small_collectives.find, "communication"),
    "exposed_collectives": Pattern(exposed_collectives.find, "communication"),
}
