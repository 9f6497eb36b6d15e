"""A campaign's whole state: an append-only file of events, its readable twin, and a lock."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from leverbook.errors import InputError
from leverbook.files import append_record, lock_file, plain, read_records, writing
from leverbook.redaction import hide

LEDGER_FORMAT = 1
LEDGER = "ledger.jsonl"
LEDGER_LOCK = ".ledger.lock"
REMEDY = "restore the file, or start anew with --fresh"
# The kernel of a killed campaign takes a moment to notice, and to let go.
LOCK_WAIT_S = 10

Event = dict[str, Any]


def lock_campaign(folder: Path, name: str, wait_s: float) -> BaseFileLock:
    """Take one of a campaign's locks, or refuse because another process has it."""
    return lock_file(
        folder / name,
        f"{folder}: another process is running this campaign; wait for it, or create "
        f"{folder / 'STOP'} to end it.",
        wait_s,
    )


def read_events(folder: Path) -> list[Event]:
    return read_records(folder / LEDGER, LEDGER_FORMAT, REMEDY)


class Ledger:
    """One campaign's ledger, locked until `close`. `events` are those found on opening."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._folder_lock: BaseFileLock | None = None
        self.events = self._open()
        self._lines = len(self.events)

    def _open(self) -> list[Event]:
        from leverbook.stage import lock_folder

        self._lock = lock_campaign(self.folder, LEDGER_LOCK, LOCK_WAIT_S)
        try:
            self._folder_lock = lock_folder(self.folder)
            return read_events(self.folder)
        except InputError:
            self.close()
            raise

    def append(self, kind: str, message: str, /, **fields: Any) -> Event:
        """Put an event on disk, and its message in the status log."""
        # A notebook's cell may be run again after its last has closed the ledger.
        if not self._folder_lock and len(self._open()) != self._lines:
            self.close()
            raise InputError(
                f"{self.folder}: this campaign has gone on elsewhere; run all the cells again."
            )
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        head = {"format": LEDGER_FORMAT, "line": self._lines + 1, "time": now, "event": kind}
        event = plain(head | fields)
        append_record(self.folder / LEDGER, event)
        self._lines += 1
        log = self.folder / "status.log"
        with writing(log), log.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{now} {kind.upper():<9} {' '.join(hide(message).split())}\n")
        return event

    def stop_requested(self) -> bool:
        return (self.folder / "STOP").exists()

    def close(self) -> None:
        # The notebook's stage holds the folder's lock too, so only the ledgers' holds on it end.
        if self._folder_lock:
            for _ in range(self._lock.lock_counter):
                self._folder_lock.release()
            self._folder_lock = None
        self._lock.release(force=True)
