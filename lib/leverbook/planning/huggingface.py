"""The shape in a Hugging Face `config.json`."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from leverbook.errors import InputError
from leverbook.planning import families, hf_layers
from leverbook.planning.hf_config import NESTS, Config
from leverbook.planning.layer_types import (
    BOTH,
    CHUNKED,
    FULL,
    INDEXED,
    MIXER,
    NOTHING,
    SLIDING,
    unplannable,
    with_layers,
)
from leverbook.planning.shapes import Shape, attention_weights

# Each figure under the names that model families give it, the usual one first.
KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden": ("hidden_size", "n_embd", "n_embed", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"),
    "vocab": ("vocab_size", "padded_vocab_size"),
    "ffn": ("block_ff_dim", "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "dff"),
    "kv_heads": (
        *("num_kv_heads", "num_key_value_heads", "n_head_kv"),
        *("kv_n_heads", "multi_query_group_num"),
    ),
    "head_dim": ("head_dim", "kv_channels", "attention_head_dim"),
    "experts": ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts"),
    "topk": (
        *("num_experts_per_tok", "experts_per_token", "num_experts_per_token"),
        *("moe_top_k", "moe_topk", "moe_k", "top_k_experts"),
    ),
    "moe_ffn": ("moe_intermediate_size", "expert_ffn_hidden_size", "expert_intermediate_size"),
    "shared_ffn": (
        *("shared_expert_intermediate_size", "shared_intermediate_size"),
        "moe_shared_expert_intermediate_size",
    ),
    "q_rank": ("q_lora_rank",),
    "kv_rank": ("kv_lora_rank",),
    "rope_dim": ("qk_rope_head_dim",),
    "v_dim": ("v_head_dim",),
}
_DENSE_FFN = (
    *("intermediate_size_mlp", "dense_intermediate_size"),
    *("first_dense_intermediate_size", "prefix_dense_intermediate_size"),
)
_SHARED_EXPERTS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_ALWAYS_SHARE = ("llama4_text", "hunyuan_v1_moe")
# In a family that is not known, these keys mean layers that would be counted wrongly.
_OTHER_LAYERS = re.compile(
    r"mamba_.*|ssm_.*|state_size|hybrid_.*|linear_(attn|conv|key|num)_.*|attn_type_list|kda_.*"
    r"|block_(configs|types)|conv_.*|lru_width|.*per_layer.*|hc_.*|index_.*|.*latent.*|.*loop.*"
)
_ENCODER = re.compile(r"bert|ForMaskedLM", re.IGNORECASE)


def is_config(content: dict[str, Any]) -> bool:
    """Megatron's files share `num_layers` with a few families, and Primus' may name a type."""
    if content.keys() & {"extends", "bases", "modules"}:
        return False
    if "num_layers" in content:
        marks = {"architectures", "transformers_version", "num_hidden_layers"}
        has_own_keys = "num_layers" in families.family_defaults().get(
            str(content.get("model_type")), {}
        )
        return has_own_keys or bool(content.keys() & marks)
    return bool(content.keys() & {"model_type", *NESTS, *KEYS["layers"]})


def read_shape(content: dict[str, Any], source: str, warnings: list[str]) -> Shape:
    c = Config(content, source, warnings)
    _check_family(c, warnings)
    blocks = hf_layers.block_pattern(c)
    size = _sizes(c, len(blocks[0]) if blocks else 0)
    tied = c.get(bool, "tie_embedding", "tie_word_embeddings", default=False)
    shape = Shape(**size, mlp="gated" if _is_gated(c) else "plain", tied=tied).completed(source)
    mixing, mlps = blocks or (
        hf_layers.token_mixing(c, shape.layers),
        hf_layers.mlp_kinds(c, shape.layers, shape.experts > 0),
    )
    mixer = hf_layers.read_mixer(c, shape) if {MIXER, BOTH} & set(mixing) else None
    shape = with_layers(shape, mixing, mlps, _window(c, mixing), mixer, source, warnings)
    extra_width = round(_extra_weights(c, shape, mixing) / shape.layers / shape.hidden)
    if extra_width < 0:
        raise unplannable(source, f"layers that are narrower than the rest ({c.family})")
    shape = replace(shape, extra_width=extra_width, lookup_rows=_lookup_rows(c, shape))
    if c.values.get("num_nextn_predict_layers") or c.values.get("mtp_num_hidden_layers"):
        warnings.append(f"{source}: multi-token prediction is left out of the plan.")
    sizes = {key for keys in KEYS.values() for key in keys}
    if taken := [f"{key} {value:,}" for key, value in c.defaulted.items() if key in sizes]:
        warnings.append(f"{source}: takes the defaults of {c.family} for {', '.join(taken)}.")
    return shape.completed(source)


def _check_family(c: Config, warnings: list[str]) -> None:
    if c.family in families.REFUSED:
        raise unplannable(c.source, f"{families.REFUSED[c.family]} ({c.family})")
    switches = ("is_encoder_decoder", "add_cross_attention", "is_moe", "use_cla")
    others = [key for key in switches if c.get(bool, key)]
    if not c.is_known:
        others += [key for key in c.values if _OTHER_LAYERS.fullmatch(key) and c.values[key]]
        names = [c.family, *c.get(list[str], "architectures", default=[])]
        others += filter(_ENCODER.search, names)
    if others:
        raise unplannable(c.source, f"'{others[0]}'" + f" ({c.family})" * bool(c.family))
    if c.is_known or c.family in families.OWN_CODE:
        return
    if not c.has(*KEYS["experts"]):
        # Planned as dense, a mixture of experts would seem many times smaller than it is.
        for key, value in c.values.items():
            if value and re.search(r"expert|(^|_)moe(_|$)", key):
                raise InputError(
                    f"{c.source}: has '{key}', but no count of experts under a known name; "
                    "add num_experts, num_experts_per_tok and moe_intermediate_size."
                )
    warnings.append(
        f"{c.source}: the model type '{c.family or 'not given'}' is not one that has been checked, "
        "so it is read like Llama or Mixtral. Compare the parameter count with the model's own."
    )


def _sizes(c: Config, layers: int) -> dict[str, Any]:
    size = {name: c.size(*keys) for name, keys in KEYS.items()}
    size["layers"] = layers or size["layers"]
    if c.family in hf_layers.ONLY_MAMBA:
        # There are no heads and no MLP, so these only say how far tp can split a layer.
        size |= {"heads": c.size("n_groups", default=8), "head_dim": 1, "ffn": size["hidden"]}
    for name in ("layers", "hidden", "heads", "vocab"):
        # A nested config leaves out whatever equals the default. A whole file never does.
        is_missing = name in ("layers", "hidden") and not c.is_nested and not c.has(*KEYS[name])
        if not size[name] or (is_missing and not (name == "layers" and layers)):
            raise InputError(f"{c.source}: has no '{KEYS[name][0]}'; add it.")
    ratio = c.get(float, "expansion_ratio", "intermediate_multiple_size", default=4)
    size["ffn"] = size["ffn"] or size["moe_ffn"] or round(ratio * size["hidden"])
    if c.is_known:
        size["head_dim"] = size["head_dim"] or size["hidden"] // size["heads"]
    if size["kv_rank"]:
        size |= {"head_dim": c.size("qk_nope_head_dim") or size["head_dim"], "kv_heads": 0}
        if c.family == "minicpm3" and not size["v_dim"]:
            size["v_dim"] = size["hidden"] // size["heads"]
    is_multi_query = c.get(bool, "multi_query", default=None)
    if is_multi_query is not None and not c.get(bool, "new_decoder_architecture"):
        size["kv_heads"] = int(is_multi_query)
    if c.family == "doge" or not c.get(bool, "enable_moe_block", default=True):
        size["experts"] = 0
    if c.family == "jamba" and size["experts"] == 1:
        size["experts"] = 0
    size["moe_ffn"] = size["moe_ffn"] or size["ffn"]
    shared = c.size(*_SHARED_EXPERTS, default=int(c.family in _ALWAYS_SHARE))
    size["shared_ffn"] = size["shared_ffn"] or shared * size["moe_ffn"]
    size["ffn"] = c.size(*_DENSE_FFN) or size["ffn"]
    return size | _own_arithmetic(c, size)


def _own_arithmetic(c: Config, size: dict[str, Any]) -> dict[str, int]:
    """Return the sizes that a family works out in a way of its own."""
    match c.family:
        case "qwen" | "recurrent_gemma":
            # These count the gate and the product's other half together.
            return {"ffn": size["ffn"] // 2}
        case "lfm2" if c.get(bool, "block_auto_adjust_ff_dim"):
            width, multiple = 2 * size["ffn"] // 3, max(c.size("block_multiple_of"), 1)
            if factor := c.get(float, "block_ffn_dim_multiplier"):
                width = -(-int(factor * width) // multiple) * multiple
            return {"ffn": width}
        case "granitemoehybrid" if not size["experts"]:
            return {"ffn": size["shared_ffn"]}
        case "gemma4_text" if size["experts"]:
            return {"shared_ffn": size["ffn"]}
        case "longcat_flash":
            # Its layer is two of the usual kind with experts beside them, some of which do nothing.
            real = size["experts"] / max(size["experts"] + c.size("zero_expert_num"), 1)
            doubled = {"layers": 2 * c.size("num_layers"), "shared_ffn": size["ffn"]}
            return doubled | {"topk": max(round(size["topk"] * real), 1)}
        case "nemotron_h" if latent := c.size("moe_latent_size"):
            # Experts that work on a narrower copy of the token, as narrower experts.
            narrower = round(size["moe_ffn"] * latent / size["hidden"])
            return {"moe_ffn": narrower, "shared_ffn": size["shared_ffn"] + latent}
        case "opt" if c.size("word_embed_proj_dim") not in (0, size["hidden"]):
            raise unplannable(c.source, "embeddings of another width (word_embed_proj_dim)")
    return {}


def _is_gated(c: Config) -> bool:
    if c.is_known or c.family in families.OWN_CODE:
        return c.family not in families.PLAIN_MLP
    activation = c.get(str, "hidden_act", "hidden_activation", "activation_function", default="")
    if not activation:
        return c.has("intermediate_size")
    return re.search("silu|swish|glu", activation, re.IGNORECASE) is not None


def _window(c: Config, mixing: str) -> int:
    if CHUNKED in mixing:
        return c.size("attention_chunk_size")
    window = c.size("sliding_window", "attention_window_size", "window_size")
    return window * c.get(bool, "use_sliding_window", default=True)


def _extra_weights(c: Config, shape: Shape, mixing: str) -> float:
    """Count the weights, over all layers, that a plain layer of this shape does not have."""
    attending = [layer for layer, kind in enumerate(mixing) if kind not in (MIXER, NOTHING)]
    total = 0.0
    for layer in attending:
        own = _attention_of(c, shape, layer, mixing[layer])
        total += attention_weights(own) - attention_weights(shape)
        total += shape.hidden * own.heads * _gate_width(c, own)
        if c.family.startswith("gemma4"):
            total += _gemma4_weights(c, own, layer, mixing[layer])
    kinds = c.get(list[str], "indexer_types", default=[])
    heads, width = c.size("index_n_heads"), c.size("index_head_dim")
    indexers = mixing.count(INDEXED) - kinds.count("shared")
    return total + indexers * (shape.q_rank * heads * width + shape.hidden * (width + heads))


def _attention_of(c: Config, shape: Shape, layer: int, kind: str) -> Shape:
    """Return the shape with one layer's own heads, in the families where layers differ."""
    if c.family == "mimo_v2_flash" and kind == SLIDING:
        return replace(shape, kv_heads=2 * shape.kv_heads)
    if heads := c.get(list[int], "num_attention_heads_per_layer", default=[])[layer : layer + 1]:
        return replace(shape, heads=heads[0])
    if c.values.get("per_layer_config"):
        sections = c.get(dict[str, dict], "per_layer_config")
        section: dict[str, Any] = next(
            (v for k, v in sections.items() if k.zfill(4) == f"{layer:04}"), {}
        )
        own = Config(section, c.source, [])
        width, kv_heads = own.size("head_dim"), own.size("num_key_value_heads")
    elif c.family.startswith("gemma4") and kind == FULL:
        width = c.size("global_head_dim", default=512)
        kv_heads = c.size("num_global_key_value_heads") * c.get(bool, "attention_k_eq_v")
    else:
        return shape
    widths = {"head_dim": width, "v_dim": width} if width else {}
    return replace(shape, kv_heads=kv_heads or shape.kv_heads, **widths)  # type: ignore[arg-type]


