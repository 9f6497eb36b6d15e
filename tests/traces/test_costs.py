"""The op models, against PyTorch's own FLOP counter and op signatures."""

import json

import pytest

from leverbook import read_trace
from leverbook.recheck.arithmetic import least_ns
from leverbook.recheck.counting import Op
from leverbook.traces.costs import op_cost
from leverbook.traces.costs.attention import PYTORCH_OPS
from leverbook.traces.model import Inputs

torch = pytest.importorskip("torch")
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402


def second_count(name, family, inputs):
    """FLOPs and bytes as the recheck counts them, from a device that does one of each a ns."""
    op = Op.of(name, b"[%b]" % inputs.raw.replace(b"\0", b","))
    peak = {"tflops": {"fp32": 1e-3, "bf16": 1e-3}, "tb_per_s": 1e-3}
    return pytest.approx(tuple(least_ns(op, family, peak).values()))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (torch.nn.Conv2d(3, 8, 3, stride=2, padding=1), (2, 3, 17, 12)),
        (torch.nn.Conv1d(4, 8, 5, dilation=2), (2, 4, 30)),
        (torch.nn.Conv3d(2, 4, (1, 3, 3), stride=(1, 2, 2)), (1, 2, 4, 9, 9)),
        (torch.nn.ConvTranspose2d(4, 6, 4, stride=2, padding=1), (2, 4, 7, 7)),
        (torch.nn.Linear(5, 7, bias=False), (11, 5)),
    ],
    ids=str,
)
@pytest.mark.slow
def test_flops_match_pytorchs_counter(tmp_path, layer, shape):
    def train():
        layer(torch.ones(shape, requires_grad=True)).sum().backward()

    with FlopCounterMode(display=False) as counter:
        train()
    with torch.profiler.profile(record_shapes=True) as profiler:
        train()
    profiler.export_chrome_trace(str(tmp_path / "t.json"))
    trace = read_trace(tmp_path / "t.json")
    ops = trace.ops[
        trace.ops["name"].isin(["aten::convolution", "aten::convolution_backward", "aten::mm"])
    ]
    total = 0
    for name, index in zip(ops["name"], ops["inputs"], strict=True):
        cost = op_cost(name, trace.inputs[index])
        assert (cost.flops, cost.bytes) == second_count(name, cost.family, trace.inputs[index])
        total += cost.flops
    assert total == counter.get_total_flops()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("op", PYTORCH_OPS)
def test_attention_follows_the_ops_signature(op, causal):
    name, backward = f"aten::{op}", op.endswith("backward")
    heads = [2, 128, 4, 64] if PYTORCH_OPS[op][0] == 1 else [2, 4, 128, 64]
    dims, types, values = [], [], []
    for argument in getattr(torch.ops.aten, name[6:]).default._schema.arguments:
        is_data = argument.name in ("grad_out", "grad_out_", "query", "key", "value", "out")
        dims.append(heads if is_data else [])
        types.append("c10::BFloat16" if is_data else "Scalar")
        flags = {"is_causal": str(causal), "custom_mask_type": str(int(causal)), "dropout_p": "0."}
        values.append(flags.get(argument.name, "True" if str(argument.type) == "bool" else ""))
    inputs = Inputs(b"\0".join(json.dumps(part).encode() for part in (dims, types, values)))
    cost = op_cost(name, inputs)
    assert cost.flops == (10 if backward else 4) * 2 * 4 * 128 * 128 * 64 // (1 + causal)
    assert (cost.flops, cost.bytes) == second_count(name, "attention", inputs)


@pytest.mark.parametrize(
    "raw",
    [
        b"null\0null\0null",
        b'[[1], "x", {}]\0["float", "float", 3]\0[1]',
        b'[[], []]\0["float", "float"]\0[]',
        b"[[\0\xff\0",
    ],
)
def test_odd_arguments_never_raise(raw):
    costs = [op_cost(name, Inputs(raw)) for name in ("aten::mm", "aten::add", "aten::cat")]
    assert all(cost is None or cost.bytes > 0 for cost in costs)
