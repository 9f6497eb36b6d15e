"""A stage's folder: its tables, its warnings and its `result.json`."""

from __future__ import annotations

import itertools
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leverbook.errors import Exit, InputError
from leverbook.files import PathLike, plain, read_stored, write_json, write_text
from leverbook.stage.output import glue

if TYPE_CHECKING:
    import pandas as pd

RESULT_FORMAT = 1
_COMMON_FIELDS = ("format", "stage", "summary", "exit_code", "warnings")
# A spreadsheet runs a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def stage_folder(stage: str, out: PathLike | None) -> Path:
    """Create and return the folder `out`, or a new one under `outputs/`."""
    try:
        if not out:
            return _new_folder(stage)
        folder = Path(out).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        with_result = (folder / "result.json").exists()
    except OSError as error:
        raise InputError(
            f"{out or 'outputs'}: cannot be made a folder ({error.strerror}); choose another --out."
        ) from None
    if with_result and (owner := read_stored(folder / "result.json").get("stage")) != stage:
        raise InputError(f"{out}: already holds the result of '{owner}'; choose another --out.")
    return folder


def _new_folder(stage: str) -> Path:
    name = f"{stage}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        folder = Path("outputs", name if attempt == 1 else f"{name}-{attempt}").absolute()
        if not folder.exists():
            try:
                folder.mkdir(parents=True)
                break
            except FileExistsError:
                continue
    return folder


def spreadsheet_safe(table: pd.DataFrame) -> pd.DataFrame:
    """Prefix an apostrophe to text that a spreadsheet would take for a formula."""

    def guard(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
        return f"'{cell}" if is_formula else cell

    safe = table.copy()
    for column in safe.columns:
        if safe[column].dtype.kind == "O":
            safe[column] = safe[column].astype(object).map(guard)
    return safe.rename(columns=guard)


class Stage:
    """The folder that one notebook fills."""

    def __init__(self, name: str, out: PathLike | None = None) -> None:
        self.name = name
        self.folder = stage_folder(name, out)
        self.warnings: list[str] = []

    def read_result(self) -> dict[str, Any]:
        """Return the fields that an earlier notebook finished with, and take over its warnings."""
        result = read_stored(self.folder / "result.json", RESULT_FORMAT)
        self.warn(*result["warnings"])
        return {name: value for name, value in result.items() if name not in _COMMON_FIELDS}

    def warn(self, *sentences: str) -> None:
        """Add sentences to the result's warnings."""
        self.warnings = list(dict.fromkeys([*self.warnings, *sentences]))

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        """Write `tables/NAME.csv`, without the index."""
        text = spreadsheet_safe(table).to_csv(index=False, lineterminator="\r\n")
        write_text(self.folder / "tables" / f"{name}.csv", text)

    def finish(
        self,
        summary: str,
        *,
        scraps: dict[str, Any] | None = None,
        exit_code: int = Exit.DONE,
        **fields: Any,
    ) -> None:
        """Write `result.json`, and glue the summary and the headline figures in `scraps`.

        The command line prints `summary` and ends with `exit_code`.
        """
        head = {"format": RESULT_FORMAT, "stage": self.name, "summary": summary}
        tail = {"exit_code": int(exit_code), "warnings": self.warnings}
        write_json(self.folder / "result.json", head | tail | fields)
        for name, value in plain(
            {"stage": self.name, "summary": summary, **(scraps or {})}
        ).items():
            if value is not None:
                glue(name, value)
