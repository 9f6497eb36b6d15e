"""Recordings of rocprofv3, RPD, Nsight Systems and XLA: real ones, and one simulated job."""

import gzip
import json
import os
import re
import shutil
import sqlite3
import sys
from contextlib import closing, suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from leverbook import InputError, gpu_timeline, op_summary, read_trace, summarize
from leverbook.diagnosis import claim_basis, trace_claims
from leverbook.recheck import rederive
from leverbook.reports.explorer import Explorer
from leverbook.traces import export_aligned, match_collectives, read_recording
from leverbook.traces.raw import format_of, read_records
from leverbook.traces.raw.formats import records as records_module
from leverbook.traces.raw.formats import unpack
from support import leverbook, profilers, read_result
from support.profilers import BOOT_NS, SECRET, WRITERS, Job

each_format = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
REAL = [
    "nsys/two_gpus_fsdp.sqlite.gz",
    "nsys/rtx3070ti_transformer.sqlite.gz",
    "nsys/a100_cupy_2023.sqlite.gz",
    "rocprof/mi350x_training_results.json.gz",
    "rocprof/mi300x_gemm_results.db.gz",
    "rocprof/gfx1151_decode",
    "rocprof/fp8_inference.rpd.gz",
    "xla/mi300x_conv",
    "xla/gfx950_attention.xplane.pb",
    "xla/v100_bert.xplane.pb.gz",
    "xla/v100_bert.trace.json.gz",
]


