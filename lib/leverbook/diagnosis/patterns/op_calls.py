"""The sequence of op calls on a stream, for patterns that look at neighbouring ops."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from leverbook.traces import ReplayedRank


class OpCall(NamedTuple):
    # Empty where the trace has no op for the kernel.
    op: str
    kernel: str
    category: str
    # The sizes of each tensor among its inputs; empty where they were not recorded.
    sizes: list[list[int]]
    # Of its largest input, or 0.
    elements: int
    tasks: list[int]
    ns: float


def op_sequences(rank: ReplayedRank) -> Iterator[list[OpCall]]:
    """Yield each stream's calls in order, with the kernels of one call taken together."""
    graph, kernels, categories = rank.graph, rank.column("kernel"), rank.column("category")
    ops = np.where(rank.has_op, rank.column("op"), "")
    # Without a GPU, ops that only wrap others or take views have time of their own, but do no work.
    works = (rank.group >= 0) & (rank.has_gpu | rank.is_leaf)
    described: dict[int, tuple[list[list[int]], int]] = {}
    for stream in np.unique(graph.stream[rank.is_compute]):
        tasks = np.flatnonzero((graph.stream == stream) & works)
        is_new = (np.diff(rank.op_call[tasks], prepend=-2) != 0) | ~rank.has_op[tasks]
        heads = np.flatnonzero(is_new)
        lengths = np.add.reduceat(graph.length[tasks], heads).tolist()
        listed, groups, calls = tasks.tolist(), rank.group[tasks].tolist(), []
        for head, past, ns in zip(
            heads.tolist(), [*heads[1:].tolist(), None], lengths, strict=True
        ):
            if (group := groups[head]) not in described:
                sizes = list(_tensors(rank.inputs(listed[head]).dims))
                described[group] = sizes, max(map(prod, sizes), default=0)
            names = (column[listed[head]] for column in (ops, kernels, categories))
            calls.append(OpCall._make([*names, *described[group], listed[head:past], ns]))
        yield calls


def _tensors(dims: list[Any]) -> Iterator[list[int]]:
    for entry in dims:
        for sizes in entry if isinstance(entry, list) and _are_lists(entry) else [entry]:
            if isinstance(sizes, list) and sizes and all(type(size) is int for size in sizes):
                yield sizes


def _are_lists(entry: list[Any]) -> bool:
    return bool(entry) and isinstance(entry[0], list)
