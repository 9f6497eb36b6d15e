"""Measure a batch of any shape: how many samples and tokens it holds."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

_TOKEN_KEYS = ("input_ids", "tokens", "input_tokens")
_MAX_DEPTH = 4
_MAX_ITEMS = 8


class Size(NamedTuple):
    samples: int
    tokens: int = 0
    # The first array's elements, by which a model's input is known for a loader's batch.
    elements: int = 0
    array: Any = None


def measure(batch: Any, depth: int = 0) -> Size | None:
    """Go by the first dimension of the first array. Integers in two dimensions may be tokens."""
    if isinstance(batch, (tuple, list)):
        if batch and isinstance(batch[0], str) and depth:
            return Size(len(batch))
        return _first(batch, depth)
    if isinstance(batch, Mapping):
        for key in _TOKEN_KEYS:
            if key in batch:
                return measure(batch[key], depth + 1)
        return _first(list(batch.values()), depth)
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(batch, torch.Tensor):
        if batch.is_nested:
            return Size(batch.size(0))
        shape, elements = batch.shape, batch.numel()
        # A size is no plain number while the model is being traced or exported.
        if not shape or type(shape[0]) is not int or isinstance(batch, torch.nn.Parameter):
            return None
        is_tokens = len(shape) == 2 and batch.dtype in (torch.int64, torch.int32)
        return Size(shape[0], elements * is_tokens, elements, batch)
    if numpy and isinstance(batch, numpy.ndarray):
        return Size(len(batch), 0, batch.size) if batch.ndim else None
    # The batches of PyTorch Geometric and of DGL.
    kind = type(batch).__module__
    if kind.startswith(("torch_geometric", "abc", "dgl")):
        graphs = getattr(batch, "batch_size" if kind.startswith("dgl") else "num_graphs", None)
        return Size(graphs) if isinstance(graphs, int) else None
    if hasattr(type(batch), "__dataclass_fields__"):
        return _first([getattr(batch, name, None) for name in batch.__dataclass_fields__], depth)
    return None


def measure_call(args: Any, kwargs: Any) -> Size | None:
    """Measure the batch among a call's arguments."""
    if kwargs and (not args or any(key in kwargs for key in _TOKEN_KEYS)):
        return measure(kwargs) or measure(args)
    return measure(args) or measure(kwargs)


def _first(items: Any, depth: int) -> Size | None:
    for item in items[:_MAX_ITEMS] if depth < _MAX_DEPTH else ():
        size = measure(item, depth + 1)
        if size:
            return size
    return None
