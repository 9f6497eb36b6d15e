"""How many samples the timed steps consumed, and whether a second count bears the figure out."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from leverbook.runs.journals import Journal, Timing

TOLERANCE = 0.05
LOADER, MODEL = "the loader's batches", "the model's input"


@dataclass(frozen=True)
class SampleCount:
    """Means over the timed steps, summed over the replicas."""

    samples: float
    tokens: float | None
    source: str
    replicas: int
    # The usual and the largest step, which an epoch's short last batch leaves as they are.
    full_steps: tuple[float, float]
    # What the loaders gave, where the model was given less than that.
    drawn: float | None
    # The samples whose own times fall within the timed window, and its length by the host's clock.
    clocked_samples: float
    clocked_seconds: float

    @property
    def has_loader(self) -> bool:
        return self.source == LOADER or self.drawn is not None

    def is_full_step(self, samples: float) -> bool:
        return any(math.isclose(samples, full, rel_tol=0.005) for full in self.full_steps)


@dataclass(frozen=True)
class Witness:
    """A second measure of the throughput. With a `disagreement`, the first is not to be trusted."""

    samples_per_s: float
    samples_per_step: float
    source: str
    disagreement: str | None = None
    # Whether it is the workload's own `samples_per_step` that disagrees, perhaps in another unit.
    is_stated_count: bool = False


@dataclass(frozen=True)
class _RankCount:
    source: str
    by_step: list[int]
    tokens: int
    drawn: int | None
    # The time and the samples of each count, whichever step it was put under.
    clocked: list[tuple[float, int]]


def count_replicas(journals: Sequence[Journal]) -> int:
    """Return how many of the ranks work on samples of their own."""
    facts = [journal.seen for journal in journals]
    if "rule" not in facts[0]:
        # Older runs did not record it.
        return max(len(journals), *(journal.world_size for journal in journals))
    known = [one["replicas"] for one in facts if one.get("replicas") and one["world_size"] > 1]
    if known:
        return min(known)
    # In a pipeline written by hand, only the last stage has a loss.
    if 0 < (last_stages := sum(not one.get("is_earlier_stage") for one in facts)) < len(facts):
        return last_stages
    # Ranks that hold different weights and take the same input split one model.
    prints = [one.get("fingerprints") for one in facts]
    if all(isinstance(pair, list) and len(pair) == 2 and all(pair) for pair in prints):
        inputs, weights = ({str(pair[side]) for pair in prints if pair} for side in (0, 1))
        if len(inputs) * len(weights) == len(facts):
            return len(inputs)
    return len(facts)


def count_samples(journals: Sequence[Journal], steps: Sequence[int]) -> SampleCount | None:
    counts = [(journal, count) for journal in journals if (count := _count(journal, steps))]
    if not counts:
        return None
    replicas, ranks = count_replicas(journals), [count for _, count in counts]

    def total(values: list[float]) -> float:
        """The ranks of a replica that count at all count the same samples."""
        return fmean(values) * replicas

    def clocked(journal: Journal, count: _RankCount) -> float:
        start, end = journal.ends[steps[0] - 2], journal.ends[steps[-1] - 1]
        return sum(samples for time, samples in count.clocked if start < time <= end)

    samples = total([fmean(rank.by_step) for rank in ranks])
    tokens = [rank.tokens / len(steps) for rank in ranks if rank.tokens]
    drawn = [rank.drawn / len(steps) for rank in ranks if rank.drawn]
    return SampleCount(
        samples=int(samples) if samples.is_integer() else samples,
        tokens=total(tokens) if tokens else None,
        source=ranks[0].source,
        replicas=replicas,
        full_steps=(
            total([median(rank.by_step) for rank in ranks]),
            total([max(rank.by_step) for rank in ranks]),
        ),
        drawn=total(drawn) if drawn else None,
        clocked_samples=total([clocked(*pair) for pair in counts]),
        clocked_seconds=max(journal.seconds(steps) for journal in journals),
    )


def _count(journal: Journal, steps: Sequence[int]) -> _RankCount | None:
    """Go by the loader, since a model's first dimension may be a sequence or a graph's nodes."""
    batches = [batch for batch in journal.batches if steps[0] <= batch.step <= steps[-1]]
    inputs = [one for one in journal.inputs if steps[0] <= one.step <= steps[-1]]
    has_inputs = len(inputs) == len(steps) and all(one.samples for one in inputs)
    tokens = sum(one.tokens for one in inputs) if has_inputs else 0
    is_text = journal.seen.get("observed", {}).get("embeddings", True)
    drawn = sum(batch.samples for batch in batches)
    if not (drawn and _lasts(journal, steps[-1])):
        if not has_inputs:
            return None
        clocked = [(one.time, one.samples) for one in journal.inputs]
        return _RankCount(
            MODEL, [one.samples for one in inputs], tokens * bool(is_text), None, clocked
        )
    tokens = (tokens or sum(batch.tokens for batch in batches)) * bool(is_text)
    clocked = [(batch.time, batch.samples) for batch in journal.batches]
    if has_inputs and all(one.samples_of_batch >= one.samples for one in inputs):
        taken = [one.samples_of_batch for one in inputs]
        # A script that fetches ahead shifts the loader's count by a batch or two.
        slack = min(2 * max(taken), drawn / 4)
        consumed = [(one.time, one.samples_of_batch) for one in journal.inputs]
        if sum(taken) < drawn - slack:
            return _RankCount(MODEL, taken, tokens, drawn, consumed)
        # Over the whole run, a model that takes more than was drawn sees samples twice.
        if sum(n for _, n in consumed) <= sum(n for _, n in clocked) + slack:
            is_in_step = abs(sum(taken) - drawn) <= max(taken)
            return _RankCount(LOADER, taken, tokens, None, clocked if is_in_step else consumed)
    by_step: Counter[int] = Counter()
    for batch in batches:
        by_step[batch.step] += batch.samples
    return _RankCount(LOADER, [by_step[step] for step in steps], tokens, None, clocked)


def _lasts(journal: Journal, last_step: int) -> bool:
    """Whether the loader was in use to the end. `itertools.cycle` drops it after one epoch."""
    steps = [batch.step for batch in journal.batches]
    longest_gap = max((after - before for before, after in pairwise(steps)), default=1)
    return last_step - steps[-1] <= longest_gap + 1


def check_rate(count: SampleCount, samples_per_step: float, timing: Timing) -> Witness | None:
    """Hold the reported throughput against the samples that went by on the wall clock."""
    if not (count.clocked_samples and count.clocked_seconds > 0):
        return None
    rate = count.clocked_samples / count.clocked_seconds
    each, stated = count.samples / count.replicas, samples_per_step / count.replicas
    is_tokens = math.isclose(samples_per_step, count.tokens or 0, rel_tol=TOLERANCE)
    disagreement, is_stated = None, False
    # The two counts may part by a step's samples at each end of the window.
    if abs(count.samples / timing.step_time_s / rate - 1) > TOLERANCE + 2 / len(timing.steps):
        disagreement = (
            f"The steps give {count.samples / timing.step_time_s:,.1f} samples/s, and "
            f"the wall clock gives {rate:,.1f} for {count.source}, so this is no measurement; "
            "name the function that makes one step under `step`."
        )
    elif abs(stated / each - 1) > TOLERANCE and not is_tokens:
        is_stated = True
        disagreement = (
            f"`samples_per_step` says {stated:,.10g}, and each replica was seen to take "
            f"{round(each, 2):,.10g} in a step, going by {count.source}. Unless it is in a unit of "
            f"your own, the throughput is {stated / each:.3g} times what it should be: remove it, "
            "or give one replica's samples over all its micro-batches."
        )
    return Witness(rate, count.samples, count.source, disagreement, is_stated)
