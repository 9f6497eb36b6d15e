import gzip
import json
import os
import subprocess
import sys

import pytest

from leverbook import InputError, traces
from leverbook.parallel import Executor
from leverbook.reports.findings import answer_sentence
from leverbook.traces.synthetic import SyntheticJob, simulate
from support.traces import judged_claims, launched, planted, span, write

LATE = {"ranks": 4, "logging_ms": 0, "late_ms": {2: 20}}


def straggler_of(folder):
    recording = traces.read_recording(folder)
    return traces.find_straggler(recording, traces.match_collectives(recording))


def test_straggler_is_named_whatever_the_clocks(tmp_path):
    offsets = {1: -7000.0, 2: 2500.25}
    recording = traces.read_recording(planted(tmp_path, **LATE, clock_offset_ms=offsets))
    matched = traces.match_collectives(recording)
    late = traces.find_straggler(recording, matched)
    assert (late.rank, late.host, late.kind) == (2, "node02", "dataloader")
    assert "data.py(31): decode" in late.place
    found = traces.clock_offsets(recording, matched)["offset_ms"].tolist()
    assert found == pytest.approx([0, -7000, 2500.25, 0], abs=1e-3)
    (row,) = traces.collective_table(recording, matched).to_dict("records")
    assert row["reach"] == "between nodes"
    assert row["algorithm_gb_per_s"] == pytest.approx(88 * 2**20 / 0.5e6)
    assert row["bus_gb_per_s"] == pytest.approx(1.5 * row["algorithm_gb_per_s"])


def test_a_late_host_is_named(tmp_path):
    late = straggler_of(planted(tmp_path, ranks=6, logging_ms=0, late_ms={2: 20, 3: 20}, steps=8))
    assert (late.host, late.whole_host) == ("node02", True)


@pytest.mark.parametrize(("every", "steps"), [(2, "2, 4, 6 and 8"), (3, "3, 6 and 9")])
def test_a_rank_that_is_late_now_and_then_is_named_with_its_steps(tmp_path, every, steps):
    claim = judged_claims(planted(tmp_path, **LATE, late_every=every, steps=9))["straggler"]
    assert (claim["rank"], claim["verdict"]) == (2, "verified")
    assert f"is late in steps {steps}:" in claim["finding"]
    assert "data.py(31): decode" in claim["finding"]


def test_two_slow_steps_may_be_chance(tmp_path):
    folder = planted(tmp_path, **LATE | {"late_ms": {2: 90}}, late_every=4, steps=8)
    claim = judged_claims(folder)["straggler"]
    assert claim["share"] > 0.05 and claim["rank"] is None


def test_balanced_ranks_name_nobody(tmp_path):
    assert straggler_of(planted(tmp_path, ranks=4, logging_ms=0, jitter=0.05)) is None


