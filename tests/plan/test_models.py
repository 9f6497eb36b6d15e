import json

import pytest

from leverbook import InputError
from leverbook.files import shipped
from leverbook.hardware import GPUS
from leverbook.planning import define_job, load_cluster, load_model
from leverbook.planning.layouts import Layout

# Billions, from the model cards.
PUBLISHED = {
    "llama3-8b": 8.03,
    "llama3-70b": 70.55,
    "llama3-405b": 405.85,
    "mixtral-8x7b": 46.70,
    "mixtral-8x22b": 140.62,
    "qwen3-8b": 8.19,
    "qwen3-32b": 32.76,
    "qwen3-30b-a3b": 30.53,
    "qwen3-235b-a22b": 235.09,
    "gpt-oss-20b": 20.91,
    "gpt-oss-120b": 116.83,
    "deepseek-v3": 671.03,
}
CONFIGS = {
    "deepseek-v3": """{"model_type": "deepseek_v3", "hidden_act": "silu", "num_hidden_layers": 61,
        "hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128,
        "num_key_value_heads": 128, "vocab_size": 129280, "n_routed_experts": 256,
        "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
        "first_k_dense_replace": 3, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}""",
    "mixtral-8x7b": """{"model_type": "mixtral", "hidden_act": "SiLU", "num_hidden_layers": 32,
        "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32,
        "num_key_value_heads": 8, "vocab_size": 32000, "num_local_experts": 8,
        "num_experts_per_tok": 2, "sliding_window": null, "head_dim": null}""",
    "qwen3-30b-a3b": """{"model_type": "qwen3_moe", "hidden_act": "silu", "num_hidden_layers": 48,
        "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 32, "head_dim": 128,
        "num_key_value_heads": 4, "vocab_size": 151936, "num_experts": 128, "mlp_only_layers": [],
        "num_experts_per_tok": 8, "moe_intermediate_size": 768, "decoder_sparse_step": 1,
        "sliding_window": 32768, "use_sliding_window": false}""",
    "gpt-oss-20b": """{"model_type": "gpt_oss", "hidden_act": "silu", "num_hidden_layers": 24,
        "hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "head_dim": 64,
        "num_key_value_heads": 8, "vocab_size": 201088, "num_local_experts": 32,
        "experts_per_token": 4, "sliding_window": 128, "layer_types": """
    + json.dumps(["sliding_attention", "full_attention"] * 12)
    + "}",
}
SMALL = "num_layers: 4\nhidden_size: 64\nnum_attention_heads: 4\nvocab_size: 99\n"


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding=encoding)
    return str(path)


def test_every_preset_has_its_published_parameter_count():
    presets = [path.stem for path in shipped("parameters", "models").iterdir()]
    counts = {name: load_model(name).shape.parameters / 1e9 for name in presets}
    assert counts == pytest.approx(PUBLISHED, rel=1e-3)
    assert load_model("Llama-3 8B").shape.parameters == 8_030_261_248
    assert load_model("deepseek-v3").shape.active_parameters == pytest.approx(37.5e9, rel=0.01)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_hugging_face_config_gives_its_presets_shape(tmp_path, name):
    write(tmp_path / "Mine" / "config.json", CONFIGS[name], "utf-16")
    model = load_model(str(tmp_path / "Mine"))
    assert (model.name, model.shape) == ("Mine", load_model(name).shape)


def test_gpt2_has_other_names_a_plain_mlp_and_a_tied_head(tmp_path):
    config = {"model_type": "gpt2", "n_layer": 48, "n_embd": 1600, "n_head": 25}
    config |= {"vocab_size": 50257, "activation_function": "gelu_new", "n_inner": None}
    shape = load_model(write(tmp_path / "xl.json", json.dumps(config))).shape
    assert shape.parameters == pytest.approx(1_557_611_200, rel=2e-3)