def _gate_width(c: Config, shape: Shape) -> int:
    if c.family == "laguna":
        return 1 if c.get(Any, "gating") in (True, "per-head") else shape.v_dim
    if c.family in families.GATED_ATTENTION:
        return shape.v_dim
    return int(c.family in families.GATED_HEADS or c.get(bool, "use_attention_gate"))


def _gemma4_weights(c: Config, shape: Shape, layer: int, kind: str) -> int:
    """Count a layer's own input, and what it saves or adds by sharing keys and values."""
    width = 3 * c.size("hidden_size_per_layer_input")
    if layer >= shape.layers - c.size("num_kv_shared_layers"):
        width -= 2 * shape.kv_heads * shape.head_dim
        width += 3 * shape.ffn * c.get(bool, "use_double_wide_mlp")
    elif kind == FULL and c.get(bool, "attention_k_eq_v"):
        width -= shape.kv_heads * shape.head_dim
    return shape.hidden * width


def _lookup_rows(c: Config, shape: Shape) -> int:
    if c.family in families.LEARNED_POSITIONS:
        return c.size("n_positions", "max_position_embeddings")
    if c.family == "modernbert-decoder":
        # A square product before the head.
        return shape.hidden
    per_layer = c.size("vocab_size_per_layer_input") * c.size("hidden_size_per_layer_input")
    return round(per_layer * shape.layers / shape.hidden)
