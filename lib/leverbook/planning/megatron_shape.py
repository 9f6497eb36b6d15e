"""The shape of the model that Megatron's or Primus' arguments describe."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from leverbook.errors import InputError
from leverbook.planning import mixers
from leverbook.planning.layer_patterns import layer_flags
from leverbook.planning.layer_types import (
    DENSE,
    EXPERTS,
    FULL,
    INDEXED,
    MIXER,
    SLIDING,
    single_blocks,
    unplannable,
    with_layers,
)
from leverbook.planning.megatron import Arguments
from leverbook.planning.shapes import Shape

# Many files name a tokenizer in place of a vocabulary. The first pattern that matches wins.
_VOCABULARIES = {
    r"llama-?4": 202048,
    r"llama-?3": 128256,
    r"llama-?2|mixtral": 32000,
    r"qwen-?3[._]5": 248320,
    r"qwen-?[23]": 151936,
    r"kimi|moonlight": 163840,
    r"deepseek-?v3": 129280,
    r"deepseek-?v2": 102400,
    r"gpt-oss": 201088,
    r"lfm2-": 65536,
    r"gpt2": 50257,
}
_MODEL_TYPES = ("gpt", "mamba", "hybrid", "modeltype.encoder_or_decoder")
# Arguments that, once set, build layers which are not counted here.
_UNMODELLED = (
    *("heterogeneous_layers_config_path", "heterogeneous_layers_config_encoded_json"),
    *("moe_latent_size", "routed_expert_hidden_size", "attn_res_block_size"),
    *("compress_ratios", "enable_hyper_connections", "hybrid_attention_ratio", "hybrid_mlp_ratio"),
)


def read_shape(given: Arguments, warnings: list[str]) -> Shape:
    _refuse_other_models(given)
    pattern = given.get("hybrid_layer_pattern", str) or given.get("hybrid_override_pattern", str)
    # Bars part the pipeline's stages, and a slash begins the layers of multi-token prediction.
    pattern = (pattern or "").partition("/")[0].replace("|", "")
    shape = _plain_shape(given, len(pattern) or given.require("num_layers"), warnings)
    is_mamba = given.get("model_type", str, "").lower() == "mamba"
    if not pattern and given.get("is_hybrid_model", bool):
        raise unplannable(given.source, "hybrid layers without a hybrid_override_pattern")
    mixer: mixers.Mixer | None
    if pattern or is_mamba:
        mixing, mlps = single_blocks(pattern or "M" * shape.layers, given.source)
        mixer = _mamba(given, shape.hidden)
    else:
        mixing, mixer = _token_mixing(given, shape)
        routed = _flags(given, "moe_layer_freq", shape.layers, 1) if shape.experts else []
        mlps = "".join(EXPERTS if flag else DENSE for flag in routed)
    window = re.search(r"\d{1,9}", str(given.get("window_size", Any, "")))
    span = int(window[0]) + 1 if window else 0
    shape = with_layers(shape, mixing, mlps, span, mixer, given.source, warnings)
    if given.get("attention_output_gate", bool):
        attending = 1 - shape.layers_without_attention / shape.layers
        shape = replace(shape, extra_width=round(attending * shape.heads * shape.v_dim))
    if given.get("mtp_num_layers", int):
        warnings.append(f"{given.source}: multi-token prediction is left out of the plan.")
    if (optimizer := given.get("optimizer", str, "adam")).lower() != "adam":
        warnings.append(f"{given.source}: is planned with Adam's state, not that of {optimizer}.")
    return shape.completed(given.source)


def _refuse_other_models(given: Arguments) -> None:
    if (kind := given.get("model_type", str, "gpt")).lower() not in _MODEL_TYPES:
        raise unplannable(given.source, f"the model type '{kind}'")
    spec = str(given.get("spec", Any, ""))
    if spec and not re.search(r"megatron\.core\..*(mamba|hybrid)_stack_spec|^\W*local\W*$", spec):
        raise unplannable(given.source, f"layers from the spec {spec:.120}")
    for key in _UNMODELLED:
        if str(given.get(key, Any, 0)).lower() not in ("0", "0.0", "false", "[]"):
            raise unplannable(given.source, f"'{key}'")


def _plain_shape(given: Arguments, layers: int, warnings: list[str]) -> Shape:
    hidden = given.require("hidden_size")
    is_gated = given.get("swiglu", bool, False) or given.get("quick_geglu", bool, False)
    is_grouped = given.get("group_query_attention", bool, True)
    usual_ffn = hidden * 8 // 3 // 64 * 64 if is_gated else 4 * hidden
    size = {
        "layers": layers,
        "hidden": hidden,
        "heads": given.require("num_attention_heads"),
        "ffn": given.get("ffn_hidden_size", int, usual_ffn),
        "vocab": given.get("vocab_size", int)
        or given.get("padded_vocab_size", int)
        or _vocab(given, warnings),
        "kv_heads": given.get("num_query_groups", int, 0) if is_grouped else 0,
        "head_dim": given.get("kv_channels", int, 0),
    }
    if given.get("multi_latent_attention", bool):
        size["kv_heads"] = 0
        size["q_rank"] = given.get("q_lora_rank", int, 0)
        size["kv_rank"] = given.require("kv_lora_rank")
        size["head_dim"] = given.get("qk_head_dim", int, 128)
        size["rope_dim"] = given.get("qk_pos_emb_head_dim", int, 64)
        size["v_dim"] = given.get("v_head_dim", int, 128)
    if experts := given.get("num_experts", int) or given.get("num_moe_experts", int):
        size["experts"] = experts
        size["topk"] = given.get("moe_router_topk", int, 2)
        size["moe_ffn"] = given.get("moe_ffn_hidden_size", int, 0)
        size["shared_ffn"] = given.get("moe_shared_expert_intermediate_size", int, 0)
    tied = not given.get("untie_embeddings_and_output_weights", bool, False)
    return Shape(**size, mlp="gated" if is_gated else "plain", tied=tied).completed(given.source)


def _token_mixing(given: Arguments, shape: Shape) -> tuple[str, mixers.Mixer | None]:
    layers, mixer = shape.layers, None
    variant = given.get("experimental_attention_variant", str)
    variant = variant or given.get("linear_attention_type", str)
    replaced, sliding = [False] * layers, [False] * layers
    if variant == "gated_delta_net":
        usual = {"num_key_heads": 16, "key_head_dim": 128, "num_value_heads": 32}
        usual |= {"value_head_dim": 128, "conv_kernel_dim": 4}
        sizes = (given.get(f"linear_{name}", int, size) for name, size in usual.items())
        mixer = mixers.gated_delta_net(shape.hidden, *sizes)
        replaced = _flags(given, "linear_attention_freq", layers, None)
    elif variant not in (None, "dsa"):
        raise unplannable(given.source, f"the attention variant '{variant}'")
    elif given.get("linear_attention_freq", Any):
        raise unplannable(given.source, "linear attention of an unnamed kind")
    elif len(kinds := given.get("lfm_layer_types", list[str], [])) >= layers:
        mixer = mixers.short_convolution(shape.hidden, given.get("conv_L_cache", int, 3))
        replaced = [kind == "conv" for kind in kinds[:layers]]
    if given.get("window_size", Any):
        sliding = _flags(given, "window_attn_skip_freq", layers, layers + 1)
    plain = INDEXED if variant == "dsa" else FULL
    letters = (
        MIXER if is_replaced else SLIDING if slides else plain
        for is_replaced, slides in zip(replaced, sliding, strict=True)
    )
    return "".join(letters), mixer


def _mamba(given: Arguments, hidden: int) -> mixers.Mixer:
    width = max(given.get("mamba_head_dim", int, 64), 1)
    heads = given.get("mamba_num_heads", int, given.get("mamba_expand", int, 2) * hidden // width)
    state, groups = given.get("mamba_state_dim", int, 128), given.get("mamba_num_groups", int, 8)
    return mixers.mamba2(hidden, heads * width, state, groups, heads, kernel=4)


def _flags(given: Arguments, key: str, layers: int, default: int | None) -> list[bool]:
    return layer_flags(str(given.get(key, Any, default)), layers, given.source, key)


def _vocab(given: Arguments, warnings: list[str]) -> int:
    """The model's name comes first: Primus lends one family's type of tokenizer to another."""
    for key in ("tokenizer_model", "tokenizer_type"):
        name = given.get(key, str, "")
        for pattern, size in _VOCABULARIES.items():
            if re.search(pattern, name, re.IGNORECASE):
                warnings.append(
                    f"{given.source}: has no vocab_size, so the {size:,} of {name} is assumed."
                )
                return size
    raise InputError(f"{given.source}: has no 'vocab_size', nor a known tokenizer; add the size.")
