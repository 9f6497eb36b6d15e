"""Hardware counters from rocprofv3."""

import json
import math

import pytest

from leverbook import InputError
from leverbook.traces import counter_table, measured_table, read_recording
from support import leverbook, profilers
from support.profilers import GELU, GEMM, Job

FLOPS = 2 * 4096**3
MATRIX = {GEMM: {"SQ_INSTS_VALU_MFMA_MOPS_BF16": FLOPS / 512}}
MEMORY = {GEMM: {"FETCH_SIZE": 2**17, "WRITE_SIZE": 2**15}, GELU: {"FETCH_SIZE": 2**18}}


def test_real_passes_give_their_sums_and_no_verdict(data):
    folder = data / "profilers" / "rocprof"
    expected = json.loads((folder / "expected.json").read_text())
    recording = read_recording(folder / "gfx1151_counters")
    assert len(recording) == 1 and "no true timeline" in recording.withheld
    table = counter_table(recording)
    assert table["calls"].sum() == 34
    for run in recording.counter_runs:
        figures = expected[f"gfx1151_counters/{run.path.name}"]
        assert run.work["kernel_ms"].sum() == pytest.approx(figures["kernel_ms"])
        for name, total in figures["counter_sums"].items():
            assert (table[name] * table["calls"]).sum() == pytest.approx(total)
    measured = measured_table(recording)
    assert (measured["read_bytes"] * measured["calls"]).sum() == pytest.approx(42346.6875 * 1024)
    assert measured[["flops_per_call", "written_bytes", "roofline_share"]].isna().all(axis=None)


def test_passes_beside_a_trace_give_a_roofline_beside_the_model(tmp_path):
    profilers.pytorch(tmp_path, Job())
    for number, counters in enumerate((MATRIX, MEMORY)):
        profilers.counter_csv(
            tmp_path / f"pmc_{number}" / "9_counter_collection.csv", Job(), counters
        )
    recording = read_recording(tmp_path)
    assert [summary.source.profiler for summary in recording.judged] == ["PyTorch"]
    gemm, gelu = measured_table(recording).to_dict("records")
    assert gemm["flops_per_call"] == gemm["modelled_flops"] == FLOPS
    assert (gemm["read_bytes"], gemm["written_bytes"]) == (2**27, 2**25)
    assert gemm["tflops_per_s"] == pytest.approx(FLOPS / 400e-6 / 1e12)
    assert gemm["bound"] == "compute" and 0.4 < gemm["roofline_share"] < 0.7
    assert math.isnan(gelu["flops_per_call"])
    assert gelu["roofline_share"] == pytest.approx(2**28 / 100e-6 / (0.8 * 5.3e12), rel=0.01)


def test_raw_counters_in_a_database_are_summed_over_blocks(tmp_path):
    values = {"TCC_EA0_RDREQ_sum": 100, "TCC_EA0_RDREQ_32B_sum": 10, "TCC_BUBBLE_sum": 20}
    values |= {"TCC_EA0_WRREQ_sum": 8, "TCC_EA0_WRREQ_64B_sum": 6}
    values |= {"SQ_INSTS_VALU_FMA_F32": 2, "SQ_INSTS_VALU_ADD_F32": 4}
    row = measured_table(read_recording(profilers.rocpd(tmp_path, Job(), {GELU: values}))).iloc[0]
    assert (row["calls"], row["flops_per_call"]) == (24, 64 * (2 * 2 + 4))
    assert row["read_bytes"] == 128 * 20 + 32 * 10 + 64 * 70
    assert row["written_bytes"] == 64 * 6 + 32 * 2


def test_counters_without_times_take_them_from_the_kernel_trace(tmp_path):
    path = profilers.counter_csv(tmp_path / "500_counter_collection.csv", Job(), MEMORY)
    lines = path.read_text().splitlines()
    path.write_text("".join(line.rsplit(",", 2)[0] + "\n" for line in lines))
    with pytest.raises(InputError, match=r"before ROCm 6\.3.*--kernel-trace"):
        read_recording(tmp_path)
    profilers.rocprof_csv(tmp_path, Job())
    gemm = measured_table(read_recording(tmp_path)).iloc[0]
    assert (gemm["calls"], gemm["kernel_us"], gemm["read_bytes"]) == (24, 400, 2**27)


def test_traffic_that_is_zero_for_every_kernel_was_not_measured(tmp_path):
    counters = {GEMM: {"FETCH_SIZE": 0, "WRITE_SIZE": 1}, GELU: {"FETCH_SIZE": 0, "WRITE_SIZE": 0}}
    table = measured_table(read_recording(profilers.rocpd(tmp_path, Job(), counters)))
    assert table["read_bytes"].isna().all() and table["written_bytes"].tolist() == [1024, 0]


@pytest.mark.slow
@pytest.mark.long
def test_the_report_sets_measured_beside_modelled(tmp_path):
    profilers.pytorch(tmp_path, Job())
    both = {GEMM: MATRIX[GEMM] | MEMORY[GEMM]}
    profilers.counter_csv(tmp_path / "9_counter_collection.csv", Job(), both)
    done = leverbook("analyze", tmp_path, "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "out" / "report.html").read_text()
    assert "GFLOP, measured" in page and "GFLOP, modelled" in page and "reaches 344 TFLOP/s" in page
    assert (tmp_path / "out" / "tables" / "kernel_roofline.csv").exists()


def test_counters_in_json(tmp_path):
    path = profilers.rocprof_json(tmp_path, Job())
    content = json.loads(path.read_text())
    process = content["rocprofiler-sdk-tool"][0]
    halves = [{"counter_id": {"handle": 4}, "value": 1.5}] * 2
    dispatches, process["buffer_records"] = process["buffer_records"]["kernel_dispatch"], {}
    process["counters"] = [{"id": {"handle": 4}, "name": "FETCH_SIZE"}]
    process["callback_records"] = {
        "counter_collection": [{"dispatch_data": d, "records": halves} for d in dispatches]
    }
    path.write_text(json.dumps(content))
    assert measured_table(read_recording(path))["read_bytes"].tolist() == [3072] * 4
