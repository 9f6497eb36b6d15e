import pytest

from leverbook import InputError
from leverbook.diagnosis import Side, compare_runs, unlike_sides
from leverbook.reports.comparison import show_change
from leverbook.traces import Recording, read_recording
from support import leverbook, read_result
from support.browser import open_report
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
