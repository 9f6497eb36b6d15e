"""What to say, and what to try, for each kind of claim."""

from __future__ import annotations

from collections.abc import Mapping

import pandas as pd

from leverbook.telemetry import listing
from leverbook.traces import Recording, Straggler, lateness_table

BUBBLES = (
    "Pipeline stages wait while the pipeline fills and drains; none is slower than the others.",
    "Use more micro-batches, or an interleaved schedule.",
)
_DOING = {
    "compute": "computing",
    "transfer": "copying",
    "dataloader": "waiting for its data loader",
    "host_sync": "in blocking syncs",
    "host_dispatch": "inside ops and launches",
    "host_other": "in other host work",
}


def ms(value: float) -> str:
    """Write a time with about three significant digits."""
    if value >= 10_000:
        return f"{value / 1e3:,.1f} s"
    if 0 < value < 0.1:
        return f"{value * 1e3:.2g} µs"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} ms"


def idle(
    kind: str, rows: pd.DataFrame, launches: Mapping[str, float], has_gpu: bool
) -> tuple[str, str]:
    """Return the finding and the next step, given the idle time of one kind by op and frame."""
    op, frame = (_largest(rows, column) for column in ("op", "frame"))
    at = f" at {frame}" if frame else ""
    if kind == "dataloader":
        waits = "The GPU sits idle while the host waits" if has_gpu else "The training loop waits"
        if "SingleProcess" in op:
            return (
                f"{waits} for the next batch, which it loads itself{at}.",
                "Load in the background: give the DataLoader num_workers=4 or more and "
                f"persistent_workers=True{', with pin_memory=True' if has_gpu else ''}.",
            )
        if "MultiProcessing" not in op:
            return (
                f"{waits} for the next batch{at}.",
                "Prepare batches in the background, a few ahead of the step that needs them.",
            )
        return (
            f"{waits} for its loader workers to deliver a batch.",
            "Raise num_workers and prefetch_factor if cores are free; otherwise cache or "
            "simplify the work done on each sample, or move the data to local storage.",
        )
    if kind == "host_sync":
        return (
            f"Blocking calls drain the GPU's queue, most of all {op or 'a sync'}{at}.",
            "Keep values on the GPU and read them every N steps (.item(), .cpu() and printing a "
            "tensor all block); copy from pinned memory with non_blocking=True.",
        )
    if kind == "host_dispatch":
        return _dispatch(op, launches)
    place = (
        f", most of all {f'in {op}' if op else ''}{at}".replace("all  at", "all at")
        if op or frame
        else ""
    )
    subject = "The GPU sits idle while the host runs" if has_gpu else "The loop spends time in"
    return (
        f"{subject} code outside any op{place}.",
        "Move logging, checkpoints and other Python work off the step."
        + " Record again with with_stack=True to see the line."
        * (rows["frame"] == "").all().item(),
    )


def _largest(rows: pd.DataFrame, column: str) -> str:
    """Return the name with most time, unless the nameless have more."""
    if column == "frame" and len(rows):
        rows = rows[rows["op"] == _largest(rows, "op")]
    return rows.groupby(column)["ms"].sum().idxmax() if len(rows) else ""


def _dispatch(op: str, launches: Mapping[str, float]) -> tuple[str, str]:
    finding = f"The GPU waits while the host is inside ops and launches, most of all {op}."
    if (short := launches.get("short_share", 0)) >= 0.5:
        finding += f" {short:.0%} of the kernels last under 10 µs."
    return finding, (
        "Give each launch more work: a larger batch, torch.compile, a fused optimizer, or graph "
        'capture (mode="reduce-overhead"). If one call stands out, profile after a warm-up.'
    )


def transfer(copy: str) -> str:
    if "DtoD" in copy:
        return (
            "Look for needless clone() and contiguous() calls; under DDP, set "
            "gradient_as_bucket_view=True."
        )
    return (
        "Copy from pinned memory with non_blocking=True, on a stream of its own, "
        "one batch ahead of the step that needs it."
    )


def communication(collective: str, is_alone: bool, has_gpu: bool) -> str:
    remedy = {
        "all_reduce": "Raise the batch size or accumulate gradients under no_sync(), reduce in "
        "bf16, and tune DDP's bucket_cap_mb.",
        "all_gather": "Prefetch parameters, keep them after the forward pass, or shard within "
        "a node only.",
        "reduce_scatter": "Reduce in bf16, accumulate gradients, or shard within a node only.",
        "all_to_all": "Keep the group within a node, and overlap the exchange with compute.",
        "broadcast": "Under DDP, set broadcast_buffers=False if the buffers need not agree.",
        "send_recv": "Use more micro-batches or an interleaved pipeline schedule.",
    }.get(collective, "Raise the work done between collectives, or overlap them with compute.")
    if is_alone:
        return f"{remedy} Some of this may be waiting for a late rank: analyze all ranks to see."
    if not has_gpu:
        return f"{remedy} Leave each rank a core for gloo's threads."
    return f"{remedy} If the bus bandwidth is low, see which transport NCCL_DEBUG=INFO reports."


