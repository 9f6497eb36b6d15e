"""Where in the program some work was started: its phase, its annotation and its module."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from leverbook.traces.activity import main_thread
from leverbook.traces.intervals import Intervals, bounds, enclosing
from leverbook.traces.model import Trace, named, pick
from leverbook.traces.steps import OPTIMIZER_STEP

PHASES = ("forward", "backward", "optimizer", "other")
BACKWARD_NODE = r"^autograd::engine::evaluate_function|Backward\d*$|^torch::autograd::"
_MODULE = r"^nn\.Module: "
_USERS_NOTE = r"^(?!ProfilerStep#|nn\.Module: |leverbook::|nccl:|gloo:|## Call Compiled)"
_PATH_LEVELS = 3
# With more names than this, the numbers in them are taken for counters.
_MOST_NOTE_NAMES = 40


class Moments(NamedTuple):
    """Stretches of the host's time: launches, or the ops of a trace without a GPU."""

    thread: np.ndarray
    start: np.ndarray
    end: np.ndarray

    @classmethod
    def of(cls, events: pd.DataFrame, rows: np.ndarray) -> Moments:
        return cls(events["thread"].to_numpy()[rows], *(times[rows] for times in bounds(events)))


def find_places(trace: Trace, moments: Moments) -> dict[str, pd.Categorical]:
    """Return the `phase`, `annotation` and `module` of each moment; "" where there is none.

    Backward work takes the module of the forward op that it differentiates.
    """
    nodes = np.flatnonzero(named(trace.ops, BACKWARD_NODE))
    node = pick(nodes, enclosing(trace.ops.iloc[nodes], *moments))
    forward = forward_ops(trace, node)
    as_forward = Moments(
        *(
            np.where(forward >= 0, pick(trace.ops[column], forward), own)
            for column, own in zip(("thread", "start_ns", "end_ns"), moments, strict=True)
        )
    )
    module = _modules(trace, as_forward)
    notes = trace.annotations[named(trace.annotations, _USERS_NOTE)]
    is_counted = notes["name"].nunique() > _MOST_NOTE_NAMES
    annotation = _paths(
        notes,
        around(trace, notes, moments),
        lambda name: re.sub(r"\d+", "*", name) if is_counted else name,
    )
    phase = _phases(trace, moments, nodes, node >= 0, module != "")
    return {"phase": phase, "annotation": annotation, "module": module}


def around(trace: Trace, notes: pd.DataFrame, moments: Moments) -> np.ndarray:
    """Return the innermost of `notes` around each moment, or -1.

    Autograd's thread has no annotations of its own, so those of the main thread stand in.
    """
    rows = enclosing(notes, *moments)
    if len(notes):
        open_ = np.flatnonzero((rows < 0) & (moments.thread != (main := main_thread(trace))))
        on_main = np.full(len(open_), main)
        rows[open_] = enclosing(notes, on_main, moments.start[open_], moments.end[open_])
    return rows


def forward_ops(trace: Trace, nodes: np.ndarray, name: str = "") -> np.ndarray:
    """Return the forward op of each backward node, or -1. They share a sequence number."""
    if "sequence" not in trace.ops:
        return np.full(len(nodes), -1)
    sequence = trace.ops["sequence"].to_numpy()
    is_forward = named(trace.ops, name or f"^(?!.*(?:{BACKWARD_NODE}))")
    rows = np.flatnonzero(is_forward & (sequence >= 0))
    # Ops that make no node leave the number as it is, so the last op with it made the node.
    rows = rows[np.argsort(sequence[rows], kind="stable")]
    wanted = pick(sequence, nodes)
    found = pick(rows, np.searchsorted(sequence[rows], wanted, side="right") - 1)
    return np.where((wanted >= 0) & (pick(sequence, found) == wanted), found, -1)


def _modules(trace: Trace, moments: Moments) -> pd.Categorical:
    # Leverbook's profiler writes a module's whole path; PyTorch's stacks, a class and a count.
    notes = trace.annotations[named(trace.annotations, _MODULE)]
    if len(notes):
        return _paths(notes, enclosing(notes, *moments), _without_layer_numbers, levels=1)
    frames = trace.frames[named(trace.frames, _MODULE)]
    return _paths(
        frames, enclosing(frames, *moments), lambda name: re.sub(rf"{_MODULE}|_\d+$", "", name)
    )


def _without_layer_numbers(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?=[. ]|$)", "*", re.sub(_MODULE, "", name))


def _paths(
    spans: pd.DataFrame, rows: np.ndarray, label: Callable[[str], str], levels: int = _PATH_LEVELS
) -> pd.Categorical:
    """Name each of the rows with the spans around it: `Block > Mlp > Linear`."""
    names = spans["name"].array.remove_unused_categories()
    codes, labels = pd.factorize(np.array([label(name) for name in names.categories], object))
    start, end = bounds(spans)
    parent = enclosing(spans, spans["thread"].to_numpy(), start - 1, end)
    path, level = np.zeros(len(spans), np.int64), np.arange(len(spans))
    for _ in range(levels):
        path = path * (len(labels) + 1) + pick(codes[names.codes], level) + 1
        level = pick(parent, level)
    numbers, paths = pd.factorize(path)

    def text(number: int) -> str:
        number, outermost = divmod(number, len(labels) + 1)
        inner = [text(number)] if number else []
        return " > ".join([labels[outermost - 1]] * (outermost > 0) + inner)

    distinct, texts = pd.factorize(np.array(["", *map(text, paths.tolist())], object))
    return pd.Categorical.from_codes(distinct[pick(numbers, rows) + 1], pd.Index(texts, object))


def _phases(
    trace: Trace, moments: Moments, nodes: np.ndarray, in_node: np.ndarray, in_module: np.ndarray
) -> pd.Categorical:
    notes, time, never = trace.annotations, moments.start, np.iinfo(np.int64).max

    def within(pattern: str) -> np.ndarray:
        return Intervals.of(notes, named(notes, pattern)).within(time, time + 1) > 0

    def neighbours(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        padded = np.concatenate([[-never], np.sort(times), [never]])
        at = np.searchsorted(padded, time)
        return padded[at - 1], padded[at]

    # Clipping and unscaling, between the last backward op and the update, belong to the update.
    # A forward pass inside the update's closure does not.
    last_node, next_node = neighbours(bounds(trace.ops)[0][nodes])
    last_update, next_update = neighbours(bounds(notes)[1][named(notes, OPTIMIZER_STEP)])
    updating = (next_update < next_node) & ((last_node > last_update) | within(OPTIMIZER_STEP))
    conditions = [
        in_node | within(r"^leverbook::backward|transpose\(jvp|gradient_tape"),
        in_module | within("^leverbook::forward"),
        updating | within(r"^Optimizer\.zero_grad|^leverbook::optimizer"),
        within(r"^leverbook::loader|^enumerate\(DataLoader\)") | trace.ops.empty,
    ]
    return pd.Categorical.from_codes(np.select(conditions, [1, 0, 2, 3], 0), PHASES)