def edit(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return path


def assert_recheck_agrees(recording):
    claims = trace_claims(recording, match_collectives(recording))
    again = rederive(claim_basis(recording, [])).shares
    for claim in claims:
        if claim.share is not None and claim.kind in again:
            assert again[claim.kind] == pytest.approx(claim.share, abs=0.005), claim.kind
    return again


@pytest.mark.parametrize("name", REAL)
def test_real_recordings_give_their_expected_figures(data, name):
    path = data / "profilers" / name
    expected = json.loads((path.parent / "expected.json").read_text())[path.name]["devices"]
    recording = read_recording(path)
    assert len(recording) == len(expected)
    for summary, device in zip(recording.summaries, expected, strict=True):
        assert summary.timeline["span"] == pytest.approx(device["span_ms"], abs=1e-5)
        assert summary.timeline["busy"] == pytest.approx(device["busy_ms"], abs=1e-5)
        work = summary.work.groupby("kernel")[["kernel_ms", "launches"]].sum()
        copies, fills = (work.index.str.startswith(word) for word in ("Memcpy", "Memset"))
        kernels = work[~copies & ~fills]
        counts = [rows["launches"].sum() for rows in (kernels, work[copies], work[fills])]
        assert counts == [device["kernels"], device["copies"], device["memsets"]]
        assert kernels["kernel_ms"].sum() == pytest.approx(device["kernel_ms"], abs=1e-5)
        if device["top_kernel"]:
            assert kernels["kernel_ms"].idxmax() == device["top_kernel"]
    assert bool(assert_recheck_agrees(recording)) == bool(recording.judged)


def test_real_steps_are_marked_or_inferred_and_layers_are_not_steps(data):
    def first(name):
        return summarize(data / "profilers" / name)

    marked = first("nsys/rtx3070ti_transformer.sqlite.gz")
    assert len(marked.steps) == 5 and not marked.source.inferred_steps
    assert marked.step_ms == pytest.approx(228, abs=3)
    passes = first("xla/gfx950_attention.xplane.pb")
    assert len(passes.steps) == 5 and passes.source.inferred_steps
    forward = first("nsys/two_gpus_fsdp.sqlite.gz")
    assert forward.step_ms is None and "steps" in forward.source.lacks
    assert forward.ops["name"].iloc[0] == "flash_attn::_flash_attn_forward"


def test_xla_programs_give_shapes_and_costs(data):
    rank = read_recording(data / "profilers" / "xla" / "mi300x_conv").rank(1)
    assert rank.device.name == "AMD Instinct MI300X"
    rows = rank.roofline.set_index("op")
    assert rows.loc["cudnn-conv", "flops_per_call"] == 2 * (5120 * 34 * 31 * 53) * (16 * 1 * 2 * 2)
    transposed = rows.loc["input_transpose_fusion", "bytes_per_call"].max()
    assert transposed == 2 * (5120 * 34 * 31 * 53) * 2


def test_a_recording_without_gpu_work_is_refused_with_the_profilers_own_reason(data):
    with pytest.raises(InputError, match=r"No CUDA events collected.*nsys profile"):
        read_trace(data / "profilers" / "nsys" / "no_cuda_events.sqlite.gz")


@each_format
@pytest.mark.slow
def test_every_format_tells_the_same_story(write, tmp_path):
    job = Job(gpus=2)
    write(tmp_path, job)
    recording = read_recording(tmp_path)
    assert [summary.rank for summary in recording.summaries] == [0, 1]
    assert not recording.skipped and SECRET not in repr(recording.warnings)
    assert recording.step_time_s == pytest.approx(job.step_ns / 1e9)
    for summary in recording.summaries:
        assert not summary.source.inferred_steps and not summary.withheld
        assert summary.timeline["busy"] == pytest.approx(job.steps * job.busy_ns / 1e6)
        assert summary.timeline["exposed_comm"] == pytest.approx(job.steps * 0.5)
        assert summary.timeline["exposed_memcpy"] == pytest.approx(job.steps * 0.2)
        assert summary.time_ms["dataloader"] == pytest.approx(5 * 3.99)
        top = op_summary(summary.load()).iloc[0]
        assert (top["name"].removeprefix("aten::"), top["calls"]) == ("mm", 24)
    assert assert_recheck_agrees(recording)["dataloader"] == pytest.approx(19.95 / 38)

    explorer = Explorer([tmp_path], lambda _: recording)
    explorer.rank.value, explorer.step.index = 1, 2
    assert explorer.table().set_index("category")["ms"]["GEMM"] == pytest.approx(4 * 0.4)
    assert "dataloader" in explorer.timeline()["kind"].tolist()

    export_aligned(recording, tmp_path / "out.json", ranks=[1], steps=[2])
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert sum(event.get("cat") == "kernel" for event in events) == len(job.names) - 1


@each_format
@pytest.mark.parametrize("launches", [True, False])
def test_unmarked_steps_are_inferred_and_what_is_lacking_is_said(write, launches, tmp_path):
    job = Job(marks=False, launches=launches)
    summary = summarize(write(tmp_path, job))
    assert summary.source.inferred_steps and len(summary.steps) == job.steps
    assert summary.step_ms == pytest.approx(job.step_ns / 1e6)
    assert "they were inferred" in " ".join(summary.warnings)
    assert ("cause of idle time is unknown" in " ".join(summary.warnings)) == (not launches)


def test_marks_that_the_gpu_runs_behind_give_way_to_inferred_steps(tmp_path):
    job = Job(launches=False)
    path = edit(
        profilers.nsight(tmp_path, job),
        f"""UPDATE NVTX_EVENTS SET start = start - (start - {BOOT_NS}) * 3 / 4,
            end = end - (end - {BOOT_NS}) * 3 / 4""",
    )
    summary = summarize(path)
    assert summary.source.inferred_steps and summary.step_ms == pytest.approx(job.step_ns / 1e6)


class Sequence(Job):
    """A job of any kernels, all in one unmarked stretch."""

    def __init__(self, names):
        super().__init__(steps=1, marks=False)
        self._names = names

    names = property(lambda self: self._names)


LAYER = [profilers.GEMM, profilers.GELU] * 2
MICRO_BATCH = [*LAYER * 8, profilers.ALL_REDUCE]


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (([*MICRO_BATCH * 4, profilers.ADAM]) * 5, 5),
        ([profilers.GELU] * 40 + [*MICRO_BATCH, profilers.ADAM] * 7 + [profilers.GEMM] * 9, 6),
        (MICRO_BATCH * 6, 6),
        ([profilers.GEMM, profilers.GELU, profilers.ADAM], 0),
    ],
    ids=["accumulation", "start-up", "inference", "no repetition"],
)
def test_a_step_is_the_whole_repetition(names, steps, tmp_path):
    assert len(summarize(profilers.nsight(tmp_path, Sequence(names))).steps) == steps


