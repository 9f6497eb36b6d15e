"""Time by phase, annotation and module; steps of several marks; and several GPUs in a file."""

import pytest

from leverbook import read_trace, summarize
from leverbook.traces import Recording, breakdown, gpu_timeline, kernel_table, read_recording
from leverbook.traces.summary import summarize_gpus
from support.ops import Recorder
from support.traces import judged_claims, launched, span, write


def times(recording, key):
    table = breakdown(recording, key)
    return dict(zip(table[key], table["ms"].round(6), strict=True))


@pytest.mark.parametrize("is_closure", [False, True])
def test_backward_work_goes_to_its_forward_module(tmp_path, is_closure):
    recorder = Recorder()
    recorder.op("aten::mm", (64, 32), (32, 16), kernel="gemm", **{"Sequence number": 7})
    recorder.wrap("nn.Module: Linear_3", 1001, "python_function")
    recorder.op("aten::relu", (64, 16), us=500, **{"Sequence number": 8})
    recorder.wrap("nn.Module: Mlp_0", 1000, "python_function")
    recorder.op("MmBackward0", us=2000, tid=2, **{"Sequence number": 7})
    recorder.wrap("my loss", 1100)
    recorder.op("aten::linalg_vector_norm", (64,), us=100)
    recorder.op("aten::add_", (64,), (64,), 1, us=200)
    recorder.wrap("Optimizer.step#SGD.step", 990 if is_closure else 1200)
    recording = read_recording(recorder.write(tmp_path / "t.json"))
    assert times(recording, "phase") == {"backward": 2, "forward": 1.5, "optimizer": 0.3}
    assert times(recording, "module") == {"Mlp > Linear": 3, "Mlp": 0.5, "": 0.3}
    assert (
        times(recording, "annotation")["Optimizer.step#SGD.step > " * is_closure + "my loss"] == 2
    )
    row = kernel_table(recording).set_index("kernel").loc["gemm"]
    assert (row["op"], row["shape"], row["module"]) == ("aten::mm", "64×32, 32×16", "Mlp > Linear")
    assert 0 < row["efficiency"] < 1


def test_work_with_no_launch_is_in_no_phase(tmp_path):
    recorder = Recorder()
    recorder.events.append(span("kernel", "gemm", 500, 500, tid=7, pid=0, correlation=1))
    recorder.op("aten::mm", (64, 32), (32, 16))
    recording = read_recording(recorder.write(tmp_path / "t.json"))
    assert times(recording, "phase") == {"forward": 1, "(no recorded launch)": 0.5}
    assert breakdown(Recording(), "module").empty


@pytest.mark.slow
def test_a_real_model_on_the_cpu(tmp_path):
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    model = torch.nn.Sequential(torch.nn.Conv1d(4, 8, 3), torch.nn.Linear(6, 5))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train():
        model(torch.ones(2, 4, 8, requires_grad=True)).sum().backward()
        optimizer.step()

    with FlopCounterMode(display=False) as counter:
        train()
    with torch.profiler.profile(record_shapes=True, with_stack=True) as profiler:
        train()
    profiler.export_chrome_trace(str(tmp_path / "t.json"))
    summary = summarize(tmp_path / "t.json")
    places = set(summary.work[["op", "phase", "module"]].itertuples(index=False, name=None))
    assert ("aten::convolution_backward", "backward", "Sequential > Conv1d") in places
    assert ("aten::addmm", "forward", "Sequential > Linear") in places
    assert ("aten::add_", "optimizer", "") in places
    # PyTorch's counter leaves out the addition of the bias.
    assert summary.matrix_flops()["fp32"] == pytest.approx(counter.get_total_flops() + 16 * 5)


def marked_steps(tmp_path, numbers, updates=(), **header):
    """Steps of 1 ms with the GPU always busy, each at the time that its number gives."""
    events = []
    for number in numbers:
        at = 1000 * number
        events.append(span("user_annotation", f"ProfilerStep#{number}", at, 1000))
        events += launched("k", at + 1, at + 5, 1000, number)
        events += [span("user_annotation", "Optimizer.step#A.step", at + 900, 9)] * (
            number in updates
        )
    return write(tmp_path / "t.json", events, **header)


def test_micro_batches_join_into_whole_updates_only(tmp_path):
    summary = summarize(marked_steps(tmp_path, range(1, 11), updates=(2, 5, 8)))
    assert summary.steps["step"].tolist() == [5, 8]
    assert summary.step_ms == pytest.approx(3)
    assert "3 micro-batches count as one step" in summary.warnings[0]


