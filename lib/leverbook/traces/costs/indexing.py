"""Ops that move the rows which their indices name, and not the whole of a table."""

from __future__ import annotations

from math import prod

from leverbook.traces.costs.call import Call, Count, Model, aten, needs

EMBEDDING_LOOKUP = r"fbgemm::(?:split|dense)_embedding_codegen_lookup_\w+"
EMBEDDING_UPDATE = r"torch::autograd::CppNode<.*(?:Split|Dense)\w*LookupFunction.*"


def _select(call: Call) -> Count:
    table, index = call.tensors()[:2]
    rows = table.dims[call.value(1) if call.inputs.values else 0]
    return Count(table.dtype, 0, 2 * index.size * table.bytes // rows + index.bytes)


def _by_element(call: Call) -> Count:
    """An index is often one column that is expanded, so its own bytes are left out."""
    data = call.tensor(0)
    index = next(tensor for tensor in call.tensors()[1:] if tensor.is_index)
    return Count(data.dtype, 0, 2 * index.size * data.width)


def _by_source(call: Call) -> Count:
    """The rows are read, and written or added where they belong."""
    source = call.tensor(0) if "embedding" in call.name else call.tensors()[-1]
    return Count(source.dtype, 0, 2 * source.bytes)


@needs("inside")
def _subscript(call: Call) -> Count:
    """The indices are not recorded, but the source is first viewed with the result's shape."""
    view = next(op for op in call.inside if op.name == "aten::as_strided")
    return Count(call.tensor(0).dtype, 0, 2 * prod(view.value(1)) * call.tensor(0).width)


def _bags(call: Call) -> Count:
    rows, index = call.tensors()[:2]
    passes = 2 if "backward" in call.name else 1
    return Count(rows.dtype, 0, passes * index.size * rows.dims[1] * rows.width + index.bytes)


def _sampled(call: Call) -> Count:
    """Each point of a grid reads about one pixel of every channel, and writes one."""
    is_backward = call.name.endswith("backward")
    image, grid = call.tensors()[is_backward:][:2]
    moved = 2 * grid.rows * image.dims[1] * image.width + grid.bytes
    return Count(image.dtype, 0, moved * (1 + is_backward))


def _table_bytes(lookup: Call, update: Call | None) -> Count:
    """FBGEMM looks up many tables at once. Only the gradient shows how wide they are together."""
    tensors = lookup.tensors(least_dims=1)
    weights = max((t for t in tensors if not t.is_index), key=lambda tensor: tensor.size)
    index, offsets = sorted((t for t in tensors if t.is_index), key=lambda t: -t.size)[:2]
    if update is None:
        # Where each table's columns start is listed just before the total width.
        at = next(at for at, value in enumerate(lookup.values()) if type(value) is int)
        total_width, tables = lookup.value(at), lookup.tensor(at - 1).size - 1
    else:
        batch, total_width = update.tensor(0).dims
        tables = (offsets.size - 1) // batch
    return Count(weights.dtype, 0, index.size * total_width / tables * weights.width + index.bytes)


@needs("counterpart")
def _lookup(call: Call) -> Count:
    return _table_bytes(call, call.counterpart)


@needs("counterpart")
def _update(call: Call) -> Count:
    """For each index a gradient is read, and a row is read and written."""
    if call.counterpart is None:
        raise LookupError("the lookup was not recorded")
    dtype, _, moved = _table_bytes(call.counterpart, call)
    return Count(dtype, 0, 3 * moved)


MODELS: dict[str, Model] = {
    aten("index_select"): _select,
    aten("gather take scatter scatter_add scatter_reduce", "_?"): _by_element,
    aten("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward"): _by_element,
    aten("index_add index_copy index_reduce _index_put_impl embedding_dense_backward", "_?"): (
        _by_source
    ),
    aten("index"): _subscript,
    aten("grid_sampler_2d grid_sampler_3d", "(?:_backward)?"): _sampled,
    aten("_embedding_bag _embedding_bag_forward_only _embedding_bag_dense_backward"): _bags,
}
TABLES: dict[str, Model] = {EMBEDDING_LOOKUP: _lookup, EMBEDDING_UPDATE: _update}
