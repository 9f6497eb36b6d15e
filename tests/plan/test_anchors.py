import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leverbook import InputError
from leverbook.onnode import layer_benchmark
from leverbook.planning import anchor_errors, calibrate, load_anchors
from leverbook.planning.anchor_sheets import MAX_ANCHOR_BYTES, MAX_ANCHOR_ROWS
from leverbook.planning.shapes import Shape
from support.mutations import mutated_bytes, mutated_json
from support.plans import job_of

pytestmark = pytest.mark.slow

POINT = {"experts": 0, "mbs": 1, "seq_len": 2048, "activation_bytes": 300_000_000}
POINT |= {"forward_s": 0.013, "backward_s": 0.027}


@pytest.fixture(scope="module")
def job():
    return job_of(seq_len=2048, global_batch=32)


def load(path, job):
    return load_anchors([str(path)], job)


@pytest.mark.parametrize(
    "text",
    [
        "tp,mbs,step_time_s,status\n2,1,1.5,ok\n1,4,,oom\n",
        "\ufeffMy runs;;;\r\n\r\nTP; MBS ;Step time s;Status\r\n2;1;1,5;OK\r\n1;4;;OOM\r\n;;;\r\n",
        "tp\tmbs\tstep_time_s\tstatus\tnote\n2\t1\t1.5\t\t\n1\t4\t\toom\tsad, that\n",
    ],
)
def test_a_table_needs_only_what_differs_from_the_job(tmp_path, job, text):
    (tmp_path / "runs.csv").write_bytes(text.encode())
    anchors, (*unused, warning) = load(tmp_path / "runs.csv", job)
    assert ["not used: 'note'" in said for said in unused] == [True] * ("note" in text)
    assert warning.endswith("and 1 more: zero 1, recompute none, pp 1.")
    assert list(zip(anchors.hidden, anchors.dp, anchors.status, strict=True)) == [
        (4096, 4, "ok"),
        (4096, 8, "oom"),
    ]
    assert anchors.step_time_s[0] == 1.5


SHEET = (
    "Run,num_gpus,global_batch,Seq Length,Tensor Parallel,Micro batch size,Step time (s),"
    'Peak memory (MiB),loss\na,16,64,"4,096",2,1,"31,2",51200,2.5\nb,16,64,4096,1,4,OOM,,\n'
    "Average,16,64,,,,31.2,,\n"
)


def test_ordinary_headings_units_and_a_decimal_comma_are_read(tmp_path, job):
    (tmp_path / "runs.csv").write_text(SHEET)
    anchors, warnings = load(tmp_path / "runs.csv", job)
    figures = ["gpus", "gbs", "seq_len", "tp", "step_time_s", "peak_mem_gb"]
    assert anchors[figures].iloc[0].tolist() == [16, 64, 4096, 2, 31.2, 50]
    assert anchors.status.tolist() == ["ok", "oom"]
    assert "row 4: sums up" in warnings[0]
    assert warnings[1].endswith("not used: 'Run', 'loss'.")


@pytest.mark.parametrize(
    "text",
    [
        "nodes,elapsed time per iteration (ms)\n2,1024",
        "# GPUs,ms/step\n16,1024",
        "world_size,step_time\n16,1024 ms",
        "GPUs,tokens/s/GPU\n16,4000",
    ],
)
def test_a_step_time_in_other_terms_is_converted(tmp_path, job, text):
    (tmp_path / "runs.csv").write_text(text)
    anchors, _ = load(tmp_path / "runs.csv", job)
    assert [anchors.gpus[0], anchors.step_time_s[0]] == pytest.approx([16, 1.024])


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(content=mutated_bytes(SHEET))
def test_a_mutated_table_gives_anchors_or_a_refusal(tmp_path_factory, job, content):
    path = tmp_path_factory.getbasetemp() / "mutated.csv"
    path.write_bytes(content)
    with suppress(InputError):
        assert (load(path, job)[0].problem == "").all()


