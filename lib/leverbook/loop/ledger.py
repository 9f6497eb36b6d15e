"""A campaign's whole state: an append-only file of events, its readable twin, and a lock."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from leverbook.errors import InputError
from leverbook.files import plain

LEDGER_FORMAT = 1
LEDGER = "ledger.jsonl"
LEDGER_LOCK = ".ledger.lock"
# The kernel of a killed campaign takes a moment to notice, and to let go.
_LOCK_WAIT_S = 10

Event = dict[str, Any]


def lock_campaign(folder: Path, name: str, wait_s: float) -> FileLock:
    """Take a lock that the system frees when its holder dies, so that none is ever stale."""
    # A singleton, so that running a notebook's cell again does not wait for itself.
    lock = FileLock(folder / name, is_singleton=True)
    try:
        # Some parallel file systems are mounted without locks.
        with suppress(NotImplementedError):
            lock.acquire(timeout=wait_s)
    except Timeout:
        raise InputError(
            f"{folder}: another process is running this campaign; wait for it, or create "
            f"{folder / 'STOP'} to end it."
        ) from None
    return lock


def read_events(folder: Path) -> list[Event]:
    """Read a ledger, leaving out a last line that a kill cut short."""
    path = folder / LEDGER
    events = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            event = json.loads(line)
            is_newer = event["format"] > LEDGER_FORMAT
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{path}, line {number}: is damaged; restore the file, or start anew with --fresh."
            ) from None
        if is_newer:
            raise InputError(
                f"{path}: has format {event['format']}, and this release reads up to "
                f"{LEDGER_FORMAT}; upgrade Leverbook."
            )
        events.append(event)
    return events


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
        if (path := folder / LEDGER).exists():
            os.truncate(path, path.read_bytes().rfind(b"\n") + 1)

    def append(self, kind: str, message: str, /, **fields: Any) -> Event:
        """Put an event on disk, and its message in the status log."""
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        event = plain({"format": LEDGER_FORMAT, "time": now, "event": kind, **fields})
        with (self.folder / LEDGER).open("a", encoding="utf-8") as file:
            file.write(json.dumps(event, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())
        with (self.folder / "status.log").open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{now} {kind.upper():<9} {' '.join(message.split())}\n")
        return event

    def stop_requested(self) -> bool:
        return (self.folder / "STOP").exists()

    def close(self) -> None:
        self._lock.release(force=True)
