"""Transformers as the judge of parameter counts: it builds each model on the meta device."""

import dataclasses
import json
import warnings

from leverbook import InputError
from leverbook.planning import huggingface

# What a family's defaults lack before Transformers can build it, or before it is a whole model.
REPAIRS = {
    "bamba": {"attn_layer_indices": [1, 5]},
    "bloom": {"hidden_size": 1024},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 16, "n_shared_experts": 2, "num_experts_per_tok": 4},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8},
    "lfm2_moe": {"num_hidden_layers": 12, "layer_types": ["conv", "conv", "full_attention"] * 4},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "nemotron_h": {"hybrid_override_pattern": "MEM*M-ME"},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
}
SMALLER = {"layers": 12, "vocab": 8192}


def causal_families():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def config_of(family, **values):
    """Return the language model's config, which a multimodal family keeps inside its own."""
    from transformers import AutoConfig, logging

    logging.set_verbosity_error()
    config = AutoConfig.for_model(family, **REPAIRS.get(family, {}) | values)
    return getattr(config, "text_config", None) or config


def class_defaults(config):
    fields = dataclasses.fields(config)
    return {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}


def true_count(config):
    import torch
    from transformers import AutoModelForCausalLM

    with warnings.catch_warnings(), torch.device("meta"):
        warnings.simplefilter("ignore")
        if config.model_type == "emu3_text_model":
            from transformers import Emu3ForCausalLM

            model = Emu3ForCausalLM(config)
        else:
            model = AutoModelForCausalLM.from_config(config)
    return sum(weights.numel() for weights in model.parameters())


def our_count(content):
    """Return None for a refusal."""
    try:
        return huggingface.read_shape(content, "config.json", []).parameters
    except InputError:
        return None


def error_of(family, values=None, terse=False):
    """Return our relative error on a saved config or, if `terse`, on a file with only `values`."""
    config = config_of(family, **values or {})
    content = json.loads(config.to_json_string(use_diff=False))
    if terse:
        given = REPAIRS.get(family, {}) | (values or {})
        content = {"text_config": {"model_type": config.model_type, **given}}
    ours = our_count(content)
    return None if ours is None else ours / true_count(config) - 1


def smaller(family):
    """Return keys that shrink the family's usual model, so that its layers outweigh its tables."""
    defaults = class_defaults(config_of(family))
    keys = {key: size for name, size in SMALLER.items() for key in huggingface.KEYS[name]}
    values = {key: size for key, size in keys.items() if defaults.get(key)}
    if family == "gpt_neo":
        values["attention_types"] = [[["global", "local"], 6]]
    return values | ({"pad_token_id": 0} if defaults.get("pad_token_id") else {})
