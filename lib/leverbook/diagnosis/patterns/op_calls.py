"""The sequence of op calls on a stream, for patterns that look at neighbouring ops."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from leverbook.traces import ReplayedRank


class OpCall(NamedTuple):
    op: str
    # The sizes of each tensor among its inputs; empty where they were not recorded.
    sizes: list[list[int]]
    # Of its largest input, or 0.
    elements: int
    tasks: list[int]
    ns: float


def op_sequences(rank: ReplayedRank) -> Iterator[list[OpCall]]:
    """Yield each stream's calls in order, with the kernels of one call taken together."""
    graph, ops = rank.graph, rank.column("op")
    described: dict[int, tuple[list[list[int]], int]] = {}
    for stream in np.unique(graph.stream[rank.is_compute]):
        tasks = np.flatnonzero((graph.stream == stream) & (rank.group >= 0))
        # The kernels of a graph without its capture share one launch, and are calls of their own.
        is_new = (np.diff(rank.op_call[tasks], prepend=-2) != 0) | rank.called("Graph")[tasks] & (
            rank.column("shape")[tasks] == ""
        )
        heads = np.flatnonzero(is_new)
        lengths = np.add.reduceat(graph.length[tasks], heads).tolist()
        listed, groups, calls = tasks.tolist(), rank.group[tasks].tolist(), []
        for head, past, ns in zip(
            heads.tolist(), [*heads[1:].tolist(), None], lengths, strict=True
        ):
            if (group := groups[head]) not in described:
                sizes = list(_tensors(rank.inputs(listed[head]).dims))
                described[group] = sizes, max(map(prod, sizes), default=0)
            calls.append(OpCall(ops[listed[head]], *described[group], listed[head:past], ns))
        yield calls


def _tensors(dims: list[Any]) -> Iterator[list[int]]:
    for entry in dims:
        for sizes in entry if isinstance(entry, list) and _are_lists(entry) else [entry]:
            if isinstance(sizes, list) and sizes and all(type(size) is int for size in sizes):
                yield sizes


def _are_lists(entry: list[Any]) -> bool:
    return bool(entry) and isinstance(entry[0], list)
