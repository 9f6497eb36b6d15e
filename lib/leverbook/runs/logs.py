"""Read figures from a training log: tqdm's bars, HydraGNN's lines, or the user's own pattern."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, harmonic_mean

from leverbook.errors import InputError
from leverbook.runs.bars import CURSOR_UP, Bars
from leverbook.schema import suggest

FIGURES = ("loss", "step_time_s", "step_time_ms", "samples_per_s")
MAX_LOG_CHARACTERS = 2**31
MAX_LINE_CHARACTERS = 2**16
MAX_LOGS_READ = 64
_COLOUR = re.compile(r"\x1b\[(?!A)[0-9;?]*[A-Za-z]")
_RANK_PREFIX = re.compile(r"^(?:\s*\d+: |\[(?:rank|default)\d+\]: ?)+")
_NUMBER = re.compile(
    r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf", re.I
)
_EPOCH_LINE = re.compile(r"Epoch: *(\d{1,9}), Train Loss: *([^,\s]+)(?:, Val Loss: *([^,\s]+))?")
_PROFILED_EPOCH = re.compile(r"Total number of profiled events: \d+ at epoch (\d{1,9})")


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
    # Some rank printed a stand-in for the loss, as all stages of a pipeline but the last do.
    is_pipelined: bool = False
    last_stages: int | None = None

    def __bool__(self) -> bool:
        return bool(self.steps_done or self.losses)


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
    """Yield a log's lines without colours. A carriage return ends one too, as does great length."""
    left = MAX_LOG_CHARACTERS
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while left > 0 and (line := file.readline(MAX_LINE_CHARACTERS)):
            left -= len(line)
            yield _COLOUR.sub("", line.rstrip("\n"))


def read_logs(
    paths: Sequence[Path], pattern: re.Pattern[str] | None, warmup_steps: int, ranks: int
) -> LogFigures:
    """Read a run's logs, one for each rank or one for all, as far as needed for pace and loss."""

    def read(path: Path) -> LogFigures:
        lines = log_lines(path)
        if pattern:
            return read_pattern(lines, pattern, warmup_steps)
        return read_known_lines(lines, warmup_steps)

    # Most scripts print on the first rank, and pipelined ones on the last.
    order = list(dict.fromkeys([*paths[:1], *paths[-1:], *paths]))[:MAX_LOGS_READ]
    found = [read(path) for path in order[:2]]
    # One rank's NaN from the first step on is a stand-in, if another has a real loss.
    if any(map(_has_finite_loss, found)):
        for one in found:
            if one.losses and not _has_finite_loss(one):
                one.losses, one.is_pipelined = {}, True
    is_pipelined = any(one.is_pipelined for one in found)
    if is_pipelined or not any(found):
        found += map(read, order[2:])
    paced = next((one for one in found if one.timed_steps), None)
    with_losses = [one for one in found if one.losses]
    figures = paced or next(filter(None, found), LogFigures())
    if with_losses and not figures.losses:
        own = with_losses[0]
        figures = replace(figures, losses=own.losses, validation_losses=own.validation_losses)
        figures.losses_are_by_epoch = own.losses_are_by_epoch
    has_every_rank = len(found) == ranks > 1 and all(found)
    last_stages = len(with_losses) if is_pipelined and has_every_rank else None
    return replace(figures, is_pipelined=is_pipelined, last_stages=last_stages or None)


def _has_finite_loss(figures: LogFigures) -> bool:
    return any(map(math.isfinite, figures.losses.values()))


def _true_losses(printed: dict[int, list[float]]) -> tuple[dict[float, float], bool]:
    """Take each step's first loss, but not a stand-in that a rank prints at every step."""
    texts = [{str(loss) for loss in losses} for losses in printed.values()]
    # The log may end before every rank has printed its last step.
    constant = set.intersection(*texts[:-1]) if len(texts) > 2 else set()
    stand_ins = constant & {"-1.0", "0.0", "nan"}
    # Where no rank has anything better, a NaN is real: training diverged.
    if all(one <= stand_ins for one in texts):
        stand_ins &= {"-1.0", "0.0"}
    losses: dict[float, float] = {}
    for step in sorted(printed):
        if true := [loss for loss in printed[step] if str(loss) not in stand_ins]:
            losses[step] = true[0]
    return losses, bool(stand_ins)


def read_pattern(lines: Iterable[str], pattern: re.Pattern[str], warmup_steps: int) -> LogFigures:
    rows: dict[int, dict[str, float]] = {}
    counters: dict[str, _Counter] = defaultdict(_Counter)
    printed_losses: dict[int, list[float]] = defaultdict(list)
    for line in (line.replace(CURSOR_UP, "") for line in lines):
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
                if "loss" in row:
                    printed_losses[step].append(row["loss"])
    if not rows:
        return LogFigures()
    first = min(rows)
    # The first line may be a mean over steps that include the warm-up.
    timed = {step: row for step, row in rows.items() if step - first >= max(1, warmup_steps)}

    def positive(name: str) -> dict[int, float]:
        return {s: row[name] for s, row in timed.items() if 1e-18 < row.get(name, 0) < 1e18}

    seconds, rates = positive("step_time_s"), positive("samples_per_s")
    losses, is_pipelined = _true_losses(printed_losses)
    return LogFigures(
        step_time_s=fmean(seconds.values()) if seconds else None,
        samples_per_s=harmonic_mean(list(rates.values())) if rates else None,
        steps_done=max(rows) + (first == 0),
        timed_steps=len(seconds or rates),
        losses=losses,
        step_seconds=seconds,
        is_pipelined=is_pipelined,
    )


def _rank_prefix(line: str, found: re.Match[str]) -> str:
    # The pattern may take a leading "12: " for the step.
    prefix = _RANK_PREFIX.match(line if found.string != line else line[: found.start()])
    return prefix[0] if prefix else ""


def read_known_lines(lines: Iterable[str], warmup_steps: int) -> LogFigures:
    figures, bars = LogFigures(), Bars()
    profiled: set[int] = set()
    for line in lines:
        bars.read(_RANK_PREFIX.sub("", line))
        if found := _EPOCH_LINE.search(line):
            for losses, text in ((figures.losses, found[2]), (figures.validation_losses, found[3])):
                if (loss := _number(text)) is not None:
                    losses.setdefault(int(found[1]) + 1, loss)
            bars.end_epoch()
        if found := _PROFILED_EPOCH.search(line):
            profiled.add(int(found[1]))
    figures.losses_are_by_epoch = bool(figures.losses)
    if not figures.losses:
        numbers = {n: [_number(text) for text in texts] for n, texts in bars.losses().items()}
        printed = {n: [one for one in found if one is not None] for n, found in numbers.items()}
        figures.losses, figures.is_pipelined = _true_losses(printed)
    return replace(figures, **vars(bars.pace(profiled, warmup_steps)))


def _number(text: str | None) -> float | None:
    found = _NUMBER.search(text or "")
    return float(found[0].replace(",", "")) if found else None
