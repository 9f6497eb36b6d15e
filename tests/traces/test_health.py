import json
import os

import pytest

from leverbook import gpu_timeline, op_summary, read_trace, summarize
from leverbook.traces import summary as summary_module
from support.traces import judged_claims, launched, span, write

START = 10**12


def kernels(count=100):
    return [
        e for i in range(count) for e in launched("k", START + 10 * i, START + 10 * i + 5, 8, i + 1)
    ]


@pytest.mark.parametrize("victims", [[0], [50], [50, 51], [99]])
def test_impossible_duration_is_dropped_wherever_it_is(tmp_path, victims):
    events = [*kernels(), span("Trace", "PyTorch Profiler (0)", START, 1100)]
    for victim in victims:
        events[2 * victim + 1]["dur"] = 3e6 + victim
    trace = read_trace(write(tmp_path / "t.json", events))
    assert gpu_timeline(trace)["busy"] == pytest.approx(0.008 * (100 - len(victims)))
    assert "impossible duration" in trace.warnings[0]
    assert trace.withheld is None


def test_slight_overlap_on_a_stream_is_kept(tmp_path):
    events = kernels()
    events[1]["dur"] = 30
    assert read_trace(write(tmp_path / "t.json", events)).warnings == []


def test_a_majority_of_zero_times_does_not_move_the_rest(tmp_path):
    events = kernels()
    for event in events[1:160:2]:
        event["ts"] = 0
    trace = read_trace(write(tmp_path / "t.json", events))
    assert (len(trace.gpu), trace.withheld) == (20, "80 of 100 GPU events had unusable times")


def stalled(stall_ms):
    """100 kernels of 1 ms, launched at once, of which the second starts `stall_ms` late."""
    starts = [START + 1000 * (i + stall_ms * (i > 0)) + 5 for i in range(100)]
    return [e for i, at in enumerate(starts) for e in launched("k", START + 3 * i, at, 1000, i + 1)]


def test_a_gpu_that_leaves_launched_work_waiting_is_not_called_starved(tmp_path):
    assert read_trace(write(tmp_path / "brief.json", stalled(9))).warnings == []
    trace = read_trace(write(tmp_path / "long.json", stalled(25)))
    assert trace.withheld is None
    assert "For 25 ms (20%) the GPU shows nothing" in trace.warnings[0]
    trace = read_trace(write(tmp_path / "most.json", stalled(300)))
    assert trace.withheld.startswith("for 75% of the time the GPU was held")
    assert "before the profiler starts" in trace.warnings[0]


def test_a_gpu_clock_that_is_ahead_is_no_stall(tmp_path):
    times = [START + 40_000 * i for i in range(9)]
    events = [e for i, at in enumerate(times) for e in launched("k", at, at + 30_000, 900, i + 1)]
    assert read_trace(write(tmp_path / "t.json", events)).warnings == []


def test_a_lost_communication_stream_withholds_the_verdict(tmp_path):
    lost = [
        span("user_annotation", "nccl:all_reduce", START + 503, 5),
        span("cuda_runtime", "cudaLaunchKernel", START + 504, 1, correlation=999),
    ]
    assert (
        "collectives is missing"
        in read_trace(write(tmp_path / "t.json", kernels() + lost)).withheld
    )


def test_launches_that_run_nothing_yet_are_no_loss(tmp_path):
    capture = [
        span("cuda_runtime", "cudaStreamBeginCapture", START - 90, 1),
        *(
            span("cuda_runtime", "cudaLaunchKernel", START - 80 + i, 1, correlation=500 + i)
            for i in range(30)
        ),
        span("cuda_runtime", "cudaStreamEndCapture", START - 10, 1),
    ]
    assert read_trace(write(tmp_path / "a.json", capture + kernels())).warnings == []
    still_queued = [event for i, event in enumerate(kernels()) if i < 160 or i % 2 == 0]
    trace = read_trace(write(tmp_path / "b.json", still_queued))
    assert (trace.withheld, len(trace.warnings)) == (None, 1)


def test_repeated_ids_go_to_the_latest_launch(tmp_path):
    events = [span("cpu_op", "aten::a", 0, 50), span("cpu_op", "aten::b", 1000, 50)]
    events += launched("k", 10, 20, 100, 7) + launched("k", 1010, 1020, 300, 7)
    trace = read_trace(write(tmp_path / "t.json", events))
    assert op_summary(trace).values.tolist() == [["aten::b", 0.3, 1], ["aten::a", 0.1, 1]]
    assert "repeat a correlation id" in trace.warnings[0]


def test_stale_warm_up_kernels_are_not_blamed_on_the_host(tmp_path):
    stale = span("kernel", "old", START - 5e6, 10, tid=7, pid=0, correlation=9999)
    path = write(
        tmp_path / "t.json",
        [stale, span("user_annotation", "ProfilerStep#1", START, 1000), *kernels()],
    )
    summary = summarize(path)
    assert summary.timeline["span"] > 5000
    assert summary.step_ms == pytest.approx(1.003)
    assert "outside the profiled steps" in summary.warnings[0]
    claims = judged_claims(path).values()
    assert sum(claim["share"] for claim in claims) == pytest.approx(0.2, abs=0.01)
    assert {claim["verdict"] for claim in claims} == {"verified"}


def test_custom_communication_kernels(tmp_path):
    events = kernels() + launched("My.Exchange<4>", START + 1000, START + 1010, 3000, 500, stream=9)
    path = write(tmp_path / "t.json", events, distributedInfo={"rank": 0, "world_size": 8})
    assert "--comm-kernel" in read_trace(path).warnings[0]
    claim = judged_claims(path, comm_kernels=["my.exchange<"])["communication"]
    assert (claim["share"], claim["verdict"]) == (pytest.approx(0.75, abs=0.01), "verified")


def test_cache_is_used_but_never_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = write(tmp_path / "t.json", kernels())
    assert summarize(path).timeline["busy"] == 0.8
    with monkeypatch.context() as patch:
        patch.setattr(summary_module, "summarize_trace", None)
        assert summarize(path).timeline["busy"] == 0.8

    before = path.stat()
    path.write_text(json.dumps({"traceEvents": kernels()}).replace('"dur": 8', '"dur": 4'))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert summarize(path).timeline["busy"] == 0.4

    for entry in (tmp_path / "cache").rglob("traces/*"):
        entry.write_bytes(entry.read_bytes()[:50])
    assert summarize(path).timeline["busy"] == 0.4
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert summarize(path).timeline["busy"] == 0.4
