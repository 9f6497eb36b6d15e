"""Read the times of a CSV log, also after a spreadsheet has saved it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.telemetry.series import Floats
from leverbook.text.sheets import NUMBER, Sheet, has_decimal_comma, plain_cell, read_number

TIME_HEADING = re.compile(
    r"(time[ _]?stamp(_\w+)?|date[ _]?time|time|ts|epoch_s)( *[\[(].*[\])])?", re.IGNORECASE
)

_DAY_OR_MONTH_FIRST = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d\d)\b,?")
_ZONE = re.compile(r"(z|utc|gmt|:\d\d(\.\d+)? ?[-+]\d\d(:?\d\d)?)$", re.IGNORECASE)
# As `date` prints it. Such names are ambiguous, so the time counts as one without a zone.
_NAMED_ZONE = re.compile(r" (?!utc|gmt)[a-z]{2,3}t(?= \d{4}$)")
_SPREADSHEET_EPOCH_DAYS = 25569
_KEEP_TIMES = "use the log as it was written, or import its time column as text"


class LogSheet(Sheet):
    """A sheet with a column of times."""

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text, path, TIME_HEADING.fullmatch)

    def timed_columns(
        self, header: list[str], rows: list[list[str]], time_column: int
    ) -> tuple[list[Sequence[str]], Floats, bool]:
        """Return the columns of the rows that have a time, those times, and if they lack a zone."""
        rows = [row for row in rows if len(row) > time_column and sum(map(bool, row)) > 1]
        if len(rows) > 1 and len(rows[-1]) < min(map(len, rows[-50:-1])):
            rows.pop()  # The logger was stopped in the middle of a line.
        if not rows:
            raise InputError(
                f"{self.path}: has a header and no samples; let the logger run longer."
            )
        cells = [row[time_column] for row in rows]
        if time_column and header[time_column - 1].lower() == "date" and len(cells[0]) < 16:
            cells = [f"{row[time_column - 1]} {row[time_column]}" for row in rows]
        times_s, zoneless = self._times(cells)
        if not (timed := ~np.isnan(times_s)).all():
            self.warnings.append(
                f"{self.path}: rows without a time were skipped "
                f"({(~timed).sum()}; {cells[int(timed.argmin())]!r:.40})."
            )
            rows = [row for row, has_time in zip(rows, timed, strict=True) if has_time]
        if sum(any(row[len(header) :]) for row in rows) > len(rows) / 2:
            raise InputError(
                f"{self.path}: has more cells in a row than headings, as when commas are also the "
                "decimal mark; save it with semicolons or decimal points."
            )
        return list(zip_longest(*rows, fillvalue="")), times_s[timed], zoneless

    def _times(self, cells: Sequence[str]) -> tuple[Floats, bool]:
        """Return epoch seconds (NaN for a cell that is no time), and whether the zone is unsaid."""
        codes, distinct = pd.factorize(np.asarray(cells, dtype=object))
        texts = [plain_cell(cell) for cell in distinct]
        example = texts[len(texts) // 2]
        if NUMBER.fullmatch(example):
            seconds, zoneless = self._counted_times(texts, example)
        elif re.search(r"\d{4}|\d+([./-])\d+\1\d", example):
            seconds, zoneless = self._written_times(texts), not _ZONE.search(example)
        else:
            raise InputError(f"{self.path}: times such as {example!r} have no date; {_KEEP_TIMES}.")
        if np.isnan(seconds[codes]).mean() > 0.5:
            raise InputError(f"{self.path}: {example!r:.60} is not a time; {_KEEP_TIMES}.")
        return seconds[codes], zoneless

    def refuse_rounded_times(self, times_s: Floats) -> None:
        """Refuse one device's times if a spreadsheet has cut their seconds off."""
        distinct = np.unique(times_s)
        is_coarse = (distinct % 60 == 0).all() or (distinct % 100 == 0).all()
        if is_coarse and len(distinct) < 0.75 * len(times_s):
            raise InputError(f"{self.path}: its times have lost their seconds; {_KEEP_TIMES}.")

    def _counted_times(self, texts: list[str], example: str) -> tuple[Floats, bool]:
        comma = bool(has_decimal_comma(texts))
        counts = np.array([read_number(text, comma) for text in texts], dtype=float)
        typical = read_number(example, comma) or 0.0
        if 36_000 < typical < 80_000:
            return np.round((counts - _SPREADSHEET_EPOCH_DAYS) * 86_400, 3), True
        for per_second in (1, 1e3, 1e6, 1e9):
            if 1e9 <= typical / per_second < 1e10:
                seconds = counts / per_second
                return np.where((seconds >= 1e9) & (seconds < 1e10), seconds, np.nan), False
        raise InputError(
            f"{self.path}: {example!r} is neither a date nor seconds since 1970; {_KEEP_TIMES}."
        )

    def _written_times(self, texts: list[str]) -> Floats:
        texts = [re.sub(r"(:\d\d),(\d)", r"\1.\2", text) for text in texts]
        texts = [_NAMED_ZONE.sub("", text) for text in texts]
        first = next(filter(None, map(_DAY_OR_MONTH_FIRST.match, texts[:20])), None)
        if not first:
            return _parse_dates(texts)

        def reordered(template: str) -> Floats:
            century = "" if len(first[4]) == 4 else "20"
            return _parse_dates([_DAY_OR_MONTH_FIRST.sub(century + template, t) for t in texts])

        def doubt(seconds: Floats) -> tuple[int, float]:
            known = seconds[~np.isnan(seconds)]
            return -len(known), np.ptp(known) if len(known) else 0.0

        day_first, month_first = reordered(r"\4-\3-\1"), reordered(r"\4-\1-\3")
        if doubt(day_first) != doubt(month_first) or first[1] == first[3]:
            return min(day_first, month_first, key=doubt)
        if first[2] == ".":
            return day_first
        self.warnings.append(
            f"{self.path}: {first[0]} was read as month/day. Durations do not depend on that; "
            "write dates year first to match them with a trace."
        )
        return month_first


def _parse_dates(texts: list[str]) -> Floats:
    """Parse dates, taking those without a zone as UTC."""
    column = pd.Series([text.upper() for text in texts], dtype=object)
    dates = pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True)
    if dates.isna().mean() > 0.5:
        dates = pd.to_datetime(column, format="mixed", errors="coerce", utc=True)
    dates = dates.where((dates.dt.year > 1970) & (dates.dt.year < 2200))
    return (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()
