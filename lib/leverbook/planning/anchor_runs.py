"""Read the folders of `run`, `launch` and `optimize` as measured runs."""

from __future__ import annotations

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from leverbook.errors import InputError
from leverbook.hardware import identify_gpu
from leverbook.planning import megatron, megatron_shape
from leverbook.planning.exports import MEGATRON_VARIABLE, PRIMUS_VARIABLE
from leverbook.planning.job import Job
from leverbook.planning.tables import COLUMNS
from leverbook.runs import Run, is_run, read_run

# A script's model is taken for the planned one if their parameter counts are this close.
SAME_MODEL = 0.02
_MAX_RESERVED_MIB = re.compile(r"\| max reserved: (\d+(?:\.\d+)?)")
# Other scripts have a --micro-batch-size too, and train some other model.
_ONLY_MEGATRON = {*megatron.DEGREES.values(), "max_position_embeddings"} - {"micro_batch_size"}
_HALF_PRECISION = {"bfloat16": "bf16", "float16": "fp16"}


def read_run_folders(path: Path, job: Job, warnings: list[str]) -> pd.DataFrame:
    rows, left_out = [], []
    for folder in filter(is_run, [path, *sorted(path.glob("*/")), *sorted(path.glob("*/*/"))]):
        try:
            rows.append(_run_row(read_run(folder), job, warnings) | {"source": str(folder)})
        except InputError as error:
            left_out.append(str(error))
    if not rows:
        raise InputError(
            left_out[0]
            if left_out
            else f"{path}: holds no runs; give a folder of run, launch or optimize."
        )
    if left_out:
        count = "1 run is" if len(left_out) == 1 else f"{len(left_out)} runs are"
        warnings.append(f"{count} left out of the anchors. {left_out[0]}")
    return pd.DataFrame(rows)


def _run_row(run: Run, job: Job, warnings: list[str]) -> dict[str, Any]:
    """Take the layout from Megatron's arguments, the workload's settings, or what the timer saw."""
    is_oom = run.failure is not None and run.failure.cause == "out_of_memory"
    if not is_oom and (run.failure or not run.foms["step_time_s"]):
        raise InputError(f"{run.folder}: has no step time of a completed run; give another.")
    workload = run.manifest.workload
    variables = (workload.env.get(name) or "" for name in (MEGATRON_VARIABLE, PRIMUS_VARIABLE))
    # A shell script's text can hold the flags too.
    values = megatron.flag_values(" ".join([*workload.command, *variables]).split())
    reserved_mib = []
    for log in run.logs:
        with log.open(errors="replace") as lines:
            values |= megatron.printed_values(lines) if log == run.logs[0] else {}
            lines.seek(0)
            reserved_mib += [float(m[1]) for m in map(_MAX_RESERVED_MIB.search, lines) if m]
    given = megatron.Arguments(values, str(run.folder))
    if given.get("micro_batch_size", int) and not _ONLY_MEGATRON.isdisjoint(values):
        row = _megatron_row(given, job)
    elif "mbs" in workload.settings:
        row = job.like({k: v for k, v in workload.settings.items() if k in COLUMNS})
    else:
        row = _data_parallel_row(run, given, job, warnings)
    device = next(iter(run.ranks.gpu_name.dropna()), None)
    if not device and run.source == "step timer":
        warnings.append(f"{run.folder}: saw no GPU, yet is taken as a run on {job.cluster.gpu}.")
    gpu = identify_gpu(device)
    return row | {
        "gpu": gpu.name if gpu else device or job.cluster.gpu,
        "gpus": given.get("world_size", int, workload.settings.get("gpus", run.world_size)),
        "status": "oom" if is_oom else "ok",
        "step_time_s": run.foms["step_time_s"],
        "peak_mem_gb": max(reserved_mib) / 1024 if reserved_mib else None,
    }


def _megatron_row(given: megatron.Arguments, job: Job) -> dict[str, Any]:
    shape = asdict(megatron_shape.read_shape(given, [])) if given.get("num_layers", int) else {}
    if not shape:
        # The flags hold only a layout, which is read against the planned model.
        model = {"num_layers": job.model.shape.layers, "num_experts": job.model.shape.experts}
        given = megatron.Arguments(given.values | model, given.source)
    batch = {
        "precision": megatron.read_precision(given),
        "seq_len": given.get("seq_length", int, job.seq_len),
        "gbs": given.get("global_batch_size", int, job.global_batch),
    }
    layout = asdict(megatron.read_layout(given)) | megatron.read_routing(given)
    return job.like(shape | layout | batch)


def _data_parallel_row(
    run: Run, flags: megatron.Arguments, job: Job, warnings: list[str]
) -> dict[str, Any]:
    """Read a plain PyTorch run of the planned model, on one GPU or under DDP or FSDP."""

    def unreadable(reason: str) -> InputError:
        return InputError(
            f"{run.folder}: has neither Megatron's arguments nor settings named as the axes "
            f"(tp, pp, mbs), and {reason}; put its layout and step time in a table."
        )

    seen, world = run.observed, run.world_size
    facts = next((journal.seen for journal in run.journals if "observed" in journal.seen), {})
    batch, count = facts.get("input_shape") or [], seen.get("parameters")
    if len(batch) != 2 or not count or not run.samples_per_step:
        raise unreadable("no batches of tokens were seen")
    is_fsdp = seen.get("fsdp")
    if world > 1 and (facts.get("replicas") != world or not (seen.get("ddp") or is_fsdp)):
        raise unreadable("it uses more than DDP or FSDP")
    # The first FSDP shows a rank only its own shard.
    counts, planned = [count, count * (world if is_fsdp else 1)], job.model.shape.parameters
    if all(abs(count / planned - 1) > SAME_MODEL for count in counts):
        raise unreadable(f"its model has {count:,} parameters, not the planned {planned:,}")
    precision = _HALF_PRECISION.get(seen.get("autocast") or seen.get("dtype") or "")
    if not precision and not is_fsdp:
        raise unreadable("it does not train in 16 bits")
    row = {"framework": "pytorch", "tp": 1, "pp": 1, "zero": 3 if is_fsdp else 0}
    # Batches that are padded to their longest sequence differ, so the first is no guide.
    timed = run.sample_count
    length = round(timed.tokens / timed.samples) if timed and timed.tokens else batch[1]
    row |= {"mbs": batch[0], "seq_len": length, "gbs": round(run.samples_per_step)}
    row["kernel"] = "torch" if seen.get("attention") == "eager" else "flash2"
    if (checkpoints := flags.get("gradient_checkpointing", bool)) is not None:
        row["recompute"] = "full" if checkpoints else "none"
    if not precision:
        warnings.append(f"{run.folder}: FSDP's mixed precision is assumed to be BF16.")
    return job.like(row | {"precision": precision or "bf16"})
