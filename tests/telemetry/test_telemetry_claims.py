"""Telemetry's claims, their second derivation, and their place beside a trace."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from leverbook import diagnosis, recheck, traces
from leverbook.files import plain
from leverbook.telemetry import (
    gpu_usage,
    host_usage,
    measure_counters,
    measure_energy,
    read_telemetry,
)
from leverbook.traces.synthetic import SyntheticJob, write_traces
from support import leverbook, read_result
from support.browser import open_report
from support.telemetry import (
    START_S,
    changed,
    claims_of,
    export,
    job,
    judged,
    load,
    read_again,
    silenced,
    two_jobs,
    without,
)

GPU = {"instance": "node02", "card": "1"}
NOISY = job(noise=0.02)


def throttled(samples, **gpu):
    return changed(samples, lambda t, v: np.where(t >= 60, 0.6 * v, v), "sclk", **(gpu or GPU))


STARVED = changed(NOISY, lambda *_: 40, "utilization_percentage")
FAULTS = {
    "healthy": (NOISY, {}),
    "low clock": (throttled(NOISY), {"throttling": "node02 GPU 1 is throttled. For 50% "}),
    "events": (
        changed(NOISY, lambda t, _: t // 30, "throttle", **GPU),
        {"throttling": "node02 GPU 1"},
    ),
    "every clock moves": (changed(NOISY, lambda t, v: np.where(t % 4, v, 0.7 * v), "sclk"), {}),
    "a lone GPU": (
        throttled(job(hosts=["node02"], gpus=1), card="0"),
        {"throttling": "node02 GPU 0 is throttled."},
    ),
    "idle at a low clock": (changed(throttled(NOISY), lambda *_: 0, "utilization", **GPU), {}),
    "new errors": (
        changed(NOISY, lambda t, _: 2 * (t > 0), "ras", **GPU),
        {"hardware_errors": "GPU 1"},
    ),
    "old errors": (changed(NOISY, lambda *_: 7, "ras"), {}),
    "CPUs": (
        changed(NOISY, lambda *_: 190, "core_util", instance="node01"),
        {"host_cpu": "node01"},
    ),
    "I/O": (
        changed(STARVED, lambda t, _: 9e8 * t, "io_read", instance="node02"),
        {"host_other": "60% of the time", "host_io": "node02"},
    ),
    "dead exporter": (silenced(NOISY, 20, 999, instance="node02"), {}),
    "next job throttles": (job() + throttled(job(job="4243", start_s=START_S + 121)), {}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_gives_its_claim_and_no_other(fault, tmp_path):
    samples, expected = FAULTS[fault]
    claims = judged(load(tmp_path, samples, "4242"))
    assert [(c["kind"], c["verdict"]) for c in claims] == [(kind, "verified") for kind in expected]
    for claim in claims:
        assert expected[claim["kind"]] in claim["finding"]


def test_the_recheck_refutes_what_the_samples_do_not_show(tmp_path):
    telemetry = load(tmp_path, throttled(NOISY))
    claim = plain(claims_of(telemetry)[0].record())
    export(tmp_path, throttled(NOISY, instance="node01", card="0"))
    assert recheck.judge_telemetry(claim, read_again(telemetry), 0.02)["verdict"] == "refuted"
    telemetry.path.unlink()
    assert recheck.judge_telemetry(claim, read_again(telemetry), 0.02)["verdict"] == "inconclusive"


def test_the_recheck_refutes_a_wrong_share_and_wrong_figures(tmp_path):
    telemetry = load(tmp_path, STARVED)
    claim, again = plain(claims_of(telemetry)[0].record()), read_again(telemetry)
    assert recheck.judge_telemetry(claim | {"share": 0.5}, again, 0.02)["verdict"] == "refuted"
    foms = {"energy_j": 600 * 120, "matrix_tflops": 400 * 4 / 512}
    result = {"foms": foms, "telemetry": {"measured": list(foms)}}
    assert list(recheck.judge_figures(result, again, 0.02).verdict) == ["refuted"] * 2


def held(_, totals):
    return np.diff(totals)[np.arange(len(totals)) // 2 * 2 - 1]


AWKWARD = {
    "next job": two_jobs(),
    "dead exporter": silenced(NOISY, 50, 999, instance="node02"),
    "gap without a counter": without(silenced(NOISY, 50, 80), "rocm_energy"),
    "dips": changed(NOISY, lambda t, v: np.where(t % 40, v + 1e15, 0), "hardware_counter"),
    "periodic": changed(NOISY, held, "hardware_counter"),
    "broken counter": changed(NOISY, lambda _, v: 15.3 * v, "rocm_energy"),
    "reset": changed(NOISY, lambda t, v: np.where(t < 70, v, v - v[69]), "rocm_energy"),
    "shared sensors": changed(
        changed(NOISY, lambda *_: 0, "power", card="1"), lambda *_: 0, "power", card="3"
    ),
}


@pytest.mark.parametrize("window", [None, [10.4, 100.7]])
@pytest.mark.parametrize("case", AWKWARD)
def test_both_routes_give_the_same_energy_and_matrix_rate(case, window, tmp_path):
    telemetry = load(tmp_path, AWKWARD[case], "4242", window=window, clock_offset_s=-3600)
    again = read_again(telemetry)
    assert again.energy_j == pytest.approx(measure_energy(telemetry).energy_j, rel=0.002)
    counted = measure_counters(telemetry).foms["matrix_tflops"]
    assert again.matrix_tflops == pytest.approx(counted, rel=0.005)


def kernel_trace(folder, kernels, rank=0, device=1):
    """Write a trace from each kernel's name, start and length in seconds."""
    events = [
        {"ph": "X", "cat": "kernel", "name": name, "pid": device, "tid": 7}
        | {"ts": start_s * 1e6, "dur": seconds * 1e6, "args": {"device": device, "stream": 7}}
        for name, start_s, seconds in kernels
    ]
    header = {"host_name": "node02.example.org", "distributedInfo": {"rank": rank}}
    header["baseTimeNanoseconds"] = int(START_S) * 10**9
    (folder / f"rank{rank}.json").write_text(json.dumps(header | {"traceEvents": events}))
    return folder / f"rank{rank}.json"


