"""Sort launches by their site: the op, its arguments, and its place in the program."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from leverbook.traces.costs import (
    EMBEDDING_LOOKUP,
    EMBEDDING_UPDATE,
    REQUEST_SUMS,
    Call,
    context_needed,
)
from leverbook.traces.intervals import bounds, enclosing
from leverbook.traces.link import GRAPH_LAUNCH
from leverbook.traces.model import Trace, groups_of, named, names_at, pick
from leverbook.traces.places import Moments, around, find_places, forward_ops

NO_LAUNCH = "(no recorded launch)"
MAX_OPS_INSIDE = 96
MAX_OPS_FOLLOWING = 12


class Site(NamedTuple):
    # The op's name, or the launch's where it is outside any op. `call.name` is then empty.
    op: str
    call: Call
    # A position in the trace's `inputs`, or -1.
    inputs: int
    phase: str
    annotation: str
    module: str


UNKNOWN_SITE = Site(NO_LAUNCH, Call(""), -1, "other", "", "")


def launch_sites(trace: Trace, launches: np.ndarray) -> tuple[np.ndarray, list[Site]]:
    """Return the distinct sites of some rows of `calls`, after the position of each one's site."""
    op = trace.calls["op"].to_numpy()[launches]
    names = trace.calls["name"].array
    replays = named(trace.calls, GRAPH_LAUNCH)[launches]
    bare = np.where(op < 0, names.codes[launches], -1)
    site, sites, example = _sites(trace, Moments.of(trace.calls, launches), op, bare, replays)
    labels = names_at(trace.calls, launches[example])
    return site, [
        each if each.op else each._replace(op=label, phase="other" if replay else each.phase)
        for each, label, replay in zip(sites, labels, replays[example], strict=True)
    ]


def op_sites(trace: Trace) -> tuple[np.ndarray, list[Site]]:
    """The same for every op, in a trace without a GPU."""
    rows = np.arange(len(trace.ops))
    none = np.zeros(len(rows), bool)
    return _sites(trace, Moments.of(trace.ops, rows), rows, none, none)[:2]


def _sites(
    trace: Trace, moments: Moments, op: np.ndarray, extra_key: np.ndarray, replays: np.ndarray
) -> tuple[np.ndarray, list[Site], np.ndarray]:
    inputs = pick(trace.ops["inputs"], op)
    kind, example = groups_of(pick(trace.ops["name"].array.codes, op), inputs)
    calls = [
        Call(name, trace.inputs[index]) if index >= 0 else Call("")
        for name, index in zip(names_at(trace.ops, op[example]), inputs[example], strict=True)
    ]
    needed = [context_needed(call.name, call.inputs) for call in calls]
    contexts: dict[str, tuple[np.ndarray, list[Any]]] = {}
    for name, find in _FINDERS.items():
        asking = np.array([name in each for each in needed], bool)[kind]
        asking = np.flatnonzero(asking | replays if name == "requests" else asking)
        if len(asking):
            found = find(trace, op[asking], Moments(*(column[asking] for column in moments)))
            contexts[name] = _numbered(found, asking, len(op))
    places = find_places(trace, moments)
    keys = [
        kind,
        extra_key,
        *(p.codes for p in places.values()),
        *(c for c, _ in contexts.values()),
    ]
    site, example = groups_of(*keys)
    sites = []
    for row, *place in zip(example.tolist(), *(p[example] for p in places.values()), strict=True):
        call = calls[kind[row]]
        if known := {n: values[at[row]] for n, (at, values) in contexts.items() if at[row] >= 0}:
            call = replace(call, **known)
        sites.append(Site(call.name, call, int(inputs[row]), *place))
    return site, sites, example


def _numbered(values: Iterable[Any], rows: np.ndarray, count: int) -> tuple[np.ndarray, list[Any]]:
    numbers: dict[Any, int] = {}
    codes, values = np.full(count, -1), list(values)
    # A run of ops is slow to hash, and mostly the same object again.
    distinct = {id(value): value for value in values}
    number_of = {key: numbers.setdefault(value, len(numbers)) for key, value in distinct.items()}
    codes[rows] = [number_of[id(value)] for value in values]
    return codes, list(numbers)


