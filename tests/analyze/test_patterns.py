"""Each pattern on a simulated job that has it, and on the same job once it is cured."""

import pytest
import yaml

from leverbook import diagnosis
from leverbook.diagnosis import PATTERNS
from leverbook.reports.findings import answer_sentence
from support import ROOT
from support.program import SQUARE, record
from support.traces import analyzed, by_pattern, span, write

MI300X = "AMD Instinct MI300X"
TOKENS, SCORES, HEADS = [16384, 4096], [256, 1024, 1024], [256, 1024, 64]


def slow_loader(p, n, ill):
    with p.line("data.py(12): decode"):
        p.load(6000 if ill else 50)
    p.products(40)
    p.item()


def launch_bound(p, n, ill):
    p.host_us = 30 if ill else 0
    for _ in range(100):
        p.op("aten::mm", [[64, 512], [512, 512]], 5, "nvjet_tst_bf16_64x8")


def blocking_sync(p, n, ill):
    for _ in range(8):
        p.products(5)
        with p.line("train.py(40): log"):
            p.item() if ill else None
            p.now += 600


def pageable_copy(p, n, ill):
    p.copy_in(4000) if ill else p.copy_in(2000, "Pinned", blocks=False)
    p.products(40)


def exposed_copy(p, n, ill):
    p.copy_in(3000 if ill else 10, "Pinned", blocks=False)
    p.products(40)


def allocator_churn(p, n, ill):
    p.products(40)
    for call in ["Free", "Malloc"] * 3 * ill:
        p.wait(call, 500)


def host_stall(p, n, ill):
    p.products(40)
    with p.line("train.py(63): save"):
        p.now += 20_000 if ill else 4000


def recompilation(p, n, ill):
    if ill:
        with p.note("entire_frame_compile (dynamo_timed)"):
            p.now += 50_000
    p.products(40)


def unfused_attention(p, n, ill):
    for _ in range(3):
        p.products(10)
        with p.line("model.py(31): attend"):
            if ill:
                p.op("aten::bmm", [HEADS, [256, 64, 1024]], 250, "nvjet_tst_bf16_128x128")
                p.op("aten::mul", [SCORES], 400)
                p.op("aten::_softmax", [SCORES], 450, "softmax_warp_forward")
                p.op("aten::bmm", [SCORES, HEADS], 250, "nvjet_tst_bf16_128x64")
            else:
                p.op("aten::_flash_attention_forward", [], 250, "flash_fwd_kernel")


def unfused_chain(p, n, ill):
    for _ in range(4):
        p.products(5)
        for name in ("pow", "add", "tanh", "mul") if ill else ():
            p.op(f"aten::{name}", [TOKENS], 100)
        if not ill:
            p.op("triton_poi_fused_add_mul_pow_tanh_0", [TOKENS] * 2, 100, "triton_poi_fused_0")


def unfused_optimizer(p, n, ill):
    p.products(20)
    with p.note("Optimizer.step#AdamW.step"):
        for name in ["mul_", "lerp_", "addcmul_", "sqrt", "addcdiv_"] * 20 * ill:
            p.op(f"aten::{name}", [[2048, 4096]], 15)
        if not ill:
            p.op("aten::_fused_adamw_", [], 550, "multi_tensor_apply_kernel<FusedAdamMathFunctor>")


def layout_transposes(p, n, ill):
    for _ in range(10):
        with p.host_op("aten::cudnn_convolution"):
            for _ in range(2 * ill):
                p.launch("void cudnn::engines_precompiled::nchwToNhwcKernel<__half>", 100)
            p.launch("sm90_xmma_fprop_implicit_gemm_f16f16_f16f32_nhwc", 500)


def fp32_matmul(p, n, ill):
    for _ in range(10 * ill):
        p.op("aten::mm", SQUARE, 400, "sm80_xmma_gemm_f32f32_f32f32_f32_nn", "float")
    p.products(10 * (not ill))


