"""Graph replays joined to their captures, and the share of real traces that has a model."""

import json

import pytest

from leverbook import op_summary, read_trace, summarize
from support import SHARED_DATA
from support.ops import MI300X, arguments
from support.traces import judged_claims, span, write

KERNELS = {"aten::mm": "Cijk_gemm", "aten::relu": "elementwise_kernel"}
OPS = ["aten::mm", "aten::relu", "aten::mm"]


def capture(folder, batch, ops=OPS, names_kernels=True, marks_size=True):
    events = [span("cuda_runtime", "hipStreamBeginCapture", 1000, 2, correlation=1)]
    for number, op in enumerate(ops, 1):
        sizes = [(batch, 1024 * number), (1024 * number, 1024)][: 1 + (op == "aten::mm")]
        kernel = {"kernel": KERNELS[op]} if names_kernels else {}
        at = 1000 + 10 * number
        events.append(span("cpu_op", op, at, 8, **arguments(*sizes)))
        events.append(span("cuda_runtime", "hipLaunchKernel", at + 1, 2, correlation=at, **kernel))
    events.append(span("cuda_runtime", "hipStreamEndCapture", 1900, 2, correlation=2))
    events += [span("user_annotation", f"capture_{batch}_FULL", 990, 1000)] * marks_size
    (folder / "capture_traces").mkdir(exist_ok=True)
    write(folder / "capture_traces" / f"{batch}.json", events)


def replays(folder, *batches, ops=OPS):
    events = []
    for number, batch in enumerate(batches, 1):
        at = 1000 * number
        events += [span("user_annotation", f"step[DECODE bs={batch}]", at, 50)] * bool(batch)
        events.append(span("cuda_runtime", "hipGraphLaunch", at + 1, 5, correlation=number))
        for place, op in enumerate(ops):
            start = at + 10 + 330 * place
            events.append(span("kernel", KERNELS[op], start, 330, pid=0, correlation=number))
    return write(folder / "t.json", events, deviceProperties=MI300X)


@pytest.mark.parametrize("names_kernels", [True, False])
def test_each_replay_takes_the_shapes_of_its_padded_batch(tmp_path, names_kernels):
    path = replays(tmp_path, 8, 30, 32)
    assert summarize(path).modelled_share == 0
    for batch in (8, 32, 64):
        capture(tmp_path, batch, names_kernels=names_kernels)
    summary = summarize(path)
    assert (summary.modelled_share, summary.warnings) == (1, [])
    relus = summary.roofline[summary.roofline["op"] == "aten::relu"]
    assert dict(zip(relus["shape"], relus["calls"], strict=True)) == {"8×2048": 1, "32×2048": 2}
    assert op_summary(read_trace(path))["calls"].tolist() == [6, 3]
    assert judged_claims(path)["memory_bandwidth"]["verdict"] != "refuted"


def test_branches_that_overtake_each_other_are_paired_by_name(tmp_path):
    capture(tmp_path, 8)
    summary = summarize(replays(tmp_path, 8, ops=["aten::relu", "aten::mm", "aten::mm"]))
    assert summary.work["shape"].tolist()[:2] == ["8×2048", "8×1024, 1024×1024"]


@pytest.mark.parametrize("fault", ["other kernels", "other order", "smaller", "ambiguous"])
def test_a_capture_that_may_not_fit_is_not_used(tmp_path, fault):
    if fault == "ambiguous":
        capture(tmp_path, 16, marks_size=False)
        capture(tmp_path, 32, marks_size=False)
    elif fault == "other order":
        capture(tmp_path, 16, ["aten::relu", "aten::mm", "aten::mm"], names_kernels=False)
    else:
        capture(tmp_path, *{"smaller": (8, OPS), "other kernels": (16, ["aten::mm"] * 3)}[fault])
    summary = summarize(replays(tmp_path, 16))
    assert summary.modelled_share == 0
    assert "No one captured graph fits" in summary.warnings[0]


def test_a_damaged_capture_costs_only_itself(tmp_path):
    capture(tmp_path, 8)
    (tmp_path / "capture_traces" / "execution_details.json").write_text('[{"file": "8.json"}]')
    (tmp_path / "capture_traces" / "16.json").write_text("")
    summary = summarize(replays(tmp_path, 8))
    assert summary.modelled_share == 1
    assert ["16.json: is empty" in warning for warning in summary.warnings] == [True]


def cases_with_shapes():
    file = SHARED_DATA / "advice" / "cases.json"
    cases = json.loads(file.read_text()) if file.exists() else []
    return [pytest.param(case, id=case["id"]) for case in cases if case["min_modelled_share"]]


@pytest.mark.parametrize("case", cases_with_shapes() or [None])
def test_most_of_a_real_trace_has_a_model(data, tmp_path, case):
    (path := tmp_path / "t.json.gz").symlink_to(data / "advice" / case["trace"])
    (tmp_path / "capture_traces").mkdir()
    for name in case.get("captures") or []:
        (tmp_path / "capture_traces" / name).symlink_to(data / "advice" / name)
    assert summarize(path).modelled_share >= max(case["min_modelled_share"], 0.85)
