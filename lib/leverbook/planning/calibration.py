"""Move the constants as little as will explain measured runs, and say how sure the result is.

The fit is a maximum of a posterior with heavy tails, so one odd run or one odd constant does not
drag the rest. Its curvature gives intervals, which widen where the anchors say nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy.optimize import least_squares
from scipy.special import log_ndtr, ndtri, pseudo_huber

from leverbook.planning.constants import ABOUT, MEMORY_CONSTANTS, TIME_CONSTANTS, Constants
from leverbook.planning.layer_time import layer_time
from leverbook.planning.memory import layer_activations, peak_memory
from leverbook.planning.run_arrays import Runs
from leverbook.planning.step_time import step_time

# How far the logarithm of a measurement scatters around a well-fitted model.
NOISE = 0.03
# What the model's form misses is common to many runs, so beyond this they add no certainty.
MOST_INDEPENDENT_RUNS = 40
# Standard deviations of the logarithm that no constant accounts for, without and with anchors.
UNANCHORED_TIME_SD, ANCHORED_TIME_SD = 0.08, 0.05
UNANCHORED_MEMORY_SD, ANCHORED_MEMORY_SD = 0.10, 0.035
# The two-sided 90% interval, whose upper end is the one-sided 95% bound.
Z = float(ndtri(0.95))
# The driver's context and the communicators, which PyTorch's figures leave out.
CONTEXT_GB = 1.5
# Anchors disagree when their median error after the fit is above this.
DISAGREEMENT = 0.08
# Fewer anchors than this are too few to be fitted apart from the rest.
FEWEST_OF_A_KIND = 10
MAX_REPEATED_RUNS = 20_000


def _layer_seconds(r: Runs, k: Constants) -> np.ndarray:
    dense, routed = (np.sum([*layer_time(r, k, kind).values()], (0, 1)) for kind in (False, True))
    return k.pace * np.where(r.experts > 0, routed, dense)


def _layer_bytes(r: Runs, k: Constants) -> np.ndarray:
    return np.where(r.experts > 0, layer_activations(r, k, True), layer_activations(r, k, False))


# What the model says of each figure that can be measured.
MODELS = {
    "step_time_s": step_time,
    "peak_mem_gb": peak_memory,
    "layer_s": _layer_seconds,
    "layer_bytes": _layer_bytes,
}


class Misfit:
    """How far the model is from each of some runs, as a function of the constants."""

    def __init__(self, runs: Runs, errors: Callable[[Runs, Constants], np.ndarray]) -> None:
        self.runs, self._errors = runs, errors
        self._repeated: dict[int, Runs] = {}

    def __call__(self, k: Constants) -> np.ndarray:
        return self._errors(self.runs, k)

    def at_steps(self, k: Constants, names: tuple[str, ...], steps: np.ndarray) -> np.ndarray:
        """Return the errors for each row of `steps` away from `k`, in one pass of the model."""
        count, size = len(steps), len(self.runs)
        if count * size > MAX_REPEATED_RUNS:
            return np.array([self(k.moved(names, step)) for step in steps])
        if count not in self._repeated:
            self._repeated[count] = Runs(self.runs.table.iloc[np.tile(np.arange(size), count)])
        moved = k.moved(names, np.repeat(steps, size, axis=0))
        return self._errors(self._repeated[count], moved).reshape(count, size)


@dataclass(frozen=True)
class Calibration:
    """Constants, with the anchors that they rest on. The default is unanchored."""

    constants: Constants = field(default_factory=Constants)
    time_anchors: int = 0
    memory_anchors: int = 0
    time_sd: float = UNANCHORED_TIME_SD
    memory_sd: float = UNANCHORED_MEMORY_SD
    # Of the time constants, in units of their spreads.
    covariance: np.ndarray = field(default_factory=lambda: np.eye(len(TIME_CONSTANTS)))
    # The kinds of run, as `_kind` numbers them, that needed a fit of their own.
    by_kind: dict[int, Calibration] = field(default_factory=dict)

    def split(self, rows: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, Calibration]]:
        """Group complete rows by the calibration that holds for them."""
        if not self.by_kind:
            yield rows, self
            return
        for kind, part in rows.groupby(_kind(rows)):
            yield part, self.by_kind.get(kind, self)

    def of_run(self, row: pd.DataFrame) -> Calibration:
        return next(self.split(row))[1]

    def time_factor(self, r: Runs) -> np.ndarray:
        """Return the factor by which each step time may be off, either way, nine times in ten."""
        slopes = _slopes([Misfit(r, lambda r, k: np.log(step_time(r, k)))], self.constants)
        variance = np.einsum("ni,ij,nj->n", slopes, self.covariance, slopes)
        return np.exp(Z * np.sqrt(variance + self.time_sd**2))

    def changes(self) -> pd.DataFrame:
        """List the constants that the anchors moved, the furthest first."""
        names, default = tuple(ABOUT), Constants()
        moves = np.abs(self.constants.coordinates(names) - default.coordinates(names))
        rows = [(ABOUT[n]["meaning"], vars(default)[n], vars(self.constants)[n]) for n in names]
        table = pd.DataFrame(rows, columns=["constant", "default", "fitted"]).assign(spreads=moves)
        return table[table.spreads > 0.1].sort_values("spreads", ascending=False)

    def with_memory_of(self, other: Calibration) -> Calibration:
        sizes = {name: vars(other.constants)[name] for name in MEMORY_CONSTANTS}
        return replace(
            self,
            constants=replace(self.constants, **sizes),
            memory_anchors=other.memory_anchors,
            memory_sd=other.memory_sd,
        )

    def memory_bound(self, estimate_gb: np.ndarray) -> np.ndarray:
        return estimate_gb * np.exp(Z * self.memory_sd) + CONTEXT_GB


def calibrate_on(
    anchors: pd.DataFrame, gpu: str, framework: str = "", defaults: Constants | None = None
) -> Calibration:
    """Calibrate for one GPU on complete rows that have the columns of `read_measurements`.

    Where the anchors disagree, those that use the network as a run does are believed over the rest.
    """
    defaults = defaults or Constants()
    overall, own = _fitted(anchors, gpu, framework, defaults), anchors[anchors.gpu == gpu]
    on_time, on_memory = (_disagree(own, overall, f) for f in ("step_time_s", "peak_mem_gb"))
    by_kind = {}
    for kind, count in _kind(own).value_counts().items():
        if (on_time or on_memory) and FEWEST_OF_A_KIND <= count < len(own):
            apart = _fitted(anchors[_kind(anchors) == kind], gpu, framework, defaults)
            time, memory = (apart if differ else overall for differ in (on_time, on_memory))
            by_kind[kind] = time.with_memory_of(memory)
    return replace(overall, by_kind=by_kind)


def _kind(rows: pd.DataFrame) -> pd.Series:
    """Number the runs by whether they have a pipeline, and whether tp leaves the node."""
    return (rows.pp > 1) + 2 * (rows.tp > rows.node_gpus)


def _fitted(anchors: pd.DataFrame, gpu: str, framework: str, k: Constants) -> Calibration:
    """All rows inform the constants. Those of the same GPU and framework then refine them.

    Only rows of the same GPU make a step time anchored.
    """
    anchors = anchors.assign(layer_s=anchors.layer_s.where(anchors.device == gpu))
    alike = anchors[anchors.device == gpu]
    if (alike.framework == framework).any():
        alike = alike[(alike.framework == framework) | alike.is_layer]
    for rows in [anchors] if len(alike) in (0, len(anchors)) else [anchors, alike]:
        # One factor explains what it can first, so that a lone slow run is not put on one cause.
        misfits = time_misfits(rows)
        k = fit(misfits, TIME_CONSTANTS, fit(misfits, ("pace",), k))
        k = fit(memory_misfits(rows), MEMORY_CONSTANTS, k)
    misfits = time_misfits(alike)
    time_errors = _errors(misfits, k)
    time_sd = _pooled_sd(time_errors, ANCHORED_TIME_SD if _has_steps(alike) else UNANCHORED_TIME_SD)
    slopes = _slopes(misfits, k) * _weight(len(time_errors)) / time_sd
    sized = anchors.peak_mem_gb.notna() | anchors.layer_bytes.notna()
    both_sides = {"ok", "oom"} <= set(anchors.status)
    return Calibration(
        k,
        time_anchors=len(time_errors),
        memory_anchors=int((sized | (both_sides & ~anchors.is_layer)).sum()),
        time_sd=time_sd,
        memory_sd=_memory_sd(anchors, k),
        covariance=np.linalg.inv(np.eye(len(TIME_CONSTANTS)) + slopes.T @ slopes),
    )


def _disagree(anchors: pd.DataFrame, calibration: Calibration, figure: str) -> bool:
    """Say whether one set of constants fails to explain a figure of the anchors."""
    errors = _errors(_log_ratio(anchors, figure), calibration.constants)
    return len(errors) > 0 and bool(np.median(np.abs(errors)) > DISAGREEMENT)


def time_misfits(rows: pd.DataFrame) -> list[Misfit]:
    """Return functions that give the logarithm of projected over measured time."""
    return [*_log_ratio(rows, "step_time_s"), *_log_ratio(rows, "layer_s")]


def memory_misfits(rows: pd.DataFrame) -> list[Misfit]:
    """Do the same for memory. A run with no figure still says on which side of full it was."""
    misfits = [*_log_ratio(rows, "peak_mem_gb"), *_log_ratio(rows, "layer_bytes")]
    r = Runs(rows[rows.peak_mem_gb.isna() & ~rows.is_layer])
    return [*misfits, Misfit(r, _surprise)] if len(r) else misfits


def _surprise(r: Runs, k: Constants) -> np.ndarray:
    side = np.where(r.status == "oom", 1, -1)
    return NOISE * np.sqrt(-2 * log_ndtr(side * _fullness(r, k) / NOISE) + 1e-12)


def fit(
    misfits: Sequence[Misfit],
    names: tuple[str, ...],
    prior: Constants,
    noise: float = NOISE,
    worth: int = MOST_INDEPENDENT_RUNS,
) -> Constants:
    """Return the constants that best balance `misfits` against their distance from `prior`.

    Each misfit counts as at most `worth` runs, each of which scatters by `noise`.
    """
    if not misfits:
        return prior

    def residuals(steps: np.ndarray, soften: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        errors = [misfit.at_steps(prior, names, steps) for misfit in misfits]
        weighted = [soften(e / noise) * _weight(e.shape[1], worth) for e in errors]
        return np.hstack([*weighted, 2 * _softened(steps / 2)])

    def jacobian(step: np.ndarray, soften: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        # SciPy would call the model once for each constant, which takes ten times as long.
        here, *nudged = residuals(step + 1e-6 * np.eye(len(step) + 1, len(step), -1), soften)
        return (np.array(nudged) - here).T / 1e-6

    # The first loss has one minimum to find; the second then lets go of outliers.
    step = np.zeros(len(names))
    for soften in (_softened, _forgiving):
        step = least_squares(
            lambda x, soften: residuals(x[None], soften)[0],
            *(step, jacobian),
            ftol=1e-3,
            max_nfev=30,
            args=[soften],
        ).x
    return prior.moved(names, step)


def _softened(x: np.ndarray) -> np.ndarray:
    """Make the square grow as |x| far from zero."""
    return np.sign(x) * np.sqrt(2 * pseudo_huber(1, x))


def _forgiving(x: np.ndarray) -> np.ndarray:
    """Make the square grow as log |x|: Student's t with four degrees of freedom."""
    return np.sign(x) * np.sqrt(5 * np.log1p(x**2 / 4))


