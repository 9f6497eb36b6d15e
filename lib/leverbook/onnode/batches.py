"""Measure a batch of any shape: how many samples and tokens it holds."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

_TOKEN_KEYS = ("input_ids", "tokens", "input_tokens")
_MAX_DEPTH = 4
_MAX_ITEMS = 8


class Size:
    __slots__ = ("array", "elements", "samples", "tokens")

    def __init__(self, samples: int, tokens: int = 0, elements: int = 0, array: Any = None) -> None:
        # By the first array's elements, a model's input is known for a loader's batch.
        self.samples, self.tokens, self.elements, self.array = samples, tokens, elements, array


def measure(batch: Any, depth: int = 0) -> Size | None:
    """Go by the first dimension of the first array. Integers in two dimensions may be tokens."""
    kind, torch = type(batch), sys.modules.get("torch")
    if torch and (kind is torch.Tensor or issubclass(kind, torch.Tensor)):
        if batch.is_nested:
            return Size(batch.size(0))
        shape = batch.shape
        # A size is no plain number while the model is being traced or exported.
        if not shape or type(shape[0]) is not int or kind is torch.nn.Parameter:
            return None
        elements = shape.numel()
        is_tokens = len(shape) == 2 and batch.dtype in (torch.int64, torch.int32)
        return Size(shape[0], elements * is_tokens, elements, batch)
    if isinstance(batch, (tuple, list)):
        if depth and batch and isinstance(batch[0], str):
            return Size(len(batch))
        return _first(batch, depth)
    if kind is dict or isinstance(batch, Mapping):
        for key in _TOKEN_KEYS:
            if key in batch:
                return measure(batch[key], depth + 1)
        return _first(list(batch.values()), depth)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(batch, numpy.ndarray):
        return Size(len(batch), 0, batch.size) if batch.ndim else None
    # The batches of PyTorch Geometric and of DGL.
    package = kind.__module__
    if package.startswith(("torch_geometric", "abc", "dgl")):
        graphs = getattr(batch, "batch_size" if package.startswith("dgl") else "num_graphs", None)
        return Size(graphs) if isinstance(graphs, int) else None
    if hasattr(kind, "__dataclass_fields__"):
        return _first([getattr(batch, name, None) for name in batch.__dataclass_fields__], depth)
    return None


def measure_call(args: Any, kwargs: Any) -> Size | None:
    """Measure the batch among a call's arguments."""
    try:
        if kwargs and (not args or any(key in kwargs for key in _TOKEN_KEYS)):
            return measure(kwargs) or measure(args)
        return _first(args, 0) or measure(kwargs)
    except Exception:
        # An object of the user's may do anything when it is looked into.
        return None


def _first(items: Any, depth: int) -> Size | None:
    for item in items[:_MAX_ITEMS] if depth < _MAX_DEPTH else ():
        size = measure(item, depth + 1)
        if size:
            return size
    return None
