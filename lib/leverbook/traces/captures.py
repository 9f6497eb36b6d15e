"""Give the kernels of a graph's replays the ops and shapes that its capture recorded.

A replay is one launch with many kernels and no ops. Its capture has the ops and a launch for each
kernel, though nothing runs. The two are paired by the kernels' names and order.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from leverbook.traces.call_sites import Site, launch_sites
from leverbook.traces.categories import category_of
from leverbook.traces.intervals import bounds, uncovered_starts
from leverbook.traces.link import ENQUEUES_WORK, GRAPH_LAUNCH
from leverbook.traces.model import Replayed, Trace, named, names_at, pick
from leverbook.traces.places import Moments, around

CAPTURE_FOLDER = "capture_traces"
MAX_CAPTURE_FILES = 256
# A graph must account for this share of a replay's kernels to be taken for it.
MIN_PAIRED_SHARE = 0.9
_MEMORY, _UNNAMED = "(copy or fill)", ""
_IS_MEMORY = re.compile(
    r"^(cuda|hip|cu)?Mem(cpy|set)|^__amd_rocclr_(copy|fill)Buffer|^mem(cpy|set)\d"
)
_BATCH_SIZE = r"(?:^execute_|^capture_|\bbs[=_])(\d{1,9})(?!\d)"


@dataclass
class _Graph:
    kernels: list[str]
    sites: list[Site]
    # Equal for the launches of one call of an op.
    calls: np.ndarray
    batch_size: int | None


def capture_files(path: Path) -> list[Path]:
    """Return the files in the folder of captures beside a trace."""
    files = (path.parent / CAPTURE_FOLDER).glob("[!.]*")
    return sorted(file for file in files if file.is_file())


def replay_rows(trace: Trace) -> np.ndarray:
    """Return the GPU events that a graph's replay started."""
    return np.flatnonzero(pick(named(trace.calls, GRAPH_LAUNCH), trace.gpu["launch"], 0) == 1)


def join_captures(trace: Trace, captures: Iterable[Trace]) -> None:
    """Fill in `trace.replayed`, from the captures and from any capture in the trace itself."""
    graphs = _graphs(trace) + [graph for capture in captures for graph in _graphs(capture)]
    rows = replay_rows(trace)
    launch = trace.gpu["launch"].to_numpy()[rows]
    order = np.argsort(launch, kind="stable")
    launches, heads = np.unique(launch[order], return_index=True)
    names = trace.gpu["name"].array
    keys = [_MEMORY if _IS_MEMORY.match(name) else name for name in names.categories]
    site, call = np.full(len(trace.gpu), -1), np.full(len(trace.gpu), -1)
    sites: dict[Site, int] = {}
    known: dict[tuple[bytes, frozenset[int]], tuple[np.ndarray, np.ndarray]] = {}
    replays = zip(np.split(rows[order], heads[1:]), _batch_sizes(trace, launches), strict=True)
    for number, (events, sizes) in enumerate(replays if graphs else ()):
        codes = names.codes[events]
        if (key := (codes.tobytes(), sizes)) not in known:
            known[key] = _pair([keys[code] for code in codes], sizes, graphs, sites)
        site[events], calls = known[key]
        call[events] = np.where(calls >= 0, number * 2**32 + calls, -1)
    if graphs:
        trace.replayed = Replayed(site, call, _with_inputs(trace, sites))


def _with_inputs(trace: Trace, sites: Iterable[Site]) -> list[Site]:
    """Add the captured arguments to the trace's own, which is what `Site.inputs` points into."""
    positions = {inputs: at for at, inputs in enumerate(trace.inputs)}
    moved = [
        site._replace(inputs=positions.setdefault(site.call.inputs, len(positions)))
        for site in sites
    ]
    trace.inputs = list(positions)
    return moved


