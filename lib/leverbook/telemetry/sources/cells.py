"""Turn CSV text into rows, numbers and times, also after a spreadsheet has saved it."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.telemetry.series import Floats

TIME_HEADING = re.compile(r"(time[ _]?stamp|date[ _]?time|time)( *[\[(].*[\])])?", re.IGNORECASE)

_NUMBER = re.compile(
    r"([-+]?(?:\d[\d.,' ]*|[.,]\d+)(?:e[-+]?\d+)?) *(%|°?c|[mk]?[wj]|[kmg]i?b|mhz)?"
)
_POINT_DECIMAL = re.compile(r"\.(\d{1,2}|\d{4,})(?![\d.,])|,\d{3}[.,]|\d{4}\.|(?<!\d)0\.|\.\d+e")
_COMMA_DECIMAL = re.compile(r",(\d{1,2}|\d{4,})(?![\d.,])|\.\d{3}[.,]|\d{4},|(?<!\d)0,|,\d+e")
_WORDS = {"active": 1.0, "not active": 0.0, "throttled": 1.0, "unthrottled": 0.0}
_MISSING = re.compile(r"-*|\[.*\]|#?n/?a|nan|null|none|[-+]?inf|err!?|unknown.*")
_DAY_OR_MONTH_FIRST = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d\d)\b,?")
_ZONE = re.compile(r"(z|utc|gmt|:\d\d(\.\d+)? ?[-+]\d\d(:?\d\d)?)$", re.IGNORECASE)
_SPREADSHEET_EPOCH_DAYS = 25569
_KEEP_TIMES = "use the log as it was written, or import its time column as text"


class Sheet:
    """The rows of one file that hold anything, with their cells stripped."""

    def __init__(self, text: str, path: Path) -> None:
        self.path = path
        self.warnings: list[str] = []
        self.delimiter = _find_delimiter(text[:200_000])
        lines = io.StringIO(text.replace("\0", ""), newline=None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        try:
            stripped = (list(map(str.strip, row)) for row in reader)
            self.rows = [row for row in stripped if any(row)]
        except csv.Error as error:
            raise InputError(
                f"{path}, line {reader.line_num}: is not CSV ({error}); check its quotes."
            ) from None
        # For columns such as "1,024" that do not show which mark is the decimal one.
        sample = [cell for row in self.rows[:500] for cell in row if _NUMBER.fullmatch(cell)]
        shown = _has_decimal_comma(sample)
        self._decimal_comma = self.delimiter == ";" if shown is None else shown

    def numbers(self, cells: Sequence[str], heading: str) -> Floats:
        """Read a column, with NaN where a cell is empty or says that there is no reading."""
        if not self._decimal_comma:
            try:
                return np.fromiter(map(float, cells), float, len(cells))
            except ValueError:
                pass
        codes, distinct = pd.factorize(np.asarray(cells, dtype=object))
        texts = [_plain(cell) for cell in distinct]
        # A spreadsheet rewrites numbers but not "72.36 W", so each column decides for itself.
        shown = _has_decimal_comma(texts)
        comma = self._decimal_comma if shown is None else shown
        values = [_number(text, comma) for text in texts]
        if unread := [cell for cell, value in zip(distinct, values, strict=True) if value is None]:
            self.warnings.append(
                f"{self.path}: cells of '{heading}' that are not numbers, such as "
                f"{unread[0]!r:.40}, were left out."
            )
        return np.array(values, dtype=float)[codes]

    def times(self, cells: Sequence[str]) -> tuple[Floats, bool]:
        """Return epoch seconds (NaN for a cell that is no time), and whether the zone is unsaid."""
        codes, distinct = pd.factorize(np.asarray(cells, dtype=object))
        texts = [_plain(cell) for cell in distinct]
        example = texts[len(texts) // 2]
        if _NUMBER.fullmatch(example):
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
        comma = bool(_has_decimal_comma(texts))
        counts = np.array([_number(text, comma) for text in texts], dtype=float)
        typical = _number(example, comma) or 0.0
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
    return (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()


def _find_delimiter(head: str) -> str:
    """Choose the mark that makes a cell of the time column's heading, and most cells beside it."""

    def score(delimiter: str) -> int:
        rows = (line.split(delimiter) for line in head.splitlines()[:200])
        return max(
            (len(r) for r in rows if any(TIME_HEADING.fullmatch(c.strip(' "\xa0')) for c in r)),
            default=0,
        )

    return max(",;\t|", key=score)


def _plain(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).lower().replace("−", "-").replace("\u2019", "'")
    return " ".join(text.split()).lstrip("'")


def _has_decimal_comma(texts: Iterable[str]) -> bool | None:
    joined = "\n".join(texts)
    commas, points = len(_COMMA_DECIMAL.findall(joined)), len(_POINT_DECIMAL.findall(joined))
    return None if commas == points else commas > points


def _number(text: str, decimal_comma: bool) -> float | None:
    """Return a cell's number, NaN if it says that it has none, and None if it is unreadable."""
    if number := _NUMBER.fullmatch(text):
        digits = re.sub(r"[' ]", "", number[1])
        grouping, decimal = ".," if decimal_comma else ",."
        if re.match(rf"[-+]?[1-9]\d?\d?(\{grouping}\d{{3}})+(?!\d)", digits):
            digits = digits.replace(grouping, "")
        try:
            return float(digits.replace(decimal, ".").replace(grouping, "."))
        except ValueError:
            return None
    if re.fullmatch("0x[0-9a-f]{1,16}", text):
        return float(int(text, 16))
    return np.nan if _MISSING.fullmatch(text) else _WORDS.get(text)
