"""Turn CSV text into rows and numbers, also after a spreadsheet has saved it."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from leverbook.errors import InputError

NUMBER = re.compile(
    r"([-+]?(?:\d[\d.,' ]*|[.,]\d+)(?:e[-+]?\d+)?) *(%|°?c|[mk]?[wj]|[kmg]i?b|mhz)?"
)
_POINT_DECIMAL = re.compile(r"\.(\d{1,2}|\d{4,})(?![\d.,])|,\d{3}[.,]|\d{4}\.|(?<!\d)0\.|\.\d+e")
_COMMA_DECIMAL = re.compile(r",(\d{1,2}|\d{4,})(?![\d.,])|\.\d{3}[.,]|\d{4},|(?<!\d)0,|,\d+e")
_WORDS = {"active": 1.0, "not active": 0.0, "throttled": 1.0, "unthrottled": 0.0}
_MISSING = re.compile(r"-*|\[.*\]|#?n/?a|nan|null|none|[-+]?inf|err!?|unknown.*")


class Sheet:
    """The rows of one file that hold anything, with their cells stripped.

    `is_heading` recognises a cell of the header row. `line_numbers` has each row's line.
    """

    def __init__(self, text: str, path: Path, is_heading: Callable[[str], object]) -> None:
        self.path = path
        self.warnings: list[str] = []
        self.delimiter = _find_delimiter(text[:200_000], is_heading)
        lines = io.StringIO(text.replace("\0", ""), newline=None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        try:
            stripped = (list(map(str.strip, row)) for row in reader)
            numbered = [(reader.line_num, row) for row in stripped if any(row)]
        except csv.Error as error:
            raise InputError(
                f"{path}, line {reader.line_num}: is not CSV ({error}); check its quotes."
            ) from None
        self.line_numbers = [number for number, _ in numbered]
        self.rows = [row for _, row in numbered]
        # For columns such as "1,024" that do not show which mark is the decimal one.
        sample = [cell for row in self.rows[:500] for cell in row if NUMBER.fullmatch(cell)]
        shown = has_decimal_comma(sample)
        self._decimal_comma = self.delimiter == ";" if shown is None else shown

    def numbers(self, cells: Sequence[str], heading: str) -> NDArray[np.float64]:
        """Read a column, with NaN where a cell is empty or says that there is no reading."""
        if not self._decimal_comma:
            try:
                return np.fromiter(map(float, cells), float, len(cells))
            except ValueError:
                pass
        codes, distinct = pd.factorize(np.asarray(cells, dtype=object))
        texts = [plain_cell(cell) for cell in distinct]
        # A spreadsheet rewrites numbers but not "72.36 W", so each column decides for itself.
        shown = has_decimal_comma(texts)
        comma = self._decimal_comma if shown is None else shown
        values = [read_number(text, comma) for text in texts]
        if unread := [cell for cell, value in zip(distinct, values, strict=True) if value is None]:
            self.warnings.append(
                f"{self.path}: cells of '{heading}' that are not numbers, such as "
                f"{unread[0]!r:.40}, were left out."
            )
        return np.array(values, dtype=float)[codes]


def _find_delimiter(head: str, is_heading: Callable[[str], object]) -> str:
    """Choose the mark that makes a cell of a known heading, and most cells beside it."""

    def score(delimiter: str) -> int:
        rows = (line.split(delimiter) for line in head.splitlines()[:200])
        return max(
            (len(r) for r in rows if any(is_heading(c.strip(' "\xa0')) for c in r)),
            default=0,
        )

    return max(",;\t|", key=score)


def plain_cell(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).lower().replace("−", "-").replace("\u2019", "'")
    return " ".join(text.split()).lstrip("'")


def has_decimal_comma(texts: Iterable[str]) -> bool | None:
    joined = "\n".join(texts)
    commas, points = len(_COMMA_DECIMAL.findall(joined)), len(_POINT_DECIMAL.findall(joined))
    return None if commas == points else commas > points


def read_number(text: str, decimal_comma: bool) -> float | None:
    """Return a cell's number, NaN if it says that it has none, and None if it is unreadable."""
    if number := NUMBER.fullmatch(text):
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
