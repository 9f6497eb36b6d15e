"""What the code of each family in Transformers does, and its `config.json` does not say.

`benchmarks/bench_plan_models.py` checks all this against Transformers, and writes the defaults.
"""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any

DEFAULTS_FILE = Path(__file__).with_name("family_defaults.json")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Two matrices in an MLP. The other families have a third, the gate.
PLAIN_MLP = _names("""
    apertus apertus1p5_text arcee biogpt bloom codegen ctrl ergo falcon gpt-sw3 gpt2 gpt_bigcode
    gpt_neo gpt_neox gpt_neox_japanese gptj jais2 mpt nanochat nemotron nemotron_h openai-gpt opt
    persimmon phi starcoder2 xglm""")
LEARNED_POSITIONS = _names("biogpt gpt-sw3 gpt2 gpt_bigcode gpt_neo openai-gpt opt")
# A gate on the output of attention, for each element or for each head.
GATED_ATTENTION = _names("afmoe beam minicpm5_moe qwen3_next qwen3_5_text qwen3_5_moe_text")
GATED_HEADS = _names("bailing_hybrid")
# Checkpoints that bring their own code, and the family that builds the same model.
SAME_AS = {"kimi_k2": "deepseek_v3", "internlm2": "llama", "RefinedWeb": "falcon"}
# Checkpoints that bring their own code, and whose counts are tested against their model cards.
OWN_CODE = _names("chatglm qwen")

_REFUSED = {
    "an encoder, or half of an encoder-decoder model": """
        bart bert bert-generation big_bird bigbird_pegasus blenderbot blenderbot-small camembert
        data2vec-text electra ernie git marian mbart megatron-bert musicgen musicgen_melody mvp
        pegasus plbart prophetnet reformer rembert roberta roberta-prelayernorm roc_bert roformer
        trocr whisper xlm xlm-roberta xlm-roberta-xl xlnet xmod""",
    "layers that share their weights or run more than once": """
        dory hrm_text inkling2_loop_text zamba zamba2""",
    "several residual streams": """
        deepseek_v4 gemma3n_text hy_v4 qwen4_exp_text qwen4_moe_text qwen4_text""",
    "an attention block of its own design": """
        axk2 cpmant dots3_note_text inkling2_text inkling_text jetmoe kolibri1_1 zaya""",
    "recurrent blocks of its own design": "rwkv xlstm",
    "other models woven into its layers": """
        blt gemma4_assistant gemma4_unified_assistant mllama_text_model moshi phi4_multimodal""",
}
REFUSED = {family: reason for reason, text in _REFUSED.items() for family in text.split()}


@cache
def family_defaults() -> dict[str, dict[str, Any]]:
    """Return, for each family that is covered, the values of the keys that a file may leave out."""
    return json.loads(DEFAULTS_FILE.read_text(encoding="utf-8"))["families"]
