"""Write layouts as Megatron flags, Primus overrides and a catalog of levers."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from leverbook.files import write_json, write_text
from leverbook.planning.job import Job
from leverbook.planning.layouts import SPLIT_SCHEDULES, V_SCHEDULES, chunk_layers
from leverbook.planning.megatron import DEGREES, PRIMUS_SCHEDULES, by_stage

MEGATRON_VARIABLE, PRIMUS_VARIABLE = "MEGATRON_FLAGS", "PRIMUS_OVERRIDES"
CONFIG_VARIABLE, EXPERIMENT_VARIABLE = "PRIMUS_CONFIG", "PRIMUS_EXPERIMENT"
# Primus asserts this from an ep of 16, and its MoE experiments ask for 64 or 80.
MAX_DEEPEP_COMPUTE_UNITS = 32
# An experiment's other ways to split or to schedule a pipeline, which would clash with ours or win.
_RIVAL_SETTINGS = {
    "num_layers_per_virtual_pipeline_stage": None,
    "virtual_pipeline_model_parallel_size": None,
    "account_for_embedding_in_pipeline_split": False,
    "account_for_loss_in_pipeline_split": False,
    "patch_zero_bubble": False,
}
_UNEVEN_V = (
    "# Primus numbers the layers of an uneven V as if interleaved, "
    "so its checkpoints suit no other layout.\n"
)


def megatron_flags(job: Job, row: pd.Series) -> list[str] | None:
    """Return the words of a command line, or None where Megatron-LM lacks the layout."""
    if row.schedule in SPLIT_SCHEDULES or not _is_runnable(row):
        return None
    arguments = _arguments(job, row) | {"fp8_format": "hybrid" if row.precision == "fp8" else None}
    words = (
        []
        if arguments.pop("gradient_accumulation_fusion")
        else ["--no-gradient-accumulation-fusion"]
    )
    for name, value in arguments.items():
        if value:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words


def primus_overrides(job: Job, row: pd.Series) -> dict[str, Any] | None:
    """Return every setting of the layout, so that none of an earlier one is left in force."""
    if not _is_runnable(row):
        return None
    arguments = _arguments(job, row) | {"fp8": "hybrid" if row.precision == "fp8" else None}
    arguments |= _RIVAL_SETTINGS
    arguments["patch_primus_pipeline"] = row.schedule in PRIMUS_SCHEDULES
    if row.schedule in PRIMUS_SCHEDULES:
        arguments["pp_algorithm"] = PRIMUS_SCHEDULES[row.schedule]
    if arguments.get("moe_enable_deepep"):
        arguments |= {"enable_primus_turbo": True, "use_turbo_deepep": True}
        arguments["moe_shared_expert_overlap"] = False
        arguments["turbo_deepep_num_cu"] = MAX_DEEPEP_COMPUTE_UNITS
    return arguments


def write_exports(job: Job, layouts: pd.DataFrame, folder: Path) -> dict[str, str]:
    """Write the files for layouts from `Search.simulate`, and return their texts by name."""
    flags, overrides, levers = [], [], []
    for earlier in folder.glob("primus/layout_*.yaml"):
        earlier.unlink()
    for number, (_, row) in enumerate(layouts.iterrows(), 1):
        words, settings = megatron_flags(job, row), primus_overrides(job, row)
        title = f"# {number}. {row.layout}\n"
        title += "".join(
            f"# Run with {name}={value}\n" for name, value in required_variables(row).items()
        )
        flags.append(
            title + (shlex.join(words) if words else "# Megatron-LM does not have this.") + "\n"
        )
        if settings:
            if row.schedule in V_SCHEDULES and settings["pipeline_model_parallel_layout"]:
                title += _UNEVEN_V
            overrides.append(title + yaml.safe_dump({"overrides": settings}, sort_keys=False))
            experiment = folder / "primus" / f"layout_{number}.yaml"
            write_text(experiment, title + _experiment(job, settings))
            levers.append(_lever(number, row, words, settings, experiment))
    texts = {
        "megatron.txt": "\n".join(flags),
        "primus.yaml": "---\n".join(overrides),
        "levers.yaml": yaml.safe_dump(
            {"format": 1, "levers": levers}, sort_keys=False, allow_unicode=True, width=10**6
        ),
    }
    for name, text in texts.items():
        write_text(folder / name, text)
    write_json(
        folder / "model.json", {"format": 1, **asdict(job.model.shape), "seq_len": job.seq_len}
    )
    return texts


def _experiment(job: Job, settings: dict[str, Any]) -> str:
    """Lay a layout over the user's experiment. Unlike a command line, a file can unset a key."""
    default = f":{job.model.experiment}" if job.model.experiment else ""
    content = {
        "extends": [f"${{{EXPERIMENT_VARIABLE}{default}}}"],
        "modules": {"pre_trainer": {"overrides": settings}},
    }
    return yaml.safe_dump(content, sort_keys=False, width=10**6)


def _is_runnable(row: pd.Series) -> bool:
    """A pin or an adviser can reach choices that only other frameworks have."""
    return (
        row.zero != 2
        and row.schedule != "zb2p"
        and row.recompute not in ("selective_op", "norm+act")
    )