def tf32_matmul(p, n, ill):
    for _ in range(10 * ill):
        p.op("aten::mm", SQUARE, 300, "sm90_xmma_gemm_f32f32_tf32f32_f32_nn", "float")
    p.products(10 * (not ill))


def inefficient_gemm(p, n, ill):
    p.products(40)
    vocabulary, us = (50257, 9000) if ill else (50304, 2800)
    p.op("aten::mm", [[4096, 4096], [4096, vocabulary]], us, "cutlass_bf16_gemm")


def slow_kernel(p, n, ill):
    p.products(20)
    p.op("aten::native_layer_norm", [TOKENS], 600 if ill else 150, "layer_norm_kernel")


def small_collectives(p, n, ill):
    p.products(20)
    for number in range(100 * ill):
        p.all_reduce(1024 * (1 + number % 5), 25)
    if not ill:
        p.all_reduce(307_200, 100)


def exposed_collectives(p, n, ill):
    with p.note("DistributedDataParallel.forward"):
        p.products(40)
    p.all_reduce(2**26, 4000 if ill else 2000)


def profiler_overhead(p, n, ill):
    for _ in range(50):
        for _ in range(4):
            with p.host_op("aten::as_strided"):
                p.now += 20 if ill else 0.3
            p.now += 16 * ill
        p.products(1, 60)


# What the advice for each fault must hold.
FAULTS = {
    slow_loader: ("num_workers=4", "data.py(12)"),
    launch_bound: ("reduce-overhead", "aten::mm"),
    blocking_sync: ("aten::item", "train.py(40)"),
    pageable_copy: ("pin_memory=True",),
    exposed_copy: ("stream of its own",),
    allocator_churn: ("empty_cache", "PYTORCH_CUDA_ALLOC_CONF"),
    host_stall: ("train.py(63)",),
    recompilation: ("TORCH_LOGS=recompiles",),
    unfused_attention: ("scaled_dot_product_attention", "256×1024×1024", "model.py(31)"),
    unfused_chain: ("pow, add, tanh, mul over 16384×4096", "torch.compile"),
    unfused_optimizer: ("AdamW(model.parameters(), ..., fused=True)",),
    layout_transposes: ("channels_last",),
    fp32_matmul: ("bfloat16", "4096×4096"),
    tf32_matmul: ("bfloat16",),
    inefficient_gemm: ("from 50,257 to 50,304",),
    slow_kernel: ("native_layer_norm",),
    small_collectives: ("100 small all-reduces a step",),
    exposed_collectives: ("bf16_compress_hook",),
    profiler_overhead: ("with_stack=False",),
}
# Their cure leaves a smaller form of the same fault.
PARTLY_CURED = (exposed_collectives,)
CATALOG = yaml.safe_load((ROOT / "parameters/levers/pytorch.yaml").read_text())
LEVERS = {lever["id"] for lever in CATALOG["levers"]}


def run(tmp_path, job, ill=True, **machine):
    path = record(tmp_path / f"{ill}.json", lambda p, n: job(p, n, ill), **machine)
    return analyzed(path, verify=ill)


@pytest.mark.parametrize("job", FAULTS, ids=lambda job: job.__name__)
@pytest.mark.slow
def test_fault_is_named_first_and_priced_as_its_cure_saves(tmp_path, job):
    (ill, before), (cured, after) = run(tmp_path, job), run(tmp_path, job, ill=False)
    best = ill["advice"][0]
    assert (best["pattern"], best["verdict"]) == (job.__name__, "verified")
    assert all(words in str(best) for words in FAULTS[job])
    assert set(best["levers"]) <= LEVERS
    assert best["low_ms"] < best["saving_ms"] <= best["high_ms"] <= best["stake_ms"] + 1e-9
    assert before.step_ms - best["saving_ms"] == pytest.approx(
        after.step_ms, abs=before.step_ms / 10
    )
    assert before.unchanged_ms.mean() == pytest.approx(before.job.recorded_ms, rel=0.01)
    assert job in PARTLY_CURED or job.__name__ not in by_pattern(cured)


