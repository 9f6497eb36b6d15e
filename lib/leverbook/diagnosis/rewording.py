"""Claims and advice are worded for a PyTorch job under PyTorch's profiler. Reword them for others.

A remedy that names an API which the job does not use, or a profiler that did not record it, cannot
be followed.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from leverbook.diagnosis.claims import Claim
from leverbook.diagnosis.patterns.match import Match
from leverbook.traces import ReplayedRank, Source

GAPS_KEPT = (
    "The recording has no host calls, so the replay keeps the gaps between kernels as they were. "
    "A host that cannot keep up would make the savings smaller."
)


class _Remedy(NamedTuple):
    # In any framework, then in JAX with a line of code.
    anywhere: str
    in_jax: str = ""
    snippet: str | None = None


_REMEDIES = {
    "allocator_churn": _Remedy(
        "Allocate device memory once and reuse it, or take it from a pool.",
        "Leave `XLA_PYTHON_CLIENT_ALLOCATOR` unset, so that JAX keeps a pool of device memory.",
    ),
    "recompilation": _Remedy(
        "Pad the inputs to a few fixed shapes.",
        "Pad the inputs to a few fixed shapes, and call `jax.jit` once, outside the loop.",
        'jax.config.update("jax_explain_cache_misses", True)  # says what changed',
    ),
    "slow_loader": _Remedy("Prepare batches in parallel, a few ahead of the step that needs them."),
    "pageable_copy": _Remedy(
        "Copy from pinned host memory, asynchronously and on a stream of its own.",
        "Send each batch with `jax.device_put` one step before it is needed.",
    ),
    "exposed_copy": _Remedy(
        "Copy the next batch on a stream of its own while this one computes.",
        "Send each batch with `jax.device_put` one step before it is needed.",
    ),
    "blocking_sync": _Remedy(
        "Keep results on the GPU, and wait for them only every N steps.",
        "Read results only every N steps: `block_until_ready`, `float()`, `np.asarray` and "
        "printing an array all wait for the GPU.",
    ),
    "host_stall": _Remedy(
        "Move that work off the step, or into a thread that runs while the GPU computes.",
        "Keep inputs on the GPUs with `jax.device_put`, already sharded, and wait for a result "
        "only every N steps, so that the host runs ahead.",
    ),
    "launch_bound": _Remedy(
        "Capture the launches in a graph and replay it, or launch fewer and larger kernels.",
        "Put the whole step under one `jax.jit`, and let XLA launch it as a graph.",
        "export XLA_FLAGS=--xla_gpu_enable_command_buffer=FUSION,CUBLAS,CUBLASLT,CUDNN",
    ),
    "unfused_optimizer": _Remedy(
        "Update all parameters in one kernel.",
        "Apply the optimizer's update inside the step's `jax.jit`.",
    ),
    "unfused_attention": _Remedy(
        "Replace the products and the softmax with a fused attention kernel.",
        "Use `jax.nn.dot_product_attention` with cuDNN, or Transformer Engine's fused attention.",
    ),
    "layout_transposes": _Remedy("Keep the tensors around convolutions channels-last (NHWC)."),
    "fp32_matmul": _Remedy(
        "Compute the products in 16 bits, or in TF32. Check that accuracy holds.",
        "Give the layers `dtype=jnp.bfloat16`. Check that accuracy holds.",
    ),
    "tf32_matmul": _Remedy(
        "Compute the products in bf16. Check that accuracy holds.",
        "Give the layers `dtype=jnp.bfloat16`. Check that accuracy holds.",
    ),
    "unfused_chain": _Remedy(
        "Fuse each chain into one kernel.",
        "Put these ops under one `jax.jit`, so that XLA fuses them.",
    ),
    "inefficient_gemm": _Remedy(
        "Pad the sizes to multiples of 64, or let the BLAS library tune each shape.",
        "Pad the sizes to multiples of 64, or try the BLAS library in place of XLA's own kernels.",
        "export XLA_FLAGS=--xla_gpu_enable_triton_gemm=false",
    ),
    "slow_kernel": _Remedy("Try another library's kernel for these shapes, or let it autotune."),
    "pipeline_bubble": _Remedy("Use more micro-batches, or an interleaved schedule."),
    "small_collectives": _Remedy(
        "Flatten the small tensors into one, and reduce that.",
        "Let XLA combine them into larger ones.",
        "export XLA_FLAGS=--xla_gpu_all_reduce_combine_threshold_bytes=268435456",
    ),
    "exposed_collectives": _Remedy(
        "Compute while they run, send 16 bits, or do more work between them.",
        "Let XLA schedule compute beside them, or do more work between them.",
        "export XLA_FLAGS=--xla_gpu_enable_latency_hiding_scheduler=true",
    ),
}
# The pattern whose remedy also answers each kind of claim.
_PATTERN_OF = {
    "dataloader": "slow_loader",
    "host_sync": "blocking_sync",
    "host_dispatch": "launch_bound",
    "host_other": "host_stall",
    "transfer": "exposed_copy",
    "communication": "exposed_collectives",
    "compute": "slow_kernel",
    "memory_bandwidth": "unfused_chain",
}
_START_LATER = {
    "rocprofv3": "rocprofv3 --runtime-trace --collection-period 30:5:1 -- COMMAND",
    "Nsight Systems": "nsys profile --trace=cuda,nvtx --delay=30 COMMAND",
}
_ABOUT_STACKS = re.compile(r" [^.]*with_stack=[^.]*\.")


def reworded_match(match: Match, pattern: str, rank: ReplayedRank) -> Match:
    """Return a pattern's match with a change that this job can make."""
    source = rank.trace.source
    if source.profiler == "PyTorch":
        is_too_old = rank.is_before_pytorch_2 and "compile" in f"{match.change} {match.snippet}"
        note = " Compiling needs PyTorch 2, and this trace is from PyTorch 1." * is_too_old
        return replace(match, change=match.change + note)
    match = replace(match, change=_ABOUT_STACKS.sub("", match.change))
    if "launches" in source.lacks:
        match.finding += f" {GAPS_KEPT}"
    if pattern == "cold_start":
        match.snippet = _START_LATER.get(source.profiler)
    elif pattern == "profiler_overhead":
        match.change = "Record without a range for each op. The job needs no change."
        match.snippet = None
    elif source.framework != "PyTorch" and pattern in _REMEDIES:
        match.change, match.snippet = _remedy(pattern, source)
        match.finding, match.levers = match.finding.replace("`torch.compile`", "XLA"), ()
    return match


def reworded_claim(claim: Claim, source: Source) -> Claim:
    """Return a claim with a next step that this job can take."""
    if source.profiler == "PyTorch":
        return claim
    if remedy := claim.details.get("doubt"):
        return replace(claim, finding="The GPU sits idle.", next_step=remedy)
    next_step = _ABOUT_STACKS.sub("", claim.next_step)
    if source.framework != "PyTorch" and claim.kind in _PATTERN_OF:
        next_step = _remedy(_PATTERN_OF[claim.kind], source)[0]
    return replace(claim, next_step=next_step)


def _remedy(pattern: str, source: Source) -> tuple[str, str | None]:
    remedy = _REMEDIES[pattern]
    if source.framework == "JAX" and remedy.in_jax:
        return remedy.in_jax, remedy.snippet
    return remedy.anywhere, None
