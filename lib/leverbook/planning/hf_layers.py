"""Which layers of a Hugging Face model have attention, a window, a mixer or experts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import cycle, islice
from typing import Any

from leverbook.errors import InputError
from leverbook.planning import mixers
from leverbook.planning.hf_config import Config
from leverbook.planning.layer_types import (
    BOTH,
    CHUNKED,
    DENSE,
    EXPERTS,
    FULL,
    INDEXED,
    MIXER,
    NOTHING,
    SLIDING,
    single_blocks,
    unplannable,
)
from leverbook.planning.shapes import Shape

MIXING_NAMES = {
    **dict.fromkeys(("full_attention", "attention", "global"), FULL),
    **dict.fromkeys(("sliding_attention", "local"), SLIDING),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), INDEXED),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "recurrent"), MIXER),
    "chunked_attention": CHUNKED,
    "hybrid": BOTH,
}
MLP_NAMES = {"dense": DENSE, "sparse": EXPERTS, "moe": EXPERTS}
_BLOCK_NAMES = {"linear_attention": "M", "mamba": "M", "mlp": "-", "moe": "E"}
_BLOCK_NAMES |= {"full_attention": "*", "attention": "*"}
_EVERY_NTH_IS_FULL = (
    *("sliding_window_pattern", "_sliding_window_pattern", "full_attention_interval"),
    *("global_attn_every_n_layers", "global_attention_every_n_layers", "layer_group_size"),
    "no_rope_layer_interval",
)
ONLY_MAMBA = ("mamba", "falcon_mamba", "mamba2")


def block_pattern(c: Config) -> tuple[str, str] | None:
    """Read the layers of Nemotron-H, whose list also gives their number."""
    if c.family != "nemotron_h":
        return None
    names = c.get(list[str], "layers_block_type", "layer_types", default=[])
    pattern = "".join(_BLOCK_NAMES.get(name, "?") for name in names)
    return single_blocks(pattern or c.get(str, "hybrid_override_pattern", default=""), c.source)


def token_mixing(c: Config, layers: int) -> str:
    """Return a letter for each layer, from whichever key the family keeps that in."""

    def full_where(is_full: Callable[[int], Any], other: str = MIXER) -> str:
        return "".join(FULL if is_full(layer) else other for layer in range(layers))

    if c.family in ONLY_MAMBA or c.family == "falcon_h1":
        return (BOTH if c.family == "falcon_h1" else MIXER) * layers
    if c.family == "recurrent_gemma":
        kinds = _letters(c, "block_types", MIXING_NAMES).replace(FULL, SLIDING)
        return _repeated(kinds or MIXER, layers)
    for key in ("layer_types", "layers_block_type", "attention_layers"):
        if c.values.get(key):
            return _one_each(c, key, _letters(c, key, MIXING_NAMES), layers)
    if c.family == "bamba" or c.values.get("full_attn_idxs") is not None:
        listed = c.get(list[int], "attn_layer_indices", "full_attn_idxs", default=[])
        return full_where(lambda layer: layer in listed)
    if period := c.size("attn_layer_period"):
        return full_where(lambda layer: layer % period == c.size("attn_layer_offset"))
    if "full_attn_layers" in (linear := c.get(dict, "linear_attn_config", default={})):
        return full_where(lambda layer: layer + 1 in linear["full_attn_layers"])
    usual = c.defaults.get("usual_token_mixing") or SLIDING
    if c.get(bool, "use_sliding_window") and c.family in ("qwen2", "qwen3"):
        return full_where(lambda layer: layer < c.size("max_window_layers"), SLIDING)
    pattern = c.get(Any, *_EVERY_NTH_IS_FULL)
    if isinstance(pattern, str) and set(pattern) <= {"L", "G"} and pattern:
        return _repeated(pattern.replace("L", SLIDING).replace("G", FULL), layers)
    if pattern and (period := c.size(*_EVERY_NTH_IS_FULL)):
        other = next((kind for kind in usual if kind != FULL), SLIDING)
        return full_where(lambda layer: (layer + 1) % period == 0, other)
    return _repeated(usual, layers)


def mlp_kinds(c: Config, layers: int, has_experts: bool) -> str:
    """Return a letter for each layer's MLP."""
    if c.family in ONLY_MAMBA:
        return NOTHING * layers
    if not has_experts:
        return DENSE * layers
    if c.values.get("mlp_layer_types"):
        return _one_each(c, "mlp_layer_types", _letters(c, "mlp_layer_types", MLP_NAMES), layers)
    if c.values.get("moe_layers") is not None:
        routed = set(c.get(list[int], "moe_layers"))
    elif isinstance(c.values.get("moe_layer_freq"), list):
        routed = {n for n, flag in enumerate(c.get(list[int], "moe_layer_freq")) if flag}
    else:
        first = c.size(
            *("first_k_dense_replace", "moe_layer_start_index"),
            *("num_dense_layers", "num_dense_blocks"),
            default=c.defaults.get("usual_dense_layers", 0),
        )
        last = c.size("moe_layer_end_index", default=-1) % layers
        step = c.size(
            *("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"),
            *("expert_layer_period", "moe_layer_freq"),
        )
        step = 2 if c.family == "longcat_flash" else max(step, 1)
        offset = c.size("expert_layer_offset", default=step - 1)
        routed = {layer for layer in range(max(first, 0), layers) if layer % step == offset}
        routed -= set(c.get(list[int], "mlp_only_layers", default=[]))
        if c.size("moe_layer_end_index", default=-1) < layers:
            routed -= set(range(last + 1, layers))
    return "".join(EXPERTS if layer in routed else DENSE for layer in range(layers))


