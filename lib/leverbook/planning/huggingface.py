"""The shape in a Hugging Face `config.json`."""

from __future__ import annotations

from typing import Any

from leverbook.errors import InputError
from leverbook.planning.shapes import Shape
from leverbook.schema import convert

# Each figure under the names that model families give it, the usual one first.
_KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers"),
    "hidden": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "vocab": ("vocab_size",),
    "ffn": ("intermediate_size_mlp", "intermediate_size", "n_inner", "ffn_dim"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_dim": ("qk_nope_head_dim", "head_dim"),
    "experts": ("num_local_experts", "n_routed_experts", "num_experts"),
    "topk": ("num_experts_per_tok", "experts_per_token"),
    "moe_ffn": ("moe_intermediate_size", "intermediate_size"),
    "shared_ffn": ("shared_expert_intermediate_size",),
    "dense_layers": ("first_k_dense_replace",),
    "q_rank": ("q_lora_rank",),
    "kv_rank": ("kv_lora_rank",),
    "rope_dim": ("qk_rope_head_dim",),
    "v_dim": ("v_head_dim",),
}
# A config leaves out what its family's code takes for granted.
_TIED_FAMILIES = ("gpt2", "gpt_bigcode", "gemma", "cohere", "opt", "bloom", "mpt", "starcoder2")
_PLANNED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_OTHER_MIXERS = ("mamba_d_state", "ssm_cfg", "state_size", "hybrid_override_pattern")


def is_config(content: dict[str, Any]) -> bool:
    return bool(content.keys() & {"model_type", "text_config", *_KEYS["layers"]}) and not (
        content.keys() & {"extends", "num_attention_heads"} and "num_layers" in content
    )


def read_shape(config: dict[str, Any], source: str, warnings: list[str]) -> Shape:
    if isinstance(config.get("text_config"), dict):
        warnings.append(f"{source}: only the language model, in text_config, is planned.")
        config = config | config["text_config"]

    def get(kind: Any, *keys: str, default: Any = 0) -> Any:
        key = next((key for key in keys if config.get(key) is not None), None)
        return convert(config[key], kind, source, key) if key else default

    kinds, family = get(list[str], "layer_types", default=[]), get(str, "model_type", default="")
    is_other = set(kinds) - _PLANNED_LAYERS or config.keys() & _OTHER_MIXERS
    if is_other or get(bool, "is_encoder_decoder"):
        raise InputError(f"{source}: is not a plain decoder-only transformer, which plan needs.")
    size = {name: get(int, *keys) for name, keys in _KEYS.items()}
    for name in ("layers", "hidden", "heads", "vocab"):
        if not size[name]:
            raise InputError(f"{source}: has no '{_KEYS[name][0]}'; add it.")
    size["ffn"] = size["ffn"] or size["moe_ffn"] or 4 * size["hidden"]
    size["kv_heads"] = size["kv_heads"] or int(get(bool, "multi_query"))
    if size["experts"]:
        shared = get(int, "n_shared_experts", default=int(family.startswith("llama4")))
        size["shared_ffn"] = size["shared_ffn"] or shared * size["moe_ffn"]
        step = max(get(int, "decoder_sparse_step", "interleave_moe_layer_step"), 1)
        listed = [n for n in get(list[int], "mlp_only_layers", default=[]) if (n + 1) % step == 0]
        size["dense_layers"] += size["layers"] - size["layers"] // step + len(listed)
        if step > 1:
            warnings.append(f"{source}: its dense layers are planned as if they all came first.")
    if window := get(int, "sliding_window") * get(bool, "use_sliding_window", default=True):
        # Without a list of kinds, every layer slides unless a pattern spares each nth.
        spared = size["layers"] // (get(int, "sliding_window_pattern") or size["layers"] + 1)
        sliding = kinds.count("sliding_attention") if kinds else size["layers"] - spared
        size |= {"window": window, "windowed_layers": sliding}
    activation = get(str, "hidden_act", "hidden_activation", "activation_function", default="")
    is_gated = activation in ("silu", "swish", "swiglu") or family.startswith("gemma")
    is_gated |= not activation and "intermediate_size" in config
    tied = get(bool, "tie_word_embeddings", default=family.startswith(_TIED_FAMILIES))
    return Shape(**size, mlp="gated" if is_gated else "plain", tied=tied).completed(source)