def required_variables(row: pd.Series) -> dict[str, str]:
    """Megatron wants several hardware queues for FSDP, and otherwise one for tp and cp."""
    return {"CUDA_DEVICE_MAX_CONNECTIONS": "8" if row.zero == 3 else "1"}


def _lever(
    number: int, row: pd.Series, words: list[str] | None, settings: dict[str, Any], experiment: Path
) -> dict[str, Any]:
    # No word has a space or a wildcard, so a script can expand the variables unquoted.
    # Primus would read "None" as text, and its launcher's `eval` a bare "|" as a pipe.
    pairs = [f"{name}={value}" for name, value in settings.items() if value is not None]
    return {
        "id": f"layout_{number}",
        "about": f"{row.layout}; projected at {row.step_time_s:.3g} s a step.",
        # Megatron-LM stops at the unknown flag, rather than measure another layout in its name.
        "env": {
            MEGATRON_VARIABLE: " ".join(words or ["--needs-primus"]),
            PRIMUS_VARIABLE: " ".join(pairs).replace("|", "\\|"),
            CONFIG_VARIABLE: str(experiment.absolute()),
            **required_variables(row),
        },
        "helps": ["communication", "compute"],
        "risk": "medium",
        "source": "leverbook plan",
    }


def _arguments(job: Job, row: pd.Series) -> dict[str, Any]:
    row = row.to_dict()
    overlaps = row["zero"] < 3 and row["schedule"] not in SPLIT_SCHEDULES
    # PyTorch's FSDP takes neither experts in parallel nor a tied head; Megatron's own does.
    own_fsdp = row["zero"] == 3 and (row["ep"] > 1 or row["tied"] == 1)
    torch_fsdp = row["zero"] == 3 and not own_fsdp
    arguments = {name: row[axis] for axis, name in DEGREES.items()} | {
        "global_batch_size": row["gbs"],
        "seq_length": row["seq_len"],
        "sequence_parallel": bool(row["sp"]),
        **_pipeline(row),
        **_recompute(row["recompute"]),
        "use_distributed_optimizer": row["zero"] == 1 or own_fsdp,
        "use_torch_fsdp2": torch_fsdp,
        "use_megatron_fsdp": own_fsdp,
        "overlap_grad_reduce": overlaps,
        "overlap_param_gather": overlaps and row["zero"] == 1,
        "gradient_accumulation_fusion": not torch_fsdp,
        "cross_entropy_loss_fusion": bool(row["fused_loss"]),
    }
    if row["fused_loss"]:
        # Megatron 0.18.2 and later refuse Transformer Engine's kernel, unless that is very recent.
        arguments["cross_entropy_fusion_impl"] = "native"
    if row["zero"] == 3:
        arguments["ckpt_format"] = "fsdp_dtensor" if own_fsdp else "torch_dist"
    if own_fsdp:
        arguments["data_parallel_sharding_strategy"] = "optim_grads_params"
    if row["experts"]:
        spans_nodes = row["ep"] > job.cluster.gpus_per_node
        arguments |= {
            "expert_tensor_parallel_size": 1,
            "moe_grouped_gemm": True,
            "moe_token_dispatcher_type": "flex" if spans_nodes else "alltoall",
            "moe_enable_deepep": spans_nodes,
        }
        if spans_nodes:
            arguments["moe_router_dtype"] = "fp32"
    return arguments


def _pipeline(row: dict[str, Any]) -> dict[str, Any]:
    """Split the layers. Megatron has several ways to say how, and refuses any two together.

    The layout string is the last resort, because a shell can take its bars for pipes.
    """
    sizes = chunk_layers(
        row["layers"], row["pp"] * row["vpp"], row["first_layers"], row["last_layers"]
    )
    sizes = tuple(by_stage(sizes, row["schedule"]))
    virtual = row["vpp"] if row["vpp"] > 1 else None
    arguments: dict[str, Any] = {
        "num_virtual_stages_per_pipeline_rank": None,
        "decoder_first_pipeline_num_layers": None,
        "decoder_last_pipeline_num_layers": None,
        "pipeline_model_parallel_layout": None,
    }
    if len(set(sizes)) == 1:
        arguments["num_virtual_stages_per_pipeline_rank"] = virtual
    elif not virtual and min(sizes) and len(set(sizes[1:-1])) <= 1:
        arguments["decoder_first_pipeline_num_layers"] = sizes[0]
        arguments["decoder_last_pipeline_num_layers"] = sizes[-1]
    else:
        arguments["pipeline_model_parallel_layout"] = f"E{'|'.join('t' * n for n in sizes)}L"
    return arguments


def _recompute(choice: str) -> dict[str, Any]:
    granularity, _, layers = choice.partition(":")
    is_full = granularity == "full"
    return {
        "recompute_granularity": None if choice == "none" else granularity,
        "recompute_method": ("block" if layers else "uniform") if is_full else None,
        "recompute_num_layers": int(layers or 1) if is_full else None,
    }
