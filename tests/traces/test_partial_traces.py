"""A trace that lost part of its events gives the whole one's answer, or none."""

import gzip
import json
import os

import pytest

from leverbook import InputError, gpu_timeline, read_trace, summarize
from leverbook.traces import read_recording
from support.traces import judged_claims, launched, span, write

START = 10**12


def steps(count=4, kernels=10):
    """The host launches a step in 0.1 ms, and the GPU runs it in 1 ms."""
    host, gpu = [], []
    for step in range(count):
        host.append(span("user_annotation", f"ProfilerStep#{step}", START + 100 * step, 100))
        for i in range(step * kernels, (step + 1) * kernels):
            host.append(span("cpu_op", "aten::relu", START + 10 * i, 8))
            gpu += launched("k", START + 10 * i + 1, START + 5 + 100 * i, 100, i + 1)
    return host, gpu


@pytest.mark.parametrize(
    "name",
    ["h100_qwen.json.gz", "two_of_128_ranks/rank-0.json.gz", "cpu_ddp_workers4/rank-0.json.gz"],
)
@pytest.mark.parametrize("kept", [0.2, 0.8, 0.9])
def test_a_real_trace_cut_short_gets_no_verdict(data, tmp_path, name, kept):
    text = gzip.decompress((data / "traces" / name).read_bytes())
    (tmp_path / "cut.json").write_bytes(text[: int(len(text) * kept)])
    trace = read_trace(tmp_path / "cut.json")
    assert "cut off" in trace.withheld
    assert "Copy the file again" in trace.warnings[-1]


def test_a_cut_that_takes_little_keeps_the_verdict_and_the_whole_steps(tmp_path):
    host, gpu = steps(count=20)
    (tmp_path / "t.json").write_text(json.dumps({"traceEvents": host + gpu[:-10]})[:-2])
    summary = summarize(tmp_path / "t.json")
    assert (summary.withheld, summary.step_ms) == (None, 1)
    assert summary.steps["role"].iloc[-1] == "cut short"


def test_a_step_with_work_still_queued_does_not_set_the_pace(tmp_path):
    host, gpu = steps()
    assert summarize(write(tmp_path / "t.json", host + gpu[:-10] + gpu[-10::2])).step_ms == 1


def test_host_steps_are_not_the_pace_of_unlinked_gpu_work(tmp_path):
    host, gpu = steps()
    assert summarize(write(tmp_path / "a.json", host + gpu[1::2])).step_ms is None
    assert summarize(write(tmp_path / "b.json", host + gpu[1:8:2])).step_ms == pytest.approx(0.1)


def test_an_unlabelled_stream_lost_in_a_distributed_job(tmp_path):
    host, gpu = steps(count=20)
    lost = [
        span("cuda_runtime", "cudaLaunchKernel", START + at, 1, correlation=at) for at in (509, 909)
    ]
    path = write(tmp_path / "t.json", host + gpu + lost, distributedInfo={"world_size": 8})
    assert "collectives is missing" in read_trace(path).withheld


def test_a_last_event_of_seconds_needs_no_recording_span_to_be_dropped(tmp_path):
    host, gpu = steps()
    gpu[-1]["dur"] = 3e6
    assert gpu_timeline(read_trace(write(tmp_path / "a.json", host + gpu)))["span"] == 3.9
    assert gpu_timeline(read_trace(write(tmp_path / "b.json", gpu[-2:])))["span"] == 3000


@pytest.mark.parametrize(
    "event", [span("python_function", "a.py(1): f", 5, 30), span("kernel", "k", 7, 0)]
)
def test_a_trace_in_which_nothing_takes_time_gets_no_verdict(tmp_path, event):
    assert "takes any time" in read_trace(write(tmp_path / "t.json", [event])).withheld


def test_a_damaged_header_still_gives_the_rank(tmp_path):
    header = '{"distributedInfo": {"rank": 3.0, "pg_config": [{"pg_desc": , "x": inf}]}, '
    (tmp_path / "t.json").write_text(f'{header}"traceEvents": {json.dumps(steps()[1])}}}')
    assert read_trace(tmp_path / "t.json").rank == 3


def test_arguments_beyond_repair_may_hold_braces(tmp_path):
    gpu = steps()[1]
    gpu[1]["args"] = {"kernel": "f<{lambda()#1}>", "grid": "BAD", **gpu[1]["args"]}
    (tmp_path / "t.json").write_text(json.dumps(gpu).replace('"BAD"', "0x7f"))
    assert (read_trace(tmp_path / "t.json").gpu["launch"] >= 0).sum() == 40


def test_a_lost_block_counts_as_many_events(tmp_path):
    host, gpu = steps(count=20)
    text = json.dumps(host + gpu).encode()
    (tmp_path / "t.json").write_bytes(text[:2000] + bytes(16_000) + text[18_000:])
    assert "unreadable" in read_trace(tmp_path / "t.json").withheld


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"schemaVersion": 1, "deviceProperties": [{"id": 0, "na', "cut off before its events"),
        ('{"a": {' + '"traceEvents": [], ' * 100_000 + '"b": 1}}', "not a PyTorch profiler trace"),
    ],
    ids=["cut", "nested"],
)
def test_a_file_with_no_events_is_refused_for_its_real_cause(tmp_path, text, cause):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_trace(tmp_path / "t.json")


def test_a_capture_with_no_rank_does_not_join_a_complete_job(tmp_path):
    for rank in (0, 1):
        write(
            tmp_path / f"{rank}.json", steps()[1], distributedInfo={"rank": rank, "world_size": 2}
        )
    write(tmp_path / "warm_up.json", steps()[1])
    recording = read_recording(tmp_path)
    assert (len(recording), list(recording.skipped)) == (2, [tmp_path / "warm_up.json"])


def test_a_stray_file_whose_name_is_not_utf8(tmp_path):
    write(tmp_path / "t.json", steps()[1])
    (tmp_path / os.fsdecode(b"caf\xe9.json")).write_text("[1]")
    recording = read_recording(tmp_path)
    assert recording.files()["file"].tolist() == ["t.json", "caf?.json"]
    assert recording.warnings[0].startswith("Skipped caf?.json")


def test_two_captures_by_one_worker_are_one_rank(tmp_path):
    for name in ("n1_77.1700000000001", "n1_77.1700000000002", "n1_78.1700000000003"):
        write(tmp_path / f"{name}.pt.trace.json", steps()[1])
    recording = read_recording(tmp_path)
    assert [summary.path.name[:5] for summary in recording.summaries] == ["n1_77", "n1_78"]


def test_a_prefetching_thread_is_blamed_only_while_the_loop_runs_no_op(tmp_path):
    events = [
        span("user_annotation", "ProfilerStep#1", START, 1000),
        span("user_annotation", "enumerate(DataLoader)#_Iter.__next__", START, 1000, tid=2),
        span("cpu_op", "aten::relu", START, 700),
        *launched("k", START, START, 100, 1),
        *launched("k", START + 690, START + 900, 100, 2),
    ]
    claims = judged_claims(write(tmp_path / "t.json", events))
    found = {kind: (claim["share"], claim["verdict"]) for kind, claim in claims.items()}
    assert found == {"host_dispatch": (0.6, "verified"), "dataloader": (0.2, "verified")}