def _graphs(capture: Trace) -> list[_Graph]:
    calls = capture.calls
    start, end = bounds(calls)
    begins, ends = (
        rows[np.argsort(start[rows])]
        for rows in (np.flatnonzero(named(calls, f"Stream{e}Capture")) for e in ("Begin", "End"))
    )
    if not len(begins):
        return []
    rows = np.flatnonzero(named(calls, ENQUEUES_WORK))
    rows = rows[np.lexsort((-end[rows], start[rows]))]
    # A driver call inside a runtime call is the same launch.
    is_inner = named(calls, "^cu[A-Z]")[rows] & (
        uncovered_starts(start[rows], end[rows]) >= end[rows]
    )
    rows = rows[~is_inner]
    site, sites = launch_sites(capture, rows)
    kernels = calls["kernel"].array[rows].tolist() if "kernel" in calls else [_UNNAMED] * len(rows)
    keys = [
        _MEMORY if _IS_MEMORY.match(name) else kernel
        for name, kernel in zip(names_at(calls, rows), kernels, strict=True)
    ]
    op = calls["op"].to_numpy()[rows]
    in_name = [int(size) for size in re.findall(_BATCH_SIZE, capture.path.name)]
    graphs = []
    for begin, sizes in zip(begins, _batch_sizes(capture, begins), strict=True):
        if len(later := ends[start[ends] > start[begin]]):
            part = slice(*np.searchsorted(start[rows], [start[begin], start[later[0]]]))
            size = min(sizes or in_name, default=None)
            graphs.append(_Graph(keys[part], [sites[at] for at in site[part]], op[part], size))
    return graphs


def _batch_sizes(trace: Trace, calls: np.ndarray) -> list[frozenset[int]]:
    """Return the sizes that the annotations around each call give, in tokens or in requests."""
    notes: pd.DataFrame = trace.annotations[named(trace.annotations, _BATCH_SIZE)]
    inner = around(trace, notes, Moments.of(trace.calls, calls))
    (start, end), thread = bounds(notes), notes["thread"].to_numpy()
    outer = pick(around(trace, notes, Moments(thread, start - 1, end)), inner)
    return [
        frozenset(int(size) for name in names for size in re.findall(_BATCH_SIZE, name))
        for names in zip(names_at(notes, inner), names_at(notes, outer), strict=True)
    ]


def _pair(
    kernels: list[str], sizes: frozenset[int], graphs: list[_Graph], sites: dict[Site, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the number in `sites` and the call of each kernel of a replay, or -1."""
    counts = Counter(kernels)
    fits = [(graph, _positions(kernels, counts, graph)) for graph in graphs]
    if sizes:
        # A batch is padded up to the next size that was captured.
        fits = [fit for fit in fits if (fit[0].batch_size or min(sizes)) >= min(sizes)]

    def worth(fit: tuple[_Graph, np.ndarray]) -> tuple[int, int, bool, int]:
        graph, positions = fit
        size = (graph.batch_size or 0) if sizes else 0
        return int((positions >= 0).sum()), -len(graph.kernels), size in sizes, -size

    most = max(map(worth, fits), default=(0,))
    best = [fit for fit in fits if worth(fit) == most]
    shapes = {tuple(site.call.inputs for site in graph.sites) for graph, _ in best}
    if most[0] < MIN_PAIRED_SHARE * len(kernels) or len(shapes) != 1:
        return np.full(len(kernels), -1), np.full(len(kernels), -1)
    graph, positions = best[0]
    numbers = [sites.setdefault(s, len(sites)) if s.call.name else -1 for s in graph.sites]
    return pick(numbers, positions), pick(graph.calls, positions)


def _positions(kernels: list[str], counts: Counter[str], graph: _Graph) -> np.ndarray:
    """Return the launch in a graph of each kernel of a replay, or -1."""
    nowhere = np.full(len(kernels), -1)
    if not MIN_PAIRED_SHARE * len(kernels) <= len(graph.kernels) <= 2 * len(kernels):
        return nowhere
    if _UNNAMED not in graph.kernels:
        # Branches can overtake each other, so the nth of a name goes with the nth launch of it.
        launches = defaultdict(list)
        for position, name in enumerate(graph.kernels):
            launches[name].append(position)
        queues = {name: iter(at) for name, at in launches.items() if len(at) == counts[name]}
        return np.array([next(queues[name]) if name in queues else -1 for name in kernels])
    # CUDA's launches do not name their kernels. Then the count must agree, and every copy and
    # every matrix product must stand where the capture has one.
    if len(graph.kernels) != len(kernels):
        return nowhere
    for name, launched, site in zip(kernels, graph.kernels, graph.sites, strict=True):
        is_product = category_of("", name) == "GEMM"
        is_plain = category_of(site.call.name) in ("Elementwise", "Copy", "Reduction", "Optimizer")
        if (name == _MEMORY) != (launched == _MEMORY) or (is_product and is_plain):
            return nowhere
    return np.arange(len(kernels))
