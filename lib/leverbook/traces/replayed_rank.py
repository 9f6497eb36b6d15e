"""One rank's replayed steps, with what is known of each task: the input of every pattern."""

from __future__ import annotations

import re
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from leverbook.traces.activity import divide_time, loader_time, main_thread
from leverbook.traces.idle_causes import NOT_USERS, python_frames
from leverbook.traces.intervals import Intervals, bounds, enclosing
from leverbook.traces.model import NS_PER_MS, Inputs, is_kind, named, names_at, pick
from leverbook.traces.step_graph import StepGraph
from leverbook.traces.step_tasks import Task, window_of
from leverbook.traces.summary import Summary

_PLACES_ASKED = 400
_TELLING_NOTES = (
    r"^(?!ProfilerStep#|leverbook::|enumerate\(|nccl:|gloo:|## Call Compiled|DistributedDataP)"
)
_WRAPPERS = (
    r"^(?!aten::)|^aten::(matmul|linear|(_safe_)?softmax|_to_copy|transpose|layer_norm|batch_norm"
    r"|_?convolution|conv\dd|dropout|_?scaled_dot_product_attention(_math)?)$"
)
# A place that holds less of the time than this is one of several.
_CHIEF_PLACE_SHARE = 0.4
_NO_INPUTS = Inputs(b"[]\0[]\0[]")