def _runs(trace: Trace, first: np.ndarray, past: np.ndarray) -> Iterable[tuple[Call, ...]]:
    """Yield the ops in each range of rows. Like ranges share one tuple."""
    names = trace.ops["name"].array
    codes, texts, inputs = names.codes, names.categories.tolist(), trace.ops["inputs"].to_numpy()
    seen: dict[tuple[bytes, bytes], tuple[Call, ...]] = {}
    for low, high in zip(first.tolist(), past.tolist(), strict=True):
        if (key := (codes[low:high].tobytes(), inputs[low:high].tobytes())) not in seen:
            seen[key] = tuple(
                Call(texts[codes[r]], trace.inputs[inputs[r]]) for r in range(low, high)
            )
        yield seen[key]


def _row_after(trace: Trace, op: np.ndarray) -> np.ndarray:
    """Return the first row that is not inside each op."""
    (start, end), threads = bounds(trace.ops), trace.ops["thread"].to_numpy()
    past = np.zeros(len(op), np.int64)
    for thread in np.unique(threads[op]):
        low, high = np.searchsorted(threads, [thread, thread + 1])
        here = threads[op] == thread
        past[here] = low + np.searchsorted(start[low:high], end[op[here]])
    return np.maximum(past, op + 1)


def _inside(trace: Trace, op: np.ndarray, _: Moments) -> Iterable[tuple[Call, ...]]:
    return _runs(trace, op + 1, np.minimum(_row_after(trace, op), op + 1 + MAX_OPS_INSIDE))


def _following(trace: Trace, op: np.ndarray, _: Moments) -> Iterable[tuple[Call, ...]]:
    first = _row_after(trace, op)
    return _runs(trace, first, np.minimum(first + MAX_OPS_FOLLOWING, len(trace.ops)))


def _counterparts(trace: Trace, op: np.ndarray, _: Moments) -> Iterable[Call | None]:
    names = names_at(trace.ops, op)
    other = _paired_lookups(trace)[op]
    for name in set(names):
        if name.endswith("Backward"):
            forward = f"^{re.escape(name.removesuffix('Backward'))}$"
            other[names == name] = forward_ops(trace, op[names == name], forward)
        elif len(nodes := np.flatnonzero(named(trace.ops, f"^{re.escape(name)}Backward$"))):
            node_of = np.full(len(trace.ops) + 1, -1)
            node_of[forward_ops(trace, nodes, f"^{re.escape(name)}$")] = nodes
            other[names == name] = node_of[op[names == name]]
    return _single(trace, other)


def _outer(trace: Trace, op: np.ndarray, _: Moments) -> Iterable[Call | None]:
    thread, start, end = Moments.of(trace.ops, op)
    return _single(trace, enclosing(trace.ops, thread, start - 1, end))


def _single(trace: Trace, rows: np.ndarray) -> Iterable[Call | None]:
    return (run[0] if run else None for run in _runs(trace, rows, rows + (rows >= 0)))


def _paired_lookups(trace: Trace) -> np.ndarray:
    """FBGEMM's lookups have no sequence number. Their updates come in the reverse order."""
    is_lookup, is_update = (
        named(trace.ops, f"^{pattern}$") for pattern in (EMBEDDING_LOOKUP, EMBEDDING_UPDATE)
    )
    rows = np.flatnonzero(is_lookup | is_update)
    other, waiting = np.full(len(trace.ops), -1), []
    for row in rows[np.argsort(bounds(trace.ops)[0][rows])].tolist():
        if is_lookup[row]:
            waiting.append(row)
        elif waiting:
            other[row] = waiting.pop()
            other[other[row]] = row
    return other


def _requests(trace: Trace, _: np.ndarray, moments: Moments) -> Iterable[str]:
    notes = trace.annotations[named(trace.annotations, REQUEST_SUMS)]
    return names_at(notes, around(trace, notes, moments))


_FINDERS = {
    "inside": _inside,
    "outer": _outer,
    "following": _following,
    "counterpart": _counterparts,
    "requests": _requests,
}
