"""Read-only access to a profiler's SQLite file."""

from __future__ import annotations

import itertools
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from leverbook.errors import InputError
from leverbook.traces.raw.formats.unpack import cut_off, scratch_folder, unpacked

MAGIC = b"SQLite format 3\0"
_BATCH_ROWS = 2**17


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.tables = {str(name).lower() for (name,) in self.rows("SELECT name FROM sqlite_master")}

    def has(self, table: str) -> bool:
        return table.lower() in self.tables

    def column(self, table: str, *choices: str, default: str = "0") -> str:
        """Return the first of some columns that this version of a table has."""
        present = {row[1].lower() for row in self.rows(f'PRAGMA table_info("{table}")')}
        return next((choice for choice in choices if choice.lower() in present), default)

    def rows(self, query: str, *values: Any) -> list[Any]:
        return self._connection.execute(query, values).fetchall()

    def optional(self, query: str, *values: Any) -> list[Any]:
        """Return rows that only describe the recording; none if this version lacks them."""
        try:
            return self.rows(query, *values)
        except sqlite3.OperationalError:
            return []

    def integers(self, columns: str, source: str, *values: Any) -> Iterator[np.ndarray]:
        """Yield batches of some columns, separated by `;`, as arrays. NULL reads as 0."""
        names = columns.split(";")
        chosen = ", ".join(f"ifnull({name}, 0)" for name in names)
        cursor = self._connection.execute(f"SELECT {chosen} FROM {source}", values)
        while True:
            cells = itertools.chain.from_iterable(itertools.islice(cursor, _BATCH_ROWS))
            if not len(batch := np.fromiter(cells, np.int64)):
                return
            yield batch.reshape(-1, len(names)).T

    def texts(self, columns: str, text: str, source: str, *values: Any) -> Iterator[list[Any]]:
        """As `integers`, with a last column of text."""
        chosen = ", ".join(f"ifnull({name}, 0)" for name in columns.split(";"))
        cursor = self._connection.execute(
            f"SELECT {chosen}, ifnull({text}, '') FROM {source}", values
        )
        while rows := cursor.fetchmany(_BATCH_ROWS):
            *numbers, words = zip(*rows, strict=True)
            yield [*(np.array(column, np.int64) for column in numbers), words]


@contextmanager
def open_database(path: Path, shown: Path | None = None) -> Iterator[Database]:
    """Open a database, and turn whatever is wrong with it into an `InputError` about `shown`."""
    shown = shown or path
    with ExitStack() as stack:
        file = stack.enter_context(unpacked(path))
        # Even a reader makes files beside a database, unless told that it cannot change.
        address = f"{file.absolute().as_uri()}?mode=ro&immutable=1"
        if logs := unmerged_logs(path):
            copy = stack.enter_context(scratch_folder()) / "copy"
            shutil.copyfile(file, copy)
            for log in logs:
                shutil.copyfile(log, f"{copy}-{log.name.rpartition('-')[2]}")
            address = copy.as_uri()
        try:
            connection = stack.enter_context(closing(sqlite3.connect(address, uri=True)))
            connection.text_factory = lambda text: text.decode(errors="replace")
            yield Database(connection)
        except sqlite3.Error as error:
            if str(error).startswith("no such"):
                raise InputError(
                    f"{shown}: has {error}, so it is incomplete or of an unknown version; "
                    "export or record it again with all its tables."
                ) from None
            raise cut_off(shown, str(error)) from None
        except UnicodeDecodeError:
            raise cut_off(shown, "its list of tables cannot be read") from None
        except MemoryError:
            raise cut_off(shown, "a record claims an impossible size") from None


def unmerged_logs(path: Path) -> list[Path]:
    """A profiler that was killed leaves part of its database in a log beside it."""
    logs = (Path(f"{path}-{kind}") for kind in ("wal", "journal"))
    return [log for log in logs if log.is_file() and log.stat().st_size]
