"""No model is planned as another: the count is Transformers' own, or the file is refused."""

import json
import os
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from leverbook import InputError
from leverbook.planning import define_job, families, load_cluster, load_model
from leverbook.planning.layouts import Layout
from leverbook.planning.models import MAX_MODEL_BYTES
from leverbook.planning.run_arrays import chunk_contents
from support import transformers_oracle as oracle
from support.mutations import mutated_json
from support.plans import job_of, search_of

pytestmark = pytest.mark.slow

REPORTED = """arcee_plain_relu2 bitnet_gated_relu2 chunked_attention exaone_letter_pattern
    experts_switched_off gemma3_family_defaults gemma3_in_full gemma4_per_layer_embeddings
    granite4_attention_only granite4_hybrid jamba_hybrid lfm2_attention_indices lfm2_layer_types
    mlp_layer_types nested_llm_config recurrent_block_types"""
# One family for each way of building a layer.
REPRESENTATIVE = """gpt2 falcon llama4_text deepseek_v32 gemma4_text qwen3_next kimi_linear jamba
    nemotron_h falcon_h1 mamba2 lfm2 minimax"""
# The keys of Primus' own file for Qwen3.5-35B-A3B.
QWEN35 = """{num_layers: 40, hidden_size: 2048, ffn_hidden_size: 5120, num_attention_heads: 16,
    vocab_size: 248320, swiglu: true, untie_embeddings_and_output_weights: true, num_experts: 256,
    moe_router_topk: 8, moe_ffn_hidden_size: 512, moe_shared_expert_intermediate_size: 512,
    num_query_groups: 2, kv_channels: 256, attention_output_gate: true,
    experimental_attention_variant: gated_delta_net, linear_attention_freq: 4}"""
SMALL = "num_layers: 4\nhidden_size: 64\nnum_attention_heads: 4\nvocab_size: 99\n"


def model_in(folder, text, name="m.yaml"):
    (folder / name).write_text("---\n" * (name == "m.yaml") + text)
    return load_model(str(folder / name))


def step_seconds(path, folder, **batch):
    search = search_of(folder, job_of(path, "H100", global_batch=64, **batch))
    return search.simulate([Layout(zero=3, recompute="full")]).step_time_s[0]


@pytest.mark.parametrize("name", REPORTED.split())
def test_a_reported_model_has_its_true_count_and_a_step_time(data, tmp_path, name):
    folder = data / "reported" / "plan" / name
    count = json.loads((folder / "case.json").read_text())["passes_if_any"][0][0]["near"]
    assert load_model(str(folder)).shape.parameters == pytest.approx(count, rel=0.002)
    assert 0.1 < step_seconds(folder, tmp_path) < 10


def test_chunked_attention_saves_most_of_a_long_step(data, tmp_path):
    folder = data / "reported" / "plan" / "chunked_attention"
    chunked, full = (
        step_seconds(folder / name, tmp_path, seq_len=65536)
        for name in ("config.json", "full.json")
    )
    assert 0.25 < chunked / full < 0.75


@pytest.mark.parametrize("family", REPRESENTATIVE.split())
def test_a_family_has_the_count_that_transformers_builds(family):
    pytest.importorskip("transformers")
    for terse in (False, True):
        assert abs(oracle.error_of(family, oracle.smaller(family), terse)) < 0.01


@pytest.mark.long
def test_every_causal_model_is_within_one_per_cent_or_refused_by_name():
    pytest.importorskip("transformers")
    for family in oracle.causal_families():
        inner = families.family_defaults().get(family, {}).get("text_model_type", family)
        if inner in families.REFUSED:
            with tempfile.TemporaryDirectory() as folder, pytest.raises(InputError, match=inner):
                model_in(Path(folder), json.dumps({"model_type": family}), "config.json")
            continue
        assert abs(oracle.error_of(family)) < 0.01, family
        assert abs(oracle.error_of(inner, oracle.smaller(inner), terse=True)) < 0.01, family


def test_an_unchecked_family_and_defaults_are_said(tmp_path):
    config = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 9}
    for family, said in {"mine": "'mine' is not one", "gemma2": "head_dim 256"}.items():
        model = model_in(tmp_path, json.dumps(config | {"model_type": family}), "config.json")
        assert said in " ".join(model.warnings)


def test_primus_linear_attention_has_the_count_of_the_same_model_in_transformers(tmp_path):
    model = model_in(tmp_path, QWEN35)
    same = model_in(tmp_path, '{"text_config": {"model_type": "qwen3_5_moe_text"}}', "config.json")
    assert model.shape.parameters == same.shape.parameters == pytest.approx(34.66e9, rel=1e-3)
    assert "30 of its 40 layers are linear attention" in model.warnings[0]