KERNELS = [("gemm", 10, 1.75), ("softmax", 11.75, 1.0), ("gemm", 12.9, 0.1), ("adam", 13.5, 0.5)]


def correlated(telemetry, *paths, gpus=None):
    ranks = [traces.summarize(path) for path in paths]
    return diagnosis.correlate(telemetry, measure_counters(telemetry), ranks, gpus)


def test_kernels_are_clipped_to_windows_beside_their_own_gpus_readings(tmp_path):
    samples = changed(job(), lambda t, _: 10 * t, "power", **GPU)
    samples = changed(samples, lambda t, _: 1e12 / 512 * t**2, "hardware_counter", **GPU)
    table = correlated(load(tmp_path, samples), kernel_trace(tmp_path, KERNELS)).table
    assert set(table.name) == {"node02 GPU 1"}
    assert list(table.top_kernel) == ["gemm", "gemm", "softmax", "adam"]
    assert list(table.top_share) == pytest.approx([1, 0.75, 0.75, 0.5])
    assert list(table.second_kernel.fillna("")) == ["", "softmax", "gemm", ""]
    assert list(table.power_w) == pytest.approx([105, 115, 125, 135])
    assert list(table.matrix_tflops) == pytest.approx([21, 23, 25, 27])


def test_what_cannot_be_correlated_is_said(tmp_path):
    telemetry = load(tmp_path, job())
    twins = [kernel_trace(tmp_path, KERNELS, rank, device=0) for rank in (0, 1)]
    late = kernel_trace(tmp_path, [("gemm", 500, 9)], rank=2)
    short = kernel_trace(tmp_path, KERNELS[:1], rank=3)
    correlation = correlated(telemetry, *twins, late, short)
    notes = " ".join(correlation.notes)
    assert correlation.table.empty
    assert "ranks 0 and 1: ranks share one device index" in notes
    assert "rank 2: the trace does not lie within" in notes
    assert "rank 3: the trace is too short" in notes
    placed = correlated(telemetry, *twins, gpus={0: 2, 1: 3}).table
    assert set(placed.name) == {"node02 GPU 2", "node02 GPU 3"}


def test_a_pci_address_outranks_an_index_and_a_guess_is_said(tmp_path):
    rows = [f"{START_S + t:.0f},{gpu},{100 + gpu}" for t in range(60) for gpu in range(2)]
    (tmp_path / "node02.amd-smi.csv").write_text("\n".join(["timestamp,gpu,socket_power", *rows]))
    telemetry, trace = read_telemetry(tmp_path), kernel_trace(tmp_path, KERNELS)
    by_index = correlated(telemetry, trace)
    assert set(by_index.table.power_w) == {101}
    assert "matched to GPUs by index" in by_index.notes[0]
    by_address = correlated(replace(telemetry, rank_gpus={0: ("node02", "0")}), trace, gpus={0: 1})
    assert (set(by_address.table.power_w), by_address.notes) == ({100}, [])


