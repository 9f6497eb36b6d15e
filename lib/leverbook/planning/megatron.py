"""Megatron-LM's arguments, as YAML files, Primus experiments, command lines and logs give them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from leverbook.errors import InputError
from leverbook.planning.layer_patterns import layers_by_chunk
from leverbook.planning.layouts import V_SCHEDULES, Layout
from leverbook.schema import convert, read_yaml

PRIMUS_SCHEDULES = {
    "zb1p": "zero-bubble",
    "zbv": "zbv-formatted",
    "v-half": "v-half",
    "v-min": "v-min",
}
DEGREES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "mbs": "micro_batch_size",
}
# Megatron prints its arguments within this many lines of its start.
LOG_HEAD_LINES = 5000
MAX_EXTENDED_FILES = 100
_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-?([^}]*))?\}")
_PRINTED = re.compile(r"(?:^|\s)(\w+) \.{3,} (.*?)(?: \(\w+\))?\s*(?:\x1b\[0m)?$")


@dataclass(frozen=True)
class Arguments:
    values: dict[str, Any]
    source: str

    def get(self, name: str, kind: Any, default: Any = None) -> Any:
        """Variables are filled in only here, so that those of other settings need not be set."""
        value = _filled(self.values.get(name), self.source)
        is_unset = value is None or str(value).lower() in ("", "null", "none")
        return default if is_unset else convert(value, kind, self.source, name)

    def require(self, name: str) -> int:
        if (value := self.get(name, int)) is None:
            raise InputError(f"{self.source}: has no '{name}'; add it, or give another model file.")
        return value


def read_yaml_arguments(path: Path) -> Arguments:
    return Arguments(_read_file(path, (), []), str(path))


def flag_values(words: Iterable[str]) -> dict[str, Any]:
    """Read `--some-name value`, `--switch` and Primus' `some_name=value`."""
    values: dict[str, Any] = {}
    name = None
    for word in words:
        if word.startswith("--") or "=" in word:
            name, equals, value = word.lstrip("-").partition("=")
            name = name.replace("-", "_")
            values[name] = value if equals else True
        elif name and values[name] is True:
            values[name] = word
    return values


def printed_values(lines: Iterable[str]) -> dict[str, Any]:
    """Read the table of arguments at the start of a log."""
    matches = (_PRINTED.search(line[:2000]) for line in islice(lines, LOG_HEAD_LINES))
    return {match[1]: match[2] for match in matches if match}


def read_precision(given: Arguments) -> str:
    for name in ("fp4", "fp8"):
        recipe = given.get(name, Any) or given.get(f"{name}_format", Any)
        if recipe and str(recipe).lower() != "false":
            return name
    return "bf16"