def test_primus_mamba_has_no_attention_and_its_cost_grows_with_the_tokens_alone(tmp_path):
    (tmp_path / "base.yaml").write_text("model_type: mamba\nnum_attention_heads: 16\n")
    text = "bases: [base.yaml]\nnum_layers: 48\nhidden_size: 1024\nvocab_size: 50257\n"
    shape = model_in(tmp_path, text + "mamba_num_groups: 1").shape
    assert shape.parameters == pytest.approx(368.3e6, rel=2e-3)  # Mamba-2 370M
    short, long = (step_seconds(tmp_path / "m.yaml", tmp_path, seq_len=n) for n in (2**15, 2**16))
    assert long / short < 2.01


@pytest.mark.parametrize(
    ("added", "named"),
    [
        ("model_type: kimi_k3", "kimi_k3"),
        ("model_type: deepseek_v4", "deepseek_v4"),
        ("spec: [primus.backends.hybrid, kda_stack_spec]", "kda_stack_spec"),
        ("is_hybrid_model: true", "hybrid"),
        ("experimental_attention_variant: other", "'other'"),
        ("moe_latent_size: 16", "moe_latent_size"),
    ],
)
def test_megatron_layers_that_are_not_modelled_are_refused_by_name(tmp_path, added, named):
    with pytest.raises(InputError, match=named):
        model_in(tmp_path, "extends: []\n" + SMALL + added)


def test_kimi_keeps_its_vocabulary_under_deepseeks_type_of_tokenizer(tmp_path):
    names = "tokenizer_type: DeepSeekV3Tokenizer\ntokenizer_model: moonshotai/Kimi-K2-Instruct"
    assert model_in(tmp_path, SMALL.replace("vocab_size: 99", names)).shape.vocab == 163840


def test_fp4_is_not_planned_as_bf16(tmp_path):
    model = model_in(tmp_path, SMALL + "fp4: e2m1")
    with pytest.raises(InputError, match="FP4"):
        define_job(model, load_cluster("MI355X"))
    assert define_job(model, load_cluster("MI355X"), precision="fp8").precision == "fp8"


def test_dense_layers_between_experts_are_spread_over_the_pipeline(tmp_path):
    shape = model_in(tmp_path, SMALL + "num_experts: 4\nmoe_layer_freq: 2").shape
    assert (shape.dense_layers, shape.dense_interleaved) == (2, True)
    assert chunk_contents([2, 2], 2, 0, interleaved=True)[:, :2].tolist() == [[1, 1], [1, 1]]


ODD_VALUES = st.sampled_from([None, 0, -1, 1, 3, 10**30, 0.5, True, "", "auto", [], [1], {"a": 1}])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([*REPRESENTATIVE.split(), "recurrent_gemma", "megatron"]), st.data())
def test_a_mutated_model_file_gives_a_shape_or_a_refusal(tmp_path_factory, family, data):
    content = {"model_type": family, **families.family_defaults().get(family, {})}
    content |= {"hybrid_override_pattern": "M*E-"} if family == "nemotron_h" else {}
    content = yaml.safe_load(QWEN35) | {"micro_batch_size": 1} if family == "megatron" else content
    keys = st.sampled_from([*content, "layer_types", "linear_attn_config", "per_layer_config"])
    content |= data.draw(st.dictionaries(keys, ODD_VALUES, min_size=1, max_size=2))
    try:
        model = model_in(tmp_path_factory.getbasetemp(), json.dumps(content), f"{os.getpid()}.json")
    except InputError:
        return
    assert model.shape.parameters > 0


CLUSTER = {"gpu": "MI300X", "gpus_per_node": 4, "topology": "mesh", "link_gb_per_s": 64}
CLUSTER |= {"nics_per_node": 2, "nic_gb_per_s": 25, "memory_gb": 192, "format": 1}


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(content=mutated_json(CLUSTER))
def test_a_mutated_cluster_file_gives_positive_rates_or_a_refusal(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "cluster.yaml"
    path.write_text(yaml.safe_dump(content))
    try:
        figures = load_cluster(None, path).columns()
    except InputError:
        return
    assert min(figures[name] for name in ("link_rate", "nic_rate", "gpu_mem_gb")) > 0


def test_weights_given_in_place_of_a_config_are_refused_by_their_size(tmp_path):
    (path := tmp_path / "model.safetensors").touch()
    os.truncate(path, MAX_MODEL_BYTES + 1)
    with pytest.raises(InputError, match="16 MiB"):
        load_model(str(path))
