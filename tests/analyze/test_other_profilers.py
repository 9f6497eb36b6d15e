"""Advice and what-if on recordings that PyTorch's profiler did not make."""

import re

import pytest

from leverbook.diagnosis import WhatIf, advise, trace_claims
from leverbook.reports.findings.claims import label_of
from leverbook.traces import match_collectives, read_recording
from support import profilers
from support.profilers import WRITERS, Job
from support.traces import analyzed as verified

PYTORCH_ONLY = re.compile(r"torch|DataLoader|num_workers|with_stack|no_sync|DDP", re.I)


def analyzed(path):
    recording = read_recording(path)
    matched = match_collectives(recording)
    what_if = WhatIf(recording, matched)
    return trace_claims(recording, matched, replay=False), advise(what_if), what_if


def words(claims, advice):
    said = [text for claim in claims for text in (claim.finding, claim.next_step)]
    return " ".join(said + [f"{one.finding} {one.change} {one.snippet}" for one in advice])


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.slow
def test_every_format_gets_the_advice_that_a_pytorch_trace_gets(write, tmp_path):
    _, expected, _ = analyzed(profilers.pytorch(tmp_path, Job()))
    _, advice, _ = analyzed(write(tmp_path, Job()))
    assert advice[0].pattern == expected[0].pattern == "slow_loader"
    assert advice[0].saving_ms == pytest.approx(expected[0].saving_ms, rel=0.05)


def test_without_host_calls_faster_kernels_still_save_their_time(tmp_path):
    claims, advice, what_if = analyzed(profilers.rocpd(tmp_path, Job(marks=False, launches=False)))
    questions = {"gemm": what_if.kernels_faster("^GEMM$", 2), "network": what_if.network_faster(2)}
    answers = what_if.table(questions | {"host": what_if.no_host_cost()})
    assert answers["saving_ms"].tolist() == pytest.approx([4 * 0.4 / 2, 0.5 / 2])
    assert [one.pattern for one in advice] == ["exposed_collectives"]
    assert "keeps the gaps between kernels" in advice[0].finding
    assert claims[0].finding == "The GPU sits idle." and "--runtime-trace" in claims[0].next_step


def test_a_job_without_pytorch_is_not_told_to_use_it(tmp_path):
    claims, advice, _ = analyzed(profilers.xplane(tmp_path, Job()))
    assert "jax.device_put" in words(claims, advice)
    assert not PYTORCH_ONLY.search(words(claims, advice)) and not any(a.lever for a in advice)


@pytest.mark.parametrize(
    ("name", "framework", "patterns"),
    [
        ("nsys/rtx3070ti_transformer.sqlite.gz", "PyTorch", {"fp32_matmul", "cold_start"}),
        ("nsys/a100_cupy_2023.sqlite.gz", None, set()),
        ("rocprof/mi350x_training_results.json.gz", "PyTorch", {"exposed_collectives"}),
        ("xla/gfx950_attention.xplane.pb", "JAX", {"inefficient_gemm"}),
    ],
)
def test_real_recordings_get_advice_in_their_own_terms(data, name, framework, patterns):
    claims, advice, what_if = analyzed(data / "profilers" / name)
    assert what_if.job.ranks[0].trace.source.framework == framework
    assert patterns <= {one.pattern for one in advice}
    assert not re.search(r"with_stack|torch\.profiler", words(claims, advice))
    assert framework == "PyTorch" or not PYTORCH_ONLY.search(words(claims, advice))


def test_idle_time_without_host_calls_has_no_cause_unless_the_loader_is_marked(tmp_path):
    (marked := tmp_path / "marked").mkdir()
    result, _ = verified(profilers.rocpd(marked, Job(launches=False)))
    assert result["diagnosis"] == "dataloader"
    result, _ = verified(profilers.rocpd(tmp_path, Job(marks=False, launches=False)))
    assert label_of(result["claims"][0]) == "Idle, cause unknown"
