"""Count the ops whose sizes are not all among their arguments, from the events around them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod

import numpy as np

from leverbook.recheck.counting import Op
from leverbook.recheck.events import Events
from leverbook.recheck.links import owners_of

_LOOKUP, _UPDATE = "^fbgemm::.*_lookup_", "^torch::autograd::CppNode<.*LookupFunction"
_FOLLOWERS = 12


def helpers_of(families: Mapping[str, str]) -> set[str]:
    """Return the ops whose arguments must be read besides those of the modelled ones."""
    helpers = {"aten::cudnn_convolution_backward", "aten::miopen_convolution_backward"}
    helpers |= {"aten::empty"} if "grouped_gemm" in families.values() else set()
    return helpers | ({"aten::as_strided"} if "aten::index" in families else set())


def related_labels(
    events: Events, calls: np.ndarray, families: Mapping[str, str]
) -> dict[int, tuple[int, ...]]:
    """Return, for each of `calls` that needs them, the labels of the events that give its sizes."""
    wanted = [
        families.get(label.name) in ("grouped_gemm", "paged_attention", "embedding_tables")
        or (label.name == "aten::index" and label.name in families)
        or (families.get(label.name) == "convolution" and _lacks_values(label.arguments))
        for label in events.labels
    ]
    if not len(calls := calls[np.array(wanted, bool)[events.label[calls]]]):
        return {}
    ops = events.where("op")
    ops = ops[np.lexsort((-events.end[ops], events.start[ops], events.track[ops]))]
    place = np.zeros(len(events.start), np.int64)
    place[ops] = np.arange(len(ops))
    note = owners_of(events, events.where("note", r"sq_?sk|context_\d+\(\d+_"), calls)
    partner = _partners(events)
    related = {}
    for row in calls.tolist():
        name = events.of(row).name
        later = ops[place[row] + 1 :][:128]
        is_inside = events.start[later] < events.end[row]
        is_inside &= events.track[later] == events.track[row]
        if families[name] == "paged_attention":
            rows = note[[row]]
        elif families[name] == "embedding_tables":
            rows = np.array([partner.get(row, -1)])
        elif name.endswith("backward_weight"):
            earlier = ops[max(place[row] - 128, 0) : place[row]]
            rows = earlier[events.end[earlier] >= events.end[row]][-1:]
        else:
            rows = later[~is_inside][:_FOLLOWERS] if "conv" in name else later[is_inside]
        related[row] = tuple(events.label[rows[rows >= 0]].tolist())
    return related


def _lacks_values(arguments: bytes | None) -> bool:
    return (arguments or b"").endswith(b"null]")


def _partners(events: Events) -> dict[int, int]:
    """An update closes the latest lookup that is still open, as a bracket does."""
    lookups, updates = events.where("op", _LOOKUP), set(events.where("op", _UPDATE).tolist())
    partner, still_open = {}, []
    for row in sorted([*lookups.tolist(), *updates], key=lambda row: events.start[row]):
        if row not in updates:
            still_open.append(row)
        elif still_open:
            partner[row], partner[still_open[-1]] = still_open[-1], row
            still_open.pop()
    return partner


def count_with(op: Op, family: str, related: list[Op], note: str) -> tuple[float, float]:
    """Return FLOPs and bytes. `related` and `note` are what `related_labels` found."""
    if family == "grouped_gemm":
        return _experts(op, related)
    if family == "paged_attention":
        return _paged(op, note)
    if family == "embedding_tables":
        return _tables(op, related)
    if family == "convolution":
        return _old_convolution(op, related)
    result, *_ = (view.lists()[0] for view in related if view.has("as_strided"))
    return 0, 2 * prod(result) * op.tensors[0].width()


def _experts(op: Op, inside: list[Op]) -> tuple[float, float]:
    if op.has("grouped_mm"):
        data, weights = op.tensors[:2]
        _, depth, columns = weights.dims
        results = data.numel() // depth * columns
        return 2 * results * depth, data.nbytes() + weights.nbytes() + results * max(
            data.width(), 2
        )
    kernels = " ".join(re.findall(".*(?:matmul|gemm|bmm|moe_kernel|fmoe).*", op.kernel.lower()))
    if not (op.has("moe_forward") and kernels):
        raise LookupError("no count for this layer")
    (tokens, hidden), (_, experts) = (tensor.dims for tensor in op.tensors[:2])
    chosen = width = 0
    for buffer in (each for each in inside if each.name == "aten::empty"):
        *rows, columns = buffer.lists()[0] or [0]
        if buffer.values[1] in ("2", "3", "4"):
            chosen = chosen or columns * (rows == [tokens])
        elif chosen and rows and rows[-1] >= chosen * tokens:
            width = width or columns
    size = 0.5 if re.search("fp4|e2m1|int4", kernels) else op.tensors[0].width()
    size = min(size, 1) if re.search("fp8|e4m3", kernels) else size
    in_use = experts - experts * (1 - chosen / experts) ** tokens
    if not width:
        raise LookupError("the experts' width was not recorded")
    moved = 3 * in_use * hidden * width * size + 2 * op.tensors[0].nbytes()
    return 6 * tokens * chosen * hidden * width, moved


def _paged(op: Op, note: str) -> tuple[float, float]:
    if "sliding" in op.kernel.lower():
        raise LookupError("the window was not recorded")
    sums = [
        list(map(int, found)) for found in re.findall(r"\(sq(\d+)sk(\d+)sqsq(\d+)sqsk(\d+)", note)
    ]
    prefill, decode = sums
    if op.has("decode|paged_attention|::pa_") and decode[0]:
        prefill = [0, 0, 0, 0]
    query, *others = (t for t in op.tensors if len(t.dims) > 2 and t.word not in ("int", "long"))
    key = max(others, key=lambda tensor: tensor.dims != query.dims)
    heads, width = query.dims[-2:]
    kv_heads = key.dims[1] if len(key.dims) == 5 else min(heads, key.dims[-2])
    cached = 2 * (prefill[1] + decode[1]) * kv_heads * width * min(key.width(), query.width())
    return 2 * heads * width * (
        2 * (prefill[3] + decode[3]) - prefill[2]
    ), cached + 2 * query.nbytes()


def _tables(op: Op, partner: list[Op]) -> tuple[float, float]:
    is_update = op.has(_UPDATE)
    lookup, update = (partner[0], op) if is_update else (op, partner[0])
    batch, total_width = update.tensors[0].dims
    integers = [tensor for tensor in lookup.tensors if tensor.word in ("long", "int")]
    offsets, index = sorted(integers, key=lambda tensor: tensor.numel())[-2:]
    weights = max(lookup.tensors, key=lambda tensor: tensor.numel() * (tensor not in integers))
    # There is an offset for each table and sample, and one more.
    row_bytes = total_width / ((offsets.numel() - 1) // batch) * weights.width()
    return 0, (3 if is_update else 1) * (index.numel() * row_bytes + index.nbytes())


def _old_convolution(op: Op, related: list[Op]) -> tuple[float, float]:
    first, second = op.tensors[:2]
    if op.has("backward_(input|weight)"):
        weight = second if op.has("input") else related[0].tensors[2]
        return 2 * first.numel() // weight.dims[
            0
        ] * weight.numel(), first.nbytes() + second.nbytes()
    if op.has("backward"):
        passes, weight = 2 if re.search("dgrad|bwd", op.kernel, re.I) else 1, op.tensors[2]
        flops = 2 * first.numel() // weight.dims[0] * weight.numel()
        return passes * flops, first.nbytes() + passes * (second.nbytes() + weight.nbytes())
    start = [first.dims[0], second.dims[0]]
    read = (other.tensors[0] for other in related if other.tensors)
    result, *_ = (t for t in read if len(t.dims) == len(first.dims) and t.dims[:2] == start)
    flops = 2 * result.numel() // second.dims[0] * second.numel()
    return flops, first.nbytes() + second.nbytes() + result.numel() * first.width()