# Families with names of their own, and billions of parameters from their model cards.
@pytest.mark.parametrize(
    ("billions", "text"),
    [
        (
            131.6,
            """"model_type": "dbrx", "d_model": 6144, "n_heads": 48, "n_layers": 40,
            "vocab_size": 100352, "attn_config": {"kv_n_heads": 8, "model_type": ""},
            "ffn_config": {"ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4}""",
        ),
        (
            21.83,
            """"model_type": "ernie4_5_moe", "hidden_size": 2560, "num_hidden_layers": 28,
            "num_attention_heads": 20, "num_key_value_heads": 4, "vocab_size": 103424,
            "intermediate_size": 12288, "moe_intermediate_size": 1536, "moe_num_experts": 64,
            "moe_k": 6, "moe_num_shared_experts": 2, "moe_layer_start_index": 1""",
        ),
        (
            6.92,
            """"model_type": "falcon", "hidden_size": 4544, "num_hidden_layers": 32,
            "num_attention_heads": 71, "num_kv_heads": 71, "multi_query": true,
            "vocab_size": 65024""",
        ),
        (
            6.24,
            """"model_type": "chatglm", "architectures": ["ChatGLMModel"], "num_layers": 28,
            "hidden_size": 4096, "ffn_hidden_size": 13696, "num_attention_heads": 32,
            "multi_query_group_num": 2, "padded_vocab_size": 65024""",
        ),
        (
            7.72,
            """"model_type": "qwen", "hidden_size": 4096, "num_hidden_layers": 32,
            "num_attention_heads": 32, "intermediate_size": 22016, "vocab_size": 151936""",
        ),
    ],
)
def test_other_families_have_their_published_counts(tmp_path, billions, text):
    shape = load_model(write(tmp_path / "config.json", f"{{{text}}}")).shape
    assert shape.parameters / 1e9 == pytest.approx(billions, rel=2e-3)


@pytest.mark.parametrize(
    ("added", "named"),
    [
        ({"linear_num_key_heads": 16}, "linear_num_key_heads"),
        ({"block_configs": [{"ffn": {"ffn_mult": 2}}]}, "block_configs"),
        ({"architectures": ["BertForMaskedLM"]}, "BertForMaskedLM"),
        ({"total_routed_experts": 64}, "total_routed_experts"),
    ],
)
def test_what_cannot_be_read_is_not_planned_as_a_dense_decoder(tmp_path, added, named):
    config = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 9}
    with pytest.raises(InputError, match=named):
        load_model(write(tmp_path / "config.json", json.dumps(config | added)))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            "num_layers: 126, num_layers_per_virtual_pipeline_stage: 2, "
            "account_for_embedding_in_pipeline_split: true, "
            "account_for_loss_in_pipeline_split: true",
            {"vpp": 8},
        ),
        ("num_experts: 8, tensor_model_parallel_size: 2, expert_model_parallel_size: 2", {"ep": 4}),
        (
            "num_experts: 8, tensor_model_parallel_size: 2, expert_tensor_parallel_size: 1",
            {"ep": 1},
        ),
        ("recompute_granularity: Selective", {"recompute": "selective"}),
        ("patch_zero_bubble: true", {"schedule": "zb1p"}),
        ("patch_zero_bubble: true, zero_bubble_v_schedule: true", {"schedule": "zbv"}),
        ("rates: {1000: 0.1}", {"pp": 8}),
    ],
)
def test_a_files_layout_is_read_as_its_framework_would(tmp_path, settings, expected):
    text = f"{SMALL}micro_batch_size: 1\npipeline_model_parallel_size: 8\nrun: {{{settings}}}\n"
    assert vars(load_model(write(tmp_path / "m.yaml", text)).layout).items() >= expected.items()


@pytest.mark.parametrize(("gpus", "batch"), [(8, 512), (96, 480), (1024, 512), (8192, 1024)])
def test_the_usual_batch_does_not_swell_with_the_gpus(gpus, batch):
    assert define_job(load_model("llama3-405b"), load_cluster("H100"), gpus).global_batch == batch


def test_a_primus_experiment_follows_extends_and_variables(tmp_path, monkeypatch):
    models = tmp_path / "primus" / "configs" / "models" / "megatron"
    write(
        models / "base.yaml",
        "num_layers: 24\nswiglu: true\nuntie_embeddings_and_output_weights: true\n"
        "vocab_size: null\nkv_lora_rank: 32\nqk_pos_emb_head_dim: 64\n",
    )
    write(
        models / "v3.yaml",
        "extends:\n  - base.yaml\ntokenizer_type: DeepSeekV3Tokenizer\nnum_layers: 61\n"
        "hidden_size: 7168\nffn_hidden_size: 18432\nnum_attention_heads: 128\n"
        "multi_latent_attention: true\nq_lora_rank: 1536\nkv_lora_rank: 512\nnum_experts: 256\n"
        'moe_layer_freq: "([0]*3+[1]*58)"\nmoe_router_topk: 8\nmoe_ffn_hidden_size: 2048\n'
        "moe_shared_expert_intermediate_size: 2048\n",
    )
    experiment = write(
        tmp_path / "examples" / "run.yaml",
        """
user_name: ${NOT_SET_AND_NOT_NEEDED}
modules:
  pre_trainer:
    config: pre_trainer.yaml
    model: ${PRIMUS_MODEL:v3}.yaml
    overrides:
      seq_length: ${PRIMUS_SEQ:4096}
      global_batch_size: 1024
      micro_batch_size: 2
      pipeline_model_parallel_size: ${PRIMUS_PP:1}
      pipeline_model_parallel_layout: "Et*3|(tt|)*29,m|L"
      expert_model_parallel_size: 8
      use_distributed_optimizer: true
      recompute_granularity: full
      recompute_method: block
      recompute_num_layers: 1
      fp8: ${PRIMUS_FP8:null}
""",
    )
    monkeypatch.setenv("PRIMUS_PP", "16")
    model = load_model(experiment)
    assert model.shape == load_model("deepseek-v3").shape
    assert (model.seq_len, model.global_batch, model.precision) == (4096, 1024, "bf16")
    assert model.layout == Layout(
        pp=16, vpp=2, ep=8, mbs=2, schedule="interleaved", recompute="full:1", first_layers=3
    )