@pytest.mark.parametrize(
    ("updates", "warns"), [((4,), True), ((1, 2, 4, 5), True), ((1, 2, 3, 4), False), ((), False)]
)
def test_irregular_updates_leave_the_steps_alone(tmp_path, updates, warns):
    summary = summarize(marked_steps(tmp_path, range(1, 6), updates))
    assert summary.step_ms == pytest.approx(1)
    assert any("micro-batch" in warning for warning in summary.warnings) == warns


def test_time_between_cycles_is_no_ones_fault(tmp_path):
    path = marked_steps(tmp_path, [1, 2, 11, 12, 21, 22])
    summary = summarize(path)
    assert (summary.step_ms, summary.window_ms) == pytest.approx((1, 6))
    assert judged_claims(path) == {}


@pytest.mark.parametrize(("second_us", "gpus"), [(1000, ["0", "1"]), (2, [None])])
def test_each_gpu_that_works_gets_a_summary(tmp_path, second_us, gpus):
    first, second = launched("k", 1000, 1005, 1000, 1), launched("k", 1010, 2005, second_us, 2)
    second[1]["pid"] = 1
    summaries = summarize_gpus(write(tmp_path / "t.json", first + second))
    assert [summary.source.gpu_id for summary in summaries] == gpus
    assert len(summaries[-1].load().gpu) == 2 // len(gpus)


@pytest.mark.parametrize(
    ("kernel", "is_communication"),
    [
        ("void (anonymous namespace)::one_shot_all_reduce_kernel<float>(float**)", True),
        ("void flashinfer::allreduce_fusion_kernel_oneshot_lamport<1>()", True),
        ("nvshmemi_barrier_on_stream_kernel", True),
        ("void internode_ll::dispatch<true, 3, 10, 7168>(void*)", True),
        ("void userbuffers_fp16_sum_inplace_gpu_rw_ag<8>(int)", True),
        ("void small_gather_kernel<float>(float*)", False),
        ("triton_poi_fused_all_reduce_add_3", False),
        ("void norm_kernel<BlockAllReduce<Sum>>(float*)", False),
        ("void at::native::_scatter_gather_elementwise_kernel<128>", False),
    ],
)
def test_communication_is_known_by_the_kernels_own_name(tmp_path, kernel, is_communication):
    path = write(tmp_path / "t.json", launched(kernel, 1000, 1005, 1000, 1))
    assert gpu_timeline(read_trace(path))["exposed_comm"] == is_communication
    assert [c["verdict"] for c in judged_claims(path).values()] == ["verified"] * is_communication


@pytest.mark.parametrize(
    ("mark", "kind"),
    [
        ("[_EvaluationLoop].val_next", "dataloader"),
        ("Data Loading", "dataloader"),
        ("get_batch", "dataloader"),
        ("batch_norm_update", "host_other"),
    ],
)
def test_a_wait_for_data_is_known_by_its_mark(tmp_path, mark, kind):
    events = [*launched("k", 1000, 1005, 1000, 1), *launched("k", 5000, 5005, 1000, 2)]
    events.append(span("user_annotation", mark, 1100, 3890))
    claim = next(iter(judged_claims(write(tmp_path / "t.json", events)).values()))
    assert (claim["kind"], claim["verdict"]) == (kind, "verified")


@pytest.mark.parametrize(("earlier_us", "share"), [(1000, 1), (3000, 0.25)])
def test_work_from_before_the_recording_has_the_model_of_its_repeat(tmp_path, earlier_us, share):
    recorder = Recorder()
    recorder.events.append(span("kernel", "gemm", 1000, earlier_us, tid=7, pid=0, correlation=1))
    recorder.gpu_us += earlier_us
    recorder.op("aten::mm", (64, 32), (32, 16), kernel="gemm")
    assert summarize(recorder.write(tmp_path / "t.json")).modelled_share == share


def test_frames_keep_their_nanoseconds_on_the_fast_path(tmp_path):
    starts = [8_700_000_000_000_000 + 1237 * number for number in range(12_000)]
    lines = (
        f'{{"ph": "X", "cat": "python_function", "name": "f", "pid": 1, "tid": 1, '
        f'"ts": {ns // 1000}.{ns % 1000:03}, "dur": 0.5, "args": {{"pad": "{"x" * 200}"}}}}'
        for ns in starts
    )
    (path := tmp_path / "t.json").write_text(f'{{"traceEvents": [{",".join(lines)}]}}')
    trace = read_trace(path)
    assert (trace.frames["start_ns"] + trace.origin_ns).tolist() == starts
