"""Users' models of their own ops."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leverbook import InputError, summarize
from leverbook.files import shipped
from leverbook.traces import read_op_models
from leverbook.traces.costs import Call, call_cost
from support.ops import Recorder, inputs

EXAMPLE = shipped("parameters", "op-models.yaml")


@pytest.fixture
def trace(tmp_path):
    recorder = Recorder()
    recorder.op("mylib::fused_mlp", (4, 256, 512), (512, 2048))
    recorder.op("mylib::edge_messages", (1000, 64), (2, 30000, "long int"), 3)
    recorder.op("Smooth", (100, 100), kernel="stencil_kernel_f32")
    return recorder.write(tmp_path / "t.json")


def test_the_example_file_models_ops_and_kernels(trace):
    assert summarize(trace).modelled_share == 0
    summary = summarize(trace, op_models=read_op_models(EXAMPLE))
    assert summary.modelled_share == 1
    rows = summary.roofline.set_index("op")
    assert rows.loc["mylib::fused_mlp", "flops_per_call"] == 4 * 1024 * 512 * 2048
    assert rows.loc["mylib::fused_mlp", "bound"] == "compute"
    assert rows.loc["mylib::edge_messages", "bytes_per_call"] == 3 * 2 * 30000 * 64 * 2
    assert rows.loc["stencil_kernel_f32", "bytes_per_call"] == 2 * 20000
    assert summary.matrix_flops().to_dict() == {"bf16": 4 * 1024 * 512 * 2048}


def test_a_model_that_fits_no_call_is_reported(trace, tmp_path):
    file = tmp_path / "m.yaml"
    file.write_text("- {op: 'mylib::fused_mlp', inputs: [[M, K], [M, N]]}\n- op: absent")
    summary = summarize(trace, op_models=read_op_models(file))
    assert summary.modelled_share == 0
    assert [text.partition("model of ")[2].split()[0] for text in summary.warnings] == [
        "mylib::fused_mlp",
        "absent",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has 0 models"),
        ("format: 2\nops: [{op: a, colour: red}]", "later release"),
        ("ops: [{op: a, flop: 3}]", "did you mean 'flops'"),
        ("ops: [{op: a, inputs: [[tokens]], flops: 2 * token}]", "did you mean 'tokens'"),
        ("ops: [{op: a, inputs: [[M]], flops: M ^ 2}]", r"\*\* for a power"),
        ("ops: [{op: a, flops: '1,000'}]", "not a formula"),
        ("ops: [{op: a, bytes: input_bytes.real}]", "not a formula"),
        ("ops: [{op: a, inputs: [[4096]]}]", "cannot name a size"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    (file := tmp_path / "m.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_op_models(file)


@given(st.integers(0, 2000), st.integers(0, 9), st.text(":-[]{},*/() \n#eMK019", max_size=6))
def test_a_changed_file_gives_models_or_a_refusal(tmp_path_factory, at, cut, text):
    lines = [line for line in EXAMPLE.read_text().splitlines() if not line.lstrip().startswith("#")]
    sound = "\n".join(lines)
    at %= len(sound)
    file = tmp_path_factory.getbasetemp() / "changed.yaml"
    file.write_text(sound[:at] + text + sound[at + cut :])
    try:
        models = read_op_models(file)
    except InputError:
        return
    for model in models:
        cost = call_cost(Call("op", inputs((8, 4), (4, 2), 3)), [(model.family, model)])
        assert cost is None or cost.bytes > 0