class ReplayedRank:
    """Arrays have an entry for each task of `graph`. Without a GPU, ops stand in for kernels.

    `positions` are rows of the summary's steps, and `collectives` the rank's rows of the table
    that `match_collectives` gives.
    """

    def __init__(self, summary: Summary, positions: np.ndarray, collectives: pd.DataFrame) -> None:
        self.summary = summary
        self.trace, work = summary.load_work()
        self.graph = graph = StepGraph(self.trace, window_of(self.trace, summary.steps, positions))
        self.steps = len(graph.window.edges_ns) - 1
        self.window = Intervals.covering(graph.window.edges_ns[:1], graph.window.edges_ns[-1:])
        self.work = work.table
        self.group, self.op_call = pick(work.group, graph.row), pick(work.call, graph.row)
        self.is_compute = graph.kind == Task.COMPUTE
        self.is_communication = graph.kind == Task.COMMUNICATION
        # Kernels and host time that a more specific pattern has already explained.
        self.explained = np.zeros(len(graph), bool)
        self.explained_host = Intervals.covering([], [])
        self._columns: dict[str, np.ndarray] = {}
        self._texts: dict[str, tuple[np.ndarray, list[str]]] = {}

        tasks = np.flatnonzero(self.is_communication)
        times = pd.DataFrame({"start_ns": graph.start[tasks], "end_ns": graph.end[tasks]})
        known = collectives.drop_duplicates(["start_ns", "end_ns"])
        self.collectives = times.assign(task=tasks).merge(known).set_index("task")

    @property
    def has_gpu(self) -> bool:
        return self.graph.has_gpu

    @cached_property
    def is_amd(self) -> bool:
        trace = self.trace
        return bool(
            re.search("AMD|Instinct|Radeon|gfx", trace.device.name or "")
            or named(trace.calls, "^hip").any()
            or named(trace.gpu, "^Cijk_|^MIOpen|rocclr").any()
        )

    @cached_property
    def trains(self) -> bool:
        return bool(named(self.trace.ops, "Backward").any() or self.notes(r"^Optimizer\.").total)

    @cached_property
    def is_before_pytorch_2(self) -> bool:
        """Traces name no version, but these marks were gone before 2.0."""
        split_backward = named(self.trace.ops, "^aten::cudnn_convolution_backward").any()
        return bool(split_backward or any(self.trace.stacks))

    @property
    def lacks_stacks(self) -> bool:
        """Whether PyTorch's profiler made the trace without Python stacks."""
        trace = self.trace
        return trace.source.profiler == "PyTorch" and not (len(trace.frames) or any(trace.stacks))

    @cached_property
    def serves(self) -> bool:
        """Whether this is an inference server, which is tuned by flags and not in code."""
        return bool(named(self.trace.ops, "^(vllm|sglang|sgl_kernel)::").any())

    @cached_property
    def has_op(self) -> np.ndarray:
        """Mark the tasks whose op is known: not a bare launch, nor a graph without its capture."""
        if not self.has_gpu:
            return self.group >= 0
        is_bare = self.called("Graph") | ~self.matches("op", "::|^triton")
        return ~is_bare | (self.column("shape") != "")

    @cached_property
    def is_leaf(self) -> np.ndarray:
        """Without a GPU, mark the pieces of ops that work, and do not only wrap or view."""
        return ~self.matches("category", "^Other$") & ~self.matches("op", _WRAPPERS)

    def column(self, name: str, absent: Any = "") -> np.ndarray:
        """Return a column of the work table for each task."""
        if name not in self._columns:
            values = self.work[name].to_numpy(object if isinstance(absent, str) else float)
            self._columns[name] = np.append(values, absent)[self.group]
        return self._columns[name]

    def matches(self, name: str, pattern: str) -> np.ndarray:
        """Mark the tasks whose op, kernel, category or other text holds a match of `pattern`."""
        if name not in self._texts:
            codes, texts = pd.factorize(self.work[name])
            self._texts[name] = np.append(codes, -1)[self.group], texts.tolist()
        (codes, texts), search = self._texts[name], re.compile(pattern).search
        return np.array([search(text) is not None for text in texts] + [False])[codes]

    def inputs(self, task: int) -> Inputs:
        index = self._inputs[self.group[task]]
        return self.trace.inputs[index] if index >= 0 else _NO_INPUTS

    @cached_property
    def _inputs(self) -> np.ndarray:
        return np.append(self.work["inputs"].to_numpy(), -1)

    def same_call(self, tasks: np.ndarray) -> np.ndarray:
        """Mark the tasks, and the other kernels of the op calls that launched them."""
        return tasks | self.has_op & np.isin(self.op_call, self.op_call[tasks & self.has_op])

    @cached_property
    def runs_alone(self) -> np.ndarray:
        """Mark the kernels that have the GPU to themselves for most of their time."""
        graph = self.graph
        kernels = self.is_compute | self.is_communication
        start, end = np.sort(graph.start[kernels]), np.sort(graph.end[kernels])
        shared = Intervals.covering(start[1:], end[:-1])
        return shared.within(graph.start, graph.end) <= graph.length / 4

    def called(self, pattern: str) -> np.ndarray:
        """Mark the tasks whose launch or blocking call has a name that holds such a match."""
        return pick(named(self.trace.calls, pattern), self.graph.call, 0) == 1

    def notes(self, pattern: str) -> Intervals:
        return Intervals.of(self.trace.annotations, named(self.trace.annotations, pattern))

    def ops(self, pattern: str) -> Intervals:
        return Intervals.of(self.trace.ops, named(self.trace.ops, pattern))

    def issued_in(self, intervals: Intervals) -> np.ndarray:
        return intervals.within(self.graph.issue, self.graph.issue + 1) > 0

    def spans(self, tasks: np.ndarray) -> Intervals:
        return Intervals.covering(self.graph.start[tasks], self.graph.end[tasks])

    def gaps(self, tasks: np.ndarray) -> Intervals:
        """Return the host's time before the given tasks."""
        issue = self.graph.issue[tasks]
        return Intervals.covering(issue - self.graph.gap[tasks], issue)

    @cached_property
    def host_window(self) -> Intervals:
        edges = self.graph.window.host_edges_ns
        return Intervals.covering(edges[:1], edges[-1:])

    @cached_property
    def loader(self) -> Intervals:
        return loader_time(self.trace)

    @cached_property
    def idle(self) -> Intervals:
        """When the GPU has no work; without a GPU, the whole window."""
        return self.window - Intervals.of(self.trace.gpu)

    def idle_during(self, host_time: Intervals) -> Intervals:
        """Return the idle part of some of the host's time, which may end after the GPU's window."""
        if not self.graph.window.repeats:
            return host_time & self.idle
        return (host_time & self.host_window) - Intervals.of(self.trace.gpu)

    @cached_property
    def _activity(self) -> pd.DataFrame:
        return divide_time(self.trace, self.window)

    def time_in(self, *kinds: str) -> Intervals:
        """Return the window's time of some kinds. `straggler` is a part of `communication`."""
        if "straggler" in kinds:
            start = self.collectives["start_ns"]
            waiting = Intervals.covering(start, start + self.collectives["wait_ns"])
            others = (kind for kind in kinds if kind != "straggler")
            return waiting & self.time_in("communication") | self.time_in(*others)
        chosen = np.zeros(len(self._activity), bool)
        for kind in kinds:
            chosen |= is_kind(self._activity, kind)
        return Intervals.of(self._activity, chosen)

    @cached_property
    def own_ns(self) -> np.ndarray:
        """Each task's own work, its wait for the loader, and the host's other time: three rows."""
        graph = self.graph
        loading = graph.host_time_in(self.loader)
        return np.array([graph.length * ~self.is_communication, loading, graph.gap - loading])

    @cached_property
    def own_ns_by_step(self) -> np.ndarray:
        return np.array([np.bincount(self.graph.step, part, self.steps) for part in self.own_ns])

    def step_ms(self, total_ns: float) -> float:
        """Turn a total over the window into milliseconds a step."""
        return float(total_ns) / self.steps / NS_PER_MS

    def steps_with(self, times_ns: np.ndarray) -> np.ndarray:
        """Return the steps in which the host is at any of the given times."""
        steps = np.searchsorted(self.graph.window.host_edges_ns, times_ns, side="right") - 1
        return np.unique(steps[(steps >= 0) & (steps < self.steps)])

    def largest(self, tasks: np.ndarray) -> pd.DataFrame:
        """Return the tasks' `ms` and `launches` a step by op, shape, kernel and module."""
        tasks = tasks & (self.group >= 0)
        keys = ["op", "shape", "kernel", "module"]
        table = self.work[keys].assign(
            ms=np.bincount(self.group[tasks], self.graph.length[tasks], len(self.work)) / NS_PER_MS,
            launches=np.bincount(self.group[tasks], minlength=len(self.work)),
        )
        totals = table[table["launches"] > 0].groupby(keys, sort=False).sum() / self.steps
        return totals.sort_values("ms", ascending=False, kind="stable").reset_index()

    def place_of(self, tasks: np.ndarray, weight: np.ndarray | None = None) -> str | None:
        """Name the module and the user's line that issued most of the tasks' time, or weight."""
        graph = self.graph
        if weight is None:
            weight = np.where(graph.is_wait, graph.end - graph.issue, graph.length)
        chosen = np.flatnonzero(tasks)
        # Backward ops have no Python line of their own.
        forward = chosen[self.column("phase")[chosen] != "backward"]
        if weight[forward].sum() >= weight[chosen].sum() / 5:
            chosen = forward
        chosen = chosen[np.argsort(-weight[chosen], kind="stable")[:_PLACES_ASKED]]
        if self.has_gpu:
            chosen = chosen[graph.call[chosen] >= 0]
            thread = self.trace.calls["thread"].to_numpy()[graph.call[chosen]]
            op = self.trace.calls["op"].to_numpy()[graph.call[chosen]]
        else:
            thread, op = np.full(len(chosen), main_thread(self.trace)), graph.row[chosen]
        modules = [re.sub(r"(?<=[._])\d+\b", "*", name) for name in self.column("module")[chosen]]
        return self._place(thread, graph.issue[chosen], op, weight[chosen], modules)

    def place_during(self, intervals: Intervals) -> str | None:
        """Name the user's line at which the main thread spends most of some time."""
        if not intervals.total:
            return None
        elapsed = np.linspace(0, intervals.total, _PLACES_ASKED, endpoint=False).astype(np.int64)
        after = np.cumsum(intervals.end - intervals.start)
        piece = np.searchsorted(after, elapsed, side="right")
        times = intervals.end[piece] - (after[piece] - elapsed)
        thread = np.full(len(times), main_thread(self.trace))
        op = enclosing(self.trace.ops, thread, times, times)
        return self._place(thread, times, op, np.ones(len(times)), [""] * len(times))

    def _place(
        self,
        thread: np.ndarray,
        times: np.ndarray,
        op: np.ndarray,
        weights: np.ndarray,
        modules: list[str],
    ) -> str | None:
        trace = self.trace
        frames = python_frames(trace, thread, times, times, pick(trace.ops["stack"], op))
        notes = trace.annotations[named(trace.annotations, _TELLING_NOTES)]
        labels = names_at(notes, enclosing(notes, thread, times, times))
        totals: Counter[str] = Counter()
        for module, frame, label, weight in zip(modules, frames, labels, weights, strict=True):
            line = "" if re.search(NOT_USERS, frame) else frame.rpartition("-packages/")[2]
            parts = [module or ("" if line else label.removeprefix("nn.Module: ")), line]
            totals[" at ".join(filter(None, parts))] += weight
        whole = totals.total()
        del totals[""]
        if not totals:
            return None
        place, weight = totals.most_common(1)[0]
        return place if weight >= _CHIEF_PLACE_SHARE * whole else f"{place}, among other places"

    def outer_ops(self, tasks: np.ndarray, pattern: str) -> Intervals:
        """Return the calls of ops with such a name that issued any of the tasks."""
        start, end = (times[named(self.trace.ops, pattern)] for times in bounds(self.trace.ops))
        issued = np.sort(self.graph.issue[tasks])
        holds = np.searchsorted(issued, end, side="right") > np.searchsorted(issued, start)
        return Intervals.covering(start[holds], end[holds])