def read_layout(given: Arguments) -> Layout:
    degrees = {axis: given.get(name, int, 1) for axis, name in DEGREES.items()}
    pp, vpp = max(degrees["pp"], 1), given.get("num_virtual_stages_per_pipeline_rank", int, 1)
    vpp = given.get("virtual_pipeline_model_parallel_size", int, vpp)
    if size := given.get("num_layers_per_virtual_pipeline_stage", int):
        counted = (f"account_for_{end}_in_pipeline_split" for end in ("embedding", "loss"))
        layers = given.require("num_layers") + sum(given.get(key, bool, False) for key in counted)
        vpp = layers // pp // size
    ends = [given.get(f"decoder_{end}_pipeline_num_layers", int, 0) for end in ("first", "last")]
    ends = [layers // max(vpp, 1) for layers in ends]
    named = _primus_schedule(given)
    if text := given.get("pipeline_model_parallel_layout", str):
        sizes = layers_by_chunk(text, given.source)
        vpp, sizes = len(sizes) // pp, by_stage(sizes, named)
        ends = [sizes[0], sizes[-1]]
    degrees["ep"] = _expert_shards(given, degrees["tp"], degrees["ep"])
    is_fsdp = given.get("use_torch_fsdp2", bool) or given.get("use_megatron_fsdp", bool)
    choices = {
        "zero": 3 if is_fsdp else int(given.get("use_distributed_optimizer", bool, False)),
        "sp": degrees["tp"] > 1 and given.get("sequence_parallel", bool, False),
        "recompute": _recompute(given),
        "fused_loss": given.get("cross_entropy_loss_fusion", bool, False),
    }
    if pp > 1:
        choices["schedule"] = named or ("interleaved" if vpp > 1 else "1f1b")
        choices |= {"vpp": vpp, "first_layers": ends[0], "last_layers": ends[1]}
    return Layout(**degrees, **choices)


def read_routing(given: Arguments) -> dict[str, Any]:
    """Return how tokens reach their experts, as columns of a table of runs."""
    kind = given.get("moe_token_dispatcher_type", str)
    is_padded = given.get("moe_pad_expert_input_to_capacity", bool)
    is_deepep = kind == "flex" or given.get("use_turbo_deepep", bool)
    return {
        "dispatcher": "deepep" if is_deepep else kind and "alltoall",
        "capacity_factor": given.get("moe_expert_capacity_factor", float, 0) if is_padded else 0,
        "balanced": given.get("moe_router_force_load_balancing", bool, False),
        "ep_overlap": given.get("overlap_moe_expert_parallel_comm", bool, False),
    }


def by_stage(sizes: Sequence[int], schedule: str) -> list[int]:
    """Turn the chunks' order in the model into that of a layout string, or back.

    Megatron deals out the string round robin, and the second half of a V runs the other way.
    """
    half = len(sizes) // 2 if schedule in V_SCHEDULES else len(sizes)
    return [*sizes[:half], *reversed(sizes[half:])]


def _primus_schedule(given: Arguments) -> str:
    """Primus has two sets of schedules; the older one wins where both are on."""
    if given.get("patch_zero_bubble", bool) and given.get("enable_zero_bubble", bool, True):
        if not given.get("zero_bubble_v_schedule", bool):
            return "zb1p"
        memory = given.get("zero_bubble_v_schedule_mem_setup", str)
        return {"half": "v-half", "min": "v-min"}.get(memory, "zbv")
    algorithm = given.get("patch_primus_pipeline", bool) and given.get("pp_algorithm", str)
    named = {theirs: ours for ours, theirs in PRIMUS_SCHEDULES.items()}
    return (named | {"zero-bubble-heuristic": "zb1p"}).get(algorithm, "")


def _expert_shards(given: Arguments, tp: int, ep: int) -> int:
    """Megatron also splits each expert over tp, unless told otherwise.

    The cost model keeps experts whole, so it takes the ep that leaves a GPU as many weights.
    """
    experts = given.get("num_experts", int) or given.get("num_moe_experts", int)
    if not experts or ep < 1 or experts % ep:
        return ep
    return math.gcd(ep * given.get("expert_tensor_parallel_size", int, tp), experts)


def _recompute(given: Arguments) -> str:
    granularity = given.get("recompute_granularity", Literal["full", "selective"], "none")
    if (
        granularity == "full"
        and given.get("recompute_method", Literal["uniform", "block"]) == "block"
    ):
        layers = given.get("recompute_num_layers", int, 0)
        return f"full:{layers}" if layers else "none"
    if granularity == "selective" and "layernorm" in str(given.get("recompute_modules", Any)):
        return "norm+act"
    return "selective" if given.get("recompute_activations", bool) else granularity


def _read_file(path: Path, parents: tuple[Path, ...], read: list[Path]) -> dict[str, Any]:
    read.append(path)
    if len(read) > MAX_EXTENDED_FILES:
        raise InputError(f"{read[0]}: extends over {MAX_EXTENDED_FILES} files; merge some of them.")
    if path.resolve() in parents:
        raise InputError(f"{path}: extends itself, directly or through others; break the circle.")
    parents = (*parents, path.resolve())
    content = convert(read_yaml(path), dict, str(path))
    values: dict[str, Any] = {}
    # Earlier releases of Primus have other words for "extends".
    for key in ("bases", "includes", "extends"):
        for base in convert(content.pop(key, None), list[str], str(path), key):
            values |= _read_file(path.parent / _filled(base, str(path)), parents, read)
    for module in convert(
        content.pop("modules", None), dict[str, dict], str(path), "modules"
    ).values():
        if (framework := module.get("framework", "megatron")) != "megatron":
            raise InputError(
                f"{path}: is an experiment for {framework!s:.40}, and plan reads Megatron's; "
                "give the model's config.json instead."
            )
        for key, folder in (("config", "modules"), ("model", "models")):
            name = _filled(convert(module.get(key), str | None, str(path), key), str(path))
            if file := name and _primus_file(path, name, folder):
                values |= _read_file(file, parents, read)
            elif name and key == "model":
                raise InputError(
                    f"{path}: its model file {name} is not beside it, nor in a Primus checkout "
                    "around it; copy that file, and those that it extends, beside it."
                )
        values |= dict(_flattened(convert(module.get("overrides"), dict, str(path), "overrides")))
    return values | dict(_flattened(content))


def _primus_file(experiment: Path, name: str, folder: str) -> Path | None:
    around = experiment.absolute().parents
    places = [around[0], *(root / "primus" / "configs" / folder / "megatron" for root in around)]
    files = (place / name for place in places if (place / name).is_file())
    return next((file for file in files if not file.samefile(experiment)), None)


def _flattened(content: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Megatron's own files group the arguments in sections, and some spell them as flags."""
    for key, value in content.items():
        if isinstance(value, dict):
            yield from _flattened(value)
        else:
            yield str(key).lstrip("-").replace("-", "_"), value


def _filled(value: Any, source: str) -> Any:
    def variable(match: re.Match[str]) -> str:
        if (text := os.environ.get(match[1], match[2])) is None:
            raise InputError(f"{source}: needs the variable {match[1]}; set it, or give a default.")
        return text

    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value
