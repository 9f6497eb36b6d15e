"""What a notebook writes in its folder: tables, warnings, `result.json` and the report."""

from __future__ import annotations

import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leverbook.errors import Exit, InputError
from leverbook.files import PathLike, plain, read_stored, write_json, write_text
from leverbook.redaction import hide_in_logs
from leverbook.stage import session
from leverbook.stage.folder import stage_folder
from leverbook.stage.output import glue
from leverbook.stage.provenance import Provenance, current_commit

if TYPE_CHECKING:
    import pandas as pd

RESULT_FORMAT = 1
_COMMON_FIELDS = ("format", "stage", "summary", "exit_code", "warnings")
# A spreadsheet runs a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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
    """The folder that one notebook fills: `out`, or a new one under `outputs/`.

    After the cell that calls `finish`, the executed notebook and `report.html` are written there,
    or in `report_folder` if the notebook sets that.
    """

    def __init__(self, name: str, out: PathLike | None = None) -> None:
        caller = session.calling_stage(out)
        self.name: str = caller.name if caller else name
        self.folder: Path = caller.folder if caller else stage_folder(name, out)
        self.report_folder: Path | None = None
        self.warnings: list[str] = []
        self._is_first = caller is None
        self._provenance: Provenance = caller._provenance if caller else Provenance()
        self._running = session.attach(self, owns_folder=caller is None)

    def read_result(self) -> dict[str, Any]:
        """Return the fields that an earlier notebook finished with, and take over its warnings."""
        if not (self.folder / "result.json").exists():
            raise InputError(
                f"{self.folder}: holds no result.json; run `leverbook {self.name}` with this --out."
            )
        result = read_stored(self.folder / "result.json", RESULT_FORMAT)
        self.warn(*result["warnings"])
        if not self._provenance.created:
            self._provenance = Provenance.read(self.folder)
            self._provenance.notebooks = self._provenance.notebooks or [self.name]
            self._is_first = False
        for name in _COMMON_FIELDS:
            result.pop(name, None)
        return result

    def warn(self, *sentences: str) -> None:
        """Add sentences to the result's warnings."""
        self.warnings = list(dict.fromkeys([*self.warnings, *sentences]))

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        """Write `tables/NAME.csv`, without the index."""
        self._running.lock()
        text = spreadsheet_safe(table).to_csv(index=False, lineterminator="\r\n")
        write_text(self.folder / "tables" / f"{name}.csv", text)
        self._provenance.tables = list(dict.fromkeys([*self._provenance.tables, name]))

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
        self._running.lock()
        head = {"format": RESULT_FORMAT, "stage": self.name, "summary": summary}
        tail = {"exit_code": int(exit_code), "warnings": self.warnings}
        write_json(self.folder / "result.json", head | tail | fields)
        self._record()
        hide_in_logs(self.folder)
        for name, value in plain(
            {"stage": self.name, "summary": summary, **(scraps or {})}
        ).items():
            if value is not None:
                glue(name, value)

    def then(self, notebook: str, /, **parameters: Any) -> None:
        """Run another notebook on this folder, show its answer, and add it to the report.

        Given an `out` of its own, it is a separate stage with its own report, and shows nothing.
        """
        if parameters.get("out") and Path(parameters["out"]).absolute() != self.folder:
            session.run_apart(notebook, parameters)
            return
        self._running.lock()
        self._record()
        session.run_next(notebook, parameters | {"out": self.folder})

    def _record(self) -> None:
        earlier, mine = Provenance.read(self.folder), self._provenance
        if self._is_first:
            mine.created = datetime.now().astimezone().isoformat(timespec="seconds")
            mine.directory, mine.parameters = os.getcwd(), self._running.parameters
            mine.commit = mine.commit or current_commit(mine.parameters.get("workload"))
        mine.notebooks = list(dict.fromkeys([*mine.notebooks, self._running.notebook_name()]))
        # A table of an earlier run in this folder would pass for this run's.
        for name in set(earlier.tables) - set(mine.tables):
            with suppress(OSError):
                (self.folder / "tables" / f"{Path(name).name}.csv").unlink()
        mine.write(self.folder)
        self._running.has_result = True
