"""Read figures from a training log: tqdm's bars, HydraGNN's lines, or the user's own pattern."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, harmonic_mean, median

from leverbook.errors import InputError
from leverbook.schema import suggest

FIGURES = ("loss", "step_time_s", "step_time_ms", "samples_per_s")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RANK_PREFIX = re.compile(r"^(?:\s*\d+: |\[(?:rank|default)\d+\]: ?)+")
_NUMBER = re.compile(
    r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf", re.I
)
_BAR = re.compile(
    r"(?P<label>[^|\]]{0,80}?):? *\d{1,3}%\|[^|]*\| *(?P<done>\d+)/(?P<total>\d+) "
    r"\[[\d:]+<[\d:?]+, *(?P<rate>\d+(?:\.\d+)?|\?) ?(?P<unit>s/\w+|\w+/s)(?P<rest>[^\]]*)\]"
)
_TRAINING_LABEL = re.compile(r"^$|train|epoch\W*\d|step|iter", re.I)
_OTHER_LABEL = re.compile(r"\bval|test|eval|load|split|generat|token|sanity", re.I)
# Not a bar that counts images, bytes or epochs.
_STEP_UNIT = re.compile(r"\b(it|iter|iteration|step|update|ba|batch|batche)s?\b", re.I)
_BAR_LOSS = re.compile(r"\b(?:train[_/])?loss[=:] ?([^,\s]+)")
_EPOCH_LINE = re.compile(r"Epoch: *(\d+), Train Loss: *([^,\s]+)(?:, Val Loss: *([^,\s]+))?")
_PROFILED_EPOCH = re.compile(r"Total number of profiled events: \d+ at epoch (\d+)")


@dataclass
class LogFigures:
    step_time_s: float | None = None
    samples_per_s: float | None = None
    steps_per_epoch: int | None = None
    steps_done: int = 0
    timed_steps: int = 0
    losses: dict[float, float] = field(default_factory=dict)
    validation_losses: dict[float, float] = field(default_factory=dict)
    losses_are_by_epoch: bool = False
    step_seconds: dict[int, float] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.steps_done or self.losses)


@dataclass
class _Pass:
    """One pass of a training bar: an epoch, as a rule."""

    label: str
    total: int
    seconds_at: dict[int, float] = field(default_factory=dict)
    is_closed: bool = False

    @property
    def step_s(self) -> float:
        return self.seconds_at.get(self.total) or median(self.seconds_at.values())


@dataclass
class _Counter:
    """Number one rank's steps through the run, though the script may count each epoch anew."""

    before: int = 0
    printed: set[int] = field(default_factory=set)
    first: int = 0

    def count(self, printed: float | None) -> int:
        step = len(self.printed) + 1 if printed is None else int(printed)
        # With fewer behind it, the line may be a slower rank's.
        if len(self.printed) >= 3 and step <= self.first:
            self.before += max(self.printed) + (self.first == 0)
            self.printed.clear()
        if not self.printed:
            self.first = step
        self.printed.add(step)
        return self.before + step


def compile_pattern(text: str, source: object) -> re.Pattern[str]:
    try:
        pattern = re.compile(text.rstrip("\n"))
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"{source}: 'log_pattern' is not a regular expression ({error}); "
            "correct it, and keep it in single quotes."
        ) from None
    for name in pattern.groupindex:
        if name not in (known := ("step", *FIGURES)):
            raise InputError(
                f"{source}: 'log_pattern' has the group '{name}'; {suggest(name, known)}"
            )
    if not pattern.groupindex.keys() & set(FIGURES):
        raise InputError(
            f"{source}: 'log_pattern' captures no figure; name a group, as in (?P<loss>\\S+), "
            f"after one of {', '.join(FIGURES)}."
        )
    return pattern