def test_process_groups_are_matched_apart(tmp_path):
    for rank in range(4):
        events = [span("user_annotation", "ProfilerStep#1", 0, 9000), *launched("k", 1, 5, 10, 1)]
        start, end = [(100, 1100), (1000, 1100), (5000, 8000), (5000, 8000)][rank]
        events += launched("ncclDevKernel_Generic", 20, start, end - start, 2, stream=9)
        group = {"Process Group Name": str(rank // 2), "Collective name": "allreduce"}
        events[-1]["args"] |= group | {"Group size": 2, "In msg nelems": 10, "dtype": "Float"}
        write(tmp_path / f"{rank}.json", events, distributedInfo={"rank": rank}, host_name="n1")
    recording = traces.read_recording(tmp_path)
    matched = traces.match_collectives(recording)
    assert matched["wait_ns"].tolist() == [900_000, 0, 0, 0]
    assert traces.collective_table(recording, matched)["reach"].tolist() == ["within a node"]
    assert judged_claims(tmp_path)["straggler"]["verdict"] == "verified"


def test_one_broken_rank_and_stray_files_do_not_sink_a_folder(tmp_path):
    planted(tmp_path, ranks=4, loader_ms=60)
    (tmp_path / "rank-1.json.gz").write_bytes(gzip.compress(b""))
    cut = tmp_path / "rank-3.json.gz"
    cut.write_bytes(cut.read_bytes()[:900])
    (tmp_path / "execution.json").write_text('{"schema": "1.0.1", "nodes": []}')
    (tmp_path / "notes.txt").write_text("hello")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "rank-0.json.gz").rename(tmp_path / "no-suffix")
    recording = traces.read_recording(tmp_path)
    assert {0, 2} <= {summary.rank for summary in recording.judged}
    assert {path.name for path in recording.skipped} >= {
        "rank-1.json.gz",
        "execution.json",
        "notes.txt",
        "pipe",
    }
    assert any("rank-1.json.gz: is empty" in warning for warning in recording.warnings)
    assert recording.world_size == 4


def test_ranks_are_guessed_and_never_overwritten(tmp_path):
    (full,), (short,) = simulate(SyntheticJob()), simulate(SyntheticJob(steps=1))
    for name in ("b.json", "trace_rank10.json", "a.json"):
        write(tmp_path / name, full["traceEvents"])
    write(tmp_path / "full.json", full["traceEvents"], distributedInfo={"rank": 0})
    write(tmp_path / "warm.json", short["traceEvents"], distributedInfo={"rank": 0})
    recording = traces.read_recording(tmp_path)
    ranks = {summary.rank: summary.path.name for summary in recording.summaries}
    assert ranks == {0: "full.json", 1: "a.json", 2: "b.json", 10: "trace_rank10.json"}
    assert "guessed" in recording.warnings[0]
    assert "warm.json is also rank 0" in recording.warnings[1]


def test_traces_are_found_in_subfolders_or_the_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no PyTorch profiler trace"):
        traces.read_recording(tmp_path)
    planted(tmp_path / "logs" / "job", ranks=2)
    assert len(traces.read_recording(tmp_path)) == 2


def test_export_puts_ranks_on_one_clock(tmp_path):
    recording = traces.read_recording(planted(tmp_path / "in", **LATE, clock_offset_ms={2: 3000}))
    assert traces.export_aligned(recording, tmp_path / "out.json.gz", [0, 2], [3]) == []
    events = json.loads(gzip.decompress((tmp_path / "out.json.gz").read_bytes()))["traceEvents"]
    assert {e["name"] for e in events if e["name"].startswith("ProfilerStep")} == {"ProfilerStep#3"}
    ends = {}
    for event in events:
        if event["name"].startswith("nccl"):
            ends.setdefault(event["pid"], []).append(event["ts"] + event["dur"])
    first, second = ends.values()
    assert len(first) == 4
    assert first == pytest.approx(second, abs=0.01)
    with pytest.raises(InputError, match="has no step 99"):
        traces.export_aligned(recording, tmp_path / "x.json", steps=[99])
    with pytest.raises(InputError, match="is a recorded trace"):
        traces.export_aligned(recording, recording.summaries[0].path)


GLOO_JOB = """
import os, sys, time, torch, torch.distributed as dist
rank, folder, late_s = int(sys.argv[1]), sys.argv[2], float(sys.argv[3])
dist.init_process_group("gloo", f"file://{folder}/.store", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
def write_log():
    time.sleep(late_s * rank)
for name in ("late", "balanced"):
    schedule = torch.profiler.schedule(wait=0, warmup=2, active=5, repeat=1)
    with torch.profiler.profile(schedule=schedule, with_stack=True, record_shapes=True) as profiler:
        for step in range(7):
            time.sleep(0.12)
            if name == "late":
                write_log()
            model(torch.ones(4, 8)).sum().backward()
            profiler.step()
    os.makedirs(f"{folder}/{name}", exist_ok=True)
    profiler.export_chrome_trace(f"{folder}/{name}/{rank}.json")
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.long
def test_real_gloo_job(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "job.py").write_text(GLOO_JOB)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, tmp_path / "job.py", str(rank), tmp_path, "0.25"], env=env
        )
        for rank in range(2)
    ]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    assert straggler_of(tmp_path / "balanced") is None
    claim = judged_claims(tmp_path / "late")["straggler"]
    assert (claim["rank"], claim["verdict"]) == (1, "verified")
    assert "write_log" in claim["finding"]

    path = tmp_path / "late" / "0.json"
    trace = json.loads(path.read_text())
    for event in trace["traceEvents"]:
        event["ts"] += 4e6
    path.write_text(json.dumps(trace))
    assert straggler_of(tmp_path / "late").rank == 1


def synced_job(folder, ranks, delay_us):
    """Each step: a checkpoint on late ranks, 10 ms of compute, an all-reduce and `.item()`."""
    events, now = [[] for _ in range(ranks)], 10**9
    for step in range(6):
        end = now + max(delay_us(rank, step) for rank in range(ranks)) + 10_300
        for rank, own in enumerate(events):
            at, number = now + delay_us(rank, step), 10 * step
            own += [
                span("user_annotation", f"ProfilerStep#{step}", now, end + 5 - now),
                span("user_annotation", "checkpoint", now, at - now),
                *launched("k", at, at + 5, 10_000, number + 1),
                *launched(
                    "ncclKernel_AllReduce", at + 3, at + 10_005, end - at - 10_005, number + 2
                ),
                span("cuda_runtime", "cudaStreamSynchronize", at + 6, end - at - 1),
            ]
        now = end + 5
    for rank, own in enumerate(events):
        write(folder / f"{rank}.json", own, distributedInfo={"rank": rank, "world_size": ranks})
    return folder


def test_a_straggler_is_doing_what_follows_its_sync(tmp_path):
    late = straggler_of(synced_job(tmp_path, 2, lambda rank, step: 8000 * rank))
    assert (late.rank, late.kind, late.place) == (1, "host_other", "checkpoint")
    assert late.extra_ms == pytest.approx(8)


def test_ranks_that_are_late_together_are_named_together(tmp_path):
    job = synced_job(tmp_path, 5, lambda rank, step: 8000 * (rank in (1, 3)) + rank)
    claim = judged_claims(job)["straggler"]
    assert claim["finding"].startswith("Ranks 1 and 3 are late")
    assert claim["verdict"] == "verified"


def test_one_late_step_names_nobody(tmp_path):
    assert straggler_of(synced_job(tmp_path, 2, lambda r, step: 80_000 * r * (step == 3))) is None


def test_the_answer_names_the_late_rank_and_the_traces_left_out(tmp_path):
    job = synced_job(tmp_path, 2, lambda rank, step: 40_000 * rank)
    result = {"claims": list(judged_claims(job).values()), "diagnosis": "host_other"}
    sentence = answer_sentence(result | {"basis": {"traces": [0, 1]}, "ranks": [0, 1, 2]})
    assert sentence.endswith("wait for rank 1. Only 2 of the 3 traces could be judged.")


def test_an_export_replaces_only_an_export_and_is_no_rank(tmp_path):
    job = synced_job(tmp_path, 2, lambda rank, step: 0)
    first = traces.read_recording(job / "0.json")
    with pytest.raises(InputError, match="is a recorded trace"):
        traces.export_aligned(first, job / "1.json")
    for _ in range(2):
        traces.export_aligned(first, job / "aligned.json")
    assert "leverbook export" in traces.read_recording(job).skipped[job / "aligned.json"]


def test_a_delay_passed_on_between_groups_is_traced_to_its_start(tmp_path):
    """Tensor groups of four, then data groups of two. Rank 5 makes 4, 6 and 7 late as well."""
    for rank in range(8):
        events = []
        for step in range(4):
            at, held_us = 10**9 + 20_000 * step, 8000 * (rank >= 4)
            computed = at + 10_000 + 8000 * (rank == 5)
            shared = at + 11_000 + held_us
            work = [
                ("k", at, computed, None),
                ("nccl", computed, shared, f"tensor {rank // 4}"),
                ("nccl", shared, at + 20_000, f"data {rank % 4}"),
            ]
            events.append(span("user_annotation", f"ProfilerStep#{step}", at - 10, 20_000))
            for i, (name, start, end, group) in enumerate(work):
                events += launched(name, at - 9 + 3 * i, start, end - start, 10 * step + i + 1)
                if group:
                    details = {"Collective name": "allreduce", "Process Group Name": group}
                    events[-1]["args"] |= details
        write(tmp_path / f"{rank}.json", events, distributedInfo={"rank": rank, "world_size": 8})
    claim = judged_claims(tmp_path, executor=Executor("local", 1))["straggler"]
    assert (claim["rank"], claim["verdict"]) == (5, "verified")
    assert claim["finding"].startswith("Rank 5 is late: it causes 100%")