def test_every_pattern_has_a_case():
    elsewhere = {"cold_start", "straggler", "pipeline_bubble"}
    assert {job.__name__ for job in FAULTS} | elsewhere == set(PATTERNS)


def test_start_up_is_no_fault_of_the_job(tmp_path):
    def job(p, n, ill):
        for call in ["Free", "Malloc"] * 2 * (n == 0):
            p.products(1)
            p.wait(call, 200_000)
        p.products(40)

    result, _ = run(tmp_path, job)
    assert [(one["pattern"], one["changes_job"]) for one in result["advice"]] == [
        ("cold_start", False)
    ]


def tuned(p, n, ill):
    p.products(40)


def hidden_loader(p, n, ill):
    p.load(3000, "MultiProcessing")
    p.products(40)


def sync_with_no_gap_after_it(p, n, ill):
    p.products(100)
    p.item()


def item_of_a_cpu_tensor(p, n, ill):
    p.products(40)
    for _ in range(50):
        with p.host_op("aten::item"):
            p.now += 20


def full_launch_queue(p, n, ill):
    p.products(600)


def softmax_of_a_loss(p, n, ill):
    p.products(40)
    p.op("aten::_softmax", [[16384, 32768]], 800, "cunn_SoftMaxForward")


@pytest.mark.parametrize(
    "job",
    [
        tuned,
        hidden_loader,
        sync_with_no_gap_after_it,
        item_of_a_cpu_tensor,
        full_launch_queue,
        softmax_of_a_loss,
    ],
)
def test_false_alarm_gets_no_advice_and_says_so(tmp_path, job):
    result, _ = run(tmp_path, job)
    assert (result["advice"], result["diagnosis"]) == ([], "healthy")
    assert "nothing worth changing" in answer_sentence(result)


def test_faster_kernels_are_not_advised_while_the_gpu_waits_for_launches(tmp_path):
    result, _ = run(tmp_path, fp32_matmul, host_us=900)
    assert "fp32_matmul" not in by_pattern(result)


def test_attention_is_found_by_kernel_names_alone(tmp_path):
    def job(p, n, ill):
        softmax = "void softmax_warp_forward<c10::Half, c10::Half, float, 10, false, false>"
        for kernel in [
            "h16816gemm_nt",
            "at::native::elementwise_kernel",
            softmax,
            "h16816gemm_nn",
        ] * 4:
            p.launch(kernel, 300)

    assert run(tmp_path, job)[0]["advice"][0]["pattern"] == "unfused_attention"


def test_workers_that_set_the_pace_come_before_every_other_change(tmp_path):
    def job(p, n, ill):
        p.load(6000, "MultiProcessing")
        fp32_matmul(p, n, ill)
        p.item()

    advice = by_pattern(run(tmp_path, job)[0])
    assert "do not keep up" in advice["slow_loader"]["finding"]
    assert advice["fp32_matmul"]["after"] == [advice["slow_loader"]["title"]]
    assert advice["fp32_matmul"]["low_ms"] == 0


@pytest.mark.parametrize(
    ("job", "device", "words"),
    [
        (fp32_matmul, "Tesla V100-SXM2-32GB", "torch.float16"),
        (layout_transposes, MI300X, "PYTORCH_MIOPEN_SUGGEST_NHWC"),
        (inefficient_gemm, MI300X, "PYTORCH_TUNABLEOP_ENABLED"),
        (launch_bound, MI300X, "HIP graph"),
    ],
)
def test_change_fits_the_gpu(tmp_path, job, device, words):
    assert words in str(by_pattern(run(tmp_path, job, device=device)[0])[job.__name__])


def test_kernels_without_a_model_are_never_healthy(tmp_path):
    result, _ = run(tmp_path, lambda p, n, ill: [p.launch("my_kernel", 500) for _ in range(20)])
    assert (result["advice"], result["diagnosis"], result["modelled_share"]) == ([], "unknown", 0)
    assert "record_shapes=True" in result["why_unknown"]