def test_a_bad_row_is_left_out_by_name_and_a_bad_table_is_refused(tmp_path, job):
    path = tmp_path / "runs.csv"
    path.write_text("tp,step_time_s\n2,1.5\n3,1.5\n2,fast\n")
    anchors, warnings = load(path, job)
    assert len(anchors) == 1
    assert any("row 3: tp × pp × cp must divide" in warning for warning in warnings)
    assert any("row 4: step_time_s must be a positive number" in warning for warning in warnings)
    for text, cause in {
        "tp,step_time_s\n3,1.5\n": "row 2: tp",
        "tp,seconds\n2,1\n": "has no column step_time_s",
        "tp,step_time_s\n": "no runs",
        "tp,step_time_s\n2,1,5\n": "more cells than the header",
        "step_time_s,Step time (ms)\n1,2\n": "both give step_time_s",
        'tp,step_time_s\n2,"1,500"\n': "decimal comma or a thousands separator",
        '{"format": 2}': "upgrade",
    }.items():
        path.write_text(text)
        with pytest.raises(InputError, match=cause):
            load(path, job)
    with pytest.raises(InputError, match="holds no runs"):
        load(tmp_path, job)


@pytest.mark.parametrize(
    "more",
    [
        {"kv_heads": 2},
        {"experts": 32, "topk": 2, "moe_ffn": 32, "shared_ffn": 32, "dense_layers": 1}
        | {"q_rank": 32, "kv_rank": 16, "rope_dim": 8},
    ],
)
def test_the_layer_benchmark_anchors_memory_anywhere_and_time_on_its_gpu(
    tmp_path, monkeypatch, job, more
):
    pytest.importorskip("torch")
    shape = Shape(layers=2, hidden=64, ffn=192, heads=4, vocab=99, **more).completed("test")
    model, out = tmp_path / "model.json", tmp_path / "layers.json"
    model.write_text(json.dumps({"format": 1, "seq_len": 64, **asdict(shape)}))
    monkeypatch.setattr(sys, "argv", ["layer_benchmark", str(model), str(out), "--repeats", "1"])
    assert layer_benchmark.main() == 0
    stored = json.loads(out.read_text()) | {"device": "a CPU"}
    out.write_text(json.dumps(stored))
    anchors, (warning,) = load(out, job)
    calibration = calibrate(job, anchors)
    assert "anchors memory and not time" in warning
    assert (calibration.time_anchors, calibration.memory_anchors) == (0, 8 if shape.experts else 4)
    # What PyTorch really keeps is what the model counts, before any fit.
    assert calibration.constants.activation_scale == pytest.approx(1, abs=0.2)
    assert anchor_errors(anchors, calibration).error.abs().max() < 0.1


def test_a_layer_benchmark_on_the_planned_gpu_anchors_time(tmp_path, job):
    """The times are synthetic: 40 ms a layer where the defaults give under 10."""
    stored = {"format": 1, "device": "AMD Instinct MI300X", "torch": "2.9"}
    stored |= {"shape": asdict(job.model.shape)}
    stored["points"] = [POINT]
    (tmp_path / "layers.json").write_text(json.dumps(stored))
    anchors, warnings = load(tmp_path / "layers.json", job)
    calibration = calibrate(job, anchors)
    errors = anchor_errors(anchors, calibration).set_index("figure").error
    assert (warnings, calibration.time_anchors) == ([], 1)
    assert abs(errors["layer time (s)"]) < 0.05


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_a_mutated_layer_benchmark_gives_anchors_or_a_refusal(tmp_path_factory, job, data):
    stored = {"format": 1, "device": "AMD Instinct MI300X", "torch": "2.9", "points": [POINT]}
    stored["shape"] = {"layers": 2, "hidden": 64, "ffn": 192, "heads": 4, "vocab": 99}
    path = tmp_path_factory.getbasetemp() / "mutated.json"
    path.write_text(json.dumps(data.draw(mutated_json(stored))))
    with suppress(InputError):
        assert (load(path, job)[0].problem == "").all()


def test_a_table_past_its_limits_is_refused(tmp_path, job):
    path = tmp_path / "runs.csv"
    path.write_text("step_time_s\n" + "1\n" * (MAX_ANCHOR_ROWS + 1))
    with pytest.raises(InputError, match="over 10,000 rows"):
        load(path, job)
    os.truncate(path, MAX_ANCHOR_BYTES + 1)
    with pytest.raises(InputError, match="8 MiB"):
        load(path, job)
