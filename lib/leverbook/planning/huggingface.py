"""The shape in a Hugging Face `config.json`."""

from __future__ import annotations

import re
from typing import Any

from leverbook.errors import InputError
from leverbook.planning.shapes import Shape
from leverbook.schema import convert

# Each figure under the names that model families give it, the usual one first.
_KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden": ("hidden_size", "n_embd", "n_embed", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "vocab": ("vocab_size", "padded_vocab_size"),
    "ffn": ("intermediate_size_mlp", "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"),
    "kv_heads": (
        *("num_key_value_heads", "num_kv_heads", "n_head_kv"),
        *("kv_n_heads", "multi_query_group_num"),
    ),
    "head_dim": ("qk_nope_head_dim", "head_dim", "kv_channels"),
    "experts": ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts"),
    "topk": ("num_experts_per_tok", "experts_per_token", "moe_top_k", "moe_k"),
    "moe_ffn": ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"),
    "shared_ffn": ("shared_expert_intermediate_size", "shared_intermediate_size"),
    "dense_layers": ("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers"),
    "q_rank": ("q_lora_rank",),
    "kv_rank": ("kv_lora_rank",),
    "rope_dim": ("qk_rope_head_dim",),
    "v_dim": ("v_head_dim",),
}
_SHARED_EXPERTS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
# A config leaves out what its family's code takes for granted.
_TIED_FAMILIES = re.compile(
    r"gpt2|gpt_bigcode|gpt_neo|gemma.*|cohere.*|opt|bloom|mpt|starcoder2|falcon|smollm3|ernie4_5.*"
)
_GATED_FAMILIES = re.compile(r"gemma.*|dbrx|chatglm")
_SLIDING_PATTERNS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "gpt_oss": 2}
_PLANNED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# Keys of state-space and linear-attention layers, and of layers that differ from one another.
_OTHER_LAYERS = re.compile(
    r"mamba_.*|ssm_.*|state_size|hybrid_override_pattern|linear_(attn|conv|key|num)_.*"
    r"|attn_type_list|block_configs"
)
_ENCODER = re.compile(r"bert|ForMaskedLM", re.IGNORECASE)


def is_config(content: dict[str, Any]) -> bool:
    """Megatron's files share `num_layers` with a few families, and Primus' may name a type."""
    if "num_layers" in content:
        return bool(content.keys() & {"architectures", "transformers_version", "num_hidden_layers"})
    return "extends" not in content and bool(
        content.keys() & {"model_type", "text_config", *_KEYS["layers"]}
    )


def read_shape(config: dict[str, Any], source: str, warnings: list[str]) -> Shape:
    if isinstance(config.get("text_config"), dict):
        warnings.append(f"{source}: only the language model, in text_config, is planned.")
        config = config | config["text_config"]
    for section in ("attn_config", "ffn_config"):
        if isinstance(config.get(section), dict):
            config = config[section] | config

    def get(kind: Any, *keys: str, default: Any = 0) -> Any:
        key = next((key for key in keys if config.get(key) is not None), None)
        return convert(config[key], kind, source, key) if key else default

    kinds, family = get(list[str], "layer_types", default=[]), get(str, "model_type", default="")
    others = sorted(set(kinds) - _PLANNED_LAYERS)
    others += [key for key in config if _OTHER_LAYERS.fullmatch(key) and config[key]]
    others += filter(_ENCODER.search, [family, *get(list[str], "architectures", default=[])])
    others += ["is_encoder_decoder"] * get(bool, "is_encoder_decoder")
    if others:
        raise InputError(
            f"{source}: has '{others[0]}', and plan needs a plain decoder-only transformer; "
            "to plan a likeness, copy a shape from parameters/models/."
        )
    size = {name: get(int, *keys) for name, keys in _KEYS.items()}
    for name in ("layers", "hidden", "heads", "vocab"):
        if not size[name]:
            raise InputError(f"{source}: has no '{_KEYS[name][0]}'; add it.")
    usual_ffn = round(get(float, "expansion_ratio", default=4) * size["hidden"])
    size["ffn"] = size["ffn"] or size["moe_ffn"] or usual_ffn
    if family == "qwen":
        # The first Qwen counts the gate and the product's other half together.
        size["ffn"] //= 2
    if get(bool, "multi_query") and not get(bool, "new_decoder_architecture"):
        size["kv_heads"] = 1
    if get(int, "num_nextn_predict_layers"):
        warnings.append(f"{source}: multi-token prediction is left out of the plan.")
    if not any(key in config for key in _KEYS["experts"]):
        _refuse_unread_experts(config, source)
    if size["experts"]:
        size["moe_ffn"] = size["moe_ffn"] or size["ffn"]
        shared = get(int, *_SHARED_EXPERTS, default=int(family.startswith("llama4")))
        size["shared_ffn"] = size["shared_ffn"] or shared * size["moe_ffn"]
        step = max(
            get(int, "decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"), 1
        )
        listed = [n for n in get(list[int], "mlp_only_layers", default=[]) if (n + 1) % step == 0]
        size["dense_layers"] += size["layers"] - size["layers"] // step + len(listed)
        if step > 1:
            warnings.append(f"{source}: its dense layers are planned as if they all came first.")
    if window := get(int, "sliding_window") * get(bool, "use_sliding_window", default=True):
        # Without a list of kinds, every layer slides unless a pattern spares each nth.
        pattern = get(int, "sliding_window_pattern", default=_SLIDING_PATTERNS.get(family))
        spared = size["layers"] // pattern if pattern else 0
        sliding = kinds.count("sliding_attention") if kinds else size["layers"] - spared
        size |= {"window": window, "windowed_layers": sliding}
    activation = get(str, "hidden_act", "hidden_activation", "activation_function", default="")
    is_gated = re.search("silu|swish|glu", activation, re.IGNORECASE) is not None or bool(
        _GATED_FAMILIES.fullmatch(family)
    )
    is_gated |= not activation and "intermediate_size" in config
    tied = get(bool, "tie_word_embeddings", default=bool(_TIED_FAMILIES.fullmatch(family)))
    return Shape(**size, mlp="gated" if is_gated else "plain", tied=tied).completed(source)


def _refuse_unread_experts(config: dict[str, Any], source: str) -> None:
    """Planned as dense, a mixture of experts would seem many times smaller than it is."""
    for key, value in config.items():
        if value and re.search(r"expert|(^|_)moe(_|$)", key):
            raise InputError(
                f"{source}: has '{key}', but no count of experts under a known name; "
                "add num_experts, num_experts_per_tok and moe_intermediate_size."
            )
