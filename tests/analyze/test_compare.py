from statistics import fmean

import numpy as np
import pytest

from leverbook import InputError
from leverbook.diagnosis import Side, compare_runs, unlike_sides
from leverbook.reports.comparison import show_change
from leverbook.traces import Recording, read_recording
from support import leverbook, profilers, read_result
from support.browser import open_report
from support.profilers import Job
from support.traces import planted


def side(folder, **job):
    return Side(read_recording(planted(folder, **job)))


def test_waterfall_adds_up_for_different_step_counts(tmp_path):
    before = side(tmp_path / "a", ranks=2, steps=3, logging_ms=0, late_ms={1: 30})
    after = side(tmp_path / "b", ranks=2, steps=7, logging_ms=0, gemm_efficiency=0.8)
    comparison = compare_runs(before, after)
    assert comparison.before_ms == pytest.approx(before.recording.step_time_s * 1e3)
    assert comparison.waterfall()["to_ms"].iloc[-1] == pytest.approx(
        after.recording.step_time_s * 1e3
    )
    changes = comparison.by("kind").set_index("kind")["delta_ms"]
    assert changes["dataloader"] == pytest.approx(-15, abs=0.5)
    assert changes["straggler"] < -10
    assert comparison.by("op")["op"].iloc[0] == "aten::mm"
    assert unlike_sides(before, after) == []


def test_different_work_is_warned_of(tmp_path):
    warnings = unlike_sides(side(tmp_path / "a"), side(tmp_path / "b", tokens=8192, ranks=2))
    assert warnings == [
        "The work differs: the number of ranks was 1 before and 2 after.",
        "The work differs: the matrix FLOPs of a step changed by a factor of 0.50.",
    ]


def test_timed_steps_set_the_totals(tmp_path):
    traced = side(tmp_path).recording
    comparison = compare_runs(Side(traced, 0.030), Side(traced, 0.033))
    assert (comparison.before_ms, comparison.after_ms) == pytest.approx((30, 33))
    assert comparison.by("kind")["kind"].iloc[0] == "unprofiled"
    assert compare_runs(Side(Recording(), 0.03), Side(traced, 0.06)).after_ms == pytest.approx(60)
    with pytest.raises(InputError, match="'before' run has no trace"):
        compare_runs(Side(Recording()), Side(traced))


def test_vendors_line_up(data):
    sides = [
        Side(read_recording(data / "traces" / f"{gpu}_qwen.json.gz")) for gpu in ("h100", "mi300x")
    ]
    ops = compare_runs(*sides).by("op").set_index("op")
    assert ops.loc["aten::mm"].tolist() == pytest.approx([6.669, 8.664, 1.995], abs=1e-3)
    shapes = compare_runs(*sides).by("op", "shape")
    in_both = shapes[(shapes["before_ms"] > 0) & (shapes["after_ms"] > 0)]
    assert in_both["before_ms"].sum() > 0.99 * shapes["before_ms"].sum()
    assert "platform differs" in unlike_sides(*sides)[0]


@pytest.mark.slow
@pytest.mark.long
def test_command_puts_the_loader_first(data, tmp_path, browser):
    pair = [data / "traces" / f"v100_resnet50_workers{count}.json.gz" for count in (0, 4)]
    done = leverbook("compare", *pair, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    result = read_result(tmp_path)
    assert result["changes"][0]["kind"] == "dataloader"
    total = sum(change["delta_ms"] for change in result["changes"])
    assert total == pytest.approx(result["before_ms"] * (result["step_time_ratio"] - 1))
    assert "24% shorter" in open_report(browser, tmp_path / "report.html").inner_text("#answer")
    assert leverbook("compare", pair[0]).returncode == 2


def test_a_trace_that_lost_its_kernels_is_no_speed_up(data):
    whole, lost = (
        Side(read_recording(data / "damaged-traces" / f"{name}.json"))
        for name in ("base", "missing_stream")
    )
    assert show_change(compare_runs(whole, lost)).startswith("No verdict: in the 'after' trace")


def test_profilers_and_vendors_line_up_by_family(tmp_path):
    before = Side(read_recording(profilers.nsight(tmp_path, Job(layers=4))))
    after = Side(read_recording(profilers.rocpd(tmp_path, Job(9, 6, marks=False, launches=False))))
    comparison = compare_runs(before, after)
    assert comparison.ratio == pytest.approx(8 / 7)
    changes = comparison.by("kind", "category").set_index(["kind", "category"])["delta_ms"]
    assert changes[changes.abs() > 1e-6].to_dict() == pytest.approx(
        {("compute", "GEMM"): 0.8, ("compute", "Elementwise"): 0.2}
    )
    assert comparison.by("kind").set_index("kind").loc["idle", "after_ms"] == pytest.approx(4)
    said = " ".join(unlike_sides(before, after))
    assert "Nsight Systems before and rocprofv3 after" in said and "inferred" in said


def timed(*steps_s):
    return Side(Recording(), fmean(steps_s), None, steps_s)


@pytest.mark.parametrize(
    ("before", "after", "passes"),
    [
        ((1.0, 1.01, 0.99), (1.2, 1.21, 1.19), False),
        ((1.0, 1.01, 0.99), (1.03, 1.04, 1.02), True),
        ((1.0, 1.4, 0.6), (1.2, 1.6, 0.8), True),
        ((1.0, 1.01, 0.99), (0.5, 0.5, 0.5), True),
        ((1.0, 1.01, 0.99), (1.5,), False),
        ((1.0,), (1.06,), False),
        ((1.0, 1.0), (1.05, 1.05), True),
    ],
)
def test_the_gate_fails_only_beyond_the_limit_and_the_noise(before, after, passes):
    assert compare_runs(timed(*before), timed(*after)).gate(5).passed == passes


def test_the_interval_covers_the_true_ratio():
    random, covered = np.random.default_rng(0), 0
    comparison = compare_runs(timed(1.0), timed(1.0))
    for _ in range(400):
        before, after = random.normal(100, 5, 4), random.normal(120, 3, 7)
        comparison.parts[["before_ms", "after_ms"]] = [before.mean(), after.mean()]
        comparison.steps_ms = {"before": list(before), "after": list(after)}
        low, high = comparison.interval()
        covered += low < 1.2 < high
    assert 0.92 < covered / 400 < 0.98


def test_an_unknown_step_time_does_not_pass_the_gate(tmp_path):
    once = Side(read_recording(profilers.nsight(tmp_path, Job(steps=1, layers=1, marks=False))))
    gate = compare_runs(once, once).gate(5)
    assert not gate.passed and "step time is unknown" in gate.reason
    with pytest.raises(InputError, match="percentage of 0 or more"):
        compare_runs(once, once).gate(-1)


@pytest.mark.slow
@pytest.mark.long
def test_fail_above_sets_the_exit_code(tmp_path):
    pair = profilers.nsight(tmp_path, Job()), profilers.xplane(tmp_path, Job(layers=6))
    done = leverbook("compare", *pair, "--fail-above", "5%", "--out", tmp_path / "out")
    assert done.returncode == 1, done.stderr
    assert "at least 14.3% slower, and the limit is 5%" in done.stdout
    assert read_result(tmp_path / "out")["ratio_interval"] == pytest.approx([8 / 7] * 2)