def _weight(count: int, worth: int = MOST_INDEPENDENT_RUNS) -> float:
    return min(1, worth / max(count, 1)) ** 0.5


def _log_ratio(rows: pd.DataFrame, column: str) -> list[Misfit]:
    r = Runs(rows[rows[column].notna()])
    misfit = Misfit(r, lambda r, k: np.log(MODELS[column](r, k) / getattr(r, column)))
    return [misfit] if len(r) else []


def _errors(misfits: Sequence[Misfit], k: Constants) -> np.ndarray:
    return np.concatenate([np.empty(0), *(misfit(k) for misfit in misfits)])


def _has_steps(rows: pd.DataFrame) -> bool:
    return bool(rows.step_time_s.notna().any())


def _slopes(misfits: Sequence[Misfit], k: Constants) -> np.ndarray:
    """Differentiate by each time constant, over half its spread to see past a nearby kink."""
    steps = 0.5 * np.eye(len(TIME_CONSTANTS) + 1, len(TIME_CONSTANTS), -1)
    values = [misfit.at_steps(k, TIME_CONSTANTS, steps) for misfit in misfits]
    here, *moved = np.hstack([np.empty((len(steps), 0)), *values])
    return (np.array(moved) - here).T / 0.5


def _fullness(r: Runs, k: Constants) -> np.ndarray:
    return np.log(peak_memory(r, k) / (r.gpu_mem_gb - CONTEXT_GB))


def _pooled_sd(errors: np.ndarray, usual: float) -> float:
    """Take the spread from the errors' 90th percentile, or `usual` where they are few or small."""
    seen = np.quantile(np.abs(errors), 0.9) / Z if len(errors) else 0
    return float(max(seen, usual))


def _memory_sd(anchors: pd.DataFrame, k: Constants) -> float:
    runs = anchors[~anchors.is_layer]
    errors = _errors(_log_ratio(runs, "peak_mem_gb"), k)
    failed = Runs(runs[runs.status == "oom"])
    # Trust grows with figures, and with failures to set against the runs that fitted.
    evidence = len(errors) + min(len(failed), len(runs) - len(failed)) / 4
    usual = ANCHORED_MEMORY_SD + (UNANCHORED_MEMORY_SD - ANCHORED_MEMORY_SD) / (1 + evidence / 2)
    # The bound must also catch nearly every run that is known to have failed.
    missed = np.quantile(-_fullness(failed, k), 0.99) / Z if len(failed) else 0
    return max(_pooled_sd(errors, usual), float(missed))