def straggler(
    recording: Recording, matched: pd.DataFrame, late: Straggler | None
) -> tuple[str, str, str]:
    """Return a title, the finding and the change, for ranks that wait for each other."""
    if late is None:
        finding = "Ranks wait for each other in collectives, but none is late step after step."
        if max(len(summary.steps) for summary in recording.judged) < 2:
            latest = lateness_table(recording, matched).iloc[0]
            finding = (
                f"Rank {latest['rank']} is late most, and causes {latest['blame']:.0%} of the "
                "waiting. In a single step it may only have started late: record several to tell."
            )
        return (
            "Even out the ranks' work",
            finding,
            "Give every rank the same work in each step (sort or pack samples by size), "
            "and bind each to its own cores.",
        )
    who = f"Rank {late.rank}" + (f" on {late.host}" if late.host else "")
    steps = recording.rank(late.rank).steps
    period = " a step" * bool(len(steps)) + " on average" * bool(late.only_in_steps)
    excess = f"spends {ms(late.extra_ms)}{period} more than the others {_DOING[late.kind]}"
    excess += f" ({late.place})." if late.place else "."
    if late.is_stage:
        return _slow_stage(late, who, excess)
    if late.whole_host:
        who = f"Host {late.host}, and rank {late.rank} most,"
    when = f" in steps {listing(list(map(str, late.only_in_steps)), 6)}" * bool(late.only_in_steps)
    charge = f"{who} is late{when}: it causes {late.blame:.0%} of the waiting, and"
    if late.late_with:
        names = listing([str(rank) for rank in sorted((late.rank, *late.late_with))], 8)
        charge = f"Ranks {names} are late{when}: they cause {late.blame:.0%} of the waiting. {who}"
    if late.twins:
        charge = f"{who} is slower than the other ranks of its pipeline stage: it"
    change = _for_a_late_rank(late.kind)
    if len(steps) < 2:
        change = f"Record several steps first: in one, a rank may only have started late. {change}"
    subject = f"host {late.host}" if late.whole_host else f"rank {late.rank}"
    return f"Stop {subject} from holding up the others", f"{charge} {excess}", change


def _slow_stage(late: Straggler, who: str, excess: str) -> tuple[str, str, str]:
    title = "Rebalance the pipeline's stages"
    finding = f"{who} is in the pipeline's slow stage: it {excess} The other stages wait for it."
    change = (
        "Move layers from that stage to the others; the last one also computes the loss. In "
        "Megatron-LM, set `--decoder-last-pipeline-num-layers` or its `first` twin."
        if late.kind == "compute"
        else _for_a_late_rank(late.kind)
    )
    if late.is_uneven:
        title = "Even out the ranks' work, and rebalance the stages"
        finding += " The stage's ranks also have unequal work in each step."
        change = f"Pack sequences so that all micro-batches cost the same. {change}"
    return title, finding, change


def _for_a_late_rank(doing: str) -> str:
    if doing in ("compute", "transfer"):
        return (
            "Check that its batches are no larger than the others'; if they are not, test its "
            "GPU with `leverbook fingerprint --health`."
        )
    if doing == "dataloader":
        return "Check its shard of the data, its host's storage and the cores its loader can use."
    return (
        "Move work that only this rank does (logging, checkpoints) off the step, "
        "and check its CPU binding."
    )


def roofline(side: str, family: str, dtype: str) -> str:
    if side == "memory_bandwidth":
        return (
            "Fuse these ops with torch.compile, keep their inputs contiguous, "
            "and use a larger batch if they are small."
        )
    if dtype == "fp32":
        return "Use bf16 autocast, or allow TF32 on NVIDIA, if the model's accuracy permits."
    return {
        "gemm": "Tune the products (PYTORCH_TUNABLEOP_ENABLED=1, or torch.compile with "
        '"max-autotune"), and pad their sizes to multiples of 64.',
        "convolution": "Set torch.backends.cudnn.benchmark=True and try the channels_last layout.",
        "attention": "Try another attention back end, and a head size of 64 or 128.",
    }.get(family, "Tune this kernel for these shapes, or try another library's.")
