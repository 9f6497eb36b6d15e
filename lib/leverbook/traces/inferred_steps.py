"""Steps in a recording that has no `ProfilerStep`: from the user's ranges, or from repetition."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from leverbook.traces.categories import category_of
from leverbook.traces.intervals import bounds
from leverbook.traces.model import Trace, named, names_at, pick

# Two repetitions are alike when they differ in at most this share of their kernels.
ALIKE_WITHIN = 0.1
# Steps must hold at least this share of the recording's kernels.
MIN_COVERED_SHARE = 0.3
MIN_REPETITIONS = 3
MIN_REPEATED_EVENTS = 15
MAX_INFERRED_STEPS = 50_000
# A kernel that runs up to this many times a step can mark the steps.
_MAX_STRIDE = 4
_BUCKETS = 64
_STEP_WORD = re.compile(r"(?i:(?<![a-z])(?:step|iter|iteration|batch)(?![a-z]))|Step(?![a-z])")
_PART_OF_STEP = re.compile(
    r"optim|sched|scaler|micro|enumerate\(|batch.?norm|backward|forward|to.?device|/|::", re.I
)
_WARM_UP = re.compile(r"warm", re.I)
_LAYER = re.compile(r"(?<![a-z])(?:layers?|blocks?|h)[._ ](\d+)", re.I)
_UPDATE = re.compile(r"adam|sgd|lamb(?!da)|optimizer|ApplyMomentum", re.I)


@dataclass
class Steps:
    """Times are the host's, or the GPU's in a recording without launches."""

    number: np.ndarray
    start: np.ndarray
    end: np.ndarray
    thread: int
    # The name of the ranges that marked them; None if they were inferred.
    marker: str | None
    remark: str = ""


def find_marked_steps(trace: Trace) -> Steps | None:
    """Take `ProfilerStep` ranges, or else the repeated ranges most likely to be named for steps."""
    notes = trace.annotations
    families: dict[str, list[int]] = {}
    for code, name in enumerate(notes["name"].array.categories):
        if _STEP_WORD.search(name) and not _PART_OF_STEP.search(name):
            families.setdefault(re.sub(r"\d+", "N", name), []).append(code)
    found = [
        steps
        for family, codes in families.items()
        if (steps := _marked(trace, family, np.isin(notes["name"].array.codes, codes)))
    ]

    def preference(steps: Steps) -> tuple[bool, bool, int]:
        name = str(steps.marker)
        return name == "ProfilerStep#N", not _WARM_UP.search(name), (steps.end - steps.start).sum()

    return max(found, key=preference, default=None)


def _marked(trace: Trace, family: str, is_mark: np.ndarray) -> Steps | None:
    notes, is_own = trace.annotations, family == "ProfilerStep#N"
    if not is_mark.any():
        return None
    threads = notes["thread"].to_numpy()
    thread = int(np.bincount(threads[is_mark]).argmax())
    rows = np.flatnonzero(is_mark & (threads == thread))
    start, end = (times[rows] for times in bounds(notes))
    is_outer = start >= np.maximum.accumulate(np.append(start[0], end[:-1]))
    rows, start, end = rows[is_outer], start[is_outer], end[is_outer]
    launch = trace.gpu["launch"].to_numpy()
    is_linked = (launch >= 0).any()
    times = bounds(trace.calls)[0][launch[launch >= 0]] if is_linked else bounds(trace.gpu)[0]
    position = np.searchsorted(start, times, side="right") - 1
    inside = ((position >= 0) & (times <= end[position])).sum()
    among = ((times >= start[0]) & (times <= end[-1])).sum()
    # The GPU can fall whole steps behind the marks, and so can the threads that launch for JAX.
    may_lag = not is_linked or trace.source.profiler == "XLA"
    is_behind = may_lag and (times > end[-1]).sum() > inside / len(rows)
    if not inside or is_behind or (not is_own and (len(rows) < 2 or inside < among / 2)):
        return None
    digits = [re.findall(r"\d{1,18}", name) for name in names_at(notes, rows)]
    number = np.array([int(found[-1]) if found else 0 for found in digits], np.int64)
    if len(np.unique(number)) < len(number):
        number = np.arange(1, len(rows) + 1)
    remark = (
        f"The {len(rows):,} ranges named '{family}' were taken as the steps; "
        f"they hold {inside / len(times):.0%} of the GPU's events."
    )
    return Steps(number, start, end, thread, family, "" if is_own else remark)


def infer_steps(trace: Trace) -> Steps | None:
    """Find the stretch in which the same kernels recur, and cut it into its repetitions."""
    gpu, launch = trace.gpu, trace.gpu["launch"].to_numpy()
    is_linked = (launch >= 0).any()
    rows = np.flatnonzero((launch >= 0) | ~is_linked)
    # Streams race each other, but the order of launch is the program's own.
    ids = gpu["correlation"].to_numpy()[rows]
    order = pick(bounds(trace.calls)[0], launch[rows]) if is_linked else ids * (ids > 0).all()
    rows = rows[np.argsort(order, kind="stable")]
    kernels = gpu["name"].array.codes[rows]
    edges = _repetitions(kernels, named(gpu, f"(?i){_UPDATE.pattern}")[rows])
    if edges is None:
        return None
    # A few kernels can recur by chance.
    if len(edges) <= MIN_REPETITIONS or edges[-1] - edges[0] < MIN_REPEATED_EVENTS:
        return None
    # What came before the first repetition is other work, so that one cannot be timed from it.
    edges = edges[1:] if edges[0] and len(edges) > MIN_REPETITIONS + 1 else edges
    if is_linked:
        begun, ended = (times[launch[rows]] for times in bounds(trace.calls))
        times = np.append(begun[edges[:-1]], ended[edges[-1] - 1])
        thread = int(np.bincount(trace.calls["thread"].to_numpy()[launch[rows]]).argmax())
    else:
        begun, ended = (times[rows][: edges[-1]] for times in bounds(gpu))
        times = np.append(np.minimum.reduceat(begun, edges[:-1]), ended[edges[0] :].max())
        thread = 0
    # A repetition within one graph launch is a part of a step.
    if (np.diff(times) <= 0).any() or _are_layers(trace, rows[edges[0] : edges[1]], times):
        return None
    count, size = len(edges) - 1, int(np.median(np.diff(edges)))
    lengths = np.subtract(*bounds(gpu)[::-1])
    share = lengths[rows[edges[0] : edges[-1]]].sum() / max(lengths.sum(), 1)
    remark = (
        f"No steps are marked, so they were inferred: {count:,} repetitions of {size:,} GPU "
        f"event{'s' * (size > 1)}, which hold {share:.0%} of the GPU's work."
    )
    return Steps(np.arange(1, count + 1), times[:-1], times[1:], thread, None, remark)


def _repetitions(kernels: np.ndarray, is_update: np.ndarray) -> np.ndarray | None:
    """Return the positions between repetitions. Each kernel is tried as their landmark."""
    order = np.argsort(kernels, kind="stable")
    candidates = []
    for places in np.split(order, np.flatnonzero(np.diff(kernels[order])) + 1):
        for stride in range(1, _MAX_STRIDE + 1):
            if MIN_REPETITIONS <= len(marks := places[::stride]) <= MAX_INFERRED_STEPS:
                sizes = np.diff(marks)
                marks = _longest_run(marks, abs(np.diff(sizes)) <= ALIKE_WITHIN * sizes[1:])
                if len(marks) >= MIN_REPETITIONS:
                    candidates.append(marks)

    def covered(marks: np.ndarray) -> float:
        """With the repetition that is lost around the first and last landmark."""
        return min(1, (marks[-1] - marks[0]) * len(marks) / (len(marks) - 1) / len(kernels))

    # A step is one update, so an optimizer's kernel is the landmark if there is one.
    updates = [marks for marks in candidates if is_update[marks[0]]]
    for rivals in (updates, candidates):
        enough = max([MIN_COVERED_SHARE, *(0.8 * covered(marks) for marks in rivals)])
        good = [marks for marks in rivals if covered(marks) >= enough]
        for marks in sorted(good, key=lambda m: (np.median(np.diff(m)), -len(m)))[:200]:
            marks = _longest_run(marks, _are_alike(kernels, marks))
            if len(marks) >= MIN_REPETITIONS and covered(marks) >= enough:
                return _from_the_start(kernels, marks)
    return None


def _longest_run(marks: np.ndarray, is_like_next: np.ndarray) -> np.ndarray:
    breaks = np.concatenate([[0], np.flatnonzero(~is_like_next) + 1, [len(marks) - 1]])
    longest = np.diff(marks[breaks]).argmax()
    return marks[breaks[longest] : breaks[longest + 1] + 1]


def _are_alike(kernels: np.ndarray, marks: np.ndarray) -> np.ndarray:
    sizes = np.diff(marks)
    cells = np.repeat(np.arange(len(sizes)) * _BUCKETS, sizes)
    cells += kernels[marks[0] : marks[-1]] % _BUCKETS
    counts = np.bincount(cells, minlength=len(sizes) * _BUCKETS).reshape(-1, _BUCKETS)
    return abs(np.diff(counts, axis=0)).sum(axis=1) <= ALIKE_WITHIN * sizes[1:]


def _from_the_start(kernels: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """A landmark lies anywhere in its step. Move back to where the repetition begins."""
    first, second = marks[:2]
    reach = min(first, second - first - 1, np.diff(marks).min() - 1)
    is_same = kernels[first - reach : first][::-1] == kernels[second - reach : second][::-1]
    edges = marks - np.append(is_same, False).argmin()
    one_more = np.append(edges[-2:], 2 * edges[-1] - edges[-2])
    if one_more[-1] <= len(kernels) and _are_alike(kernels, one_more).all():
        return np.append(edges, one_more[-1])
    return edges


def _are_layers(trace: Trace, rows: np.ndarray, times: np.ndarray) -> bool:
    """In a recording of less than two steps, what repeats is the model's layers."""
    names = names_at(trace.gpu, rows)
    if any(_UPDATE.search(name) for name in set(names)):
        return False
    notes = trace.annotations
    numbers = [
        int(m[1]) % 10**9 if (m := _LAYER.search(n)) else -1 for n in notes["name"].cat.categories
    ]
    layer = np.array(numbers, np.int64)[notes["name"].array.codes]
    repetition = np.searchsorted(times, bounds(notes)[0], side="right")
    inside = (layer >= 0) & (repetition > 0) & (repetition < len(times))
    if (layers := len(np.unique(layer[inside]))) > 1:
        # A step runs every layer again, so each is then seen in every repetition.
        seen = len(np.unique(layer[inside] * len(times) + repetition[inside]))
        return seen <= 2 * layers and seen < 0.7 * layers * (len(times) - 1)
    categories = [category_of("", name) for name in names]
    attention = [name for name, kind in zip(names, categories, strict=True) if kind == "Attention"]
    return 0 < len(attention) == len(set(attention)) and categories.count("GEMM") >= 3
