"""A workload's `search`: the settings to search together, and the values of each."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from leverbook.errors import InputError
from leverbook.schema import convert, suggest

MAX_SEARCH_SETTINGS = 12
MAX_SEARCH_VALUES = 100_000
# Into how many parts a range of fractions is cut, unless it has a step.
_FRACTION_STEPS = 20


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    step: float | None = None
    # Double from `low` to `high`.
    log: bool = False


@dataclass(frozen=True)
class Dimension:
    """One setting, with a list of values or a range."""

    name: str
    choices: list[str | None] = field(default_factory=list)
    range: Range | None = None

    @cached_property
    def values(self) -> list[str | None]:
        """Every value, as the command gets it. Numbers are in order."""
        if not (span := self.range):
            is_numeric = all(number(value) is not None for value in self.choices)
            return (
                sorted(self.choices, key=lambda v: number(v) or 0) if is_numeric else self.choices
            )
        if span.log:
            points = [span.low * 2**n for n in range(math.ceil(math.log2(span.high / span.low)))]
            points.append(span.high)
        else:
            points = [span.low + n * _step(span) for n in range(_count(span))]
        return list(dict.fromkeys(f"{point:.12g}" for point in points))

    @cached_property
    def is_ordered(self) -> bool:
        return number(self.values[0]) is not None and (
            bool(self.range) or all(number(value) is not None for value in self.values)
        )

    @cached_property
    def places(self) -> dict[str | None, int]:
        return {value: place for place, value in enumerate(self.values)}


def number(text: str | None) -> float | None:
    try:
        return value if math.isfinite(value := float(text or "")) else None
    except ValueError:
        return None


def grid_size(space: list[Dimension]) -> int:
    return math.prod(len(dimension.values) for dimension in space)


def read_space(entries: Any, usable: Mapping[str, Any], source: str) -> list[Dimension]:
    """Read a workload's `search`. `usable` are the settings that its command or env uses."""
    given = convert(entries, dict, source, "search")
    if len(given) > MAX_SEARCH_SETTINGS:
        raise InputError(
            f"{source}: 'search' has {len(given)} settings; keep {MAX_SEARCH_SETTINGS} or fewer."
        )
    space = []
    for name, values in given.items():
        key = f"search.{name}"
        if name not in usable:
            remedy = f"put it under `settings`, and {{{name}}} in the command"
            raise InputError(
                f"{source}: '{key}' is no setting that the command or env uses; {remedy}"
                + (f", or {suggest(name, usable)}" if usable else ".")
            )
        if isinstance(values, dict):
            space.append(Dimension(name, range=convert(values, Range, source, key)))
        else:
            choices = convert(values, list[str | None], source, key)
            space.append(Dimension(name, list(dict.fromkeys(choices))))
        if problem := _problem(space[-1]):
            raise InputError(f"{source}: '{key}' {problem}")
    return space


def _problem(dimension: Dimension) -> str | None:
    too_many = f"has over {MAX_SEARCH_VALUES:,} values; give it a `step`, or `log: true`."
    if not (span := dimension.range):
        if len(dimension.choices) < 2:
            return "needs two values or more; write [16, 32, 64] or {low: 0, high: 16}."
        if any("\0" in (value or "") for value in dimension.choices):
            return "holds a character that no program can take; remove it."
        return too_many if len(dimension.choices) > MAX_SEARCH_VALUES else None
    if span.low >= span.high:
        return f"runs from {span.low:g} to {span.high:g}; give a `high` above its `low`."
    if span.log:
        if span.low <= 0 or span.step or math.isinf(span.high / span.low):
            return "doubles from `low`, so give a `low` above zero and no `step`."
        return None
    if span.step is not None and not 0 < span.step <= span.high - span.low:
        return "has a `step` that does not fit in it; give one above zero and within the range."
    return None if (span.high - span.low) / _step(span) < MAX_SEARCH_VALUES else too_many


def _step(span: Range) -> float:
    is_whole = float(span.low).is_integer() and float(span.high).is_integer()
    return span.step or (1 if is_whole else (span.high - span.low) / _FRACTION_STEPS)


def _count(span: Range) -> int:
    return math.floor((span.high - span.low) / _step(span) + 1e-9) + 1
