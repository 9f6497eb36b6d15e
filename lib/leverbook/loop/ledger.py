"""A campaign's whole state: an append-only file of events, its readable twin, and a lock."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from leverbook.errors import InputError
from leverbook.files import append_record, lock_file, plain, read_records
from leverbook.redaction import hide

LEDGER_FORMAT = 1
LEDGER = "ledger.jsonl"
LEDGER_LOCK = ".ledger.lock"
# The kernel of a killed campaign takes a moment to notice, and to let go.
_LOCK_WAIT_S = 10

Event = dict[str, Any]


def lock_campaign(folder: Path, name: str, wait_s: float) -> BaseFileLock:
    return lock_file(
        folder / name,
        f"{folder}: another process is running this campaign; wait for it, or create "
        f"{folder / 'STOP'} to end it.",
        wait_s,
    )


def read_events(folder: Path) -> list[Event]:
    remedy = "restore the file, or start anew with --fresh"
    return read_records(folder / LEDGER, LEDGER_FORMAT, remedy)


class Ledger:
    """One campaign's ledger, locked until `close`. `events` are those found on opening."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = lock_campaign(folder, LEDGER_LOCK, _LOCK_WAIT_S)
        try:
            self.events = read_events(folder)
        except InputError:
            self.close()
            raise

    def append(self, kind: str, message: str, /, **fields: Any) -> Event:
        """Put an event on disk, and its message in the status log."""
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        event = plain({"format": LEDGER_FORMAT, "time": now, "event": kind, **fields})
        append_record(self.folder / LEDGER, event)
        with (self.folder / "status.log").open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{now} {kind.upper():<9} {' '.join(hide(message).split())}\n")
        return event

    def stop_requested(self) -> bool:
        return (self.folder / "STOP").exists()

    def close(self) -> None:
        self._lock.release(force=True)