def log_lines(path: Path) -> Iterator[str]:
    """Yield a log's lines without colours. A carriage return ends one too."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line in file:
            yield _COLOUR.sub("", line.rstrip("\n"))


def read_pattern(lines: Iterable[str], pattern: re.Pattern[str], warmup_steps: int) -> LogFigures:
    rows: dict[int, dict[str, float]] = {}
    counters: dict[str, _Counter] = defaultdict(_Counter)
    for line in lines:
        for found in list(pattern.finditer(line)) or pattern.finditer(_RANK_PREFIX.sub("", line)):
            numbers = {name: _number(text) for name, text in found.groupdict().items()}
            row = {name: number for name, number in numbers.items() if number is not None}
            if "step_time_ms" in row:
                row["step_time_s"] = row.pop("step_time_ms") / 1000
            printed = row.pop("step", None)
            if row and math.isfinite(printed or 0):
                step = counters[_rank_prefix(line, found)].count(printed)
                # Every rank may print the same step.
                rows[step] = row | rows.get(step, {})
    if not rows:
        return LogFigures()
    first = min(rows)
    # The first line may be a mean over steps that include the warm-up.
    timed = {step: row for step, row in rows.items() if step - first >= max(1, warmup_steps)}

    def positive(name: str) -> dict[int, float]:
        return {s: row[name] for s, row in timed.items() if 0 < row.get(name, 0) < math.inf}

    seconds, rates = positive("step_time_s"), positive("samples_per_s")
    return LogFigures(
        step_time_s=fmean(seconds.values()) if seconds else None,
        samples_per_s=harmonic_mean(list(rates.values())) if rates else None,
        steps_done=max(rows) + (first == 0),
        timed_steps=len(seconds or rates),
        losses={step: row["loss"] for step, row in sorted(rows.items()) if "loss" in row},
        step_seconds=seconds,
    )


def _rank_prefix(line: str, found: re.Match[str]) -> str:
    # The pattern may take a leading "12: " for the step.
    prefix = _RANK_PREFIX.match(line if found.string != line else line[: found.start()])
    return prefix[0] if prefix else ""


def read_known_lines(lines: Iterable[str], warmup_steps: int) -> LogFigures:
    figures = LogFigures()
    passes: list[_Pass] = []
    bar_losses: dict[float, float] = {}
    profiled: set[int] = set()
    for line in lines:
        for bar in _BAR.finditer(_RANK_PREFIX.sub("", line)) if "%|" in line else ():
            label = bar["label"].strip()
            is_training = _TRAINING_LABEL.search(label) and not _OTHER_LABEL.search(label)
            if is_training and _STEP_UNIT.search(bar["unit"]):
                _add_bar(passes, label, bar)
                if (found := _BAR_LOSS.search(bar["rest"])) and (loss := _number(found[1])):
                    bar_losses[sum(p.total for p in passes[:-1]) + int(bar["done"])] = loss
        if found := _EPOCH_LINE.search(line):
            for losses, text in ((figures.losses, found[2]), (figures.validation_losses, found[3])):
                if (loss := _number(text)) is not None:
                    losses.setdefault(int(found[1]) + 1, loss)
            if passes:
                passes[-1].is_closed = True
        if found := _PROFILED_EPOCH.search(line):
            profiled.add(int(found[1]))
    figures.losses_are_by_epoch = bool(figures.losses)
    figures.losses = figures.losses or bar_losses
    if passes := [one for one in passes if one.seconds_at]:
        _time_passes(figures, passes, profiled, warmup_steps)
    return figures


def _add_bar(passes: list[_Pass], label: str, bar: re.Match[str]) -> None:
    done, total = int(bar["done"]), int(bar["total"])
    last = passes[-1] if passes else None
    # Another rank's bar may still be finishing; only one near its start begins a new pass.
    if (
        last is None
        or last.total != total
        or last.is_closed
        or (total in last.seconds_at and (done <= total // 2 or label != last.label))
        # A bar that is wiped when it closes seldom shows 100%.
        or (done == 0 and max(last.seconds_at, default=0) > total // 2)
    ):
        passes.append(last := _Pass(label, total))
    if bar["rate"] != "?" and (rate := float(bar["rate"])):
        # Of two bars at 100%, the second holds the true mean.
        last.seconds_at[done] = rate if bar["unit"].startswith("s/") else 1 / rate


def _time_passes(
    figures: LogFigures, passes: list[_Pass], profiled: set[int], warmup_steps: int
) -> None:
    whole, done = [], 0
    for epoch, one in enumerate(passes):
        is_whole = one.total in one.seconds_at or one is not passes[-1]
        done += one.total if is_whole else max(one.seconds_at)
        if epoch and epoch not in profiled and is_whole:
            whole.append(one)
            figures.step_seconds[done] = one.step_s
    figures.steps_done = done
    if whole:
        figures.timed_steps = sum(one.total for one in whole)
        figures.step_time_s = fmean([one.step_s for one in whole], [one.total for one in whole])
        figures.steps_per_epoch = whole[-1].total
    elif 0 not in profiled:
        # The only pass: its closing mean holds the warm-up, and its running rates do not.
        rates = passes[0].seconds_at
        figures.step_seconds = {
            n: s for n, s in rates.items() if warmup_steps < n < passes[0].total
        }
        if figures.step_seconds:
            figures.step_time_s = median(figures.step_seconds.values())
            figures.timed_steps = max(figures.step_seconds) - warmup_steps


def _number(text: str | None) -> float | None:
    found = _NUMBER.search(text or "")
    return float(found[0].replace(",", "")) if found else None