def test_a_log_in_local_time_is_aligned_with_the_trace(tmp_path):
    rows = [f"2026/01/01 09:00:{second:02d}.000, 1, {second} W" for second in range(60)]
    (tmp_path / "log.csv").write_text("\n".join(["timestamp, index, power.draw [W]", *rows]))
    correlation = correlated(read_telemetry(tmp_path / "log.csv"), kernel_trace(tmp_path, KERNELS))
    assert list(correlation.table.power_w) == pytest.approx([10.5, 11.5, 12.5, 13.5])
    assert "UTC+9" in correlation.notes[0]


@pytest.fixture(scope="module")
def late_rank(tmp_path_factory):
    """Traces in which the GPUs wait for their loaders, and for rank 3 on node02."""
    planted = SyntheticJob(ranks=4, loader_ms=25, logging_ms=1, late_ms={3: 20})
    recording = traces.read_recording(write_traces(planted, tmp_path_factory.mktemp("traces")))
    return recording, diagnosis.trace_claims(recording, traces.match_collectives(recording))


@pytest.mark.parametrize(
    ("samples", "agrees", "words"),
    [
        (job(utilization_pct=60), True, "traced steps are typical"),
        (NOISY, False, "profiler may have slowed"),
        (job(utilization_pct=20), False, "outside the traced steps"),
        (throttled(NOISY), True, "agree on node02: rank 3"),
        (throttled(NOISY, instance="node01", card="0"), False, "no GPU of node02 is throttled"),
        (FAULTS["CPUs"][0], True, "saturated CPUs"),
        (NOISY, None, "cores for more workers"),
        (job(hosts=["other1", "other2"]), False, "different hosts"),
    ],
)
def test_agreement_and_disagreement_are_stated(late_rank, samples, agrees, words, tmp_path):
    (recording, claims), telemetry = late_rank, load(tmp_path, samples)
    gpus, own = gpu_usage(telemetry), claims_of(telemetry, recording)
    tables = gpus, host_usage(telemetry, gpus), pd.DataFrame()
    statements = diagnosis.compare_witnesses(recording, claims + own, *tables)
    assert [s.agrees for s in statements if words in s.sentence] == [agrees], statements
    assert all(claim.share is None for claim in own)


@pytest.mark.slow
@pytest.mark.long
def test_telemetry_alone_gives_a_report_that_names_one_gpu_of_1024(browser, tmp_path):
    odd = '<img src=x onerror="alert(1)">'
    hosts = [odd, *(f"node{number:03d}" for number in range(127))]
    samples = throttled(job(hosts=hosts, gpus=8, interval_s=10), instance=odd, card="5")
    path = export(tmp_path, samples + job(job="7", hosts=["node200"]))
    done = leverbook("analyze", "--telemetry", path, "--job", "4242", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    result = read_result(tmp_path / "out")
    assert result["ranks"] == []
    assert [(c["kind"], c["share"], c["verdict"]) for c in result["claims"]] == [
        ("throttling", None, "verified")
    ]
    assert result["foms"]["energy_j"] == pytest.approx(1024 * 600 * 120)
    assert result["foms"]["hbm_write_gb_per_s"] is None
    assert "hbm_write_gb_per_s" in result["telemetry"]["unknown"]
    assert len(pd.read_csv(tmp_path / "out" / "tables" / "gpus.csv")) == 1024
    page = open_report(browser, tmp_path / "out" / "report.html")
    assert page.locator(".lb-headline").inner_text() == "Telemetry shows throttling."
    assert f"{odd} GPU 5 is throttled" in page.locator(".lb-bad").first.inner_text()
    assert page.locator(".lb-chart .mark-line path").count() < 20


@pytest.mark.slow
@pytest.mark.long
def test_the_sample_has_telemetry_that_agrees_with_its_traces(tmp_path):
    done = leverbook("analyze", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    result = read_result(tmp_path)
    assert result["telemetry"]["agreement"][0]["agrees"]
    assert {row["verdict"] for row in result["telemetry"]["rechecked"]} == {"verified"}
    windows = pd.read_csv(tmp_path / "tables" / "kernel_correlation.csv")
    assert windows.groupby("rank").name.first()[2] == "node02 GPU 0"
    assert windows.matrix_tflops[windows.busy_share == 0].max() == 0
    assert "synthetic" in result["telemetry"]["job"]