def test_a_trace_of_the_cpu_alone_is_never_healthy(tmp_path):
    ops = [span("cpu_op", "aten::mm", 1000 * number, 999) for number in range(20)]
    result, _ = analyzed(write(tmp_path / "t.json", ops))
    assert (result["diagnosis"], result["modelled_share"]) == ("unknown", None)
    assert "ProfilerActivity.CUDA" in result["why_unknown"]


def test_idle_time_is_not_blamed_on_the_host_where_only_kernels_were_recorded(tmp_path):
    kernels = [span("kernel", "gemm", 1000 * n, 250, tid=7, pid=0) for n in range(100)]
    result, _ = analyzed(write(tmp_path / "t.json", kernels))
    assert (
        answer_sentence(result) == "75% of the time is idle, and the recording does not show why."
    )
    assert "ProfilerActivity.CPU" in result["claims"][0]["next_step"]


def test_a_detector_that_fails_is_named_and_costs_no_other_advice(tmp_path, monkeypatch):
    _, ill = run(tmp_path, slow_loader)
    _, well = run(tmp_path, tuned, ill=False)
    broken = PATTERNS["cold_start"]._replace(find=lambda *_: [][0])
    monkeypatch.setitem(PATTERNS, "cold_start", broken)
    assert diagnosis.advise(ill)[0].pattern == "slow_loader"
    assert diagnosis.advise(well) == []
    inputs = diagnosis.find_inputs(str(tmp_path), None)
    result = diagnosis.analysis_result(
        inputs, well.job.recording, [], [], failed_searches=well.warnings
    )
    assert result["diagnosis"] == "unknown"
    assert "`cold_start` failed (IndexError" in result["why_unknown"]


def test_an_ada_card_with_20_in_its_name_has_bf16(tmp_path):
    result, _ = run(tmp_path, fp32_matmul, device="NVIDIA RTX 2000 Ada Generation")
    assert "torch.bfloat16" in by_pattern(result)["fp32_matmul"]["snippet"]


@pytest.mark.parametrize("narrow", ["nvjet_tst_256x128_64x4", "Cijk_Alik_Bljk_HHS_BH_MT256x128"])
@pytest.mark.parametrize("wide", ["sm80_xmma_gemm_f32f32_f32f32", "sm90_xmma_gemm_f32f32_tf32f32"])
def test_a_job_in_16_bits_is_not_told_to_turn_autocast_on(tmp_path, narrow, wide):
    def job(p, n, ill):
        for kernel in [narrow, narrow, wide] * 10:
            p.launch(kernel, 300)

    assert not any("autocast" in (one["snippet"] or "") for one in run(tmp_path, job)[0]["advice"])


@pytest.mark.parametrize(
    ("device", "dtype", "words"),
    [
        ("NVIDIA H100 80GB HBM3", "float", "in 16 bits"),
        ("Tesla V100-SXM2-32GB", "c10::Half", "newer"),
    ],
)
def test_flash_attention_is_not_advised_where_it_cannot_run(tmp_path, device, dtype, words):
    def job(p, n, ill):
        inputs = {
            "Input Dims": [[8, 1024, 16, 64]] * 3 + [[]] * 7,
            "Input type": [dtype] * 3 + [""] * 5 + ["Scalar"] * 2,
            "Concrete Inputs": [""] * 8 + ["0.", "0"],
        }
        with p.within("cpu_op", "aten::_efficient_attention_forward", **inputs):
            p.launch("fmha_cutlassF", 20_000)

    advice = by_pattern(run(tmp_path, job, device=device)[0])["slow_kernel"]
    assert words in advice["change"] and "FLASH" not in str(advice["snippet"])


def test_a_limit_above_the_kernels_own_target_fails_no_search(tmp_path):
    def job(p, n, ill):
        p.op("aten::add", [TOKENS], 100)
        p.products(20, 195)
        p.op("aten::native_layer_norm", [TOKENS], 120, "layer_norm_kernel")

    _, what_if = run(tmp_path, job, ill=False)
    what_if.limits = diagnosis.AdviceLimits(slow_below=0.99)
    assert "slow_kernel" not in [one.pattern for one in diagnosis.advise(what_if)]
    assert what_if.warnings == []
