"""Read the pace of training from tqdm's bars, and tell the training bar from the others."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean, median

# tqdm ends with this each bar that it draws below another.
CURSOR_UP = "\x1b[A"
_BAR = re.compile(
    r"(?:\d{1,3}%\|[^|]*\| *(?P<done>\d{1,12})/(?P<total>\d{1,12})"
    # Without a total, and Lightning's way of showing none.
    r"|(?<![\w./])(?P<count>\d{1,12})[a-z]{2,10}|\|[^|]*\| *(?P<unsized>\d{1,12})/\?) "
    r"\[(?P<clock>\d{1,6}(?::\d\d){1,2})(?:<[\d:?]+)?, *(?P<rate>\d{1,12}(?:\.\d{1,12})?|\?) ?"
    r"(?P<unit>s/\w+|\w+/s)(?P<rest>[^\]]*)\](?P<nested> *\x1b\[A)?"
)
_TRAINING_LABEL = re.compile(r"^$|train|epoch\W*\d|step|iter", re.I)
_OTHER_LABEL = re.compile(r"\bval|test|eval|load|split|generat|token|sanity|predict", re.I)
# Not a bar that counts images, bytes or epochs.
_STEP_UNIT = re.compile(r"\b(it|iter|iteration|step|update|ba|batch|batche)s?\b", re.I)
_BAR_LOSS = re.compile(r"\b(?:train[_/])?loss(?:_step)?[=:] ?([^,\s]+)")
# Hugging Face's Trainer prints dictionaries beside its bars.
_TRAINER_LOSS = re.compile(r"\{'loss': '?([^,'\s}]+)")
_TRAINER_EVALUATION = re.compile(r"'(eval|test)_\w*(loss|runtime)':")


@dataclass
class Pace:
    step_time_s: float | None = None
    steps_per_epoch: int | None = None
    steps_done: int = 0
    timed_steps: int = 0
    step_seconds: dict[int, float] = field(default_factory=dict)


@dataclass
class _Pass:
    """One pass of a bar: an epoch, as a rule."""

    label: str
    total: int | None
    # At each count: the seconds a step that the bar shows, and the whole seconds on its clock.
    seconds_at: dict[int, float] = field(default_factory=dict)
    clock_at: dict[int, int] = field(default_factory=dict)
    losses: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    # The places in the log of its first and its last drawing.
    first: int = 0
    last: int = 0
    is_closed: bool = False

    @property
    def done(self) -> int:
        return max(self.seconds_at, default=0)

    @property
    def length(self) -> int:
        return self.total or self.done

    def mean_s(self) -> float:
        """A closing bar shows the mean. One that was wiped leaves only its running rates."""
        if self.length in self.seconds_at or self._shows_means():
            return self.seconds_at[self.done]
        return median(self.seconds_at.values())

    def steady(self, warmup_steps: int) -> tuple[float | None, dict[int, float]]:
        """Return the pace after the warm-up, and what the bar shows of single steps."""
        rates = {n: s for n, s in self.seconds_at.items() if warmup_steps < n < self.length}
        if len(rates) > 1 and self._shows_means():
            first, last = min(rates), max(rates)
            step_s = (self._elapsed(last)[0] - self._elapsed(first)[0]) / (last - first)
            if step_s > 0:
                return step_s, {last: step_s}
        return (median(rates.values()) if rates else None), rates

    def _elapsed(self, count: int) -> tuple[float, bool]:
        """Return the seconds up to a count, and whether its rate is the mean over them."""
        seconds, clock = self.seconds_at[count], self.clock_at[count] + 0.5
        # The rate has two decimals, in either unit.
        rounding = 0.005 * count * max(seconds**2, 1 if seconds > 1 else 0)
        is_mean = abs(count * seconds - clock) <= 0.5 + 1.5 * rounding
        return (count * seconds if rounding < 0.5 else clock), is_mean

    def _shows_means(self) -> bool:
        """Lightning's bar shows the mean since it began, and tqdm's own the recent pace."""
        is_long = max(self.clock_at.values()) >= 5 or self.label.startswith("Epoch")
        return is_long and fmean(self._elapsed(count)[1] for count in self.seconds_at) > 0.9


class Bars:
    def __init__(self) -> None:
        # The passes of each bar, which is known by its label, or lacking one, by its total.
        self._series: dict[tuple[str, int | None, bool], list[_Pass]] = defaultdict(list)
        self._drawings = 0
        self._is_trainer = False
        self._latest: tuple[_Pass, int] | None = None

    def read(self, line: str) -> None:
        start = 0
        for bar in _BAR.finditer(line) if " [" in line else ():
            label = re.split(r"[|\]]", line[start : bar.start()])[-1][-80:].strip(" :")
            start = bar.end()
            is_training = _TRAINING_LABEL.search(label) and not _OTHER_LABEL.search(label)
            if is_training and _STEP_UNIT.search(bar["unit"]):
                self._add(label, bar)
        if "{'" in line:
            self._is_trainer |= bool(_TRAINER_EVALUATION.search(line))
            if self._latest and (loss := _TRAINER_LOSS.search(line)):
                self._latest[0].losses[self._latest[1]].append(loss[1])

    def end_epoch(self) -> None:
        for passes in self._series.values():
            passes[-1].is_closed = True

    def _add(self, label: str, bar: re.Match[str]) -> None:
        done, total = int(bar["done"] or bar["count"] or bar["unsized"]), int(bar["total"] or 0)
        # A label may hold the epoch, the step or the loss.
        name = re.sub(r"[\d.]+(e[-+]\d+)?|nan|inf|\s", "", label)
        passes = self._series[name, None if name else total, bool(bar["nested"] and not name)]
        if not passes or _begins_anew(passes[-1], label, done, total or None):
            passes.append(_Pass(label, total or None, first=self._drawings))
        one = passes[-1]
        one.last = self._drawings = self._drawings + 1
        self._latest = self._latest if bar["nested"] else (one, done)
        if bar["rate"] != "?" and (rate := float(bar["rate"])) and done:
            # Of two bars at 100%, the second holds the true mean.
            one.seconds_at[done] = rate if bar["unit"].startswith("s/") else 1 / rate
            one.clock_at[done] = sum(
                int(part) * 60**place for place, part in enumerate(bar["clock"].split(":")[::-1])
            )
        if loss := _BAR_LOSS.search(bar["rest"]):
            # A bar is drawn again when its loss is set.
            one.losses[done].insert(0, loss[1])

    def _training(self) -> list[_Pass]:
        """Choose the bar that counts training steps."""
        drawn = {key: [p for p in passes if p.seconds_at] for key, passes in self._series.items()}
        drawn = {key: passes for key, passes in drawn.items() if passes}

        def merit(key: tuple[str, int | None, bool]) -> tuple[bool, bool, bool, float]:
            passes, others = drawn[key], [one for other, one in drawn.items() if other != key]
            counts_epochs = not self._is_trainer and any(_is_around(passes, o) for o in others)
            is_within = any(
                _encloses(other, passes) and (self._is_trainer or not _is_around(other, passes))
                for other in others
            )
            is_marked = bool(key[0]) or any(one.losses for one in passes)
            seconds = sum(one.done * one.seconds_at[one.done] for one in passes)
            return not counts_epochs, not is_within, is_marked, seconds

        # A log with a new label on every line would otherwise take quadratic time.
        drawn = dict(sorted(drawn.items(), key=lambda item: -sum(p.done for p in item[1]))[:16])
        return drawn[max(drawn, key=merit)] if drawn else []

    def losses(self) -> dict[int, list[str]]:
        found: dict[int, list[str]] = {}
        before = 0
        for one in self._training():
            found |= {before + count: texts for count, texts in one.losses.items()}
            before += one.length
        return found

    def pace(self, profiled_epochs: set[int], warmup_steps: int) -> Pace:
        pace, passes, whole = Pace(), self._training(), []
        for epoch, one in enumerate(passes):
            is_whole = one.total in one.seconds_at or one is not passes[-1]
            pace.steps_done += one.length if is_whole else one.done
            if epoch and epoch not in profiled_epochs and is_whole:
                whole.append(one)
                pace.step_seconds[pace.steps_done] = one.mean_s()
        if whole:
            pace.timed_steps = sum(one.length for one in whole)
            pace.step_time_s = fmean([p.mean_s() for p in whole], [p.length for p in whole])
            pace.steps_per_epoch = whole[-1].length
        elif passes and 0 not in profiled_epochs:
            # The only pass: its closing mean holds the warm-up.
            pace.step_time_s, pace.step_seconds = passes[0].steady(warmup_steps)
            pace.timed_steps = max(pace.step_seconds, default=warmup_steps) - warmup_steps
        return pace


def _begins_anew(last: _Pass, label: str, done: int, total: int | None) -> bool:
    # Another rank's bar may still be finishing; only one near its start begins a new pass.
    if last.total != total or last.is_closed:
        return True
    if total in last.seconds_at:
        return done <= last.length // 2 or (label != last.label and done < last.length)
    # A bar that is wiped when it closes seldom shows 100%.
    return done == 0 and last.done > (total // 2 if total else 2)


def _encloses(outer: list[_Pass], inner: list[_Pass]) -> bool:
    return any(one.first <= inner[0].first and inner[0].last < one.last for one in outer)


def _is_around(outer: list[_Pass], inner: list[_Pass]) -> bool:
    """Whether `outer` advances once for each pass of `inner`, as a bar of epochs does."""
    return _encloses(outer, inner) and sum(one.done for one in outer) <= len(inner)