def read_mixer(c: Config, shape: Shape) -> mixers.Mixer:
    """Size what the family has in place of attention."""
    hidden, size = shape.hidden, c.size
    inner = round(c.get(float, "mamba_expand", "expand") * hidden)
    state = size("mamba_d_state", "ssm_state_size", "state_size")
    kernel = size(
        *("mamba_d_conv", "conv_kernel", "linear_conv_kernel_dim", "short_conv_kernel_size"),
        *("conv_L_cache", "conv1d_width"),
    )
    match c.family:
        case "mamba" | "falcon_mamba" | "jamba":
            rank = size("mamba_dt_rank", "time_step_rank", default=-(-hidden // 16))
            return mixers.mamba(hidden, inner, state, rank, kernel)
        case "mamba2" | "bamba" | "falcon_h1" | "granitemoehybrid" | "nemotron_h":
            heads = size("mamba_n_heads", "mamba_num_heads", "num_heads")
            inner = size("mamba_d_ssm") or heads * size("mamba_head_dim") or inner
            groups = size("mamba_n_groups", "n_groups")
            return mixers.mamba2(hidden, inner, state, groups, heads, kernel)
        case "qwen3_next" | "qwen3_5_text" | "qwen3_5_moe_text" | "olmo_hybrid" | "lara_mini":
            key_heads = size("linear_num_key_heads") or shape.heads
            key_dim = size("linear_key_head_dim") or 3 * hidden // (4 * key_heads)
            value_heads = size("linear_num_value_heads") or shape.heads
            value_dim = size("linear_value_head_dim") or 2 * key_dim
            return mixers.gated_delta_net(
                hidden, key_heads, key_dim, value_heads, value_dim, kernel
            )
        case "kimi_linear":
            section = c.get(dict, "linear_attn_config", default={})
            linear = Config(section, c.source, [])
            heads = linear.size("num_heads") or size("linear_num_heads")
            width = linear.size("head_dim") or size("linear_head_dim")
            return mixers.kimi_delta(hidden, heads, width, kernel, low_rank=True)
        case "bailing_hybrid":
            width = size("linear_head_dim") or size("head_dim")
            return mixers.kimi_delta(hidden, shape.heads, width, kernel, low_rank=False)
        case "minimax":
            return mixers.lightning(hidden, shape.heads, shape.head_dim)
        case "lfm2" | "lfm2_moe" | "lfm3":
            return mixers.short_convolution(hidden, kernel)
        case "recurrent_gemma":
            return mixers.gated_recurrence(hidden, size("lru_width") or hidden, shape.heads, kernel)
    raise unplannable(c.source, f"linear attention or state-space layers of the type '{c.family}'")


def _letters(c: Config, key: str, letters: dict[str, str]) -> str:
    names = c.get(list[str], key, default=[])
    if unknown := [name for name in names if name not in letters]:
        raise unplannable(c.source, f"'{unknown[0]}' in {key}")
    return "".join(letters[name] for name in names)


def _one_each(c: Config, key: str, kinds: str, layers: int) -> str:
    if len(kinds) < layers:
        raise InputError(
            f"{c.source}: {key} lists {len(kinds)} layers, and the model has {layers}; "
            "give an entry for each."
        )
    return kinds[:layers]


def _repeated(kinds: Iterable[str], layers: int) -> str:
    return "".join(islice(cycle(kinds), layers))
