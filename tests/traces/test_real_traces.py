import json

import pytest

from leverbook import InputError, gpu_timeline, op_summary, read_trace, summarize
from leverbook.diagnosis import diagnose
from support import SHARED_DATA
from support.traces import judged_claims


def expectations(folder):
    path = SHARED_DATA / folder / "expected.json"
    cases = json.loads(path.read_text()) if path.exists() else {"absent": {}}
    return pytest.mark.parametrize(("name", "expected"), cases.items(), ids=list(cases))


def assert_timeline(trace, expected):
    timeline = gpu_timeline(trace)
    if expected.get("timeline_ms") is None:
        assert timeline is None
    else:
        assert timeline.to_dict() == pytest.approx(expected["timeline_ms"], abs=1e-6)


@expectations("traces")
def test_real_trace_matches_the_known_answers(data, name, expected):
    path = data / "traces" / name
    trace, summary = read_trace(path), summarize(path)
    assert_timeline(trace, expected)
    assert summary.events["events"].sum() == expected.get("gpu_events", 0)
    assert sum(summary.time_ms.values()) == pytest.approx(summary.window_ms)
    if "top_ops" in expected:
        top = op_summary(trace).head(5).to_dict("records")
        found = [row for row in top if row["name"].startswith("aten::")]
        assert found == [pytest.approx(row, abs=1e-6) for row in expected["top_ops"]]
    if "dataloader_share" in expected:
        share = summary.time_ms["dataloader"] / summary.window_ms
        assert share == pytest.approx(expected["dataloader_share"], abs=1e-4)
    for gemm in expected.get("gemms", []):
        shape = ", ".join("×".join(map(str, dims)) for dims in gemm["input_dims"] if dims)
        rows = summary.roofline
        (row,) = rows[(rows["op"] == gemm["name"]) & (rows["shape"] == shape)].to_dict("records")
        assert row["flops_per_call"] == gemm["flops_per_call"]
        assert row["bytes_per_call"] == gemm["bytes_per_call"]
        assert row["tflops_per_s"] == pytest.approx(gemm["tflops_per_s"], abs=2e-3)


@expectations("traces")
@pytest.mark.long_after_first
def test_recheck_agrees_on_a_real_trace(data, name, expected):
    claims = judged_claims(data / "traces" / name)
    # In the SGLang trace, kernels wait 463 ms behind work that was not recorded.
    assert bool(claims) != name.startswith(("mtia", "mi300x_sglang"))
    for claim in claims.values():
        assert claim["verdict"] == "verified"
        assert claim["rechecked_share"] == pytest.approx(claim["share"], abs=1e-3)
    assert sum(claim["share"] for claim in claims.values()) <= 1 + 1e-9


@expectations("damaged-traces")
def test_damaged_trace_gets_its_outcome(data, name, expected):
    path = data / "damaged-traces" / name
    if expected["outcome"] == "refuse":
        with pytest.raises(InputError, match=name):
            read_trace(path)
        return
    trace = read_trace(path)
    assert_timeline(trace, expected)
    assert bool(trace.warnings) == (expected["outcome"] != "clean")
    assert all(claim["verdict"] == "verified" for claim in judged_claims(path).values())


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("cpu_ddp_workers0", "dataloader"),
        ("v100_resnet50_workers0.json.gz", "dataloader"),
        ("mi300x_resnet_ddp.json.gz", "communication"),
        ("h100_bert.json.gz", "host_dispatch"),
    ],
)
def test_known_bottleneck_is_blamed(data, name, kind):
    assert diagnose(judged_claims(data / "traces" / name).values()) == kind


@pytest.mark.parametrize("name", ["missing_stream.json", "no_gpu_events.json", "ts_zero.json"])
def test_lost_events_withhold_the_verdict(data, name):
    assert judged_claims(data / "damaged-traces" / name) == {}
    assert "Record again" in read_trace(data / "damaged-traces" / name).warnings[-1]


def test_step_time_is_the_pace_of_the_gpu_not_of_the_host(data):
    summary = summarize(data / "traces" / "mi300x_resnet_ddp.json.gz")
    assert summary.steps["host_ms"].max() < 17
    # 56.518 ms pass between the end of the earlier work and the end of the third step.
    assert summary.step_ms == pytest.approx(56.518 / 3, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("mi300x_bert", "MI300X"),
        ("h100_bert", "H100"),
        ("a100_event_sync", "A100-40GB"),
        ("mi250_rocm62", None),
        ("vllm_piecewise_graphs", None),
    ],
)
def test_only_a_known_device_has_a_peak(data, name, peak):
    summary = summarize(data / "traces" / f"{name}.json.gz")
    assert (summary.peak and summary.peak.name) == peak
    assert peak or summary.roofline["roofline_ms"].isna().all()
