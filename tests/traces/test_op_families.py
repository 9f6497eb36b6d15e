"""Each family of op models, against counts made by hand and against the recheck's own."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leverbook import summarize
from leverbook.hardware import identify_gpu
from leverbook.recheck import judge, rederive
from leverbook.recheck.counting import COUNTERS, Op
from leverbook.traces.categories import category_of
from leverbook.traces.costs import FAMILIES, Call, call_cost, pointwise
from support.ops import FP8, INT, Recorder, inputs
from support.traces import judged_claims

LONG = "long int"
QKV = [(2, 512, 8, 64)] * 3
PACKED = [(1000, 8, 64)] * 3
CHUNKS = "multi_tensor_apply_kernel<TensorListMetadata<2>, Functor<float, 2>>"
UP, DOWN = (8, 512, 128), (8, 128, 256)

# The op and its arguments; then its family, FLOPs (None: not its bound) and bytes.
COUNTS = [
    ("aten::mv", [(64, 32), (32,)], "gemm", 2 * 64 * 32, 2 * (64 * 32 + 32 + 64)),
    (
        "aten::_scaled_mm",
        [(64, 32, FP8), (32, 16, FP8), ("float",), ("float",), None, None, 6, False],
        "gemm",
        2 * 64 * 32 * 16,
        64 * 32 + 32 * 16 + 64 * 16 * 4,
    ),
    ("_C::cutlass_scaled_mm", [(64, 16), (64, 32, FP8), (32, 16, FP8)], "gemm", 65536, 4608),
    ("aiter::gemm_a8w8_ck", [(64, 32, FP8), (16, 32, FP8), (64, 1, "float")], "gemm", 65536, 4608),
    ("_LayerNormLinear", [(4, 16, 32), (32,), (32,), (16, 32)], "linear_layer", 65536, 7168),
    ("triton_tem_fused_addmm_3", [(16,), (64, 32), (32, 16), (64, 16)], "gemm", 65536, 7168),
    # Two layers of an LSTM with 8 units, over 10 x 3 tokens.
    (
        "aten::miopen_rnn",
        [(10, 3, 4), [(32, 4), (32, 8), (32,), (32, 8), (32, 8)], 4, (2, 3, 8)],
        "recurrent",
        2 * 30 * 32 * 28,
        2 * (2 * 120 + 32 * 28),
    ),
    ("_LayerNormMLP", [(64, 32), (32,), (128, 32), (32, 64)], "linear_layer", 128 * 6144, 32768),
    ("_Linear", [(16, 32), (64, 32), (16,)], "linear_layer", 65536, 7168),
    ("_GroupedLinear", [(64, 32), *[(16, 32)] * 4], "linear_layer", 65536, 4096 + 6144),
    (
        "aiter::moe_cktile2stages_gemm1_ck",
        [(4096, 128), UP, (4096, 2, 256), (64, INT)],
        "grouped_gemm",
        2 * 4096 * 2 * 512 * 128,
        2 * (8 * 512 * 128 + 4096 * 128 + 4096 * 512),
    ),
    ("aten::_fft_c2c", [(8, 16, "float"), [1], 0, True], "fourier", None, 2 * 512),
    ("aten::hypot", [(8, 4), (4,)], "elementwise", None, 2 * (32 + 4 + 32)),
    ("aten::batch_norm_backward_reduce", [(8, 4), (8, 4), (4,)], "reduction", None, 128),
    ("primus_turbo::quantize_fp8_tensorwise", [(8, 16), 24], "fused", None, 256 + 128),
    ("aten::_grouped_mm", [(64, 32), (4, 32, 16), (4, INT)], "grouped_gemm", 65536, 10240),
    ("aten::_grouped_mm", [(32, 64), (64, 16), (4, INT)], "grouped_gemm", 65536, 10240),
    (
        "vllm::inplace_fused_experts",
        [(4096, 128), UP, DOWN, (4096, 2, "float"), (4096, 2, INT)],
        "grouped_gemm",
        2 * 4096 * 2 * 3 * 128 * 256,
        2 * 8 * 3 * 128 * 256 + 2 * 2 * 4096 * 128,
    ),
    # One token meets two of the eight experts, and reads only their weights.
    (
        "aiter::ck_moe_stage1",
        [(1, 128), UP, DOWN, (64, INT), (8, INT), (1, INT), (1, 2, 256), 2],
        "grouped_gemm",
        2 * 2 * 512 * 128,
        2 * 2 * 512 * 128 + 2 * 2 * 128,
    ),
    (
        "aiter::fmha_v3_fwd",
        [*QKV, 0.0, 0.125, True, -1, -1, True, False],
        "attention",
        4 * 16 * 64 * 512 * 512 // 2,
        4 * 2 * 2 * 512 * 8 * 64,
    ),
    # Sequences of 400, 300 and 300 tokens.
    (
        "flash_attn::_flash_attn_varlen_forward",
        [*PACKED, (4, INT), (4, INT), 400, 400, 0.0, 0.125, False, -1, -1],
        "attention",
        4 * 8 * 64 * (400**2 + 2 * 300**2),
        4 * 2 * 1000 * 8 * 64,
    ),
    ("aten::add", [(8, 4), (4,), 1, (8, 4)], "elementwise", None, 2 * (32 + 4 + 32)),
    ("aten::sqrt", [(8, 4), (8, 4)], "elementwise", None, 2 * 64),
    ("aten::where", [(8, "bool"), (8,), (8,)], "elementwise", None, 8 + 3 * 16),
    ("aten::cat", [[(8, 4), (2, 4)], 0], "copy", None, 2 * 40 * 4),
    ("aten::index_select", [(9000, 16), 0, (10, LONG)], "indexing", None, 2 * 10 * 32 + 80),
    ("aten::gather", [(9000, 16), 0, (10, 16, LONG), False], "indexing", None, 2 * 160 * 2),
    ("aten::index_add_", [(9000, 16), 0, (10, LONG), (10, 16), 1], "indexing", None, 640),
    ("aten::_embedding_bag", [(9000, 16), (10, LONG), (2, LONG)], "indexing", None, 320 + 80),
    (
        "aten::max_pool2d_with_indices",
        [(1, 2, 9, 8), [3, 3], [2, 2], [1, 1], [1, 1], False],
        "pooling",
        None,
        2 * 144 + 2 * 5 * 4 * (2 + 8),
    ),
    ("aten::upsample_nearest2d", [(1, 2, 4, 4), [8, 8], None, None], "pooling", None, 64 + 256),
    ("aten::_foreach_add_", [[(8, 4), (8,)], [(8, 4), (8,)], 1], "optimizer", None, 3 * 40 * 4),
    ("aten::_fused_adamw_", [[(10,)]] * 4, "optimizer", None, 7 * 40),
    # The table is far larger than the loop, so only a part of it is read.
    ("triton_poi_fused_embedding_0", [(4, LONG), (9000, 16), (4, 16), 64], "compiled", None, 288),
    ("_C::fused_add_rms_norm", [(8, 16), (8, 16), (16,), 0.5], "fused", None, 4 * 256),
    ("_C::silu_and_mul", [(8, 16), (8, 32)], "fused", None, 256 + 512),
    ("_C::rotary_embedding", [(8, LONG), (8, 64), (8, 16), 16, (9000, 16)], "fused", None, 2560),
]


def recount(name, recorded, family, kernel=""):
    return COUNTERS[family](Op.of(name, b"[%b]" % recorded.raw.replace(b"\0", b","), kernel))


@pytest.mark.parametrize(
    ("name", "given", "family", "flops", "moved"),
    COUNTS,
    ids=lambda v: v if isinstance(v, str) else "",
)
def test_op_is_counted(name, given, family, flops, moved):
    cost = call_cost(Call(name, inputs(*given), kernels=CHUNKS))
    assert (cost.family, cost.bytes) == (family, moved)
    assert flops in (None, cost.flops)
    if family in COUNTERS:
        assert recount(name, inputs(*given), family, CHUNKS) == (flops or 0, moved)


@given(
    st.integers(1, 40), st.integers(0, 30), st.booleans(), st.integers(0, 50), st.integers(-1, 50)
)
def test_a_window_counts_the_scores_that_its_mask_leaves(queries, more_keys, causal, left, right):
    keys = queries + more_keys
    distance = np.arange(keys) - (np.arange(queries)[:, None] + more_keys)
    reach = 0 if causal else right if right >= 0 else keys
    pairs = ((distance >= -left) & (distance <= reach)).sum()
    name, key = "flash_attn::_flash_attn_forward", (1, keys, 1, 8)
    recorded = inputs((1, queries, 1, 8), key, key, 0.0, 0.5, causal, left, right)
    # Plain causal attention is counted as half of the square, as its makers count it.
    expected = 16 * keys * keys if causal and left >= keys and not more_keys else 32 * pairs
    assert (
        call_cost(Call(name, recorded)).flops == recount(name, recorded, "attention")[0] == expected
    )


@pytest.mark.slow
def test_the_numbers_of_operands_are_pytorchs():
    torch = pytest.importorskip("torch")
    for count, names in pointwise.OPERANDS.items():
        for name in names.split():
            op = getattr(torch.ops.aten, name)
            schemas = [getattr(op, overload)._schema for overload in op.overloads()]
            inputs_of = [[a for a in schema.arguments if not a.is_out] for schema in schemas]
            assert any(len(each) >= count for each in inputs_of), name
            for each in inputs_of:
                assert len(each) <= count or "Tensor" not in str(each[-1].type), name


def one_row(recorder, tmp_path):
    """Return the only modelled op of a trace, once the recheck has agreed with its claims."""
    path = recorder.write(tmp_path / "t.json")
    claims = judged_claims(path)
    assert {"compute", "memory_bandwidth"} & claims.keys()
    for claim in claims.values():
        assert claim["rechecked_share"] == pytest.approx(claim["share"], abs=1e-5)
    (row,) = summarize(path).roofline.itertuples()
    return row


def test_paged_attention_takes_its_lengths_from_the_annotation(tmp_path):
    recorder = Recorder()
    query, key = (101, 8, 64), (101, 2, 64)
    recorder.op("vllm::unified_attention_with_output", query, key, key, query)
    sums = "context_1(sq100sk300sqsq10000sqsk30000)_generation_1(sq1sk500sqsq1sqsk500)"
    recorder.wrap(f"execute_101_{sums}", 1000)
    row = one_row(recorder, tmp_path)
    assert row.flops_per_call == 4 * 8 * 64 * (30000 - 5000 + 500)
    assert row.bytes_per_call == 2 * 2 * 64 * (8 * 101 + 2 * 800)


def test_an_expert_layer_takes_its_sizes_from_its_buffers(tmp_path):
    recorder = Recorder()
    buffers = [("aten::empty", [4096, 2], 3), ("aten::empty", [1, 8192, 256], 15)]
    kernel = "_matmul_ogs_bf16xmxfp4"
    recorder.op("vllm::moe_forward", (4096, 128), (4096, 8), inside=buffers, kernel=kernel)
    row = one_row(recorder, tmp_path)
    assert row.flops_per_call == 6 * 4096 * 2 * 128 * 256
    assert row.bytes_per_call == 8 * 3 * 128 * 256 // 2 + 4 * 4096 * 128


def test_a_layer_counts_the_tokens_that_sequence_parallelism_gathers(tmp_path):
    recorder, number = Recorder(), {"Sequence number": 5}
    recorder.op("_LayerNormLinear", (16, 1, 32), (32,), (48, 32), **number)
    recorder.op("_LayerNormLinearBackward", (64, 1, 48), tid=2, **number)
    path = recorder.write(tmp_path / "t.json")
    assert sorted(summarize(path).roofline["flops_per_call"]) == [n * 64 * 32 * 48 for n in (2, 4)]
    assert {claim["verdict"] for claim in judged_claims(path).values()} == {"inconclusive"}


@pytest.mark.parametrize(
    ("kernel", "shares"),
    [("aiter::fmha_fwd_hd64_bf16_causal", [0.5, 1.25]), ("cudnn_generated_sdpa_flash_fprop", [])],
)
def test_transformer_engines_attention_needs_a_kernel_that_names_the_mask(tmp_path, kernel, shares):
    recorder, number = Recorder(), {"Sequence number": 5}
    starts, qkv = [(3, INT)] * 2, [(512, 2, 8, 64)] * 3
    recorder.op("FusedAttnFunc", True, 512, 512, *starts, *qkv, 0.125, kernel=kernel, **number)
    recorder.op("FusedAttnFuncBackward", qkv[0], kernel=kernel, **number)
    flops = summarize(recorder.write(tmp_path / "t.json")).roofline["flops_per_call"]
    assert sorted(flops / (4 * 16 * 64 * 512 * 512)) == shares


def test_a_librarys_optimizer_is_known_by_its_kernel(tmp_path):
    recorder = Recorder()
    kernel = "void multi_tensor_apply_kernel<TensorListMetadata<4>, AdamFunctor<float>, float>(int)"
    recorder.op("Step", kernel=kernel, grid=[100, 1, 1])
    path = recorder.write(tmp_path / "t.json")
    assert summarize(path).roofline["bytes_per_call"].tolist() == [7 * 4 * 100 * 65536]
    assert judged_claims(path)["memory_bandwidth"]["verdict"] == "inconclusive"


def test_a_template_over_heads_is_not_taken_for_a_product():
    assert call_cost(Call("triton_tem_fused_0", inputs(*QKV))) is None


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("Tesla V100-SXM2-32GB", "V100"),
        ("Tesla V100-PCIE-16GB", "V100-PCIE"),
        ("NVIDIA A100 80GB PCIe", "A100-PCIE"),
        ("NVIDIA A100-PCIE-40GB", "A100-40GB"),
        ("NVIDIA H800 PCIe", "H100-PCIE"),
        ("NVIDIA H800", "H800"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA GeForce RTX 4090", "RTX4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A10G", None),
        ("NVIDIA L40", None),
    ],
)
def test_a_device_gets_its_own_peaks_or_none(device, name):
    assert getattr(identify_gpu(device), "name", None) == name


def test_a_long_list_of_tensors_is_sized_by_its_blocks(tmp_path):
    recorder = Recorder()
    recorder.op("aten::_foreach_mul_", [()], 0.5, kernel=CHUNKS, grid=[100, 1, 1])
    assert one_row(recorder, tmp_path).bytes_per_call == 2 * 4 * 100 * 65536


def test_a_wrapper_is_not_credited_with_the_product_inside_it(tmp_path):
    recorder = Recorder()
    recorder.op("aiter::gemm_a16w16", (8192, 8192), (8192, 8192), kernel="fill", us=2)
    assert summarize(recorder.write(tmp_path / "t.json")).modelled_share == 0


def test_a_family_that_the_recheck_lacks_is_inconclusive_and_no_excuse(tmp_path):
    recorder = Recorder()
    recorder.op("aten::mm", (64, 64), (64, 64), us=600)
    recorder.op("new::op", (64, 64), us=400)
    peak = {"tflops": {"bf16": 600}, "tb_per_s": 4}
    trace = {"rank": 0, "file": recorder.write(tmp_path / "t.json"), "peak": 0}
    ops = {"aten::mm": "gemm", "new::op": "new_family"}
    again = rederive({"traces": [trace], "peaks": [peak], "ops": ops, "comm_kernels": []})
    verdicts = [judge({"kind": "memory_bandwidth", "share": s}, again, 0.01) for s in (0.9, 0.3)]
    assert [each["verdict"] for each in verdicts] == ["inconclusive", "refuted"]
    assert "new family" in verdicts[0]["recheck"]


@pytest.mark.parametrize(
    ("op", "kernel", "category"),
    [
        ("fbgemm::jagged_index_select", "k", "Indexing"),
        ("fbgemm::f8f8bf16_rowwise", "cutlass_gemm", "GEMM"),
        ("", "triton_poi_fused_addmm_convolution_1", "Compiled"),
        ("", "triton_tem_fused_bmm_4", "GEMM"),
        ("", "triton_tem_fused_flex_attention_0", "Attention"),
        ("aiter::ck_moe_stage2", "k", "GEMM"),
        ("aten::tril", "k", "Elementwise"),
    ],
)
def test_category(op, kernel, category):
    assert category_of(op, kernel) == category


JSON = st.recursive(
    st.sampled_from([None, 0, -1, 3, 2**70, 0.5, "", "3", "True", "[2, 2]", "float", "int", {}]),
    lambda inner: st.lists(inner, max_size=4),
)


@given(st.data(), JSON)
def test_a_changed_argument_gives_a_cost_or_none(data, value):
    models = [
        m for family in FAMILIES.values() for m in (family.models | family.without_values).values()
    ]
    name, given, *_ = data.draw(st.sampled_from(COUNTS))
    parts = [json.loads(part) for part in inputs(*given).raw.split(b"\0")]
    data.draw(st.sampled_from(parts))[data.draw(st.integers(0, len(given) - 1))] = value
    call = Call(
        name, type(inputs())(b"\0".join(json.dumps(p).encode() for p in parts)), kernels=CHUNKS
    )
    for model in models:
        cost = call_cost(call, [("gemm", model)])
        assert cost is None or cost.bytes > 0