def test_megatron_arguments_may_be_flags_in_sections(tmp_path):
    text = "MODEL_ARGS:\n" + "".join(
        f"  --{line.replace('_', '-')}\n" for line in SMALL.splitlines()
    )
    shape = load_model(write(tmp_path / "m.yaml", text)).shape
    assert (shape.layers, shape.ffn, shape.mlp, shape.tied) == (4, 256, "plain", True)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("m.json", '{"model_type": "llama", ', "is not JSON"),
        ("m.json", '{"model_type": "llama", "hidden_size": 8}', "no 'num_hidden_layers'"),
        ("m.json", '{"model_type": "t5", "is_encoder_decoder": true}', "decoder-only"),
        ("m.json", CONFIGS["mixtral-8x7b"].replace('tok": 2', 'tok": 9'), "topk must be"),
        ("m.json", CONFIGS["mixtral-8x7b"].replace("4096", "-4096"), "hidden is -4096"),
        ("m.yaml", SMALL + "hybrid_override_pattern: M*X*", "decoder-only"),
        ("m.yaml", SMALL + "micro_batch_size: 1\nrecompute_granularity: all", "full, selective"),
        ("m.yaml", "", "holds no settings"),
        ("m.yaml", "extends: m.yaml", "extends itself"),
        ("m.yaml", "modules: {pre_trainer: {model: lost.yaml}}", "lost.yaml is not beside it"),
        ("m.yaml", SMALL.replace("99", "${LEVERBOOK_UNSET}"), "variable LEVERBOOK_UNSET"),
        ("m.yaml", SMALL.replace("vocab_size", "tokenizer_type"), "no 'vocab_size'"),
        ("m.yaml", SMALL + "num_experts: 4\nmoe_layer_freq: len('abcd')", "moe_layer_freq"),
        ("m.yaml", SMALL + "num_experts: 4\nmoe_layer_freq: '[1]*99999999999'", "moe_layer_freq"),
        ("m.yaml", "layers: 2\nhiden: 8", "did you mean 'hidden'"),
    ],
)
def test_a_bad_model_file_is_refused_with_its_name_and_the_cause(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        load_model(write(tmp_path / name, text))
    assert name in str(refusal.value)


def test_a_misspelt_preset_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean 'llama3-70b'"):
        load_model("lama3-70b")


def test_every_gpu_has_a_cluster_whose_best_product_is_under_its_peak():
    for name in GPUS:
        figures = load_cluster(name).columns()
        assert 0.5 < figures["best_flops"] / figures["peak_flops"] < 0.9
        assert figures["link_rate"] > 0


def test_a_cluster_file_changes_only_what_it_gives(tmp_path):
    path = write(tmp_path / "c.yaml", "gpu: mi300x\nnics_per_node: 2\n")
    cluster = load_cluster(None, path)
    assert (cluster.gpu, cluster.topology, cluster.memory_gb) == ("MI300X", "mesh", 192)
    assert cluster.columns()["nic_rate"] == 12.5e9
    with pytest.raises(InputError, match="--gpu says H100"):
        load_cluster("H100", path)
    with pytest.raises(InputError, match="'nic_gb_per_s' is 0"):
        load_cluster(None, write(tmp_path / "c.yaml", "gpu: H100\nnic_gb_per_s: 0\n"))


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"gpus": 0}, "gpus is 0"),
        ({"gpus": 12}, "multiple of 8"),
        ({"global_batch": -1}, "global_batch is -1"),
        ({"precision": "fp8"}, "A100 has no FP8"),
        ({"precision": "int4"}, "bf16 or fp8"),
    ],
)
def test_an_impossible_job_is_refused(asked, cause):
    with pytest.raises(InputError, match=cause):
        define_job(load_model("llama3-8b"), load_cluster("A100"), **asked)