@each_format
def test_gzipped_renamed_and_read_only_files_are_read_in_place(write, tmp_path):
    plain, folder = write(tmp_path, Job()), tmp_path / "a ?folder#%20"
    folder.mkdir()
    (folder / "plain").write_bytes(plain.read_bytes())
    (folder / "packed").write_bytes(gzip.compress(plain.read_bytes()))
    busy = {gpu_timeline(read_trace(file))["compute"] for file in list(folder.iterdir())}
    assert busy == {gpu_timeline(read_trace(plain))["compute"]}
    assert sorted(os.listdir(folder)) == ["packed", "plain"]


@each_format
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_off_file_is_refused(write, pack, tmp_path):
    path = write(tmp_path, Job(steps=40))
    whole = pack(path.read_bytes())
    path.write_bytes(whole[: len(whole) * 3 // 5 - 30])
    with pytest.raises(InputError, match=r"cut off or damaged.*copy it again"):
        read_trace(path)


@each_format
@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(changes=st.lists(st.tuples(st.floats(0, 1), st.binary(min_size=1, max_size=2)), max_size=4))
def test_mutated_files_give_a_result_or_a_refusal(write, tmp_path, changes):
    # Bytes are overwritten in place: a binary file that changes its length is only ever cut off.
    if not (sample := tmp_path / "sample").exists():
        write(tmp_path, Job(steps=3, layers=1)).rename(sample)
    content = bytearray(sample.read_bytes())
    filled = [at for at, byte in enumerate(content) if byte]
    for share, new in changes:
        at = filled[int(share * (len(filled) - 1))]
        content[at : at + len(new)] = new
    (tmp_path / "mutated").write_bytes(content)
    with suppress(InputError):
        assert gpu_timeline(read_trace(tmp_path / "mutated"))["busy"] >= 0


def test_one_recording_in_several_forms_counts_once(tmp_path):
    for name in ("rocpd", "rocprof_json", "rocprof_csv"):
        WRITERS[name](tmp_path, Job())
    (tmp_path / "500_results.json").rename(tmp_path / "renamed.json")
    assert [s.path.name for s in read_recording(tmp_path).summaries] == ["500_results.db"]


def test_jax_captures_of_one_host_are_no_ranks(tmp_path):
    for date, steps in (("2026_01_01", 4), ("2026_01_02", 6)):
        (folder := tmp_path / "plugins" / "profile" / date).mkdir(parents=True)
        profilers.xplane(folder, Job(steps, gpus=2))
        shutil.copy(profilers.xla_json(folder, Job(steps, gpus=2)), folder / "perfetto_trace.json")
    assert [len(summary.steps) for summary in read_recording(tmp_path).summaries] == [6, 6]


def test_a_changed_part_of_a_csv_set_is_read_again(tmp_path):
    kernels = profilers.rocprof_csv(tmp_path, Job())
    assert "launches" not in summarize(kernels).source.lacks
    with pytest.raises(InputError, match="give its folder or the kernel_trace"):
        summarize(tmp_path / "500_hip_api_trace.csv")
    (tmp_path / "500_hip_api_trace.csv").unlink()
    assert "launches" in summarize(kernels).source.lacks


def test_csv_of_other_versions_and_other_savers(tmp_path):
    path = profilers.rocprof_csv(tmp_path, Job())
    whole = gpu_timeline(read_trace(path))
    for file in tmp_path.iterdir():
        header, _, rows = file.read_text().partition("\n")
        text = f"{header.upper()}\n{rows}".replace('"Agent 2"', "2").replace("STREAM_ID", "OTHER")
        file.write_text(text.replace("\n", "\r\n"), "utf-8-sig", newline="")
    trace = read_trace(path)
    assert gpu_timeline(trace).equals(whole) and trace.device.name == "AMD Instinct MI300X"
    path.write_text(path.read_text().replace("70000004200000", "7.0E+13"))
    with pytest.raises(InputError, match="a spreadsheet may have rounded it"):
        read_trace(path)


def test_json_is_read_whatever_its_layout_and_pieces(tmp_path, monkeypatch):
    path = profilers.rocprof_json(tmp_path, Job())
    whole = read_trace(path)
    monkeypatch.setattr(unpack, "PIECE_BYTES", 333)
    for options in ({}, {"indent": 2, "sort_keys": True}):
        path.write_text(json.dumps(json.loads(path.read_text()), **options))
        again = read_trace(path)
        assert gpu_timeline(again).equals(gpu_timeline(whole))
        assert op_summary(again).equals(op_summary(whole))


def test_rocpd_schema_4_keeps_times_and_places_in_tables_of_their_own(tmp_path):
    path = profilers.rocpd(tmp_path, Job(gpus=2))
    expected = read_trace(path, gpu_id="1")
    script = """UPDATE rocpd_metadata_g SET value = '4.0.0';
        CREATE TABLE rocpd_info_category AS SELECT id, guid, string AS name FROM rocpd_string;
        CREATE TABLE rocpd_timestamp (id INTEGER PRIMARY KEY, guid, value);
        CREATE TABLE rocpd_track (id INTEGER PRIMARY KEY, guid, pid, tid, agent_id, stream_id);"""
    for table, place, kept in (
        ("region", "tid, NULL, NULL", "name_id, extdata"),
        ("kernel_dispatch", "9, agent_id, stream_id", "id, kernel_id"),
        ("memory_copy", "9, NULL, stream_id", "name_id, src_agent_id, dst_agent_id, size"),
    ):
        script += f"""DROP VIEW rocpd_{table};
            INSERT INTO rocpd_track SELECT event_id, guid, pid, {place} FROM rocpd_{table}_g;
            INSERT INTO rocpd_timestamp SELECT 2 * event_id, guid, start FROM rocpd_{table}_g
                UNION SELECT 2 * event_id + 1, guid, end FROM rocpd_{table}_g;
            CREATE TABLE rocpd_{table} AS SELECT guid, event_id, event_id AS track_id,
                2 * event_id AS start_id, 2 * event_id + 1 AS end_id, {kept}
                FROM rocpd_{table}_g;"""
    trace = read_trace(edit(path, script), gpu_id="1")
    assert gpu_timeline(trace).equals(gpu_timeline(expected))
    assert op_summary(trace).equals(op_summary(expected)) and trace.warnings == expected.warnings


def test_nsight_gpus_keep_the_jobs_numbers_unless_its_processes_disagree(tmp_path):
    path = edit(
        profilers.nsight(tmp_path, Job(gpus=2)),
        """CREATE TABLE TARGET_INFO_CUDA_DEVICE (gpuId, cudaId, pid);
        INSERT INTO TARGET_INFO_CUDA_DEVICE VALUES (7, 0, 500), (3, 1, 501), (3, 0, 501)""",
    )
    assert [s.source.gpu_id for s in read_recording(path).summaries] == ["0", "1"]
    for kind in ("KERNEL", "MEMCPY"):
        edit(path, f"UPDATE CUPTI_ACTIVITY_KIND_{kind} SET deviceId = 0")
    assert [s.source.gpu_id for s in read_recording(path).summaries] == ["3", "7"]


def test_rpd_schema_3_keeps_its_ranges(tmp_path):
    assert summarize(profilers.rpd(tmp_path, Job(), schema=3)).ops["name"].iloc[0] == "aten::mm"


@pytest.mark.parametrize("names_its_ops", [True, False])
def test_xla_kernels_in_a_graph_keep_their_ops(names_its_ops, tmp_path):
    job = Job()
    path = profilers.xla_json(tmp_path, job)
    events = []
    for event in json.loads(path.read_text())["traceEvents"]:
        args = event.get("args", {})
        step, place = divmod(int(args.get("correlation_id", 1)) - 1, len(job.names))
        if place:
            args["correlation_id"] = str(step * len(job.names) + 2)
            if not names_its_ops:
                args["hlo_op"] = "command_buffer.1"
                event["name"] = event["name"].replace(profilers.GEMM, f"gemm_fusion_dot_{place}")
        if place and event["name"].startswith("cuda"):
            events += [event | {"name": "cuGraphLaunch (CudaGraph:3)"}] * (place == 1)
        else:
            events.append(event)
    path.write_text(json.dumps({"traceEvents": events}))
    recording = read_recording(path)
    top = recording.rank(0).ops.iloc[0]
    assert (top["name"], top["calls"]) == ("mm" if names_its_ops else "gemm_fusion_dot", 24)
    assert recording.step_time_s == pytest.approx(job.step_ns / 1e9) and not recording.withheld
    assert_recheck_agrees(recording)


def test_generic_rccl_kernels_are_named_by_the_call_around_them(tmp_path):
    path = profilers.rocprof_csv(tmp_path, Job())
    path.write_text(path.read_text().replace(profilers.ALL_REDUCE, "ncclDevKernel_Generic_1"))
    assert set(summarize(path).collectives["collective"]) == {"unknown"}
    marks = tmp_path / "500_marker_api_trace.csv"
    marks.write_text(
        re.sub(r'MARKER_CORE_API","c10d[^"]*', 'RCCL_API","ncclAllReduce', marks.read_text())
    )
    assert set(summarize(path).collectives["collective"]) == {"all_reduce"}


def test_the_gpus_of_one_file_are_exported_on_its_clock(tmp_path):
    path = edit(
        profilers.nsight(tmp_path, Job(gpus=2)),
        "UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET end = end - 50000 * deviceId",
    )
    assert not export_aligned(read_recording(path), tmp_path / "out.json")
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert len({event["ts"] for event in events if event["name"] == profilers.ADAM}) == Job().steps


def test_a_graph_recorded_without_its_kernels_is_not_idle_time(tmp_path):
    path = edit(
        profilers.nsight(tmp_path, Job()),
        "ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL RENAME TO CUPTI_ACTIVITY_KIND_GRAPH_TRACE",
    )
    trace = read_trace(path)
    assert gpu_timeline(trace)["busy"] == pytest.approx(6 * Job().busy_ns / 1e6)
    assert "--cuda-graph-trace=node" in " ".join(trace.warnings)


def test_ranks_that_each_see_one_gpu_get_their_own_rows_and_ranks(tmp_path):
    path = edit(
        profilers.nsight(tmp_path, Job(gpus=2)),
        """UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET deviceId = 0;
        UPDATE CUPTI_ACTIVITY_KIND_MEMCPY SET deviceId = 0;
        INSERT INTO NVTX_EVENTS SELECT min(start), min(start) + 1, 59,
            'leverbook rank ' || (509 - (globalTid >> 24 & 0xFFFF)), NULL, globalTid
            FROM NVTX_EVENTS GROUP BY globalTid""",
    )
    ranks = {s.rank: s.source.gpu_id for s in read_recording(path).summaries}
    assert ranks == {8: "0 of process 501", 9: "0 of process 500"}
    assert "This is GPU 0 of process 500 of the 2" in read_trace(path).warnings[-1]
    with pytest.raises(InputError, match="has no GPU 5"):
        read_trace(path, gpu_id="5")


def test_rows_left_in_a_write_ahead_log_are_read(tmp_path):
    path = profilers.nsight(tmp_path, Job())
    with closing(sqlite3.connect(path)) as writer:
        writer.executescript("PRAGMA journal_mode = wal; DELETE FROM CUPTI_ACTIVITY_KIND_MEMCPY")
        assert gpu_timeline(read_trace(path))["exposed_memcpy"] == 0


def test_unknown_versions_and_missing_tables_are_said(tmp_path, monkeypatch):
    path = edit(profilers.rocpd(tmp_path, Job()), "UPDATE rocpd_metadata_g SET value = '9'")
    assert "rocpd schema, 9, is unknown" in " ".join(read_trace(path).warnings)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="over 50 records"):
        patch.setattr(records_module, "MAX_RECORDS", 50)
        read_records(path, format_of(path))
    with pytest.raises(InputError, match=r"no such table: rocpd_event.*record it again"):
        read_trace(edit(path, "DROP VIEW rocpd_event"))


def test_files_that_are_not_understood_are_refused(tmp_path):
    with pytest.raises(InputError, match="not one of rocprofv3, RPD or Nsight"):
        read_trace(edit(tmp_path / "results.db", "CREATE TABLE A (KernelName)"))
    (tmp_path / "stats.csv").write_text('"Name","Calls","TotalDurationNs"\n"gemm",1,9\n')
    with pytest.raises(InputError, match=r"is a summary.*kernel_trace\.csv"):
        read_trace(tmp_path / "stats.csv")
    nvprof = "CREATE TABLE StringTable (value); CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (cbid)"
    with pytest.raises(InputError, match="nvprof wrote it"):
        read_trace(edit(tmp_path / "old.nvvp", nvprof))
    span = {"ph": "X", "name": "void foo::gemm()", "pid": 1, "tid": 1, "ts": 5, "dur": 9}
    (tmp_path / "results.json").write_text(json.dumps({"traceEvents": [span]}))
    with pytest.raises(InputError, match="from no profiler that Leverbook knows"):
        read_trace(tmp_path / "results.json")
    path = profilers.xplane(tmp_path, Job())
    path.write_bytes(path.read_bytes().replace(b"device:GPU", b"device:TPU"))
    with pytest.raises(InputError, match="made on TPUs"):
        read_trace(path)


def test_a_report_is_exported_by_nsys_or_refused_with_the_command(tmp_path, monkeypatch):
    export, report, nsys = (
        profilers.nsight(tmp_path, Job()),
        tmp_path / "a.nsys-rep",
        tmp_path / "nsys",
    )
    report.write_bytes(b"NVIDIA Tegra Profiler Report 2025")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"nsys export --type=sqlite a\.nsys-rep"):
        read_trace(report)
    nsys.write_text(
        f"#!{sys.executable}\nimport shutil, sys\n"
        "assert sys.argv[1:3] == ['export', '--type=sqlite']\n"
        "if b'2025' not in open(sys.argv[4], 'rb').read():\n"
        "    sys.exit('Report was created in a newer version')\n"
        f"shutil.copy({str(export)!r}, sys.argv[3].removeprefix('--output='))\n"
    )
    nsys.chmod(0o755)
    assert gpu_timeline(read_trace(report)).equals(gpu_timeline(read_trace(export)))
    assert sorted(os.listdir(tmp_path)) == ["a.nsys-rep", "nsys", "report.sqlite"]
    report.write_bytes(b"NVIDIA Tegra Profiler Report 2099")
    with pytest.raises(InputError, match="created in a newer version"):
        read_trace(report)


@pytest.mark.slow
@pytest.mark.long
def test_analyze_gives_each_gpu_a_row_and_blames_no_host_that_it_cannot_see(tmp_path):
    path = profilers.rocpd(tmp_path, Job(gpus=2, marks=False, launches=False))
    done = leverbook("analyze", path, "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    result = read_result(tmp_path / "out")
    assert [rank["timeline_ms"]["busy"] for rank in result["ranks"]] == pytest.approx([18, 18])
    assert result["foms"]["step_time_s"] == pytest.approx(0.007)
    verified = {claim["kind"] for claim in result["claims"] if claim["verdict"] == "verified"}
    assert "communication" in verified and not any(kind.startswith("host") for kind in verified)
    assert not any(SECRET.encode() in f.read_bytes() for f in (tmp_path / "out").rglob("*.*"))
